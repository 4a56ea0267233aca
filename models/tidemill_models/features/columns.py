"""Per-column statistics: inferred kind, presence count, and the running mean and standard deviation."""

import math
from typing import Any, NamedTuple

import numpy as np

from tidemill_models.features.rows import Kind
from tidemill_models.intrinsics import bits_to_float, float_to_bits
from tidemill_models.jit import inline_kernel, noinline_kernel
from tidemill_models.types import F64, I32

COLUMN = np.dtype(
    [
        ("seed", np.int64),
        ("kind", np.int64),
        ("inference_remaining", np.int64),  # values until the kind is frozen
        ("type_counts", np.int64, 4),
        ("sensitive", np.int64),  # 0, `SENSITIVE_EXACT` or `SENSITIVE_ROUNDED`
        ("first_row", np.int64),
        ("present_count", np.int64),
        ("type_mismatches", np.int64),
        ("mostly_missing", np.int64),
        # The scale in use. It changes only between epochs.
        ("count", np.int64),
        ("mean", np.float64),
        ("std", np.float64),
        ("inverse_std", np.float64),
        ("mean_exponent", np.float64),  # the mean of log2 |x| over non-zero values
        ("min_knot", np.float64),
        ("knot_shift", np.int64),
        # Sums over the current epoch, centred on the mean.
        ("epoch_count", np.int64),
        ("epoch_sum", np.float64),
        ("epoch_squares", np.float64),
        ("epoch_nonzeros", np.int64),
        ("epoch_exponents", np.int64),
        # Format 1 ends here.
        ("first_word", np.int64),  # during inference, the hash of the only distinct word so far, or 0
        ("vector_length", np.int64),  # the length of every list so far, 0 before the first, or a code below
    ]
)
_FIELDS = list(COLUMN.names or ())
SCALE_FIELDS = _FIELDS[_FIELDS.index("count") : _FIELDS.index("first_word")]
NOT_VECTOR, ALWAYS_VECTOR = -1, -2

SENSITIVE_EXACT, SENSITIVE_ROUNDED = 1, 2
"""Whether a raw number is rounded as in a digest. The columns of format-1 snapshots were trained exact."""
TYPE_INFERENCE_COUNT = 1000
MAX_Z = 6.0
MAX_NUMBER = 1e100
"""Numbers are clipped to this magnitude, so that their squares stay finite."""

_LATE_COLUMN_POSITION = 64
"""A column that starts later has been mostly missing, so one stray field adds no feature to other rows."""
_WINSOR_LIMIT_STDS = 30.0
_MAX_EPOCH_SIZE = 4096
_MIN_EPOCH_WEIGHT = 1 / 256
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_CATEGORY, _TEXT = int(Kind.CATEGORY), int(Kind.TEXT)


class Scale(NamedTuple):
    """A copy of the `COLUMN` fields that encode a number, which a loop can keep in registers."""

    mean: float
    std: float
    inverse_std: float
    min_knot: float
    knot_shift: int


@inline_kernel
def get_scale(column: Any) -> Scale:
    return Scale(column.mean, column.std, column.inverse_std, column.min_knot, column.knot_shift)


@inline_kernel
def clip_number(number: float) -> float:
    return max(-MAX_NUMBER, min(number, MAX_NUMBER)) + 0.0  # -0.0 becomes 0.0


@inline_kernel
def update_type_counts(column: Any, kind: int, text_hash: int) -> None:
    """Count one value of `kind`, and set `column.kind` to the most frequent kind so far.

    A column's only word counts once, however often it repeats, since it may be a placeholder for numbers.
    """
    if kind in (_CATEGORY, _TEXT):
        if column.first_word == text_hash + 1:
            return
        is_first = column.type_counts[_CATEGORY] + column.type_counts[_TEXT] == 0
        column.first_word = (text_hash + 1) * is_first
    column.type_counts[kind] += 1
    column.inference_remaining -= 1
    if column.type_counts[kind] > column.type_counts[column.kind]:
        column.kind = kind


