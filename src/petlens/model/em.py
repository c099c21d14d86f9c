"""Ordered-subsets expectation maximisation. It lives with the model, whose own scatter needs an image."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from petlens.core.compute import Array, progress
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.imaging.resampling import resample

if TYPE_CHECKING:
    from petlens.model.likelihood import Likelihood

SUBSETS = 21  # per iteration of `recon`: a usual number, so that iterations compare with those of other programs
MOST_AVERAGED = 63  # updates. Earlier ones are too far from converged
SUBSET_PROMPTS_MM = 200_000  # over the voxel size; with fewer, voxels that a subset misses would be zeroed for good
LEAST_FACTOR = np.float32(0.05)  # of one update, so that a voxel which one subset misses can recover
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


def osem(likelihood: "Likelihood", schedule: Schedule, start: Volume | None = None, label: str | None = None) -> Volume:
    """x ← x · Aᵀ(1/λ) / Aᵀ1 for each subset in turn, from an even image or a `start` on any grid."""
    scan, seen, grid = likelihood.model.scan, likelihood.seen, likelihood.grid
    level = scan.prompts_in(likelihood.blocks) / likelihood.sensitivity.sum(dtype=float) / 2
    image = (seen * (level if start is None else resample(start, grid).data.clip(LEAST_START * level))).astype("f4")
    subsets, mean, averaged = likelihood.subsets(schedule.subsets), np.zeros_like(image), 0
    for step in progress(range(schedule.updates), schedule.updates, label):
        subset = subsets[step % len(subsets)]
        image *= np.maximum(subset.ratios(image) / subset.sensitivity, LEAST_FACTOR)
        image = np.maximum(image, np.float32(LEAST_LEVEL * level)) * seen
        if step >= schedule.updates - schedule.averaged:
            mean += (prompts := scan.prompts_in(subset.blocks)) * image
            averaged += prompts
    return Volume(mean / averaged, grid.affine)
