"""Expected failures. The command line prints their message, with no traceback."""

import difflib
from collections.abc import Iterable


class TidemillError(Exception):
    """A failure whose message gives the cause and the remedy. Exit status 1."""

    exit_status = 1


class UsageError(TidemillError):
    """Wrong usage or settings. Exit status 2."""

    exit_status = 2


class RunInterruptedError(TidemillError):
    """A signal stopped a finite job before its end. Its progress is saved."""


def suggest_name(name: str, known_names: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return " Did you mean ...?" with the closest of `known_names` to `name`, or "" if none is close."""
    candidates = {candidate.casefold(): candidate for candidate in known_names}
    matches = difflib.get_close_matches(name.casefold(), candidates, n=1, cutoff=min_similarity)
    return f" Did you mean {candidates[matches[0]]!r}?" if matches else ""
