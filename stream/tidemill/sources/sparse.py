"""libsvm and Vowpal Wabbit text: a label and a map of features for each line.

The kernels take addresses, and load and store whole vectors, so their input and output are padded.
"""

import math

import numpy as np
import pyarrow as pa

from tidemill.settings import Settings
from tidemill.sources.cells import pad_records
from tidemill.sources.ranges import RecordRanges
from tidemill.sources.text import AmbiguousValueError, DecodedRecords, TextFormat
from tidemill.steps import get_valid_indices
from tidemill_models.features.parsing import is_missing_marker, parse_number
from tidemill_models.features.tables import build_table, get_column_key
from tidemill_models.features.word_parsing import parse_word
from tidemill_models.intrinsics import (
    VECTOR_BYTES,
    copy_vector,
    count_trailing_zeros,
    get_address,
    load_int64,
    load_uint8,
    match_bytes_below,
    match_bytes_equal,
)
from tidemill_models.jit import inline_kernel, kernel, noinline_kernel
from tidemill_models.types import F64, I32, I64, U8, Bools

_MAX_NAMESPACE_BYTES = 64
_MAX_KEY_BYTES_PER_BYTE = _MAX_NAMESPACE_BYTES // 2 + 2
_TYPICAL_FEATURE_BYTES, _BUFFER_FULL = 6, -1
_OK, _MISSING_PIPE, _INVALID_NUMBER, _LONG_NAMESPACE, _INVALID_PAIR, _EXTRA_NUMBERS = range(6)
_ERROR_MESSAGES = {
    _MISSING_PIPE: "no | comes before the features",
    _INVALID_NUMBER: "a weight, an initial prediction or a namespace's scale is not a number",
    _LONG_NAMESPACE: f"a namespace is longer than {_MAX_NAMESPACE_BYTES} bytes",
    _INVALID_PAIR: "a feature is not of the form index:number",
    _EXTRA_NUMBERS: "more than a label, a weight, an initial prediction and a tag come before the first |",
}
_SPACE, _PIPE, _COLON, _CARET, _APOSTROPHE, _HASH, _PLUS, _ZERO = b" |:^'#+0"
_QID = int.from_bytes(b"qid")

_Strings = tuple[U8, I32]
"""The bytes and offsets of a string column."""
_Features = tuple[U8, I32, F64, I32]
"""The bytes and offsets of the keys, their values, and the offsets of the rows."""


class SparseFormat(TextFormat):
    """The label, weight and tag take the names that the settings give them, and so are never features."""

    block_factor = 1  # A decoded feature takes about three times the bytes of its text.

    def __init__(self, settings: Settings, is_vw: bool) -> None:
        self._is_vw, self._data = is_vw, settings.data
        self._max_record_bytes = settings.input.max_record_bytes
        data, crossed = settings.data, [name for pair in settings.features.crosses for name in pair]
        names = {*map(get_column_key, [*data.ignore, *(data.features or ()), *data.sensitive, *crossed])}
        roles = {
            get_column_key(name) for name in ("features", data.label or "label", data.weight, data.id) if name
        }
        self._namespaces = sorted(names - roles) if is_vw else []
        """Each of these that is a namespace becomes a column, so that its setting applies to it."""

    def split(self, lines: RecordRanges, is_last: bool) -> tuple[RecordRanges, int | None]:
        records = lines.drop_blanks()
        return (records if self._is_vw else records.select(records.get_first_bytes() != _HASH)), None

    def decode(self, records: RecordRanges) -> DecodedRecords:
        errors = records.find_errors(self._max_record_bytes)
        valid_indices = get_valid_indices(len(records), errors)
        labels, tags, features, (weights, initials), codes = parse_lines(
            records.select(valid_indices), self._is_vw
        )
        errors |= {
            int(valid_indices[index]): _ERROR_MESSAGES[codes[index]] for index in np.flatnonzero(codes)
        }
        if not self._data.weight and np.any(weights != 1):
            index = get_valid_indices(len(records), errors)[np.argmax(weights != 1)]
            raise AmbiguousValueError(index, "it has an importance weight. Set data.weight=weight to use it.")
        columns = {self._data.label or "label": labels, **_split_namespaces(features, self._namespaces)}
        if initials.any():
            columns["initial_prediction"] = pa.array(initials, mask=initials == 0)
        if self._is_vw and self._data.weight:
            columns[self._data.weight] = _build_floats(weights)
        if self._is_vw and (self._data.id or "tag" in map(get_column_key, self._data.keep)):
            columns[self._data.id or "tag"] = tags
        return build_table(list(columns), list(columns.values()), len(weights)), errors


