"""Faults at every point of the commit order. `TIDEMILL_CRASH_SCHEDULES=1000` runs more schedules."""

import collections
import os
import shutil

import pytest

from tests.kafka.schedules import FAULT_POINTS, FaultSchedule
from tidemill.errors import TidemillError
from tidemill.kafka.committer import KafkaCommitter
from tidemill.kafka.journal import Journal
from tidemill.runtime.runner import Runner

SCHEDULE_COUNT = max(int(os.environ.get("TIDEMILL_CRASH_SCHEDULES", 0)), 30)


def run_schedules(root_directory):
    fault_counts = collections.Counter()
    for seed in range(SCHEDULE_COUNT):
        try:
            schedule = FaultSchedule(seed, root_directory / str(seed)).run()
            schedule.verify_exactly_once()
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise
        fault_counts += schedule.fault_counts
        shutil.rmtree(schedule.run_directory)
    return fault_counts


def test_output_and_state_equal_those_of_an_uninterrupted_run(tmp_path):
    fault_counts = run_schedules(tmp_path)
    print(f"{SCHEDULE_COUNT} schedules, {fault_counts.total()} faults: {sorted(fault_counts.items())}")
    # Points that a process visits only at startup need many schedules to be covered.
    rare_points = {"create", "before fence"} if SCHEDULE_COUNT < 300 else set()
    assert {point for kind, point in fault_counts if kind == "crash"} >= set(FAULT_POINTS) - rare_points
    assert {kind for kind, _ in fault_counts} == {"crash", "error", "stall", "stop"}


def test_a_seed_determines_the_whole_schedule(tmp_path):
    first, second = (FaultSchedule(4, tmp_path / name).run() for name in "ab")
    assert first.fault_counts == second.fault_counts
    assert first.read_output("predictions") == second.read_output("predictions")


def commit_output_before_manifest(monkeypatch):
    commit = Journal.commit

    def commit_in_two_transactions(journal, entries, outputs, group_offsets):
        commit(journal, [], outputs, group_offsets)
        return commit(journal, entries, [], {})

    monkeypatch.setattr(Journal, "commit", commit_in_two_transactions)


def save_snapshot_before_commit(monkeypatch):
    save_snapshot = Runner._save_snapshot

    def save_uncommitted_state(runner):
        committer = runner._committer
        # A valid journal offset, so that the order is the only defect.
        journal_offset = {"journal_offset": committer.committed_position.journal_offset}
        runner._checkpoints.save_snapshot(committer.processed_position.model_copy(update=journal_offset))
        runner._checkpoints.wait()
        save_snapshot(runner)

    monkeypatch.setattr(Runner, "_save_snapshot", save_uncommitted_state)


def truncate_journal_before_snapshot(monkeypatch):
    prune = KafkaCommitter.prune
    monkeypatch.setattr(
        KafkaCommitter, "prune", lambda committer, _: prune(committer, committer.committed_position)
    )


@pytest.mark.parametrize(
    "break_commit_order",
    [commit_output_before_manifest, save_snapshot_before_commit, truncate_journal_before_snapshot],
)
def test_a_broken_commit_order_fails(break_commit_order, monkeypatch, tmp_path):
    break_commit_order(monkeypatch)
    with pytest.raises((AssertionError, TidemillError)) as failure:
        run_schedules(tmp_path)
    print(failure.exconly())