@inline_kernel
def has_missing_indicator(column: Any, position: int) -> bool:
    """Whether a missing value at `position` is a feature. Mostly empty columns omit it to keep rows short."""
    count = column.present_count
    return bool(count * 4 > position - column.first_row and count and not column.mostly_missing)


@inline_kernel
def count_value(column: Any, position: int) -> None:
    """Count a non-missing value at stream `position`."""
    if column.present_count * 2 <= position - column.first_row or column.present_count == 0:
        if column.present_count == 0:
            column.first_row, column.mostly_missing = position, position >= _LATE_COLUMN_POSITION
        elif not has_missing_indicator(column, position):
            column.mostly_missing = 1
    else:
        column.mostly_missing = 0
    column.present_count += 1


@inline_kernel
def stays_dense(column: Any, position: int) -> bool:
    """Whether, until stream `position`, a missing value is a feature and a present one is only counted."""
    return bool(
        column.present_count * 2 > position - column.first_row and has_missing_indicator(column, position)
    )


@inline_kernel
def stays_sparse(column: Any, position: int, value_count: int) -> bool:
    """Whether a missing value is no feature from stream `position` on, if `value_count` values follow."""
    if not value_count:
        return not has_missing_indicator(column, position)
    is_rare = (column.present_count + value_count) * 2 <= position - column.first_row
    return bool(is_rare and column.present_count and column.mostly_missing)


@inline_kernel
def compute_z_score(column: Any, number: float) -> float:
    return float(max(-MAX_Z, min((number - column.mean) * column.inverse_std, MAX_Z)))


@inline_kernel
def find_knots(column: Any, number: float) -> tuple[float, float, float]:
    """Return the two knots around `number`, nearer to zero first, and the second's interpolation weight.

    Knots are floats with few mantissa bits, so their spacing is logarithmic. A knot is identified by its
    value, which is stable under grid refinement and across shards.
    """
    magnitude = abs(number)
    step = 1 << column.knot_shift
    inner_bits = float_to_bits(magnitude) & -step
    inner, outer = bits_to_float(inner_bits), bits_to_float(inner_bits + step)
    if magnitude < column.min_knot:
        inner, outer = 0.0, column.min_knot
    fraction = (magnitude - inner) / (outer - inner)
    return math.copysign(inner, number) + 0.0, math.copysign(outer, number), fraction


@inline_kernel
def update_moments(column: Any, number: float) -> None:
    """Add `number`, winsorised, to the epoch's sums, and end the epoch if it is full."""
    if column.count == 0 and column.epoch_count == 0:
        column.mean, column.mean_exponent = number, math.nan
    deviation = _winsorise_deviation(column, number)
    _add_to_epoch(column, 1, int(number != 0), _get_exponent(number))
    column.epoch_sum += deviation
    column.epoch_squares += deviation * deviation
    if count_epoch_vacancies(column) <= 0:
        _end_epoch(column)


@inline_kernel
def update_tile_moments(column: Any, numbers: F64, presence: I32, deviations: F64) -> None:
    """Add `numbers`, which are 0 where `presence` is. They must not fill the epoch."""
    scale, count, nonzero_count, exponent_sum = get_scale(column), 0, 0, 0
    for row in range(len(numbers)):
        deviations[row] = _winsorise_deviation(scale, numbers[row]) * presence[row]
        count, nonzero_count = count + presence[row], nonzero_count + (numbers[row] != 0)
        exponent_sum += _get_exponent(numbers[row])
    _add_to_epoch(column, count, nonzero_count, exponent_sum)
    total, squares = column.epoch_sum, column.epoch_squares
    for row in range(len(numbers)):  # Float sums depend on their order, so this loop is scalar.
        total, squares = total + deviations[row], squares + deviations[row] * deviations[row]
    column.epoch_sum, column.epoch_squares = total, squares


@inline_kernel
def count_epoch_vacancies(column: Any) -> int:
    """Return how many more numbers end the epoch, and so change the scale."""
    return int(max(4, min(column.count >> 2, _MAX_EPOCH_SIZE)) - column.epoch_count)


