"""The private Numba behaviour that `tidemill_models` relies on. Run these before raising the version cap."""

import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa
import pytest

from tidemill.engine.engine import Engine
from tidemill.runtime import precompile
from tidemill.settings.loading import load_settings
from tidemill.steps import Batch, Step
from tidemill_models import intrinsics, jit
from tidemill_models.drift.observation import observe_rows
from tidemill_models.jit import has_cache_entry, inline_kernel, kernel, noinline_kernel, specialize_kernel
from tidemill_models.learners.kernels import run_linear
from tidemill_models.randomness import draw_uniforms


def test_cache_directory_is_fixed_at_decoration_and_the_global_setting_is_restored():
    previous_directory = numba.config.CACHE_DIR

    @kernel
    def increment(value):
        return value + 1

    assert previous_directory == numba.config.CACHE_DIR
    assert increment(1) == 2
    cache_path = Path(increment.stats.cache_path)
    assert cache_path.parent.parent == jit._CACHE_DIRECTORY
    assert list(cache_path.glob("*increment*.nbi"))


@pytest.mark.parametrize("decorator", [inline_kernel, noinline_kernel])
def test_nrt_option_disables_allocation_and_reference_counting(decorator):
    @decorator
    def allocate(count):
        return np.zeros(count)[0]

    def select_first(left, right, use_left):
        return (left if use_left else right)[0]

    with pytest.raises(Exception, match="NRT"):
        numba.njit(lambda: allocate(3))()
    internal, default = decorator(select_first), numba.njit(select_first)
    caller = numba.njit(lambda values: internal(values, values, True) + default(values, values, True))
    assert caller(np.ones(2)) == 2
    assert not internal.overloads[internal.signatures[0]].target_context.enable_nrt
    assert default.overloads[default.signatures[0]].target_context.enable_nrt


def test_an_in_place_kernel_keeps_no_reference_and_cannot_allocate():
    @jit.in_place_kernel
    def double_first(values):
        values[0] *= 2

    values, reference_counts = np.ones(2), []
    for _ in range(2):
        double_first(values)
        reference_counts.append(sys.getrefcount(values))
    assert values.tolist() == [4, 1] and reference_counts[0] == reference_counts[1]
    with pytest.raises(Exception, match="NRT"):
        jit.in_place_kernel(lambda count: np.zeros(count)[0])(3)


def test_get_call_template_override_compiles_one_specialisation_for_all_literals():
    def add_first(value, pair):
        return value + pair[0]

    internal, default = inline_kernel(add_first), numba.njit(add_first)
    assert numba.njit(lambda: internal(1, (2, 3)) + internal(4, (5, 6)))() == 12
    assert numba.njit(lambda: default(1, (2, 3)) + default(4, (5, 6)))() == 12
    assert len(internal.signatures) == 1
    assert len(default.signatures) > 1, "Numba no longer specialises on literals: delete the override."


@pytest.mark.parametrize(("decorator", "is_inlined"), [(inline_kernel, True), (noinline_kernel, False)])
def test_internal_kernels_have_no_wrappers_and_force_inlining_as_requested(decorator, is_inlined):
    double = decorator(lambda value: 2 * value)
    assert numba.njit(lambda value: double(value))(2) == 4
    llvm_ir = double.inspect_llvm(double.signatures[0])
    assert ("alwaysinline" in llvm_ir) == is_inlined
    assert "cpython" not in llvm_ir
    assert "cfunc" not in llvm_ir


def test_intrinsics_built_on_numba_core_match_numpy():
    @numba.njit
    def apply_intrinsics(source, target):
        address = intrinsics.get_address(source, 1)
        intrinsics.prefetch(address)
        intrinsics.copy_vector(address, intrinsics.get_address(target, 0))
        return (
            intrinsics.load_uint8(address),
            intrinsics.load_uint32(address),
            intrinsics.load_int64(address),
            intrinsics.float_to_bits(intrinsics.load_float64(address)),
            intrinsics.bits_to_float(0x3FF << 52),
            intrinsics.match_bytes_equal(address, 203),
            intrinsics.match_bytes_below(address, 203),
            intrinsics.count_trailing_zeros(8),
            intrinsics.count_trailing_zeros(0),
            intrinsics.multiply_add(1 + 2.0**-30, 1 - 2.0**-30, -1.0),
        )

    source, target = np.arange(200, 240, dtype=np.uint8), np.zeros(intrinsics.VECTOR_BYTES, np.uint8)
    uint32, int64 = source[1:5].view(np.uint32)[0], source[1:9].view(np.int64)[0]
    assert apply_intrinsics(source, target) == (201, uint32, int64, int64, 1.0, 4, 3, 3, 64, -(2.0**-60))
    assert target.tolist() == list(range(201, 233))


def test_internal_kernels_emit_no_machine_code_but_link_into_their_caller():
    @noinline_kernel
    def add_one(value):
        return value + 1

    assert numba.njit(lambda value: 2 * add_one(value))(3) == 8
    (result,) = add_one.overloads.values()
    assert result.library.get_pointer_to_function(result.fndesc.mangled_name) == 0


def test_cached_kernel_allocates_without_importing_the_function_library():
    expected = draw_uniforms(3, np.arange(2)).tolist()
    code = (
        "import sys, numpy; from tidemill_models.randomness import draw_uniforms; "
        "print(draw_uniforms(3, numpy.arange(2)).tolist(), 'numba.np.arraymath' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == f"{expected} False"


def test_specialized_kernel_equals_the_dispatched_one():
    counters = np.arange(5)
    specialized = specialize_kernel(draw_uniforms, 3, counters)
    assert specialized(4, counters).tolist() == draw_uniforms(4, counters).tolist()


def test_a_delayed_kernel_waits_before_it_is_loaded_or_compiled():
    @kernel
    def decrement(value):
        return value - 1

    signature_counts = []
    jit.delay_loading(decrement, lambda: signature_counts.append(len(decrement.signatures)))
    assert (decrement(3), decrement(4)) == (2, 3)
    assert signature_counts == [0]


def test_precompilation_covers_the_argument_types_of_a_default_run():
    precompile.compile_learner()
    precompile.compile_drift_monitor()
    signatures = set(run_linear.signatures), set(observe_rows.signatures)
    table = pa.record_batch({"x": np.arange(5000.0) % 7, "y": np.arange(5000) % 2})
    Engine(load_settings(None, ["data.label=y"])).process_step(Step(Batch(table, str, dict)))
    assert (set(run_linear.signatures), set(observe_rows.signatures)) == signatures
    assert has_cache_entry(run_linear)
