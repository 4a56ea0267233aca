"""Named metrics and curves from an accumulator. An undefined metric (AUC with no positives) is None."""

import math
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np

from tidemill_models.evaluation import accumulator as layout
from tidemill_models.evaluation.accumulator import BASELINE, BIN_COUNT, LABEL, LOSS, MODEL, SUM_COUNT, WEIGHT
from tidemill_models.types import F64, Task

LOSS_NAMES: dict[Task, Literal["log_loss", "mean_squared_error", "poisson_deviance"]] = {
    "binary": "log_loss",
    "classes": "log_loss",
    "number": "mean_squared_error",
    "count": "poisson_deviance",
}
_CURVE_POINT_COUNT = 200
_CALIBRATION_BIN_COUNT = 10
_BIN_ODDS = ((np.arange(BIN_COUNT) + layout.FIRST_BIN) << layout.DROPPED_BITS).view(np.float64)
BIN_LOWER_EDGES = _BIN_ODDS / (1 + _BIN_ODDS)


@dataclass(frozen=True)
class Costs:
    """The cost of each kind of misclassification, and the fraction of events that can be reviewed."""

    false_positive: float = 1.0
    false_negative: float = 1.0
    alert_rate: float | None = None


class ModelMetrics(TypedDict, total=False):
    """The metrics reported for both the model and the baseline. The task determines which keys exist."""

    loss: float | None
    log_loss: float | None
    mean_squared_error: float | None
    poisson_deviance: float | None
    error_rate: float | None
    rmse: float | None
    mean_prediction: float | None
    calibration: float | None
    auc: float | None


class WindowMetrics(ModelMetrics, total=False):
    """The metrics of one set of rows. `judged` is their number, and `base_rate` the baseline's metrics."""

    judged: int
    loss_standard_error: float | None
    gain: float | None
    gain_standard_error: float | None
    deviance_explained: float | None
    calibration_error: float | None
    base_rate: ModelMetrics
    mean_label: float | None
    average_precision: float | None
    threshold: dict[str, float] | None
    alerts: dict[str, float] | None


class ChartData(TypedDict):
    calibration_bins: list[dict[str, float]]
    curves: dict[str, list[float]] | None


class RocCurve:
    """The weights of the positives and the negatives at or above each threshold, in decreasing order."""

    def __init__(self, accumulator: F64) -> None:
        weights, labels, _ = accumulator[SUM_COUNT:].reshape(BIN_COUNT, 3).T
        bins = np.flatnonzero(weights)[::-1]
        self.thresholds = np.append(1.0, BIN_LOWER_EDGES[bins])
        self.true_positives = np.append(0.0, np.cumsum(labels[bins]))
        self.false_positives = np.append(0.0, np.cumsum(weights[bins] - labels[bins]))
        self.has_both_classes = bool(self.true_positives[-1] > 0 and self.false_positives[-1] > 0)
        if self.has_both_classes:
            self.recall = self.true_positives / self.true_positives[-1]
            self.false_positive_rate = self.false_positives / self.false_positives[-1]
            precision = self.true_positives[1:] / (self.true_positives[1:] + self.false_positives[1:])
            self.precision = np.append(precision[0], precision)  # Undefined at the first threshold.

    def get_points(self) -> dict[str, list[float]]:
        """Return the ROC and precision-recall curves, at points evenly spaced along the ROC curve."""
        length = self.recall + self.false_positive_rate
        indices = np.unique(np.searchsorted(length, np.linspace(0, length[-1], _CURVE_POINT_COUNT)))
        names = ("thresholds", "false_positive_rate", "recall", "precision")
        return {name: getattr(self, name)[indices].tolist() for name in names}

    def find_optimal_threshold(self, costs: Costs) -> dict[str, float]:
        """Return the threshold that minimises `costs`, where predictions at or above it are positive."""
        false_negatives = self.true_positives[-1] - self.true_positives
        total_costs = costs.false_positive * self.false_positives + costs.false_negative * false_negatives
        best = np.argmin(total_costs)
        return {
            "value": float(self.thresholds[best]),
            "if_calibrated": costs.false_positive / (costs.false_positive + costs.false_negative),
            "cost_per_event": float(total_costs[best] / (self.true_positives[-1] + self.false_positives[-1])),
            "precision": float(self.precision[best]),
            "recall": float(self.recall[best]),
            "false_positive_rate": float(self.false_positive_rate[best]),
        }

    def find_budget_threshold(self, rate: float) -> dict[str, float]:
        """Return the threshold that the fraction `rate` of events exceeds, interpolated in its bin."""
        flagged = self.true_positives + self.false_positives
        budget = rate * flagged[-1]
        true_positives = float(np.interp(budget, flagged, self.true_positives))
        return {
            "rate": rate,
            "threshold": float(self.thresholds[np.searchsorted(flagged, budget)]),
            "precision": float(true_positives / budget),
            "recall": float(true_positives / self.true_positives[-1]),
        }


