"""The vector passes must give exactly what the per-cell encoder gives, which batches of 7 rows use."""

import numpy as np
import pyarrow as pa
import pytest

from tests.features.test_guard_pages import copy_guarded, get_features
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.names import get_entries
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.rows import NUMBER_TOKEN

ROW_COUNT = 6000
SPECIAL_TEXTS = [
    "",
    " ",
    "NA",
    "n/a",
    "NaN",
    "Null",
    "-inf",
    "INF",
    " a",
    "a\t",
    "7.0",
    ".0",
    "True",
    "FALSE",
]
SPECIAL_DECIMALS = [
    ".",
    "-",
    "--",
    "-.5",
    "5.",
    "-0.0",
    ".1234567",
    "1234567.",
    "-1234567",
    "1.5e3",
    " 1.5",
    "+1.5",
]
SPECIAL_NUMBERS = ["", "NA", " 7 ", "-3", "+4", "1e400", "0.25", "123456789", "-0", "00000000", "99999999"]


def generate_table(seed):
    random = np.random.default_rng(seed)

    def mix_values(values, special_values, rate=0.05):
        special_values = [*special_values, None]
        indices, draws = random.integers(len(special_values), size=ROW_COUNT), random.random(ROW_COUNT)
        return [
            special_values[i] if draw < rate else v for v, i, draw in zip(values, indices, draws, strict=True)
        ]

    def generate_texts(max_length):
        lengths = random.integers(1, max_length + 1, ROW_COUNT)
        return ["".join(random.choice(list("afnt0.-é\x01"), length)) for length in lengths]

    counts = (10 ** random.uniform(0, 9, ROW_COUNT)).astype(int).tolist()
    numbers = (random.normal(size=ROW_COUNT) * 10 ** random.uniform(-2, 7, ROW_COUNT)).tolist()
    decimals = [f"{number:.{index % 8}f}" for index, number in enumerate(numbers)]
    return pa.RecordBatch.from_pydict(
        {
            "short": mix_values(generate_texts(6), SPECIAL_TEXTS),
            "long": mix_values(generate_texts(45), SPECIAL_TEXTS),
            "half_missing": mix_values(generate_texts(9), [""], 0.5),
            "integers": mix_values(counts, [0, -5, 2**63 - 1]),
            "floats": mix_values(random.normal(size=ROW_COUNT).tolist(), [np.nan, -np.inf, -0.0, 1e300]),
            "digits": mix_values(map(str, counts), SPECIAL_NUMBERS),
            "decimals": mix_values(decimals, SPECIAL_DECIMALS),
            "rare": [
                index if random.random() < (0.9 if 2000 < index < 5000 else 0.05) else None
                for index in range(ROW_COUNT)
            ],
            "mismatched": mix_values(map(str, counts), ["1:", "/", "x", "\xff1"], 0.003),
        }
    )


def encode_in_batches(encoder, table, batch_size, *, learn):
    results = []
    for start in range(0, len(table), batch_size):
        rows, (_, tokens, numbers, indices), _ = encoder.encode(table.slice(start, batch_size), learn=learn)
        numbers = np.where(tokens == NUMBER_TOKEN, numbers[indices], 0)
        results += zip(get_features(rows), tokens.T.tolist(), numbers.T.tolist(), strict=True)
    return results


@pytest.mark.parametrize("position", [0, 2_000_000])
@pytest.mark.parametrize("additive", [True, False])
@pytest.mark.parametrize("align", ["start", "end"])
def test_vector_passes_match_the_per_cell_encoder(align, additive, position):
    table = generate_table(position + additive)
    table = pa.RecordBatch.from_arrays([copy_guarded(column, align) for column in table], table.schema.names)
    options = EncoderOptions(additive, ["short", "long", "half_missing"], crosses=[("short", "digits")])
    by_cell, by_tile = Encoder(options), Encoder(options)
    by_cell.position = by_tile.position = position  # Later rows record their feature names less often.
    for learn in (True, False):
        expected = encode_in_batches(by_cell, table, 7, learn=learn)
        assert encode_in_batches(by_tile, table, 1500, learn=learn) == expected
        assert by_tile.columns.tobytes() == by_cell.columns.tobytes()
        assert get_entries(by_tile.feature_names).tobytes() == get_entries(by_cell.feature_names).tobytes()


@pytest.mark.parametrize("additive", [True, False])
def test_long_and_alternating_runs_of_columns_match_the_per_cell_encoder(additive):
    """More consecutive columns of each kind than are staged at once, and then the two kinds in turn."""
    random, columns = np.random.default_rng(0), {}
    for index, is_number in enumerate([True] * 37 + [False] * 39 + [True, False] * 3):
        values = pa.array(random.integers(30, size=1700), mask=random.random(1700) < 0.1)
        columns[f"{index:03}"] = values if is_number else values.cast(pa.string()).dictionary_encode()
    table = pa.RecordBatch.from_pydict(columns)
    options = EncoderOptions(additive, [name for name in columns if columns[name].type != pa.int64()])
    expected = encode_in_batches(Encoder(options), table, 7, learn=True)
    assert encode_in_batches(Encoder(options), table, 850, learn=True) == expected


@pytest.mark.parametrize("dictionary", [[], [""], ["a"], ["a", None], ["NA", " b ", "a long category"]])
def test_small_dictionaries_match_their_strings(dictionary):
    random = np.random.default_rng(0)
    keys = pa.array(
        random.integers(max(len(dictionary), 1), size=400), pa.int32(), np.full(400, not dictionary)
    )
    column = pa.DictionaryArray.from_arrays(keys, pa.array(dictionary, pa.string()))
    results = []
    for values in (column, column.dictionary_decode()):
        encoder = Encoder(EncoderOptions(categorical=["c"]))
        encoder.encode(pa.record_batch({"c": ["a"] * 2000}))
        results.append(encode_in_batches(encoder, pa.record_batch({"c": values}), 200, learn=True))
    assert results[0] == results[1]
