"""Sixteen float32 values as one number, for kernels that the compiler does not turn into vector instructions itself.

Inside a kernel, lanes are added, subtracted, multiplied and divided like numbers, with each other or with a number.
LLVM splits them to suit the processor. Nothing here checks bounds, and arrays are read as if flattened.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from petlens.core.compute import Array, inlined

WIDTH = 16
FLOAT, WORD, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS, LONGS = (ir.VectorType(kind, WIDTH) for kind in (FLOAT, WORD, LONG))
QUAD = ir.VectorType(FLOAT, 4)
ARITHMETIC = {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv"}


class Lanes(types.Type):
    pass


LANES = Lanes("lanes")
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def numbered(lanes: Any) -> Any:
    """A constant vector of lane numbers."""
    return ir.Constant(ir.VectorType(WORD, len(lanes)), list(lanes))


def spread(b: Any, value: Any, kind: Any) -> Any:
    """A vector with one value in every lane."""
    first = b.insert_element(kind(None), value, WORD(0))
    return b.shuffle_vector(first, first, numbered([0] * kind.count))


def _operands(context: Any, b: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        value if kind == LANES else spread(b, context.cast(b, value, kind, types.float32), FLOATS)
        for kind, value in zip(signature.args, arguments)
    ]


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return getattr(b, instruction)(*_operands(context, b, signature, arguments), flags=("contract",))

    type_callable(symbol)(lambda context: lambda one, other: LANES if LANES in (one, other) else None)
    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(symbol, *kinds)(emit)


for _symbol, _instruction in ARITHMETIC.items():
    _define(_symbol, _instruction)


def _address(context: Any, b: Any, signature: Any, arguments: Any, n: int = 0) -> Any:
    """Of element `arguments[n + 1]` in the array `arguments[n]`."""
    return b.gep(context.make_array(signature.args[n])(context, b, arguments[n]).data, [arguments[n + 1]])


@intrinsic
def filled(typing: Any, value: Any) -> Any:
    """One number in every lane."""
    return LANES(value), lambda *given: _operands(*given)[0]


@intrinsic
def shifted(typing: Any, values: Any, following: Any) -> Any:
    """`values` from its second lane on, and then the first of `following`."""
    order = numbered(range(1, WIDTH + 1))
    return LANES(LANES, LANES), lambda context, b, signature, arguments: b.shuffle_vector(*arguments, order)


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.load(b.bitcast(_address(context, b, signature, arguments), FLOATS.as_pointer()), align=4)

    return LANES(array, types.int64), emit


@intrinsic
def load_within(typing: Any, array: Any, start: Any) -> Any:
    """As `load`, with zeros for the lanes that lie past the array's end."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        first, result = _address(context, b, signature, arguments), cgutils.alloca_once(b, FLOATS)
        left = b.sub(context.make_array(signature.args[0])(context, b, arguments[0]).nitems, arguments[1])
        with b.if_else(b.icmp_signed(">=", left, LONG(WIDTH)), likely=True) as (whole, part):
            with whole:
                b.store(b.load(b.bitcast(first, FLOATS.as_pointer()), align=4), result)
            with part:
                spare = cgutils.alloca_once_value(b, FLOATS([0.0] * WIDTH))
                cgutils.memcpy(b, b.bitcast(spare, FLOAT.as_pointer()), first, left)
                b.store(b.load(spare), result)
        return b.load(result)

    return LANES(array, types.int64), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, values: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        b.store(arguments[2], b.bitcast(_address(context, b, signature, arguments), FLOATS.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, LANES), emit


@intrinsic
def store_folded(typing: Any, array: Any, start: Any, values: Any, share: Any) -> Any:
    """Store half as many numbers: those a `share` of the way from the first half of the lanes to the second."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        low, high = (
            b.shuffle_vector(arguments[2], arguments[2], numbered(range(n, n + WIDTH // 2))) for n in (0, WIDTH // 2)
        )
        mixed = b.fadd(low, b.fmul(spread(b, arguments[3], low.type), b.fsub(high, low)))
        b.store(mixed, b.bitcast(_address(context, b, signature, arguments), low.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, LANES, types.float32), emit


@intrinsic
def if_less(typing: Any, one: Any, other: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the lanes where one < other, and `otherwise` in the rest."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        left, right, *choices = _operands(context, b, signature, arguments)
        return b.select(b.fcmp_ordered("<", left, right), *choices)

    return LANES(one, other, chosen, otherwise), emit


@intrinsic
def truncated(typing: Any, values: Any) -> Any:
    """The whole part of each."""
    return LANES(LANES), lambda context, b, signature, arguments: b.sitofp(b.fptosi(arguments[0], WORDS), FLOATS)


@intrinsic
def neighbours(typing: Any, array: Any, start: Any, places: Any) -> Any:
    """array[start + places], and the elements after those. `places` are whole numbers."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        first, indices, pairs = _address(context, b, signature, arguments), b.fptosi(arguments[2], WORDS), LONGS(None)
        slots = cgutils.alloca_once_value(b, indices)  # a store and plain loads are quicker than a gather instruction
        b.fence("seq_cst", "singlethread")
        for lane in map(WORD, range(WIDTH)):
            index = b.zext(b.load(b.gep(b.bitcast(slots, WORD.as_pointer()), [lane])), LONG)
            pairs = b.insert_element(pairs, b.load(b.bitcast(b.gep(first, [index]), LONG.as_pointer()), align=4), lane)
        both = b.bitcast(pairs, ir.VectorType(FLOAT, 2 * WIDTH))
        halves = [b.shuffle_vector(both, both, numbered(range(side, 2 * WIDTH, 2))) for side in (0, 1)]
        return context.make_tuple(b, signature.return_type, halves)

    return types.UniTuple(LANES, 2)(array, types.int64, LANES), emit


@intrinsic
def add_four(typing: Any, target: Any, start: Any, source: Any, origin: Any, weight: Any) -> Any:
    """target[start : start + 4] += weight · source[origin : origin + 4]."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        to, of = (b.bitcast(_address(context, b, signature, arguments, n), QUAD.as_pointer()) for n in (0, 2))
        b.store(b.fadd(b.load(to, align=4), b.fmul(spread(b, arguments[4], QUAD), b.load(of, align=4))), to, align=4)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.float32), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to bring an element into the cache."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, WORD, WORD, WORD])
        address = b.bitcast(_address(context, b, signature, arguments), cgutils.voidptr_t)
        b.call(cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0"), [address, WORD(0), WORD(3), WORD(1)])
        return context.get_dummy_value()

    return types.void(array, types.int64), emit


@inlined
def add_scaled(target: Array, start: int, weight: float, source: Array, origin: int, length: int) -> None:
    """target[start:] += weight · source[origin:], for `length` elements of two flat arrays."""
    whole = length - length % WIDTH
    for n in range(0, whole, WIDTH):
        store(target, start + n, load(target, start + n) + weight * load(source, origin + n))
    for n in range(whole, length):
        target[np.uint64(start + n)] += weight * source[np.uint64(origin + n)]
