"""A frozen model as a table of named terms. `docs/export.md` defines its columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.concurrency import Prefetcher
from tidemill.engine.predictor import AlertingPredictor, HashedPredictor
from tidemill.errors import TidemillError
from tidemill.runtime.frozen import FrozenRun, get_model_kind
from tidemill.sinks import csv_text
from tidemill.sources.files import FileSource
from tidemill.sources.inference import infer_settings
from tidemill_models.features import catalog, names
from tidemill_models.features.catalog import Feature
from tidemill_models.learners.coefficients import LinearForm, NotLinearError, Terms
from tidemill_models.learners.simd import LANE_COUNT

_FEATURE_SCHEMA = pa.schema(
    dict.fromkeys(("feature", "term", "column", "value"), pa.string())
    | dict.fromkeys(("knot", "mean", "inverse_std", "min_knot"), pa.float64())
    | {"knots_per_octave": pa.int64()}
)
_REQUIRED_TERMS = ("linear", "missing")
"""Exported even with no weight: they hold a scaler, or show that a missing value is a feature."""


class Export(NamedTuple):
    table: pa.RecordBatch
    unnamed_fraction: float
    """The fraction of the model's absolute weight that no row of `table` names."""
    unnamed_count: int


def export_model(run: FrozenRun, name_files: Sequence[str] = ()) -> Export:
    """Return the table of `run`. The events in `name_files` supply names that the snapshot lacks."""
    try:
        predictor = _get_hashed_predictor(run)
        form = LinearForm(predictor.learner)
    except NotLinearError as error:
        raise TidemillError(
            f"The model in {run.directory} cannot be exported as a table: {error}. "
            "`tidemill predict`, `tidemill serve` and tidemill.load score any model."
        ) from None
    encoder = predictor.encoder
    tables = map(predictor.columns.select_features, _read_tables(run, name_files))
    stored = catalog.collect_entries(encoder, tables, form.is_used)
    features = list(catalog.iter_features(encoder, stored, catalog.derive_entries(encoder, stored)))
    features.sort(key=lambda item: (item.column, item.term != "linear", item.knot or 0, item.feature))
    hashes = np.array([feature.feature_hash for feature in features], np.uint32)
    # The knots of an earlier grid have names, but no event reaches them.
    retired = stored["feature_hash"][stored["feature_type"] == names.KNOT]
    unnamed = form.measure_unnamed(np.concatenate([hashes, retired]))
    mask = form.is_used(hashes) | np.isin([feature.term for feature in features], _REQUIRED_TERMS)
    features = [features[index] for index in np.flatnonzero(mask)]
    return Export(_build_table(form, features, form.get_terms(hashes[mask]), predictor.classes), *unnamed)


def write_table(table: pa.RecordBatch, target: Path) -> None:
    """Write `table` as CSV or Parquet, according to the suffix of `target`."""
    with target.open("wb") as file:
        if target.suffix.lower() == ".csv":
            csv_text.write_header(file, table.schema.names)
            csv_text.write_rows(file, table)
        else:
            pq.write_table(pa.table(table), file)


def _get_hashed_predictor(run: FrozenRun) -> HashedPredictor:
    predictor = run.get_predictor()
    if isinstance(predictor, AlertingPredictor):
        predictor = predictor.predictor
    if type(predictor) is HashedPredictor:
        return predictor
    if run.is_path:
        raise NotLinearError("`tidemill path` fitted it, and has written coefficients.csv in that directory")
    if run.preprocessor.aggregator:
        raise NotLinearError("with aggregates.keys, its features depend on each key's history")
    if any(stage.name == "hazards" for stage in run.engine.selector.champion.stages):
        raise NotLinearError("it is blended with hazard models (train it with labels.early_learning=false)")
    raise NotLinearError(f"its kind is {get_model_kind(run.settings, run.header.summary)}")


def _read_tables(run: FrozenRun, paths: Sequence[str]) -> Iterator[pa.RecordBatch]:
    if paths:
        with Prefetcher(FileSource(paths, infer_settings(paths, run.settings))) as batches:
            yield from (batch.table for batch, _ in batches)


def _build_table(
    form: LinearForm, features: list[Feature], terms: Terms, classes: Sequence[str]
) -> pa.RecordBatch:
    """Return the rows of the intercept, the prior and `features`, for each class in turn."""
    intercept = form.get_intercept()
    prior = Terms(np.zeros_like(intercept.weights), form.prior[None], np.zeros(1))
    weights, variances, prior_fractions = map(np.concatenate, zip(intercept, prior, terms, strict=True))
    rows = [{"feature": f"({term})", "term": term} for term in ("intercept", "prior")]
    described = pa.RecordBatch.from_pylist([*rows, *map(Feature._asdict, features)], _FEATURE_SCHEMA)
    offsets, parts = np.pad([form.offset], (0, len(weights) - 1)), []
    for head in range(form.head_count):
        columns = {
            **{name: described[name] for name in described.schema.names[:4]},
            "class": pa.array([classes[head] if classes else None] * len(weights), pa.string()),
            "coefficient": offsets + weights[:, head].sum(axis=1),
            **{name: described[name] for name in described.schema.names[4:]},
            "link": [form.link] * len(weights),
            "offset": offsets,
            **{f"weight_{lane}": weights[:, head, lane] for lane in range(LANE_COUNT)},
            **{f"variance_{lane}": variances[:, lane] for lane in range(LANE_COUNT)},
            "prior_fraction": prior_fractions,
        }
        parts.append(pa.record_batch(columns))
    return pa.concat_batches(parts)
