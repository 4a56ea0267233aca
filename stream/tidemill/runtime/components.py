"""The `components` job: one pass over files for the covariances, then sparse PCA and MCA."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidemill.engine.engine import Engine
from tidemill.errors import TidemillError, UsageError
from tidemill.paths.builder import SufficientStatistics
from tidemill.paths.components import MAX_COMPONENT_FEATURES, ComponentAnalysis
from tidemill.paths.dataset import LabelledRows
from tidemill.positions import PathPosition
from tidemill.protocols import Observer
from tidemill.runtime.batch import ProgressLogger, identify_inputs, list_changes, read_batches, write_csv
from tidemill.schema.sensitive import validate_sensitive_roles
from tidemill.schema.validation import MAX_WEIGHT
from tidemill.settings import Settings, stored
from tidemill.settings.paths import PathSettings
from tidemill.sinks.files import JsonLinesSink
from tidemill.sources.inference import infer_settings
from tidemill.steps import JsonObject
from tidemill.store.directory import RunDirectory
from tidemill.store.locations import is_url, open_directory
from tidemill.store.snapshots import is_run_directory
from tidemill.store.writer import acquire_writer_lock

log = logging.getLogger(__name__)

_CHUNK_CELLS = 4_000_000
"""Encoding has a fixed cost per column, so a wide table needs long chunks."""


def read_components(directory: Path) -> JsonObject | None:
    """Return the summary in `directory` if `find_components` wrote it."""
    with contextlib.suppress(OSError, ValueError):
        if "components" in (summary := open_directory(directory).read_json("summary.json")):
            return dict(summary)
    return None


def find_components(
    paths: Sequence[str], output_directory: Path, settings: Settings, observers: Sequence[Observer] = ()
) -> JsonObject:
    """Write the components of `paths` and return their summary. An identical saved result is reused."""
    settings, position = _select_settings(infer_settings(paths, settings)), identify_inputs(paths)
    validate_sensitive_roles(settings.data)
    if is_url(output_directory):
        raise UsageError("`components` writes to a local --out only.")
    if is_run_directory(output_directory):
        raise UsageError(f"{output_directory} holds a run or a path. Choose a new --out.")
    with acquire_writer_lock(directory := RunDirectory(output_directory)):
        if saved := read_components(output_directory):
            saved_position = PathPosition(inputs=saved["inputs"])
            if changes := list_changes(
                saved_position, stored.parse_settings(saved["settings"]), position, settings
            ):
                raise UsageError(
                    f"{directory} already holds components, and {'; '.join(changes)}. Choose a new --out."
                )
            return saved
        analysis, counts = _read_files(paths, Engine(settings), directory, observers)
        loadings, result = analysis.fit(settings.components, partial(ProgressLogger(), "penalties"))
        write_csv(directory, "loadings.csv", [loadings])
        write_csv(directory, "penalties.csv", [pa.RecordBatch.from_pylist(result["penalties"])])
        origin = {"inputs": position.inputs, "settings": stored.dump_settings(settings)}
        summary = {**counts, "components": result, **origin}
        directory.write_json("summary.json", summary)  # Last, because it marks the result as complete.
        return summary


def _select_settings(settings: Settings) -> Settings:
    """Keep the sections that apply. A label column is ignored, and all rows are in one fold."""
    ignored = [*settings.data.ignore, *filter(None, [settings.data.label])]
    return Settings(
        data=settings.data.model_copy(update={"label": None, "ignore": ignored}),
        input=settings.input,
        engine=settings.engine,
        components=settings.components,
        path=PathSettings(folds=0),
    )


def _read_files(
    paths: Sequence[str], engine: Engine, directory: RunDirectory, observers: Sequence[Observer]
) -> tuple[ComponentAnalysis, JsonObject]:
    validator, row_count = engine.preprocessor.event_validator, 0
    statistics = SufficientStatistics(engine.settings, _CHUNK_CELLS, MAX_COMPONENT_FEATURES)
    rejected_sink = JsonLinesSink(directory, "rejected.jsonl", 0)
    for batch in read_batches(paths, engine, observers):
        examples, _, rejected = validator.validate_batch(batch)
        rejected_sink.write(rejected)
        table = engine.preprocessor.columns.select_features(examples.table)
        rows = LabelledRows(table, examples.rows, np.zeros(len(examples.rows)), examples.weights)
        if len((rows := rows.filter_rows((rows.weights > 0) & (rows.weights <= MAX_WEIGHT))).labels):
            statistics.add_rows(rows)
            row_count += len(rows.labels)
        if statistics.oversized_vocabulary is not None:
            break
    rejected_sink.commit()
    if not row_count:
        raise TidemillError("The input has no rows, or none with a positive data.weight.")
    moments = statistics.compute_moments()
    if moments is None:
        assert statistics.oversized_vocabulary is not None
        raise UsageError(
            f"`components` takes at most {MAX_COMPONENT_FEATURES:,} features: one for each number and each "
            f"level. {statistics.oversized_vocabulary.describe_widest_columns()}"
        )
    counts = {"events": validator.record_count, "learned": row_count, "rejected": validator.rejected_count}
    if skipped_count := validator.record_count - validator.rejected_count - row_count:
        log.warning("%s rows were left out: data.weight is not a positive number.", f"{skipped_count:,}")
    return ComponentAnalysis.from_moments(
        *moments, standardise=engine.settings.components.standardise
    ), counts
