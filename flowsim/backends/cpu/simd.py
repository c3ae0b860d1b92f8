"""SIMD vectors of sixteen floats for Numba kernels, which LLVM maps to any CPU's registers.

Numba vectorises only long loops, and BLAS is slow on products as small as a group's. Arithmetic on
two vectors takes the wider precision, and a scalar takes the vector's. Arrays must be contiguous,
and are indexed as if flat, without bounds checks. A *register* is as many lanes as fill one
hardware register, and a *block* is a tuple of eight vectors or registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from flowsim.backends.cpu.parameters import LANES

intrinsic: Any = extending.intrinsic  # Its first argument is Numba's own, and callers leave it out.
BLOCK = 8
_CONTRACT_FLAGS = (
    "contract",
)  # with a flag of its own, Numba does not let an operation be reordered
_REGISTER_BITS = 512 if "+avx512f" in get_host_cpu_features() else 256  # bits
_INDEX_TYPE = ir.IntType(32)
# By precision: where `exp` gives 0, which keeps slow denormal numbers away, and its series' terms.
_EXP_PARAMETERS = {32: (-25.0, 8), 64: (-200.0, 13)}


class Vector(types.Type):
    def __init__(self, dtype: types.Float, count: int = LANES) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"Vector({dtype}, {count})")


def _get_register_type(array: Any) -> Vector:
    return Vector(array.dtype, _REGISTER_BITS // array.dtype.bitwidth)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Vector) -> None:
        super().__init__(
            manager,
            value_type,
            ir.VectorType(manager[value_type.dtype].get_value_type(), value_type.count),
        )


class _Emitter:
    """Emits the LLVM instructions of one operation on the arguments `values`."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context = context
        self.builder = builder
        self.argument_types = signature.args
        self.values = values
        self.result = signature.return_type

    def shuffle(self, first: Any, second: Any, order: Any) -> Any:
        order = list(order)
        return self.builder.shuffle_vector(
            first, second, ir.VectorType(_INDEX_TYPE, len(order))(order)
        )

    def broadcast(self, number: Any, count: int = LANES) -> Any:
        one = self.builder.insert_element(
            ir.VectorType(number.type, 1)(None), number, _INDEX_TYPE(0)
        )
        return self.shuffle(one, one, [0] * count)

    def get_vector(self, k: int, dtype: Any) -> Any:
        """Return argument `k` as a vector of `dtype`."""
        value_type = self.argument_types[k]
        value = self.values[k]
        if not isinstance(value_type, Vector):
            return self.broadcast(self.context.cast(self.builder, value, value_type, dtype))
        convert = self.builder.fpext if dtype == types.float64 else self.builder.fptrunc
        return convert(value, self.context.get_value_type(Vector(dtype, value_type.count)))

    def get_address(self, offset: int = 0, count: int = LANES, k: int = 1) -> Any:
        """Return a pointer to `count` numbers of the first argument, at argument `k` + `offset`."""
        data = self.context.make_array(self.argument_types[0])(
            self.context, self.builder, self.values[0]
        )
        index = self.builder.add(self.values[k], self.values[k].type(offset))
        value_type = self.context.get_value_type(self.argument_types[0].dtype)
        value_type = ir.VectorType(value_type, count) if count > 1 else value_type
        return self.builder.bitcast(self.builder.gep(data.data, [index]), value_type.as_pointer())

    def load_values(self, offset: int = 0, count: int = LANES) -> Any:
        return self.builder.load(self.get_address(offset, count), align=4)

    def build_mask(self, count: Any) -> Any:
        """Return the mask of the first `count` lanes."""
        vector_type = ir.VectorType(count.type, LANES)(list(range(LANES)))
        return self.builder.icmp_signed("<", vector_type, self.broadcast(count))

    def branch_on_full(self, count: Any) -> Any:
        """Return an if-else on `count` ≥ `LANES`. Masked accesses are slow without AVX-512."""
        is_full = self.builder.icmp_signed(">=", count, count.type(LANES))
        return self.builder.if_else(is_full, likely=True)

    def call_intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call the LLVM intrinsic `name` at the precision of the first argument."""
        name = f"llvm.{name}".format(f"v{LANES}f{self.argument_types[0].dtype.bitwidth}")
        value_type = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(
            get_or_insert_function(self.builder.module, value_type, name), arguments
        )

    def multiply_add(self, first: Any, second: Any, third: Any) -> Any:
        return self.builder.fadd(
            self.builder.fmul(first, second, flags=_CONTRACT_FLAGS), third, flags=_CONTRACT_FLAGS
        )

    def split_block(self, k: int) -> list[Any]:
        return [self.builder.extract_value(self.values[k], j) for j in range(BLOCK)]

    def join_block(self, registers: list[Any]) -> Any:
        return self.context.make_tuple(self.builder, self.result, registers)


def _build_intrinsic(
    result: Any, argument_types: tuple[Any, ...], emit: Callable[[_Emitter], Any]
) -> Any:
    return result(*argument_types), lambda *arguments: emit(_Emitter(*arguments))


def _overload_binary(function: Any, emit: Callable[..., Any]) -> None:
    """Define the binary `function` on vectors, with the instructions that `emit` builds."""

    def result(first: Any, second: Any) -> Vector | None:
        dtypes = [
            value_type.dtype for value_type in (first, second) if isinstance(value_type, Vector)
        ]
        return Vector(max(dtypes)) if dtypes else None

    def lower(*arguments: Any) -> Any:
        emitter = _Emitter(*arguments)
        return emit(
            emitter.builder, *(emitter.get_vector(k, emitter.result.dtype) for k in range(2))
        )

    type_callable(function)(lambda _: result)
    for argument_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *argument_types)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _overload_binary(
            getattr(operator, _prefix + _name),
            lambda builder, x, y, name=_instruction: getattr(builder, name)(
                x, y, flags=_CONTRACT_FLAGS
            ),
        )
_overload_binary(
    max, lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x)
)  # a NaN in x stays
_overload_binary(min, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), y, x))


@intrinsic
def fill(_: Any, reference: Any, number: Any) -> Any:
    """Return `number` in every lane, at the precision of the array `reference`."""
    return _build_intrinsic(
        Vector(reference.dtype),
        (reference, number),
        lambda emitter: emitter.get_vector(1, reference.dtype),
    )


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the `LANES` entries of `array` from the flat `index` on."""
    return _build_intrinsic(Vector(array.dtype), (array, types.intp), _Emitter.load_values)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write `value` to `array` from the flat `index` on, converted to its dtype."""

    def emit(emitter: _Emitter) -> None:
        numbers = emitter.get_vector(2, array.dtype)
        emitter.builder.store(numbers, emitter.get_address(0, numbers.type.count), align=4)

    return _build_intrinsic(types.none, (array, types.intp, value), emit)


@intrinsic
def load_masked(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Return at most `count` numbers of `array` from `index` on, followed by zeros."""

    def emit(emitter: _Emitter) -> Any:
        builder = emitter.builder
        value_type = emitter.context.get_value_type(emitter.result)
        result = alloca_once(builder, value_type)
        with emitter.branch_on_full(emitter.values[2]) as (if_full, otherwise):
            with if_full:
                builder.store(emitter.load_values(), result)
            with otherwise:
                mask = emitter.build_mask(emitter.values[2])
                arguments = emitter.get_address(), _INDEX_TYPE(4), mask, value_type(None)
                builder.store(
                    emitter.call_intrinsic("masked.load.{}.p0", value_type, *arguments), result
                )
        return builder.load(result)

    return _build_intrinsic(Vector(array.dtype), (array, types.intp, types.intp), emit)


