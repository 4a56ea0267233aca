"""The base of the stages that blend a second model into a model's predictions."""

import abc
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tidemill.engine.events import PreprocessedStep
from tidemill.engine.interleaving import CacheQueue, Interleaving
from tidemill.protocols import Predictor
from tidemill.steps import JsonObject
from tidemill_models.learners import blending
from tidemill_models.learners.label_runs import LabelRun
from tidemill_models.learners.protocol import Predictions
from tidemill_models.types import F64, I64, State

_CACHE_WIDTH = 3


class BlendStage(abc.ABC):
    """Has one weight for live predictions and one for frozen ones, because they favour different models."""

    name: str
    """The key of its state."""

    def __init__(self, directory: Path | None, is_binary: bool, initial_weight: float) -> None:
        self.is_binary = is_binary
        self._filters = np.array([blending.create_filter(initial_weight)] * 2)
        self._queues = [CacheQueue(directory, _CACHE_WIDTH) for _ in self._filters]
        self.version = 0
        """The rows that it has learned, if they can exceed the model's."""

    def start_step(self, step: PreprocessedStep, rows: Interleaving) -> list[Callable[[], object]]:
        """Return the calls that must precede `process_step`. They may run alongside the model's learner."""
        return []

    @abc.abstractmethod
    def process_step(
        self, step: PreprocessedStep, rows: Interleaving, result: Predictions, versions: I64
    ) -> None:
        """Learn from `step`. Update the model's `result` for `rows`, and the new events' `versions`."""

    @abc.abstractmethod
    def wrap_predictor(self, predictor: Predictor) -> Predictor: ...

    @property
    def frozen_weight(self) -> float:
        return float(self._filters[1, blending.WEIGHT])

    def get_label_run(self) -> LabelRun | None:
        return None

    def get_summary(self) -> JsonObject:
        return {"weight": float(self._filters[0, blending.WEIGHT]), "frozen_weight": self.frozen_weight}

    def get_state(self) -> State:
        """Return what a rollback restores."""
        return {"filters": self._filters.copy(), "version": self.version}

    def set_state(self, state: State) -> None:
        self._filters, self.version = np.array(state["filters"]), state["version"]

    def get_pending_state(self) -> list[State]:
        return [queue.get_state() for queue in self._queues]

    def set_pending_state(self, states: Sequence[State]) -> None:
        for queue, state in zip(self._queues, states, strict=True):
            queue.set_state(state)

    def skip_pending(self, count: int, main_stages: Sequence["BlendStage"]) -> None:
        """Start with `count` events pending, or with as many as the like stage of the main model has."""
        peer = next((stage for stage in main_stages if stage.name == self.name), None)
        for index, queue in enumerate(self._queues):
            queue.push_missing(len(peer._queues[index]) if peer else count)

    def blend_frozen(self, result: Predictions, alternatives: F64) -> Predictions:
        """Return a stored model's `result`, blended with the margins `alternatives`."""
        margins = blending.blend_margins(self._filters[1], self.is_binary, result.margins, alternatives)
        return Predictions(margins, self._to_predictions(margins), result.acceptances, result.extra_columns)

    def _blend_live(
        self, rows: Interleaving, result: Predictions, alternatives: F64, frozen_alternatives: F64
    ) -> None:
        """Blend the new events' margins with `alternatives` in `result`, except where those are NaN."""
        assert result.frozen_predictions is not None
        frozen = result.frozen_predictions
        frozen_margins = blending.to_margins(frozen) if self.is_binary else frozen.copy()
        for index, margins, others in (
            (0, result.margins, alternatives),
            (1, frozen_margins, frozen_alternatives),
        ):
            queue, differences, outputs = (
                self._queues[index],
                np.full(len(margins), np.nan),
                np.empty(len(margins)),
            )
            differences[rows.new_rows], cache = others - margins[rows.new_rows], queue.open_cache(rows)
            blending.run_filter(
                self._filters[index], self.is_binary, rows.batch, cache, margins, differences, outputs
            )
            queue.push_pending(cache, rows)
            blended = np.flatnonzero(~np.isnan(differences))
            margins[blended] = outputs[blended]
            (frozen if index else result.predictions)[blended] = self._to_predictions(outputs[blended])

    def _to_predictions(self, margins: F64) -> F64:
        return blending.to_probabilities(margins) if self.is_binary else margins


def merge_explanations(
    parts: Sequence[tuple[float, list[JsonObject]]], key: str, value: str, count: int
) -> list[JsonObject]:
    """Return the `count` largest sums of each `key`'s `value` over `parts`, which are (weight, entries)."""
    merged: dict[str, JsonObject] = {}
    for weight, entries in parts:
        for entry in entries if weight else ():
            total = merged.setdefault(entry[key], entry | {value: 0.0})
            total[value] += weight * entry[value]
    return sorted(merged.values(), key=lambda entry: -abs(entry[value]))[:count]