def parse_lines(records: RecordRanges, is_vw: bool) -> tuple[pa.Array, pa.Array, pa.Array, F64, I64]:
    """Return the labels, tags, features and numbers of the valid `records`, and an error code for each.

    The numbers have shape (2, rows): the weights and the initial predictions.
    """
    line_count, byte_count, max_length = len(records), records.byte_count, int(records.lengths.max(initial=0))
    labels, tags = ((np.empty(byte_count, np.uint8), np.empty(line_count + 1, np.int32)) for _ in range(2))
    weights, codes = np.empty((2, line_count)), np.empty(line_count, np.int64)
    row_offsets = np.empty(line_count + 1, np.int32)
    buffer, starts, ends = (
        pad_records(records) if line_count else (records.buffer, records.starts, records.ends)
    )
    starts, ends = starts + buffer.ctypes.data, ends + buffer.ctypes.data
    capacity, row_count = byte_count // _TYPICAL_FEATURE_BYTES, _BUFFER_FULL
    while row_count == _BUFFER_FULL:
        # The worst case for one line is a feature in every two bytes, each with the longest namespace.
        feature_count = capacity + max_length + 1
        key_bytes = 2 * _TYPICAL_FEATURE_BYTES * capacity + (max_length + 2) * _MAX_KEY_BYTES_PER_BYTE
        keys, values = (
            (np.empty(key_bytes, np.uint8), np.empty(feature_count + 1, np.int32)),
            np.empty(feature_count),
        )
        row_count = _scan_lines(
            starts, ends, is_vw, labels, tags, weights, (*keys, values, row_offsets), codes
        )
        capacity = 2 * capacity + 1
    count = int(row_offsets[row_count])
    values.resize(count, refcheck=False)
    offsets = pa.Array.from_buffers(pa.int32(), row_count + 1, [None, pa.py_buffer(row_offsets)])
    features = pa.MapArray.from_arrays(offsets, _build_strings(*keys, count), _build_floats(values))
    tag_column = _build_strings(*tags, row_count, empty_is_null=True)
    return _build_strings(*labels, row_count), tag_column, features, weights[:, :row_count], codes


def _split_namespaces(features: pa.MapArray, namespaces: list[str]) -> dict[str, pa.Array]:
    """Return a column for each of `namespaces` that occurs in `features`, and `features` for the rest."""

    def select_items(mask: Bools) -> pa.Array:
        offsets = np.append(0, np.cumsum(mask))[features.offsets.to_numpy()].astype(np.int32)
        return pa.MapArray.from_arrays(offsets, features.keys.filter(mask), features.items.filter(mask))

    if not namespaces:
        return {"features": features}
    import pyarrow.compute as pc

    keys, masks = pc.utf8_lower(features.keys), {}
    for name in namespaces:
        if (mask := pc.starts_with(keys, f"{name}^").to_numpy(zero_copy_only=False)).any():
            masks[name] = mask
    masks["features"] = ~np.any([np.zeros(len(keys), np.bool_), *masks.values()], axis=0)
    return {name: select_items(mask) for name, mask in masks.items()}


