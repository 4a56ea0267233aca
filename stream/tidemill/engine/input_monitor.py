"""Checks the callers of a live model: the scores that they logged, and the fields that they add."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tidemill.engine.events import EncodedEvents, PreprocessedStep
from tidemill.engine.model import StepPredictions
from tidemill.schema.columns import ColumnSelector
from tidemill.settings import Settings
from tidemill.steps import Examples, JsonObject
from tidemill_models.drift.incidents import IncidentRecord
from tidemill_models.evaluation.metrics import Metrics
from tidemill_models.evaluation.summary import Costs
from tidemill_models.features.parsing import read_column
from tidemill_models.features.rows import MISSING_TOKEN
from tidemill_models.features.tables import get_column_key
from tidemill_models.types import F64, I64, State

NEW_FIELD, SKEW = "new_field", "skew"
_STARTUP_ROWS = 1000
_FIELD_VALUE_COUNT, _FIELD_SPAN_ROWS = 50, 500
"""A field is new if it starts after the startup, and has this many values within this many rows."""
_SKEW_WINDOW_ROWS, _SKEW_OPEN, _SKEW_CLOSE = 500, 0.5, 0.25
_SKEW_LEVEL_FRACTION = 0.2
"""This fraction of the mean score is added to the spread, so that nearly constant scores show no skew."""


class InputMonitor:
    """Its incidents open and close at exact rows, whatever the batch size."""

    def __init__(self, settings: Settings, columns: ColumnSelector) -> None:
        evaluation, drift, self._task = settings.evaluation, settings.drift, settings.model.task
        costs = Costs(evaluation.false_positive_cost, evaluation.false_negative_cost, evaluation.alert_rate)
        self.metrics = Metrics(self._task, evaluation.window, costs)
        self._columns, self._served_name, self._drift = columns, settings.data.served_prediction, drift
        self._fields: dict[str, list[int]] = {}
        """By key, the row of a column's first value and its value count, which stops at the limit."""
        self._open: dict[str, IncidentRecord] = {}
        self._counts = {NEW_FIELD: 0, SKEW: 0}
        self._pairs: F64 = np.empty((2, 0))

    def observe_step(self, step: PreprocessedStep, result: StepPredictions) -> list[IncidentRecord]:
        if (labelled := step.labelled) and (
            served := self._read_served(labelled.events.examples)
        ) is not None:
            labels = np.where(np.isnan(served), np.nan, labelled.labels)
            self.metrics.update(
                labels, np.nan_to_num(served), labelled.events.examples.weights, labelled.label_rows
            )
        if not (events := step.new_events) or not self._drift.enabled:
            return []
        incidents, rows = list(self._find_new_fields(events)), events.examples.rows
        if (served := self._read_served(events.examples)) is not None:
            scores = result.new_scores
            mask = ~np.isnan(served + scores.predictions) & (scores.versions >= _STARTUP_ROWS)
            incidents += self._find_skew(np.array([served[mask], scores.predictions[mask]]), rows[mask])
        for key, incident in list(self._open.items()):
            end_row = incident["row"] + self._drift.window * self._drift.settle
            if incident["kind"] == NEW_FIELD and end_row <= rows[-1]:
                incidents.append(
                    self._close_incident(key, end_row, f"The field {incident['feature']} is now usual.")
                )
        return incidents

    def get_served_summary(self) -> JsonObject | None:
        summary = self.metrics.get_summary()
        return dict(summary) if summary["judged"] else None

    def extend_summary(self, drift: Mapping[str, Any]) -> JsonObject:
        """Return the drift monitor's summary or report `drift`, with these incidents too."""
        counts, incidents = +Counter(self._counts), [self._open[key] for key in sorted(self._open)]
        additions = {"incidents": counts.total(), "open": len(incidents), "open_incidents": incidents}
        totals = {key: drift[key] + value for key, value in additions.items() if key in drift}
        return dict(drift) | totals | {"by_kind": drift["by_kind"] | counts}

    def get_state(self) -> State:
        fields = {key: list(entry) for key, entry in sorted(self._fields.items())}
        incidents = {
            "open": [[key, self._open[key]] for key in sorted(self._open)],
            "counts": dict(self._counts),
        }
        return incidents | {
            "fields": list(map(list, fields.items())),
            "pairs": self._pairs.copy(),
            "metrics": self.metrics.get_state(),
        }

    def set_state(self, state: State | None, column_names: Sequence[str]) -> None:
        """With no `state`, start with `column_names` known."""
        if state is None:
            self._fields = {get_column_key(name): [0, _FIELD_VALUE_COUNT] for name in column_names}
            return
        self._fields = {key: list(entry) for key, entry in state["fields"]}
        self._open, self._counts, self._pairs = dict(state["open"]), dict(state["counts"]), state["pairs"]
        self.metrics.set_state(state["metrics"])

    def _read_served(self, examples: Examples) -> F64 | None:
        if self._task == "classes" or not self._columns.has_column(examples.table, self._served_name):
            return None
        scores = read_column(self._columns.get_column(examples.table, self._served_name))[0]
        return np.where((scores < 0) | (scores > 1), np.nan, scores) if self._task == "binary" else scores

    def _find_new_fields(self, events: EncodedEvents) -> Iterator[IncidentRecord]:
        values, found = events.column_values, []
        if len(self._fields) >= self._drift.max_columns:
            return
        for index, tokens in zip(values.column_indices.tolist(), values.tokens, strict=True):
            key = get_column_key(name := events.column_names[index])
            if (entry := self._fields.get(key)) and entry[1] == _FIELD_VALUE_COUNT:
                continue
            if len(rows := events.examples.rows[tokens != MISSING_TOKEN]):
                found.append((int(rows[0]), key, name, rows))
        for first_row, key, name, rows in sorted(found, key=lambda item: item[:2]):
            first_row, count = self._fields.get(key, (first_row, 0))
            self._fields[key] = [first_row, min(count + len(rows), _FIELD_VALUE_COUNT)]
            if count < _FIELD_VALUE_COUNT <= count + len(rows) and first_row >= _STARTUP_ROWS:
                row = int(rows[_FIELD_VALUE_COUNT - count - 1])
                if row - first_row <= _FIELD_SPAN_ROWS and not self._columns.is_generated(name):
                    message = f"The field {name} is new from row {first_row:,}. Was it renamed?"
                    yield self._open_incident(NEW_FIELD, name, row, None, message)

    def _find_skew(self, pairs: F64, rows: I64) -> Iterator[IncidentRecord]:
        """The skew is the mean squared difference of the scores over the sum of their variances."""
        offset, pairs = self._pairs.shape[1], np.concatenate([self._pairs, pairs], axis=1)
        stop = pairs.shape[1] - pairs.shape[1] % _SKEW_WINDOW_ROWS
        self._pairs = pairs[:, stop:].copy()
        for end in range(_SKEW_WINDOW_ROWS, stop + 1, _SKEW_WINDOW_ROWS):
            window, row = pairs[:, end - _SKEW_WINDOW_ROWS : end].copy(), int(rows[end - offset - 1])
            spread = window.var(axis=1).sum() + (_SKEW_LEVEL_FRACTION * window[1].mean()) ** 2
            skew = float(np.mean((window[0] - window[1]) ** 2) / max(spread, 1e-300))
            if skew > _SKEW_OPEN and f"{SKEW}:{self._served_name}" not in self._open:
                message = (
                    f"The scores in {self._served_name} differ from this model's. Check what callers send."
                )
                yield self._open_incident(SKEW, self._served_name, row, skew, message)
            elif skew < _SKEW_CLOSE and (key := f"{SKEW}:{self._served_name}") in self._open:
                yield self._close_incident(
                    key, row, f"The scores in {self._served_name} match this model's again."
                )

    def _open_incident(
        self, kind: str, name: str, row: int, effect: float | None, message: str
    ) -> IncidentRecord:
        self._counts[kind] += 1
        self._open[f"{kind}:{name}"] = incident = IncidentRecord(
            row=row, state="open", kind=kind, feature=name, features=[name], effect=effect, message=message
        )
        return incident

    def _close_incident(self, key: str, row: int, message: str) -> IncidentRecord:
        incident = self._open.pop(key)
        return incident | {"row": row, "state": "closed", "opened_row": incident["row"], "message": message}
