"""A bounded, set-associative table from feature hashes to readable names.

Each occurrence of a feature draws a random priority, and a bucket keeps the features with the highest. So
frequent features, which can have large weights, evict unique ids, whatever the order of the occurrences.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tidemill_models.features.hashing import combine_hash
from tidemill_models.intrinsics import count_trailing_zeros, get_address, load_uint8, prefetch
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.types import I64

LINEAR, KNOT, MISSING, CATEGORY, WORDS, CALENDAR, MAP_ITEM, COORDINATE, CROSS = range(1, 10)
"""Values of `feature_type`."""
HOUR_BASE, WEEKDAY_BASE, MONTH_BASE, WEEK_HOUR_BASE = 100, 200, 300, 400
"""The first code of each series of calendar features."""
MISSING_SUFFIX = " is missing"

_MAX_TEXT_BYTES = 42
_BUCKET_COUNT, _WAY_COUNT = 1 << 15, 4
_ALWAYS_NAMED_ROW_COUNT, _MAX_NAMING_INTERVAL = 1 << 14, 256
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

NAME = np.dtype(
    [
        ("feature_hash", np.uint32),
        ("priority", np.uint32),
        ("payload", np.int64),  # a text's length, a knot's bits, a calendar code, or a cross's two hashes
        ("column", np.int32),
        ("feature_type", np.int16),
        ("text", np.uint8, _MAX_TEXT_BYTES),
    ]
)


def create_name_table() -> Any:
    return np.zeros(_BUCKET_COUNT * _WAY_COUNT, NAME)


@inline_kernel
def is_named_row(position: int) -> bool:
    """Whether names are recorded at stream `position`. The rate decays, as it costs more than learning."""
    interval = min(position // _ALWAYS_NAMED_ROW_COUNT + 1, _MAX_NAMING_INTERVAL)
    return combine_hash(1, position) * interval < 1 << 32


@inline_kernel
def prefetch_bucket(table: Any, feature_hash: int) -> None:
    first = (feature_hash % _BUCKET_COUNT) * _WAY_COUNT
    for way in range(first, first + _WAY_COUNT):
        prefetch(get_address(table, way))


@inline_kernel
def _draw_priority(feature_hash: int, position: int) -> int:
    return combine_hash(feature_hash, position) | 1


@inline_kernel
def count_occurrence(table: Any, feature_hash: int, position: int) -> int:
    """Update the priority of a feature that has an entry. Return the entry that it is to replace, or -1."""
    priority, first = _draw_priority(feature_hash, position), (feature_hash % _BUCKET_COUNT) * _WAY_COUNT
    matches, lowest = 0, np.int64(1) << 62
    for way in range(_WAY_COUNT):  # A branch for each way would be unpredictable.
        entry = table[np.uint64(first + way)]
        matches |= (1 if entry.feature_hash == feature_hash else 0) << way
        lowest = min(lowest, np.int64(entry.priority) * _WAY_COUNT + way)
    if matches:
        entry = table[np.uint64(first + count_trailing_zeros(matches))]
        entry.priority = max(entry.priority, priority)
        return -1
    return first + int(lowest % _WAY_COUNT) if priority > lowest // _WAY_COUNT else -1


@noinline_kernel
def record_name(table: Any, feature_hash: int, context: tuple[int, int], name: tuple[int, int, int]) -> None:
    """Count an occurrence. `context` is (position, column index); `name` is (type, payload, text address)."""
    (position, column_index), (feature_type, payload, address) = context, name
    entry_index = count_occurrence(table, feature_hash, position)
    if entry_index < 0:
        return
    entry = table[entry_index]
    entry.feature_hash, entry.priority = feature_hash, _draw_priority(feature_hash, position)
    entry.column, entry.feature_type, entry.payload = column_index, feature_type, payload
    for index in range(_MAX_TEXT_BYTES):
        entry.text[index] = 0
    for index in range(min(payload, _MAX_TEXT_BYTES) if address else 0):
        entry.text[index] = load_uint8(address + index)


def list_entry_indices(table: Any) -> I64:
    """Return the indices of the occupied entries of `table`, sorted by feature hash."""
    occupied = np.flatnonzero(table["priority"])
    keys = table["feature_hash"][occupied].astype(np.int64) * len(table) + occupied
    return np.asarray(np.sort(keys) % len(table))  # `argsort` is several times slower.


def get_entries(table: Any) -> Any:
    """Return the occupied entries of `table`, sorted by feature hash."""
    return table.take(list_entry_indices(table))  # Unlike `take`, indexing copies records field by field.


def build_name_table(entries: Any) -> Any:
    """Return a table with the highest-priority `entries`, which may come from several tables."""
    entries = entries[np.argsort(~entries["priority"], kind="stable")]
    entries = entries[np.sort(np.unique(entries["feature_hash"], return_index=True)[1])]
    entries = entries[np.argsort(entries["feature_hash"] % _BUCKET_COUNT, kind="stable")]
    buckets = (entries["feature_hash"] % _BUCKET_COUNT).astype(np.int64)
    ways = np.arange(len(entries)) - np.searchsorted(buckets, buckets)
    table = create_name_table()
    table[(buckets * _WAY_COUNT + ways)[ways < _WAY_COUNT]] = entries[ways < _WAY_COUNT]
    return table


def remap_columns(table: Any, new_indices: I64) -> None:
    """Replace each entry's column index `i` by `new_indices[i]`, or clear the entry if that is negative."""
    occupied = np.flatnonzero(table["priority"])
    table["column"][occupied] = indices = new_indices[table["column"][occupied]]
    table[occupied[indices < 0]] = np.zeros((), NAME)