def _build_strings(data: U8, offsets: I32, count: int, empty_is_null: bool = False) -> pa.Array:
    """Shrinks `data` and `offsets` in place, so that the column retains none of their spare capacity."""
    offsets.resize(count + 1, refcheck=False)
    data.resize(offsets[count], refcheck=False)
    validity = pa.py_buffer(np.packbits(np.diff(offsets) > 0, bitorder="little")) if empty_is_null else None
    return pa.Array.from_buffers(pa.string(), count, [validity, pa.py_buffer(offsets), pa.py_buffer(data)])


def _build_floats(values: F64) -> pa.Array:
    return pa.Array.from_buffers(pa.float64(), len(values), [None, pa.py_buffer(values)])


@inline_kernel
def _scan_token(address: int, end: int, terminator: int) -> tuple[int, int, int]:
    """Return the start, first colon (or end) and end of the next token, which is empty at `terminator`."""
    while address < end and load_uint8(address) <= _SPACE:
        address += 1
    start, colon = address, end
    while True:
        separators = match_bytes_below(address, _SPACE + 1) | match_bytes_equal(address, terminator)
        length = min(count_trailing_zeros(separators), VECTOR_BYTES)
        colon_offset = count_trailing_zeros(match_bytes_equal(address, _COLON))
        colon, address = (
            min(colon, address + colon_offset if colon_offset < length else end),
            address + length,
        )
        if length < VECTOR_BYTES or address >= end:
            return start, min(colon, address), min(address, end)


@inline_kernel
def _copy_bytes(start: int, end: int, data: U8, offset: int) -> int:
    for index in range(end - start):
        data[offset + index] = load_uint8(start + index)
    return offset + end - start


@noinline_kernel
def _set_string(strings: _Strings, row: int, start: int, end: int) -> None:
    data, offsets = strings
    offsets[row + 1] = _copy_bytes(start, end, data, offsets[row])


@inline_kernel
def _copy_padded(start: int, end: int, target: int) -> None:
    copy_vector(start, target)
    if end - start > VECTOR_BYTES:
        for offset in range(VECTOR_BYTES, end - start, VECTOR_BYTES):
            copy_vector(start + offset, target + offset)


@inline_kernel
def _add_feature(
    features: _Features, row: int, namespace: int, namespace_end: int, start: int, end: int, value: float
) -> None:
    data, offsets, values, row_offsets = features
    count = np.uint64(row_offsets[np.uint64(row + 1)])
    offset, base = np.int64(offsets[count]), get_address(data, 0)
    _copy_padded(namespace, namespace_end, base + offset)
    data[np.uint64(offset + namespace_end - namespace)] = _CARET
    offset += namespace_end - namespace + (namespace < namespace_end)
    _copy_padded(start, end, base + offset)
    offsets[count + np.uint64(1)] = offset + end - start
    values[count], row_offsets[np.uint64(row + 1)] = value, count + np.uint64(1)


@noinline_kernel
def _append_digits(features: _Features, row: int, number: int) -> None:
    """Append `number` to the key of the last feature. An anonymous feature is named by its position."""
    data, offsets, _, row_offsets = features
    divisor = 1
    while divisor * 10 <= number:
        divisor *= 10
    while divisor:
        data[offsets[row_offsets[row + 1]]] = _ZERO + number // divisor % 10
        offsets[row_offsets[row + 1]] += 1
        divisor //= 10


@noinline_kernel
def _parse_number_noinline(start: int, end: int) -> float:
    return parse_number(start, end)


@inline_kernel
def _parse_value(start: int, end: int) -> float:
    integer = parse_word(load_int64(start), end - start)
    return float(integer) if integer >= 0 else _parse_number_noinline(start, end)


