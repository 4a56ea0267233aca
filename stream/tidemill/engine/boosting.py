"""`model.kind=boosted`: trees that are refitted on a bounded sample, and blended with the online model."""

import functools
import importlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidemill.engine.blend import BlendStage, merge_explanations
from tidemill.engine.events import EncodedEvents, PreprocessedStep
from tidemill.engine.interleaving import CacheQueue, Interleaving
from tidemill.engine.predictor import PredictorWrapper
from tidemill.engine.preprocessor import Preprocessor
from tidemill.errors import UsageError
from tidemill.protocols import Predictor
from tidemill.schema.random_streams import RandomStream
from tidemill.settings import Settings
from tidemill.settings.learning import ModelSettings
from tidemill.steps import JsonObject
from tidemill_models.features.eviction import MAX_COLUMNS
from tidemill_models.features.rows import ColumnValues
from tidemill_models.learners.protocol import Predictions
from tidemill_models.sampling.reservoir import Reservoir
from tidemill_models.trees.fitting import fit_forest, tabulate_values
from tidemill_models.trees.forest import Forest
from tidemill_models.types import F64, I64, State

_FIRST_FIT_LABELS, _MAX_FIT_INTERVAL = 100, 1_000_000
_INTERVAL_DIVISOR, _DELAY_DIVISOR = 4, 3
"""The labels between fits are a quarter of those so far. A fit takes effect a third of an interval later."""


