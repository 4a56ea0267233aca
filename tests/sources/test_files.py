import bz2
import gzip
import io
import json
import lzma
import os
import sys
import threading
import zipfile

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.sources.reading import read_files
from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.sources.files import FileSource
from tidemill.sources.stream import ByteStream


def make_rows(start, stop):
    return [{"n": str(number), "text": f"row\n{number}"} for number in range(start, stop)]


def to_csv(rows):
    return ("n,text\n" + "".join(f'{row["n"]},"{row["text"]}"\n' for row in rows)).encode()


def to_parquet(rows):
    output = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), output, row_group_size=10)
    return output.getvalue()


def to_zip(*members):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, member in enumerate(members):
            archive.writestr(str(number), member)
    return output.getvalue()


SERIALIZERS = {
    "csv": to_csv,
    "lines": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "array": lambda rows: json.dumps(rows, indent=1).encode(),
    "parquet": to_parquet,
    "utf-16": lambda rows: to_csv(rows).decode().encode("utf-16"),
    "gzip": lambda rows: gzip.compress(to_csv(rows)),
    "bzip2": lambda rows: bz2.compress(to_csv(rows)),
    "xz": lambda rows: lzma.compress(to_csv(rows)),
    "zstd": lambda rows: pa.compress(to_csv(rows), "zstd", asbytes=True),
    "lz4": lambda rows: pa.compress(to_csv(rows), "lz4", asbytes=True),
    "zip": lambda rows: to_zip(to_csv(rows)),
}


@pytest.fixture
def write_stdin(monkeypatch):
    """Pipes bytes to standard input, and returns the write end unless `close` is set."""
    pipe_files = []

    def write(content, close=True):
        read_fd, write_fd = os.pipe()
        pipe_files.extend([os.fdopen(read_fd), os.fdopen(write_fd, "wb", buffering=0)])
        monkeypatch.setattr(sys, "stdin", pipe_files[-2])
        pipe_files[-1].write(content)
        return pipe_files[-1].close() if close else pipe_files[-1]

    yield write
    for file in pipe_files:
        file.close()


@pytest.mark.parametrize("file_format", SERIALIZERS)
def test_every_position_resumes_after_its_batch(write_file, file_format):
    paths = [
        write_file(SERIALIZERS[file_format](make_rows(0, 25)), "a"),
        write_file(SERIALIZERS[file_format](make_rows(25, 40)), "b"),
    ]
    expected = read_files(paths, engine={"batch_size": 7})
    assert expected.rows == make_rows(0, 40)
    assert max(expected.counts) <= 7
    for position in expected.positions:
        resumed, record_count = read_files(paths, position), position["records"]
        assert (resumed.rows, resumed.lines) == (expected.rows[record_count:], expected.lines[record_count:])


@pytest.mark.parametrize("file_format", SERIALIZERS)
def test_resume_reads_appended_records_and_new_files(write_file, file_format):
    write = SERIALIZERS[file_format]
    position = read_files(
        [write_file(write(make_rows(0, 20)), "b"), write_file(write(make_rows(50, 60)), "c")]
    ).positions[-1]
    paths = [write_file(write(make_rows(40, 50)), "a"), write_file(write(make_rows(0, 30)), "b")]
    assert read_files([*paths, paths[0].with_name("c")], position).rows == make_rows(40, 50) + make_rows(
        20, 30
    )


@pytest.mark.parametrize("file_format", SERIALIZERS)
def test_replaced_or_truncated_file_raises(write_file, file_format):
    rows = make_rows(10, 40)
    position = read_files(write_file(SERIALIZERS[file_format](rows), "a")).positions[-1]
    with pytest.raises(TidemillError, match="replaced"):
        read_files(
            write_file(SERIALIZERS[file_format]([*rows[:15], *make_rows(70, 71), *rows[16:]]), "a"), position
        )
    with pytest.raises(TidemillError, match="truncated"):
        read_files(write_file(SERIALIZERS[file_format](rows[:2]), "a"), position)


def test_large_file_is_verified_only_if_its_stat_signature_changed(write_file, monkeypatch):
    content = b"n,text\n" + (b"1," + b"x" * 1000 + b"\n") * 5000
    path = write_file(content)
    position = read_files(path, engine={"batch_size": 100}).positions[-2]
    sizes, read_chunk = [], ByteStream._read_chunk
    with monkeypatch.context() as patch:
        patch.setattr(
            ByteStream, "_read_chunk", lambda *args: sizes.append(len(data := read_chunk(*args))) or data
        )
        assert len(read_files(path, position).rows) == 5000 - position["records"]
    assert sum(sizes) < len(content) / 2
    with pytest.raises(TidemillError, match="edited"):
        read_files(write_file(content[:2_000_000] + b"y" + content[2_000_001:]), position)


def test_rotated_log_is_not_read_twice(write_file):
    position = read_files(write_file(to_csv(make_rows(0, 5)), "log")).positions[-1]
    paths = [
        write_file(gzip.compress(to_csv(make_rows(0, 7))), "log.1.gz"),
        write_file(to_csv(make_rows(7, 9)), "log"),
    ]
    assert read_files(paths, position).rows == make_rows(5, 9)


def test_path_listed_twice_is_read_twice(write_file):
    path = write_file(to_csv(make_rows(0, 3)))
    assert read_files([path, path], read_files(path).positions[-1]).rows == make_rows(0, 3)


def test_partial_line_is_read_once_complete(write_file):
    first = read_files(write_file('{"n":1}\n{"n":', "a.jsonl"))
    assert "cut off" in first.rejected[0][1]
    assert read_files(write_file('{"n":1}\n{"n":', "a.jsonl"), first.positions[-1]).counts == []
    resumed = read_files(write_file('{"n":1}\n{"n":2}\n{"n":3}\n', "a.jsonl"), first.positions[-1])
    assert (resumed.get_column("n"), resumed.lines, resumed.rejected) == (["2", "3"], [2, 3], [])