@inline_kernel
def _scan_vw_features(address: int, end: int, features: _Features, row: int) -> int:
    namespace, namespace_end, scale, anonymous_count = address, address, 1.0, 0
    while address < end:
        if load_uint8(address) == _PIPE:
            address += 1
            namespace, namespace_end, scale, anonymous_count = address, address, 1.0, 0
            if address < end and load_uint8(address) > _SPACE:
                namespace, namespace_end, address = _scan_token(address, end, _PIPE)
                scale = _parse_number_noinline(namespace_end + 1, address) if namespace_end < address else 1.0
            if math.isnan(scale):
                return _INVALID_NUMBER
            if namespace_end - namespace > _MAX_NAMESPACE_BYTES:
                return _LONG_NAMESPACE
        start, colon, address = _scan_token(address, end, _PIPE)
        value = _parse_value(colon + 1, address) if colon < address else 1.0
        if math.isnan(value) and not is_missing_marker(colon + 1, address):  # `colour:red` is a category.
            colon, value = address, 1.0
        if start < address and not math.isnan(value):
            _add_feature(features, row, namespace, namespace_end, start, colon, value * scale)
            if start == colon:
                _append_digits(features, row, anonymous_count)
        anonymous_count += start == colon < address
    return _OK


@inline_kernel
def _scan_vw_line(
    address: int, end: int, row: int, labels: _Strings, tags: _Strings, weights: F64, features: _Features
) -> int:
    pipe, number_count = address, 0
    while pipe < end and load_uint8(pipe) != _PIPE:
        pipe += 1
    if pipe == end:
        return _MISSING_PIPE
    while address < pipe:
        start, _, address = _scan_token(address, pipe, _PIPE)
        if start == address:
            break
        if address == pipe or load_uint8(start) == _APOSTROPHE:
            _set_string(tags, row, start + (load_uint8(start) == _APOSTROPHE), address)
            continue
        number_count += 1
        if number_count == 1:
            _set_string(labels, row, start + (load_uint8(start) == _PLUS), address)
        elif number_count <= 3:
            weights[number_count - 2, row] = _parse_number_noinline(start, address)
        else:
            return _EXTRA_NUMBERS
    return (
        _INVALID_NUMBER
        if math.isnan(weights[0, row] + weights[1, row])
        else _scan_vw_features(pipe, end, features, row)
    )


@inline_kernel
def _scan_libsvm_line(address: int, end: int, row: int, labels: _Strings, features: _Features) -> int:
    start, colon, label_end = _scan_token(address, end, _HASH)
    if start < label_end == colon:
        _set_string(labels, row, start + (load_uint8(start) == _PLUS), label_end)
        address = label_end
    while True:
        start, colon, address = _scan_token(address, end, _HASH)
        if start == address:
            return _OK
        if colon == start or colon + 1 >= address:
            return _INVALID_PAIR
        if (
            colon - start == 3
            and load_uint8(start) << 16 | load_uint8(start + 1) << 8 | load_uint8(start + 2) == _QID
        ):
            continue
        value = _parse_value(colon + 1, address)
        if not math.isnan(value):
            _add_feature(features, row, start, start, start, colon, value)
        elif not is_missing_marker(colon + 1, address):
            return _INVALID_PAIR


@kernel
def _scan_lines(
    starts: I64,
    ends: I64,
    is_vw: bool,
    labels: _Strings,
    tags: _Strings,
    weights: F64,
    features: _Features,
    codes: I64,
) -> int:
    """Fill a row for each valid line between the addresses `starts` and `ends`. Return the row count.

    It is `_BUFFER_FULL` if `features` may be too small.
    """
    row = 0
    labels[1][0] = tags[1][0] = features[1][0] = features[3][0] = 0
    for line in range(len(starts)):
        labels[1][row + 1], tags[1][row + 1] = labels[1][row], tags[1][row]
        features[3][row + 1], weights[0, row], weights[1, row] = features[3][row], 1.0, 0.0
        count, length = features[3][row], ends[line] - starts[line]
        free_bytes = len(features[0]) - features[1][count]
        if count + length > len(features[2]) or (length + 2) * _MAX_KEY_BYTES_PER_BYTE > free_bytes:
            return _BUFFER_FULL
        if is_vw:
            codes[line] = _scan_vw_line(starts[line], ends[line], row, labels, tags, weights, features)
        else:
            codes[line] = _scan_libsvm_line(starts[line], ends[line], row, labels, features)
        row += codes[line] == _OK
    return row
