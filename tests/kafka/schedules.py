"""A seeded schedule of faults, and the comparison of its result with that of an uninterrupted run."""

import collections
import contextlib
import json
import random
from unittest import mock

import numpy as np
import pyarrow as pa

from tests.kafka import simulated
from tests.runtime.support import assert_deep_equal, corrupt_file, create_settings, generate_events
from tidemill.engine.engine import Engine
from tidemill.errors import TidemillError
from tidemill.kafka.clients.protocol import RetriableKafkaError
from tidemill.kafka.journal import EVENTS, LABELS, Manifest
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.stream import KafkaInput, StreamJob
from tidemill.sources.json_records import JsonDecoder
from tidemill.steps import Batch, Step
from tidemill.store.directory import RunDirectory
from tidemill.store.snapshots import SnapshotStore

_DISK_FAULT_POINTS = ("before snapshot", "after snapshot", "prune")
FAULT_POINTS = (
    *("create", "before fence", "after fence", "poll", "manifest", "output", "offsets"),
    *("before commit", "after commit", *_DISK_FAULT_POINTS, "before truncation", "after truncation"),
)
_MODULES_WITH_EXECUTORS = ("runtime.runner", "runtime.checkpoints", "kafka.source", "kafka.committer")
_EVENT_COUNT, _FAULTY_PROCESS_COUNT = 100, 5
_COMMON_SETTINGS = ("data.id=id", "snapshots.keep=2", "snapshots.keep_days=0", "features.bits=8")
_LATE_LABEL_SETTINGS = ("data.time=time", "labels.window=15s", "labels.default=0")
_HISTORY_SETTINGS = (
    "data.time=time",
    "aggregates.keys=site",
    "aggregates.values=x",
    "evaluation.alert_rate=0.2",
)
_BOOSTED_SETTINGS = (
    "model.kind=boosted",
    "model.trees=3",
    "sampler.kind=none",
    "labels.horizons=5s",
    "sample.size=60",
)


class SimulatedCrash(BaseException):
    pass


class Process:
    """Has at most one fault, at a random visit to a random point. After a crash it has no side effects."""

    def __init__(self, schedule, is_faulty):
        self._schedule, self._has_crashed = schedule, False
        rng = schedule.rng
        self._fault_point = rng.choice(FAULT_POINTS) if is_faulty else None
        self._remaining_visits = rng.randint(1, 12 if self._fault_point == "poll" else 3)
        self._fault_kind = rng.choice(["crash", "crash", "crash", "error", "stall", "stop"])

    def inject_fault(self, point):
        if self._has_crashed:
            raise SimulatedCrash
        schedule, kind = self._schedule, self._fault_kind
        if point == "poll":
            schedule.advance_time()
        self._remaining_visits -= point == self._fault_point
        if point != self._fault_point or self._remaining_visits:
            return
        if point in _DISK_FAULT_POINTS and kind in ("error", "stall"):
            kind = "crash"
        schedule.fault_counts[kind, point] += 1
        if kind == "error":
            raise RetriableKafkaError(f"The broker disconnected at {point!r}.")
        if kind == "stall":  # The lock expires, and another process starts and exits before this one resumes.
            (schedule.run_directory / ".lock").unlink(missing_ok=True)
            schedule.run_process(is_faulty=True)
        elif kind == "stop":
            schedule.clock.is_stop_requested = True
        else:
            self._has_crashed = True
            raise SimulatedCrash


