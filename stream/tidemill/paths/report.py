"""The tables, summary and plot data of a fitted path. The string keys in this module are public names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from tidemill.paths.builder import TrainingData
from tidemill.paths.dataset import LabelledRows
from tidemill.paths.fitting import Fit
from tidemill.paths.standardisation import describe_coefficients
from tidemill.paths.vocabulary import RARE_COUNT
from tidemill.settings import Settings
from tidemill_models.features.rows import Kind
from tidemill_models.paths.features import CURVE
from tidemill_models.paths.losses import Response

_INTERCEPT = "(intercept)"
_METRIC_NAMES = {"squared": "rmse", "logistic": "log_loss", "hinge": "hinge_loss"}
_MAX_PLOTTED_CURVES = 30
_MAX_LISTED_FEATURES = 10
_MAX_LISTED_PAIRS = 200


class PathInput(NamedTuple):
    """The training data of a path job, the number of events read, and the `data.holdout` rows."""

    training: TrainingData
    event_count: int
    holdout: LabelledRows | None = None


def iterate_path_tables(fit: Fit) -> Iterator[pa.RecordBatch]:
    """Yield path.csv one penalty at a time: the intercept and the non-zero coefficients."""
    models = fit.path.models
    used = np.unique(models.coefficients.indices)
    names = pa.array([_INTERCEPT, *fit.vocabulary.get_feature_names(models.features[used])])
    for index, (intercept, row) in enumerate(zip(models.intercepts, models.coefficients, strict=True)):
        features = names.take(np.append(0, np.searchsorted(used, row.indices) + 1))
        columns = [
            np.full(len(features), fit.get_index_value(index)),
            features,
            np.append(intercept, row.data),
        ]
        yield pa.record_batch(columns, (fit.index_name, "feature", "coefficient"))


def build_coefficient_table(fit: Fit) -> pa.RecordBatch:
    """Return coefficients.csv: the selected model, with intervals if `fit` has them."""
    models = fit.path.models
    row = models.coefficients[[fit.selected_index]]
    columns = {
        "feature": [_INTERCEPT, *fit.vocabulary.get_feature_names(models.features[row.indices])],
        "coefficient": np.append(models.intercepts[fit.selected_index], row.data),
    }
    if fit.intervals:
        names = "standard_error", "lower", "upper", "selection_frequency"
        indices = np.append(0, row.indices + 1)
        statistics = zip(names, fit.intervals[1:], strict=True)
        columns |= {name: values[indices] for name, values in statistics if values is not None}
    return pa.record_batch(columns)


def build_penalty_table(fit: Fit) -> pa.RecordBatch:
    """Return penalties.csv: the metrics at each penalty."""
    return pa.RecordBatch.from_pylist([_get_metrics(fit, index) for index in range(len(fit.path.penalties))])


def build_summary(fit: Fit, path_input: PathInput, settings: Settings) -> dict[str, Any]:
    """Return the entries that a path adds to summary.json."""
    (training, event_count, holdout), validation = path_input, fit.validation
    numeric_columns = [column for column in fit.vocabulary.columns if column.kind == Kind.NUMBER]
    notes = [*training.notes, *fit.path.notes]
    if rare_count := fit.vocabulary.rare_count:
        notes.append(f"{rare_count:,} features that are in {RARE_COUNT} rows or fewer were left out.")
    if fit.intervals:
        notes.append(_describe_intervals(fit, settings))
    details = {
        "terms": settings.path.terms,
        "loss": fit.loss,
        "choose": settings.path.choose,
        "alpha": settings.path.alpha,
        "method": training.method,
        "rows": training.row_count,
        "features": len(fit.vocabulary),
        "penalties": len(fit.path.penalties),
        "notes": notes,
        "chosen": _get_metrics(fit, fit.selected_index),
        "heaviest": _list_top_features(fit),
        "columns": classify_columns(fit),
        "interactions": list_interactions(fit),
        "fills": {column.name: column.fill_value for column in numeric_columns if not column.sensitive},
    }
    summary = {"events": event_count, "learned": training.row_count, "path": details}
    if validation:
        details["minimum"] = _get_metrics(fit, validation.minimum_index)
        details["one_standard_error"] = _get_metrics(fit, validation.one_standard_error_index)
        deviance = float(validation.deviances[fit.selected_index])
        summary[_METRIC_NAMES[fit.loss]] = deviance**0.5 if fit.loss == "squared" else deviance / 2
    if holdout and len(holdout.labels):
        details["holdout"] = _evaluate_holdout(fit, holdout, training.dataset.response.compute_null_margin())
    return summary


def classify_columns(fit: Fit) -> dict[str, list[str]]:
    """Group column names by their effect in the selected model: `zero`, `linear`, `curved` or `selected`."""
    vocabulary, features = fit.vocabulary, fit.path.models.get_model(fit.selected_index)[0]
    first, second = features["first"], features["second"]
    kinds = dict.fromkeys((column.name for column in vocabulary.columns), "zero")
    for kind, indices in (
        ("selected", np.append(first, second[second >= 0])),
        ("linear", first[vocabulary.get_numeric_mask()[first] & (second < 0)]),
        ("curved", first[second == CURVE]),
    ):
        kinds |= dict.fromkeys(vocabulary.get_column_names(indices), kind)
    return {kind: [name for name in kinds if kinds[name] == kind] for kind in sorted(set(kinds.values()))}


def list_interactions(fit: Fit) -> list[dict[str, Any]]:
    """Return the column pairs in order of entry. `strength` is a pair's effect size at the last penalty."""
    models, vocabulary = fit.path.models, fit.vocabulary
    products = np.flatnonzero(models.features["second"] >= 0)
    features = models.features[products]
    columns = np.column_stack(
        [vocabulary.column_indices[features["first"]], vocabulary.column_indices[features["second"]]]
    )
    pairs, pair_indices = np.unique(columns, axis=0, return_inverse=True)
    entries = fit.scales.get_feature_scales(features) ** 2, (np.arange(len(products)), pair_indices)
    by_pair = sparse.csr_array(entries, (len(products), len(pairs)))
    strengths = np.sqrt((models.coefficients[:, products].power(2) @ by_pair).toarray())
    # The model with the minimum cross-validated deviance usually includes several null pairs.
    conservative_index = fit.validation.one_standard_error_index if fit.validation else fit.selected_index
    return [
        {
            "pair": [vocabulary.columns[index].name for index in pairs[pair]],
            fit.index_name: fit.get_index_value(int(np.argmax(strengths[:, pair] > 0))),
            "strength": float(strengths[-1, pair]),
            "selected": bool(strengths[fit.selected_index, pair]),
            "clear": bool(strengths[conservative_index, pair]),
        }
        for pair in _sort_by_entry(strengths)[:_MAX_LISTED_PAIRS]
    ]


