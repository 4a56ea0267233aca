"""Record validation: parse the special columns, reject invalid records, and detect a misconfigured run."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from tidemill.errors import TidemillError, UsageError, suggest_name
from tidemill.schema.aggregate_names import list_aggregate_inputs, list_aggregate_names
from tidemill.schema.columns import ColumnSelector, build_sensitive_names, get_column_keys
from tidemill.schema.label_counts import LabelCounter
from tidemill.schema.labels import INVALID_LABEL, LabelEncoder
from tidemill.schema.sensitive import redact_map_entries, redact_names
from tidemill.schema.timestamps import COMPACT_FORMATS, is_compact_time
from tidemill.settings import Settings
from tidemill.steps import Batch, Examples
from tidemill_models.features.eviction import MAX_COLUMNS
from tidemill_models.features.options import is_listed_column
from tidemill_models.features.parsing import read_column
from tidemill_models.features.sensitive_names import SensitiveNames
from tidemill_models.features.tables import cast_to_string, get_column_key, take_rows
from tidemill_models.types import F64, I64, Bools, State

log = logging.getLogger(__name__)

STARTUP_CHECK_RECORD_COUNT = 1000
MAX_WEIGHT = 1e30
_MAX_REJECTED_FRACTION = 0.9
_MAX_DISTINCT_REASONS = 50
_MIN_NAME_SIMILARITY = 0.8


class RecordValidator:
    """Splits batches into examples and dead-letter records: of events, or of labels if `is_label_input`."""

    def __init__(
        self,
        settings: Settings,
        selector: ColumnSelector,
        encoder: LabelEncoder,
        *,
        is_label_input: bool = False,
    ) -> None:
        self._settings, self._data = settings, settings.data
        self._selector, self._label_encoder = selector, encoder
        self._is_label_input, self._has_label_join = is_label_input, settings.labels.window is not None
        self._sensitive_names = build_sensitive_names(settings)
        self._implied_label = np.nan
        if is_label_input and settings.labels.value is not None:
            self._implied_label = encoder.encode_setting("labels.value", settings.labels.value)
        self._logged_warnings: set[str] = set()
        self.record_count = 0
        self.rejection_counts: Counter[str] = Counter()
        self.column_names: dict[str, None] = {}
        self._is_live = False
        self.label_counter = LabelCounter(encoder)
        is_timed = self._has_label_join or settings.aggregates.keys
        self._time_formats: tuple[str, ...] = (
            COMPACT_FORMATS if is_timed and self._data.time and not self._data.time_format else ()
        )
        """Those that match every time so far."""
        self._first_time: float | None = None

    @property
    def rejected_count(self) -> int:
        return self.rejection_counts.total()

    def validate_batch(
        self, batch: Batch, *, is_live: bool = False
    ) -> tuple[Examples, I64, list[dict[str, Any]]]:
        """Return the valid examples, the record index in `batch` of each, and the dead-letter records."""
        table, record_indices, first_row = batch.table, batch.record_indices, self.record_count
        self.record_count, self._is_live = self.record_count + batch.record_count, is_live
        if self._data.sensitive:
            table = redact_map_entries(redact_names(table, self._sensitive_names), self._sensitive_names)
            batch = replace(batch, table=table)
        self._record_column_names(table.schema.names)
        examples = self._parse_examples(table, first_row + record_indices)
        if self._time_formats and first_row < STARTUP_CHECK_RECORD_COUNT:
            self._match_time_formats(table.slice(0, STARTUP_CHECK_RECORD_COUNT - first_row))
        errors: dict[int, tuple[str, int | None]]  # The reason and table row, by record index.
        errors = {index: (reason, None) for index, reason in batch.decode_errors.items()}
        valid = np.ones(len(record_indices), bool)
        for reason, invalid in self._find_errors(examples):
            errors |= {
                int(record_indices[row]): (reason, int(row)) for row in np.flatnonzero(invalid & valid)
            }
            valid &= ~invalid
        dead_letters = [self._reject_record(batch, first_row, key, *errors[key]) for key in sorted(errors)]
        if not valid.all():
            examples, record_indices = _take_examples(examples, np.flatnonzero(valid)), record_indices[valid]
        if first_row < STARTUP_CHECK_RECORD_COUNT <= self.record_count:
            self.check_input()
        return examples, record_indices, dead_letters

    def check_input(self) -> None:
        """Raise if a setting names an absent column, or if at least 90% of the records were rejected."""
        if self.column_names:
            self._check_columns()
        if self._time_formats and self._first_time is not None:
            raise UsageError(
                f"The times in {self._data.time!r}, such as {self._first_time:.15g}, look like dates, but "
                "could "
                f"be seconds. Set data.time_format={' or '.join(self._time_formats)}, or "
                "data.time_format=epoch."
            )
        if self.record_count and self.rejected_count >= _MAX_REJECTED_FRACTION * self.record_count:
            reason, count = self.rejection_counts.most_common(1)[0]
            noun = "label records" if self._is_label_input else "events"
            raise TidemillError(
                f"{self.rejected_count:,} of {self.record_count:,} {noun} were rejected, "
                f"{count:,} because {reason}."
            )

    def get_state(self) -> State:
        label_counts = self.label_counter.counts
        counts = {"read": self.record_count, "reasons": dict(self.rejection_counts)}
        return counts | {
            "columns": sorted(self.column_names),
            "live": self._is_live,
            "label_counts": None if label_counts is None else dict(label_counts),
        }

    def set_state(self, state: State) -> None:
        self.record_count, self.rejection_counts, self.column_names, self._is_live = (
            0,
            Counter(),
            {},
            state["live"],
        )
        self.label_counter = LabelCounter(self._label_encoder)
        self.merge(state)

    def merge(self, state: State) -> None:
        """Add the record count, rejection counts and column names in another validator's `state`."""
        self.record_count += state["read"]
        self.rejection_counts.update(state["reasons"])
        counter, counts = self.label_counter, state.get("label_counts")
        counter.counts = (
            None if counts is None or counter.counts is None else counter.counts + Counter(counts)
        )
        self.column_names |= dict.fromkeys(map(self._sensitive_names.redact_name, state["columns"]))

    def _match_time_formats(self, table: pa.RecordBatch) -> None:
        values = read_column(self._selector.get_column(table, self._data.time))[0]
        if numbers := values[~np.isnan(values)].tolist():
            self._first_time = self._first_time or numbers[0]
            self._time_formats = tuple(
                name
                for name in self._time_formats
                if all(is_compact_time(number, name) for number in numbers)
            )

    def _record_column_names(self, names: list[str]) -> None:
        """Beyond `MAX_COLUMNS`, record only one column for each name in the settings."""
        if len(self.column_names) < MAX_COLUMNS:
            self.column_names |= dict.fromkeys(names)
        elif new_names := [name for name in names if name not in self.column_names]:
            for key in get_column_keys(name for _, name, _ in self._iter_configured_columns()):
                matches = [name for name in new_names if is_listed_column(get_column_key(name), [key])]
                if matches and not any(
                    is_listed_column(get_column_key(name), [key]) for name in self.column_names
                ):
                    self.column_names[matches[0]] = None

    def _parse_examples(self, table: pa.RecordBatch, rows: I64) -> Examples:
        data, get_column = self._data, self._selector.get_column
        labels: F64 = np.full(len(rows), np.nan)
        if self._is_label_input or not self._has_label_join:
            labels = self._label_encoder.encode(
                column := get_column(table, data.label), is_late=self._is_label_input
            )
            self.label_counter.add_labels(column)
        if self._is_label_input:
            labels[np.isnan(labels)] = self._implied_label
        is_weighted = data.weight and not self._is_label_input
        ids = cast_to_string(get_column(table, data.id)) if data.id else None
        times = self._selector.get_times(table) if data.time else None
        weights = (
            read_column(self._selector.get_values(table, data.weight))[0]
            if is_weighted
            else np.ones(len(rows))
        )
        return Examples(table, rows, ids, times, labels, weights)

    def _find_errors(self, examples: Examples) -> Iterator[tuple[str, Bools]]:
        """Yield each rejection reason with the mask of the rows that it applies to."""
        yield self._label_encoder.error_message, examples.labels == INVALID_LABEL
        if self._is_label_input:
            yield "the record has no label; labels.value can supply one", np.isnan(examples.labels)
        elif self._data.weight:
            valid = (examples.weights >= 0) & (examples.weights <= MAX_WEIGHT)
            required = np.isfinite(examples.labels) | self._has_label_join
            yield "the weight is missing, negative or not a number", required & ~valid
        if examples.ids is not None and self._has_label_join:
            yield "the id is missing", read_column(examples.ids, as_time=True, with_placeholders=True)[1]
        if examples.times is not None and (invalid := np.isnan(examples.times)).any():
            if not self._has_label_join:
                times = self._selector.get_values(examples.table, self._data.time)
                invalid &= ~read_column(times, with_placeholders=True)[1]
            expected = (
                "in data.time_format"
                if self._data.time_format
                else "ISO 8601 text, a timestamp or an epoch number"
            )
            yield f"the time is not {expected}", invalid

    def _reject_record(
        self, batch: Batch, first_row: int, record_index: int, reason: str, row_index: int | None
    ) -> dict[str, Any]:
        """Count a rejection and return its dead-letter record. `row_index` is None if decoding failed."""
        has_counter = reason in self.rejection_counts or len(self.rejection_counts) < _MAX_DISTINCT_REASONS
        self.rejection_counts[reason if has_counter else "of other faults"] += 1
        text: str | None = None
        if not self._data.sensitive:
            text = batch.get_raw_record(record_index)
        elif row_index is not None:
            row = self._selector.drop_sensitive_columns(batch.table).slice(row_index, 1)
            text = orjson.dumps(row.to_pylist()[0]).decode()
        position = {"input": "labels"} if self._is_label_input else {"row": first_row + record_index}
        return {**position, **batch.get_location(record_index), "reason": reason, "record": text}

    def _check_columns(self) -> None:
        present_keys, configured = (
            get_column_keys([*self.column_names, *list_aggregate_names(self._settings)]),
            list(self._iter_configured_columns()),
        )
        configured_keys = get_column_keys(name for _, name, _ in configured)
        for setting, name, is_required in configured:
            keys = [get_column_key(name)]
            if setting == "data.sensitive" and any(map(SensitiveNames(keys).is_sensitive, present_keys)):
                continue
            if any(is_listed_column(key, keys) for key in present_keys):
                continue
            count = self.record_count
            message = f"{setting} names the column {name!r}, which is in none of the first {count:,} records."
            if is_required:
                hint = suggest_name(name, self.column_names)
            else:
                candidates = [
                    other for other in self.column_names if get_column_key(other) not in configured_keys
                ]
                hint = suggest_name(name, candidates, _MIN_NAME_SIMILARITY)
            if is_required or hint:
                listing = ", ".join(list(self.column_names)[:20]) + ", ..." * (len(self.column_names) > 20)
                if self._is_label_input and setting == "--label":
                    listing += ". If every record means the same, such as a click, give --set labels.value=1"
                raise UsageError(message + (hint or f" The columns are: {listing}."))
            is_startup = self.record_count < 2 * STARTUP_CHECK_RECORD_COUNT + self._settings.engine.batch_size
            if is_startup and message not in self._logged_warnings:
                self._logged_warnings.add(message)
                log.warning(message)

    def _iter_configured_columns(self) -> Iterator[tuple[str, str, bool]]:
        """Yield (setting, column name, is_required) for each setting that names a column."""
        data, is_label_input = self._data, self._is_label_input
        if data.label and (is_label_input or not self._has_label_join) and np.isnan(self._implied_label):
            # A live stream may begin with events that have no label yet.
            yield "--label", data.label, is_label_input or not self._is_live
        weight = None if is_label_input else data.weight
        special = {"data.id": data.id, "data.time": data.time, "data.weight": weight}
        yield from ((setting, name, True) for setting, name in special.items() if name)
        if not is_label_input:
            yield from ((*pair, True) for pair in list_aggregate_inputs(self._settings))
            for setting in ("ignore", "features", "categorical", "numeric", "text", "keep", "sensitive"):
                yield from ((f"data.{setting}", name, False) for name in getattr(data, setting) or ())
            for key, challenger in self._settings.challengers.items():
                names = [
                    *(challenger.ignore or ()),
                    *(name for pair in challenger.crosses or () for name in pair),
                ]
                yield from ((f"challengers.{key}", name, False) for name in names)
            for pair in self._settings.features.crosses:
                yield from (("features.crosses", name, False) for name in pair)


def _take_examples(examples: Examples, indices: I64) -> Examples:
    ids = None if examples.ids is None else examples.ids.take(indices)
    times = None if examples.times is None else examples.times[indices]
    table, rows = take_rows(examples.table, indices), examples.rows[indices]
    return Examples(table, rows, ids, times, examples.labels[indices], examples.weights[indices])
