# mypy: ignore-errors
"""`Lanes`: four float32 values in one vector register, for kernels.

Arithmetic operators are elementwise, and scalars are broadcast. Numba's auto-vectoriser is unreliable
on hash table accesses, and basic IEEE operations give identical bits on any CPU.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes: TypeAlias = Any

LANE_COUNT = 4
_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)


class LanesType(types.Type):
    def __init__(self):
        super().__init__("Lanes")


LANES = LanesType()


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _VECTOR)


def _to_vector(context, builder, value, numba_type):
    if numba_type == LANES:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INT_VECTOR([0] * LANE_COUNT))


def _make_codegen(build):
    def codegen(context, builder, signature, arguments):
        pairs = zip(arguments, signature.args, strict=True)
        return build(builder, *(_to_vector(context, builder, *pair) for pair in pairs))

    return codegen


def _define_unary(build, return_type=LANES):
    return intrinsic(lambda _, lanes: (return_type(lanes), _make_codegen(build)))


def _define_binary(build):
    return intrinsic(lambda _, left, right: (LANES(left, right), _make_codegen(build)))


def _call_llvm(builder, name, *vectors):
    function_type = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v4f32")
    return builder.call(function, vectors)


def _build_multiply_add(builder, left, right, addend):
    return _call_llvm(builder, "fma", left, right, addend)


def _build_sum(builder, vector):
    a, b, c, d = (builder.extract_element(vector, ir.IntType(32)(lane)) for lane in range(LANE_COUNT))
    return builder.fpext(builder.fadd(builder.fadd(a, b), builder.fadd(c, d)), ir.DoubleType())


def _build_select(builder, comparison, left, right):
    return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


def _build_min(builder, vector):
    for order in ([2, 3, 0, 1], [1, 0, 3, 2]):
        vector = _build_select(
            builder, "<", vector, builder.shuffle_vector(vector, vector, _INT_VECTOR(order))
        )
    return vector


def _build_exp(builder, vector):
    """Emit an approximation of exp, within 2e-7 for arguments between -87 and 87."""

    def make_constant(value):
        return _VECTOR([value] * LANE_COUNT)

    power_of_two = _call_llvm(builder, "rint", builder.fmul(vector, make_constant(1.4426950408889634)))
    remainder = vector
    for log_two_part in (0.693359375, -2.12194440e-4):
        remainder = _build_multiply_add(builder, power_of_two, make_constant(-log_two_part), remainder)
    series = make_constant(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = _build_multiply_add(builder, series, remainder, make_constant(coefficient))
    exponent = builder.add(builder.fptosi(power_of_two, _INT_VECTOR), _INT_VECTOR([127] * LANE_COUNT))
    scale_bits = builder.shl(exponent, _INT_VECTOR([23] * LANE_COUNT))
    return builder.fmul(series, builder.bitcast(scale_bits, _VECTOR))


splat = _define_unary(lambda builder, vector: vector)
sqrt = _define_unary(lambda builder, vector: _call_llvm(builder, "sqrt", vector))
absolute = _define_unary(lambda builder, vector: _call_llvm(builder, "fabs", vector))
exp = _define_unary(_build_exp)
multiply_add = intrinsic(
    lambda _, left, right, addend: (LANES(left, right, addend), _make_codegen(_build_multiply_add))
)
"""`left * right + addend`, rounded once."""
reduce_sum = _define_unary(_build_sum, types.float64)
reduce_min = _define_unary(_build_min)
"""The minimum over the lanes, broadcast to every lane."""
maximum = _define_binary(lambda builder, left, right: _build_select(builder, ">", left, right))
minimum = _define_binary(lambda builder, left, right: _build_select(builder, "<", left, right))
replace_zeros = _define_binary(
    lambda builder, left, right: builder.select(builder.fcmp_ordered("==", left, _VECTOR(None)), right, left)
)
"""The first argument, with each zero lane replaced by that of the second."""


def _define_operator(operation, instruction):
    @type_callable(operation)
    def infer_type(_):
        return lambda left, right: LANES if LANES in (left, right) else None

    codegen = _make_codegen(lambda builder, left, right: getattr(builder, instruction)(left, right))
    for operands in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
        lower_builtin(operation, *operands)(codegen)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _get_pointer(context, builder, signature, arguments):
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _VECTOR.as_pointer())


@intrinsic
def load(_, array, index):
    """Return the lanes that start at flat `index` of the contiguous float32 `array`."""

    def codegen(context, builder, signature, arguments):
        return builder.load(_get_pointer(context, builder, signature, arguments), align=4)

    return LANES(array, types.int64), codegen


@intrinsic
def store(_, array, index, lanes):
    """Write `lanes` at flat `index` of the contiguous float32 `array`."""

    def codegen(context, builder, signature, arguments):
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, LANES), codegen
