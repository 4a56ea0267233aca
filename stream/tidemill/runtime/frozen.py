"""A snapshot loaded for reading, and the jobs that only read one: `inspect` and `predict`."""

import copy
import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidemill.concurrency import Prefetcher
from tidemill.engine import outputs
from tidemill.engine.engine import Engine
from tidemill.engine.predictor import PathPredictor
from tidemill.errors import TidemillError, UsageError
from tidemill.positions import PathPosition, get_kafka_position
from tidemill.protocols import Predictor, Summary
from tidemill.schema.aggregate_names import list_aggregate_names
from tidemill.schema.columns import build_sensitive_names
from tidemill.schema.sensitive import validate_sensitive_roles
from tidemill.settings import Settings, stored
from tidemill.sources.files import FileSource
from tidemill.sources.inference import infer_settings
from tidemill.steps import JsonObject
from tidemill.store.archive import Header
from tidemill.store.locations import open_directory
from tidemill.store.run_state import RunState, read_run_state
from tidemill.store.snapshots import SnapshotStore
from tidemill_models.features.tables import build_table, cast_to_string, get_column_key
from tidemill_models.types import I64

log = logging.getLogger(__name__)

_MAX_SELECTED_FEATURES = 10_000
_MAX_LOGGED_NAMES = 10


class FrozenRun:
    """The promoted snapshot of `directory`, or that of `version`, as a `RunReader`."""

    def __init__(
        self, directory: Path | str, version: int | None = None, *, trust_pickle: bool = False
    ) -> None:
        self.directory = Path(directory)
        store = SnapshotStore(directory)
        self.header, state = store.load_snapshot(version)
        self.hold_reason = store.get_hold_reason(self.header)
        """Why the newest snapshot was held back in favour of this one, if it was."""
        self.settings, self.event_count = stored.parse_settings(self.header.settings), self.header.event_count
        with store.localize_pickles(self.header) as local_directory:
            self.engine = Engine(self.settings, local_directory, trust_pickle=trust_pickle)
            self.engine.set_state(state)
        self.preprocessor, self._predictor = self.engine.preprocessor, self.engine.get_predictor()
        self.get_charts, self.get_join_usage = self.engine.get_charts, self.engine.get_join_usage
        self.is_path = isinstance(self.header.position, PathPosition)
        self.path_plots: JsonObject | None = None
        if self.is_path:
            from tidemill.paths.fitted import FittedModel

            model = FittedModel.from_state(state["fitted"], self.settings.model.task)
            self._predictor = PathPredictor(self.preprocessor.columns, model)
            self.path_plots = model.plots

    def get_refusal(self) -> str | None:
        """Return why this snapshot must not score: it is promoted only because every trained one is held."""
        if self.hold_reason and not self.header.version:
            return f"{self.hold_reason} Version 0 is untrained. To use another, name its version."
        return None

    def require_trained(self) -> "FrozenRun":
        """Return this run, or raise its refusal."""
        if refusal := self.get_refusal():
            raise TidemillError(refusal)
        if self.hold_reason:
            log.warning("%s", self.hold_reason)
        return self

    def read_run_state(self) -> RunState | None:
        """Return the run's state now. A saved model and a fitted path have none."""
        state = read_run_state(open_directory(self.directory))
        return state or (RunState("killed") if get_kafka_position(self.header.position) else None)

    def get_summary(self) -> Summary:
        return copy.deepcopy(self.header.summary)

    def get_predictor(self) -> Predictor:
        return self._predictor


def inspect_run(directory: Path | str, version: int | None = None, feature_count: int = 20) -> JsonObject:
    """Return the output of `tidemill inspect --json`, with the top `feature_count` features."""
    run, store = FrozenRun(directory, version), SnapshotStore(directory)
    header, headers, predictor = run.header, store.list_headers(), run.get_predictor()
    promoted = header if version is None else store.get_promoted()
    selected_features = None
    if run.settings.model.l1 != 0 or run.is_path:
        selected_features = [item["feature"] for item in predictor.get_top_features(_MAX_SELECTED_FEATURES)]
    queued_commands = store.commands.list_commands(after_id=headers[-1].last_command_id)
    run_state = run.read_run_state()
    # A snapshot taken just after a rollback also has the metrics of the discarded model.
    summaries = {
        other.name: store.find_rollback_source(other, headers).summary for other in (*headers, header)
    }
    return {
        "model_version": header.version,
        "model_kind": get_model_kind(run.settings, header.summary),
        "run_state": run_state and run_state._asdict(),
        "hold_reason": run.hold_reason,
        "promoted_version": promoted.version,
        "paused": headers[-1].paused,
        "waiting_requests": [command.model_dump() for command in queued_commands],
        "started_from": header.origin,
        "settings": header.settings,
        "versions": [_describe_version(other, summaries[other.name], promoted) for other in headers],
        "metrics": summaries[header.name],
        "columns": run.preprocessor.encoder.get_column_kinds(),
        "nonzeros": predictor.count_nonzeros(),
        "features": predictor.get_top_features(feature_count),
        "survivors": selected_features,
    }