class FaultSchedule:
    def __init__(self, seed, run_directory):
        self.rng = rng = random.Random(seed)
        self.run_directory, self.cluster, self.clock = run_directory, simulated.Cluster(), simulated.Clock()
        self.fault_counts = collections.Counter()
        label_topic = LABELS if seed % 3 == 0 else None
        self._input = KafkaInput("simulated", EVENTS, label_topic, idle_timeout_seconds=0.5)
        self.settings = create_settings(
            *_COMMON_SETTINGS,
            *(_LATE_LABEL_SETTINGS if label_topic else ()),
            *(_HISTORY_SETTINGS if seed % 6 in (0, 1) else ()),
            f"engine.batch_size={rng.choice([7, 20, 64])}",
            f"engine.snapshot_every={rng.choice([10, 25, 60])}",
            f"sampler.kind={rng.choice(['none', 'local'])}",
            "sampler.warm_up=20",
            "sample.size=20",
            *(_BOOSTED_SETTINGS if seed % 6 == 0 else ()),
        )
        self.cluster.topics[EVENTS] = [simulated.PartitionLog(), simulated.PartitionLog()]
        self.cluster.topics[LABELS] = [simulated.PartitionLog()]
        rows = generate_events(_EVENT_COUNT, seed)
        rows = rows.assign(id=range(_EVENT_COUNT), time=range(10**9, 10**9 + _EVENT_COUNT))
        self._unsent_events = collections.deque(rows.to_dict("records"))
        self._processes, self._rollback_states, self._has_corrupted_snapshot = [], {}, False

    @mock.patch("tidemill.engine.boosting._FIRST_FIT_LABELS", 30)
    def run(self):
        with self._patch_executors_and_disk():
            for _ in range(_FAULTY_PROCESS_COUNT):
                self.run_process(is_faulty=True)
                self._apply_external_action()
            while self._unsent_events:
                self._produce_events()
            self.run_process(is_faulty=False)
        return self

    def run_process(self, is_faulty):
        process = Process(self, is_faulty)
        self._processes.append(process)
        client = simulated.Client(self.cluster, self.rng, process.inject_fault)
        try:
            with CheckpointManager(RunRequest(self.run_directory, self.settings), Engine) as checkpoints:
                StreamJob(client, checkpoints, self._input, clock=self.clock).run(stop=self.clock)
        except SimulatedCrash:
            pass
        except TidemillError as error:
            if not (is_faulty and "taken over" in str(error)):
                raise
        finally:
            self._processes.pop()
            self.clock.is_stop_requested = False

    def advance_time(self):
        self.clock.now += self.rng.choice([0.01, 0.05, 0.3])
        if self.rng.random() < 0.3:
            self._produce_events()

    def read_output(self, suffix):
        """Return the committed JSON values of the output topic whose name continues with `suffix`."""
        (logs,) = (
            logs for name, logs in self.cluster.topics.items() if name.startswith(f"{EVENTS}.{suffix}")
        )
        return [json.loads(record.value) for log in logs for record in log.read_committed()]

    @mock.patch("tidemill.engine.boosting._FIRST_FIT_LABELS", 30)
    def verify_exactly_once(self):
        """Assert one output per record, and that an uninterrupted engine gives those outputs and state."""
        predictions, rejected = self.read_output("predictions"), self.read_output("rejected")
        positions = [(record["partition"], record["offset"]) for record in predictions]
        for record in rejected:
            positions.insert(record["row"], (record["partition"], record["offset"]))
        values = {
            (partition, record.offset): record.value
            for partition, log in enumerate(self.cluster.topics[EVENTS])
            for record in log.read_committed()
        }
        assert sorted(positions) == sorted(values)
        engine, outputs = self._run_uninterrupted([values[position] for position in positions])
        tables = [output.predictions for output in outputs if output.predictions is not None]
        columns = ["id", "prediction", "model_version"]
        expected = [row for table in tables for row in table.select(columns).to_pylist()]
        assert [{name: record[name] for name in columns} for record in predictions] == expected
        if self._input.label_topic:
            tables = [output.outcomes for output in outputs if output.outcomes is not None]
            expected = [row for table in tables for row in table.select([*columns, "label"]).to_pylist()]
            assert [
                {name: record[name] for name in (*columns, "label")}
                for record in self.read_output("outcomes")
            ] == expected
        reasons = [(record["row"], record["reason"]) for output in outputs for record in output.rejected]
        assert [(record["row"], record["reason"]) for record in rejected] == reasons
        drift_records = [record for output in outputs for record in output.incidents + output.reports]
        assert self.read_output("drift") == drift_records
        recovered, store = Engine(self.settings, self.run_directory), SnapshotStore(self.run_directory)
        recovered.set_state(store.read_state(store.list_names()[-1]))
        assert_deep_equal(_normalize_state(recovered.get_state()), _normalize_state(engine.get_state()))

    def _produce_events(self):
        rng, logs = self.rng, self.cluster.topics[EVENTS]
        if rng.random() < 0.05:
            logs.append(simulated.PartitionLog())
        for _ in range(min(rng.randint(1, 12), len(self._unsent_events))):
            event, log = self._unsent_events.popleft(), rng.choice(logs)
            if rng.random() < 0.1:
                log.append(rng.choice([b"{bad", None]), rng.choice([simulated.COMMITTED, simulated.ABORTED]))
            log.append(json.dumps(event).encode())
            if event["y"]:
                label = {"id": event["id"], "time": event["time"] + 1, "y": 1}
                self.cluster.topics[LABELS][0].append(json.dumps(label).encode())

    def _apply_external_action(self):
        """Between two processes, randomly queue an operator command or corrupt the newest snapshot."""
        names = RunDirectory(self.run_directory).list_names("snapshots")
        action = self.rng.choice(["pause", "resume", "rollback", "corrupt", None, None])
        if len(names) < 2 or action is None or self._has_corrupted_snapshot:
            return
        store = SnapshotStore(self.run_directory)
        if action == "rollback":
            command = store.request_rollback(store.read_header(names[0]).version)
            self._rollback_states[command.id] = store.read_state(command.snapshot)
        elif action != "corrupt":
            store.request_learning(action)
        elif not self._rollback_states:
            corrupt_file(self.run_directory / "snapshots" / names[-1])
            self._has_corrupted_snapshot = True

    @contextlib.contextmanager
    def _patch_executors_and_disk(self):
        move, remove = RunDirectory.move, RunDirectory.remove

        def move_with_faults(directory, name, target):
            is_snapshot = target.startswith("snapshots/")
            self._inject_fault("before snapshot" if is_snapshot else "file")
            move(directory, name, target)
            self._inject_fault("after snapshot" if is_snapshot else "file")

        def remove_with_faults(directory, name):
            self._inject_fault("prune" if name.startswith("snapshots/") else "file")
            remove(directory, name)

        with contextlib.ExitStack() as stack:
            for module in _MODULES_WITH_EXECUTORS:
                target = f"tidemill.{module}.ThreadPoolExecutor"
                stack.enter_context(mock.patch(target, lambda *_: simulated.Executor(self.rng)))
            stack.enter_context(mock.patch("os.fsync", lambda _: None))
            stack.enter_context(
                mock.patch.multiple(RunDirectory, move=move_with_faults, remove=remove_with_faults)
            )
            yield

    def _inject_fault(self, point):
        if self._processes:
            self._processes[-1].inject_fault(point)

    def _run_uninterrupted(self, event_values):
        """Process `event_values`, taking only each step's time, commands and size from the journal."""
        engine = Engine(self.settings, load_state=lambda command: self._rollback_states[command.id])
        label_values = [record.value for record in self.cluster.topics[LABELS][0].read_committed()]
        remaining_values, outputs = {EVENTS: event_values, LABELS: label_values}, []

        def decode_next_batch(role, ranges):
            count = ranges[role].record_count if role in ranges else 0
            values, remaining_values[role] = remaining_values[role][:count], remaining_values[role][count:]
            if not values:
                return None
            table, decode_errors = JsonDecoder(self.settings).decode(values)
            return Batch(table, str, lambda _: {}, decode_errors)

        for manifest in (Manifest(**entry) for entry in self.read_output("journal") if "step" in entry):
            ranges = manifest.ranges
            batches = [decode_next_batch(role, ranges) for role in (EVENTS, LABELS)]
            drained = [role not in ranges or ranges[role].drained for role in (EVENTS, LABELS)]
            outputs.append(engine.process_step(Step(*batches, manifest.commands, manifest.now, *drained)))
        return engine, outputs


def _normalize_state(state):
    """Convert tables to text, so that NaN equals NaN and batch boundaries and column order are ignored."""
    if isinstance(state, dict):
        return {key: _normalize_state(value) for key, value in state.items()}
    if isinstance(state, pa.Table | pa.RecordBatch):
        return [repr(sorted(row.items())) for row in state.to_pylist()]
    if isinstance(state, list) and any(isinstance(item, pa.RecordBatch) for item in state):
        return [row for batch in state for row in _normalize_state(batch)]
    if isinstance(state, list):
        return list(map(_normalize_state, state))
    if isinstance(state, np.ndarray) and state.dtype.names:
        return {name: state[name] for name in state.dtype.names}
    return state
