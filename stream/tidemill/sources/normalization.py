"""Rewrites locale-formatted numbers and dates in the canonical forms that the encoder parses.

A file's first rows fix one rule per column. A rule sees one cell at a time, so batching has no effect.
Babel and Arrow's `strptime` would change results: the first rejects `1'234.5` and rewrites `1,5e3`, and the
second rejects fractional seconds and accepts the version number `1.2.3`.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tidemill.schema.columns import build_sensitive_names, get_column_keys
from tidemill.schema.dates import parse_date_candidates
from tidemill.settings import Settings
from tidemill.sources.stream import ByteStream
from tidemill.sources.text import AmbiguousValueError, DecodedRecords
from tidemill.steps import get_valid_indices
from tidemill_models.features.parsing import MISSING_MARKERS, PLACEHOLDERS
from tidemill_models.features.tables import get_column_key

MISSING_VALUES = MISSING_MARKERS | PLACEHOLDERS
_SAMPLE_SIZE = 20
_DATE_SEARCH_BYTES = 2**25
_DIGITS_AND_COMMAS = "0123456789,-"

_CANONICAL_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?", re.ASCII)
_CANONICAL_NUMBERS = re.compile(rf"(?:(?:{_CANONICAL_NUMBER.pattern})?(?:\n|\Z))*+", re.ASCII)
_FORMATTED_NUMBER = re.compile(
    r"(?P<open>\()?(?P<sign>[-+]?)[$€£¥]? ?(?P<body>-?[\d.,][\d.,' eE+-]*?) ?[$€£¥]?(?P<end>[-)]?)"
)
_TO_ASCII = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
_GROUP_SEPARATORS = {"point": ",", "comma": "."}
_NUMBER_PATTERNS = {
    name: re.compile(
        rf"-?(?:(?:[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}|\d+)"
        rf"(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    )
    for name, decimal, group in (("point", ".", ","), ("comma", ",", "."))
}

_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.]+ ?(Z|UTC|[-+][\d:]+)?)?", re.ASCII)
_OVER_TWELVE = rb"(?:1[3-9]|2\d|3[01])"
_UNAMBIGUOUS_DATES = {
    "day-first": re.compile(rb"(?<![\w/-])%s(?:/\d\d?/\d\d|-\d\d?-\d{4})" % _OVER_TWELVE),
    "month-first": re.compile(rb"(?<![\w/-])\d\d?(?:/%s/\d\d|-%s-\d{4})" % (_OVER_TWELVE, _OVER_TWELVE)),
}


def parse_number_candidates(cell: str) -> dict[str, str]:
    """Return the canonical form of `cell` under each `input.decimal` value for which it is a number."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_TO_ASCII)
    match = _FORMATTED_NUMBER.fullmatch(cell.strip())
    if not match or bool(match["open"]) != (match["end"] == ")"):
        return {}
    body = ("-" if match["end"] or match["sign"] == "-" else "") + match["body"]
    return {
        decimal: re.sub(rf"[{_GROUP_SEPARATORS[decimal]}' ]", "", body).replace(",", ".")
        for decimal, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(body)
    }


@dataclass(frozen=True)
class ColumnRule:
    """The normalisation of one column. `convention` is its decimal separator or date order, if known."""

    parse_candidates: Callable[[str], dict[str, str]]
    convention: str | None
    applies_to_all: bool
    """If false, only cells that contain a comma or a non-ASCII character are rewritten."""

    @property
    def fallback_pattern(self) -> str:
        """Matches the cells that need `normalize_cell`. In the others, any comma is a decimal separator."""
        if not self.applies_to_all:
            return r",|[^\x00-\x7f]"
        return f"[^{_DIGITS_AND_COMMAS}]" if self.convention == "comma" else "."

    def normalize_cell(self, cell: str) -> str | None:
        """Return the canonical form of `cell`, or None if it is ambiguous."""
        candidates = self.parse_candidates(cell)
        if self.convention in candidates:
            return candidates[self.convention]
        if not candidates or (self.convention and self.parse_candidates is parse_date_candidates):
            return cell
        return _get_unique(set(candidates.values()))


