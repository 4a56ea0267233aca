"""Reads files to the end and collects the output in a comparable form."""

import json
from dataclasses import dataclass, field

from tidemill.settings import Settings
from tidemill.sources.files import FileSource
from tidemill_models.features.tables import cast_to_string


@dataclass
class ReadResult:
    rows: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    rejected: list = field(default_factory=list)
    positions: list = field(default_factory=list)
    counts: list = field(default_factory=list)

    def get_column(self, name):
        return [row.get(name) for row in self.rows]


def to_text_rows(table):
    """Return the rows as dicts of strings, omitting values that the encoder treats as missing."""
    table.validate(full=True)
    rows = [{} for _ in range(table.num_rows)]
    for name, column in zip(table.schema.names, table, strict=True):
        cells = (column if column.type.num_fields else cast_to_string(column)).to_pylist()
        for row, cell in zip(rows, cells, strict=True):
            present = [item for item in cell if item is not None] if isinstance(cell, list) else cell
            if present:
                row[name] = present
    return rows


def read_files(paths, position=None, **sections):
    paths = paths if isinstance(paths, list) else [paths]
    result = ReadResult()
    for batch, batch_position in FileSource(list(map(str, paths)), Settings(**sections), position):
        result.rows += to_text_rows(batch.table)
        result.lines += [batch.get_location(index)["line"] for index in batch.record_indices]
        result.rejected += [
            (batch.get_location(index)["line"], reason, batch.get_raw_record(index))
            for index, reason in sorted(batch.decode_errors.items())
        ]
        result.positions.append(json.loads(json.dumps(batch_position)))
        result.counts.append(batch.record_count)
    return result