@intrinsic
def store_masked(_: Any, array: Any, index: Any, count: Any, value: Any) -> Any:
    """Write at most the first `count` lanes of `value` to `array` from `index` on."""

    def emit(emitter: _Emitter) -> None:
        vector = emitter.get_vector(3, array.dtype)
        address = emitter.get_address()
        with emitter.branch_on_full(emitter.values[2]) as (if_full, otherwise):
            with if_full:
                emitter.builder.store(vector, address, align=4)
            with otherwise:
                arguments = vector, address, _INDEX_TYPE(4), emitter.build_mask(emitter.values[2])
                emitter.call_intrinsic("masked.store.{}.p0", ir.VoidType(), *arguments)

    return _build_intrinsic(types.none, (array, types.intp, types.intp, value), emit)


@intrinsic
def sum_lanes(_: Any, x: Any) -> Any:
    """Return the sum of the vector `x`, as float64."""

    def emit(emitter: _Emitter) -> Any:
        sums = emitter.get_vector(0, types.float64)
        for shift in (8, 4, 2, 1):
            moved = emitter.shuffle(sums, sums, range(shift, shift + LANES))
            sums = emitter.builder.fadd(sums, moved, flags=_CONTRACT_FLAGS)
        return emitter.builder.extract_element(sums, _INDEX_TYPE(0))

    return _build_intrinsic(types.float64, (x,), emit)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    """Return the square root of each lane of `x`."""
    return _build_intrinsic(
        x,
        (x,),
        lambda emitter: emitter.call_intrinsic("sqrt.{}", emitter.values[0].type, *emitter.values),
    )


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """Return eˣ as 2ᵏ times the series of the remainder, without a check for overflow."""
    info = np.finfo(x.dtype.name)
    lowest, terms = _EXP_PARAMETERS[x.dtype.bitwidth]
    # Adding this rounds to a whole number, and leaves the exponent of 2ᵏ in the last bits.
    shift = 1.5 * 2.0**info.nmant + info.maxexp - 1
    coarse = 355 / 512  # ln 2, short enough for its multiples to be exact

    def emit(emitter: _Emitter) -> Any:
        builder = emitter.builder
        (value,) = emitter.values
        vector_type = value.type
        integer_type = ir.VectorType(ir.IntType(info.bits), LANES)
        shifted = emitter.multiply_add(value, vector_type(1 / math.log(2)), vector_type(shift))
        k = builder.fsub(shifted, vector_type(shift), flags=_CONTRACT_FLAGS)
        remainder = emitter.multiply_add(k, vector_type(-coarse), value)
        remainder = emitter.multiply_add(k, vector_type(2.1219444005469058e-4), remainder)
        series = vector_type(0.0)
        for power in reversed(range(terms)):
            series = emitter.multiply_add(series, remainder, vector_type(1 / math.factorial(power)))
        power_of_two = builder.bitcast(
            builder.shl(builder.bitcast(shifted, integer_type), integer_type(int(info.nmant))),
            vector_type,
        )
        result = builder.fmul(series, power_of_two, flags=_CONTRACT_FLAGS)
        return builder.select(
            builder.fcmp_ordered("<", value, vector_type(lowest)), vector_type(0.0), result
        )

    return _build_intrinsic(x, (x,), emit)


