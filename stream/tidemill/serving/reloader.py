"""Keeps the promoted snapshot of a run directory loaded."""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from tidemill.api.model import Model
from tidemill.api.scorer import MIN_FLAT_EVENTS
from tidemill.concurrency import run_in_background
from tidemill.errors import TidemillError, UsageError
from tidemill.monitor.dashboard_data import DashboardData, get_run_data, get_snapshot_data
from tidemill.runtime.frozen import FrozenRun
from tidemill.serving.fields import FieldChecker
from tidemill.serving.follower import AggregateFollower
from tidemill.serving.publisher import EventTopic
from tidemill.store.command_queue import COMMAND_DIRECTORY
from tidemill.store.directory import ObjectStorageError
from tidemill.store.locations import is_url
from tidemill.store.snapshots import SnapshotStore

log = logging.getLogger(__name__)


class LoadedModel:
    """One snapshot, ready to score. A request uses a single instance from start to end."""

    def __init__(self, run: FrozenRun) -> None:
        self._run, self.header, self.model = run, run.header, Model(run)
        self.get_refusal, self.field_checker = run.get_refusal, FieldChecker(run.preprocessor)
        # Warm up, so that no request loads a kernel or discovers that the model cannot score.
        # The model is a second one, because its parser would keep the fields of these events in its schema.
        model = Model(run)
        model.predict([{}])
        for _ in range(2):  # The first call gives the flat parser its schema.
            model.predict([{"a": 1, "b": "c"}] * MIN_FLAT_EVENTS)
        model.predict([{"": [0.5]}])
        with contextlib.suppress(UsageError):  # Not every kind of model has contributions.
            model.contributions([{}])
        self._lock = threading.Lock()
        self.aggregate_names: list[str] = []
        self._follower: AggregateFollower | None = None
        self._dashboard_data: DashboardData | None = None

    def follow_topic(self, topic: EventTopic, *, wait: bool) -> None:
        """Keep the aggregates current, and return them with the predictions."""
        if aggregator := self._run.preprocessor.aggregator:
            aggregator.is_exposed, self.aggregate_names = True, aggregator.names
            self._follower = AggregateFollower(self._run, self.model._scorer.lock, topic)
            self._follower.start(wait=wait)

    def stop_following(self) -> None:
        if self._follower:
            self._follower.stop()

    def get_dashboard_data(self) -> DashboardData:
        """The snapshot's part is computed on first use, since that scans the whole model."""
        with self._lock:
            self._dashboard_data = self._dashboard_data or get_snapshot_data(self._run)
            return self._dashboard_data | get_run_data(self._run)

    def update_hold_reason(self, store: SnapshotStore) -> str | None:
        """Read and return why a newer snapshot is not served instead of this one."""
        self._run.hold_reason = store.get_hold_reason(self.header)
        return self._run.hold_reason


class ModelReloader:
    """Loads each promoted snapshot beside the current one, then swaps. After an error the current stays."""

    def __init__(self, directory: Path, version: int | None = None, *, trust_pickle: bool = False) -> None:
        self.current: LoadedModel | None = None
        self.event_topic: EventTopic | None = None
        self.swap_count = self.failure_count = 0
        self._store, self._directory, self._version = SnapshotStore(directory), directory, version
        self._trust_pickle = trust_pickle
        self._signature: object = None
        self._hold_reason: str | None = None
        self._last_error: str | None = None

    def reload_model(self) -> None:
        """Load the promoted snapshot if it has changed. Do nothing while there is none."""
        signature = self._get_signature()
        if signature == self._signature or not self._store.list_names():
            return
        previous, promoted = self.current, self._store.list_candidates(self._version)[0]
        # A new run in the same directory reuses snapshot names, so the time is compared too.
        if previous is None or (previous.header.name, previous.header.time) != (promoted.name, promoted.time):
            loaded = LoadedModel(FrozenRun(self._directory, self._version, trust_pickle=self._trust_pickle))
            if self.event_topic:
                loaded.follow_topic(self.event_topic, wait=previous is not None)
            self.current = loaded
            if previous:
                previous.stop_following()
            self.swap_count += previous is not None
            log.info("Serving version %d.", self.current.header.version)
        hold_reason = self.current.update_hold_reason(self._store) if self.current else None
        if hold_reason and hold_reason != self._hold_reason:
            log.warning("%s", hold_reason)
        self._hold_reason = hold_reason
        self._signature = signature

    @contextlib.contextmanager
    def poll_in_background(
        self, interval_seconds: float, on_first_load: Callable[[], None]
    ) -> Iterator[None]:
        """Reload every `interval_seconds` on another thread. A fixed version is loaded only once."""

        def poll_directory(stop: threading.Event) -> None:
            while not stop.wait(interval_seconds) and not (self.current and self._version is not None):
                was_loaded, swap_count = self.current is not None, self.swap_count
                self._try_reload()
                if self.current and not was_loaded:
                    on_first_load()
                elif self.swap_count > swap_count:
                    gc.collect()  # The replaced model has reference cycles.

        try:
            with run_in_background("tidemill-reload", poll_directory):
                yield
        finally:
            if self.current:
                self.current.stop_following()

    def _try_reload(self) -> None:
        signature = None
        try:
            signature = self._get_signature()
            self.reload_model()
            self._last_error = None
        except Exception as error:
            self.failure_count += 1
            if isinstance(error, TidemillError) and not isinstance(error, ObjectStorageError):
                self._signature = signature  # The same files would fail again.
            if str(error) != self._last_error:
                is_expected = isinstance(error, TidemillError | OSError)
                log.warning("Cannot load the promoted snapshot: %s", error, exc_info=not is_expected)
            self._last_error = str(error)

    def _get_signature(self) -> object:
        """Return a value that changes whenever the promoted snapshot may have."""
        if is_url(self._directory):
            return self._store.list_names(), self._store.directory.list_names(COMMAND_DIRECTORY)
        paths = filter(Path.is_dir, (self._directory / "snapshots", self._directory / COMMAND_DIRECTORY))
        return [(path.stat().st_mtime_ns, sorted(path.iterdir())) for path in paths]
