"""Explanations of a hashed model: top features, partial effect curves and per-row contributions."""

from typing import Any

import numpy as np

from tidemill_models.features import names as name_table
from tidemill_models.features.catalog import derive_entries
from tidemill_models.features.columns import MAX_Z
from tidemill_models.features.encoder import EncodedBatch, Encoder
from tidemill_models.features.rows import Kind
from tidemill_models.learners.coefficients import LinearForm
from tidemill_models.learners.protocol import Learner
from tidemill_models.types import F64

_CURVE_POINT_COUNT = 60


def get_top_features(encoder: Encoder, learner: Learner, count: int) -> list[dict[str, Any]]:
    """Return up to `count` named features, in decreasing order of squared weight times precision.

    A numeric feature's weight is per unit of the input, and its curve counts as one more feature. For
    multiclass, a feature has its largest coefficient over the classes, and that class's index.
    """
    entries, indices = encoder.feature_names, name_table.list_entry_indices(encoder.feature_names)
    feature_hashes = entries["feature_hash"][indices]
    weights, classes = learner.get_coefficients(feature_hashes), None
    if weights.ndim == 2:
        weights, classes = weights.max(axis=1, initial=0), weights.argmax(axis=1)
    effects = weights**2 * learner.get_precisions(feature_hashes)
    knots = np.flatnonzero((entries["feature_type"][indices] == name_table.KNOT) & (effects > 0))
    knots = knots[np.argsort(-effects[knots], kind="stable")]
    knot_columns = entries["column"][indices[knots]]
    curve_effects = np.bincount(knot_columns, effects[knots])
    columns, first_indices = np.unique(knot_columns, return_index=True)
    effects[knots] = 0
    effects[knots[first_indices]] = curve_effects[columns]

    features = []
    for index in _select_largest(effects, count):
        entry, weight = entries[indices[index]], float(weights[index])
        column = encoder.column_names[entry["column"]]
        feature = {
            "feature": name_table.format_feature_name(entry, encoder.feature_names, encoder.column_names),
            "column": column,
            "weight": weight,
            "importance": float(effects[index] / effects.sum()),
        }
        if entry["feature_type"] == name_table.LINEAR:
            weight_per_unit = weight * float(encoder.columns[entry["column"]]["inverse_std"])
            feature |= {"weight": weight_per_unit, "weight_per_sd": weight}
        elif entry["feature_type"] == name_table.KNOT:
            feature["feature"] = f"{column} (curve)"
        features.append(feature if classes is None else feature | {"class": int(classes[index])})
    return features


def get_curves(encoder: Encoder, learner: Learner, count: int) -> list[dict[str, Any]]:
    """Return the `count` largest effects of numeric columns on the margin, over their mean ± 3 std."""
    if learner.task == "classes":
        return []
    knots = encoder.feature_names.compress(encoder.feature_names["feature_type"] == name_table.KNOT)
    knots = knots[np.lexsort((knots["payload"].view(np.float64), knots["column"]))]
    knot_weights = learner.get_coefficients(np.ascontiguousarray(knots["feature_hash"]))
    slopes = learner.get_coefficients(encoder.columns["seed"].astype(np.uint32))
    candidates = []
    for index, column in enumerate(encoder.columns):
        mean, std, inverse_std = column["mean"], column["std"], column["inverse_std"]
        if column["kind"] != Kind.NUMBER or column["sensitive"] or not inverse_std:
            continue
        knot_slice = slice(*np.searchsorted(knots["column"], [index, index + 1]))
        locations, weights = knots["payload"][knot_slice].view(np.float64), knot_weights[knot_slice]
        low, high = mean - 3 * std, mean + 3 * std
        if len(locations):
            low, high = np.clip([low, high], locations[0], locations[-1])
        x = np.linspace(low, high, _CURVE_POINT_COUNT)
        z_scores = (x - mean) * inverse_std
        y = slopes[index] * np.clip(z_scores, -MAX_Z, MAX_Z)
        if len(locations):
            y += np.interp(x, locations, weights) - np.interp(mean, locations, weights)
        if effect := np.average(y**2, weights=np.exp(-0.5 * z_scores**2)):
            candidates.append(
                (effect, {"column": encoder.column_names[index], "x": x.tolist(), "y": y.tolist()})
            )
    return [curve for _, curve in sorted(candidates, key=lambda pair: -pair[0])[:count]]


