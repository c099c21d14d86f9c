"""The back end for CPUs: what an iteration does to arrays that stay in place for a whole reconstruction.

`operators.cuda` has the same functions, and `operators.backend` chooses. Images are padded as `Projector`'s are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, each, kernel, shares, turns
from petlens.operators.joseph import trace
from petlens.operators.lanes import add_scaled
from petlens.operators.rays import INSIDE, RATIO
from petlens.operators.stacks import add_planes, read_planes  # noqa: F401  (part of every back end)
from petlens.operators.sweep import Background, Fan, sweep


def room_bytes() -> float:
    """How much of a window's events may be kept from one pass to the next."""
    return 4e8


def put(array: Array) -> Array:
    """An array where the back end works on it. It may be the given one."""
    return array


def get(array: Array) -> Array:
    return array


def zeros(shape: Sequence[int]) -> Array:
    return np.zeros(shape, np.float32)


def sums_like(image: Array) -> Array:
    """Zeros for the `add_` functions to add to: an image for each thread."""
    return zeros((len(turns()), *image.shape))


def add_event_ratios(lots: Sequence[Any], rays: Callable[[Any], Any] | None, image: Array, sums: Array) -> None:
    """Add the back-projection of 1 / (line integral + background) over some lots of events.

    A lot is `Rays.rows` and their backgrounds, already `put`; or else `rays` makes those from it.
    """

    def work(first: int) -> None:
        for lot in lots[first :: len(sums)]:
            rows, background = rays(lot) if rays else lot
            trace(rows, image, sums[first], background, RATIO)

    each(work, range(len(sums)))


def add_cell_ratios(counts: Array, background: Background, fan: Fan, used: Array, image: Array, sums: Array) -> None:
    """The same for counts / (line integral + background) over some views of cells, in the `used` columns."""
    each(lambda n: sweep(image, used, sums[n], fan, counts, background, (n, len(sums)), RATIO), range(len(sums)))


@kernel
def _add(target: Array, weight: float, source: Array) -> None:
    add_scaled(target, 0, np.float32(weight), source, 0, len(source))


def add(target: Array, weight: float, source: Array) -> None:
    """target += weight · source. Of several images in `target`, only the first takes it."""
    _add(target.reshape(-1), float(weight), source.reshape(-1))


@kernel
def _collect(sums: Array, total: Array, start: int, stop: int) -> None:
    for thread in range(len(sums)):
        for n in range(np.uint64(start), np.uint64(stop)):
            total[n], sums[thread, n] = sums[thread, n] + (total[n] if thread else np.float32(0)), 0


def collect(sums: Array, total: Array) -> None:
    """Move the sums into one image, and leave them at zero."""
    each(lambda part: _collect(sums.reshape(len(sums), -1), total.reshape(-1), *part), shares(total.size))


@kernel
def _even_out(part: Array, whole: Array, inverse: Array, share: float, most: float) -> None:
    for n in range(len(part)):
        limit = np.float32(most * share) / inverse[n] if inverse[n] > 0 else np.float32(0)
        part[n] = min(max(np.float32(share) * whole[n] - part[n], -limit), limit)


def even_out(part: Array, whole: Array, inverse: Array, share: float, most: float) -> None:
    """part ← share · whole − part, within ± most · share / inverse."""
    _even_out(part.reshape(-1), whole.reshape(-1), inverse.reshape(-1), share, most)


def blur(source: Array, taps: Array, target: Array) -> None:
    """Convolve along each axis. The padding is left out. `target` may be `source`."""
    data = source[INSIDE]
    for axis in range(3):
        data = ndimage.correlate1d(data, taps, axis, mode="constant")
    target[INSIDE] = data


@kernel
def _update(image: Array, ratios: Array, inverse: Array, scale: float, least_factor: float, least: float) -> None:
    f = np.float32
    for n in range(len(image)):
        value = max(image[n] * max(ratios[n] * inverse[n] * f(scale), f(least_factor)), f(least))
        image[n] = value if inverse[n] > 0 else f(0)


def update(image: Array, ratios: Array, inverse: Array, scale: float, least_factor: float, least: float) -> None:
    """image ← max(image · max(scale · ratios · inverse, least_factor), least), and 0 where `inverse` is."""
    _update(image.reshape(-1), ratios.reshape(-1), inverse.reshape(-1), scale, least_factor, least)
