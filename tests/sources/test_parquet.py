"""The decoder of dictionary-encoded Parquet columns agrees with Arrow, and survives corrupt pages."""

import contextlib
import gzip

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.runtime.support import create_settings
from tidemill.errors import TidemillError
from tidemill.sources import parquet
from tidemill.sources.files import FileSource
from tidemill_models.features.tables import DICTIONARY_TYPE, decode_dictionaries, flatten_table

ROW_COUNT = 9000


def generate_table(seed=0, row_count=ROW_COUNT):
    random = np.random.default_rng(seed)

    def sample_values(values, null_fraction, data_type=None):
        indices, mask = random.integers(len(values), size=row_count), random.random(row_count) < null_fraction
        return pa.array(values, data_type).take(pa.array(indices, mask=mask))

    words = ["", "é", *("x" * length for length in (15, 16, 17, 47, 48, 49, 300))]
    columns = {
        "word": sample_values(words, 0.2),
        "list": pa.array([[str(index % 3)] for index in range(row_count)]),
        "city": sample_values([f"city {index}" for index in range(3000)], 0, pa.large_string()),
        "constant": sample_values(["a"], 0),
        "runs": pa.array(np.arange(row_count) // 700, mask=np.arange(row_count) // 1100 % 2 == 1),
        "struct": pa.StructArray.from_arrays([sample_values([1, 2], 0.1)], ["inner"]),
        "small": sample_values([-128, 0, 127], 0.5, pa.int8()),
        "large": sample_values([-(2**63), 2**63 - 1, 2**53 + 1], 0.99),
        "unsigned": sample_values([2**32 - 1, 1], 0.1, pa.uint32()),
        "single": sample_values([0.1, -3e38, np.inf], 0.1, pa.float32()),
        "double": sample_values([0.1, -0.0, 1e300], 0.1),
        "duration": sample_values([1, 60], 0.1, pa.duration("s")),
        "time": sample_values([1, 60], 0.1, pa.timestamp("ms")),
        "bytes": sample_values([b"\xff", b"a"], 0.1),
        "empty": pa.nulls(row_count, pa.string()),
        "categorical": sample_values(["u", "v"], 0.1).dictionary_encode(),
    }
    table = pa.table(columns)
    return table.append_column(pa.field("required", pa.int64(), nullable=False), sample_values([3, 4], 0))


def read_table(path, keep_dictionaries=True):
    """Return the canonical table in `path`, and the columns that were dictionaries in the first batch."""
    source = FileSource([str(path)], create_settings(), keep_dictionaries=keep_dictionaries)
    tables = [batch.table for batch, _ in source]
    for table in tables:
        table.validate()
    names = {field.name for field in tables[0].schema if field.type == DICTIONARY_TYPE}
    return pa.Table.from_batches(list(map(decode_dictionaries, tables))), names


def read_with_arrow(path):
    return pa.Table.from_batches(list(map(flatten_table, pq.read_table(path).to_batches())))


@pytest.fixture(autouse=True)
def use_short_chunks(monkeypatch):
    monkeypatch.setattr(parquet, "_MIN_DICTIONARY_ROWS", 1)
    monkeypatch.setattr(parquet, "_MAX_CHUNK_CELLS", 17 * 1001)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "brotli", "lz4"])
def test_pages_of_each_version_and_codec_give_the_values_that_arrow_reads(tmp_path, version, compression):
    options = {"data_page_size": 200, "write_batch_size": 333, "write_page_checksum": True}
    path = tmp_path / "events.parquet"
    pq.write_table(
        generate_table(), path, 5000, compression=compression, data_page_version=version, **options
    )
    table, names = read_table(path)
    assert table.equals(read_with_arrow(path))
    assert ({"word", "city", "constant"} <= names) == (compression not in ("brotli", "lz4"))
    assert read_table(path, keep_dictionaries=False) == (table, set())


def test_a_file_from_polars_and_a_compressed_copy_give_the_values_that_arrow_reads(tmp_path):
    pl.from_arrow(generate_table()).write_parquet(path := tmp_path / "events.parquet")
    table, names = read_table(path)
    assert table.equals(read_with_arrow(path))
    assert "word" in names
    (archive := tmp_path / "events.parquet.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read_table(archive) == (table, names)


def test_arrow_reads_a_column_with_plain_pages_and_those_beyond_the_memory_limit(tmp_path, monkeypatch):
    table, path = generate_table(), tmp_path / "events.parquet"
    pq.write_table(table, path, dictionary_pagesize_limit=2000, write_batch_size=100)
    actual, names = read_table(path)
    assert actual.equals(read_with_arrow(path))
    assert {"word", "city", "constant"} & names == {"word", "constant"}
    monkeypatch.setattr(parquet, "_MAX_DICTIONARY_BYTES", 6 * ROW_COUNT)
    assert read_table(path) == (actual, {"word", "categorical"})


def test_columns_with_the_same_name_keep_their_order(tmp_path):
    columns = [pa.array([text] * 10) for text in "abc"]
    pq.write_table(pa.table(columns, ["x", "y", "x"]), path := tmp_path / "events.parquet")
    assert list(read_table(path)[0].to_pylist()[0].values()) == ["a", "b", "c"]


@pytest.mark.parametrize(("compression", "version"), [("none", "1.0"), ("none", "2.0"), ("snappy", "1.0")])
def test_a_corrupt_byte_gives_an_error_or_the_values_that_arrow_reads(tmp_path, compression, version):
    table, path = generate_table(1, 300).select(["word", "runs", "large", "required"]), tmp_path / "a.parquet"
    options = {"data_page_size": 1, "write_batch_size": 100, "write_statistics": ["runs"]}
    pq.write_table(table, path, compression=compression, data_page_version=version, **options)
    original, random, error_count = path.read_bytes(), np.random.default_rng(0), 0
    for offset in random.integers(4, len(original) - pq.read_metadata(path).serialized_size - 8, 250):
        path.write_bytes(original[:offset] + bytes([random.integers(256)]) + original[offset + 1 :])
        try:
            actual = read_table(path)[0]
        except TidemillError as error:
            assert "is truncated or corrupt" in str(error)
            error_count += 1
            continue
        with contextlib.suppress(pa.ArrowException, OSError):  # It also checks fields that hold no data.
            assert actual.columns == read_with_arrow(path).columns, offset
    assert error_count > 20


def test_a_wrong_page_checksum_is_an_error(tmp_path):
    path = tmp_path / "events.parquet"
    pq.write_table(pa.table({"x": ["value"] * 10}), path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"value", b"vague", 1))
    with pytest.raises(TidemillError, match="is truncated or corrupt"):
        read_table(path)
