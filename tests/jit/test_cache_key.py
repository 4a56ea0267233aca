"""A cached kernel is recompiled if and only if a project module in its import closure changes."""

import json
import os
import shutil
import subprocess
import sys

from tidemill_models import jit

# Each case is an import statement and an expression. The case's own module `PACKAGE.NAME` defines VALUE.
IMPORT_CASES = {
    "single_line": ("from PACKAGE.NAME import VALUE", "VALUE"),
    "module": ("import PACKAGE.NAME", "PACKAGE.NAME.VALUE"),
    "module_list": ("import os, PACKAGE.NAME as alias", "alias.VALUE"),
    "from_package": ("from PACKAGE import NAME", "NAME.VALUE"),
    "multi_line": ("from PACKAGE import (  # (a comment)\n    cycle,\n    NAME as alias,\n)", "alias.VALUE"),
    "backslash": ("from PACKAGE \\\n    import cycle, \\\n    NAME", "NAME.VALUE"),
    "indented": ("if True:\n    import os; from PACKAGE.NAME import *", "VALUE"),
    "transitive": ("from PACKAGE.cycle import VALUE", "VALUE"),
    "subpackage": ("from PACKAGE.subpackage import VALUE", "VALUE"),
}
PACKAGES = ("tidemill", "tidemill_models")
RUN_KERNELS = """
import importlib, json, sys
kernels = {name: importlib.import_module(f"tidemill.{name}").get_value for name in sys.argv[1:]}
print(json.dumps({name: [kernel(), bool(kernel.stats.cache_hits)] for name, kernel in kernels.items()}))
"""


def write_project(root):
    """Write stub packages with a kernel module for each case and package. Return those modules' names."""
    kernel_modules = []
    for package in PACKAGES:
        (root / package / "subpackage").mkdir(parents=True)
        (root / package / "__init__.py").touch()
        (root / package / "cycle.py").write_text(
            "from . import cycle_partner\nfrom .transitive import VALUE\n"
        )
        (root / package / "cycle_partner.py").write_text(f"import {package}.cycle\n")
        (root / package / "subpackage" / "__init__.py").write_text("from .inner import VALUE\n")
        (root / package / "subpackage" / "inner.py").write_text("from ..nested import VALUE\n")
        for name, (statement, expression) in IMPORT_CASES.items():
            source = f"from tidemill_models.jit import kernel\n{statement}\n"
            source += f"@kernel\ndef get_value():\n    return {expression}\n"
            kernel_modules.append(f"{name}_in_{package}")
            path = root / "tidemill" / f"{kernel_modules[-1]}.py"
            path.write_text(source.replace("PACKAGE", package).replace("NAME", name))
    shutil.copy(jit.__file__, root / "tidemill_models")
    return kernel_modules


def write_constants(root, names, value):
    for package in PACKAGES:
        for name in names:
            module = "nested" if name == "subpackage" else name
            (root / package / f"{module}.py").write_text(f"VALUE = {value}\n")


def run_kernels(root, kernel_modules):
    """Return [result, was loaded from the cache] for each kernel, from a new process."""
    environment = os.environ | {"PYTHONPATH": str(root), "NUMBA_CACHE_DIR": str(root / "cache")}
    command = [sys.executable, "-B", "-c", RUN_KERNELS, *kernel_modules]
    return json.loads(subprocess.check_output(command, cwd=root, env=environment))


def test_editing_an_imported_constant_recompiles_the_kernel(tmp_path):
    kernel_modules = write_project(tmp_path)
    write_constants(tmp_path, IMPORT_CASES, 1)
    assert run_kernels(tmp_path, kernel_modules) == {name: [1, False] for name in kernel_modules}

    write_constants(tmp_path, ["unrelated"], 2)
    assert run_kernels(tmp_path, kernel_modules) == {name: [1, True] for name in kernel_modules}

    # Other cases import `transitive` too, so editing it at the same time would hide a missed import.
    write_constants(tmp_path, IMPORT_CASES.keys() - {"transitive"}, 2)
    expected = {name: [1, True] if name.startswith("transitive") else [2, False] for name in kernel_modules}
    assert run_kernels(tmp_path, kernel_modules) == expected

    write_constants(tmp_path, ["transitive"], 2)
    assert {value for value, _ in run_kernels(tmp_path, kernel_modules).values()} == {2}
