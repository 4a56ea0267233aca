"""The command's log on standard error, as plain messages or as JSON lines."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from tidemill.cli.terminal import escape_controls

log = logging.getLogger(__name__)

_FORMAT_VARIABLE = "TIDEMILL_LOG__FORMAT"


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of ASCII JSON."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def set_log_format(log_format: str | None = None) -> None:
    """Apply `log.format`. Until the settings are read, and in commands with none, the environment sets it."""
    is_json = (log_format or os.environ.get(_FORMAT_VARIABLE)) == "json"
    if is_json != is_json_log():
        logging.captureWarnings(is_json)
        for handler in logging.root.handlers:
            handler.setFormatter(JsonFormatter() if is_json else logging.Formatter())


def is_json_log() -> bool:
    return any(isinstance(handler.formatter, JsonFormatter) for handler in logging.root.handlers)


def report_error(error: Exception) -> None:
    """Write the message of the expected `error` that ends the command."""
    if is_json_log():
        log.error("%s", error)
    else:
        print(escape_controls(f"Error: {error}"), file=sys.stderr)