class LocaleNormalizer:
    """Infers a rule for each column from its `samples`, and applies the rules to batches.

    Only CSV files, which have a `delimiter`, have rules for numbers.
    """

    def __init__(
        self,
        samples: Mapping[str, Sequence[str]],
        delimiter: str | None,
        stream: ByteStream,
        settings: Settings,
    ) -> None:
        data = settings.data
        numeric, known_orders = (
            get_column_keys(data.numeric),
            {get_column_key(name): order for name, order in data.dates.items()},
        )
        verbatim = get_column_keys(
            [data.id, data.time_format and data.time, *data.ignore, *data.categorical, *data.text]
        )
        self._sensitive_names = build_sensitive_names(settings)
        number_samples, date_rules = {}, {}
        for name, column in samples.items():
            if (key := get_column_key(name)) in verbatim:
                continue
            if _CANONICAL_NUMBERS.fullmatch("\n".join(column)):
                number_samples[name] = [cell for cell in dict.fromkeys(column) if "." in cell][:_SAMPLE_SIZE]
                continue
            cells = [
                cell
                for cell in dict.fromkeys(column)
                if cell.casefold() not in MISSING_VALUES and cell not in (settings.input.null_values or ())
            ]
            if key in numeric or _is_majority_valid(parse_number_candidates, cells):
                number_samples[name] = cells
            if _is_majority_valid(parse_date_candidates, cells) and not all(
                map(_ISO_TIMESTAMP.fullmatch, cells)
            ):
                order = settings.input.date_order or _infer_date_order(cells, stream) or known_orders.get(key)
                date_rules[name] = ColumnRule(parse_date_candidates, order, applies_to_all=True)
        self.date_orders = {
            name: rule.convention or "day-first"
            for name, rule in date_rules.items()
            if rule.convention or None not in map(rule.normalize_cell, samples[name][:_SAMPLE_SIZE])
        }
        """The value of `data.dates` that reads this file's dates in other inputs."""
        number_rules = (
            _infer_number_rules(number_samples, settings.input.decimal, delimiter) if delimiter else {}
        )
        self._rules = number_rules | date_rules

    def normalize_records(self, decoded: DecodedRecords, has_special_bytes: bool) -> DecodedRecords:
        """Normalise `decoded`. Pass `has_special_bytes=False` if no cell has a comma or a non-ASCII byte."""
        table, errors = decoded
        names = {name for name, rule in self._rules.items() if rule.applies_to_all or has_special_bytes}
        if not names or not table.num_columns:
            return decoded
        try:
            columns = [
                self._normalize_column(column, name)
                if name in names and column.type == pa.string()
                else column
                for name, column in zip(table.schema.names, table, strict=True)
            ]
        except AmbiguousValueError as error:
            row_index, message = error.args
            record_index = get_valid_indices(table.num_rows + len(errors), errors)[row_index]
            raise AmbiguousValueError(record_index, message) from None
        return pa.RecordBatch.from_arrays(columns, schema=table.schema), errors

    def _normalize_column(self, column: pa.Array, name: str) -> pa.Array:
        validity, offsets, characters = column.buffers()
        rule, text = self._rules[name], characters.to_pybytes() if characters else b""
        if not rule.applies_to_all and b"," not in text and text.isascii():
            return column
        if rule.convention == "comma" and not text.translate(None, _DIGITS_AND_COMMAS.encode()):
            buffers = [validity, offsets, pa.py_buffer(text.replace(b",", b"."))]
            return pa.Array.from_buffers(pa.string(), len(column), buffers, offset=column.offset)
        import pyarrow.compute as pc

        mask = pc.match_substring_regex(column, rule.fallback_pattern)
        encoded = column.filter(mask).dictionary_encode()
        cells = encoded.dictionary.to_pylist()
        normalized = [rule.normalize_cell(cell) for cell in cells]
        if None in normalized:
            cell = cells[normalized.index(None)]
            value = "a value" if self._sensitive_names.is_sensitive(name) else repr(cell)
            name = self._sensitive_names.redact_name(name)
            setting = (
                "input.date_order" if rule.parse_candidates is parse_date_candidates else "input.decimal"
            )
            choices = " or ".join(f"{setting}={convention}" for convention in rule.parse_candidates(cell))
            message = f"{value} in the column {name!r} is ambiguous. Set {choices}."
            raise AmbiguousValueError(column.index(cell).as_py(), message)
        if rule.convention == "comma":
            column = pc.replace_substring(column, ",", ".")
        return pc.replace_with_mask(column, mask, pa.array(normalized, pa.string()).take(encoded.indices))


