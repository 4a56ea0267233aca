"""The stateful encoder from canonical tables to hashed sparse rows, and the merging of shards' encoders."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tidemill_models.features import eviction, names
from tidemill_models.features.columns import (
    COLUMN,
    SCALE_FIELDS,
    SENSITIVE_EXACT,
    convert_columns,
    create_column,
)
from tidemill_models.features.dictionaries import DictionaryHasher
from tidemill_models.features.encoding import EncodingPlan, create_scratch, encode_rows, reserve_rows
from tidemill_models.features.eviction import EVICTION_INTERVAL, MAX_COLUMNS
from tidemill_models.features.options import EncoderOptions
from tidemill_models.features.parsing import BUFFERS, NO_BUFFERS, get_buffers
from tidemill_models.features.pooling import Rescaling, compute_rescaling, pool_moments
from tidemill_models.features.rows import ColumnValues, FeatureArena, Kind, SparseRows
from tidemill_models.features.sensitive_names import SensitiveNames, get_column_seed
from tidemill_models.features.tables import (
    LIST_SUFFIX,
    cast_to_string,
    coalesce_columns,
    get_column_key,
    slice_rows,
)
from tidemill_models.types import I64, State

_MAX_UNUSED_CELLS = 1 << 17
_SPARSE_SUFFIX = "{}"


class EncodedBatch(NamedTuple):
    rows: SparseRows
    column_values: ColumnValues
    feature_ranges: I64
    """If traced, the features that each column gave each row, as ranges of shape (columns, rows, 2)."""


class Encoder:
    """Tracks each column's kind and scale. A row's features depend only on it and on earlier rows."""

    def __init__(self, options: EncoderOptions, *, records_names: bool = True) -> None:
        self.options, self._records_names = options, records_names
        self._sensitive_names = SensitiveNames(options.sensitive, options.configured)
        self.position = self.dropped_cell_count = 0
        self.layout_version = 0
        """Incremented when an eviction changes the column indices."""
        self.column_names: list[str] = []
        self.columns: Any = np.zeros(0, COLUMN)
        self.feature_names = names.create_name_table() if records_names else np.zeros(0, names.NAME)
        self._dictionaries = DictionaryHasher()
        self._frozen_cache: tuple[pa.RecordBatch, tuple[int, int], EncodedBatch] | None = None
        self._order_cache: tuple[tuple[object, ...], tuple[I64, I64, I64]] | None = None
        self._identities: list[str] = []
        self._indices: dict[str, int] = {}
        self._schema_cache: tuple[pa.Schema, list[int | None]] | None = None

    def count_slice_rows(self, table: pa.RecordBatch) -> int:
        """Return how many leading rows of `table` one call to `encode` may learn.

        A slice ends at the next eviction, or before much memory is reserved for absent columns whose missing
        indicators have expired, as those of one very wide row do.
        """
        row_count = table.num_rows
        if self._may_fill(table.schema):
            row_count = min(row_count, EVICTION_INTERVAL - self.position % EVICTION_INTERVAL)
        if (len(self.columns) - table.num_columns) * row_count > _MAX_UNUSED_CELLS:
            lifetimes = self._get_indicator_lifetimes()
            lifetimes[[index for index in self._resolve_schema(table.schema) if index is not None]] = 0
            lifetimes = lifetimes[lifetimes > 0]
            while np.maximum(row_count - lifetimes, 0).sum() > _MAX_UNUSED_CELLS:
                row_count //= 2
        return int(row_count)

    def iter_learned_rows(self, table: pa.RecordBatch) -> Iterator[SparseRows]:
        """Encode and learn all of `table`, in one or more slices."""
        while (row_count := self.count_slice_rows(table)) < table.num_rows:
            yield self.encode(slice_rows(table, 0, row_count)).rows
            table = slice_rows(table, row_count, table.num_rows)
        yield self.encode(table).rows

    def encode(
        self,
        table: pa.RecordBatch,
        *,
        learn: bool = True,
        trace: bool = False,
        arena: FeatureArena | None = None,
    ) -> EncodedBatch:
        """Encode a canonical `table`. `trace` fills `feature_ranges`, and `arena` holds the features.

        Only `learn` updates the encoder, and then `table` should have at most `count_slice_rows` rows.
        """
        if learn:
            self._admit_columns(table)
        keep_alive: list[pa.Array] = []
        plan = self.build_plan(self._get_buffers(table, learn, keep_alive), trace=trace)
        starts = np.zeros(table.num_rows, np.int64)
        size = reserve_rows(plan, self.columns, starts)
        rows = (arena or FeatureArena()).allocate_rows(starts, size)
        shape = len(plan.column_indices), table.num_rows
        tokens, numbers = (
            np.empty(shape, np.uint32),
            np.empty((plan.number_indices.max(initial=0) + 1, table.num_rows)),
        )
        ranges = np.empty((plan.range_indices.max(initial=-1) + 1, table.num_rows, 2), np.int64)
        outputs = *rows[1:], tokens, numbers, ranges, create_scratch()
        encode_rows(plan, self.columns, self.feature_names, self.position, learn, *outputs)
        if learn:
            self.position += table.num_rows
        return EncodedBatch(
            rows, ColumnValues(plan.column_indices, tokens, numbers, plan.number_indices), ranges
        )

    def encode_frozen(self, table: pa.RecordBatch) -> EncodedBatch:
        """Like `encode` with no learning. The stages of a blended model share the last table's result."""
        key, cached = (self.position, self.layout_version), self._frozen_cache
        if not cached or cached[0] is not table or cached[1] != key:
            cached = self._frozen_cache = table, key, self.encode(table, learn=False)
        return cached[2]

    def build_plan(self, buffers: dict[int, tuple[int, ...]], *, trace: bool = False) -> EncodingPlan:
        """Plan the columns in `buffers`, keyed by index, and absent ones that may need a missing indicator.

        They are sorted by name: float sums depend on order, and the input's column order must not matter.
        """
        planned = tuple(buffers)
        if len(planned) < len(self.columns):
            planned = tuple({*planned, *np.flatnonzero(self._get_indicator_lifetimes() > 0).tolist()})
        key, cached = (planned, trace, self.layout_version), self._order_cache
        if not cached or cached[0] != key:
            cached = self._order_cache = key, self._order_columns(planned, trace)
        indices, range_indices, crosses = cached[1]
        layout = np.array([buffers.get(index, NO_BUFFERS) for index in indices.tolist()], BUFFERS)
        may_be_number = (self.columns["kind"] == Kind.NUMBER) | (self.columns["inference_remaining"] > 0)
        number_indices = np.maximum(np.cumsum(may_be_number[indices]) - 1, 0)
        return EncodingPlan(layout, indices, range_indices, number_indices, crosses, self.options.additive)

    def get_column_index(self, name: str, *, sparse: bool = False, register: bool = True) -> int | None:
        """Return the index of `name` in `column_names`, or None. `register` adds it, up to `MAX_COLUMNS`."""
        name = self._sensitive_names.redact_name(name)
        key, suffix = _split_identity(name, sparse)
        if key + suffix not in self._indices and register and len(self.column_names) < MAX_COLUMNS:
            self._register_column(name.strip(), key, suffix)
        return self._indices.get(key + suffix)

    def may_be_text(self, name: str) -> bool:
        """Whether the scalar column `name` is text, or may still be inferred to be."""
        index = self.get_column_index(name, register=False)
        column = None if index is None else self.columns[index]
        return column is None or bool(column["inference_remaining"] or column["kind"] == Kind.TEXT)

    def get_column_kinds(self) -> dict[str, str]:
        """Return each column's kind, by column name."""
        kinds = (Kind(kind).name.lower() for kind in self.columns["kind"].tolist())
        return dict(zip(self.column_names, kinds, strict=True))

    def get_category_name(self, token: int) -> str | None:
        """Return the text of the category `token`, or None if the name table lacks it."""
        entry = names.find_entry(self.feature_names, token)
        return None if entry is None else names.get_entry_text(entry)

    def get_column_state(self) -> State:
        """Return the part of the state that shards exchange at each merge."""
        counts = {"position": self.position, "dropped_cells": self.dropped_cell_count}
        return counts | {"names": list(self.column_names), "columns": self.columns.copy()}

    def get_state(self) -> State:
        entries = names.get_entries(self.feature_names)
        return self.get_column_state() | {"identities": list(self._identities), "feature_names": entries}

    def set_state(self, state: State) -> None:
        self.position, self.dropped_cell_count = state["position"], state["dropped_cells"]
        self.column_names, self._identities = list(state["names"]), list(state["identities"])
        self.columns = convert_columns(state["columns"])
        if self._records_names:
            self.feature_names = names.build_name_table(state["feature_names"].astype(names.NAME))
        if self.options.sensitive:
            self._redact_stored_columns()
        self._indices = {identity: index for index, identity in enumerate(self._identities)}
        self._schema_cache = None
        self.layout_version += 1

    def restore_scales(self, state: State) -> None:
        """Restore the numeric scales from an earlier `state`, to match the weights saved with it."""
        self._frozen_cache = None
        for identity, column in zip(state["identities"], convert_columns(state["columns"]), strict=True):
            if identity in self._indices:
                self.columns[SCALE_FIELDS][self._indices[identity]] = column[SCALE_FIELDS]

    def merge_columns(self, shard_states: Sequence[State]) -> list[Rescaling]:
        """Pool the columns of `shard_states` into this encoder, and return each shard's change of scale."""
        self._admit_shard_columns(shard_states)
        shard_indices = [self._map_columns(state) for state in shard_states]
        shards = np.zeros((len(shard_states), len(self.columns)), COLUMN)
        for shard, indices, state in zip(shards, shard_indices, shard_states, strict=True):
            shard[indices[indices >= 0]] = convert_columns(state["columns"])[indices >= 0]
        positions, counts = np.array([state["position"] for state in shard_states]), shards["present_count"]
        pooled = shards[counts.argmax(axis=0), np.arange(shards.shape[1])]
        pool_moments(pooled, shards)
        self.position = int(positions.sum())
        self.dropped_cell_count = sum(state["dropped_cells"] for state in shard_states)
        for field in ("present_count", "type_mismatches"):
            pooled[field] = shards[field].sum(axis=0)
        pooled["first_row"] = np.where(counts > 0, shards["first_row"], positions[:, None]).sum(axis=0)
        self.columns[pooled["seed"] != 0] = pooled[pooled["seed"] != 0]
        return [compute_rescaling(*pair, pooled) for pair in zip(shards, positions, strict=True)]

    def set_merged_columns(self, state: State) -> None:
        """Copy the kinds and scales of the merged `state`. Presence counts and epoch sums stay local."""
        indices = self._map_columns(state)
        merged, indices = convert_columns(state["columns"])[indices >= 0], indices[indices >= 0]
        local, has_scale = self.columns[indices], merged["count"] > 0
        # The epoch sums are centred on the mean, which is about to change.
        shift = np.where(has_scale, merged["mean"] - local["mean"], 0)
        local["epoch_squares"] += shift * (local["epoch_count"] * shift - 2 * local["epoch_sum"])
        local["epoch_sum"] -= local["epoch_count"] * shift
        for field in ("kind", "inference_remaining", "type_counts", "first_word", "vector_length"):
            local[field] = merged[field]
        for field in ("count", "mean", "std", "inverse_std", "mean_exponent", "min_knot", "knot_shift"):
            local[field][has_scale] = merged[field][has_scale]
        self.columns[indices] = local

    def merge_feature_names(self, shard_states: Sequence[State]) -> None:
        """Replace the name table with the union of those in `shard_states`."""
        parts = []
        for state in shard_states:
            entries = state["feature_names"].astype(names.NAME)
            entries["column"] = self._map_columns(state)[entries["column"]]
            parts.append(entries[entries["column"] >= 0])
        self.feature_names = names.build_name_table(np.concatenate(parts))

    def _redact_stored_columns(self) -> None:
        """Format 1 stored the keys of sensitive objects, and matched only top-level names."""
        for index, name in enumerate(self.column_names):
            if self._sensitive_names.is_sensitive(name):
                redacted, suffix = self._sensitive_names.redact_name(name), self._identities[index]
                suffix = suffix.removeprefix(get_column_key(name))
                self.column_names[index], self._identities[index] = (
                    redacted,
                    get_column_key(redacted) + suffix,
                )
                self.columns["sensitive"][index] = self.columns["sensitive"][index] or SENSITIVE_EXACT
        if len(self.columns):
            self.feature_names[self.columns["sensitive"][self.feature_names["column"]] > 0] = 0

    def _map_columns(self, state: State) -> I64:
        """Return this encoder's index for each column of `state`, or -1 beyond `MAX_COLUMNS`."""
        columns = zip(state["names"], state["columns"]["kind"].tolist(), strict=True)
        indices = (self.get_column_index(name, sparse=kind == Kind.SPARSE) for name, kind in columns)
        return np.array([-1 if index is None else index for index in indices], np.int64)

    def _get_buffers(self, table: pa.RecordBatch, learn: bool, keep_alive: list[pa.Array]) -> dict[int, Any]:
        indices = self._resolve_schema(table.schema)
        is_fixed, kinds = self.columns["inference_remaining"] == 0, self.columns["kind"]
        is_number = (is_fixed & (kinds == Kind.NUMBER)).tolist()
        is_category = is_fixed & (kinds == Kind.CATEGORY) & (self.columns["sensitive"] == 0)
        category_seeds = np.where(is_category, self.columns["seed"], -1).tolist()
        buffers: dict[int, tuple[int, ...]] = {}
        lists: dict[int, pa.Array] = {}
        self._dictionaries.start_table()
        for index, column in zip(indices, table.columns, strict=True):
            if index is None:
                continue
            if index in buffers:  # Several names have this key: each row takes the first non-null value.
                column = coalesce_columns(
                    [table.column(i) for i, other in enumerate(indices) if other == index]
                )
            if isinstance(column, pa.DictionaryArray):
                if category_seeds[index] >= 0:
                    buffers[index] = self._dictionaries.get_buffers(column, category_seeds[index], keep_alive)
                    continue
                column = column.dictionary_decode()
            if isinstance(column, pa.ListArray):
                lists[index] = column
            elif not is_number[index]:  # Until then, a number may be a category and must hash as its text.
                column = cast_to_string(column)
            buffers[index] = get_buffers(column, keep_alive)
        for index, column in lists.items() if learn else ():
            eviction.count_list_values(self.columns[index], column, self.position)
        return buffers

    def _get_indicator_lifetimes(self) -> I64:
        """Return, for each column, the rows for which it keeps its missing indicator if it stays absent."""
        counts = self.columns["present_count"]
        lifetimes = counts * 4 + self.columns["first_row"] - self.position
        return np.where((counts > 0) & (self.columns["mostly_missing"] == 0), lifetimes, 0)

    def _resolve_schema(self, schema: pa.Schema) -> list[int | None]:
        """Return the index of each field of `schema`, or None if it is not registered."""
        if self._schema_cache and self._schema_cache[0].equals(schema):
            return self._schema_cache[1]
        indices = [self._get_field_index(field, register=False) for field in schema]
        if None not in indices:
            self._schema_cache = schema, indices
        return indices

    def _get_field_index(self, field: pa.Field, *, register: bool) -> int | None:
        return self.get_column_index(field.name, sparse=pa.types.is_map(field.type), register=register)

    def _may_fill(self, schema: pa.Schema) -> bool:
        free_count = MAX_COLUMNS - len(self.columns)
        return len(schema) >= free_count and self._resolve_schema(schema).count(None) >= free_count

    def _admit_columns(self, table: pa.RecordBatch) -> None:
        """Register the new columns of `table`. If they may not fit, do so in order of their first values."""
        schema = table.schema
        if not self._may_fill(schema):
            if None in self._resolve_schema(schema):
                for field in schema:
                    self._get_field_index(field, register=True)
            return
        # Which columns without a value are registered depends on the batch size, so they take no capacity.
        self._remove_columns(np.flatnonzero(self.columns["present_count"] == 0))
        if len(self.columns) == MAX_COLUMNS and self.position % EVICTION_INTERVAL == 0:
            self._remove_columns(
                eviction.select_evicted_columns(self.columns, self._identities, self.position)
            )
        candidates = []
        for field, column, index in zip(schema, table, self._resolve_schema(schema), strict=True):
            if index is None and len(rows := eviction.find_value_rows(column)):
                identity = _split_identity(field.name, pa.types.is_map(field.type))
                candidates.append(((int(rows[0]), identity), field, len(rows)))
        for _, field, value_count in sorted(candidates, key=lambda candidate: candidate[0]):
            if self._get_field_index(field, register=True) is None:
                self.dropped_cell_count += value_count

    def _admit_shard_columns(self, shard_states: Sequence[State]) -> None:
        """If the columns of `shard_states` may not fit, register only those with the most values."""
        if len(self.columns) + sum(len(state["names"]) for state in shard_states) <= MAX_COLUMNS:
            return
        counts, fields = Counter(dict.fromkeys(self._identities, 0)), {}
        for state in shard_states:
            records = convert_columns(state["columns"])[["kind", "present_count"]].tolist()
            for name, (kind, count) in zip(state["names"], records, strict=True):
                identity = "".join(_split_identity(name, kind == Kind.SPARSE))
                counts[identity] += count
                fields[identity] = name, kind == Kind.SPARSE
        retained = dict(counts.most_common(MAX_COLUMNS))
        self._remove_columns(np.flatnonzero([identity not in retained for identity in self._identities]))
        for name, is_sparse in (field for identity, field in fields.items() if identity in retained):
            self.get_column_index(name, sparse=is_sparse)

    def _remove_columns(self, indices: I64) -> None:
        """Remove the columns at `indices` and their feature names. Their hashed weights stay."""
        if not len(indices):
            return
        retained = np.delete(np.arange(len(self.columns)), indices)
        new_indices = np.full(len(self.columns), -1)
        new_indices[retained] = np.arange(len(retained))
        names.remap_columns(self.feature_names, new_indices)
        self.column_names = [self.column_names[index] for index in retained.tolist()]
        self._identities = [self._identities[index] for index in retained.tolist()]
        self._indices = {identity: index for index, identity in enumerate(self._identities)}
        self.columns, self._schema_cache = self.columns.take(retained), None
        self.layout_version += 1

    def _register_column(self, name: str, key: str, suffix: str) -> None:
        kind = {LIST_SUFFIX: Kind.LIST, _SPARSE_SUFFIX: Kind.SPARSE}.get(suffix)
        index = self._indices[key + suffix] = len(self.column_names)
        self.column_names.append(name)
        self._identities.append(key + suffix)
        storage = self.columns.base
        if storage is None or len(storage) <= index:
            storage = np.concatenate([self.columns, np.zeros(index + 2, COLUMN)])
        is_sensitive = self._sensitive_names.is_sensitive(key)
        storage[index] = create_column(get_column_seed(key), kind, self.options.get_kind(key), is_sensitive)
        self.columns = storage[: index + 1]

    def _order_columns(self, planned: Sequence[int], trace: bool) -> tuple[I64, I64, I64]:
        """Return the `column_indices`, `range_indices` and `crosses` of a plan."""
        indices = np.array(sorted(planned, key=self._identities.__getitem__), np.int64)
        crosses, trace_mask = self._find_crosses(indices), np.full(len(indices), trace)
        trace_mask[crosses] = True
        return indices, np.where(trace_mask, np.cumsum(trace_mask) - 1, -1), crosses

    def _find_crosses(self, indices: I64) -> I64:
        """Return the crossed pairs, as indices into `indices`, with shape (pairs, 2)."""
        by_key = defaultdict(list)
        if self.options.crosses:
            for plan_index, column_index in enumerate(indices):
                by_key[get_column_key(self.column_names[column_index])].append(plan_index)
        pairs = [
            pair for left, right in self.options.crosses for pair in product(by_key[left], by_key[right])
        ]
        return np.array(pairs, np.int64).reshape(-1, 2)


def _split_identity(name: str, is_sparse: bool) -> tuple[str, str]:
    """Return the key of column `name`, and the suffix that marks a list or a map."""
    return get_column_key(name), _SPARSE_SUFFIX if is_sparse else LIST_SUFFIX * name.endswith(LIST_SUFFIX)
