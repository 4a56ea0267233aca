"""Adds each key's history to the events, as numeric columns."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tidemill.engine.predictor import PredictorWrapper
from tidemill.errors import UsageError
from tidemill.labels.table import hash_ids
from tidemill.protocols import Predictor
from tidemill.schema.aggregate_names import list_aggregate_names
from tidemill.schema.columns import ColumnSelector, get_column_keys
from tidemill.settings import Settings
from tidemill.settings.base import parse_duration
from tidemill.steps import SKIP, Examples, JsonObject
from tidemill_models.aggregates.history import KeyHistory, LabelRules
from tidemill_models.aggregates.kernels import NO_KEY, Events, Labels
from tidemill_models.features.columns import MAX_NUMBER
from tidemill_models.features.parsing import read_column
from tidemill_models.features.tables import build_table, cast_to_string, get_column_key
from tidemill_models.learners.protocol import Predictions
from tidemill_models.types import F64, I64, Bools

_KEY_MULTIPLIER = 0x2545F4914F6CDD1D
_NO_IDS, _NO_WATERMARKS = np.empty(0, np.int64), np.empty(0)


class Aggregator:
    """Reads the `aggregates` settings. `default_label` is the encoded `labels.default` of a join."""

    def __init__(self, settings: Settings, columns: ColumnSelector, default_label: float = 0.0) -> None:
        aggregates, labels = settings.aggregates, settings.labels
        self._settings, self._columns, self.names = settings, columns, list_aggregate_names(settings)
        self._name_keys = get_column_keys(self.names)
        self.is_exposed = False
        """Whether frozen predictions have the aggregates as extra columns."""
        self._validate_settings()
        window, default = (
            parse_duration(labels.window) if labels.window else 0.0,
            0.0 if default_label == SKIP else default_label,
        )
        rules = LabelRules(
            window, default, labels.duplicates == "last", labels.max_labels, labels.max_pending
        )
        half_lives = list(map(parse_duration, aggregates.half_lives))
        self.history = KeyHistory(
            len(aggregates.keys), len(aggregates.values), half_lives, aggregates.max_keys, rules
        )

    def add_labels(self, ids: pa.Array, times: F64, values: F64) -> None:
        self.history.add_labels(Labels(hash_ids(ids), times, values))

    def add_events(
        self, events: Examples, labels: F64, update_mask: Bools, watermarks: F64 | None
    ) -> Examples:
        """Return `events` with their keys' history. Late labels need `watermarks`; `labels` are inline."""
        assert events.times is not None
        inputs = self._read_events(events.table, events.times)._replace(
            update_mask=update_mask, labels=labels
        )
        if watermarks is not None and events.ids is not None:
            inputs = inputs._replace(ids=hash_ids(events.ids), watermarks=watermarks)
        return replace(events, table=self._append_features(events.table, self.history.add_events(inputs)))

    def look_up(self, table: pa.RecordBatch) -> pa.RecordBatch:
        """Return `table` with the stored history. A row with no valid time follows the last event."""
        times = self._columns.get_times(table)
        events = self._read_events(table, np.where(np.isnan(times), self.history.current_time, times))
        return self._append_features(table, self.history.look_up(events))

    def wrap_predictor(self, predictor: Predictor) -> Predictor:
        return AggregatingPredictor(predictor, self)

    def get_summary(self) -> JsonObject:
        return {"keys": self.history.key_count, "evicted_keys": self.history.evicted_count}

    def _validate_settings(self) -> None:
        data, aggregates = self._settings.data, self._settings.aggregates
        if not data.time:
            raise UsageError("aggregates.keys needs data.time, the column with each event's time.")
        if self._settings.model.task == "classes":
            raise UsageError("aggregates.keys needs binary or numeric labels, since classes have no rate.")
        if len(self._name_keys) < len(self.names):
            raise UsageError(
                "aggregates.keys, aggregates.values and aggregates.half_lives must have no repeats."
            )
        for name in (*aggregates.values, *(name for key in aggregates.key_columns for name in key)):
            if get_column_key(name) == get_column_key(data.label or ""):
                raise UsageError(f"The aggregates cannot read the label {name!r}. Every key has label rates.")
        for name in filter(self._columns.is_sensitive, aggregates.values):
            raise UsageError(
                f"aggregates.values names {name!r}, which is sensitive, and its sums would be stored."
            )

    def _read_events(self, table: pa.RecordBatch, times: F64) -> Events:
        aggregates, row_count = self._settings.aggregates, table.num_rows
        keys = np.array([self._hash_key(table, *pair) for pair in enumerate(aggregates.key_columns, 1)])
        values = np.empty((len(aggregates.values), row_count))
        for index, name in enumerate(aggregates.values):
            values[index] = np.clip(
                read_column(self._columns.get_values(table, name))[0], -MAX_NUMBER, MAX_NUMBER
            )
        return Events(
            keys,
            values,
            np.array(times),
            np.ones(row_count, np.bool_),
            np.full(row_count, np.nan),
            _NO_IDS,
            _NO_WATERMARKS,
        )

    def _hash_key(self, table: pa.RecordBatch, number: int, names: list[str]) -> I64:
        """Return the hash of each row's values in the columns `names`, or `NO_KEY` if one is missing."""
        keys, missing_mask = np.full(table.num_rows, number), np.zeros(table.num_rows, np.bool_)
        for name in names:
            column = cast_to_string(self._columns.get_values(table, name))
            keys = keys * _KEY_MULTIPLIER + hash_ids(column)
            missing_mask |= read_column(column, as_time=True, with_placeholders=True)[1]
        return np.where(missing_mask, NO_KEY, keys)

    def _append_features(self, table: pa.RecordBatch, features: F64) -> pa.RecordBatch:
        """Any columns of `table` with the same names are replaced."""
        retained = [
            index
            for index, name in enumerate(table.schema.names)
            if get_column_key(name) not in self._name_keys
        ]
        table, columns = (
            table.select(retained),
            map(pa.array, features.reshape(len(self.names), table.num_rows)),
        )
        return build_table([*table.schema.names, *self.names], [*table.columns, *columns], table.num_rows)


@dataclass(frozen=True)
class AggregatingPredictor(PredictorWrapper):
    """Gives `predictor` each event's stored history, which scoring does not change."""

    aggregator: Aggregator

    def predict(self, table: pa.RecordBatch) -> Predictions:
        result = self.predictor.predict(table := self.aggregator.look_up(table))
        for name in self.aggregator.names if self.aggregator.is_exposed else ():
            result.extra_columns[name] = table[name].to_numpy()
        return result

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        return self.predictor.get_contributions(self.aggregator.look_up(table), count)
