import io
import json
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from tests.runtime.support import assert_deep_equal, create_header
from tidemill.errors import TidemillError
from tidemill.store import archive

TABLE = pa.table({"text": ["a", None], "tags[]": [["x"], []]})
STATE = {
    "json": [None, True, 2**64 - 1, 0.1, float("inf"), "\udcff é", {"": {}}],
    "arrays": [
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.zeros((0, 4)),
        np.array(7),
        np.array([True]),
    ],
    "nested": {"table": TABLE, "batch": TABLE.to_batches()[0], "empty": TABLE.to_batches()[0].slice(0, 0)},
    "no columns": TABLE.to_batches()[0].select([]),
}


def serialize_state(state):
    file = io.BytesIO()
    archive.write_archive(file, create_header(), state)
    return file.getvalue()


def replace_member(data, name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file, "w") as target:
        for member in source.namelist():
            target.writestr(member, content if member == name else source.read(member))
    return file


def test_state_and_header_round_trip():
    data = serialize_state(STATE)
    state = archive.read_state(io.BytesIO(data), "a")
    assert_deep_equal(state, STATE)
    assert state["arrays"][0].flags.writeable
    assert archive.read_header(io.BytesIO(data), "a") == create_header()


def test_bit_flip_is_detected_or_leaves_the_state_unchanged():
    data, rejected_count = serialize_state(STATE), 0
    for offset in range(0, len(data), 3):
        file = io.BytesIO(data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :])
        try:
            loaded = archive.read_header(file, "a"), archive.read_state(file, "a")
        except archive.CorruptSnapshotError:
            rejected_count += 1
        else:
            assert loaded[0] == create_header()
            assert_deep_equal(loaded[1], STATE)
    assert rejected_count > len(data) / 6


def test_truncated_file_is_corrupt():
    data = serialize_state(STATE)
    for size in range(0, len(data), 50):
        with pytest.raises(archive.CorruptSnapshotError):
            archive.read_state(io.BytesIO(data[:size]), "a")


def test_pickled_array_is_never_loaded(monkeypatch):
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], dtype=object))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(archive.CorruptSnapshotError, match="pickle"):
        archive.read_state(replace_member(serialize_state(STATE), "0.npy", pickled.getvalue()), "a")


@pytest.mark.parametrize("value", [np.array([{}], dtype=object), {1, 2}])
def test_python_object_cannot_be_saved(value):
    with pytest.raises(TypeError):
        serialize_state({"value": value})


def test_newer_format_is_rejected_but_not_reported_as_corrupt():
    file = replace_member(
        serialize_state(STATE), "header.json", json.dumps({"format": archive.FORMAT + 1, "new": 1})
    )
    with pytest.raises(TidemillError, match="Upgrade tidemill") as caught:
        archive.read_header(file, "a")
    assert not isinstance(caught.value, archive.CorruptSnapshotError)
