"""Resolves the location that a user gives to a local directory or to a prefix in object storage."""

import re
from pathlib import Path

from tidemill.errors import UsageError
from tidemill.store.directory import Directory, RunDirectory

# `Path` collapses the two slashes of a URL into one.
_URL = re.compile(r"(?P<scheme>s3a?|gs|gcs|abfss?|az|hdfs|https?):/+(?P<key>.*)", re.DOTALL)


def open_directory(location: Path | str) -> Directory:
    """Return the directory at `location`, a path or `s3://BUCKET/PREFIX`. It need not exist."""
    if not (match := _URL.fullmatch(str(location))):
        return RunDirectory(location)
    if match["scheme"] != "s3":
        raise UsageError(f"A run directory is a local path or s3://BUCKET/PREFIX, not {match['scheme']}://.")
    key = "/".join(filter(None, match["key"].split("/")))
    if not key or "?" in key or re.search("[@:]", key.partition("/")[0]):  # The URL may hold a secret.
        raise UsageError(
            "Give s3://BUCKET/PREFIX, with no credentials or options. Set those in the environment."
        )
    from tidemill.store.object_directory import ObjectDirectory

    return ObjectDirectory(key)


def is_url(location: Path | str) -> bool:
    return bool(_URL.fullmatch(str(location)))


def format_location(location: Path | str) -> str:
    """Return `location` as the user wrote it, even if it is a URL that was converted to a `Path`."""
    return _URL.sub(r"\g<scheme>://\g<key>", str(location)) if is_url(location) else str(location)
