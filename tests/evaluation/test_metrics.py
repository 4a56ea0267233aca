import json

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference

from tests.challengers.support import build_engine
from tidemill_models.evaluation.metrics import MAX_HISTORY_POINTS, Metrics
from tidemill_models.types import TASKS


def generate_stream(task, row_count, seed=0, intercept=-1.0):
    """Return `row_count` labels, the true model's predictions, weights and row numbers."""
    random = np.random.default_rng(seed)
    margins = intercept + random.normal(size=row_count)
    if task == "binary":
        predictions = expit(margins)
        labels = random.random(row_count) < predictions
    elif task == "count":
        predictions = np.exp(margins)
        labels = random.poisson(predictions)
    elif task == "number":
        predictions = 1000 + margins
        labels = random.normal(predictions)
    else:
        predictions = softmax(2 * random.normal(size=(row_count, 4)), axis=1)
        labels = random.multinomial(1, predictions).argmax(axis=1)
    return labels.astype(float), predictions, random.uniform(0.5, 2, row_count), np.arange(row_count)


def evaluate(task, columns, batch_size=10**9, metrics=None, **options):
    metrics = metrics or Metrics(task, **options)
    for start in range(0, len(columns[0]), batch_size):
        metrics.update(*(column[start : start + batch_size] for column in columns))
    return metrics


@pytest.mark.parametrize("intercept", [0.0, -7.0])
def test_binary_metrics_match_scikit_learn_for_common_and_rare_positives(intercept):
    labels, scores, weights, _ = columns = generate_stream("binary", 200_000, intercept=intercept)
    summary = evaluate("binary", columns).get_summary()
    weighted = {"sample_weight": weights}
    assert summary["log_loss"] == pytest.approx(reference.log_loss(labels, scores, **weighted))
    assert summary["rmse"] == pytest.approx(reference.root_mean_squared_error(labels, scores, **weighted))
    assert summary["error_rate"] == pytest.approx(reference.zero_one_loss(labels, scores > 0.5, **weighted))
    assert summary["auc"] == pytest.approx(reference.roc_auc_score(labels, scores, **weighted), abs=2e-4)
    precision = reference.average_precision_score(labels, scores, **weighted)
    assert summary["average_precision"] == pytest.approx(precision, rel=0.02)
    explained = reference.d2_log_loss_score(labels, scores, **weighted)
    assert summary["deviance_explained"] == pytest.approx(explained, abs=0.005)
    assert summary["calibration"] == pytest.approx((weights @ scores) / (weights @ labels))


@pytest.mark.parametrize(
    ("task", "name", "oracle"),
    [
        ("number", "rmse", reference.root_mean_squared_error),
        ("count", "poisson_deviance", reference.mean_poisson_deviance),
        ("classes", "log_loss", reference.log_loss),
        ("classes", "error_rate", lambda y, p, **k: reference.zero_one_loss(y, p.argmax(axis=1), **k)),
    ],
)
def test_other_losses_match_scikit_learn(task, name, oracle):
    labels, predictions, weights, _ = columns = generate_stream(task, 5000)
    summary = evaluate(task, columns).get_summary()
    assert summary[name] == pytest.approx(oracle(labels, predictions, sample_weight=weights))


def test_the_baseline_uses_only_earlier_labels():
    labels, scores, _, rows = generate_stream("binary", 500)
    rates = (np.cumsum(labels) - labels + 0.5) / (rows + 1)
    for scale in (1e-6, 1.0, 1e6):
        summary = evaluate("binary", (labels, scores, np.full(500, scale), rows)).get_summary()
        assert summary["base_rate"]["log_loss"] == pytest.approx(reference.log_loss(labels, rates))


def test_recent_metrics_are_those_of_the_last_rows():
    labels, scores, _, rows = generate_stream("binary", 5050)
    recent = evaluate("binary", (labels, scores, np.ones(5050), rows), window=1000).get_summary()["recent"]
    losses = -np.log(np.where(labels == 1, scores, 1 - scores))[-950:]
    assert recent["judged"] == 950
    assert recent["loss"] == pytest.approx(losses.mean())
    assert recent["loss_standard_error"] == pytest.approx(losses.std() / np.sqrt(950))


@pytest.mark.parametrize("task", TASKS)
def test_results_are_independent_of_batch_size_and_restarts(task):
    columns = generate_stream(task, 9000)
    columns[0][::13] = np.nan
    expected = evaluate(task, columns, window=500)
    first = evaluate(task, [column[:700] for column in columns], batch_size=1, window=500)
    state = first.get_state()
    evaluate(task, columns, metrics=first)
    resumed = Metrics(task, window=500)
    resumed.set_state(state)
    evaluate(task, [column[700:] for column in columns], batch_size=7, metrics=resumed)
    assert (resumed.get_summary(), resumed.get_report()) == (expected.get_summary(), expected.get_report())
    assert expected.get_summary()["judged"] == np.isfinite(columns[0]).sum()


def test_classes_may_appear_late():
    labels, weights, rows = np.array([0.0, 1, 2, 2]), np.ones(4), np.arange(4)
    probabilities = np.array([[1, 0, 0], [1, 0, 0], [0.5, 0.5, 0], [0.2, 0.2, 0.6]])
    incremental = Metrics("classes")
    for row, width in enumerate([1, 1, 2, 3]):
        incremental.update(labels[[row]], probabilities[[row], :width], weights[[row]], rows[[row]])
    assert (
        incremental.get_summary() == evaluate("classes", (labels, probabilities, weights, rows)).get_summary()
    )
    assert incremental.get_summary()["error_rate"] == 0.5