def find_entry(table: Any, feature_hash: int) -> Any:
    """Return the entry of `table` for `feature_hash`, or None."""
    first = (feature_hash % _BUCKET_COUNT) * _WAY_COUNT
    occupied = (entry for entry in table[first : first + _WAY_COUNT] if entry["feature_type"])
    return next((entry for entry in occupied if entry["feature_hash"] == feature_hash), None)


def get_entry_text(entry: Any) -> str:
    text = bytes(entry["text"][: entry["payload"]]).decode(errors="ignore")
    return text + "…" * int(entry["payload"] > _MAX_TEXT_BYTES)


def format_feature_name(entry: Any, table: Any, column_names: Sequence[str]) -> str:
    """Return the readable name of an `entry` of `table`, such as `carrier=UA`."""
    feature_type, payload = entry["feature_type"], int(entry["payload"])
    if feature_type == CROSS:
        sides = (find_entry(table, (payload >> shift) & 0xFFFFFFFF) for shift in (32, 0))
        names = ("?" if side is None else format_feature_name(side, table, column_names) for side in sides)
        return " & ".join(names)
    column = column_names[int(entry["column"])]
    if feature_type in (LINEAR, MISSING):
        return column if feature_type == LINEAR else column + MISSING_SUFFIX
    if feature_type == KNOT:
        return f"{column}~{entry['payload'].view(np.float64):.12g}"
    if feature_type == CALENDAR:
        return column + format_calendar_suffix(payload)
    if feature_type == COORDINATE:
        return f"{column}[{payload}]"
    if feature_type == WORDS:
        return f"{column} has {get_entry_text(entry).lower()}"
    return f"{column}{':' if feature_type == MAP_ITEM else '='}{get_entry_text(entry)}"


def format_calendar_suffix(code: int, width: int = 1) -> str:
    """Return the name suffix of a calendar `code`, with hours and months zero-padded to `width` digits."""
    if code >= WEEK_HOUR_BASE:
        weekday, hour = divmod(code - WEEK_HOUR_BASE, 24)
        return f": {_WEEKDAYS[weekday]}, hour {hour:0{width}}"
    if code >= MONTH_BASE:
        return f": month {code - MONTH_BASE:0{width}}"
    if code >= WEEKDAY_BASE:
        return f": {_WEEKDAYS[code - WEEKDAY_BASE]}"
    return f": hour {code - HOUR_BASE:0{width}}"
