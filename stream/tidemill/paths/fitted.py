"""One model from a path: prediction, explanation and saved state. Tables must be canonical."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from tidemill.paths.vocabulary import Vocabulary
from tidemill_models.learners.protocol import Predictions
from tidemill_models.paths.features import CURVE, MAIN_EFFECT, InputScales, PathModels, evaluate_features
from tidemill_models.types import F64, State, Task

_PLAIN_STATE_KEYS = ("features", "coefficients", "intercept", "summary", "plots")
"""Attributes that are stored under their own names, so renaming one changes the snapshot format."""


@dataclass
class FittedModel:
    """A linear model in `features`, which are `FEATURE` records that index `vocabulary`."""

    task: Task
    vocabulary: Vocabulary
    scales: InputScales
    ranges: F64
    """For each feature of `vocabulary`, its column's minimum and maximum in the training data, or NaN."""
    features: Any
    coefficients: F64
    intercept: float
    summary: dict[str, Any] = field(default_factory=dict)
    """The fit's entries in summary.json."""
    plots: dict[str, Any] = field(default_factory=dict)
    """The report's plot data for the whole path."""
    calibration: tuple[float, float] = (0.0, 1.0)
    """The intercept and slope that map a margin to log-odds. Only an SVM's differ from the default."""

    def compute_margins(self, table: pa.RecordBatch) -> F64:
        """Return the log-odds, SVM margin or predicted number of each row of `table`."""
        values = evaluate_features(self.vocabulary.build_matrix(table), self.features)
        return np.asarray(self.intercept + values @ self.coefficients)

    def predict(self, table: pa.RecordBatch) -> Predictions:
        """Return the margin and prediction of each row of `table`."""
        margins = self.compute_margins(table)
        log_odds = self.calibration[0] + self.calibration[1] * margins
        predictions = np.exp(-np.logaddexp(0, -log_odds)) if self.task == "binary" else margins
        return Predictions(margins, predictions, np.zeros(len(margins)))

    def count_nonzeros(self) -> int:
        return int(np.count_nonzero(self.coefficients))

    def get_top_features(self, count: int) -> list[dict[str, Any]]:
        """Return the top `count` features by `importance`: `abs(weight) * scale`, normalised to sum to 1."""
        features, coefficients = self._centred_model
        is_curve = features["second"] == CURVE
        importances = np.abs(coefficients) * self.scales.get_feature_scales(features)
        order = np.argsort(-importances, kind="stable")
        # A curve is listed once, represented by its knot of largest magnitude.
        knots, is_listed = order[is_curve[order]], ~is_curve
        is_listed[knots[np.unique(features["first"][knots], return_index=True)[1]]] = True
        top = order[is_listed[order]][:count]
        columns = self.vocabulary.get_column_names(features["first"][top])
        return [
            {
                "feature": f"{column} (curve)" if is_curve[index] else name,
                "column": column,
                "weight": float(coefficients[index]),
                "importance": float(importances[index] / importances[is_listed].sum()),
            }
            for index, name, column in zip(
                top, self.vocabulary.get_feature_names(features[top]), columns, strict=True
            )
        ]

    def compute_contributions(self, table: pa.RecordBatch, count: int) -> list[list[dict[str, Any]]]:
        """Return each row's `count` largest margin contributions by column, with numbers mean-centred."""
        (features, coefficients), centres = self._centred_model, self.scales.centres
        first, second, matrix = features["first"], features["second"], self.vocabulary.build_matrix(table)
        names = [*(column.name for column in self.vocabulary.columns), "(crosses)"]
        univariate = np.flatnonzero(second < 0)
        entries = coefficients[univariate], (univariate, self.vocabulary.column_indices[first[univariate]])
        by_column = sparse.csr_array(entries, (len(features), len(names)))
        baselines = np.where(second == MAIN_EFFECT, centres[first], 0) @ by_column
        contributions = (evaluate_features(matrix, features) @ by_column).toarray() - baselines
        if len(products := np.flatnonzero(second >= 0)):
            sides = first[products], second[products]
            left, right = (matrix[:, side].toarray() - centres[side] for side in sides)
            contributions[:, -1] = (left * right) @ coefficients[products]
        results = []
        for row in contributions:
            top = np.argsort(-np.abs(row), kind="stable")[: min(count, int(np.count_nonzero(row)))]
            results.append([{"column": names[index], "contribution": float(row[index])} for index in top])
        return results

    def get_curves(self, count: int) -> list[dict[str, Any]]:
        """Return the `count` most important numeric effects as points, over the training data's range."""
        features, coefficients = self._centred_model
        first, second, curves = features["first"], features["second"], []
        is_plotted = (
            self.vocabulary.get_numeric_mask()[first]
            & ~self.vocabulary.get_sensitive_mask()[first]
            & (second < 0)
        )
        importances = np.abs(coefficients) * self.scales.get_feature_scales(features)
        ranked = first[is_plotted][np.argsort(-importances[is_plotted], kind="stable")]
        for index in list(dict.fromkeys(ranked.tolist()))[:count]:
            slope = coefficients[(first == index) & (second == MAIN_EFFECT)].sum()
            is_knot, centre = (first == index) & (second == CURVE), self.scales.centres[index]
            kind, x, y = "curved", features["knot"][is_knot], coefficients[is_knot]
            if not is_knot.any():
                kind, x, y = "linear", self.ranges[index], np.zeros(2)
            column, y = self.vocabulary.get_column_names([index])[0], y + slope * (x - centre)
            if np.isfinite(x).all():  # A format-1 snapshot has no ranges.
                curves.append({"column": column, "kind": kind, "x": x.tolist(), "y": y.tolist()})
        return curves

    def get_state(self) -> State:
        scales = {"centres": self.scales.centres, "spreads": self.scales.scales, "ranges": self.ranges}
        plain = {key: getattr(self, key) for key in _PLAIN_STATE_KEYS}
        plain["calibration"] = list(self.calibration)
        return {"vocabulary": self.vocabulary.get_state(), "sizes": scales, **plain}

    @staticmethod
    def from_state(state: State, task: Task) -> "FittedModel":
        """Rebuild a model from `state`, which does not store its `task`."""
        scales = InputScales(state["sizes"]["centres"], state["sizes"]["spreads"])
        ranges = state["sizes"].get("ranges", np.full((len(scales.centres), 2), np.nan))
        plain = {key: state[key] for key in _PLAIN_STATE_KEYS}
        if "calibration" in state:
            plain["calibration"] = tuple(state["calibration"])
        return FittedModel(task, Vocabulary.from_state(state["vocabulary"]), scales, ranges, **plain)

    @cached_property
    def _centred_model(self) -> tuple[Any, F64]:
        models = PathModels(self.features, np.zeros(1), sparse.csr_array(self.coefficients[None]))
        return self.scales.centre_main_effects(models).get_model(0)
