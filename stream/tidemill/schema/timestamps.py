"""Event time parsing."""

from datetime import datetime

import numpy as np
import pyarrow as pa

from tidemill_models.features.parsing import read_column
from tidemill_models.features.tables import cast_to_string
from tidemill_models.types import F64

_MAX_EPOCH_SECONDS = 1e11
"""The year 5138. As milliseconds it is 1973, so the magnitude of an epoch number determines its unit."""


SERIAL, EPOCH = "serial", "epoch"
COMPACT_FORMATS = (
    "%Y%m%d",
    "%y%m%d%H",
    "%Y%m%d%H",
    "%Y%m%d%H%M",
    "%Y%m%d%H%M%S",
    "%y%m%d%H%M%S",
    "%y%m%d",
    SERIAL,
)
"""The values of `data.time_format` whose times can be mistaken for epoch numbers."""
_SERIAL_1970, _MIN_SERIAL, _MAX_SERIAL = 25_569, 30_000, 60_000


def is_compact_time(number: float, time_format: str) -> bool:
    """Whether `number` is a time of about the present century in one of `COMPACT_FORMATS`."""
    if time_format == SERIAL:
        return _MIN_SERIAL <= number <= _MAX_SERIAL
    try:
        time = datetime.strptime(digits := f"{number:.15g}", time_format)
    except ValueError:
        return False
    return 1970 <= time.year < 2100 and time.strftime(time_format) == digits


def parse_timestamps(column: pa.Array, time_format: str | None = None) -> F64:
    """Return epoch seconds, or NaN.

    With no `time_format`, read ISO 8601 and epoch numbers in s, ms, µs or ns.
    """
    if time_format == SERIAL:
        return np.round((read_column(column)[0] - _SERIAL_1970) * 86400, 3)
    if time_format not in (None, EPOCH):
        import pyarrow.compute as pc

        texts = pc.ascii_trim_whitespace(cast_to_string(column))
        return read_column(pc.strptime(texts, time_format, "s", error_is_null=True).cast(pa.int64()))[0]
    times, missing = read_column(column, as_time=True)
    if not (np.isnan(times) & ~missing).any():
        return times
    numbers = read_column(column)[0]
    magnitude = np.abs(numbers) / _MAX_EPOCH_SECONDS
    units_per_second = np.select([magnitude >= 1e6, magnitude >= 1e3, magnitude >= 1], [1e9, 1e6, 1e3], 1.0)
    return np.where(np.isnan(times), numbers / units_per_second, times)
