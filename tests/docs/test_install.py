"""The wheel contains every file that the commands need, and `.ci/minimum` runs them from it."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_wheel_contains_every_source_and_data_file(tmp_path):
    source = tmp_path / "source"
    for directory in ("stream", "models", "replay_data"):
        ignore_build_files = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / directory, source / directory, symlinks=True, ignore=ignore_build_files)
    for file_name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file_name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    [wheel] = source.glob("dist/*.whl")
    expected = {
        path.relative_to(source / directory).as_posix()
        for directory in ("stream", "models")
        for path in (source / directory).glob("tidemill*/**/*")
        if path.is_file() and ".egg-info" not in str(path)
    }
    expected |= {f"tidemill/replay_data/{path.name}" for path in (source / "replay_data").glob("*.parquet")}
    with zipfile.ZipFile(wheel) as archive:
        assert len(expected) > 300 and not expected - set(archive.namelist())
