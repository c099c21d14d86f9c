"""The projector's and the tracker's heavy loops on a CUDA GPU. Their geometry is planned by the CPU's own code."""

import threading
from typing import Any

import numpy as np
from numba import cuda

from petlens.core.compute import Array
from petlens.operators.joseph import LEAST, MOST
from petlens.operators.rays import AXIS, BACK, COUNT, DTOF, DU, DV, FIRST, FORWARD, STEP, TOF, U, V

BLOCK = 128
_turn = threading.Lock()
_resident: list[Any] = [None, None]


def launch(function: Any, count: int, read: tuple[Any, ...], written: tuple[Array, ...]) -> None:
    """Run `function(*read, *written)` on `count` threads, and copy the `written` arrays back."""
    if count == 0:
        return
    with _turn:
        given = [
            cuda.to_device(np.ascontiguousarray(each)) if isinstance(each, np.ndarray) else each
            for each in (*read, *written)
        ]
        function[-(-count // BLOCK), BLOCK](*given)
        for array, copy in zip(written, given[len(read) :]):
            array[...] = copy.copy_to_host()


@cuda.jit
def trace_kernel(rows: Any, image: Any, shape: Any, mode: int, sums: Any, values: Any) -> None:
    n = cuda.grid(1)
    if n >= len(rows):
        return
    axis, one = int(rows[n, AXIS]), np.float32(1)
    main = shape[1] * shape[2] if axis == 0 else shape[2] if axis == 1 else 1
    side, up = shape[2] if axis == 0 else shape[1] * shape[2], shape[2] if axis == 2 else 1
    value = values[n]
    for adding in range(1 if mode == BACK else 0, 1 if mode == FORWARD else 2):
        total = np.float32(0)
        for k in range(int(rows[n, COUNT])):
            plane = np.float32(k)
            u, v = rows[n, U] + plane * rows[n, DU], rows[n, V] + plane * rows[n, DV]
            t = rows[n, TOF] + plane * rows[n, DTOF]
            bell, a, b = one - t * t, u - np.float32(int(u)), v - np.float32(int(v))
            weight = rows[n, STEP] * bell * (bell * bell) * (bell * bell)
            for corner in range(4):
                index = (int(rows[n, FIRST]) + k) * main + (int(u) + corner // 2) * side + (int(v) + corner % 2) * up
                share = weight * (a if corner // 2 else one - a) * (b if corner % 2 else one - b)
                if adding:
                    cuda.atomic.add(sums, index, share * value)
                else:
                    total += share * image[index]
        if mode == FORWARD:
            values[n] = total
        elif not adding:
            value = one / (total + value) if LEAST < total + value < MOST else np.float32(0)


def trace(rows: Array, image: Array, sums: Array, values: Array, mode: int) -> None:
    target = np.zeros(1, np.float32) if mode == FORWARD else sums.reshape(-1)
    launch(trace_kernel, len(rows), (rows, image.reshape(-1), np.array(image.shape), mode), (target, values))


@cuda.jit
def carry_kernel(
    planes: Any,
    starts: Any,
    weights: Any,
    crossing: Any,
    offsets_mm: Any,
    heights_mm: Any,
    adding: bool,
    source: Any,
    target: Any,
) -> None:
    """`source` is the sinograms and `target` the tables if `adding`, and else the reverse.

    Tables are (channels, planes, u, z).
    """
    n, one = cuda.grid(1), np.float32(1)
    if n >= offsets_mm.size * len(heights_mm):
        return
    row, height = n // len(heights_mm), n % len(heights_mm)
    view, offset = row // offsets_mm.shape[1], row % offsets_mm.shape[1]
    _, count, rows, columns = target.shape if adding else source.shape
    slope, slopes = 0, count // len(planes)
    while starts[slope + 1] <= height:
        slope += 1
    m = crossing[view, slope]
    u = m[0, 0] * offsets_mm[view, offset] + m[0, 2] + m[0, 1] * heights_mm[height]
    z = m[1, 0] * offsets_mm[view, offset] + m[1, 2] + m[1, 1] * heights_mm[height]
    if not (0 <= u < rows - 1 and 0 <= z < columns - 1):
        return
    a, b = u - np.float32(int(u)), z - np.float32(int(z))
    for channel in range(len(source)):
        total = np.float32(0)
        for corner in range(16):
            near = planes[view, slope, corner // 4]
            i, j = int(u) + corner // 2 % 2, int(z) + corner % 2
            place = (channel, near[0] * slopes + near[1], rows - 1 - i if near[2] else i, j)
            share = (
                weights[view, slope, corner // 4] * (a if corner // 2 % 2 else one - a) * (b if corner % 2 else one - b)
            )
            if adding:
                cuda.atomic.add(target, place, share * source[channel, view, offset, height])
            else:
                total += share * source[place]
        if not adding:
            target[channel, view, offset, height] = total


def carry(tables: Array, values: Array, geometry: tuple[Array, ...], adding: bool) -> None:
    """The tables last read stay on the GPU, so they must not be changed in place. They have the sinograms' views."""
    flat = tables.reshape(len(tables), -1, *tables.shape[3:])
    if adding:
        launch(carry_kernel, values[0].size, (*geometry, True, values), (flat,))
        return
    with _turn:
        if _resident[0] is not tables:
            _resident[:] = tables, cuda.to_device(flat)
        on_device = _resident[1]
    launch(carry_kernel, values[0].size, (*geometry, False, on_device), (values,))
