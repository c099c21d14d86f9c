"""The projector's inner loops, written as vector instructions because the compiler makes poor ones.

A line steps from plane to plane of its main axis and touches four voxels in each. `lay` writes, sixteen steps at a
time, the index of the first voxel to `cells[k]` and the four weights to `weights[4k : 4k + 4]`. `gather` and
`accumulate` then take a step in four to six instructions. Both arrays must hold a whole number of `WIDTH` steps.

`plain_steps` says the same in ordinary Python. Read it first; the tests hold the three to it.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from petlens.operators.lanes import FLOAT, FLOATS, LONG, QUAD, WIDTH, WORD, WORDS, numbered, spread

UNROLLED = 4
PAIR = ir.VectorType(FLOAT, 2)
FAST = ("fast",)


def plain_steps(line: tuple[int, ...], course: tuple[float, ...]) -> Iterator[tuple[int, float]]:
    """Each voxel that a line touches, by its index in the flattened image, with its weight in mm.

    `line` is the number of steps, the first index, and the strides of the main and the two other axes. `course` is
    (u, du, v, dv, t, dt, step): at step k the line is at (u + k du, v + k dv) on those two, and the time-of-flight
    kernel weights it by step · (1 − (t + k dt)²)⁵.
    """
    (count, first, main, side, up), (u, du, v, dv, t, dt, step) = line, course
    for k in range(count):
        (i, a), (j, b) = divmod(u + k * du, 1), divmod(v + k * dv, 1)
        weight = step * (1 - (t + k * dt) ** 2) ** 5
        for row, across in ((i, 1 - a), (i + 1, a)):
            for column, along in ((j, 1 - b), (j + 1, b)):
                yield int(first + k * main + row * side + column * up), weight * across * along


def _data(context: Any, b: Any, signature: Any, arguments: Any, count: int) -> list[Any]:
    return [context.make_array(kind)(context, b, array).data for kind, array in zip(signature.args[:count], arguments)]


def _groups(b: Any, count: Any, size: int) -> Any:
    return cgutils.for_range(b, b.udiv(b.add(count, LONG(size - 1)), LONG(size)))


def _emit_lay(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    cells, weights = _data(context, b, signature, arguments, 2)
    whole = cgutils.unpack_tuple(b, arguments[2])
    count, base, main, side, up = (spread(b, b.trunc(each, WORD), WORDS) for each in whole)
    u0, du, v0, dv, t0, dt, step = (spread(b, each, FLOATS) for each in cgutils.unpack_tuple(b, arguments[3]))
    with _groups(b, whole[0], WIDTH) as loop:
        start = b.mul(loop.index, LONG(WIDTH))
        k = b.add(spread(b, b.trunc(start, WORD), WORDS), numbered(range(WIDTH)))
        inside = b.icmp_signed("<", k, count)
        k = b.select(inside, k, WORDS([0] * WIDTH))  # steps past the end fall on the first, with no weight
        plane = b.sitofp(k, FLOATS)
        u, v, t = (
            b.fadd(first, b.fmul(plane, gain, flags=FAST), flags=FAST) for first, gain in ((u0, du), (v0, dv), (t0, dt))
        )
        i, j = b.fptosi(u, WORDS), b.fptosi(v, WORDS)
        index = b.add(b.add(base, b.mul(k, main)), b.add(b.mul(i, side), b.mul(j, up)))
        b.store(index, b.bitcast(b.gep(cells, [start]), WORDS.as_pointer()), align=4)
        bell = b.fsub(FLOATS([1.0] * WIDTH), b.fmul(t, t, flags=FAST), flags=FAST)
        square = b.fmul(bell, bell)
        weight = b.select(inside, b.fmul(b.fmul(step, bell), b.fmul(square, square)), FLOATS([0.0] * WIDTH))
        far, share = b.fmul(weight, b.fsub(u, b.sitofp(i, FLOATS))), b.fsub(v, b.sitofp(j, FLOATS))
        rows = []
        for row in (b.fsub(weight, far), far):
            high = b.fmul(row, share)
            rows.append(b.shuffle_vector(b.fsub(row, high), high, numbered(range(2 * WIDTH))))
        quads = b.shuffle_vector(
            *rows, numbered([lane + corner * WIDTH for lane in range(WIDTH) for corner in range(4)])
        )
        b.store(quads, b.bitcast(b.gep(weights, [b.mul(start, LONG(4))]), quads.type.as_pointer()), align=4)
    return context.get_dummy_value()


def _step(b: Any, rows: list[Any], cell: Any, shares: Any, up: Any, value: Any) -> Any:
    """The weighted voxels of one step; with a `value`, add that to them instead. `up` is None if it is 1."""
    places = [b.gep(row, [cell]) for row in rows]
    if up is None:
        places = [b.bitcast(place, PAIR.as_pointer()) for place in places]
        voxels = b.shuffle_vector(*(b.load(place, align=4) for place in places), numbered(range(4)))
    else:
        places, voxels = [each for place in places for each in (place, b.gep(place, [up]))], QUAD(None)
        for lane, place in enumerate(places):
            voxels = b.insert_element(voxels, b.load(place), WORD(lane))
    if value is None:
        return b.fmul(voxels, shares, flags=FAST)
    sums = b.fadd(voxels, b.fmul(value, shares, flags=FAST), flags=FAST)
    for n, place in enumerate(places):
        part = (
            b.shuffle_vector(sums, sums, numbered([2 * n, 2 * n + 1]))
            if up is None
            else b.extract_element(sums, WORD(n))
        )
        b.store(part, place, align=4)
    return None


def _emit_walk(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    image, cells, weights = _data(context, b, signature, arguments, 3)
    count, _, _, side, up = cgutils.unpack_tuple(b, arguments[3])
    value = spread(b, arguments[4], QUAD) if len(arguments) > 4 else None
    rows = [image, b.gep(image, [side])]
    totals = [cgutils.alloca_once_value(b, QUAD([0.0] * 4)) for _ in range(UNROLLED)]
    with b.if_else(b.icmp_signed("==", up, LONG(1))) as branches:
        for branch, stride in zip(branches, (None, up)):
            with branch, _groups(b, count, UNROLLED) as loop:
                for offset, total in enumerate(totals):
                    k = b.add(b.mul(loop.index, LONG(UNROLLED)), LONG(offset))
                    shares = b.load(b.bitcast(b.gep(weights, [b.mul(k, LONG(4))]), QUAD.as_pointer()), align=4)
                    product = _step(b, rows, b.zext(b.load(b.gep(cells, [k])), LONG), shares, stride, value)
                    if product is not None:
                        b.store(b.fadd(b.load(total), product, flags=("contract",)), total)
    summed = reduce(b.fadd, map(b.load, totals))
    return reduce(b.fadd, (b.extract_element(summed, WORD(lane)) for lane in range(4)))


LINE = types.UniTuple(types.int64, 5)


@intrinsic
def lay(typing: Any, cells: Any, weights: Any, line: Any, course: Any) -> Any:
    """Store what `plain_steps` yields."""
    return types.void(cells, weights, LINE, types.UniTuple(types.float32, 7)), _emit_lay


@intrinsic
def gather(typing: Any, image: Any, cells: Any, weights: Any, line: Any) -> Any:
    """The weighted sum along a line."""
    return types.float32(image, cells, weights, LINE), _emit_walk


@intrinsic
def accumulate(typing: Any, image: Any, cells: Any, weights: Any, line: Any, value: Any) -> Any:
    """The transpose of `gather`."""
    return types.float32(image, cells, weights, LINE, types.float32), _emit_walk
