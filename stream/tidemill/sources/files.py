"""Files, directories and pipes as record batches with resume positions."""

import logging
from collections.abc import Iterator, Sequence
from typing import Protocol

from tidemill.settings import Settings
from tidemill.settings.operations import Format
from tidemill.sources import position as identity
from tidemill.sources.formats import COLUMNAR_FORMATS, detect_format, is_json_document
from tidemill.sources.lakehouse import PartitionColumns, refuse_rewritten_table
from tidemill.sources.listing import list_files
from tidemill.sources.normalization import LocaleNormalizer
from tidemill.sources.position import FileCheckpoint, FilePosition, FileSourcePosition
from tidemill.sources.ranges import Batcher
from tidemill.sources.stream import ByteStream
from tidemill.sources.text import TextFormat, TextReader
from tidemill.steps import Batch

_Batches = Iterator[tuple[Batch, FileSourcePosition]]

logger = logging.getLogger(__name__)


class FileReader(Protocol):
    """Reads one file, either by iteration or by splits. Splits count rows for Parquet and bytes for text."""

    @property
    def normalizer(self) -> LocaleNormalizer | None: ...
    def __iter__(self) -> Iterator[tuple[Batch, FilePosition]]: ...
    def read_split(self, start: int, stop: float) -> Iterator[Batch]: ...
    def estimate_bytes_read(self, file_size: int) -> float: ...


def create_reader(
    stream: ByteStream,
    file_format: Format,
    settings: Settings,
    batcher: Batcher,
    position: FilePosition | None,
    *,
    keep_dictionaries: bool = False,
) -> FileReader:
    """Return a reader of the unconsumed `stream`. Parsers are imported on demand to shorten start-up."""
    if file_format == "parquet":
        from tidemill.sources.parquet import ParquetReader

        return ParquetReader(stream, settings, batcher, position, keep_dictionaries)
    if file_format in COLUMNAR_FORMATS:
        from tidemill.sources.containers import READERS

        return READERS[file_format](stream, settings, batcher, position, False)
    text_format: TextFormat
    if file_format == "csv":
        from tidemill.sources.csv_format import CsvFormat

        # A quoted field may contain line terminators.
        text_format, is_line_delimited = CsvFormat(stream, settings), settings.input.quote == "none"
    elif file_format == "json":
        from tidemill.sources.json_records import JsonDocument, JsonLines

        is_line_delimited = not is_json_document(stream)
        text_format = (JsonLines if is_line_delimited else JsonDocument)(stream, settings)
    else:
        from tidemill.sources.sparse import SparseFormat

        text_format, is_line_delimited = SparseFormat(settings, is_vw=file_format == "vw"), True
    return TextReader(stream, text_format, settings, batcher, position, is_line_delimited)


class FileSource:
    """Reads `paths` in order (`-` is standard input), yielding each batch with a JSON-serialisable position.

    A source constructed with that `position` resumes after the batch, reads data appended to any file, and
    raises if the consumed part of a file has changed. With `keep_dictionaries`, string columns may be of
    `DICTIONARY_TYPE`, which only an engine with no label join and no sensitive columns takes.
    """

    def __init__(
        self,
        paths: Sequence[str],
        settings: Settings,
        position: FileSourcePosition | None = None,
        *,
        keep_dictionaries: bool = False,
    ) -> None:
        self._keep_dictionaries = keep_dictionaries
        self._paths, self._settings = list_files(paths, log_skipped=True), settings
        self._batcher = Batcher(settings.engine, position["records"] if position else 0)
        checkpoints = position["files"] if position else []
        self._keys = identity.list_input_keys(self._paths)
        refuse_rewritten_table([entry["path"] for entry in checkpoints], [path for path, _ in self._keys])
        self._checkpoints = identity.follow_moves(checkpoints, self._keys, settings.input.encoding)
        self._sizes = [
            signature[0] for signature in map(identity.get_stat_signature, self._paths) if signature
        ]
        self.format: Format | None = None
        """The format of the current file."""
        self._reader: FileReader | None = None
        self._finished_bytes = self._file_size = 0

    def get_fraction(self) -> float | None:
        """Return the fraction of the input bytes that has been read, or None if any input is a pipe."""
        if len(self._sizes) < len(self._paths):
            return None
        current_bytes = reader.estimate_bytes_read(self._file_size) if (reader := self._reader) else 0
        return min(1.0, (self._finished_bytes + current_bytes) / max(1, sum(self._sizes)))

    def __iter__(self) -> _Batches:
        for path, key in zip(self._paths, self._keys, strict=True):
            signature = identity.get_stat_signature(path)
            self._file_size = signature[0] if signature else 0
            checkpoint = self._checkpoints.get(key)
            if not (checkpoint and checkpoint["finished"] and identity.is_unmodified(checkpoint, signature)):
                with ByteStream(path, self._settings.input.encoding) as stream:
                    yield from self._read_file(stream, key, signature)
            self._reader = None
            self._finished_bytes += self._file_size

    def _read_file(self, stream: ByteStream, key: identity.InputKey, signature: list[int] | None) -> _Batches:
        checkpoint, partition = self._checkpoints.get(key), PartitionColumns(stream.path)
        if stream.is_pipe and checkpoint and not identity.has_same_prefix(stream, checkpoint["place"]):
            checkpoint = (
                None  # A pipe has no path to identify it, so one with a different prefix is new data.
            )
        start = checkpoint["place"] if checkpoint else None
        if start:
            identity.verify_prefix(stream, start)
        if start or stream.peek(1):
            self.format = detect_format(stream, self._settings)
            self._reader = create_reader(
                stream,
                self.format,
                self._settings,
                self._batcher,
                start,
                keep_dictionaries=self._keep_dictionaries,
            )
            if checkpoint:
                identity.seek_and_verify(stream, checkpoint, signature)
            for batch, position in self._reader:
                self._checkpoints[key] = FileCheckpoint(
                    {
                        "path": key[0],
                        "repeat": key[1],
                        "stamp": signature,
                        "place": position,
                        "finished": False,
                    }
                )
                yield (
                    partition.add_to(batch),
                    {"records": self._batcher.record_count, "files": list(self._checkpoints.values())},
                )
        if key in self._checkpoints:
            self._checkpoints[key] = self._checkpoints[key] | {"stamp": signature, "finished": True}
        else:
            logger.warning("There are no records in %s.", stream.name)