def test_unterminated_final_line_is_never_read_twice(write_file):
    position = read_files(write_file("a,b\n1,2\n3,4")).positions[-1]
    terminated = read_files(write_file("a,b\n1,2\n3,4\n5,6\n"), position)
    assert (terminated.get_column("a"), terminated.rejected) == (["5"], [])
    extended = read_files(write_file("a,b\n1,2\n3,45\n5,6\n"), position)
    assert extended.get_column("a") == ["5"]
    assert [(line, original) for line, _, original in extended.rejected] == [(3, "3,45")]


def test_truncated_gzip_raises_and_resumes_when_complete(write_file):
    compressed = gzip.compress(b"n,text\n" + b"".join(b"%d,%s\n" % (n, b"x" * 500) for n in range(12_000)))
    path, positions = write_file(compressed[:-2000], "a.csv.gz"), []
    with pytest.raises(TidemillError, match="truncated or corrupt"):
        for _, position in FileSource([str(path)], Settings()):
            positions.append(position)
    resumed = read_files(write_file(compressed, "a.csv.gz"), positions[-1])
    assert resumed.get_column("n") == list(map(str, range(positions[-1]["records"], 12_000)))


def test_batches_end_where_a_snapshot_is_due(write_file):
    paths = [write_file(to_csv(make_rows(0, 7)), "a"), write_file(to_parquet(make_rows(7, 30)), "b")]
    result = read_files(paths, engine={"snapshot_every": 4})
    assert set(range(4, 30, 4)) <= {position["records"] for position in result.positions}


def test_directory_is_read_in_natural_order_without_non_data_files(write_file, tmp_path):
    write_file(to_csv(make_rows(2, 4)), "part-10.csv")
    write_file(to_parquet(make_rows(0, 2)), "part-9.parquet")
    write_file(to_csv(make_rows(4, 6)), "sub/part-0")
    for name in ("_SUCCESS", ".part-9.crc", "notes.md", "README"):
        write_file("other\nthings\n", name)
    write_file("", "empty.csv")
    assert read_files(tmp_path).rows == make_rows(0, 6)
    source = FileSource([str(tmp_path)], Settings())
    fractions = [source.get_fraction() for _ in source]
    assert 0 < fractions[0] < fractions[1] < fractions[2] <= source.get_fraction() == 1


@pytest.mark.parametrize("file_format", ["csv", "lines", "array", "gzip", "xz", "parquet"])
def test_standard_input_resumes_the_same_stream_and_reads_a_different_one_entirely(write_stdin, file_format):
    write_stdin(SERIALIZERS[file_format](make_rows(0, 10)))
    position = read_files("-", engine={"batch_size": 5}).positions[0]
    write_stdin(SERIALIZERS[file_format](make_rows(0, 10)))
    assert read_files("-", position).rows == make_rows(5, 10)
    write_stdin(SERIALIZERS[file_format](make_rows(10, 20)))
    assert read_files("-", position).rows == make_rows(10, 20)


def test_slow_pipe_yields_records_before_eof(write_stdin):
    writer = write_stdin(SERIALIZERS["lines"](make_rows(0, 30)), close=False)
    watchdog = threading.Timer(60, writer.close)
    watchdog.start()
    source = FileSource(["-"], Settings())
    batches = iter(source)
    first = next(batches)[0]
    writer.write(SERIALIZERS["lines"](make_rows(30, 32)))
    second = next(batches)[0]
    watchdog.cancel()
    assert (first.record_count, second.record_count, writer.closed, source.get_fraction()) == (
        30,
        2,
        False,
        None,
    )


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (to_parquet(make_rows(0, 5))[:-20], "a.parquet", "truncated or corrupt"),
        (gzip.compress(to_csv(make_rows(0, 5)))[:-12], "a.csv.gz", "truncated or corrupt"),
        (to_zip(b"a", b"b"), "a.xlsx", "workbook"),
        (b"Obj\x01....", "a.avro", "not valid Avro"),
    ],
    ids=["parquet", "gzip", "workbook", "avro"],
)
def test_unreadable_file_raises_with_the_cause(write_file, content, name, message):
    with pytest.raises(TidemillError, match=message):
        read_files(write_file(content, name))


def test_missing_file_raises_at_construction(write_file):
    with pytest.raises(TidemillError, match=r"no file .*Did you mean 'events\.csv'"):
        FileSource([str(write_file("a\n").with_name("event.csv"))], Settings())


def test_parquet_is_flattened(write_file):
    result = read_files(
        write_file(to_parquet([{"a": {"b": True}, "A.B": [1], "__index_level_0__": 7}]), "a.parquet")
    )
    assert result.rows == [{"a.b": "true", "A.B[]": ["1"], "__index_level_0__": "7"}]


def test_position_stored_by_format_1_resumes_and_detects_a_replaced_file(write_file):
    path = write_file("a,b\n1,2\n3,4\n5,6\n")
    stored = {"offset": 11, "checksum": 2603825296, "head_checksum": 2603825296, "line": 2, "fragment": None}
    checkpoint = {"path": str(path), "repeat": 0, "stamp": [11, 0, 0], "place": stored, "finished": False}
    position = {"records": 2, "files": [checkpoint]}
    assert read_files(path, position).rows == [{"a": "5", "b": "6"}]
    with pytest.raises(TidemillError, match="replaced"):
        read_files(write_file("a,b\n1,2\n3,9\n5,6\n"), position)
