"""Thread-safe scoring of records and tables, for estimators, loaded models and the server."""

import threading
from collections.abc import Iterable, Iterator

import pyarrow as pa

from tidemill.api.errors import InvalidInput
from tidemill.api.inputs import Chunk
from tidemill.api.records import RecordEncoder
from tidemill.engine.model import concatenate_results
from tidemill.engine.predictor import HashedPredictor
from tidemill.protocols import Predictor
from tidemill.settings import Settings
from tidemill.sources.json_records import JsonDecoder
from tidemill.sources.table_shape import decode_in_slices
from tidemill_models.features.tables import build_table
from tidemill_models.learners.protocol import Predictions

MIN_FLAT_EVENTS = 8
_MAX_CELLS = 1 << 22


class Scorer:
    """Calls `predictor` under a lock, one chunk at a time. Flat JSON records skip Arrow where possible."""

    def __init__(self, settings: Settings, predictor: Predictor) -> None:
        self.settings, self.predictor, self.lock = settings, predictor, threading.RLock()
        self.max_record_bytes = settings.input.max_record_bytes
        self._decoder = JsonDecoder(settings, _MAX_CELLS, min_flat_count=MIN_FLAT_EVENTS)
        if type(predictor) is HashedPredictor:
            is_feature, max_fields = predictor.columns.is_feature, settings.input.max_fields
            max_fields *= predictor.columns.normalizer.is_identity  # Otherwise every record needs a table.
            self._record_encoder = RecordEncoder(predictor.encoder, is_feature, max_fields)

    def predict_chunks(self, chunks: Iterable[Chunk]) -> Predictions:
        """Score `chunks` without learning. The result does not depend on their sizes or their form."""
        results = []
        for chunk in chunks:
            with self.lock:
                results.append(self._predict_chunk(chunk))
        if not results:
            return self.predict_chunks([build_table([], [], 0)])
        return results[0] if len(results) == 1 else concatenate_results(results)

    def iter_tables(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        """Yield `chunk` as one table, or as several if one would be mostly null."""
        if isinstance(chunk, pa.RecordBatch):
            return iter([chunk])
        return decode_in_slices(lambda part: self.to_table(chunk[part]), len(chunk))

    def to_table(self, records: list[bytes]) -> pa.RecordBatch:
        """Decode JSON `records` as a file of them would be. More than one may raise `BatchTooWideError`."""
        with self.lock:
            table, decode_errors = self._decoder.decode(records)
        if decode_errors:
            raise InvalidInput(f"An event {next(iter(decode_errors.values()))}.")
        return table

    def _predict_chunk(self, chunk: Chunk) -> Predictions:
        if type(self.predictor) is HashedPredictor and not isinstance(chunk, pa.RecordBatch):
            batch = self._record_encoder.encode(chunk, 0)
            if len(batch.labels) == len(chunk):
                return self.predictor.learner.predict_and_learn(batch._replace(is_frozen=True))
        results = list(map(self.predictor.predict, self.iter_tables(chunk)))
        return results[0] if len(results) == 1 else concatenate_results(results)