@inline_kernel
def _winsorise_deviation(scale: Any, number: float) -> float:
    bound = _WINSOR_LIMIT_STDS * scale.std if scale.std > 0 else math.inf
    return float(max(-bound, min(number - scale.mean, bound)))


@inline_kernel
def _get_exponent(number: float) -> int:
    return int(float_to_bits(abs(number)) >> _MANTISSA_BITS)


@inline_kernel
def _add_to_epoch(column: Any, count: int, nonzero_count: int, exponent_sum: int) -> None:
    column.epoch_count += count
    column.epoch_nonzeros += nonzero_count
    column.epoch_exponents += exponent_sum


@noinline_kernel
def _end_epoch(column: Any) -> None:
    shift = column.epoch_sum / column.epoch_count
    variance = max(column.epoch_squares / column.epoch_count - shift * shift, 0.0)
    column.count += column.epoch_count
    weight = max(column.epoch_count / column.count, _MIN_EPOCH_WEIGHT)
    exponent = column.epoch_exponents / max(column.epoch_nonzeros, 1) - _EXPONENT_BIAS
    exceeds_deviations = column.std > 1e3 * math.sqrt(variance) and (shift != 0 or variance > 0)
    if exceeds_deviations and column.epoch_nonzeros and math.log2(column.std) > exponent + 10:
        # `std` is far above the epoch's values too: an outlier set it before winsorising began. Reset it.
        column.count, column.std, column.inverse_std = 0, 0.0, 0.0
    else:
        column.mean += weight * shift
        column.std = math.sqrt((1 - weight) * (column.std**2 + weight * shift * shift) + weight * variance)
        if column.epoch_nonzeros:
            prior = column.mean_exponent
            column.mean_exponent = exponent if math.isnan(prior) else prior + weight * (exponent - prior)
        _update_scale(column)
    column.epoch_count = column.epoch_nonzeros = column.epoch_exponents = 0
    column.epoch_sum = column.epoch_squares = 0.0


@inline_kernel
def _update_scale(column: Any) -> None:
    """Derive `inverse_std` and the knot grid from the moments."""
    column.inverse_std = 1 / column.std if column.std > 1e-12 * abs(column.mean) else 0.0
    if not math.isnan(column.mean_exponent):
        column.min_knot = 2.0 ** float(max(math.floor(column.mean_exponent + 0.5), -1000))
    # A column with a small coefficient of variation, such as a Unix time, needs more knots per octave.
    mean_in_stds = abs(column.mean) * column.inverse_std
    column.knot_shift = _MANTISSA_BITS - max(1, math.floor(math.log2(max(mean_in_stds, 1.0)) + 1.5))


def convert_columns(stored: Any) -> Any:
    """Return a copy of the `stored` columns as `COLUMN` records.

    Format 1 has fewer fields, with other names.
    """
    columns = np.zeros(stored.shape, COLUMN)
    columns["vector_length"] = NOT_VECTOR
    columns[_FIELDS[: len(stored.dtype.names)]] = stored
    return columns


def create_column(seed: int, nested_kind: Kind | None, kind: Kind | None, sensitive: bool) -> Any:
    """Return an empty `COLUMN` record with hash `seed`. If `kind` is None, it is inferred from the values."""
    column = np.zeros((), COLUMN)
    column["seed"], column["sensitive"] = seed, SENSITIVE_ROUNDED * sensitive
    if sensitive or nested_kind != Kind.LIST or kind is not None:
        is_vector = nested_kind == Kind.LIST and kind == Kind.NUMBER and not sensitive
        column["vector_length"] = ALWAYS_VECTOR if is_vector else NOT_VECTOR
    kind = nested_kind or kind
    column["kind"] = Kind.CATEGORY if kind is None else kind
    column["inference_remaining"] = TYPE_INFERENCE_COUNT if kind is None else 0
    column["min_knot"], column["knot_shift"] = 2.0**-20, _MANTISSA_BITS - 1
    return column