def get_contributions(
    encoder: Encoder, learner: Learner, encoded: EncodedBatch, predictions: F64, count: int
) -> list[list[dict[str, Any]]]:
    """For each traced row of `encoded`, return the `count` columns that change its margin most."""
    rows, column_values, ranges = encoded
    names = [*(encoder.column_names[index] for index in column_values.column_indices), "(crosses)"]
    result = []
    for row, (start, end) in enumerate(zip(rows.starts, rows.ends, strict=True)):
        coefficients = learner.get_coefficients(rows.feature_hashes[start:end])
        if coefficients.ndim == 2:
            coefficients = coefficients[:, predictions[row].argmax()]
        cumulative_sums = np.concatenate([[0], np.cumsum(coefficients * rows.values[start:end])])
        sums = np.diff(cumulative_sums[np.concatenate([[start], ranges[:, row, 1], [end]]) - start])
        indices = _select_largest(np.abs(sums), count)
        result.append([{"column": names[index], "contribution": float(sums[index])} for index in indices])
    return result


def _select_largest(values: F64, count: int) -> np.ndarray:
    """Return the indices of up to `count` non-zero `values`, largest first and otherwise in order."""
    cutoff = np.partition(values, -count)[-count] if 0 < count < len(values) else 0
    indices = np.flatnonzero((values >= cutoff) & (values != 0))
    return np.asarray(indices[np.argsort(-values[indices], kind="stable")[:count]])


def linearize_columns(encoder: Encoder, form: LinearForm) -> tuple[F64, F64]:
    """Return each column's slope per input unit, with shape (heads, columns), and each head's intercept.

    A curve is replaced by its least-squares line, for normally distributed values within its knots. A column
    that is not numeric has a slope of 0.
    """
    entries = derive_entries(encoder, name_table.get_entries(encoder.feature_names))
    feature_hashes = np.ascontiguousarray(entries["feature_hash"])
    weights = form.get_terms(feature_hashes).weights.sum(axis=2)
    precisions = form.learner.get_precisions(feature_hashes)
    slopes = np.zeros((len(encoder.columns), form.head_count))
    is_linear = entries["feature_type"] == name_table.LINEAR
    indices = entries["column"][is_linear]
    slopes[indices] = weights[is_linear] * encoder.columns["inverse_std"][indices, None]
    intercepts = form.offset + form.get_intercept().weights[0].sum(axis=1) - encoder.columns["mean"] @ slopes
    # A penalty also zeroes knots that have had data.
    has_data = weights.any(axis=1) if form.learner.penalty is None else precisions > 0
    knots = np.flatnonzero((entries["feature_type"] == name_table.KNOT) & has_data)
    indices, starts = np.unique(entries["column"][knots], return_index=True)
    z_scores = np.linspace(-3, 3, _CURVE_POINT_COUNT)
    densities = np.exp(-0.5 * z_scores**2)
    densities /= densities.sum()
    for index, rows in zip(indices, np.split(knots, starts[1:]), strict=False):
        column, locations = encoder.columns[index], entries["payload"][rows].view(np.float64)
        x = np.clip(column["mean"] + column["std"] * z_scores, locations[0], locations[-1])
        y = np.column_stack([np.interp(x, locations, head_weights) for head_weights in weights[rows].T])
        deviations = x - densities @ x
        slope = (densities * deviations) @ y / (densities @ deviations**2) if np.ptp(x) else 0.0
        slopes[index] += slope
        intercepts += densities @ y - slope * (densities @ x)
    return slopes.T, intercepts
