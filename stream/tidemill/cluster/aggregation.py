"""The engines of a run with workers: one for each shard, and one that merges their models and statistics."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tidemill.commands import Command, Merge
from tidemill.engine.engine import Engine
from tidemill.engine.recent import RecentEvents
from tidemill.errors import UsageError
from tidemill.settings import Settings
from tidemill.steps import JsonObject
from tidemill_models.features.rows import Kind
from tidemill_models.learners import merging as weight_merging
from tidemill_models.types import State


class ModelDelta(NamedTuple):
    """A shard's changes since its previous delta, or its full model."""

    weights: State
    columns: State
    trained_row_count: int
    last_command_id: int
    is_full: bool


class ShardStatistics(NamedTuple):
    learned_count: int
    eligible_count: int
    join_counts: JsonObject
    join_usage: JsonObject
    states: dict[str, State | None]
    """The state of each mergeable component, or None if it was not requested."""
    encoder_state: State | None
    recent_events: Sequence[RecentEvents]


def validate_mergeable(settings: Settings) -> None:
    """Raise `UsageError` if the model of `settings` cannot be trained by several workers."""
    kind = settings.model.kind
    if settings.model.is_adapter:
        cause = f"model.kind={kind}: its estimators have no weights that tidemill could merge"
    elif kind == "softmax":
        cause = "model.kind=softmax: each worker would index the classes in its own order"
    elif kind == "boosted":
        cause = "model.kind=boosted: each worker would fit its own trees"
    elif settings.aggregates.keys:
        cause = "aggregates.keys: each worker would see only part of a key's history"
    elif settings.challengers:
        cause = "challengers: only one model is merged, and each worker would choose its own champion"
    else:
        return
    raise UsageError(f"--workers cannot be used with {cause}. Run it in one process.")


def _get_components(engine: Engine) -> dict[str, Any]:
    preprocessor, evaluator = engine.preprocessor, engine.selector.evaluator
    components: dict[str, Any] = {
        "events": preprocessor.event_validator,
        "labels": preprocessor.label_validator,
    }
    if preprocessor.duplicate_counter:
        components["duplicates"] = preprocessor.duplicate_counter
    if engine.alerts:
        components["alerts"] = engine.alerts
    holdout = {"holdout_metrics": evaluator.holdout_metrics} if evaluator.holdout_metrics else {}
    return {
        **components,
        "metrics": evaluator.metrics,
        "frozen_metrics": evaluator.frozen_metrics,
        **holdout,
        "served_metrics": engine.input_monitor.metrics,
        "drift": engine.drift,
        "sample": engine.sample,
    }


class ShardEngine(Engine):
    """Learns one shard of the input, and exchanges deltas with a `MergedEngine`."""

    def initialize_shard(self, state: State, *, with_statistics: bool) -> None:
        """Start from a merged `state`. Exactly one shard takes its statistics, so that the sums hold."""
        if with_statistics:
            self.set_state(state)
            return
        self.warm_start(state)
        self.preprocessor.is_paused, self.last_command_id = state["intake"]["paused"], state["last_control"]
        self.preprocessor.encoder.columns["type_mismatches"] = 0
        self.preprocessor.encoder.dropped_cell_count = 0

    def start_tracking(self, *, is_synchronized: bool) -> None:
        """Track changes from now on. Unless it holds the merged model, its next delta is its full model."""
        self.tracker = weight_merging.DeltaTracker(self.selector.main.learner, is_synced=is_synchronized)
        self._is_next_delta_full = not is_synchronized
        self._reported_row_count = self.selector.main.learned_count * is_synchronized

    def get_delta(self) -> ModelDelta:
        encoder, learned_count = self.preprocessor.encoder, self.selector.main.learned_count
        numeric_seeds = encoder.columns[encoder.columns["kind"] == Kind.NUMBER]["seed"].astype(np.uint32)
        delta = ModelDelta(
            self.tracker.get_delta(numeric_seeds),
            encoder.get_column_state(),
            learned_count - self._reported_row_count,
            self.last_command_id,
            self._is_next_delta_full,
        )
        self._reported_row_count, self._is_next_delta_full = learned_count, False
        return delta

    def get_shard_statistics(self, *, with_sample: bool = False) -> ShardStatistics:
        """Return counts, metrics and drift; `with_sample` adds the sample and the feature names."""
        main = self.selector.main
        states = {
            name: component.get_state() if with_sample or name != "sample" else None
            for name, component in _get_components(self).items()
        }
        encoder_state = self.preprocessor.encoder.get_state() if with_sample else None
        join = self.get_join_counts(), self.get_join_usage()
        return ShardStatistics(
            main.learned_count,
            main.eligible_count,
            *join,
            states,
            encoder_state,
            self.get_recent_events() if with_sample else [],
        )

    def apply_command(self, command: Command) -> None:
        if isinstance(command, Merge) and self._load_state:
            self.apply_update(self._load_state(command))
        else:
            super().apply_command(command)

    def apply_update(self, update: State) -> None:
        """Apply a merged `update`. It has the key `since` if the shard kept learning after its delta."""
        since, main = update.get("since", {"weights": None, "version": self.version}), self.selector.main
        weight_merging.apply_update(main.learner, update["weights"], since["weights"])
        for encoder in (
            self.preprocessor.encoder,
            *(item.encoder for item in self.preprocessor.features.delayed_encoders),
        ):
            encoder.set_merged_columns(update["columns"])
        main.version += update["version"] - since["version"]
        self.preprocessor.is_paused, self.last_command_id = update["paused"], update["last_control"]


