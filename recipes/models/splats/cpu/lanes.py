"""A Numba type of 16 floats, with arithmetic that acts on all of them at once.

Left to itself, the compiler does not vectorise loops as short as a splat's. With this type a kernel reads like scalar
code, and LLVM turns each operation into whatever vector instructions the processor has. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

WIDTH = 16
Lanes = Any
"""In a kernel: 16 floats, or a number that stands for 16 of itself."""
ROUNDING = 2.0**23 + 2.0**22 + 127
"""Adding it rounds a float, and leaves the whole number in its lowest bits, with an exponent's bias."""

inlined = numba.njit(forceinline=True, error_model="numpy")

_INT = ir.IntType(32)
_FLOATS, _INTS, _BITS = (ir.VectorType(x, WIDTH) for x in (ir.FloatType(), _INT, ir.IntType(1)))


class _Vector(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"Lanes({element})")


_LANES = _Vector("float32")
_MASK = _Vector("bool")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS if kind == _MASK else _FLOATS))


def _shuffle(builder: Any, first: Any, second: Any, places: Any) -> Any:
    return builder.shuffle_vector(first, second, _INTS(list(places)))


def _repeat(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _INT(0))
    return _shuffle(builder, vector, vector, [0] * WIDTH)


def _call(name: str, builder: Any, *values: Any, result: Any = None) -> Any:
    kind = ir.FunctionType(result or values[0].type, [x.type for x in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


@lower_cast(types.Number, _Vector)
def _from_number(context: Any, builder: Any, kind: Any, _: Any, value: Any) -> Any:
    return _repeat(builder, context.cast(builder, value, kind, types.float32))


def _operator(function: Any, build: Callable[..., Any], result: Any = _LANES) -> None:
    """`build` makes the instruction from a builder and two vectors."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return build(builder, *map(partial(context.cast, builder), values, signature.args, [_LANES] * 2))

    type_callable(function)(lambda _: lambda a, b: result if _LANES in (a, b) else None)
    for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(function, *kinds)(lower)


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _operator(_function, partial(getattr(ir.IRBuilder, _method), flags=["contract"]))
_operator(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), _MASK)
_operator(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), _MASK)


def _function_of_lanes(build: Callable[..., Any], result: Any, *kinds: Any) -> tuple[Any, Callable[..., Any]]:
    return result(*kinds), lambda context, builder, signature, values: build(builder, *values)


@intrinsic
def lanes(_: Any, number: Any) -> Any:
    return _function_of_lanes(lambda builder, x: x, _LANES, _LANES)


@intrinsic
def where(_: Any, mask: Any, then: Any, otherwise: Any) -> Any:
    return _function_of_lanes(ir.IRBuilder.select, _LANES, _MASK, _LANES, _LANES)


@intrinsic
def any_of(_: Any, mask: Any) -> Any:
    return _function_of_lanes(partial(_call, "llvm.vector.reduce.or.v16i1", result=ir.IntType(1)), types.boolean, _MASK)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _function_of_lanes(partial(_call, "llvm.sqrt.v16f32"), _LANES, _LANES)


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return _function_of_lanes(partial(_call, "llvm.fabs.v16f32"), _LANES, _LANES)


@intrinsic
def _power_of_two(_: Any, x: Any) -> Any:
    """Moves the lowest bits of a float into its exponent."""

    def build(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, _INTS), _INTS([23] * WIDTH)), _FLOATS)

    return _function_of_lanes(build, _LANES, _LANES)


@intrinsic
def _bits(_: Any, x: Any) -> Any:
    return _function_of_lanes(lambda builder, x: builder.sitofp(builder.bitcast(x, _INTS), _FLOATS), _LANES, _LANES)


@inlined
def at_least(x: Lanes, low: Lanes) -> Lanes:
    return where(x > low, x, low)


@inlined
def at_most(x: Lanes, high: Lanes) -> Lanes:
    return where(x < high, x, high)


@inlined
def exp2(x: Lanes, factor: Lanes) -> Lanes:
    """`factor` · 2ˣ to 3 parts in 10⁶, for x from −126 to 127. Blending waits for this, so its chain is short."""
    shifted = x + ROUNDING
    f = x - (shifted - ROUNDING)
    square = f * f
    rest = (0.99999926 + 0.69312181 * f) + square * ((0.24024745 + 0.05591786 * f) + 0.00957010 * square)
    return rest * (factor * _power_of_two(shifted))


@inlined
def exp(x: Lanes) -> Lanes:
    return exp2(at_most(at_least(x, -60), 60) * 1.4426950409, 1)


@inlined
def log_or_more(x: Lanes) -> Lanes:
    """The natural logarithm, plus 0 to 0.06."""
    return (_bits(x) * 2.0**-23 - 126.9138) * 0.6931472


def _interleave(builder: Any, vectors: list[Any], add: bool) -> list[Any]:
    """Four perfect shuffles transpose 16 vectors. Adding the two halves of each leaves their 16 sums instead."""
    vectors = vectors + [_FLOATS(None)] * (WIDTH - len(vectors))
    order = [k // 2 + k % 2 * WIDTH for k in range(32)]
    for _ in range(4):
        pairs = zip(vectors, vectors[len(vectors) // 2 :], strict=False)
        halves = [[_shuffle(builder, a, b, part) for part in (order[:WIDTH], order[WIDTH:])] for a, b in pairs]
        vectors = [builder.fadd(*x) for x in halves] if add else [half for x in halves for half in x]
    return vectors


@intrinsic
def sums(_: Any, vectors: Any) -> Any:
    """Lane k gets the sum over the k-th of a tuple of up to 16."""
    return _function_of_lanes(
        lambda builder, x: _interleave(builder, cgutils.unpack_tuple(builder, x), add=True)[0], _LANES, vectors
    )


@intrinsic
def transposed(_: Any, vectors: Any) -> Any:
    """A tuple of 16, from one of up to 16."""
    return _function_of_lanes(
        lambda builder, x: cgutils.pack_array(builder, _interleave(builder, cgutils.unpack_tuple(builder, x), False)),
        types.UniTuple(_LANES, WIDTH),
        vectors,
    )


def _address(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """Of the lanes at an index; and how many elements the row has from there on, unless the index names a whole row."""
    kind, index_kinds = signature.args[:2]
    array = context.make_array(signature.args[0])(context, builder, values[0])
    index = map(partial(context.cast, builder), cgutils.unpack_tuple(builder, values[1]), index_kinds, [types.intp] * 9)
    places = [*index, context.get_constant(types.intp, 0)][: kind.ndim]
    sides = cgutils.unpack_tuple(builder, array.shape)
    if len(index_kinds) < kind.ndim:
        sides[-1] = places[0].type(WIDTH)  # As a constant, it puts neighbouring rows at fixed offsets.
    offset = places[0]
    for side, place in zip(sides[1:], places[1:], strict=True):
        offset = builder.add(builder.mul(offset, side), place)
    pointer = builder.bitcast(builder.gep(array.data, [offset]), _FLOATS.as_pointer())
    return pointer, builder.sub(sides[-1], places[-1])


def _move(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Load, or store the third value. The end of a row goes element by element."""
    pointer, left = _address(context, builder, signature, values)
    held, result = (cgutils.alloca_once(builder, _FLOATS) for _ in range(2))
    stores = len(values) == 3
    with builder.if_else(builder.icmp_signed(">=", left, left.type(WIDTH)), likely=True) as (whole, part):
        with whole:
            builder.store(values[2], pointer, 4) if stores else builder.store(builder.load(pointer, align=4), result)
        with part:
            builder.store(values[2] if stores else _FLOATS(None), held)
            cgutils.raw_memcpy(builder, *((pointer, held) if stores else (held, pointer)), left, 4)
            builder.store(builder.load(held), result)
    return context.get_dummy_value() if stores else builder.load(result)


def _holds_lanes(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """From a tuple `index` on along the last axis, with zeros past its end. One index fewer names a row of 16."""
    return (_LANES(array, index), _move) if _holds_lanes(array) else None


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    return (types.void(array, index, _LANES), _move) if _holds_lanes(array) else None


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.bitcast(_address(context, builder, signature, values)[0], cgutils.voidptr_t)
        _call("llvm.prefetch.p0", builder, pointer, _INT(0), _INT(3), _INT(1), result=ir.VoidType())
        return context.get_dummy_value()

    return types.void(array, index), lower
