"""The prediction and outcome tables."""

import numpy as np
import pyarrow as pa

from tidemill.engine.evaluator import Scores
from tidemill.engine.events import LabelledEvents, PreprocessedStep
from tidemill.engine.model import StepPredictions
from tidemill.engine.preprocessor import Preprocessor
from tidemill.schema.aggregate_names import list_aggregate_names
from tidemill.schema.columns import ColumnSelector, get_column_keys
from tidemill.schema.labels import LabelEncoder
from tidemill.settings import Settings
from tidemill.steps import Examples, Output
from tidemill_models.features.parsing import read_column
from tidemill_models.features.tables import cast_to_string, concatenate_tables, get_column_key
from tidemill_models.types import F64

Columns = dict[str, pa.Array | np.ndarray]


def get_prediction_columns(label_encoder: LabelEncoder, predictions: F64) -> Columns:
    """Return `prediction`: for shape (rows, classes), the top class, with its `probability`."""
    if predictions.ndim == 1:
        return {"prediction": predictions}
    probabilities = predictions.max(axis=1)
    class_indices = np.where(probabilities > 0, predictions.argmax(axis=1), np.nan)
    return {"prediction": label_encoder.decode(class_indices), "probability": probabilities}


def add_kept_columns(
    columns: Columns, table: pa.RecordBatch, settings: Settings, selector: ColumnSelector
) -> pa.RecordBatch:
    """Return `columns`, followed by the kept columns and aggregates of `table` that are not sensitive."""
    data, aggregate_names = settings.data, list_aggregate_names(settings)
    aggregate_keys = get_column_keys(aggregate_names)
    types = {get_column_key(name): kind for name, kind in data.keep_types.items()}
    for name in dict.fromkeys([*data.keep, *aggregate_names * settings.aggregates.keep]):
        if get_column_key(name) in aggregate_keys:
            columns[name] = _cast_kept_column(selector.get_column(table, name), "float")
        elif not (name == "id" and get_column_key(data.id or "") == name) and not selector.is_sensitive(name):
            columns[f"{name}_kept" if name in columns else name] = _cast_kept_column(
                selector.get_column(table, name), types.get(get_column_key(name), "text")
            )
    return pa.RecordBatch.from_pydict(columns)


def _cast_kept_column(column: pa.Array, type_name: str) -> pa.Array:
    """Return `column` as `type_name`, so that every part of an output has one schema.

    Other values are null.
    """
    if type_name == "text":
        return cast_to_string(column)
    if type_name == "integer" and column.type == pa.int64():
        return column
    numbers = read_column(column)[0]
    if type_name == "float":
        return pa.array(numbers, from_pandas=True)
    return pa.array(numbers, mask=(np.trunc(numbers) != numbers) | (np.abs(numbers) >= 2**63)).cast(
        pa.int64(), safe=False
    )


def build_predictions_table(
    preprocessor: Preprocessor, settings: Settings, step: PreprocessedStep, result: StepPredictions
) -> pa.RecordBatch:
    """Return a row for each new event of `step`."""
    assert step.new_events is not None
    examples, scores = step.new_events.examples, result.new_scores
    predicted = get_prediction_columns(preprocessor.label_encoder, scores.predictions)
    columns = _get_identity_columns(examples) | dict(step.source_columns)
    columns |= {"prediction": predicted.pop("prediction"), "model_version": scores.versions}
    return add_kept_columns(
        columns | predicted | result.extra_columns, examples.table, settings, preprocessor.columns
    )


def build_outcomes_table(
    label_encoder: LabelEncoder, labelled: LabelledEvents, scores: Scores
) -> pa.RecordBatch:
    """Return each event of `labelled` with its original score and its final label."""
    examples = labelled.events.examples
    columns = _get_identity_columns(examples)
    if examples.times is not None:
        # The watermark admits isolated outliers, which may be outside the range of a timestamp.
        microseconds = np.rint(np.clip(examples.times, -6e10, 2.5e11) * 1e6).astype(np.int64)
        columns["time"] = pa.array(microseconds, pa.timestamp("us", "UTC"))
    columns |= get_prediction_columns(label_encoder, scores.predictions) | {"model_version": scores.versions}
    columns |= {"label": label_encoder.decode(labelled.labels), "observed": labelled.observed_mask}
    return pa.RecordBatch.from_pydict(columns)


def concatenate_outputs(parts: list[Output]) -> Output:
    """Return the output of a step, given those of its consecutive `parts`."""
    if len(parts) == 1:
        return parts[0]
    predictions = [part.predictions for part in parts if part.predictions is not None]
    outcomes = [part.outcomes for part in parts if part.outcomes is not None]
    return Output(
        concatenate_tables(predictions) if predictions else None,
        concatenate_tables(outcomes) if outcomes else None,
        [record for part in parts for record in part.rejected],
        sorted((record for part in parts for record in part.incidents), key=lambda record: record["row"]),
        [record for part in parts for record in part.reports],
        {
            name: sum(part.processed_row_counts[name] for part in parts)
            for name in parts[0].processed_row_counts
        },
    )


def _get_identity_columns(examples: Examples) -> Columns:
    return {"row": examples.rows} | ({} if examples.ids is None else {"id": examples.ids})
