"""`data.sensitive`: redaction at intake, and the roles that a sensitive column cannot have."""

import logging
from collections import defaultdict

import pyarrow as pa

from tidemill.errors import UsageError
from tidemill.schema.columns import ColumnSelector
from tidemill.settings.learning import DataSettings
from tidemill_models.features.encoder import Encoder
from tidemill_models.features.redaction import redact_column
from tidemill_models.features.sensitive_names import SensitiveNames, get_column_seed
from tidemill_models.features.tables import LIST_TYPE, build_table, coalesce_columns, get_column_key

log = logging.getLogger(__name__)


def redact_names(table: pa.RecordBatch, sensitive_names: SensitiveNames) -> pa.RecordBatch:
    """Return `table` without the keys of sensitive objects in its column names."""
    names = list(map(sensitive_names.redact_name, table.schema.names))
    if names == table.schema.names:
        return table
    groups = defaultdict(list)  # Keys that differ only in letter case get one name.
    for name, column in zip(names, table, strict=True):
        groups[name].append(column)
    return build_table(list(groups), list(map(coalesce_columns, groups.values())), table.num_rows)


def redact_map_entries(table: pa.RecordBatch, sensitive_names: SensitiveNames) -> pa.RecordBatch:
    """Return `table` with digests for the sensitive fields of Parquet maps, which are `key=value` items."""
    for index, field in enumerate(table.schema):
        if field.type != LIST_TYPE or sensitive_names.is_sensitive(field.name):
            continue
        import pyarrow.compute as pc

        key, column = get_column_key(field.name), pa.concat_arrays([table.column(index)])
        map_keys = pc.extract_regex(column.values, "^(?P<key>[^=]*)=").flatten()[0]
        candidates = map_keys.unique().drop_null().to_pylist()
        if matches := [name for name in candidates if sensitive_names.is_sensitive(f"{key}.{name}")]:
            digests = redact_column(column, get_column_seed(key), with_words=False).values
            items = pc.if_else(pc.is_in(map_keys, pa.array(matches)), digests, column.values)
            column = pa.ListArray.from_arrays(column.offsets, items, mask=column.is_null())
            table = table.set_column(index, field, column)
    return table


def redact_values(table: pa.RecordBatch, selector: ColumnSelector, encoder: Encoder) -> pa.RecordBatch:
    """Return `table` with digests in its sensitive features, and without its other sensitive columns.

    `encoder` gives the same features for both tables, so a predictor accepts either.
    """
    names, columns = [], []
    for name, column in zip(table.schema.names, table, strict=True):
        if selector.is_sensitive(name):
            if not selector.is_feature(name):
                continue
            seed = get_column_seed(get_column_key(name))
            column = redact_column(
                selector.normalizer.normalize_column(name, column), seed, with_words=encoder.may_be_text(name)
            )
        names.append(name)
        columns.append(column)
    return build_table(names, columns, table.num_rows)


def validate_sensitive_roles(data: DataSettings, stored: DataSettings | None = None) -> None:
    """Raise if `data` writes out a sensitive column. If a run's `stored` settings already did, only warn."""
    stored_conflicts = _find_conflicts(stored) if stored else []
    for conflict in _find_conflicts(data):
        if conflict not in stored_conflicts:
            raise UsageError(conflict)
        log.warning("%s A new run would refuse these settings.", conflict)


def _find_conflicts(data: DataSettings) -> list[str]:
    selector = ColumnSelector(data)
    roles = [(role, getattr(data, role)) for role in ("label", "id", "time", "weight")]
    return [
        f"data.{role} names the column {name!r}, which data.sensitive matches, and data.{role} is written "
        "to the outputs. Remove the column from one of the two settings."
        for role, name in (*roles, *(("keep", name) for name in data.keep))
        if name and selector.is_sensitive(name)
    ]