def sample_strings(tables: Iterable[pa.RecordBatch]) -> dict[str, list[str]]:
    """Return the values of the string columns of `tables` that have a date in their first rows."""
    samples: dict[str, list[str]] = {}
    for table in tables:
        for name, column in zip(table.schema.names, table, strict=True):
            first_cells = column[:_SAMPLE_SIZE].to_pylist() if column.type == pa.string() else []
            if name in samples or any(map(parse_date_candidates, filter(None, first_cells))):
                samples.setdefault(name, []).extend(
                    cell for cell in column.to_pylist() if isinstance(cell, str)
                )
    return samples


def _is_majority_valid(parse_candidates: Callable[[str], dict[str, str]], cells: list[str]) -> bool:
    sample = cells[:_SAMPLE_SIZE]
    return 2 * sum(bool(parse_candidates(cell)) for cell in sample) >= len(sample)


def _infer_number_rules(
    samples: dict[str, list[str]], setting: str | None, delimiter: str
) -> dict[str, ColumnRule]:
    """Use `setting`, else the separator that a column's unambiguous cells imply, else that of the file."""
    formatted, implied, rules = {}, {}, {}
    for name, cells in samples.items():
        formatted[name] = [cell for cell in cells if not _CANONICAL_NUMBER.fullmatch(cell)]
        examples = formatted[name] + [cell for cell in cells if "." in cell][:_SAMPLE_SIZE]
        implied[name] = {min(forms) for forms in map(parse_number_candidates, examples) if len(forms) == 1}
    implied_by_file = set().union(*implied.values()) or ({"point"} if delimiter == "," else set())
    for name in samples:
        decimal = setting or _get_unique(implied[name]) or _get_unique(implied_by_file)
        # In a comma-delimited file, a single "1,5" does not make another column's 1.234 ambiguous.
        if decimal == "comma" and delimiter == "," and not (setting or implied[name] or formatted[name]):
            decimal = None
        applies_to_all = decimal == "comma" or any(map(parse_number_candidates, formatted[name]))
        rules[name] = ColumnRule(parse_number_candidates, decimal, applies_to_all)
    return rules


def _infer_date_order(cells: list[str], stream: ByteStream) -> str | None:
    """Use the order that the unambiguous dates in `cells` imply, else search further into `stream`."""
    orders = _find_date_orders(" ".join(cells).encode())
    is_ambiguous = (len(set(parse_date_candidates(cell).values())) > 1 or "/" in cell[:3] for cell in cells)
    if not orders and any(is_ambiguous):
        orders = _find_date_orders(stream.peek(_DATE_SEARCH_BYTES))
    return _get_unique(orders)


def _find_date_orders(text: bytes) -> set[str]:
    return {order for order, pattern in _UNAMBIGUOUS_DATES.items() if pattern.search(text)}


def _get_unique(values: set[str]) -> str | None:
    return next(iter(values)) if len(values) == 1 else None
