"""Tables that are directories: Hive partitions, Delta Lake, and the formats that are refused."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from tidemill.errors import TidemillError, UsageError
from tidemill.sources.stream import is_pipe
from tidemill.steps import Batch
from tidemill_models.features.tables import build_table, get_column_key

DELTA_LOG = "_delta_log"
_UNSUPPORTED_TABLES = {
    "metadata/*.metadata.json*": "an Apache Iceberg",
    ".hoodie": "an Apache Hudi",
    "snapshot/snapshot-*": "an Apache Paimon",
    "_versions/*.manifest": "a Lance",
    "delete_delta_*": "a Hive ACID",
}
_REMEDY = "Export it to Parquet first."


def get_partition_values(path: str) -> dict[str, str | None]:
    """Return the values of the directories such as `country=FR` that directly contain the file `path`."""
    parents = reversed(Path(path).absolute().parent.parts)
    if not (segments := list(takewhile(lambda part: "=" in part[1:], parents))[::-1]):
        return {}
    import pyarrow.dataset

    names = list(dict.fromkeys(unquote(segment.partition("=")[0]) for segment in segments))
    partitioning = pyarrow.dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    values: dict[str, str | None] = pyarrow.dataset.get_partition_keys(
        partitioning.parse("/".join([*segments, ""]))
    )
    return dict.fromkeys(names) | values


class PartitionColumns:
    """The constant columns that the directories of the file `path` give its records."""

    def __init__(self, path: str) -> None:
        self._values = {} if is_pipe(path) else get_partition_values(path)

    def add_to(self, batch: Batch) -> Batch:
        """Return `batch` with the columns that it does not have itself."""
        if not self._values:
            return batch
        table, keys = batch.table, set(map(get_column_key, batch.table.schema.names))
        names = [name for name in self._values if get_column_key(name) not in keys]
        columns = [pa.repeat(pa.scalar(self._values[name], pa.string()), table.num_rows) for name in names]
        return replace(
            batch,
            table=build_table([*table.schema.names, *names], [*table.columns, *columns], table.num_rows),
        )


def refuse_unsupported_table(directory: Path) -> None:
    """Raise if `directory` is a table whose data files include deleted or uncommitted rows."""
    for pattern, description in _UNSUPPORTED_TABLES.items():
        if any(directory.glob(pattern)):
            raise TidemillError(f"{directory} is {description} table, which tidemill cannot read. {_REMEDY}")


def find_delta_table(path: Path) -> Path | None:
    """Return the root of the Delta table that is, or contains, `path`."""
    resolved = path.resolve()
    return next((root for root in (resolved, *resolved.parents) if (root / DELTA_LOG).is_dir()), None)


def list_delta_files(root: Path, directory: Path) -> list[Path]:
    """Return the live files under `directory` of the Delta table at `root`, in the order of their writing."""
    try:
        import deltalake
    except ImportError:
        raise UsageError(
            f"{root} is a Delta table, which needs the delta extra: pip install '.[delta]'."
        ) from None
    try:
        table = deltalake.DeltaTable(root)
        actions = pa.table(table.get_add_actions(flatten=True)).to_pylist()
        has_vectors = "deletionVectors" in (table.protocol().reader_features or ())
        has_vectors = has_vectors and pa.table(table.deletion_vectors()).num_rows > 0
    except deltalake.exceptions.DeltaError as error:
        raise TidemillError(f"Cannot read the Delta table {root}: {error}") from None
    metadata = table.metadata()
    actions.sort(key=lambda action: (action["modification_time"], action["path"]))
    paths = [root.resolve() / unquote(action["path"]) for action in actions]
    unsupported = {
        "deletion vectors": has_vectors,
        "column mapping": metadata.configuration.get("delta.columnMapping.mode", "none") != "none",
        "files outside its partition directories": not all(
            path.is_file() and set(metadata.partition_columns) <= set(get_partition_values(str(path)))
            for path in paths
        ),
    }
    for feature in filter(unsupported.get, unsupported):
        raise TidemillError(f"The Delta table {root} has {feature}, which tidemill cannot read. {_REMEDY}")
    return [path for path in paths if path.is_relative_to(directory.resolve())]


def refuse_rewritten_table(read_paths: Sequence[str], paths: Sequence[str]) -> None:
    """Raise if a Delta table in `paths` has replaced one of `read_paths`, since its rows would repeat."""
    directories = {Path(path).parent for path in set(read_paths).difference(paths)}
    for root in {find_delta_table(directory) for directory in directories} - {None}:
        assert root is not None
        if any(Path(path).is_relative_to(root) for path in paths):
            live_paths = set(map(str, list_delta_files(root, root)))
            if any(Path(path).is_relative_to(root) and path not in live_paths for path in read_paths):
                raise TidemillError(
                    f"The Delta table {root} has rewritten files that this run had read, by a compaction, an "
                    "update or a delete, so their rows would be learned again. Start a new run with --out."
                )
