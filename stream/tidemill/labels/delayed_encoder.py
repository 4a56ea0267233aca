"""Encodes pending events again when they are released, exactly as they were encoded for scoring."""

import numpy as np
import pyarrow as pa

from tidemill_models.features.encoder import Encoder
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.rows import ColumnValues, FeatureArena, SparseRows
from tidemill_models.types import Bools, State

_LEARNING, _PAUSED, _ROLLED_BACK = range(3)


class DelayedEncoder:
    """Events are released in arrival order, so `encoder` passes through the scoring encoder's states.

    So only raw rows need buffering. It logs that encoder's mode at pending events, as `[count, mode]` spans.
    """

    def __init__(self, options: EncoderOptions) -> None:
        self.encoder = Encoder(options, records_names=False)
        self._spans: list[list[int]] = []

    def add_events(self, event_count: int, *, is_paused: bool) -> None:
        mode = _PAUSED if is_paused else _LEARNING
        if not self._spans or self._spans[-1][1] != mode:
            self._spans.append([0, mode])
        self._spans[-1][0] += event_count

    def roll_back(self, encoder_state: State) -> None:
        """Take the scoring encoder's state after a rollback, which dropped the pending events' updates."""
        self.encoder.set_state(encoder_state)
        self._spans = [[count, _ROLLED_BACK if mode == _LEARNING else mode] for count, mode in self._spans]

    def encode_events(
        self, table: pa.RecordBatch, arena: FeatureArena
    ) -> tuple[SparseRows, ColumnValues, Bools]:
        """Encode `table`, the oldest pending events. The mask marks those that were scored during a pause."""
        chunks, paused_mask, start = [], np.empty(table.num_rows, np.bool_), 0
        while start < table.num_rows:
            span_count, mode = self._spans[0]
            count = min(span_count, table.num_rows - start)
            chunks.append(
                self.encoder.encode(table.slice(start, count), learn=mode == _LEARNING, arena=arena)
            )
            paused_mask[start : start + count] = mode == _PAUSED
            self._spans[:1] = [[span_count - count, mode]] if span_count > count else []
            start += count
        if len(chunks) == 1:
            return chunks[0].rows, chunks[0].column_values, paused_mask
        rows = SparseRows.concatenate([chunk.rows for chunk in chunks])
        return rows, self.encoder.encode(table, learn=False).column_values, paused_mask

    def get_state(self) -> State:
        return {
            "trailing_encoder": self.encoder.get_state(),
            "trail": {"spans": list(map(list, self._spans))},
        }

    def set_state(self, state: State, scoring_state: State) -> None:
        """With no pending events, `state` may lack an encoder, which then equals `scoring_state`."""
        self.encoder.set_state(state["trailing_encoder"] or scoring_state)
        self._spans = list(map(list, state["trail"]["spans"])) if state["trail"] else []