def build_plot_data(fit: Fit) -> dict[str, Any]:
    """Return the data of the HTML report."""
    validation, metrics = fit.validation, build_penalty_table(fit).to_pydict()
    return {
        "lambdas": metrics[fit.index_name],
        "index_name": fit.index_name,
        "criteria": fit.criteria and {name: metrics[name] for name in fit.criteria._fields},
        "nonzeros": metrics["nonzeros"],
        "deviance_explained": metrics["deviance_explained"],
        **describe_coefficients(fit),
        "cv": validation and {"mean": metrics["cv_deviance"], "standard_error": metrics["cv_standard_error"]},
        "best": validation and validation.minimum_index,
        "one_standard_error": validation and validation.one_standard_error_index,
        "chosen": fit.selected_index,
        "curves": fit.model.get_curves(_MAX_PLOTTED_CURVES),
        "interactions": list_interactions(fit),
    }


def _get_metrics(fit: Fit, index: int) -> dict[str, float]:
    path, validation = fit.path, fit.validation
    metrics = {
        fit.index_name: fit.get_index_value(index),
        "nonzeros": int(np.diff(path.models.coefficients.indptr)[index]),
        "deviance_explained": _compute_explained(path.deviances[index], path.null_deviance),
    }
    if validation:
        metrics["cv_deviance"] = deviance = float(validation.deviances[index])
        metrics["cv_standard_error"] = float(validation.standard_errors[index])
        metrics["cv_deviance_explained"] = _compute_explained(deviance, validation.null_deviance)
    if fit.criteria:
        metrics |= {name: float(values[index]) for name, values in fit.criteria._asdict().items()}
    return metrics


def _describe_intervals(fit: Fit, settings: Settings) -> str:
    is_penalised = fit.path.penalties[fit.selected_index] > 0
    target = "the shrunken coefficient at this penalty" if is_penalised else "the unpenalised coefficient"
    source = "little bootstraps" if settings.path.bootstrap else "parts"
    return f"Each 95% interval is from the {source}, and covers {target}."


def _compute_explained(deviance: float, null_deviance: float) -> float:
    return round(float(1 - deviance / null_deviance), 12) + 0.0 if null_deviance else 0.0


def _list_top_features(fit: Fit) -> list[dict[str, Any]]:
    top_features = fit.model.get_top_features(_MAX_LISTED_FEATURES)
    records = [{"feature": record["feature"], "coefficient": record["weight"]} for record in top_features]
    if fit.intervals is None:
        return records
    rows = {row["feature"]: row for row in build_coefficient_table(fit).to_pylist()}
    return [dict.fromkeys(rows[_INTERCEPT]) | rows.get(record["feature"], record) for record in records]


def _evaluate_holdout(fit: Fit, rows: LabelledRows, null_margin: float) -> dict[str, float]:
    response = Response(fit.loss, rows.labels, rows.weights).normalise_weights()
    deviance = response.compute_deviance(fit.model.compute_margins(rows.table))
    explained = _compute_explained(deviance, response.compute_deviance(null_margin))
    return {"rows": len(rows.labels), "deviance": deviance, "deviance_explained": explained}


def _sort_by_entry(strengths: Any) -> Any:
    """Order the non-zero columns of `strengths` by first positive row, then by descending value there."""
    entry_rows = np.argmax(strengths > 0, axis=0)
    entry_strengths = strengths[entry_rows, np.arange(len(entry_rows))]
    order = np.lexsort((-entry_strengths, entry_rows))
    return order[entry_strengths[order] > 0]
