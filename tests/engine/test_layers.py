"""Import rules that the import-linter contracts in pyproject.toml do not cover."""

import subprocess
import sys


def test_importing_the_cli_loads_no_large_dependency():
    code = "import sys, tidemill.cli.app; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "numpy", "pyarrow", "pydantic", "ray", "rich"} & set(loaded_modules)
