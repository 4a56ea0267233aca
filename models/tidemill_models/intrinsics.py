# mypy: ignore-errors
"""Machine operations that Numba does not expose: unchecked loads from addresses, and single instructions.

Addresses let one kernel read any number of Arrow columns in place. The caller keeps their buffers alive.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FAILED = -1
"""What a parser returns instead of an address."""


def _define_load(stored_type, return_type):
    @intrinsic
    def load(_, address):
        def generate_code(context, builder, signature, arguments):
            pointer = builder.inttoptr(arguments[0], context.get_value_type(stored_type).as_pointer())
            return context.cast(builder, builder.load(pointer, align=1), stored_type, return_type)

        return return_type(types.int64), generate_code

    return load


load_uint8 = _define_load(types.uint8, types.int64)
load_uint32 = _define_load(types.uint32, types.int64)
load_int64 = _define_load(types.int64, types.int64)
load_float64 = _define_load(types.float64, types.float64)


@intrinsic
def get_pointer(_, address, dtype):
    """Return `address` as a pointer to `dtype`. Unlike loads from addresses, indexing it vectorises."""
    pointer_type = types.CPointer(dtype.instance_type)

    def generate_code(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, dtype), generate_code


@intrinsic
def select(_, condition, if_true, if_false):
    """Return one of two values of the same type, without a branch."""

    def generate_code(context, builder, signature, arguments):
        return builder.select(*arguments)

    return if_true(types.boolean, if_true, if_true), generate_code


def _define_bitcast(argument_type, return_type):
    @intrinsic
    def bitcast(_, value):
        def generate_code(context, builder, signature, arguments):
            return builder.bitcast(arguments[0], context.get_value_type(return_type))

        return return_type(argument_type), generate_code

    return bitcast


float_to_bits = _define_bitcast(types.float64, types.int64)
bits_to_float = _define_bitcast(types.int64, types.float64)


@intrinsic
def multiply_add(_, left, right, addend):
    """Return `left * right + addend`, rounded once (fused multiply-add)."""

    def generate_code(context, builder, signature, arguments):
        return builder.fma(*arguments)

    return types.float64(types.float64, types.float64, types.float64), generate_code


@intrinsic
def get_address(_, array, index):
    """Return the address of the element at flat `index` in the contiguous `array`."""

    def generate_code(context, builder, signature, arguments):
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.ptrtoint(builder.gep(data, [arguments[1]]), ir.IntType(64))

    return types.int64(array, types.int64), generate_code


@intrinsic
def prefetch(_, address):
    """Start loading the cache line at `address`, which need not be valid."""

    def generate_code(context, builder, signature, arguments):
        address = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        is_write, max_locality, is_data_cache = int32(1), int32(3), int32(1)
        builder.call(function, [address, is_write, max_locality, is_data_cache])

    return types.void(types.int64), generate_code


VECTOR_BYTES = 32
"""The number of bytes that a vector operation accesses. Callers pad their buffers by this many."""
_BYTE_VECTOR = ir.VectorType(ir.IntType(8), VECTOR_BYTES)


def _load_vector(builder, address):
    return builder.load(builder.inttoptr(address, _BYTE_VECTOR.as_pointer()), align=1)


def _define_comparison(comparison):
    @intrinsic
    def compare(_, address, byte):
        def generate_code(context, builder, signature, arguments):
            int32 = ir.IntType(32)
            scalar = builder.trunc(arguments[1], _BYTE_VECTOR.element)
            first = builder.insert_element(_BYTE_VECTOR(None), scalar, int32(0))
            broadcast = builder.shuffle_vector(first, first, ir.VectorType(int32, VECTOR_BYTES)(None))
            flags = builder.icmp_unsigned(comparison, _load_vector(builder, arguments[0]), broadcast)
            return builder.zext(builder.bitcast(flags, ir.IntType(VECTOR_BYTES)), ir.IntType(64))

        return types.int64(types.int64, types.int64), generate_code

    return compare


# Each returns a mask whose bit i is the result of comparing the byte at `address + i` with `byte`.
match_bytes_equal = _define_comparison("==")
match_bytes_below = _define_comparison("<")


@intrinsic
def count_trailing_zeros(_, bits):
    """Return the index of the lowest set bit in `bits`, or 64 if `bits` is 0."""

    def generate_code(context, builder, signature, arguments):
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate_code


@intrinsic
def count_set_bits(_, bits):
    """Return the number of set bits in `bits`."""

    def generate_code(context, builder, signature, arguments):
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate_code


def _define_copy(byte_count):
    pointer_type = ir.VectorType(ir.IntType(8), byte_count).as_pointer()

    @intrinsic
    def copy(_, source, target):
        def generate_code(context, builder, signature, arguments):
            source_pointer, target_pointer = (builder.inttoptr(value, pointer_type) for value in arguments)
            builder.store(builder.load(source_pointer, align=1), target_pointer, align=1)

        return types.void(types.int64, types.int64), generate_code

    return copy


# Each copies a fixed number of bytes from address `source` to address `target`.
copy_vector = _define_copy(VECTOR_BYTES)
copy_half_vector = _define_copy(VECTOR_BYTES // 2)


def _define_addition(count):
    pointer_type = ir.VectorType(ir.DoubleType(), count).as_pointer()

    @intrinsic
    def add(_, source, target):
        def generate_code(context, builder, signature, arguments):
            pointers = [builder.inttoptr(value, pointer_type) for value in arguments]
            total = builder.fadd(*(builder.load(pointer, align=8) for pointer in pointers))
            builder.store(total, pointers[1], align=8)

        return types.void(types.int64, types.int64), generate_code

    return add


# Each adds a fixed number of float64 values at address `source` to those at address `target`.
add_three_floats = _define_addition(3)
add_four_floats = _define_addition(4)
