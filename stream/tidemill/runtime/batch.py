"""The jobs that make one pass over files, or read a run's stored sample: `sample` and `path`."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from tidemill.concurrency import Prefetcher
from tidemill.engine.engine import Engine
from tidemill.errors import TidemillError, UsageError
from tidemill.paths import report
from tidemill.paths.builder import DatasetBuilder, TrainingData
from tidemill.paths.dataset import Dataset, LabelledRows, get_loss
from tidemill.paths.fitting import fit_dataset
from tidemill.paths.report import PathInput
from tidemill.paths.sample import CellSample
from tidemill.positions import PathPosition, Position
from tidemill.protocols import Observer, RunStatus, SourceProgress, Summary
from tidemill.runtime.checkpoints import CheckpointManager, RunRequest
from tidemill.runtime.frozen import FrozenRun, log_rejected
from tidemill.runtime.validation import validate_labels
from tidemill.schema.sensitive import validate_sensitive_roles
from tidemill.settings import Settings, stored
from tidemill.settings.learning import ModelSettings, SampleSettings
from tidemill.sinks import csv_text
from tidemill.sinks.files import JsonLinesSink
from tidemill.sources.files import FileSource
from tidemill.sources.inference import infer_settings
from tidemill.sources.listing import list_files
from tidemill.sources.position import get_stat_signature, resolve_path
from tidemill.steps import Batch, Step
from tidemill.store.directory import Directory, RunDirectory
from tidemill.store.locations import open_directory
from tidemill.store.snapshots import SnapshotStore, is_run_directory
from tidemill_models.features.columns import TYPE_INFERENCE_COUNT
from tidemill_models.paths.resampling import Mapper, map_in_threads
from tidemill_models.types import Bools

log = logging.getLogger(__name__)

_MUTABLE_WITH_SAMPLE = (
    *stored.MUTABLE_ON_RESUME,
    *(f"data.{key}" for key in ("ignore", "features", "categorical", "numeric", "text", "sensitive")),
    *("engine.seed", "features.*"),
)
_HOLDOUT_CELL_DIVISOR = 4
"""Held-out rows are limited to `path.max_cells` divided by this."""
_PROGRESS_INTERVAL_SECONDS = 5.0


class _PathCheckpoints(CheckpointManager[Engine]):
    """Takes no initial snapshot, so a crash before the fit is saved leaves no model to score or resume."""

    def save_snapshot(self, position: Position | None) -> None:
        pass


class ProgressLogger:
    """Logs the progress of a fit, at most once in `_PROGRESS_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self._logged_at = time.monotonic()

    def __call__(self, unit: str, count: int, total: int) -> None:
        if (now := time.monotonic()) - self._logged_at >= _PROGRESS_INTERVAL_SECONDS:
            self._logged_at = now
            log.info("Fitted %d of %d %s.", count, total, unit)


def _open_newest(directory: str) -> FrozenRun:
    """Open the snapshot with the most recent sample, whether or not its model is promoted."""
    return FrozenRun(directory, SnapshotStore(directory).list_headers()[-1].version)


def export_sample(paths: Sequence[str], settings: Settings, observers: Sequence[Observer] = ()) -> pa.Table:
    """Return at most `sample.size` weighted rows of `paths`, or the stored sample of a run directory."""
    if len(paths) == 1 and is_run_directory(paths[0]):
        table = _open_newest(paths[0]).engine.sample.export_table()
        if "size" in settings.sample.model_fields_set and settings.sample.size < table.num_rows:
            raise UsageError(
                f"The sample in {paths[0]} has {table.num_rows:,} rows and is exported whole. Omit --size."
            )
        return table
    settings = infer_settings(paths, settings)
    validate_labels(settings, remedy="replay the files first and give `sample` the run directory")
    validate_sensitive_roles(settings.data)
    unbounded = SampleSettings(size=settings.sample.size, max_cells=sys.maxsize)
    engine = Engine(settings.model_copy(update={"sample": unbounded}))
    for batch in read_batches(paths, engine, observers):
        log_rejected(engine.process_step(Step(events=batch)).rejected)
    return engine.sample.export_table()


def fit_path(
    paths: Sequence[str],
    output_directory: Path,
    settings: Settings,
    observers: Sequence[Observer] = (),
    mapper: Mapper = map_in_threads,
) -> Summary:
    """Fit and save a path, with `mapper` running its folds. An identical saved path is not fitted again."""
    run = _open_newest(paths[0]) if len(paths) == 1 and is_run_directory(paths[0]) else None
    if run:
        settings = _merge_sample_settings(run, settings)
        position = PathPosition(inputs=[[resolve_path(paths[0]), run.header.name]])
    else:
        settings = infer_settings(paths, settings)
        get_loss(settings)
        validate_labels(settings, remedy="replay the files first and give `path` the run directory")
        position = identify_inputs(paths)
    settings = settings.model_copy(update={"challengers": {}})
    if is_run_directory(output_directory):
        return _get_saved_summary(output_directory, position, settings)
    with _PathCheckpoints(RunRequest(output_directory, settings), Engine) as checkpoints:
        engine, directory = checkpoints.engine, checkpoints.directory
        if is_run_directory(output_directory):  # Another process finished before this one had the lock.
            return _get_saved_summary(output_directory, position, settings)
        path_input = _read_sample(run, engine) if run else _read_files(paths, engine, directory, observers)
        log.info("Fitting %s features.", f"{len(path_input.training.dataset.vocabulary):,}")
        fit = fit_dataset(path_input.training.dataset, settings, mapper, ProgressLogger())
        write_csv(directory, "path.csv", report.iterate_path_tables(fit))
        write_csv(directory, "penalties.csv", [report.build_penalty_table(fit)])
        write_csv(directory, "coefficients.csv", [report.build_coefficient_table(fit)])
        model = fit.model  # Each access builds a new copy.
        model.plots = report.build_plot_data(fit)
        model.summary = report.build_summary(fit, path_input, settings)
        version = {"model_version": model.summary["learned"]}
        summary = cast(Summary, {**engine.get_summary(), **version, **model.summary})
        checkpoints.write_snapshot(position, engine.get_state() | {"fitted": model.get_state()}, summary)
        return summary


def identify_inputs(paths: Sequence[str]) -> PathPosition:
    return PathPosition(inputs=[[resolve_path(path), get_stat_signature(path)] for path in list_files(paths)])


def list_changes(
    saved_position: PathPosition, saved: Settings, position: PathPosition, settings: Settings
) -> list[str]:
    """Describe why a saved result is not that of the inputs at `position` under `settings`."""
    changes = stored.find_conflicts(saved, settings, ["engine.batch_size"])
    if saved_position != position or not all(signature for _, signature in position.inputs):
        changes.append("the input may have changed")
    return changes


def read_batches(paths: Sequence[str], engine: Engine, observers: Sequence[Observer]) -> Iterator[Batch]:
    source = FileSource(paths, engine.settings)
    with Prefetcher(source) as batches:
        for batch, _ in batches:
            yield batch
            for observer in observers:
                observer.update(RunStatus(engine, SourceProgress(source.get_fraction())))
    engine.preprocessor.validate_input()


def _read_files(
    paths: Sequence[str], engine: Engine, directory: RunDirectory, observers: Sequence[Observer]
) -> PathInput:
    """Validate the records and infer the column types as a replay does."""
    settings, preprocessor, encoder = engine.settings, engine.preprocessor, engine.preprocessor.encoder
    builder, rejected_sink = DatasetBuilder(settings), JsonLinesSink(directory, "rejected.jsonl", 0)
    holdout = CellSample(settings, settings.path.max_cells // _HOLDOUT_CELL_DIVISOR, local=False)
    for batch in read_batches(paths, engine, observers):
        examples, _, rejected = preprocessor.event_validator.validate_batch(batch)
        rejected_sink.write(rejected)
        table = preprocessor.columns.select_features(examples.table)
        if encoder.position < TYPE_INFERENCE_COUNT:
            encoder.encode(table.slice(0, TYPE_INFERENCE_COUNT - encoder.position))
        rows = LabelledRows(table, examples.rows, examples.labels, examples.weights)
        train_mask: Bools = np.isfinite(rows.labels) & (rows.weights > 0)
        if (holdout_mask := preprocessor.get_holdout_mask(examples)) is not None:
            holdout.update(rows.filter_rows(train_mask & holdout_mask))
            train_mask &= ~holdout_mask
        builder.add_rows(rows.filter_rows(train_mask))
    rejected_sink.commit()
    return PathInput(
        builder.build_training_data(),
        engine.event_count,
        holdout.get_rows() if settings.data.holdout else None,
    )


def _merge_sample_settings(run: FrozenRun, overrides: Settings) -> Settings:
    """A path on a run's sample keeps the run's special columns, and may select among its features."""
    saved, kinds = run.settings, {"binary": "logistic", "number": "linear"}
    if run.is_path or saved.model.task not in kinds:
        raise UsageError("A path needs the sample of a replay or run whose labels are 0/1 or numbers.")
    is_svm = saved.model.task == "binary" and overrides.model.kind == "svm"
    model = ModelSettings.model_validate({"kind": "svm" if is_svm else kinds[saved.model.task]})
    base = Settings(data=saved.data, input=saved.input, features=saved.features, model=model)
    settings = stored.merge_settings(base, overrides)
    if conflicts := stored.find_conflicts(base, settings, _MUTABLE_WITH_SAMPLE):
        raise UsageError(f"The stored sample cannot take that change: {'; '.join(conflicts)}.")
    return settings


def _read_sample(run: FrozenRun, engine: Engine) -> PathInput:
    sample, preprocessor = run.engine.sample, engine.preprocessor
    table, metadata = sample.get_contents()
    if len(metadata) == 0:
        raise TidemillError("The run has stored no sample: it has seen no labels yet, or sample.size is 0.")
    # Validate the settings against the run's columns, so that a misspelt name fails as it does on files.
    state = run.preprocessor.event_validator.get_state()
    columns = [*state["columns"], run.settings.data.label or "label"]
    preprocessor.event_validator.set_state(state | {"columns": columns, "reasons": {}, "live": False})
    preprocessor.validate_input()
    table, weights = preprocessor.columns.select_features(table), sample.get_corrections()[1]
    preprocessor.encoder.encode(table.slice(0, TYPE_INFERENCE_COUNT))
    rows = LabelledRows(table, metadata["row"], metadata["label"].copy(), weights).filter_rows(weights > 0)
    is_sampled, count = bool(np.isfinite(sample.threshold)), len(rows.labels)
    dataset = Dataset.from_table(rows.table, rows.labels, rows.weights, engine.settings, sampled=is_sampled)
    notes = ["The run's sensitive columns are not in its sample."] * bool(run.settings.data.sensitive)
    if is_sampled:
        notes.append(
            f"Fitted on the run's stored, weighted sample of {count:,} of its {run.event_count:,} events."
        )
    return PathInput(
        TrainingData(dataset, "sample" if is_sampled else "exact", count, notes), run.event_count
    )


def _get_saved_summary(directory: Path, position: PathPosition, settings: Settings) -> Summary:
    header = SnapshotStore(directory).get_promoted()
    if not isinstance(header.position, PathPosition):
        raise UsageError(f"{directory} holds a run that is not a path. Choose a new --out.")
    saved = stored.parse_settings(header.settings).model_copy(update={"components": settings.components})
    if conflicts := list_changes(header.position, saved, position, settings):
        raise UsageError(f"{directory} already holds a path, and {'; '.join(conflicts)}. Choose a new --out.")
    if not (run_directory := open_directory(directory)).exists("summary.json"):  # A crash preceded it.
        run_directory.write_json("summary.json", header.summary)
    return header.summary


def write_csv(directory: Directory, name: str, tables: Iterable[pa.RecordBatch]) -> None:
    with directory.write_atomically(name) as file:
        for index, table in enumerate(tables):
            if index == 0:
                csv_text.write_header(file, table.schema.names)
            csv_text.write_rows(file, table)
