"""Row limits for challengers that are slower than a live source."""

import dataclasses
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from tests.challengers.support import (
    BASE_RATE,
    HIGH_L2,
    TREE,
    add_prefix,
    build_engine,
    generate_events,
    process_steps,
    split_steps,
)
from tests.kafka.support import LiveRun, generate_records, index_by_id, replay_records
from tidemill.commands import ShedLoad, Skip
from tidemill.engine.load_shedding import SheddingOptions, TimeBudget
from tidemill.store.snapshots import SnapshotStore

TABLE = generate_events(8000, interaction=0, intercept=-1)
ESTIMATOR = add_prefix("challengers.estimator", BASE_RATE)
SLOW = add_prefix("challengers.slow", ["kind=river", "class=tests.challengers.estimators.SlowClassifier"])
REFIT = [*add_prefix("challengers.refit", ["kind=path", "refit_every=500"]), "path.count=5", "path.folds=0"]


@dataclasses.dataclass
class FakeClock:
    """Advances by `tick_seconds` on each read, so that each slice of rows costs that long."""

    tick_seconds: float = 0.0
    now: float = 0.0

    def monotonic(self):
        self.now += self.tick_seconds
        return self.now

    time = monotonic


def add_command(step, command):
    return dataclasses.replace(step, commands=[command])


@pytest.mark.parametrize(("row_seconds", "expected_fraction"), [(1e-6, 1.0), (1e-3, 1 / 30), (0.1, 1 / 3000)])
def test_a_challenger_is_limited_to_its_time_fraction(row_seconds, expected_fraction):
    clock, row_counts = FakeClock(), np.zeros(3000)
    budget = TimeBudget(0.25, SheddingOptions(clock))
    for step_index in range(3000):
        clock.now += 0.1  # The champion's time for a step of 1,000 rows.
        budget.refill()
        for rows in budget.iterate_slices(1000, int):
            clock.now += (rows.stop - rows.start) * row_seconds
            row_counts[step_index] = rows.stop
    assert row_counts[1000:].mean() / 1000 == pytest.approx(expected_fraction, rel=0.05)


@pytest.mark.parametrize("assignments", [[], ["challengers.native.kind=fm"]], ids=["main", "challenger"])
def test_compiled_models_are_never_limited(assignments):
    engine = build_engine(*assignments, shedding=SheddingOptions(FakeClock(), initial_seconds=0))
    (step,) = split_steps(TABLE[:100], 100)
    assert engine.process_step(add_command(step, ShedLoad())).processed_row_counts == {}
    assert {model.learned_count for model in engine.selector.models.values()} == {100}


@pytest.mark.parametrize("late_labels", [False, True])
def test_skipped_rows_are_neither_learned_nor_compared_and_prevent_a_promotion(late_labels):
    tree = add_prefix("challengers.tree", [*TREE, "sampler.kind=local", "promote=true"])
    engine, steps = (
        build_engine(HIGH_L2, *tree, late_labels=late_labels),
        split_steps(TABLE, 1000, late_labels),
    )
    served = process_steps(engine, [add_command(step, Skip(row_limits={"tree": 700})) for step in steps])
    assert served.equals(process_steps(build_engine(HIGH_L2, late_labels=late_labels), steps))
    summary = engine.get_summary()["challengers"]["tree"]
    assert summary["difference"] < -4 * summary["difference_standard_error"]
    if late_labels:
        assert np.isfinite(summary["expected"]["log_loss"])
    else:
        assert (summary["judged"] + summary["warmup_count"], summary["skipped"]) == (5600, 2400)


@pytest.mark.parametrize("late_labels", [False, True])
def test_a_multiclass_challenger_can_skip_rows(late_labels):
    table = TABLE.set_column(4, "y", pa.array(np.digitize(TABLE["a"].to_numpy(), [-1, 0, 1])))[:1200]
    tree = add_prefix("challengers.tree", [*TREE, "target=classes"])
    engine = build_engine("model.kind=softmax", *tree, late_labels=late_labels)
    for row_limit, step in zip([300, 0, 300], split_steps(table, 400, late_labels), strict=True):
        engine.process_step(add_command(step, Skip(row_limits={"tree": row_limit})))
    summary = engine.get_summary()["challengers"]["tree"]
    assert summary["failure"] is None
    assert 0 < summary["judged"] <= 600
    assert abs(summary["difference"]) < 1


@pytest.mark.parametrize("late_labels", [False, True])
@pytest.mark.parametrize(
    ("challenger", "initial_seconds"), [(ESTIMATOR, 0.6), (REFIT, 600)], ids=["estimator", "path"]
)
def test_the_journaled_row_counts_reproduce_a_live_run(challenger, initial_seconds, late_labels):
    shedding = SheddingOptions(FakeClock(tick_seconds=0.02), initial_seconds)
    live = build_engine(*challenger, late_labels=late_labels, shedding=shedding)
    steps, journal = split_steps(TABLE[:2400], 400, late_labels), []
    for first, second in zip(steps[::2], steps[1::2], strict=True):  # One command covers two steps.
        row_counts = Counter()
        for step in (add_command(first, ShedLoad()), second):
            row_counts.update(live.process_step(step).processed_row_counts)
        command = Skip.model_validate_json(Skip(row_limits=row_counts).model_dump_json())
        journal += [add_command(first, command), second]
    recovered = build_engine(*challenger, late_labels=late_labels)
    process_steps(recovered, journal)
    (summary,) = live.get_summary()["challengers"].values()
    assert summary["failure"] is None
    assert summary["learned"] > 0 < summary["skipped"]
    assert recovered.get_summary() == live.get_summary()


def test_a_path_refit_processed_in_short_slices_equals_that_of_a_replay():
    live = build_engine(*REFIT, late_labels=True, shedding=SheddingOptions(FakeClock()))
    replay, steps = build_engine(*REFIT, late_labels=True), split_steps(TABLE[:1500], 750, late_labels=True)
    live.selector.models["refit"].count_ready_rows = lambda row_count: min(row_count, 97)
    served = process_steps(live, [add_command(step, ShedLoad()) for step in steps])
    assert served.equals(process_steps(replay, steps))
    assert live.get_summary() == replay.get_summary()


def test_on_kafka_a_slow_challenger_skips_rows_and_recovery_skips_the_same(broker, topic, tmp_path):
    assignments = [HIGH_L2, "challengers.native.promote=true"]
    live = LiveRun(broker, topic, tmp_path / "run", (*assignments, *SLOW, "engine.batch_size=1000"))
    events = generate_records(7000)
    live.write(events)
    summary = live.run("engine.snapshot_every=1h")
    assert summary["champion"] == "native"
    assert summary["challengers"]["slow"]["skipped"] > 0 < summary["challengers"]["slow"]["learned"]
    assert index_by_id(live.read()) == replay_records(tmp_path / "replay", events, *assignments)

    for header in SnapshotStore(tmp_path / "run").list_headers():
        if header.event_count:  # Simulates a crash before the first snapshot with events.
            (tmp_path / "run" / "snapshots" / header.name).unlink()
    recovered = live.run()
    for key in ("challengers", "promotions"):
        assert recovered[key] == summary[key]
    assert len(live.read()) == len(events)
