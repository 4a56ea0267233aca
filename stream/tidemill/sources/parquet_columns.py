"""Reads the flat, dictionary-encoded columns of a Parquet row group, and keeps their strings in dictionaries.

Arrow either copies each row's string, or hashes every dictionary and copies it into each batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.sources.column_buffers import split_rows
from tidemill.sources.parquet_kernels import (
    COLUMN,
    PAGE_PADDING_BYTES,
    WORD_ROWS,
    decode_rows,
    decode_strings,
)
from tidemill.sources.parquet_pages import ChunkPages, load_pages
from tidemill_models.features.tables import DICTIONARY_TYPE

_NUMBER_TYPES = {"INT32": "<i4", "INT64": "<i8", "FLOAT": "<f4", "DOUBLE": "<f8"}
_STRING_TYPES = pa.string(), pa.large_string(), pa.string_view()


class DictionaryColumn(NamedTuple):
    name: str
    is_optional: bool
    chunk: ChunkPages
    dictionary: Any
    """An Arrow array of strings, or a NumPy array of 0 and then the numbers."""
    key_capacity: int
    """The keys of its longest page, with padding."""
    byte_count: int


def load_column(
    file: pa.NativeFile,
    chunk: pq.ColumnChunkMetaData,
    data_type: pa.DataType,
    is_optional: bool,
    max_bytes: int,
) -> DictionaryColumn | None:
    """Load the flat `chunk`, which Arrow would read as `data_type`. Return None if Arrow must read it."""
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    is_number = pa.types.is_signed_integer(value_type) or pa.types.is_floating(value_type)
    has_type = chunk.physical_type in _NUMBER_TYPES if is_number else value_type in _STRING_TYPES
    size = max(chunk.total_uncompressed_size, chunk.total_compressed_size)
    if not has_type or size > max_bytes or (loaded := load_pages(file, chunk, is_optional)) is None:
        return None
    capacity = int(loaded.pages["row_count"][1:].max()) + PAGE_PADDING_BYTES // 4
    size += 4 * capacity
    if size > max_bytes or (dictionary := _decode_dictionary(loaded, chunk.physical_type)) is None:
        return None
    return DictionaryColumn(chunk.path_in_schema, is_optional, loaded, dictionary, capacity, size)


def _decode_dictionary(chunk: ChunkPages, physical_type: str) -> Any:
    start, end, _, _, count = chunk.pages[0].tolist()
    dtype = np.dtype(_NUMBER_TYPES.get(physical_type, "<u4"))  # A string has at least its length.
    if count * dtype.itemsize > end - start:
        return None
    if physical_type in _NUMBER_TYPES:
        numbers = np.frombuffer(pa.foreign_buffer(start, end - start), dtype, count)
        return np.concatenate([[0], numbers], dtype=f"{dtype.kind}8")
    offsets, text = np.empty(count + 1, np.int32), np.empty(end - start + PAGE_PADDING_BYTES, np.uint8)
    if not decode_strings(start, end, offsets, text):
        return None
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(text))


class DictionaryDecoder:
    """Decodes consecutive rows of one or more `columns`."""

    def __init__(self, columns: Sequence[DictionaryColumn]) -> None:
        self._columns, self._pages = columns, np.concatenate([column.chunk.pages for column in columns])
        self._keys = [np.empty(column.key_capacity, np.int32) for column in columns]
        self._levels = np.empty(max(map(len, self._keys)), np.int32)
        records, page_index = [], 1
        for (_, is_optional, chunk, dictionary, *_), keys in zip(columns, self._keys, strict=True):
            numbers = (
                dictionary.ctypes.data + dictionary.itemsize if isinstance(dictionary, np.ndarray) else 0
            )
            records.append(
                (is_optional, chunk.pages["row_count"][0], numbers, page_index, keys.ctypes.data, 0, 0, 0)
            )
            page_index += len(chunk.pages)
        self._states: Any = np.array(records, COLUMN)
        self._number_count = np.count_nonzero(self._states["numbers"])

    def read_rows(self, row_count: int) -> list[pa.Array]:
        """Return the next `row_count` rows: strings as `DICTIONARY_TYPE`, and numbers with 64 bits."""
        word_count = -(-row_count // WORD_ROWS)
        keys = np.empty((len(self._columns) - self._number_count + 1, word_count * WORD_ROWS), np.int32)
        numbers = np.empty((self._number_count, row_count), np.int64)
        validity = np.empty((len(self._columns), word_count), np.uint32)
        if (index := decode_rows(self._states, self._pages, self._levels, keys, numbers, validity)) >= 0:
            raise pa.ArrowInvalid(f"the column {self._columns[index].name!r} has an invalid page")
        key_buffers, number_buffers, arrays = iter(split_rows(keys)), iter(split_rows(numbers)), []
        for column, has_nulls, bits in zip(
            self._columns, self._states["has_nulls"].tolist(), split_rows(validity), strict=True
        ):
            if isinstance(column.dictionary, np.ndarray):
                data_type = pa.int64() if column.dictionary.dtype == np.int64 else pa.float64()
                buffers = [bits if has_nulls else None, next(number_buffers)]
                arrays.append(pa.Array.from_buffers(data_type, row_count, buffers))
            else:
                buffers = [bits if has_nulls else None, next(key_buffers)]
                arrays.append(
                    pa.DictionaryArray.from_buffers(DICTIONARY_TYPE, row_count, buffers, column.dictionary)
                )
        return arrays
