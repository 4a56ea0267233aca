import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.support import flatten_columns, generate_clicks
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.encoding import MAX_CROSS_FEATURES
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.rows import FeatureArena, SparseRows


def encode_features(encoder, columns, batch_size=10_000, learn=True):
    table, features = flatten_columns(columns), []
    for first in range(0, len(table), batch_size):
        rows = encoder.encode(table.slice(first, batch_size), learn=learn).rows
        features += [
            list(zip(rows.feature_hashes[start:end].tolist(), rows.values[start:end].tolist(), strict=True))
            for start, end in zip(rows.starts, rows.ends, strict=True)
        ]
    return features


def create_encoder(**options):
    return Encoder(EncoderOptions(**options))


@pytest.mark.parametrize(("capacity", "is_shared"), [(0, False), (30_000, False), (1 << 20, True)])
def test_rows_in_an_arena_equal_rows_with_their_own_arrays(capacity, is_shared):
    table, results = flatten_columns(generate_clicks(1500)), []
    for arena in (None, FeatureArena(capacity)):
        encoder = create_encoder(crosses=[("site", "user")])
        parts = [encoder.encode(table.slice(start, 250), arena=arena).rows for start in range(0, 1500, 250)]
        results.append(SparseRows.concatenate(parts))
    assert (results[1].values is parts[0].values) == is_shared
    for expected, actual in zip(*(rows.compact() for rows in results), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_kinds_are_inferred_from_the_values():
    encoder = create_encoder()
    hexadecimal = [f"{number:08x}" for number in np.random.default_rng(0).integers(0, 2**32, 2000)]
    encode_features(encoder, generate_clicks(2000) | {"hexadecimal": ["12345678", *hexadecimal[1:]]})
    assert encoder.get_column_kinds() == {
        "price": "number",
        "site": "category",
        "user": "category",
        "at": "timestamp",
        "query": "text",
        "tags[]": "list",
        "label": "number",
        "hexadecimal": "category",
    }


VALUES = st.sampled_from([None, "", "NA", "7", "7.0", "-2.5", "1e300", "x", "True", "a b c d", "2024-01-01"])


@settings(max_examples=40)
@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=30), st.integers(1, 90), st.integers(1, 700))
def test_features_do_not_depend_on_batch_size(pairs, repeats, batch_size):
    left, right = (pa.array(column * repeats, pa.string()) for column in zip(*pairs, strict=True))
    expected = encode_features(create_encoder(crosses=[("a", "b")]), {"a": left, "b": right})
    assert (
        encode_features(create_encoder(crosses=[("a", "b")]), {"B ": right, "a": left}, batch_size)
        == expected
    )
    assert all(np.isfinite(value) for row in expected for _, value in row)


def test_numbers_give_the_same_features_as_their_text():
    numbers = np.random.default_rng(0).integers(-50, 5000, 3000)
    for options in ({}, {"categorical": ["x"]}):
        expected = encode_features(create_encoder(**options), {"x": numbers}, 500)
        for other in (numbers.astype(float), numbers.astype(str), numbers.astype(float).astype(str)):
            assert encode_features(create_encoder(**options), {"x": other}, 500) == expected


def test_a_number_is_a_z_score_and_two_knots_that_interpolate():
    numbers = np.random.default_rng(0).normal(40, 5, 20_000)
    encoder = create_encoder()
    encode_features(encoder, {"x": numbers})
    [((_, z), (_, inner), (_, outer))] = encode_features(encoder, {"x": [47.0]}, learn=False)
    assert abs(z - (47 - numbers.mean()) / numbers.std()) < 0.03
    assert inner + outer == 1
    assert min(inner, outer) > 0


def test_encoding_without_learning_leaves_the_state_unchanged():
    encoder, reference = create_encoder(), create_encoder()
    for instance in (encoder, reference):
        encode_features(instance, generate_clicks(300))
    encode_features(encoder, generate_clicks(300, seed=1) | {"new": np.arange(300)}, learn=False)
    assert encode_features(encoder, generate_clicks(300, seed=2)) == encode_features(
        reference, generate_clicks(300, seed=2)
    )


def test_nested_fields_have_dotted_names():
    nested = {"user": [{"home": {"city": "Oslo"}, "age": 30}]}
    assert encode_features(create_encoder(), nested) == encode_features(
        create_encoder(), {"user.home.city": ["Oslo"], "user.age": [30]}
    )


def test_a_cross_of_long_lists_is_bounded():
    items = [[f"item{number}" for number in range(1000)]]
    [row] = encode_features(create_encoder(crosses=[("a", "b")]), {"a": items, "b": items})
    assert len(row) == 2000 + MAX_CROSS_FEATURES**2
