# mypy: ignore-errors
"""A floating-point addition that LLVM may reassociate, so that it can vectorise a reduction."""

from numba import types
from numba.extending import intrinsic


@intrinsic
def add_reassociated(_, total, term):
    def generate_code(context, builder, signature, arguments):
        return builder.fadd(*arguments, flags=("reassoc",))

    return types.float64(types.float64, types.float64), generate_code