class MergedEngine(Engine):
    """Reads no events. Pending events stay in the shards, so it holds only the totals of their joins."""

    _shard_statistics: Sequence[ShardStatistics] = ()
    _recent_events: Sequence[RecentEvents] = ()

    def aggregate_statistics(self, shards: Sequence[ShardStatistics]) -> None:
        """Replace its counts, metrics, drift and sample by those of all `shards`."""
        shards, main = copy.deepcopy(shards), self.selector.main  # Arrays from Ray are read-only.
        learned_count = sum(shard.learned_count for shard in shards)
        main.version += learned_count - main.learned_count
        main.learned_count, main.eligible_count = learned_count, sum(shard.eligible_count for shard in shards)
        for name, component in _get_components(self).items():
            if all(states := [shard.states[name] for shard in shards]):
                component.set_state(states[0])
                for state in states[1:]:
                    component.merge(state)
        encoder_states = [shard.encoder_state for shard in shards if shard.encoder_state]
        if len(encoder_states) == len(shards):
            self.preprocessor.encoder.merge_feature_names(encoder_states)
        self._recent_events = [
            # A shard numbers only its own rows, so they are rescaled to the whole run's.
            events._replace(label_rows=events.label_rows * self.event_count // (events.label_rows[-1] + 1))
            for shard in shards
            for events in shard.recent_events
        ]
        self._shard_statistics = [shard._replace(states={}, encoder_state=None) for shard in shards]

    def merge_deltas(self, deltas: Sequence[ModelDelta], commands: Sequence[Command] = ()) -> State:
        """Merge `deltas`, apply `commands`, and return the update for the shards."""
        encoder, learner = self.preprocessor.encoder, self.selector.main.learner
        # A shard that missed a rollback must not bring the discarded weights back.
        row_counts = [
            delta.trained_row_count * (delta.last_command_id == self.last_command_id) for delta in deltas
        ]
        rescalings = encoder.merge_columns([delta.columns for delta in deltas])
        weights = weight_merging.merge_deltas(
            learner, [delta.weights for delta in deltas], row_counts, rescalings
        )
        if commands or any(delta.is_full for delta in deltas):
            weights = weight_merging.build_full_update(learner, weights)
        if commands:
            for command in commands:
                self.apply_command(command)
            weights = weight_merging.build_full_update(learner, weights)
        return {
            "weights": weights,
            "columns": encoder.get_column_state(),
            "version": self.version,
            "paused": self.preprocessor.is_paused,
            "last_control": self.last_command_id,
        }

    def get_recent_events(self) -> Sequence[RecentEvents]:
        return self._recent_events

    def get_join_counts(self) -> JsonObject:
        return (
            _sum_fields([shard.join_counts for shard in self._shard_statistics]) or super().get_join_counts()
        )

    def get_join_usage(self) -> JsonObject:
        return _sum_fields([shard.join_usage for shard in self._shard_statistics]) or super().get_join_usage()

    def get_state(self) -> State:
        state = super().get_state()
        if self._shard_statistics:  # With no pending events, the delayed encoder equals the current one.
            state["intake"]["trailing_encoder"] = None
        return state


def _sum_fields(records: Sequence[JsonObject]) -> JsonObject:
    return {
        name: (any if isinstance(value, bool) else sum)(record[name] for record in records)
        for name, value in (records[0].items() if records else ())
    }
