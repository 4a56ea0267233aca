"""The exact output of the tokenizer, against its hashed output."""

import pyarrow as pa
import pytest

from tidemill.paths.one_hot import encode_column
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.names import MISSING_SUFFIX, format_feature_name, get_entries
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.rows import Kind


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (Kind.CATEGORY, ["red", "blue", "green", "7", " 7.0", ".0", "true", "TRUE", "é"]),
        (Kind.TEXT, ["One two 3 café", "two 3"]),
        (Kind.TIMESTAMP, ["1969-12-31T23:59:59", "2024-10-06T12:00:00+02:00"]),
    ],
)
def test_exact_and_hashed_features_have_the_same_names(kind, values):
    encoder, column = Encoder(EncoderOptions()), pa.array(values)
    encoder.encode(pa.record_batch({"x": column}))
    table = encoder.feature_names
    names = {format_feature_name(entry, table, [""]) for entry in get_entries(table)}
    expected = {name for name in names if ", hour" not in name}  # Paths have no hour-of-week feature.
    assert set(encode_column(column, kind, 0.0, sensitive=False)[1].to_pylist()) == expected | {
        MISSING_SUFFIX
    }
