import io
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.sources.reading import read_files
from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.sources.files import FileSource
from tidemill.sources.json_records import JsonDecoder
from tidemill.sources.table_shape import BatchTooWideError, decode_in_slices
from tidemill_models.features.sparse_tables import SMALL_TABLE_CELLS

RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from tidemill.errors import TidemillError
from tidemill.settings import Settings
from tidemill.sources.files import FileSource
for path in sys.argv[1:]:
    rows, reasons = 0, set()
    try:
        for batch, _ in FileSource([path], Settings()):
            rows += batch.table.num_rows
            reasons.update(batch.decode_errors.values())
    except TidemillError as error:
        reasons.add(str(error))
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(json.dumps([rows, " ".join(reasons), int(peak.split()[1]) // 1024]))
"""


def to_parquet(table):
    output = io.BytesIO()
    pyarrow.parquet.write_table(table, output)
    return output.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_input_over_a_limit_is_rejected_within_memory_and_cpu_limits(write_file):
    valid = b'{"a":1}\n'
    unterminated = pa.compress(b"x" * 2**24, "zstd", asbytes=True) * 500
    wide = json.dumps(dict.fromkeys(map(str, range(50_000)), 1)).encode()
    cases = {
        "long.jsonl": (valid + b'{"a":"' + b"x" * 2**21 + b'"}\n' + valid, 2, "input.max_record_bytes"),
        "deep.jsonl": (valid + b'{"a":' + b"[" * 400_000 + b"]" * 400_000 + b"}\n" + valid, 2, "nested"),
        "wide.jsonl": (valid + wide + b"\n" + valid, 2, "input.max_fields"),
        "sparse.jsonl": (b"".join(b'{"k%d":1}\n' % n for n in range(12_000)), 12_000, ""),
        "endless.jsonl.zst": (unterminated, 0, "has no end"),
        "endless.csv.zst": (unterminated, 0, "no complete line"),
        "wide.csv": (b"a," * 200_000 + b"a\n", 0, "input.max_fields"),
        "quote.csv": (b'a,b\n1,"x\n' + b"2,3\n" * 400_000, 400_000, "quote is not closed"),
    }
    paths = [str(write_file(content, name)) for name, (content, _, _) in cases.items()]
    output = subprocess.check_output([sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *paths], text=True)
    for (name, (_, rows, reason)), line in zip(cases.items(), output.splitlines(), strict=True):
        actual_rows, reasons, peak_megabytes = json.loads(line)
        assert (actual_rows, reason in reasons) == (rows, True), (name, reasons)
        assert peak_megabytes < 600, name


def test_parquet_over_a_limit_raises(write_file):
    nested = 1
    for _ in range(32):
        nested = {"a": nested}
    with pytest.raises(TidemillError, match="nested"):
        read_files(write_file(to_parquet(pa.table({"a": [nested]})), "a.parquet"))
    with pytest.raises(TidemillError, match=r"input\.max_fields"):
        read_files(
            write_file(to_parquet(pa.table({"a": [1], "b": [1]})), "a.parquet"), input={"max_fields": 1}
        )


def test_batches_of_wide_input_are_bounded(write_file):
    names = [f"c{number}" for number in range(2000)]
    text = ",".join(names) + "\n" + (",".join(["1.25"] * 2000) + "\n") * 1000
    table = pa.table(dict.fromkeys(names, pa.array([1.25] * 1000)))
    for path in (write_file(text), write_file(to_parquet(table), "a.parquet")):
        counts = [batch.record_count for batch, _ in FileSource([str(path)], Settings())]
        assert (sum(counts), max(counts) < 700) == (1000, True)


def test_batch_of_messages_with_all_distinct_fields_is_decoded_in_slices():
    decoder, messages = JsonDecoder(Settings()), [b'{"k%d":1}' % number for number in range(8000)]
    with pytest.raises(BatchTooWideError):
        decoder.decode(messages)
    tables = [table for table, _ in decode_in_slices(lambda rows: decoder.decode(messages[rows]), 8000)]
    assert sum(table.num_rows for table in tables) == 8000
    assert max(table.num_rows * table.num_columns for table in tables) <= SMALL_TABLE_CELLS
