"""Finds and decompresses the pages of a flat Parquet column chunk, if they are all dictionary-encoded."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.sources.parquet_kernels import ABSENT, HEADER_SHAPE, PAGE, PAGE_PADDING_BYTES, read_page_header
from tidemill_models.intrinsics import FAILED

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_CODECS = {"UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD"}
_PADDING = bytes(range(PAGE_PADDING_BYTES))


class ChunkPages(NamedTuple):
    pages: Any
    """`PAGE` records. The first is the dictionary, and its `row_count` is its size."""
    buffers: list[pa.Buffer]
    """The memory that `pages` address."""


class _StoredPage(NamedTuple):
    levels: memoryview
    values: memoryview
    size: int
    """Of `values`, once uncompressed."""
    is_compressed: bool
    row_count: int


def load_pages(file: pa.NativeFile, chunk: pq.ColumnChunkMetaData, is_optional: bool) -> ChunkPages | None:
    """Return None if `chunk` is corrupt, or has a codec, a page or an encoding that only Arrow reads."""
    if not chunk.has_dictionary_page or chunk.compression not in _CODECS:
        return None
    data = file.read_at(chunk.total_compressed_size, chunk.dictionary_page_offset)
    stored = _split_pages(data, is_optional, is_compressed=chunk.compression != "UNCOMPRESSED")
    if not stored or sum(page.row_count for page in stored[1:]) != chunk.num_values:
        return None
    if sum(page.size for page in stored) > chunk.total_uncompressed_size:
        return None
    plain_parts = [
        part for page in stored for part in (page.levels, b"" if page.is_compressed else page.values)
    ]
    plain = decompressed = pa.py_buffer(b"".join([*plain_parts, _PADDING]))
    if compressed_pages := [page for page in stored if page.is_compressed]:
        decompressed = _decompress_pages(chunk.compression.lower(), compressed_pages)
        if decompressed is None:
            return None
    records, addresses = [], [plain.address, decompressed.address]
    for page in stored:
        levels = (addresses[0], addresses[0] + len(page.levels)) if page.levels else (0, 0)
        addresses[0] += len(page.levels)
        start = addresses[page.is_compressed]
        addresses[page.is_compressed] += page.size
        records.append((start, start + page.size, *levels, page.row_count))
    return ChunkPages(np.array(records, PAGE), [plain, decompressed])


def _split_pages(data: bytes, is_optional: bool, *, is_compressed: bool) -> list[_StoredPage] | None:
    buffer, view, fields = np.frombuffer(data, np.uint8), memoryview(data), np.empty(HEADER_SHAPE, np.int64)
    pages: list[_StoredPage] = []
    offset = 0
    while offset < len(data):
        if (offset := read_page_header(buffer, offset, fields)) == FAILED:
            return None
        # The indices are the field ids of `PageHeader`, and of its struct for the page's type.
        header, details, _ = fields.tolist()
        page_type, size, stored_size, checksum = header[1:5]
        body, levels_size, needs_codec = view[offset : offset + stored_size], 0, is_compressed
        if not pages:
            is_supported = page_type == _DICTIONARY_PAGE and details[2] in (_PLAIN, _PLAIN_DICTIONARY)
        elif page_type == _DATA_PAGE_V2:
            levels_size, needs_codec = details[5], is_compressed and details[7] != 0
            is_supported = details[4] in (_PLAIN_DICTIONARY, _RLE_DICTIONARY) and details[6] == 0
            is_supported &= bool(levels_size) == is_optional
        else:
            is_supported = page_type == _DATA_PAGE and details[2] in (_PLAIN_DICTIONARY, _RLE_DICTIONARY)
            is_supported &= details[3] == _RLE or not is_optional
        has_sizes = (
            0 <= levels_size <= min(size, stored_size)
            and len(body) == stored_size
            and details[1] >= bool(pages)
        )
        if not (is_supported and has_sizes and (needs_codec or size == stored_size)):
            return None
        if checksum != ABSENT and zlib.crc32(body) != checksum % 2**32:
            return None
        pages.append(
            _StoredPage(body[:levels_size], body[levels_size:], size - levels_size, needs_codec, details[1])
        )
        offset += stored_size
    return pages


def _decompress_pages(codec_name: str, pages: list[_StoredPage]) -> pa.Buffer | None:
    """Return the values of `pages` and then `_PADDING`, from one call, since each call gives up the GIL.

    Zstandard frames and gzip members can be concatenated. So can Snappy blocks, without their sizes.
    """
    codec = pa.Codec(codec_name)
    blocks = [*(page.values for page in pages), memoryview(codec.compress(_PADDING, asbytes=True))]
    sizes = [*(page.size for page in pages), PAGE_PADDING_BYTES]
    if codec_name == "snappy":
        prefixes = list(map(_encode_varint, sizes))
        if any(block[: len(prefix)] != prefix for block, prefix in zip(blocks, prefixes, strict=True)):
            return None
        blocks = [block[len(prefix) :] for block, prefix in zip(blocks, prefixes, strict=True)]
        blocks.insert(0, memoryview(_encode_varint(sum(sizes))))
    try:
        values = codec.decompress(b"".join(blocks), sum(sizes))
    except (pa.ArrowException, OSError):
        return None
    return values if values[-PAGE_PADDING_BYTES:].to_pybytes() == _PADDING else None


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
