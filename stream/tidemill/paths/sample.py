"""The weighted sample on which a path is fitted when the data exceed `path.max_cells`."""

import functools

import numpy as np

from tidemill.paths.dataset import LabelledRows, count_cells
from tidemill.schema.columns import get_column_keys
from tidemill.schema.encoding import build_encoder
from tidemill.schema.random_streams import RandomStream
from tidemill.settings import Settings
from tidemill_models.features.rows import SparseRows
from tidemill_models.learners.linear import LinearLearner
from tidemill_models.learners.protocol import LearnerBatch
from tidemill_models.randomness import draw_uniforms
from tidemill_models.sampling.reservoir import Reservoir
from tidemill_models.types import F64

_PILOT_OVERSAMPLING = 10.0
"""The pilot receives this many times the negatives that the sample is expected to accept."""
_MIN_SUBSAMPLING_RATE = 0.2
"""Subsampling ignores the features, so this bounds the weight of a mispredicted negative."""


class CellSample(Reservoir):
    """A reservoir of at most `max_cells` values. If `local`, `path.c` caps its acceptance threshold."""

    def __init__(self, settings: Settings, max_cells: int, *, local: bool) -> None:
        seed = RandomStream.SAMPLE.derive_seed(settings.engine.seed)
        cost_function = functools.partial(count_cells, text_keys=get_column_keys(settings.data.text))
        super().__init__(max_cells, local=local, seed=seed, cost_function=cost_function, low_memory=True)
        self.threshold = settings.path.c if local else np.inf

    def update(self, rows: LabelledRows, pilots: F64 | None = None) -> None:
        """Sample from `rows`. A local sample needs the pilot's probabilities `pilots`."""
        self.add_rows(*rows, rows.labels if pilots is None else pilots)

    def get_rows(self) -> LabelledRows:
        """Return the sample, with the weights that remove the sampling bias."""
        table, metadata = self.get_contents()
        return LabelledRows(
            table, metadata["row"].copy(), metadata["label"].copy(), self.get_corrections()[1]
        )


class Pilot:
    """The online logistic model whose errors determine which rows with 0/1 labels are sampled."""

    def __init__(self, settings: Settings) -> None:
        self._c, self._seed = settings.path.c, RandomStream.SAMPLER.derive_seed(settings.engine.seed)
        # Curves would triple its cost, and the weights keep a fit unbiased for any pilot.
        numeric = "additive" if settings.path.terms == "additive" else "linear"
        features = settings.features.model_copy(update={"numeric": numeric})
        self._encoder = build_encoder(settings.model_copy(update={"features": features}))
        self._learner = LinearLearner(bits=features.bits)
        self._row_count = self._positive_count = 0.0

    def predict_and_learn(self, rows: LabelledRows) -> tuple[LabelledRows, F64]:
        """Return a reweighted subsample of `rows`, and each one's probability before training on it."""
        rows = self._subsample_negatives(rows)
        features = SparseRows.concatenate(list(self._encoder.iter_learned_rows(rows.table)))
        batch = LearnerBatch.from_rows(features, rows.labels)
        return rows, self._learner.predict_and_learn(batch).predictions

    def _subsample_negatives(self, rows: LabelledRows) -> LabelledRows:
        """If positives are very rare, drop most negatives before the cost of predicting them."""
        positive_counts = self._positive_count + np.cumsum(rows.labels) - rows.labels
        base_rates = (positive_counts + 1) / (self._row_count + np.arange(len(rows.labels)) + 1)
        self._row_count += len(rows.labels)
        self._positive_count += rows.labels.sum()
        negative_rates = np.clip(_PILOT_OVERSAMPLING * self._c * base_rates, _MIN_SUBSAMPLING_RATE, 1)
        rates = np.where(rows.labels, 1, negative_rates)
        return rows._replace(weights=rows.weights / rates).filter_rows(
            draw_uniforms(self._seed, rows.positions) < rates
        )
