"""The settings of input, execution, storage and servers."""

import codecs
import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tidemill.settings.base import ColumnNames, DateOrder, Duration, Section, flatten_table_keys, split_names

DEFAULT_MONITOR_PORT = 8455

Format = Literal["csv", "json", "parquet", "arrow", "avro", "orc", "libsvm", "vw"]


def _validate_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("expected a text encoding, such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(name).name


def _parse_delimiter(value: Any) -> Any:
    """Accept `tab`, and escape sequences such as `\\x01`, which are hard to type in a shell."""
    if isinstance(value, str) and re.fullmatch(r"\\(t|x[\da-fA-F]{2}|u[\da-fA-F]{4}|[0-7]{3})", value):
        return codecs.decode(value, "unicode_escape")
    return "\t" if value == "tab" else value


def _parse_null_values(value: Any) -> Any:
    values = split_names(value)
    return list(map(str, values if isinstance(values, list | tuple) else [values]))


class InputSettings(Section):
    """How files are read. What is not set here is inferred from each file."""

    format: Format | None = None
    """The format of every file. `csv` covers any delimiter, and `json` covers lines and arrays."""
    encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = None
    """The text encoding, if it is not UTF-8 and no byte-order mark names it."""
    delimiter: Annotated[str, Field(pattern=r"^[^\r\n]{1,8}$"), BeforeValidator(_parse_delimiter)] | None = (
        None
    )
    r"""The text between CSV fields, `tab`, or an escape sequence such as `\x01`."""
    quote: Literal["double", "single", "none"] = "double"
    """The quotation mark around CSV fields."""
    escape: Annotated[str, Field(pattern=r"^(backslash|none|[!-/:-@\[-`{-~])$")] | None = None
    """The character that escapes a quote or a delimiter in CSV files, `backslash` or `none`."""
    null_values: Annotated[list[str], BeforeValidator(_parse_null_values)] | None = None
    """The values that mean missing, besides a blank, in every input. They replace the default list."""
    header_line: int | None = Field(default=None, ge=0, le=1000)
    """The line of a CSV file, from 1, that names the columns. 0 means that none does."""
    columns: ColumnNames | None = None
    """The column names for CSV files that have no header. The default is `column1`, `column2` and so on."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark in CSV files, which disambiguates a value such as 1,234."""
    date_order: DateOrder | None = None
    """How to read a date such as 01/02/2024 in every column of every file."""
    max_record_bytes: int = Field(default=2**20, ge=64, le=2**26)
    """The longest line or message. A longer one is rejected."""
    max_fields: int = Field(default=10_000, ge=1, le=100_000)
    """The maximum number of columns in a file, or fields in a JSON or Avro record."""


class SnapshotSettings(Section):
    """Which snapshots are kept, and which is served."""

    keep: int = Field(default=5, ge=2, le=10_000)
    """How many of the latest snapshots to keep."""
    keep_days: int = Field(default=7, ge=0, le=3660)
    """For how many days to keep that day's first snapshot too."""
    max_held: int | None = Field(default=None, ge=0)
    """If set, promote a snapshot after this many in a row were held back, even if worse. 0 promotes all."""


def _parse_start(value: Any) -> Any:
    if value in ("earliest", "latest"):
        return value
    try:
        if isinstance(value, int | float):
            # 1e11 is the year 1973 in epoch milliseconds, and 5138 in epoch seconds.
            value = datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
        start_time = datetime.fromisoformat(str(value))
    except (ValueError, OverflowError):
        raise ValueError("expected earliest, latest or a time such as 2026-03-01T12:00:00Z") from None
    return start_time.replace(tzinfo=start_time.tzinfo or UTC).isoformat()


Options = Annotated[dict[str, Any], BeforeValidator(flatten_table_keys)]


class KafkaSettings(Section):
    """The connection to Kafka."""

    client: Literal["confluent", "kafka-python"] = "confluent"
    """The client library. `kafka-python` is pure Python, and much slower."""
    options: Options = Field(default_factory=dict, exclude=True, repr=False)
    """Passed to the client under its own names. `${NAME}` reads the environment. Never stored or shown."""
    registry: Options = Field(default_factory=dict, exclude=True, repr=False)
    """Schema Registry's `url` and other options, for Avro, Protobuf and JSON Schema. Treated as `options`."""
    start: Annotated[str, BeforeValidator(_parse_start)] = "earliest"
    """Where a new run starts: `earliest`, `latest`, or the first message stamped at or after a time."""
    output_prefix: str | None = Field(default=None, pattern=r"^[A-Za-z0-9._-]{1,200}$")
    """What the names of the output topics start with. By default, the name of the topic of events."""
    take_over: bool = False
    """Lets a new run fence the run that writes its output topics, and continue from its last prediction."""
    id_from_key: bool = False
    """Fills the column `data.id` from each message's key."""
    time_from_timestamp: bool = False
    """Fills the column `data.time` from each message's timestamp."""
    on_gap: Literal["stop", "skip"] = "stop"
    """What to do when Kafka no longer has input that the run needs. `skip` counts the loss and continues."""
    commit_every: Duration = "15ms"
    """How long a step accumulates events when the run has caught up."""
    timeout: Duration = "6s"
    """How long to wait for a broker's response."""
    outage_limit: Duration = "1h"
    """How long a run keeps trying after it has lost the brokers."""


def _parse_port(value: Any) -> Any:
    """Without this, true and false would validate as the ports 1 and 0."""
    return (DEFAULT_MONITOR_PORT if value else "off") if isinstance(value, bool) else value


Port = Annotated[Annotated[int, Field(ge=0, le=65535)] | Literal["auto", "off"], BeforeValidator(_parse_port)]


class LogSettings(Section):
    """The command's log, on standard error."""

    format: Literal["text", "json"] = "text"
    """`json` writes one object per line, with `time`, `level`, `logger` and `message`."""


class MonitorSettings(Section):
    """Prometheus and the dashboard."""

    port: Port = "auto"
    """A port, 0 for any free one, or `off`. With `auto`, `run` and `demo` take 8455, or else a free port."""
    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback, the environment variable `TIDEMILL_TOKEN` must be set."""


class ServeSettings(Section):
    """Scoring over HTTP."""

    port: int = Field(default=8456, ge=0, le=65535)
    """The port, or 0 for any free one. `--port` sets it."""
    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback, the environment variable `TIDEMILL_TOKEN` must be set."""
    max_body_bytes: int = Field(default=2**20, ge=64, le=2**26)
    """The largest request. A larger one gets the status 413."""
    max_events: int = Field(default=1000, ge=1, le=1_000_000)
    """The maximum number of events in a request. More get the status 413."""
    max_requests: int = Field(default=256, ge=1)
    """The maximum number of requests in progress at once. Further ones get the status 503."""
    body_timeout: Duration = "10s"
    """How long a request's body may take to arrive. A slower one gets the status 408."""
    poll_every: Duration = "250ms"
    """How often to poll for a newly promoted snapshot."""


class ClusterSettings(Section):
    """Where `--workers` runs, and how often the workers merge their models."""

    address: str | None = None
    """The `HOST:PORT` of a Ray cluster's head, or `auto`. By default, a private instance on this machine."""
    merge_every: Duration = "10s"
    """The time between merges in `run`. The first few come sooner."""
    merge_events: int = Field(default=2_000_000, ge=100)
    """The maximum number of events per worker between merges in `replay`. The first rounds are shorter."""
    patience: Duration = "5m"
    """How long to wait for a free CPU for a worker, at the start or after losing a node."""
