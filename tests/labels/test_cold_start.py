"""Metrics and predictions before a late label has been learned."""

import numpy as np
import pandas as pd
import pytest

from tests.engine.support import compute_log_loss, sample_bernoulli
from tests.runtime.support import create_settings
from tests.support import run_replay

WINDOW_ROWS = 1000


def replay_with_late_labels(directory, x, labels):
    """Replay one event a second, with a window of `WINDOW_ROWS`. Return the summary and the predictions."""
    keys = pd.DataFrame({"id": np.arange(len(x)), "time": 1_700_000_000 + np.arange(len(x))})
    keys.assign(x=x).to_parquet(directory / "events.parquet")
    keys.assign(y=labels).to_parquet(directory / "labels.parquet")
    settings = create_settings(
        "data.id=id", "data.time=time", f"labels.window={WINDOW_ROWS}s", "labels.default=skip"
    )
    summary = run_replay(
        directory / "events.parquet", directory / "run", settings, directory / "labels.parquet"
    )
    return summary, pd.read_parquet(directory / "run" / "predictions")["prediction"].to_numpy()


def test_events_scored_before_any_label_are_warm_up_for_the_model_and_the_baseline(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=8000)
    labels = sample_bernoulli(random, 2 * x - 4)
    summary, predictions = replay_with_late_labels(tmp_path, x, labels)
    assert summary["warmup_count"] == pytest.approx(WINDOW_ROWS, abs=2)
    rows = slice(summary["warmup_count"], summary["warmup_count"] + summary["judged"])
    assert summary["log_loss"] == pytest.approx(compute_log_loss(labels[rows], predictions[rows]), rel=1e-6)
    assert summary["log_loss"] < summary["base_rate"]["log_loss"]


def test_predictions_are_not_confident_while_one_class_is_known_and_most_labels_are_pending(tmp_path):
    labels = (np.arange(6000) >= 3000).astype(int)
    _, predictions = replay_with_late_labels(tmp_path, np.zeros(6000), labels)
    assert predictions[: 2 * WINDOW_ROWS - 5].min() == 0.15
    assert predictions[2 * WINDOW_ROWS + 5 : 3000].max() < 0.01
