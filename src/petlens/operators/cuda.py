"""The back end for CUDA GPUs. It has the functions of `operators.host`, which says what each does.

An array crosses to the device in `put` and back in `get`, and nowhere else. Rays and cells are made by the CPU.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from petlens.core.compute import Array, stream
from petlens.operators import cuda_kernels as kernels
from petlens.operators.sweep import Background, Fan

BLOCK = 128
USED_MEMORY = 0.6  # of what is free, for a window's rays


def launch(kernel: Any, count: int, *arguments: Any) -> None:
    """Run a kernel on `count` threads. Its arrays are already on the device."""
    if count:
        kernel[-(-count // BLOCK), BLOCK](*arguments)


def _flat(array: Any) -> Any:
    return array.reshape(array.size)


def room_bytes() -> float:
    return USED_MEMORY * cuda.current_context().get_memory_info().free


def put(array: Array) -> Any:
    return cuda.to_device(np.ascontiguousarray(array))


def get(array: Any) -> Array:
    return array.copy_to_host()


def zeros(shape: Sequence[int]) -> Any:
    array = cuda.device_array(tuple(map(int, shape)), np.float32)
    launch(kernels.clear, array.size, _flat(array))
    return array


def sums_like(image: Any) -> Any:
    return zeros(image.shape)


def add_event_ratios(lots: Sequence[Any], rays: Callable[[Any], Any] | None, image: Any, sums: Any) -> None:
    for rows, background in (map(put, lot) for lot in stream(rays, lots)) if rays else lots:
        launch(kernels.event_ratios, len(rows), rows, background, _flat(image), image.shape, _flat(sums))


def add_cell_ratios(counts: Any, background: Background, fan: Fan, used: Any, image: Any, sums: Any) -> None:
    cells = len(fan.views) * math.prod(counts.shape[1:])
    launch(kernels.cell_ratios, cells, counts, tuple(background), tuple(fan), used, image, sums)


def add(target: Any, weight: float, source: Any) -> None:
    launch(kernels.add, source.size, _flat(target), np.float32(weight), _flat(source))


def collect(sums: Any, total: Any) -> None:
    launch(kernels.collect, total.size, _flat(sums), _flat(total))


def even_out(part: Any, whole: Any, inverse: Any, share: float, most: float) -> None:
    launch(kernels.even_out, part.size, _flat(part), _flat(whole), _flat(inverse), np.float32(share), np.float32(most))


def blur(source: Any, taps: Any, target: Any) -> None:
    first, second = zeros(source.shape), zeros(source.shape)
    for axis, (one, other) in enumerate(((source, first), (first, second), (second, target))):
        launch(kernels.blur, source.size, one, taps, axis, other)


def update(image: Any, ratios: Any, inverse: Any, scale: float, least_factor: float, least: float) -> None:
    numbers = map(np.float32, (scale, least_factor, least))
    launch(kernels.update, image.size, _flat(image), _flat(ratios), _flat(inverse), *numbers)


def read_planes(tables: Any, crossings: tuple[Array, ...], values: Array) -> None:
    found = cuda.device_array(values.shape, np.float32)
    launch(kernels.carry, values[..., 0].size, tuple(map(put, crossings)), False, tables, found)
    values[...] = get(found)


def add_planes(tables: Any, crossings: tuple[Array, ...], values: Array) -> None:
    launch(kernels.carry, values[..., 0].size, tuple(map(put, crossings)), True, tables, put(values))
