"""Start offsets, warm starts from a backtest, and take-overs between live runs."""

import time

import pytest

from tests.kafka.support import generate_records, index_by_id, replay_records
from tidemill.errors import TidemillError


def test_a_start_time_skips_the_older_messages(live, client):
    start_time = int(time.time()) - 100
    live.write(generate_records(10), timestamp=[1000 * (start_time + second) for second in range(10)])
    live.run(f"kafka.start={start_time + 6}")
    assert sorted(index_by_id(live.read())) == [6, 7, 8, 9]


def test_latest_is_resolved_only_at_the_first_start(live):
    live.write(generate_records(10))
    assert live.run("kafka.start=latest")["events"] == 0
    live.write(generate_records(5, 10))
    assert live.run("kafka.start=latest")["events"] == 5


def test_the_overlap_with_a_backtest_is_learned_once(live, tmp_path):
    rows = generate_records(500)
    replay_records(tmp_path / "backtest", rows[:300])
    live.write(rows[200:])
    summary = live.run(start_from=str(tmp_path / "backtest" / "run"))
    assert (summary["events"], summary["learned"], summary["model_version"]) == (300, 200, 500)


@pytest.mark.parametrize("leading_run", ["old", "shadow"])
def test_changing_features_by_replay_shadow_run_and_switch(live, leading_run, tmp_path):
    rows, cross_setting = generate_records(600), 'features.crosses=[["x", "site"]]'
    live.write(rows[:300], partitions=2)
    live.run()
    replay_records(tmp_path / "backtest", rows[:200], cross_setting)
    shadow = live.derive_run("shadow", f"kafka.output_prefix={live.topic}.shadow")
    shadow.run(start_from=str(tmp_path / "backtest" / "run"))
    assert len(live.read("shadow.predictions")) == 300

    live.write(rows[300:400], partitions=2)
    (live if leading_run == "old" else shadow).run()
    live.write(rows[400:], partitions=2)
    summary = live.derive_run("new", "kafka.take_over=true").run(start_from=str(shadow.output_directory))
    assert sorted(index_by_id(live.read())) == list(range(600))
    assert summary["model_version"] == 600
    with pytest.raises(TidemillError, match="has taken over"):
        live.run()


def test_a_take_over_stops_a_live_run_and_repeats_no_prediction(live, client):
    live.write(generate_records(100))
    with live.run_in_background() as old_run:
        live.wait_for_predictions(100, old_run)
        with live.derive_run("new", "kafka.take_over=true").run_in_background() as new_run:
            for first_id in range(100, 1000, 100):
                live.write(generate_records(100, first_id))
            live.wait_for_predictions(1000, new_run)
            with pytest.raises(TidemillError, match="has taken over"):
                old_run.result(180)
    assert sorted(index_by_id(live.read())) == list(range(1000))
