"""Directories, lakehouse tables, container formats, copies and rotated logs."""

import gzip
import json
import shutil

import deltalake
import fastavro
import pyarrow as pa
import pyarrow.orc
import pytest

from tidemill.errors import TidemillError
from tidemill.sources.lakehouse import get_partition_values
from tidemill.sources.listing import list_files


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_hive_partitions_are_columns(replayer, orders, suffix):
    orders = orders.sort_values("shop", kind="stable")
    for shop, part in orders.groupby("shop"):
        replayer.write_file(f"table/shop={shop}/part-0.{suffix}", part.drop(columns="shop"))
    replayer.assert_same_as(replayer.replay(replayer.directory / "table"), orders)


def test_partition_values_are_decoded():
    path = "/a=1/table/at=2024-03-01 10%3A00/country=__HIVE_DEFAULT_PARTITION__/zip=007/part.csv"
    assert get_partition_values(path) == {"at": "2024-03-01 10:00", "country": None, "zip": "007"}


def test_a_delta_table_is_read_by_its_log_until_a_rewrite(replayer, orders):
    root, options = (
        replayer.directory / "delta",
        {"settings": {"data.keep": "shop"}, "out": replayer.directory / "run"},
    )
    orders["shop"] = orders.shop.replace("south", "far south/east")
    deltalake.write_deltalake(root, orders[:300], partition_by=["shop"])
    deltalake.DeltaTable(root).delete("amount > 110")
    assert replayer.replay(root, **options)["events"] == (live_count := (orders.amount[:300] <= 110).sum())
    deltalake.write_deltalake(root, orders[300:].reset_index(drop=True), mode="append")
    summary = replayer.replay(root, **options)
    assert summary["events"] == live_count + 100 and set(summary["table"]["shop"].to_pylist()) == set(
        orders.shop
    )
    assert len(list_files([root / "shop=north"])) == 2
    deltalake.DeltaTable(root).optimize.compact()
    with pytest.raises(TidemillError, match="has rewritten files"):
        replayer.replay(root, **options)


def test_a_delta_table_with_column_mapping_is_refused(replayer, orders):
    deltalake.write_deltalake(root := replayer.directory / "delta", orders)
    log_path = next(root.glob("_delta_log/*.json"))
    actions = list(map(json.loads, log_path.read_text().splitlines()))
    next(action for action in actions if "metaData" in action)["metaData"]["configuration"] = {
        "delta.columnMapping.mode": "name"
    }
    log_path.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(TidemillError, match=r"(?i)column.?mapping"):
        replayer.replay(root)


@pytest.mark.parametrize(
    ("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")]
)
def test_other_table_formats_are_refused_by_name(replayer, orders, marker, name):
    replayer.write_file("lake/table/data/part.parquet", orders)
    replayer.write_file(f"lake/table/{marker}", "{}")
    with pytest.raises(TidemillError, match=name):
        replayer.replay(replayer.directory / "lake")


def write_container(path, frame):
    table = pa.Table.from_pandas(frame, preserve_index=False)
    if path.suffix == ".avro":
        fields = [
            {"name": name, "type": kind}
            for name, kind in zip(frame, ("double", "string", "int"), strict=True)
        ]
        with path.open("wb") as file:
            fastavro.writer(
                file, {"type": "record", "name": "Order", "fields": fields}, table.to_pylist(), "snappy"
            )
    elif path.suffix == ".orc":
        pyarrow.orc.write_table(table, path)
    else:
        with (pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream)(
            path, table.schema
        ) as writer:
            writer.write_table(table, 70)


@pytest.mark.parametrize("suffix", ["arrow", "arrows", "avro", "orc"])
def test_container_formats_are_read_resumed_and_checked(replayer, orders, suffix):
    write_container(path := replayer.directory / f"orders.{suffix}", orders)
    replayer.assert_same_as(replayer.replay(path, out=(directory := replayer.directory / "run")), orders)
    assert replayer.replay(path, out=directory)["events"] == len(orders)
    replayer.assert_same_as(replayer.replay_content("unnamed", gzip.compress(path.read_bytes())), orders)
    with pytest.raises(TidemillError, match=r"corrupt|not valid Avro"):
        replayer.replay_content(f"cut.{suffix}", path.read_bytes()[:1001])


def test_backups_sidecars_and_copies_are_skipped_and_named(replayer, orders, caplog):
    path = replayer.write_file("logs/a.jsonl", orders)
    for name in ("a.jsonl.bak", "a.jsonl.metadata", "a (1).jsonl"):
        shutil.copy(path, path.with_name(name))
    replayer.write_file("logs/a.jsonl.gz", gzip.compress(path.read_bytes()[:500]))
    replayer.write_file("logs/manifest.json", '{"entries": []}')
    assert replayer.replay(path.parent)["events"] == len(orders)
    assert all(name in caplog.text for name in ("a.jsonl.bak", "a.jsonl.metadata", "a.jsonl.gz", "manifest"))
    other = replayer.write_file("logs/a.jsonl.gz", gzip.compress(b'{"y": 1}\n'))
    assert list_files([other, path]) == [str(other), str(path)]


@pytest.mark.parametrize("names", [["app.log.1", "app.log"], ["app.log", "app.log.1"], ["."]])
def test_a_rotated_log_continues_by_its_content(replayer, orders, names):
    lines = orders.reset_index().to_json(orient="records", lines=True).splitlines(keepends=True)
    logs, options = replayer.directory / "logs", {"out": replayer.directory / "run"}
    replayer.replay(replayer.write_file("logs/app.log", "".join(lines[:50])), {"data.id": "index"}, **options)
    for start in (100, 200, 300):
        replayer.write_file("logs/app.log.1", "".join(lines[start - 100 : start]))
        replayer.write_file("logs/app.log", "".join(lines[start : start + 50]))
        summary = replayer.replay([logs / name for name in names], **options)
    assert sorted(map(int, summary["table"]["id"].to_pylist())) == list(range(350))


def test_rotated_logs_are_listed_oldest_first(replayer):
    names = [
        "app.log.10.gz",
        "app.log.2",
        "app.log.1",
        "app.log",
        "b.log-20240101",
        "b.log-20240102",
        "b.log",
    ]
    paths = [str(replayer.write_file(f"logs/{name}", name)) for name in names]
    assert list_files([replayer.directory / "logs"]) == paths


def test_a_last_field_that_is_completed_later_is_reported(replayer):
    options = {"out": replayer.directory / "run"}
    replayer.replay_content("events.csv", "y,amount\n0,5\n1,12", **options)
    summary = replayer.replay_content("events.csv", "y,amount\n0,5\n1,12345\n0,7\n", **options)
    assert list(summary["rejected_by_reason"]) == [
        "this line grew after its first part was read as a whole record"
    ]
