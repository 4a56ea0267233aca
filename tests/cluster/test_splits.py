"""The workers' splits, concatenated, equal what a single process reads."""

import gzip
import itertools

import orjson
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.cluster.support import generate_clicks, make_settings, write_json_lines
from tidemill.cluster.splits import FileSplit, SplitEnumerator, SplitReader, resolve_input_paths
from tidemill.errors import TidemillError, UsageError
from tidemill.sources.files import FileSource

SETTINGS = make_settings("cluster.merge_events=700")


def list_records(batches):
    """Return each record's location, decoding error and original text."""
    return [
        (batch.get_location(index), batch.decode_errors.get(index), batch.get_raw_record(index))
        for batch in batches
        for index in range(batch.record_count)
    ]


def read_sequentially(paths):
    return list_records(batch for batch, _ in FileSource([str(path) for path in paths], SETTINGS))


def read_with_workers(enumerator, worker_count, round_count=None):
    readers, actual = [SplitReader(SETTINGS) for _ in range(worker_count)], []
    for _ in itertools.islice(iter(lambda: enumerator.is_done, True), round_count):
        for reader, splits in zip(readers, enumerator.assign_round(worker_count), strict=True):
            actual += list_records(batch for split in splits for batch in reader.read_split(split))
    for reader in readers:
        reader.close()
    return actual


def create_enumerator(paths, state=()):
    return SplitEnumerator(resolve_input_paths([str(path) for path in paths]), SETTINGS, state)


def make_json_lines(count, terminator=b"\n"):
    lines = [orjson.dumps({"n": n, "pad": "é" * (n % 400)}) if n % 97 else b"{bad" for n in range(1, count)]
    return terminator.join(lines) + terminator


def make_csv(count):
    return b"n,note,label\n" + b"".join(b'%d,"two\n%d,lines,1",1\n' % (n, n) for n in range(count))


FILES = {
    "lines.jsonl": lambda: make_json_lines(12_000),
    "windows.jsonl": lambda: "\ufeff".encode() + make_json_lines(12_000, b"\r\n"),
    "compressed.jsonl.gz": lambda: gzip.compress(make_json_lines(12_000), 1),
    "array.json": lambda: orjson.dumps(generate_clicks(3000).to_pylist(), option=orjson.OPT_INDENT_2),
    "quoted.csv": lambda: make_csv(5000),
    "utf16.csv": lambda: make_csv(5000).decode().encode("utf-16"),
    "sparse.libsvm": lambda: b"".join(b"1 %d:1 9999:2\n" % n for n in range(1, 5000)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_record_is_read_once_in_order_with_its_line_number(tmp_path, name):
    (path := tmp_path / name).write_bytes(FILES[name]())
    assert read_with_workers(create_enumerator([path]), 3) == read_sequentially([path])


def test_multiple_files_and_row_groups_with_a_changing_worker_count(tmp_path):
    pq.write_table(generate_clicks(5000), tmp_path / "a.parquet", row_group_size=1234)
    write_json_lines(tmp_path / "b.jsonl", generate_clicks(10))
    (tmp_path / "c.csv").write_bytes(b"")
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(make_csv(3000)))
    enumerator, actual = create_enumerator([tmp_path]), []
    for worker_count, round_count in ((2, 1), (5, 1), (1, 2), (3, None)):
        actual += read_with_workers(enumerator, worker_count, round_count)
        enumerator = create_enumerator([tmp_path], orjson.loads(orjson.dumps(enumerator.get_state())))
    assert actual == read_sequentially([tmp_path])


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([b"\n", b"\r\n", b"\r", b"\n\n", "\n\ufeff".encode()]), min_size=5, max_size=40),
    st.lists(st.integers(0, 1000), max_size=6),
)
def test_file_can_be_split_at_any_byte(tmp_path, terminators, offsets):
    path = tmp_path / "events.jsonl"
    path.write_bytes(b"".join(b'{"n": %d, "pad": "abcde"}%s' % pair for pair in enumerate(terminators)))
    actual = []
    for start, stop in itertools.pairwise([0, *sorted(offsets), 2000]):
        actual += list_records(
            (reader := SplitReader(SETTINGS)).read_split(FileSplit(str(path), start, stop))
        )
        reader.close()
    assert actual == read_sequentially([path])


def test_resumed_enumerator_reads_appended_data_follows_a_rename_and_raises_on_an_edit(tmp_path):
    path, text = tmp_path / "log.jsonl", make_json_lines(300)
    path.write_bytes(text)
    read_with_workers(enumerator := create_enumerator([path]), 2)
    path.write_bytes(text + b'{"n": -1}\n')
    enumerator = create_enumerator([path], enumerator.get_state())
    assert [text for *_, text in read_with_workers(enumerator, 2)] == ['{"n": -1}']
    rotated = path.rename(tmp_path / "log.1.jsonl")
    path.write_bytes(b'{"n": -2}\n')
    assert [
        text for *_, text in read_with_workers(create_enumerator([path, rotated], enumerator.get_state()), 2)
    ] == ['{"n": -2}']
    with pytest.raises(TidemillError, match="replaced, edited or truncated"):
        create_enumerator([path], enumerator.get_state())


def test_pipe_input_raises():
    with pytest.raises(UsageError, match="pipe"):
        resolve_input_paths(["-"])


def test_progress_stored_by_format_1_resumes_and_detects_a_replaced_file(tmp_path):
    (path := tmp_path / "events.csv").write_text("a,b\n1,2\n3,4\n5,6\n")
    stored = {
        "size": 16,
        "fingerprint": [1375846952, 671618618],
        "length": 16,
        "exact": True,
        "growable": True,
        "events_a_unit": 0.25,
        "done": 12,
    }
    state = [stored | {"path": str(path)}]
    assert [text for *_, text in read_with_workers(create_enumerator([path], state), 2)] == ["5,6"]
    path.write_text("a,b\n1,2\n3,9\n5,6\n")
    with pytest.raises(TidemillError, match="replaced"):
        create_enumerator([path], state)


def test_line_numbers_stay_correct_after_a_later_seek(tmp_path):
    (path := tmp_path / "events.jsonl").write_bytes(b'{"n": 1234567}\n' * 700_000)
    reader, lines = SplitReader(SETTINGS), [30_000, 650_000]
    batches = [
        batch for line in lines for batch in reader.read_split(FileSplit(str(path), 15 * line, 15 * line + 1))
    ]
    reader.close()
    assert [batch.get_location(0)["line"] for batch in reversed(batches)] == [650_001, 30_001]
