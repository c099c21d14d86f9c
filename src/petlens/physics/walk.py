"""The projector's inner loop, written as vector instructions because the compiler leaves it scalar.

A line steps from plane to plane of its main axis and touches four voxels in each. Its place on the other two axes is
kept in 32.32 fixed point: the high words give the voxel, and the low words, added in a vector with wrap-around, give
the four bilinear weights with no floor or branch.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT, WORD, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
PAIR, QUAD, WORDS = ir.VectorType(FLOAT, 2), ir.VectorType(FLOAT, 4), ir.VectorType(WORD, 4)
FAST = ("fast",)
ONE = float(1 << 32)  # in fixed point
WEIGHT_UNIT = 2.0**-48  # a product of two weights of 24 bits


def _lanes(*lanes: int) -> Any:
    return ir.Constant(ir.VectorType(WORD, len(lanes)), lanes)


def _spread(b: Any, value: Any, kind: Any = QUAD) -> Any:
    first = b.insert_element(kind(None), value, WORD(0))
    return b.shuffle_vector(first, first, _lanes(0, 0, 0, 0))


def _fractions(b: Any, place: Any, step: Any, far: tuple[int, ...]) -> tuple[Any, Any]:
    """The fraction in the `far` lanes and its complement in the others, and what each lane gains per step."""
    flip = _lanes(*(0 if lane else -1 for lane in far))
    start, gain = (b.xor(_spread(b, b.trunc(each, WORD), WORDS), flip) for each in (place, step))
    return start, b.sub(gain, flip)


def _loop(
    b: Any, image: Any, line: list[Any], bell: list[Any], value: Any, total: Any, paired: bool, timed: bool
) -> None:
    count, base, main, side, up, u, du, v, dv = line
    moving = [(base, main), (u, du), (v, dv), _fractions(b, u, du, (0, 0, 1, 1)), _fractions(b, v, dv, (0, 1, 0, 1))]
    moving += [(_spread(b, bell[0]), _spread(b, bell[1]))] * timed
    slots = [cgutils.alloca_once_value(b, start) for start, _ in moving]
    with cgutils.for_range(b, count):
        now = [b.load(slot) for slot in slots]
        for slot, current, (_, gain) in zip(slots, now, moving):
            b.store(b.fadd(current, gain) if current.type == QUAD else b.add(current, gain), slot)
        i, j = (b.lshr(place, LONG(32)) for place in now[1:3])
        near = b.gep(image, [b.add(b.add(now[0], b.mul(i, side)), j if paired else b.mul(j, up))])
        rows = [near, b.gep(near, [side])]
        weights = b.fmul(*(b.sitofp(b.lshr(fraction, _lanes(8, 8, 8, 8)), QUAD) for fraction in now[3:5]))
        if timed:
            root = b.fsub(QUAD([1.0] * 4), b.fmul(now[5], now[5], flags=FAST), flags=FAST)
            square = b.fmul(root, root)
            weights = b.fmul(b.fmul(weights, root), b.fmul(square, square))
        if paired:
            places = [b.bitcast(row, PAIR.as_pointer()) for row in rows]
            voxels = b.shuffle_vector(*(b.load(place, align=4) for place in places), _lanes(0, 1, 2, 3))
        else:
            places, voxels = [place for row in rows for place in (row, b.gep(row, [up]))], QUAD(None)
            for lane, place in enumerate(places):
                voxels = b.insert_element(voxels, b.load(place), WORD(lane))
        if value is None:
            b.store(b.fadd(b.load(total), b.fmul(voxels, weights)), total)
        else:
            sums = b.fadd(voxels, b.fmul(value, weights, flags=FAST), flags=FAST)
            for n, place in enumerate(places):
                part = (
                    b.shuffle_vector(sums, sums, _lanes(2 * n, 2 * n + 1))
                    if paired
                    else b.extract_element(sums, WORD(n))
                )
                b.store(part, place, align=4)


def _emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    image = context.make_array(signature.args[0])(context, b, arguments[0]).data
    line, bell = cgutils.unpack_tuple(b, arguments[1]), cgutils.unpack_tuple(b, arguments[2])
    value = _spread(b, b.fmul(arguments[3], FLOAT(WEIGHT_UNIT))) if len(arguments) > 3 else None
    total = cgutils.alloca_once_value(b, QUAD([0.0] * 4))
    neighbours, untimed = b.icmp_signed("==", line[4], LONG(1)), b.fcmp_ordered("==", bell[1], FLOAT(0))
    with b.if_else(neighbours) as (paired, apart):
        with paired, b.if_else(untimed) as (plain, timed):
            with plain:
                _loop(b, image, line, bell, value, total, paired=True, timed=False)
            with timed:
                _loop(b, image, line, bell, value, total, paired=True, timed=True)
        with apart:
            _loop(b, image, line, bell, value, total, paired=False, timed=True)
    p, q, r, s = (b.extract_element(b.load(total), WORD(lane)) for lane in range(4))
    return b.fmul(b.fadd(b.fadd(p, q), b.fadd(r, s)), FLOAT(WEIGHT_UNIT))


@intrinsic
def gather(typing: Any, image: Any, line: Any, bell: Any) -> Any:
    """The weighted sum along a line.

    `line` is nine integers: steps, first index, the strides of the main and the two other axes, then u, du, v and dv
    in fixed point. `bell` is (t, dt), and each step is also weighted by (1 - t²)⁵.
    """
    return types.float32(image, types.UniTuple(types.int64, 9), types.UniTuple(types.float32, 2)), _emit


@intrinsic
def scatter(typing: Any, image: Any, line: Any, bell: Any, value: Any) -> Any:
    """The transpose of `gather`."""
    return types.float32(image, types.UniTuple(types.int64, 9), types.UniTuple(types.float32, 2), types.float32), _emit
