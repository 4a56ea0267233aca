"""Pickled estimators, each in a file that a snapshot names by its digest, and the trust to load one."""

import hashlib
import hmac
import logging
import os
import pickle
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tidemill.errors import UsageError
from tidemill_models.types import State

log = logging.getLogger(__name__)

TRUST_VARIABLE = "TIDEMILL_TRUST_PICKLE"
PROCESS_KEY = secrets.token_bytes(32)
"""Signs this process's pickles, which it reloads without the user's trust after an outage or a rollback."""


class UntrustedPickleError(UsageError):
    def __init__(self) -> None:
        super().__init__(
            "This run has a River or scikit-learn model. Loading one runs any code that the run directory "
            f"names. If you trust the directory, add --trust-pickle or set {TRUST_VARIABLE}=1."
        )


class Pickle(NamedTuple):
    content: bytes
    digest: str
    signature: str


class PickleStore:
    """Writes pickles to `directory`/pending, or into the state itself if `directory` is None."""

    def __init__(self, directory: Path | None, *, trust_pickle: bool) -> None:
        self._directory = directory
        self.is_trusted = trust_pickle or os.environ.get(TRUST_VARIABLE) == "1"
        self._needs_notice = not self.is_trusted

    def dump_objects(self, objects: list[Any]) -> Pickle:
        content = pickle.dumps(objects, pickle.HIGHEST_PROTOCOL)
        digest = hashlib.sha256(content).hexdigest()
        if self._needs_notice:
            self._needs_notice = False
            log.info("Saving a pickled estimator. To load it again, as a resume does, give --trust-pickle.")
        return Pickle(content, digest, _sign_digest(digest))

    def load_objects(self, pickled: Pickle) -> list[Any]:
        expected = _sign_digest(pickled.digest)  # `compare_digest` raises on all but ASCII strings.
        if not (self.is_trusted or hmac.compare_digest(ascii(pickled.signature), ascii(expected))):
            raise UntrustedPickleError
        if hashlib.sha256(pickled.content).hexdigest() != pickled.digest:
            raise ValueError("its file is missing or corrupt")
        return list(pickle.loads(pickled.content))

    def write_pickle(self, pickled: Pickle) -> State:
        """Return the state that names `pickled`. The snapshot writer syncs and prunes its `spill_files`."""
        state = {"digest": pickled.digest, "signature": pickled.signature}
        if self._directory is None:
            return state | {"content": np.frombuffer(pickled.content, np.uint8)}
        path = self._directory / "pending" / f"{pickled.digest}.pickle"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickled.content)
        return state | {"spill_files": [path.name]}

    def read_pickle(self, state: State) -> Pickle:
        """Return the pickle that `state` names, with empty content if its file is missing."""
        digest = bytes.fromhex(state["digest"]).hex()  # Validated, since it becomes part of a path.
        content = state["content"].tobytes() if "content" in state else b""
        if self._directory and (path := self._directory / "pending" / f"{digest}.pickle").exists():
            content = path.read_bytes()
        return Pickle(content, digest, state.get("signature", ""))


def _sign_digest(digest: str) -> str:
    return hmac.new(PROCESS_KEY, digest.encode(), hashlib.sha256).hexdigest()