def safe_divide(numerator: float, denominator: float) -> float | None:
    """Return `numerator` / `denominator`, or None if that is not finite."""
    quotient = float(numerator) / float(denominator) if denominator else math.nan
    return quotient if math.isfinite(quotient) else None


def _safe_sqrt(value: float | None) -> float | None:
    return None if value is None else math.sqrt(max(value, 0.0))


def _compute_standard_error(sums: list[float], offset: int, total: float) -> float | None:
    """Return the standard error of a weighted mean with moments at `offset`, assuming independent rows."""
    mean = safe_divide(total, sums[WEIGHT])
    if mean is None or sums[layout.ROW_COUNT] < 2:
        return None
    sum_of_squares = sums[offset + 1] - 2 * mean * sums[offset] + mean * mean * sums[layout.SQUARED_WEIGHT]
    return _safe_sqrt(safe_divide(sum_of_squares, sums[WEIGHT] * sums[WEIGHT]))


def _compute_model_metrics(task: Task, sums: list[float], offset: int) -> ModelMetrics:
    metrics: ModelMetrics = {"loss": safe_divide(sums[offset + LOSS], sums[WEIGHT])}
    metrics[LOSS_NAMES[task]] = metrics["loss"]
    if task in ("binary", "classes"):
        metrics["error_rate"] = safe_divide(sums[offset + layout.MISCLASSIFIED], sums[WEIGHT])
    if task != "classes":
        metrics["rmse"] = _safe_sqrt(safe_divide(sums[offset + layout.SQUARED_ERROR], sums[WEIGHT]))
        metrics["mean_prediction"] = safe_divide(sums[offset + layout.PREDICTION], sums[WEIGHT])
        metrics["calibration"] = safe_divide(sums[offset + layout.PREDICTION], sums[LABEL])
    return metrics


def _compute_calibration_bins(accumulator: F64) -> list[dict[str, float]]:
    """Return the mean prediction and mean label in bins of about equal weight, by increasing prediction."""
    histogram = accumulator[SUM_COUNT:].reshape(BIN_COUNT, 3)
    histogram = histogram[histogram[:, 0] > 0]
    if not len(histogram):
        return []
    weights = histogram[:, 0]
    groups = np.floor((np.cumsum(weights) - weights / 2) / weights.sum() * _CALIBRATION_BIN_COUNT)
    sums = np.add.reduceat(histogram, np.unique(groups, return_index=True)[1])
    bins = [
        {"weight": weight, "mean_label": label / weight, "mean_prediction": prediction / weight}
        for weight, label, prediction in sums[np.isfinite(sums).all(axis=1)].tolist()
    ]
    return sorted(bins, key=lambda entry: entry["mean_prediction"])


def compute_metrics(task: Task, accumulator: F64, costs: Costs) -> WindowMetrics:
    """Return the metrics of the rows in `accumulator`. `costs` determine the reported threshold."""
    sums: list[float] = accumulator[:SUM_COUNT].tolist()
    loss, base_loss = sums[MODEL + LOSS], sums[BASELINE + LOSS]
    bins = _compute_calibration_bins(accumulator)
    error_sum = sum(entry["weight"] * abs(entry["mean_label"] - entry["mean_prediction"]) for entry in bins)
    metrics: WindowMetrics = {
        "judged": int(sums[layout.ROW_COUNT]),
        **_compute_model_metrics(task, sums, MODEL),  # type: ignore[typeddict-item]
        "loss_standard_error": _compute_standard_error(sums, layout.LOSS_MOMENTS, loss),
        "gain": safe_divide(base_loss - loss, sums[WEIGHT]),
        "gain_standard_error": _compute_standard_error(sums, layout.GAIN_MOMENTS, base_loss - loss),
        "deviance_explained": safe_divide(base_loss - loss, base_loss),
        "calibration_error": safe_divide(error_sum, sums[WEIGHT]),
        "base_rate": _compute_model_metrics(task, sums, BASELINE),
    }
    if task != "classes":
        metrics["mean_label"] = safe_divide(sums[LABEL], sums[WEIGHT])
    if task == "binary":
        metrics["auc"] = metrics["average_precision"] = metrics["threshold"] = None
        if (curve := RocCurve(accumulator)).has_both_classes:
            metrics["auc"] = float(np.trapezoid(curve.recall, curve.false_positive_rate))
            metrics["average_precision"] = float(np.sum(np.diff(curve.recall) * curve.precision[1:]))
            metrics["threshold"] = curve.find_optimal_threshold(costs)
        if costs.alert_rate:
            metrics["alerts"] = (
                curve.find_budget_threshold(costs.alert_rate) if curve.has_both_classes else None
            )
        metrics["base_rate"]["auc"] = 0.5 if curve.has_both_classes else None
    return metrics


def compute_chart_data(task: Task, accumulator: F64) -> ChartData:
    """Return the calibration bins of `accumulator` and, for a binary `task`, its curves."""
    curve = RocCurve(accumulator) if task == "binary" else None
    points = curve.get_points() if curve and curve.has_both_classes else None
    return {"calibration_bins": _compute_calibration_bins(accumulator), "curves": points}