@pytest.mark.parametrize("task", TASKS)
def test_merged_shards_give_the_metrics_of_all_rows(task):
    labels, predictions, weights, _ = columns = generate_stream(task, 30_000)
    merged = Metrics(task)
    for rows_slice in (slice(0, 4000), slice(4000, None)):
        shard = (
            labels[rows_slice],
            predictions[rows_slice],
            weights[rows_slice],
            np.arange(len(labels[rows_slice])),
        )
        merged.merge(evaluate(task, shard).get_state())
    expected = evaluate(task, columns).get_summary()
    for name in ("judged", "loss", "auc", "rmse", "error_rate"):
        assert merged.get_summary().get(name) == pytest.approx(expected.get(name))
    rows = merged.get_report()["history"]["row"]
    assert rows == sorted(rows) and rows[-1] == 30_000


def test_the_threshold_minimises_the_misclassification_cost():
    labels, scores, weights, _ = columns = generate_stream("binary", 200_000)
    metrics = build_engine("evaluation.false_negative_cost=4").selector.evaluator.metrics
    threshold = evaluate("binary", columns, metrics=metrics).get_summary()["threshold"]
    predicted_positive = scores >= threshold["value"]
    costs = np.where(labels == 1, 4 * ~predicted_positive, predicted_positive)
    assert threshold["if_calibrated"] == 0.2
    assert threshold["value"] == pytest.approx(0.2, abs=0.02)
    assert threshold["cost_per_event"] == pytest.approx(np.average(costs, weights=weights))


def test_curve_points_lie_on_the_exact_curves():
    labels, scores, weights, _ = columns = generate_stream("binary", 3000)
    curves = evaluate("binary", columns).get_report()["overall"]["curves"]
    for index in range(1, len(curves["thresholds"]), 20):
        predicted_positive = scores >= curves["thresholds"][index]
        matrix = reference.confusion_matrix(labels, predicted_positive, sample_weight=weights)
        assert curves["recall"][index] == pytest.approx(matrix[1, 1] / matrix[1].sum())
        assert curves["false_positive_rate"][index] == pytest.approx(matrix[0, 1] / matrix[0].sum())
        assert curves["precision"][index] == pytest.approx(matrix[1, 1] / matrix[:, 1].sum())
    assert curves["recall"][-1] == curves["false_positive_rate"][-1] == 1


@pytest.mark.parametrize("task", TASKS)
def test_a_true_model_is_calibrated_in_every_bin(task):
    bins = evaluate(task, generate_stream(task, 100_000)).get_report()["overall"]["calibration_bins"]
    assert len(bins) == 10
    for entry in bins:
        assert entry["mean_label"] == pytest.approx(entry["mean_prediction"], abs=0.05)
    assert bins[-1]["mean_label"] - bins[0]["mean_label"] > 0.3


def test_history_is_bounded_and_locates_a_loss_increase():
    labels, *_ = columns = generate_stream("binary", 300_000)
    labels[200_000:] = 1 - labels[200_000:]
    history = evaluate("binary", columns).get_report()["history"]
    assert MAX_HISTORY_POINTS // 2 <= len(history["row"]) <= MAX_HISTORY_POINTS
    assert history["loss_so_far"][-1] == pytest.approx(evaluate("binary", columns).get_summary()["loss"])
    is_above_baseline = np.greater(history["loss"], history["base_rate_loss"])
    assert history["row"][np.argmax(is_above_baseline)] == pytest.approx(200_000, abs=4096)


@pytest.mark.parametrize("task", ["binary", "classes"])
def test_expected_loss_is_the_loss_of_a_calibrated_model(task):
    columns = generate_stream(task, 40_000)
    metrics, chunked = evaluate(task, columns), Metrics(task)
    assert "expected" not in metrics.get_summary()
    metrics.update_expected_loss(columns[1])
    for chunk in np.array_split(columns[1], 77):
        chunked.update_expected_loss(chunk)
    expected = metrics.get_summary()["expected"]
    assert expected == {"log_loss": pytest.approx(metrics.get_summary()["loss"], rel=0.02), "estimate": True}
    assert chunked.get_summary()["expected"] == expected


@pytest.mark.parametrize("task", ["binary", "number", "count"])
@pytest.mark.parametrize(
    ("labels", "predictions"),
    [([], []), ([0], [0]), ([1, 1], [0, 1]), ([np.nan, -np.inf], [0.5, 0.5]), ([1, 0], [1e300, np.nan])],
)
def test_degenerate_streams_give_valid_json(task, labels, predictions):
    row_count = len(labels)
    columns = np.array(labels, float), np.array(predictions, float), np.ones(row_count), np.arange(row_count)
    metrics = evaluate(task, columns)
    assert json.loads(json.dumps([metrics.get_summary(), metrics.get_report()], allow_nan=False))


def test_zero_columns_for_unseen_classes_do_not_change_the_expected_loss():
    narrow, wide = Metrics("classes"), Metrics("classes")
    for scores in (np.zeros((3, 0)), np.ones((3, 1)), np.full((3, 2), 0.5)):
        narrow.update_expected_loss(scores)
        wide.update_expected_loss(np.pad(scores, ((0, 0), (0, 4 - scores.shape[1]))))
    assert narrow.get_summary() == wide.get_summary()
