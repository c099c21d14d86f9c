"""The subsets in which `osem` takes binned counts."""

import math
from typing import TYPE_CHECKING

import numpy as np

from petlens.core.compute import Array
from petlens.core.scanner import GOLDEN
from petlens.core.volume import Grid
from petlens.model.em import Subsets
from petlens.operators.backend import backend
from petlens.operators.histogram import SPLINE_VARIANCE
from petlens.operators.joseph import field_of_view
from petlens.operators.rays import PAD, TOF_REACH
from petlens.operators.sweep import Background, Fan

if TYPE_CHECKING:
    from petlens.model.binned import Binned

ANCHORED_PASSES = (0, 2, 6, 14, 30)  # the image moves less and less
MOST_OFFSET = 0.8  # of a subset's sensitivity. From 1 on, a voxel that few events cross could grow without them


class Views(Subsets):
    """Subsets of views, in an order that keeps successive ones far apart.

    Each sees its own part of a voxel, which the gaps between detectors change by several percent. That part is
    measured and evened out: at an anchor image x₀, a subset's ratios Rₖ(x) get the offset shareₖ · Σ R(x₀) − Rₖ(x₀).
    An update at the anchor is then that of all the data, with none of a subset's noise.
    """

    def __init__(self, binned: "Binned", grid: Grid, count: int) -> None:
        self._device = backend()
        (lines, counts), put = binned.counts_for(grid), self._device.put
        stride = min((n for n in range(1, count + 1) if math.gcd(n, count) == 1), key=lambda n: abs(n - GOLDEN * count))
        chosen = [np.arange(stride * subset % count, lines.shape[0], count) for subset in range(count)]
        sigma_mm = math.hypot(
            binned.model.scanner.tof_sigma_mm or 0, np.ptp(binned.places_mm[:2]) * SPLINE_VARIANCE**0.5
        )
        shared = put(lines.slopes), put(binned.places_mm / lines.step_mm), TOF_REACH * sigma_mm / lines.step_mm
        self._fans = [
            Fan(put(views), put(lines.angles_rad[views]), *shared, lines.step_mm, lines.aside) for views in chosen
        ]
        even, timed, timing, scale = binned.background(lines)
        self._counts, self._background = put(counts), Background(put(even), put(timed), put(timing), scale)
        self._used = put(np.pad(field_of_view(grid)[..., 0], PAD))
        self._offsets = [self._device.zeros(np.add(grid.shape, 2 * PAD)) for _ in range(count + 1)]
        self.shares = np.array(list(map(len, chosen))) / lines.shape[0]

    def begin_pass(self, number: int, image: Array, inverse: Array, sums: Array) -> None:
        if number not in ANCHORED_PASSES:
            return
        device, (*offsets, total) = self._device, self._offsets
        for fan, offset in zip(self._fans, offsets):
            device.add_cell_ratios(self._counts, self._background, fan, self._used, image, sums)
            device.collect(sums, offset)
        for offset in offsets:
            device.add(sums, 1, offset)
        device.collect(sums, total)
        for offset, share in zip(offsets, self.shares):
            device.even_out(offset, total, inverse, share, MOST_OFFSET)

    def add_ratios(self, subset: int, image: Array, sums: Array) -> None:
        self._device.add_cell_ratios(self._counts, self._background, self._fans[subset], self._used, image, sums)
        self._device.add(sums, 1, self._offsets[subset])