def get_model_kind(settings: Settings, summary: Summary) -> str:
    """Return the kind or the class of the champion in `summary`."""
    challenger = settings.challengers.get(summary.get("champion", ""))
    model = challenger.model if challenger else settings.model
    return model.class_ or model.kind


def _describe_version(header: Header, summary: Summary, promoted: Header) -> JsonObject:
    return {
        "version": header.version,
        "events": header.event_count,
        "time": datetime.fromtimestamp(header.time, UTC).isoformat(timespec="seconds"),
        "recent_loss": summary.get("recent", {}).get(summary.get("loss_name", "")),
        "promoted": header.name == promoted.name,
        "held": header.unpromoted_count > 0,
        "snapshot": header.name,
    }


def predict_files(run: FrozenRun, paths: Sequence[str], overrides: Settings) -> Iterator[pa.RecordBatch]:
    """Yield tables of `row`, `prediction`, `model_version`, `id` and kept columns. The first is empty."""
    settings = stored.merge_settings(run.settings, overrides)
    if conflicts := stored.find_conflicts(run.settings, settings, stored.MUTABLE_ON_RESUME):
        raise UsageError(f"The model in {run.directory} cannot take that change: {'; '.join(conflicts)}.")
    validate_sensitive_roles(settings.data, run.settings.data)
    settings, sensitive_names = infer_settings(paths, settings), build_sensitive_names(settings)
    source = FileSource(paths, settings)
    yield _predict_table(run, settings, build_table([], [], 0), np.zeros(0, np.int64))
    record_count = scored_count = 0
    absent_columns = {get_column_key(name): name for name in run.preprocessor.encoder.column_names}
    for name in list_aggregate_names(settings):
        absent_columns.pop(get_column_key(name), None)
    with Prefetcher(source) as batches:
        for batch, _ in batches:
            for index, reason in sorted(batch.decode_errors.items()):
                log_rejected([{"row": record_count + index, **batch.get_location(index), "reason": reason}])
            if batch.table.num_rows:
                yield _predict_table(run, settings, batch.table, record_count + batch.record_indices)
            record_count, scored_count = (
                record_count + batch.record_count,
                scored_count + batch.table.num_rows,
            )
            for name in batch.table.schema.names if absent_columns else ():
                absent_columns.pop(get_column_key(sensitive_names.redact_name(name)), None)
    if record_count and not scored_count:
        raise TidemillError(f"None of the {record_count:,} records could be read.")
    if scored_count and absent_columns:
        names = ", ".join(map(repr, list(absent_columns.values())[:_MAX_LOGGED_NAMES]))
        message = "The input lacks %d of the model's columns, which were treated as missing: %s"
        log.warning(message, len(absent_columns), names)


def log_rejected(records: Sequence[JsonObject]) -> None:
    """Log the location and the reason of each rejected record, for jobs with no dead-letter file."""
    for record in records:
        location = ", ".join(f"{key} {record[key]!r}" for key in record if key not in ("reason", "record"))
        log.warning("Rejected (%s): %s", location, record["reason"])


def _predict_table(run: FrozenRun, settings: Settings, table: pa.RecordBatch, rows: I64) -> pa.RecordBatch:
    result, selector = run.get_predictor().predict(table), run.preprocessor.columns
    columns: outputs.Columns = {"row": rows}
    columns |= outputs.get_prediction_columns(run.preprocessor.label_encoder, result.predictions)
    columns |= result.extra_columns | {"model_version": np.full(len(rows), run.header.version)}
    if settings.data.id:
        columns["id"] = cast_to_string(selector.get_column(table, settings.data.id))
    if (aggregator := run.preprocessor.aggregator) and (settings.data.keep or settings.aggregates.keep):
        table = aggregator.look_up(table)
    return outputs.add_kept_columns(columns, table, settings, selector)
