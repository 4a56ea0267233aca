"""Expands input paths to data files, without backups, sidecars and copies."""

import filecmp
import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tidemill.errors import TidemillError, suggest_name
from tidemill.sources import lakehouse
from tidemill.sources.formats import SUFFIX_FORMATS
from tidemill.sources.stream import BLOCK_BYTES, HEAD_BYTES, STANDARD_INPUT, ByteStream, is_pipe

_DATA_SUFFIXES = {*SUFFIX_FORMATS, ".txt", ".log", ".dat", ".data"}
_COMPRESSION = re.compile(r"(?i)\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip)$")
_ROTATION = re.compile(r"(?P<base>.+\.[A-Za-z]+)(?:\.(?P<age>\d{1,3})|[-._](?P<date>\d[-\dT_.:]*))")
_NOT_DATA = re.compile(
    r"(?i)(readme|license).*|(.*[-_.])?(manifest|schema|metadata|dataset_info)(\.json|\.txt)?|.*-manifest\.csv"
    r"|.*\.(bak|backup|old|orig|tmp)\..*|~\$.*|#.*#|.*~|.*_\$folder\$"
)
_MAX_LOGGED_NAMES = 5

logger = logging.getLogger(__name__)


def list_files(paths: Sequence[str], *, log_skipped: bool = False) -> list[str]:
    """Return `paths` in order, with each directory replaced by the data files under it."""
    skipped: list[str] = []
    files = [file for path in map(str, paths) for file in _expand_path(path, skipped)]
    plain_files = set(files)
    known_files = plain_files.union(filter(_is_data_file, skipped))
    for file in filter(_COMPRESSION.search, plain_files):
        if (original := _COMPRESSION.sub("", file)) in known_files and _is_prefix(file, original):
            skipped.append(file)
    if skipped and log_skipped:
        names = ", ".join(sorted(skipped)[:_MAX_LOGGED_NAMES]) + ", ..." * (len(skipped) > _MAX_LOGGED_NAMES)
        logger.warning("Skipping copies and files that are not data (%d): %s", len(skipped), names)
    excluded = set(filter(_COMPRESSION.search, skipped))
    return [file for file in files if file not in excluded]


def _expand_path(name: str, skipped: list[str]) -> list[str]:
    if name == STANDARD_INPUT:
        return [name]
    root = Path(name)
    if not root.exists():
        siblings = [entry.name for entry in root.parent.iterdir()] if root.parent.is_dir() else []
        raise TidemillError(f"There is no file {root}.{suggest_name(root.name, siblings)}")
    if not os.access(root, os.R_OK):
        raise TidemillError(f"There is no permission to read {root}.")
    if not root.is_dir():
        return [name]
    table = lakehouse.find_delta_table(root)
    files = list(
        map(str, lakehouse.list_delta_files(table, root) if table else _walk_directory(root, skipped))
    )
    if not files:
        raise TidemillError(f"The directory {root} contains no data files.")
    return files


def _walk_directory(directory: Path, skipped: list[str]) -> Iterator[Path]:
    if (directory / lakehouse.DELTA_LOG).is_dir():
        yield from lakehouse.list_delta_files(directory, directory)
        return
    lakehouse.refuse_unsupported_table(directory)
    entries = {path.name: path for path in directory.iterdir() if not path.name.startswith((".", "_"))}
    originals: dict[int, list[Path]] = {}
    for name in sorted(entries, key=functools.partial(_get_sort_key, entries)):
        if (path := entries[name]).is_dir():
            yield from () if path.is_symlink() else _walk_directory(path, skipped)
        elif not path.is_file():
            continue
        elif _is_data_file(name) and not _is_copy(path, originals.setdefault(path.stat().st_size, [])):
            yield path
        else:
            skipped.append(str(path))


def _get_sort_key(entries: dict[str, Path], name: str) -> tuple[str, float, str]:
    """Natural order (`part-9` before `part-10`), with rotated logs before the current file, oldest first."""
    stem, rank = _COMPRESSION.sub("", name), 1
    if (match := _ROTATION.fullmatch(stem)) and match["base"] in entries:
        stem, rank = match["base"], -int(match["age"] or 0)
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), stem), rank, name


def _is_data_file(name: str) -> bool:
    stem = _COMPRESSION.sub("", name)
    suffix = Path(match["base"] if (match := _ROTATION.fullmatch(stem)) else stem).suffix.lower()
    return not _NOT_DATA.fullmatch(stem) and (
        suffix in _DATA_SUFFIXES or not re.fullmatch(r"\.[a-z][-\w]*", suffix)
    )


def _is_copy(path: Path, originals: list[Path]) -> bool:
    """Whether `path` equals one of `originals`, which have its size. If not, add it to them."""
    # Numbered parts are never copies of each other, which also keeps large directories cheap to list.
    template = re.sub(r"[\da-f-]*\d[\da-f-]*", "", path.name)
    if originals and template == re.sub(r"[\da-f-]*\d[\da-f-]*", "", originals[-1].name):
        return False
    if any(filecmp.cmp(path, original, shallow=False) for original in originals):
        return True
    originals.append(path)
    return False


def _is_prefix(compressed_path: str, path: str) -> bool:
    """Whether the content of `compressed_path` is that of `path`, or its start."""
    if is_pipe(path) or is_pipe(compressed_path):
        return False
    with ByteStream(compressed_path, None) as copy, ByteStream(path, None) as original:
        size = HEAD_BYTES
        while data := copy.peek(size):
            if data != original.peek(len(data)):
                return False
            copy.advance_to(offset := copy.offset + len(data))
            original.advance_to(offset)
            size = BLOCK_BYTES
    return True