class TreeStage(BlendStage):
    """A fit starts at an exact label count, runs on another thread, and takes effect at an exact count."""

    name = "trees"

    def __init__(
        self, model: ModelSettings, settings: Settings, preprocessor: Preprocessor, directory: Path | None
    ) -> None:
        super().__init__(directory, is_binary=model.task == "binary", initial_weight=0.5)
        if model.task not in ("binary", "number") or not settings.sample.size:
            raise UsageError("model.kind=boosted needs binary or numeric labels, and a sample.size above 0.")
        self._preprocessor, self._tree_count = preprocessor, model.trees
        seed = RandomStream.TREES.derive_seed(settings.engine.seed)
        self._sample = Reservoir(
            settings.sample.size, max_cells=settings.sample.max_cells, local=self.is_binary, seed=seed
        )
        self._queues.append(CacheQueue(directory, 1))  # The online model's predictions, which are the pilot.
        self.forest: Forest | None = None
        self._label_count, self._fit_at, self._activate_at = 0, _FIRST_FIT_LABELS, 0
        self._training_set: State | None = None
        self._future: Future[Forest | None] | None = None

    def process_step(
        self, step: PreprocessedStep, rows: Interleaving, result: Predictions, versions: I64
    ) -> None:
        require_lightgbm()
        pilots = self._queues[-1].open_cache(rows)
        pilots[rows.batch.cache_indices[rows.new_rows], 0] = (
            result.predictions[rows.new_rows] if self.is_binary else 0
        )
        self._queues[-1].push_pending(pilots, rows)
        margins, scored_count, learned_count = np.full(len(rows.new_rows), np.nan), 0, 0
        while True:
            if self._training_set and not self._future:
                self._start_fit(self._training_set)
            due_count = (self._activate_at if self._training_set else self._fit_at) - self._label_count
            chunk = slice(learned_count, learned_count + due_count)
            train_rows = rows.train_rows[chunk]
            is_due = len(train_rows) == due_count
            stop = int(np.searchsorted(rows.new_rows, train_rows[-1], "right")) if is_due else len(margins)
            if self.forest and (events := step.new_events) and stop > scored_count:
                new_rows = slice(scored_count, stop)
                margins[new_rows] = self.forest.predict(events.column_names, events.column_values, new_rows)
            if step.labelled and len(train_rows):
                self._sample_rows(
                    step.labelled.events, rows, chunk, np.nan_to_num(pilots[:, 0].astype(np.float64), nan=0.5)
                )
            scored_count, learned_count = stop, learned_count + len(train_rows)
            self._label_count += len(train_rows)
            if not is_due:
                break
            self._advance_schedule()
        self._blend_live(rows, result, margins, margins)

    def wrap_predictor(self, predictor: Predictor) -> Predictor:
        return BoostedPredictor(predictor, self, self.forest) if self.forest else predictor

    def read_columns(self, table: pa.RecordBatch) -> tuple[list[str], ColumnValues]:
        """Return the inputs of a forest for a `table` that is not learned."""
        encoder = self._preprocessor.encoder
        return encoder.column_names, encoder.encode_frozen(
            self._preprocessor.columns.select_features(table)
        ).column_values

    def get_state(self) -> State:
        schedule = [self._label_count, self._fit_at, self._activate_at]
        parts = {"sample": self._sample.get_state(), "forest": self.forest and self.forest.get_state()}
        return super().get_state() | parts | {"schedule": schedule, "training_set": self._training_set}

    def set_state(self, state: State) -> None:
        """A fit that was in progress is repeated when the next step is processed."""
        super().set_state(state)
        self._sample.set_state(state["sample"])
        self.forest = state["forest"] and Forest.from_state(state["forest"])
        self._label_count, self._fit_at, self._activate_at = state["schedule"]
        self._training_set, self._future = state["training_set"], None

    def _sample_rows(self, events: EncodedEvents, rows: Interleaving, chunk: slice, pilots: F64) -> None:
        batch, train_rows, indices = rows.batch, rows.train_rows[chunk], rows.train_indices[chunk]
        is_sensitive = self._preprocessor.columns.is_sensitive
        self._sample.add_selected_rows(
            lambda selected: tabulate_values(
                events.column_names, events.column_values, indices[selected], is_sensitive
            ),
            batch.positions[train_rows],
            batch.labels[train_rows],
            batch.weights[train_rows],
            pilots[batch.cache_indices[train_rows]],
        )

    def _advance_schedule(self) -> None:
        if self._future:
            self.forest, self._training_set, self._future = self._future.result() or self.forest, None, None
            return
        interval = min(self._label_count // _INTERVAL_DIVISOR, _MAX_FIT_INTERVAL)
        self._fit_at, self._activate_at = (
            self._label_count + interval,
            self._label_count + interval // _DELAY_DIVISOR,
        )
        table, metadata = self._sample.get_contents()
        # Row weights are relative, while the penalty on the leaves is on the scale of a count of rows.
        weights = self._sample.get_corrections()[1] / max(metadata["row_weight"].mean(), 1e-300)
        columns = pa.Table.from_batches([table]).select(sorted(table.schema.names))
        self._training_set = {"table": columns, "labels": metadata["label"].copy(), "weights": weights}

    def _start_fit(self, data: State) -> None:
        executor = ThreadPoolExecutor(1, "tidemill-refit")
        self._future = executor.submit(
            fit_forest, data["table"], data["labels"], data["weights"], self._tree_count, self.is_binary
        )
        executor.shutdown(wait=False)


@functools.cache
def require_lightgbm() -> None:
    """Only training needs it: a stored forest is scored without it."""
    try:
        importlib.import_module("lightgbm")
    except (ImportError, OSError) as error:
        remedy = "In tidemill's source directory, run: pip install '.[lightgbm]'"
        raise UsageError(f"model.kind=boosted needs LightGBM ({error}). {remedy}") from None


@dataclass(frozen=True)
class BoostedPredictor(PredictorWrapper):
    stage: TreeStage
    forest: Forest

    def predict(self, table: pa.RecordBatch) -> Predictions:
        return self.stage.blend_frozen(
            self.predictor.predict(table), self.forest.predict(*self.stage.read_columns(table))
        )

    def get_contributions(self, table: pa.RecordBatch, count: int) -> list[list[JsonObject]]:
        weight, results = self.stage.frozen_weight, []
        by_trees = self.forest.get_contributions(*self.stage.read_columns(table)).tolist()
        for online, values in zip(
            self.predictor.get_contributions(table, MAX_COLUMNS), by_trees, strict=True
        ):
            entries = [
                {"column": name, "contribution": value}
                for name, value in zip(self.forest.names, values, strict=True)
            ]
            results.append(
                merge_explanations([(1 - weight, online), (weight, entries)], "column", "contribution", count)
            )
        return results

    def get_top_features(self, count: int) -> list[JsonObject]:
        """The trees' inputs have their share of the gain as importance, and no signed weight of their own."""
        shares, weight = (self.forest.gains / self.forest.gains.sum()).tolist(), self.stage.frozen_weight
        entries = [
            {"feature": f"{name} (trees)", "column": name, "weight": share, "importance": share}
            for name, share in zip(self.forest.names, shares, strict=True)
        ]
        parts = (1 - weight, self.predictor.get_top_features(count)), (weight, entries)
        return merge_explanations(parts, "feature", "importance", count)
