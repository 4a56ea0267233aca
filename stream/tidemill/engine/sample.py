"""A run's bounded sample, and its export."""

import numpy as np
import pyarrow as pa

from tidemill.engine.events import LabelledEvents
from tidemill.engine.preprocessor import Preprocessor
from tidemill.schema.random_streams import RandomStream
from tidemill.settings import Settings
from tidemill_models.features.parsing import read_column
from tidemill_models.features.sparse_tables import unpack_columns
from tidemill_models.features.tables import LIST_SUFFIX, get_column_key
from tidemill_models.sampling.reservoir import Reservoir
from tidemill_models.types import F64

ADDED_COLUMNS = ("pilot_log_odds", "offset", "weight")
_MAX_EXACT_INTEGER = 2**53


class RunSample(Reservoir):
    """A local case-control sample with no sensitive columns or held-out events."""

    def __init__(self, settings: Settings, preprocessor: Preprocessor) -> None:
        super().__init__(
            settings.sample.size,
            max_cells=settings.sample.max_cells,
            local=settings.model.task == "binary",
            seed=RandomStream.SAMPLE.derive_seed(settings.engine.seed),
        )
        self._preprocessor, self._label = preprocessor, settings.data.label or "label"

    def add_events(self, labelled: LabelledEvents, predictions: F64) -> None:
        """Sample `labelled`, with the served `predictions` as the pilot."""
        examples = labelled.events.examples
        table = self._preprocessor.columns.drop_sensitive_columns(examples.table)
        pilots = predictions if self.local else np.zeros(len(predictions))
        self.add_rows(table, examples.rows, labelled.training_labels, examples.weights, pilots)

    def export_table(self) -> pa.Table:
        """Return the original columns, the label as the model reads it, and `ADDED_COLUMNS`.

        An original column with one of those names gets the suffix `_original`. Fields that are too rare for
        a column of their own are in `rare_fields`, as a JSON object.
        """
        table, metadata = self._get_packed_contents()
        table, rare_fields = unpack_columns(table)
        kinds = {
            get_column_key(name): kind for name, kind in self._preprocessor.encoder.get_column_kinds().items()
        }
        columns, names = {}, table.schema.names
        for name, column in zip(names, table, strict=True):
            if (key := get_column_key(name)) != get_column_key(self._label):
                base_name = (
                    name if name.removesuffix(LIST_SUFFIX) in names else name.removesuffix(LIST_SUFFIX)
                )
                is_numeric_text = kinds.get(key) == "number" and column.type == pa.string()
                output_name = f"{name}_original" if key in ADDED_COLUMNS else base_name
                columns[output_name] = _parse_numbers(column) if is_numeric_text else column
        if rare_fields is not None:
            if "rare_fields" in columns:
                columns["rare_fields_original"] = columns.pop("rare_fields")
            columns["rare_fields"] = rare_fields
        label = f"{self._label}_original" if get_column_key(self._label) in ADDED_COLUMNS else self._label
        columns[label] = self._preprocessor.label_encoder.decode(np.ascontiguousarray(metadata["label"]))
        offsets, weights = self.get_corrections()
        if self.local:
            pilots = metadata["pilot"]
            columns |= {"pilot_log_odds": np.log(pilots / (1 - pilots)), "offset": offsets}
        return pa.table(columns | {"weight": weights})


def _parse_numbers(column: pa.Array) -> pa.Array:
    """Convert a string column to numbers, unless that would lose a value."""
    numbers, null_mask = read_column(column)
    present = numbers[~null_mask]
    if not (np.abs(present) < _MAX_EXACT_INTEGER).all():
        return column
    parsed = pa.array(numbers, mask=null_mask)
    return parsed.cast(pa.int64()) if (present % 1 == 0).all() else parsed
