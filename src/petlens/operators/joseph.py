"""Joseph's projector for arbitrary lines, on any grid, with or without time of flight.

Lines are walked with no bounds tests, because the image is padded, and each thread adds into an image of its own.
"""

import numpy as np

from petlens.core.compute import Array, each, kernel, shares
from petlens.core.volume import Grid
from petlens.operators.lanes import WIDTH
from petlens.operators.rays import (
    AXIS,
    BACK,
    COUNT,
    DTOF,
    DU,
    DV,
    FIRST,
    FORWARD,
    INSIDE,
    LEAST,
    MOST,
    PAD,
    STEP,
    TOF,
    TOF_REACH,
    Rays,
    U,
    V,
    in_order,
    plan,
)
from petlens.operators.walk import accumulate, gather, lay


@kernel
def trace(rows: Array, image: Array, sums: Array, values: Array, mode: int) -> None:
    """FORWARD writes `values`; BACK adds them to `sums`; RATIO adds 1 / (integral + value) to `sums`."""
    strides = (image.shape[1] * image.shape[2], image.shape[2], 1)
    source, target = image.reshape(-1), sums.reshape(-1)
    cells = np.empty(max(image.shape) + WIDTH, np.uint32)
    weights = np.empty(4 * len(cells), np.float32)
    for n in range(len(rows)):
        axis, value = int(rows[n, AXIS]), values[n]
        main, side, up = strides[axis], strides[0 if axis else 1], strides[1 if axis == 2 else 2]
        line = int(rows[n, COUNT]), int(rows[n, FIRST]) * main, main, side, up
        course = rows[n, U], rows[n, DU], rows[n, V], rows[n, DV], rows[n, TOF], rows[n, DTOF], rows[n, STEP]
        lay(cells, weights, line, course)
        if mode != BACK:
            total = gather(source, cells, weights, line)
            if mode == FORWARD:
                values[n] = total
                continue
            value = np.float32(1) / (total + value) if LEAST < total + value < MOST else np.float32(0)
        accumulate(target, cells, weights, line, value)


def field_of_view(grid: Grid) -> Array:
    """The voxels inside the upright elliptic cylinder that fills a grid."""
    i, j = (np.linspace(-1, 1, size) for size in grid.shape[:2])
    return np.broadcast_to((i[:, None] ** 2 + j**2 <= 1)[..., None], grid.shape)


class Projector:
    """Line integrals in mm times the image's unit. With TOF they are densities, per mm along the line.

    A `rounded` projector ignores voxels outside `field_of_view`, which shortens most lines.
    """

    def __init__(self, grid: Grid, tof_sigma_mm: float | None = None, rounded: bool = False) -> None:
        self.grid, self.tof_sigma_mm, self.rounded = grid, tof_sigma_mm, rounded
        self._to_padded = (np.linalg.inv(grid.affine)[:3] + np.eye(4)[3] * PAD).astype(np.float32)

    def rays(self, starts_mm: Array, ends_mm: Array, tof_mm: Array | None = None) -> Rays:
        """From (3, n) float32 end points, and distances from each line's middle toward its end."""
        tof_mm = np.empty(0, np.float32) if tof_mm is None or self.tof_sigma_mm is None else tof_mm
        reach_mm = TOF_REACH * (self.tof_sigma_mm or 1.0)
        planned = plan(starts_mm, ends_mm, tof_mm, reach_mm, self._to_padded, np.array(self.grid.shape), self.rounded)
        rows, order = in_order(*planned)
        return Rays(rows, order, starts_mm.shape[1])

    def padded(self, image: Array | None = None) -> Array:
        """An image, or zeros, in the layout that `trace` works on."""
        padded = np.zeros(np.array(self.grid.shape) + 2 * PAD, np.float32)
        if image is not None:
            self.cropped(padded)[...] = image
        return padded

    def cropped(self, padded: Array) -> Array:
        return padded[INSIDE]

    def integrals(self, rays: Rays, padded: Array) -> Array:
        """In the order of tracing. Runs on the calling thread."""
        trace(rays.rows, padded, padded, values := np.empty(len(rays.order), np.float32), FORWARD)
        return values

    def add(self, rays: Rays, values: Array, sums: Array) -> None:
        """The transpose of `integrals`, added to padded sums."""
        trace(rays.rows, sums, sums, values.astype(np.float32), BACK)

    def forward(self, image: Array, starts_mm: Array, ends_mm: Array, tof_mm: Array | None = None) -> Array:
        """The integrals of an image along the lines between (3, n) points."""
        padded, integrals = self.padded(image), np.zeros(starts_mm.shape[1], np.float32)

        def work(part: slice) -> None:
            rays = self._part(part, starts_mm, ends_mm, tof_mm)
            integrals[part][rays.order] = self.integrals(rays, padded)

        each(work, [slice(*part) for part in shares(len(integrals))])
        return integrals

    def back(self, values: Array, starts_mm: Array, ends_mm: Array, tof_mm: Array | None = None) -> Array:
        """The transpose of `forward`."""

        def work(part: slice) -> Array:
            rays, sums = self._part(part, starts_mm, ends_mm, tof_mm), self.padded()
            self.add(rays, values[part][rays.order], sums)
            return sums

        return self.cropped(np.sum(each(work, [slice(*part) for part in shares(len(values))]), axis=0))

    def _part(self, part: slice, starts_mm: Array, ends_mm: Array, tof_mm: Array | None) -> Rays:
        starts_mm, ends_mm = (np.ascontiguousarray(points[:, part], np.float32) for points in (starts_mm, ends_mm))
        return self.rays(starts_mm, ends_mm, None if tof_mm is None else tof_mm[part].astype(np.float32))
