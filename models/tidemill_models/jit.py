"""The decorators that compile and cache kernels. `tests/jit` checks each use of Numba's private API."""

import contextlib
import functools
import hashlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
import numpy as np
import platformdirs
from numba.core import typed_passes, untyped_passes
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_PROJECT_PACKAGES = ("tidemill", "tidemill_models")
_CACHE_DIRECTORY = Path(numba.config.CACHE_DIR or platformdirs.user_cache_path("tidemill"))
# Regular expressions are much faster than `ast.parse`, and a false match only adds a file to the cache key.
_IMPORT_CLAUSE = re.compile(r"import\b[ \t]*(\((?:#.*|[^)#])*|[^\n#;]*)")
_FROM_CLAUSE = re.compile(r"\bfrom\b\s*(\.*)\s*([\w.]*)\s*$")
_DOTTED_NAME = re.compile(r"\w[\w.]*")
_UNUSED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    untyped_passes.LiteralPropagationSubPipelinePass,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
    typed_passes.IRLegalization,  # It inserts the `del` statements that release references.
)
"""An internal kernel has no `with` blocks, closures, literal types, array expressions or reference counts."""


@functools.cache
def _find_source(module: str) -> Path | None:
    """Return the source file of `module` without importing it, or None if it is not a project module."""
    package, _, name = module.rpartition(".")
    if not package:
        spec = importlib.util.find_spec(name) if name in _PROJECT_PACKAGES else None
        return Path(spec.origin) if spec and spec.origin else None
    parent = _find_source(package)
    if parent is None or parent.name != "__init__.py":
        return None
    candidates = (parent.parent / name / "__init__.py", parent.parent / f"{name}.py")
    return next(filter(Path.is_file, candidates), None)


def _scan_imports(source: str, package: str) -> Iterator[str]:
    """Yield every module that `source` may import, at any indentation. Relative imports use `package`."""
    source = source.replace("\\\n", " ")
    for match in _IMPORT_CLAUSE.finditer(source):
        names = _DOTTED_NAME.findall(match[1])
        if from_clause := _FROM_CLAUSE.search(
            source, source.rfind("\n", 0, match.start()) + 1, match.start()
        ):
            dots, module = from_clause.groups()
            if dots:
                module = f"{package.rsplit('.', len(dots) - 1)[0]}.{module}".rstrip(".")
            yield from (module, *(f"{module}.{name}" for name in names))
        else:  # `import a.b` also binds `a`.
            yield from (name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1))


@functools.cache
def _read_module(module: str, path: Path) -> tuple[bytes, dict[str, Path]]:
    """Return the digest of the source file `path`, and the project modules that it imports."""
    source = path.read_text(encoding="utf-8")
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    imports = {name: found for name in _scan_imports(source, package) if (found := _find_source(name))}
    return hashlib.sha256(source.encode()).digest(), imports


@functools.cache
def _compute_cache_key(module: str, filename: str) -> str:
    """Digest `module` and its transitive project imports. Numba checks only the kernel's own file."""
    digests: dict[str, bytes] = {}
    unvisited = {module: Path(filename)}
    while unvisited:
        name, path = unvisited.popitem()
        if name not in digests:
            digests[name], imports = _read_module(name, path)
            unvisited |= imports
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()[:16]


def kernel(function: Function) -> Function:
    """Compile `function` for calls from Python. It releases the GIL and is cached on disk."""
    return _compile_cached(function, releases_gil=True)


def in_place_kernel(function: Function) -> Function:
    """Like `kernel`, with faster calls, for a `function` that neither allocates nor returns an array."""
    return _compile_cached(function, releases_gil=True, counts_references=False)


def short_kernel(function: Function) -> Function:
    """Like `kernel`, for a `function` that ends sooner than a released GIL would be reacquired."""
    return _compile_cached(function, releases_gil=False)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    wait_for_writer: Callable[[], object] | None = None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load machine code without importing Numba's function library, which only compilation needs."""
        rtsys.initialize(target_context)
        if self.wait_for_writer:
            self.wait_for_writer()
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def _compile_cached(function: Function, *, releases_gil: bool, counts_references: bool = True) -> Function:
    dispatcher = numba.njit(
        nogil=releases_gil, error_model="numpy", no_cfunc_wrapper=True, _nrt=counts_references
    )(function)
    cache_key = _compute_cache_key(function.__module__, function.__code__.co_filename)
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE_DIRECTORY / cache_key)
    with contextlib.suppress(RuntimeError):  # None of Numba's cache directories is writable.
        dispatcher._cache = _KernelCache(function)
    numba.config.CACHE_DIR = previous_directory
    return cast(Function, dispatcher)


def to_kernel_array(values: Any, dtype: type) -> Any:
    """Return `values` as a contiguous, writable array, since any other type would compile a kernel again."""
    return np.require(values, dtype, ["C", "W"])


def has_cache_directory(function: Callable[..., Any]) -> bool:
    """Whether the kernel `function` can be cached on disk."""
    dispatcher: Any = function
    return dispatcher.stats.cache_path is not None


def has_cache_entry(function: Callable[..., Any]) -> bool:
    """Whether the kernel `function`, which has a cache directory, is cached for any argument types."""
    dispatcher: Any = function
    return any(Path(dispatcher.stats.cache_path).glob(f"*.{function.__name__}-*.nbi"))


def delay_loading(function: Callable[..., Any], wait: Callable[[], object]) -> None:
    """Call `wait` before the cache is searched for the kernel `function`, which has a cache directory."""
    dispatcher: Any = function
    dispatcher._cache.wait_for_writer = wait


def specialize_kernel(function: Function, *arguments: Any) -> Function:
    """Return the kernel `function` for exactly the types of `arguments`, which it then does not check.

    Finding the types of many arrays takes longer than a kernel takes for one row.
    """
    dispatcher: Any = function
    entry_point = dispatcher.compile(tuple(map(dispatcher.typeof_pyval, arguments)))
    # River measures a model by following its references up to any Python function, and Numba's would fail it.
    return cast(Function, lambda *values: entry_point(*values))


def _remove_literals(numba_type: Any) -> Any:
    if isinstance(numba_type, (numba.types.Tuple, numba.types.UniTuple)):
        return numba.types.Tuple([_remove_literals(item_type) for item_type in numba_type])
    return numba.types.unliteral(numba_type)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The IR of an internal kernel. Only the `kernel` that links it optimises it and emits machine code."""

    codegen: Any = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _LinkOnlyCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        self.state.library = _LinkOnlyLibrary(
            self.state.targetctx.codegen(), self.state.func_id.func_qualname
        )
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]


def _compile_internal(function: Function, *, inline: bool) -> Function:
    # Reference counting (`_nrt`) would cost two atomic operations for each array argument.
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = numba.njit(
        error_model="numpy", forceinline=inline, pipeline_class=_LinkOnlyCompiler, **options
    )(function)
    # Numba would compile a specialisation for each literal argument value.
    get_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: get_template(tuple(map(_remove_literals, args)), kws)
    return cast(Function, dispatcher)


def inline_kernel(function: Function) -> Function:
    """Compile `function` for calls from kernels only, inlined. It cannot allocate or return arrays."""
    return _compile_internal(function, inline=True)


def noinline_kernel(function: Function) -> Function:
    """Like `inline_kernel`, for a `function` that is too large or too rarely called to force inlining."""
    return _compile_internal(function, inline=False)
