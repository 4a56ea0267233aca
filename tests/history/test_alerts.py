"""`evaluation.alert_rate`: the column `alert`, and the summary's precision and recall."""

import numpy as np
import pytest

from tests.engine.support import flatten_columns, predict_table, sample_bernoulli, train_engine
from tidemill.errors import UsageError

RATE = 0.02


@pytest.fixture(scope="module")
def events():
    random = np.random.default_rng(0)
    x = random.normal(size=40_000)
    return {"x": x, "label": sample_bernoulli(random, 2 * x - 4)}


def test_the_column_flags_the_budget_and_the_summary_describes_the_top_events(events):
    harness = train_engine(events, f"evaluation.alert_rate={RATE}")
    alerts, summary = harness.get_column("alert"), harness.engine.get_summary()["alerts"]
    assert alerts.mean() == pytest.approx(RATE, rel=0.1) and events["x"][5000:][alerts[5000:]].min() > 1.5
    top = np.argsort(-harness.predictions[1:])[: int(RATE * len(alerts))] + 1
    assert summary["threshold"] == pytest.approx(harness.predictions[top].min(), rel=0.02)
    assert summary["precision"] == pytest.approx(events["label"][top].mean(), abs=0.005)
    assert summary["recall"] == pytest.approx(events["label"][top].sum() / events["label"].sum(), abs=0.005)
    frozen = predict_table(harness.engine, flatten_columns(events))["alert"].to_numpy(zero_copy_only=False)
    assert frozen.mean() == pytest.approx(RATE, rel=0.25)


def test_alerts_do_not_depend_on_the_batch_size(events):
    settings = f"evaluation.alert_rate={RATE}", "evaluation.window=100"
    whole, split = (
        train_engine(events, *settings, batch_size=size).get_column("alert") for size in (40_000, 333)
    )
    np.testing.assert_array_equal(whole, split)


def test_a_budget_needs_two_classes(events):
    with pytest.raises(UsageError, match="two classes"):
        train_engine(events, "evaluation.alert_rate=0.1", "model.kind=linear")
