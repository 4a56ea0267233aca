"""Settings that a new run infers from its first file and stores, so that every later input is read alike."""

import contextlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tidemill.errors import TidemillError
from tidemill.schema.columns import ColumnSelector, build_sensitive_names
from tidemill.settings import Settings
from tidemill.settings.learning import EngineSettings
from tidemill.settings.operations import Format
from tidemill.sources.files import create_reader
from tidemill.sources.formats import COLUMNAR_FORMATS, detect_format, has_vw_tags
from tidemill.sources.listing import list_files
from tidemill.sources.normalization import LocaleNormalizer, sample_strings
from tidemill.sources.ranges import Batcher
from tidemill.sources.stream import ByteStream, is_pipe
from tidemill_models.features.parsing import read_column

_SAMPLE_ROWS = 1000


def infer_settings(paths: Sequence[str], settings: Settings) -> Settings:
    """Fill in `data.dates` and `data.keep_types`, and the special columns of libsvm and VW text."""
    first_path, data = list_files(paths)[0], settings.data
    file_format, has_tags = settings.input.format, True
    defaults: dict[str, Any] = {}
    if not is_pipe(first_path):
        with ByteStream(first_path, settings.input.encoding) as stream:
            file_format = detect_format(stream, settings)
            has_tags = file_format == "vw" and has_vw_tags(stream)
            if file_format not in ("libsvm", "vw"):
                with contextlib.suppress(TidemillError):  # The job reports it, when it has read what it can.
                    defaults = _infer_column_settings(stream, file_format, settings)
    if file_format in ("libsvm", "vw"):
        roles = {
            "label": "label",
            "weight": file_format == "vw" and "weight",
            "id": file_format == "vw" and has_tags and "tag",
        }
        defaults = {key: name for key, name in roles.items() if not getattr(data, key)}
    updates = {key: value for key, value in defaults.items() if value}
    return settings.model_copy(update={"data": data.model_copy(update=updates)}) if updates else settings


def _infer_column_settings(stream: ByteStream, file_format: Format, settings: Settings) -> dict[str, Any]:
    data = settings.data
    is_typed, engine = file_format in COLUMNAR_FORMATS, EngineSettings(batch_size=_SAMPLE_ROWS)
    reader = create_reader(
        stream, file_format, settings.model_copy(update={"engine": engine}), Batcher(engine), None
    )
    tables = [batch.table for batch, _ in islice(reader, 1 if is_typed or data.keep else 0)]
    normalizer = reader.normalizer or LocaleNormalizer(sample_strings(tables), None, stream, settings)
    redact_name, selector = build_sensitive_names(settings).redact_name, ColumnSelector(data)
    dates = {name: order for name, order in normalizer.date_orders.items() if redact_name(name) == name}
    types = {
        name: _infer_type(selector.get_column(table, name), is_typed)
        for name in data.keep
        for table in tables
    }
    types = {name: kind for name, kind in types.items() if kind != "text"}
    return {"dates": dates | data.dates, "keep_types": types | data.keep_types}


def _infer_type(column: pa.Array, is_typed: bool) -> str:
    """In a text format, whole numbers may be codes or be followed by fractions, so they stay text."""
    if is_typed:
        return {pa.int64(): "integer", pa.float64(): "float"}.get(column.type, "text")
    numbers, missing_mask = read_column(column, with_placeholders=True)
    numbers = numbers[~missing_mask]
    return "float" if (numbers % 1 > 0).any() and not np.isnan(numbers).any() else "text"
