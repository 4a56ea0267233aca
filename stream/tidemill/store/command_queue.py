"""The operator commands that wait in the run directory for its writer."""

import contextlib
from typing import Any

from tidemill.commands import ChangeSettings, OperatorCommand, Rollback, SetLearning
from tidemill.store.directory import Directory

COMMAND_DIRECTORY = "controls"
_COMMAND_TYPES: dict[str, type[OperatorCommand]] = {"rollback": Rollback, "set": ChangeSettings}


class CommandQueue:
    """One JSON file for each command, named by its id."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """Prevent duplicate ids, and the pruning of a snapshot that a new rollback names."""
        return self._directory.lock(".controls.lock", timeout_seconds=60)

    def list_commands(self, after_id: int = 0) -> list[OperatorCommand]:
        commands: list[OperatorCommand] = []
        for command_id in self._list_ids():
            if command_id > after_id:
                with contextlib.suppress(FileNotFoundError):
                    fields = self._directory.read_json(_format_name(command_id))
                    commands.append(_COMMAND_TYPES.get(fields["kind"], SetLearning)(**fields))
        return commands

    def list_rollbacks(self, after_id: int = 0) -> list[Rollback]:
        return [command for command in self.list_commands(after_id) if isinstance(command, Rollback)]

    def get_next_id(self, last_applied_id: int) -> int:
        """Return an id above `last_applied_id` and every queued one. The caller holds the lock."""
        return max([last_applied_id, *self._list_ids()]) + 1

    def add(self, command: OperatorCommand) -> None:
        self._directory.write_json(_format_name(command.id), command.model_dump())

    def remove(self, command_id: int) -> None:
        self._directory.remove(_format_name(command_id))

    def remove_through(self, last_id: int) -> None:
        for command_id in self._list_ids():
            if command_id <= last_id:
                self.remove(command_id)

    def _list_ids(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in self._directory.list_names(COMMAND_DIRECTORY))
        return [int(stem) for stem in stems if stem.isdecimal()]


def _format_name(command_id: int) -> str:
    return f"{COMMAND_DIRECTORY}/{command_id:08d}.json"
