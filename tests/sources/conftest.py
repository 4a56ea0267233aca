import pytest

from tidemill.sources import text


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="events.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def set_block_size(monkeypatch):
    """Sets the block size in bytes, so that a small file spans many blocks."""
    return lambda size: monkeypatch.setattr(text, "BLOCK_BYTES", size)
