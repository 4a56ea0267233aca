"""Lists the features that a frozen encoder can emit, by name. Sensitive columns are never listed."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tidemill_models.features import names
from tidemill_models.features.columns import NOT_VECTOR, find_knots, has_missing_indicator
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.hashing import combine_hash
from tidemill_models.features.rows import Kind
from tidemill_models.features.tables import slice_rows
from tidemill_models.features.tokenization import hash_missing
from tidemill_models.jit import kernel
from tidemill_models.types import F64, U32, Bools

_TERMS = {
    names.LINEAR: "linear",
    names.KNOT: "knot",
    names.MISSING: "missing",
    names.CATEGORY: "category",
    names.WORDS: "words",
    names.CALENDAR: "calendar",
    names.MAP_ITEM: "map_item",
    names.COORDINATE: "coordinate",
    names.CROSS: "cross",
}
_CALENDAR_CODES = np.concatenate(
    [
        names.HOUR_BASE + np.arange(24),
        names.WEEKDAY_BASE + np.arange(7),
        names.MONTH_BASE + np.arange(1, 13),
        names.WEEK_HOUR_BASE + np.arange(7 * 24),
    ]
)
_NEIGHBOUR_STEPS = np.arange(-16, 17)
_MANTISSA_BITS = 52
_SCAN_ROWS = 1024
_WORD = re.compile(rb"[0-9A-Za-z\x80-\xff]+")


class Feature(NamedTuple):
    feature_hash: int
    feature: str
    term: str
    column: str
    value: str | None = None
    knot: float | None = None
    mean: float | None = None
    inverse_std: float | None = None
    min_knot: float | None = None
    knots_per_octave: int | None = None


@kernel
def _fill_hashes(entries: Any, columns: Any, position: int) -> None:
    """Hash the `entries` that their column determines. One that is not emitted at `position` is cleared."""
    for entry in entries:
        column = columns[entry.column]
        if entry.feature_type == names.LINEAR:
            entry.feature_hash = column.seed
        elif entry.feature_type == names.MISSING:
            entry.feature_hash = hash_missing(column.seed)
            entry.feature_type *= has_missing_indicator(column, position)
        else:
            entry.feature_hash = combine_hash(column.seed, entry.payload)


@kernel
def _round_to_knots(columns: Any, index: int, numbers: F64) -> None:
    for item in range(len(numbers)):
        numbers[item] = find_knots(columns[index], numbers[item])[0]


def _list_knots(columns: Any, index: int, named_knots: F64) -> F64:
    """Return the knots of the current grid near `named_knots`, since a rare knot may have no stored name."""
    column = columns[index]
    centres = np.append(named_knots[named_knots != 0], [-column["min_knot"], column["min_knot"]])
    knots = (centres.view(np.int64)[:, None] + (_NEIGHBOUR_STEPS << column["knot_shift"])).view(np.float64)
    knots = np.append(knots, 0.0)
    _round_to_knots(columns, index, knots)
    return np.unique(knots[np.isfinite(knots)])


def derive_entries(encoder: Encoder, stored: Any) -> Any:
    """Return name entries for the linear terms, missing indicators, knots and calendar features in use."""
    knots = stored[stored["feature_type"] == names.KNOT]
    knots = knots[np.argsort(knots["column"], kind="stable")]
    bounds = np.searchsorted(knots["column"], np.arange(len(encoder.columns) + 1))
    parts = [stored[:0]]
    for index in np.flatnonzero(encoder.columns["sensitive"] == 0).tolist():
        kind = encoder.columns["kind"][index]
        payloads: dict[int, Any] = {names.MISSING: [0]}
        if kind == Kind.TIMESTAMP:
            payloads[names.CALENDAR] = _CALENDAR_CODES
        elif kind == Kind.NUMBER:
            payloads[names.LINEAR] = [0]
            if encoder.options.additive:
                named_knots = knots["payload"][bounds[index] : bounds[index + 1]].view(np.float64)
                payloads[names.KNOT] = _list_knots(encoder.columns, index, named_knots).view(np.int64)
        for feature_type, values in payloads.items():
            part = np.zeros(len(values), names.NAME)
            part["column"], part["feature_type"], part["payload"] = index, feature_type, values
            parts.append(part)
    entries = np.concatenate(parts)
    _fill_hashes(entries, encoder.columns, encoder.position)
    return entries[entries["feature_type"] > 0]


def collect_entries(
    encoder: Encoder, tables: Iterable[pa.RecordBatch], is_used: Callable[[U32], Bools]
) -> Any:
    """Return the name entries of `encoder`, and those of the features in `tables` for which `is_used`."""
    state, scanner = encoder.get_state(), Encoder(encoder.options)
    parts, known_hashes = [state["feature_names"]], set(state["feature_names"]["feature_hash"].tolist())
    # At the start of a stream, every row's names are recorded.
    state |= {"position": 0, "feature_names": parts[0][:0]}
    for table in tables:
        for start in range(0, table.num_rows, _SCAN_ROWS):
            scanner.set_state(state)
            scanner.encode(slice_rows(table, start, min(start + _SCAN_ROWS, table.num_rows)))
            entries = names.get_entries(scanner.feature_names)
            is_new = [feature_hash not in known_hashes for feature_hash in entries["feature_hash"].tolist()]
            entries = entries[np.array(is_new, bool) & is_used(np.ascontiguousarray(entries["feature_hash"]))]
            known_hashes.update(entries["feature_hash"].tolist())
            entries["column"] = [_map_column(scanner, encoder, index) for index in entries["column"].tolist()]
            parts.append(entries[entries["column"] >= 0])
    return np.concatenate(parts)


def _map_column(source: Encoder, target: Encoder, index: int) -> int:
    is_sparse = source.columns["kind"][index] == Kind.SPARSE
    mapped = target.get_column_index(source.column_names[index], sparse=is_sparse, register=False)
    return -1 if mapped is None else mapped


def iter_features(encoder: Encoder, stored: Any, derived: Any) -> Iterator[Feature]:
    """Yield the `derived` entries, and the `stored` ones of other types whose names are complete."""
    described: dict[int, Feature] = {}
    is_cross = stored["feature_type"] == names.CROSS
    for entry in stored[~is_cross]:
        if feature := _describe_entry(encoder, entry):
            described[feature.feature_hash] = feature
            if entry["feature_type"] not in (names.LINEAR, names.KNOT, names.MISSING, names.CALENDAR):
                yield feature
    for feature in filter(None, (_describe_entry(encoder, entry) for entry in derived)):
        described[feature.feature_hash] = feature
        yield feature
    for feature_hash, payload in stored[is_cross][["feature_hash", "payload"]].tolist():
        left, right = (described.get((payload >> shift) & 0xFFFFFFFF) for shift in (32, 0))
        if left and right:
            name, column = f"{left.feature} & {right.feature}", f"{left.column} & {right.column}"
            yield Feature(feature_hash, name, _TERMS[names.CROSS], column)


def _describe_entry(encoder: Encoder, entry: Any) -> Feature | None:
    """Return None if the text of `entry` is truncated, since it would then not identify the feature."""
    feature_type, name = int(entry["feature_type"]), encoder.column_names[entry["column"]]
    full_name = names.format_feature_name(entry, encoder.feature_names, encoder.column_names)
    feature = Feature(int(entry["feature_hash"]), full_name, _TERMS[feature_type], name)
    if feature_type == names.KNOT:
        return feature._replace(knot=float(entry["payload"].view(np.float64)))
    column = encoder.columns[entry["column"]]
    is_scaled_coordinate = feature_type == names.COORDINATE and column["vector_length"] != NOT_VECTOR
    if feature_type == names.LINEAR or is_scaled_coordinate:
        feature = feature._replace(mean=float(column["mean"]), inverse_std=float(column["inverse_std"]))
        if encoder.options.additive and not is_scaled_coordinate:
            knot_count = 1 << (_MANTISSA_BITS - int(column["knot_shift"]))
            return feature._replace(min_knot=float(column["min_knot"]), knots_per_octave=knot_count)
    if feature_type not in (names.CATEGORY, names.WORDS, names.MAP_ITEM):
        return feature
    if entry["payload"] > len(entry["text"]):
        return None
    text = names.get_entry_text(entry)
    # The stored text is that of one occurrence, and the hash ignores what is normalised here.
    if feature_type == names.WORDS:
        text = b" ".join(_WORD.findall(text.encode().lower())).decode()
        return feature._replace(feature=f"{name} has {text}", value=text)
    if feature_type == names.CATEGORY and text.lower() in ("true", "false"):
        return feature._replace(feature=f"{name}={text.lower()}", value=text.lower())
    return feature._replace(value=text)
