import numpy as np
import pytest

from tests.runtime.support import corrupt_file, create_header
from tidemill.errors import TidemillError, UsageError
from tidemill.settings.operations import SnapshotSettings
from tidemill.store.directory import RunDirectory
from tidemill.store.snapshots import SnapshotStore
from tidemill.store.writer import acquire_writer_lock

HOUR_SECONDS = 3600


@pytest.fixture
def writer(tmp_path):
    with acquire_writer_lock(RunDirectory(tmp_path)) as writer:
        yield writer


def commit_snapshot(writer, version, **fields):
    header = create_header(writer.allocate_name(version), version=version, **fields)
    state = {"weights": np.full(2000, version)}
    writer.commit(
        writer.write_draft(header.name, state), SnapshotSettings(keep=2, keep_days=2), lambda _: header
    )
    return writer.store.directory.path / "snapshots" / header.name


def list_versions(writer):
    return [header.version for header in writer.store.list_headers()]


def test_retention_keeps_the_latest_snapshots_and_one_per_day(writer):
    for hour in range(0, 96, 6):
        commit_snapshot(writer, hour, time=hour * HOUR_SECONDS)
    assert list_versions(writer) == [48, 72, 84, 90]


def test_reader_skips_a_corrupt_snapshot_without_moving_it(writer, caplog):
    commit_snapshot(writer, 1)
    corrupt_file(newest_path := commit_snapshot(writer, 2))
    assert SnapshotStore(writer.store.directory).load_snapshot()[0].version == 1
    assert f"{newest_path.name} is corrupt" in caplog.text
    assert newest_path.exists()


def test_writer_quarantines_a_corrupt_snapshot(writer, caplog):
    commit_snapshot(writer, 1)
    (newest_path := commit_snapshot(writer, 2)).write_bytes(b"")
    assert writer.load_newest()[0].version == 1
    assert writer.store.directory.list_names("damaged") == [newest_path.name]
    assert "Falling back" in caplog.text


def test_run_with_no_usable_snapshot_is_not_restarted(writer):
    corrupt_file(only_path := commit_snapshot(writer, 1))
    for load in (writer.load_newest, writer.store.load_snapshot):
        with pytest.raises(TidemillError, match="No usable snapshot"):
            load()
    only_path.unlink()
    with pytest.raises(TidemillError, match="No usable snapshot"):
        writer.load_newest()


def test_second_writer_cannot_acquire_the_lock(writer):
    with (
        pytest.raises(TidemillError, match="Another run is writing"),
        acquire_writer_lock(writer.store.directory),
    ):
        pass


def test_writer_that_lost_its_lock_publishes_nothing(writer):
    commit_snapshot(writer, 1)
    writer.store.directory.remove(".lock")
    with acquire_writer_lock(writer.store.directory) as newer_writer:
        commit_snapshot(newer_writer, 2)
        with pytest.raises(TidemillError, match="taken over"):
            commit_snapshot(writer, 3)
        assert list_versions(newer_writer) == [1, 2]
        assert newer_writer.run_id == writer.run_id


def test_directory_with_other_content_is_unmodified(tmp_path):
    (tmp_path / "summary.json").write_text("mine")
    for path in (tmp_path, tmp_path / "summary.json"):
        with (
            pytest.raises(UsageError, match="new or empty directory"),
            acquire_writer_lock(RunDirectory(path)),
        ):
            pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_run_file_of_another_program_is_unmodified(tmp_path):
    (tmp_path / "run.json").write_text('{"name": "mine"}')
    with pytest.raises(TidemillError, match="another program"), acquire_writer_lock(RunDirectory(tmp_path)):
        pass
    assert (tmp_path / "run.json").read_text() == '{"name": "mine"}'


def test_spill_files_are_kept_while_a_snapshot_references_them(writer):
    writer.store.directory.create_directory("pending")
    for version in range(1, 5):
        writer.store.directory.append(f"pending/{version}", b"x")
        commit_snapshot(writer, version, event_count=0, spill_files=[str(version)])
    assert writer.store.directory.list_names("pending") == ["3", "4"]
    writer.store.directory.remove("pending/4")
    assert writer.load_newest()[0].version == 3


def test_rollback_snapshot_is_kept_while_recovery_could_repeat_it(writer):
    for version in (1, 2):
        commit_snapshot(writer, version, event_count=0)
    rollback = writer.store.request_rollback(1)
    for version in (3, 4):
        commit_snapshot(writer, version, event_count=0)
    assert writer.store.get_promoted().version == 1
    commit_snapshot(writer, 5, event_count=0, last_command_id=rollback.id)
    assert list_versions(writer) == [1, 4, 5]
    assert writer.store.get_promoted().version == 5
    commit_snapshot(writer, 6, event_count=0, last_command_id=rollback.id)
    assert (list_versions(writer), writer.store.commands.list_commands()) == ([5, 6], [])
    writer.store.request_learning("pause")
    assert [command.id for command in writer.store.commands.list_commands()] == [rollback.id + 1]


def test_rollback_requires_a_valid_snapshot(writer):
    corrupt_file(commit_snapshot(writer, 1))
    commit_snapshot(writer, 2)
    with pytest.raises(UsageError, match="It has versions"):
        writer.store.request_rollback(7)
    with pytest.raises(TidemillError, match="corrupt"):
        writer.store.request_rollback(1)
    assert writer.store.commands.list_commands() == []