@intrinsic
def get_register_size(_: Any, array: Any) -> Any:
    """Return how many entries of `array` one hardware register holds."""
    return _build_intrinsic(
        types.intp, (array,), lambda _: ir.IntType(64)(_get_register_type(array).count)
    )


@intrinsic
def load_register(_: Any, array: Any, index: Any) -> Any:
    """Return one register of entries of `array`, from the flat `index` on."""
    return _build_intrinsic(
        _get_register_type(array),
        (array, types.intp),
        lambda emitter: emitter.load_values(0, emitter.result.count),
    )


@intrinsic
def create_zero_block(_: Any, reference: Any) -> Any:
    """Return `BLOCK` zero vectors of the type of `reference`."""
    block = types.UniTuple(reference, BLOCK)
    return _build_intrinsic(
        block, (reference,), lambda emitter: emitter.context.get_constant_null(block)
    )


@intrinsic
def load_rows(_: Any, array: Any, index: Any) -> Any:
    """Return one register from each of eight rows of 16 numbers, starting at `index`."""

    def emit(emitter: _Emitter) -> Any:
        return emitter.join_block(
            [emitter.load_values(j * LANES, _get_register_type(array).count) for j in range(BLOCK)]
        )

    return _build_intrinsic(
        types.UniTuple(_get_register_type(array), BLOCK), (array, types.intp), emit
    )


@intrinsic
def transpose(_: Any, array: Any, index: Any, target: Any) -> Any:
    """Copy eight columns of a square of 16 × 16 numbers to as many rows at the target."""

    def emit(emitter: _Emitter) -> None:
        halves = [emitter.load_values(j * LANES, BLOCK) for j in range(LANES)]
        registers = [
            emitter.shuffle(halves[j], halves[j + BLOCK], range(LANES)) for j in range(BLOCK)
        ]
        for bit in (1, 2, 4):  # exchange this bit of the row's number with that of the lane's
            for j in (j for j in range(BLOCK) if not j & bit):
                low = [i - bit + LANES if i & bit else i for i in range(LANES)]
                pair = registers[j], registers[j + bit]
                registers[j] = emitter.shuffle(*pair, low)
                registers[j + bit] = emitter.shuffle(*pair, [i + bit for i in low])
        for j, row in enumerate(registers):
            emitter.builder.store(row, emitter.get_address(j * LANES, LANES, 2), align=4)

    return _build_intrinsic(types.none, (array, types.intp, types.intp), emit)


@intrinsic
def add_weighted_sum(_: Any, array: Any, index: Any, block: Any, start: Any) -> Any:
    """Return start + Σ array[index + j] · block[j]."""

    def emit(emitter: _Emitter) -> Any:
        sums = emitter.values[3]
        for j, register in enumerate(emitter.split_block(2)):
            sums = emitter.multiply_add(
                emitter.broadcast(emitter.load_values(j, 1), start.count), register, sums
            )
        return sums

    return _build_intrinsic(start, (array, types.intp, block, start), emit)


@intrinsic
def add_outer_product(_: Any, array: Any, index: Any, x: Any, block: Any) -> Any:
    """Return the block of block[j] + array[index + j] · x."""

    def emit(emitter: _Emitter) -> Any:
        factors = (emitter.broadcast(emitter.load_values(j, 1), x.count) for j in range(BLOCK))
        return emitter.join_block(
            list(
                map(
                    emitter.multiply_add,
                    factors,
                    [emitter.values[2]] * BLOCK,
                    emitter.split_block(3),
                )
            )
        )

    return _build_intrinsic(block, (array, types.intp, x, block), emit)
