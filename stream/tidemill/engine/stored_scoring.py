"""Scores a few events with a stored state, without making a second weight table resident."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidemill.engine.load_shedding import SheddingOptions
from tidemill.engine.model import ModelContext
from tidemill.engine.model_factory import build_models
from tidemill.engine.preprocessor import Preprocessor
from tidemill.engine.selector import ModelSelector
from tidemill.settings import Settings
from tidemill_models.features.rows import SparseRows
from tidemill_models.learners.protocol import pad_classes
from tidemill_models.learners.table import select_slots
from tidemill_models.types import F64, I64, State

_SLICE_ROWS = 512
"""Each distinct feature makes a page of the table resident, until the next slice replaces the table."""


def predict_with_state(
    settings: Settings, directory: Path, state: State, tables: Sequence[pa.RecordBatch], trust_pickle: bool
) -> list[F64]:
    """Return the champion's frozen predictions for each of `tables`. The engine's `state` is emptied."""
    preprocessor, bits = Preprocessor(settings, directory), settings.features.bits
    preprocessor.set_encoder_states(state["intake"])
    context = ModelContext(settings, preprocessor, directory, trust_pickle, uses_huge_pages=False)
    selector = ModelSelector(build_models(context), context, SheddingOptions())
    models = [settings.model, *(challenger.model for challenger in settings.challengers.values())]
    # A feature's classes, or its factors, are in the slots that follow its own.
    width = max(1, len(preprocessor.label_encoder.classes), *(m.factors for m in models if m.kind == "fm"))

    def list_slots(table: pa.RecordBatch) -> I64:
        rows = SparseRows.concatenate(
            [
                features.encoder.encode_frozen(features.columns.select_features(table)).rows
                for features in preprocessor.feature_sets
            ]
        )
        return np.unique((np.unique(rows.compact().feature_hashes)[:, None] + np.arange(width)) % (1 << bits))

    def predict_slice(table: pa.RecordBatch) -> F64:
        selector.set_state(select_slots(models_state, list_slots(table), bits), sample_state)
        return selector.champion.get_predictor().predict(table).predictions

    models_state = select_slots(state["champion"], np.concatenate(list(map(list_slots, tables))), bits)
    sample_state = state["sample"]
    state.clear()
    slices = (
        [table.slice(start, _SLICE_ROWS) for start in range(0, len(table), _SLICE_ROWS)] for table in tables
    )
    return [np.concatenate(pad_classes(list(map(predict_slice, parts)))) for parts in slices]
