"""Ordered-subsets expectation maximisation. It lives with the model, whose own scatter needs an image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from petlens.core.compute import Array, progress
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.imaging.resampling import gaussian_taps, resample
from petlens.operators.backend import backend
from petlens.operators.rays import INSIDE, PAD

if TYPE_CHECKING:
    from petlens.model.likelihood import Likelihood

SUBSETS = 21  # per iteration of `recon`: a usual number, so that iterations compare with those of other programs
MOST_AVERAGED = 63  # updates. Earlier ones are too far from converged
SUBSET_PROMPTS_MM = 200_000  # over the voxel size; with fewer, voxels that a subset misses would be zeroed for good
LEAST_FACTOR = 0.05  # of one update, so that a voxel which one subset misses can recover
LEAST_START, LEAST_LEVEL = 0.01, 1e-9  # of an even image. The second is far above the subnormal numbers, which are slow


@dataclass(frozen=True)
class Schedule:
    """The steps that `osem` takes: `passes` over the events, each in `subsets` updates."""

    subsets: int
    passes: int

    @classmethod
    def of(cls, scan: Scan, blocks: Array, voxel_mm: float, updates: int, most_subsets: int = SUBSETS) -> "Schedule":
        """About `updates` steps, in whole passes. Few events make few subsets, and so more passes."""
        affordable = scan.prompts_in(blocks) * max(voxel_mm, 2) // SUBSET_PROMPTS_MM
        subsets = max(min(int(affordable), most_subsets, int(np.count_nonzero(scan.prompts[blocks]))), 1)
        return cls(subsets, max(round(updates / subsets), 1))

    @property
    def updates(self) -> int:
        return self.subsets * self.passes

    @property
    def averaged(self) -> int:
        """The last updates, whose mean is the result: the very last alone would carry the noise of its one subset."""
        return min(self.subsets, MOST_AVERAGED)


class Subsets(ABC):
    """Parts of a window's data, each with its share of the sensitivity. Images are padded, and the back end's."""

    shares: Array

    def begin_pass(self, number: int, image: Array, inverse: Array, sums: Array) -> None:  # noqa: B027  (optional)
        """`inverse` is one over the sensitivity. `sums` is at zero, and must be left so."""

    @abstractmethod
    def add_ratios(self, subset: int, image: Array, sums: Array) -> None:
        """Add one subset's Aᵀ(counts / λ), without the resolution model."""


def osem(likelihood: "Likelihood", schedule: Schedule, start: Volume | None = None, label: str | None = None) -> Volume:
    """x ← x · Aᵀ(counts / λ) / Aᵀ1 for each subset in turn, from an even image or a `start` on any grid.

    All arrays stay with the back end until the result.
    """
    scan, seen, grid, device = likelihood.model.scan, likelihood.seen, likelihood.grid, backend()
    level = scan.prompts_in(likelihood.blocks) / likelihood.sensitivity.sum(dtype=float) / 2
    first = seen * (level if start is None else resample(start, grid).data.clip(LEAST_START * level))
    image, inverse = (device.put(np.pad(each.astype("f4"), PAD)) for each in (first, seen / likelihood.sensitivity))
    mean, ratios, blurred = (device.zeros(image.shape) for _ in range(3))
    subsets, sums = likelihood.ordered(schedule), device.sums_like(image)
    taps = device.put(gaussian_taps(likelihood.psf_mm, grid.voxel_mm[0])) if likelihood.psf_mm else None
    for step in progress(range(schedule.updates), schedule.updates, label):
        if taps is not None:
            device.blur(image, taps, blurred)
        (number, subset), projected = divmod(step, schedule.subsets), image if taps is None else blurred
        if subset == 0:
            subsets.begin_pass(number, projected, inverse, sums)
        subsets.add_ratios(subset, projected, sums)
        device.collect(sums, ratios)
        if taps is not None:
            device.blur(ratios, taps, ratios)
        device.update(image, ratios, inverse, 1 / (share := subsets.shares[subset]), LEAST_FACTOR, LEAST_LEVEL * level)
        if step >= schedule.updates - schedule.averaged:
            device.add(mean, share / subsets.shares[-schedule.averaged :].sum(), image)
    return Volume(device.get(mean)[INSIDE].copy(), grid.affine)
