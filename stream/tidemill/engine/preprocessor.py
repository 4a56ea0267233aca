"""The first half of a step. It needs no model, so it can run ahead on another thread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tidemill.engine.duplicates import DuplicateCounter
from tidemill.engine.events import EncodedEvents, LabelledEvents, PreprocessedStep, ReleasedRows
from tidemill.engine.features import FeatureSet, list_feature_variants
from tidemill.errors import UsageError
from tidemill.labels.deduplication import WarmStartDeduplicator
from tidemill.schema.labels import LabelEncoder
from tidemill.schema.random_streams import RandomStream
from tidemill.schema.sensitive import redact_values
from tidemill.schema.validation import RecordValidator
from tidemill.settings import Settings
from tidemill.settings.buckets import get_bucket_edges
from tidemill.steps import Examples, Step
from tidemill_models.features.parsing import hash_strings
from tidemill_models.features.rows import SparseRows
from tidemill_models.features.tables import slice_rows
from tidemill_models.randomness import draw_uniforms
from tidemill_models.types import F64, I64, Bools, State

if TYPE_CHECKING:
    from tidemill.engine.aggregates import Aggregator
    from tidemill.labels.join import LabelJoin
    from tidemill.labels.pending import JoinedEvents


class Preprocessor:
    """Validates, redacts, joins and encodes records. Pending events spill to `directory`, if there is one."""

    def __init__(self, settings: Settings, directory: Path | None) -> None:
        self._settings, self._directory = settings, directory
        self.bucket_edges = get_bucket_edges(settings)
        queue_count = 1 + len(self.bucket_edges) if settings.labels.window else 0
        self.features = FeatureSet(settings, queue_count)
        self.columns, self.encoder = self.features.columns, self.features.encoder
        self.variants = {
            name: FeatureSet(variant, queue_count)
            for name, variant in list_feature_variants(settings).items()
        }
        self.feature_sets = [self.features, *self.variants.values()]
        model = settings.model
        self.label_encoder = LabelEncoder(
            model.task, settings.data.positive, model.max_classes, settings.input.null_values
        )
        self.event_validator = RecordValidator(settings, self.columns, self.label_encoder)
        self.label_validator = RecordValidator(
            settings, self.columns, self.label_encoder, is_label_input=True
        )
        self.is_paused = False
        self.join, self.aggregator = self._build_join(), self._build_aggregator()
        self.duplicate_counter = DuplicateCounter() if settings.data.id else None
        self._deduplicator = WarmStartDeduplicator() if settings.data.time and not self.join else None

    def preprocess(self, step: Step) -> PreprocessedStep:
        result, events, labels = PreprocessedStep(step.now, step.events is not None), None, None
        is_live = step.now is not None
        if step.events is not None:
            events, record_indices, result.rejected = self.event_validator.validate_batch(
                step.events, is_live=is_live
            )
            result.source_columns = {
                name: ids[record_indices] for name, ids in step.events.source_columns.items()
            }
        if step.labels is not None:
            labels, _, rejected = self.label_validator.validate_batch(step.labels, is_live=is_live)
            result.rejected += rejected
        if events is not None and len(events.rows):
            if self.duplicate_counter:
                self.duplicate_counter.add_ids(events.ids, self.event_validator.record_count)
            if not self.join:
                events = self.prepare_events(events, None, self._drop_learned_labels(events, is_live))
        else:
            events = None
        joined = None
        buckets: Sequence[JoinedEvents | None] = ()
        if self.join:
            if events is not None:
                for encoder in (each for features in self.feature_sets for each in features.delayed_encoders):
                    encoder.add_events(len(events.rows), is_paused=self.is_paused)
            (events, joined, buckets), result.incidents = (
                self.join.process_step(events, labels, step),
                self.join.drain_incidents(),
            )
        first, *continuations = self._encode_slices(result, events, joined, buckets)
        return replace(
            first,
            commands=step.commands,
            rejected=result.rejected,
            incidents=result.incidents,
            continuations=continuations,
        )

    def add_labels(self, ids: pa.Array, times: F64, values: F64) -> None:
        """Receive the late labels that the join accepts."""
        if self.aggregator:
            self.aggregator.add_labels(ids, times, values)

    def prepare_events(self, events: Examples, watermarks: F64 | None, repeated_mask: Bools) -> Examples:
        """Add the aggregates to valid `events`, then redact them. Repeated events are not counted again."""
        if self.aggregator:
            holdout_mask = self.get_holdout_mask(events)
            labels = events.labels if holdout_mask is None else np.where(holdout_mask, np.nan, events.labels)
            events = self.aggregator.add_events(events, labels, ~repeated_mask, watermarks)
        if self._settings.data.sensitive:
            events = replace(events, table=redact_values(events.table, self.columns, self.encoder))
        return events

    def validate_input(self) -> None:
        """Raise if a setting names an absent column, or nearly every record was rejected."""
        self.event_validator.check_input()
        self.label_validator.check_input()

    def get_holdout_mask(self, examples: Examples) -> Bools | None:
        """Return which `examples` are never learned, or None if `data.holdout` is 0."""
        if not (fraction := self._settings.data.holdout):
            return None
        keys = examples.rows
        if examples.ids is not None:
            keys = np.where(np.asarray(examples.ids.is_null()), examples.rows, hash_strings(examples.ids))
        return draw_uniforms(RandomStream.HOLDOUT.derive_seed(self._settings.engine.seed), keys) < fraction

    def restore_scalers(self, state: State) -> None:
        """Roll the feature scaling back to that of `state`."""
        for features, stored in self._pair_feature_states(state):
            features.restore_scales(stored)

    def get_state(self) -> State:
        return {
            "reader": self.label_encoder.get_state(),
            "events": self.event_validator.get_state(),
            "labels": self.label_validator.get_state(),
            **self.features.get_state(),
            "variants": {name: features.get_state() for name, features in self.variants.items()},
            "paused": self.is_paused,
            "overlap": self._deduplicator and self._deduplicator.get_state(),
            "join": self.join and self.join.get_state(),
            "aggregates": self.aggregator and self.aggregator.history.get_state(),
            "duplicates": self.duplicate_counter and self.duplicate_counter.get_state(),
        }

    def set_state(self, state: State) -> None:
        self._set_feature_states(state)
        self.event_validator.set_state(state["events"])
        self.label_validator.set_state(state["labels"])
        self.is_paused = state["paused"]
        if self.duplicate_counter and state.get("duplicates"):
            self.duplicate_counter.set_state(state["duplicates"])
        if self._deduplicator:
            self._deduplicator.set_state(state["overlap"])
        if self.join:
            self.join.set_state(state["join"])

    def warm_start(self, state: State) -> None:
        """Take another run's encoders and pending events, but not its counts."""
        self._set_feature_states(state)
        if self._deduplicator and state["overlap"]:
            self._deduplicator.warm_start(state["overlap"])
        self.join = self._build_join()  # The stored classes may give `labels.default` another index.
        if self.join and state["join"]:
            self.join.warm_start(state["join"])

    def set_encoder_states(self, state: State) -> None:
        """Load only what encodes labels and features."""
        self.label_encoder.set_state(state["reader"])
        for features, stored in self._pair_feature_states(state):
            features.encoder.set_state(stored["encoder"])

    def get_default_label(self) -> float:
        """Return the encoded `labels.default`, or 0 with no join."""
        labels = self._settings.labels
        return self.label_encoder.encode_setting("labels.default", labels.default) if labels.window else 0.0

    def _set_feature_states(self, state: State) -> None:
        self.label_encoder.set_state(state["reader"])
        for features, stored in self._pair_feature_states(state):
            features.set_state(stored)
        if self.aggregator and state.get("aggregates"):
            self.aggregator.history.set_state(state["aggregates"])

    def _pair_feature_states(self, state: State) -> Iterator[tuple[FeatureSet, State]]:
        """A challenger that `state` does not have starts with the main model's encoders."""
        yield self.features, state
        for name, features in self.variants.items():
            yield features, state.get("variants", {}).get(name, state)

    def _build_aggregator(self) -> "Aggregator | None":
        if not self._settings.aggregates.keys:
            if self._settings.aggregates.values:
                raise UsageError("aggregates.values needs aggregates.keys, the columns to keep history for.")
            return None
        from tidemill.engine.aggregates import Aggregator

        return Aggregator(self._settings, self.columns, self.get_default_label())

    def _build_join(self) -> "LabelJoin | None":
        labels = self._settings.labels
        if labels.window is None:
            return None
        from tidemill.labels.join import LabelJoin

        if labels.default is None or not self._settings.data.id:
            raise UsageError("Late labels need labels.window, labels.default and data.id.")
        return LabelJoin(labels, self._directory, self.get_default_label(), self.bucket_edges, self)

    def _encode_slices(
        self,
        whole: PreprocessedStep,
        events: Examples | None,
        joined: "JoinedEvents | None",
        buckets: "Sequence[JoinedEvents | None]",
    ) -> Iterator[PreprocessedStep]:
        """Yield at least one part of the step `whole`. Each is as long as both encoders allow."""
        event_rows = (
            np.append(events.rows if events else (), self.event_validator.record_count) if joined else None
        )
        event_count, start, released_start = len(events.rows) if events else 0, 0, 0
        insert_indices = joined.next_event_indices if joined else np.zeros(0, np.int64)
        tables = list(joined.tables) if joined else []
        for features in self.feature_sets:
            features.start_step()
        early = [
            [self._encode_bucket(features, index, bucket) for index, bucket in enumerate(buckets, 1)]
            for features in self.feature_sets
        ]
        while True:
            parts = [PreprocessedStep(whole.now, whole.has_events) for _ in self.feature_sets]
            stop, released_count = start, 0
            if events and start < event_count:
                stop += self.encoder.count_slice_rows(
                    self.columns.select_features(slice_rows(events.table, start, event_count))
                )
            if tables:
                # Each released event is learned in the part that has the new event after it, or just before.
                due_count = int(np.searchsorted(insert_indices, stop, "right")) - released_start
                released_count = self.features.delayed_encoders[0].encoder.count_slice_rows(
                    self.columns.select_features(tables[0])
                )
                if released_count < due_count:
                    stop = int(insert_indices[released_start + released_count])
                released_count = min(released_count, due_count)
            if events and start < stop:
                parts[0].source_columns = {
                    name: ids[start:stop] for name, ids in whole.source_columns.items()
                }
                for part, features in zip(parts, self.feature_sets, strict=True):
                    part.new_events = self._encode_new_events(features, events.slice_rows(start, stop))
                    if not self.join:
                        part.labelled = self._attach_labels(part.new_events, part.new_events.examples.rows)
            if joined and event_rows is not None and released_count:
                table, released = tables.pop(0), slice(released_start, released_start + released_count)
                if released_count < len(table):
                    tables.insert(0, slice_rows(table, released_count, len(table)))
                examples = joined.examples.slice_rows(released.start, released.stop)
                examples = replace(examples, table=slice_rows(table, 0, released_count))
                label_rows = event_rows[insert_indices[released]].astype(np.int64)
                for part, features in zip(parts, self.feature_sets, strict=True):
                    part.labelled = self._encode_released_events(features, 0, examples, label_rows)._replace(
                        insert_indices=insert_indices[released] - start,
                        observed_mask=joined.observed_mask[released],
                        early_mask=joined.early_mask[released],
                    )
            for part, remaining in zip(parts, early, strict=True):
                splits = [rows.split(stop - start) if rows else (None, None) for rows in remaining]
                part.early, remaining[:] = [due for due, _ in splits], [later for _, later in splits]
            yield replace(parts[0], variants=dict(zip(self.variants, parts[1:], strict=True)))
            start, released_start = stop, released_start + released_count
            if start == event_count and not tables:
                return

    def _encode_new_events(self, features: FeatureSet, events: Examples) -> EncodedEvents:
        table = features.columns.select_features(events.table)
        rows, values, _ = features.encoder.encode(table, learn=not self.is_paused, arena=features.arena)
        return EncodedEvents(events, rows, list(features.encoder.column_names), values)

    def _encode_bucket(
        self, features: FeatureSet, queue_index: int, joined: "JoinedEvents | None"
    ) -> ReleasedRows | None:
        if joined is None:
            return None
        parts, start, encoder = [], 0, features.delayed_encoders[queue_index].encoder
        for table in joined.tables:
            while len(table):
                count = encoder.count_slice_rows(features.columns.select_features(table))
                examples = replace(
                    joined.examples.slice_rows(start, start + count), table=slice_rows(table, 0, count)
                )
                parts.append(self._encode_released_events(features, queue_index, examples, examples.rows))
                table, start = slice_rows(table, count, len(table)), start + count
        rows, examples = SparseRows.concatenate([part.events.rows for part in parts]), joined.examples
        labels = np.concatenate([part.training_labels for part in parts])
        return ReleasedRows(rows, labels, examples.weights, examples.rows, joined.next_event_indices)

    def _encode_released_events(
        self, features: FeatureSet, queue_index: int, events: Examples, label_rows: I64
    ) -> LabelledEvents:
        delayed = features.delayed_encoders[queue_index]
        rows, values, paused_mask = delayed.encode_events(
            features.columns.select_features(events.table), features.arena
        )
        encoded = EncodedEvents(events, rows, list(delayed.encoder.column_names), values)
        labelled = self._attach_labels(encoded, label_rows)
        return labelled._replace(training_labels=np.where(paused_mask, np.nan, labelled.training_labels))

    def _drop_learned_labels(self, events: Examples, is_live: bool) -> Bools:
        """Drop the labels of live events that the run in `--from` has learned, and return their mask."""
        repeated_mask = np.zeros(len(events.rows), np.bool_)
        if self._deduplicator and events.times is not None:
            timed_indices = np.flatnonzero(~np.isnan(events.times))
            ids = None if events.ids is None else events.ids.take(timed_indices).fill_null("")
            duplicates, _ = self._deduplicator.add_events(ids, events.times[timed_indices])
            repeated_mask[timed_indices[duplicates]] = is_live
            events.labels[repeated_mask] = np.nan
        return repeated_mask

    def _attach_labels(self, events: EncodedEvents, label_rows: I64) -> LabelledEvents:
        labels, holdout_mask = events.examples.labels, self.get_holdout_mask(events.examples)
        training_labels = labels = np.where(np.isfinite(labels), labels, np.nan)
        if self.is_paused:
            training_labels = np.full(len(labels), np.nan)
        elif holdout_mask is not None:
            training_labels = np.where(holdout_mask, np.nan, labels)
        return LabelledEvents(events, labels, training_labels, holdout_mask, label_rows)
