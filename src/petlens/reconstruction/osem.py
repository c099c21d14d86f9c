"""List-mode ordered-subsets expectation maximisation. Events are read afresh for every pass, so memory stays flat."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd

import numpy as np

from petlens.core.compute import Array, each, progress, shares
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.imaging.resampling import smooth
from petlens.physics.joseph import Projector
from petlens.reconstruction.model import Model

SUBSETS = 21
MOST_AVERAGED = 63
SUBSET_PROMPTS_MM = 200_000  # over the voxel size; with fewer, voxels that a subset misses would be zeroed for good
BATCH_EVENTS = 1 << 18


class Likelihood:
    """The events of some blocks, on one image grid.

    Unless `timed` is false, time of flight is used where there is any.
    """

    def __init__(self, model: Model, sensitivity: Volume, psf_mm: float = 0.0, timed: bool = True) -> None:
        self.model, self.psf_mm = model, psf_mm
        scanner, grid = model.scan.scanner, sensitivity.grid
        self.projector = Projector(grid, scanner.tof_sigma_mm if timed else None, rounded=True)
        self._affine = grid.affine
        self.sensitivity = self.blur(sensitivity.data) * (sensitivity.data > 0)

    def blur(self, image: Array) -> Array:
        return smooth(Volume(image, self._affine), self.psf_mm).data if self.psf_mm else image

    def ratios(self, image: Array, blocks: Array) -> Array:
        """The back-projection of 1 / expectation along every event. Less the sensitivity, it is the gradient."""
        model, projector = self.model, self.projector
        padded = projector.padded(self.blur(image))

        def work(part: tuple[int, int]) -> Array:
            sums = projector.padded()
            for batch in model.scan.batches(blocks[slice(*part)], BATCH_EVENTS):
                events = model.scan.read(batch)
                terms = model.terms(events if projector.tof_sigma_mm else replace(events, tof_mm=None), dithered=True)
                rays = projector.rays(terms.starts_mm, terms.ends_mm, terms.tof_mm)
                projector.add_ratios(rays, padded, model.background(terms[rays.order]), sums)
            return sums

        return self.blur(projector.cropped(reduce(iadd, each(work, shares(len(blocks))))))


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


def _subsets(blocks: Array, count: int) -> list[Array]:
    """Short runs of blocks, dealt out in turn, so that every subset sees every pose."""
    turn = np.arange(len(blocks)) // int(np.clip(len(blocks) // (count * 100), 1, 8)) % count
    return [blocks[turn == subset] for subset in range(count)]


def osem(
    likelihood: Likelihood, blocks: Array, schedule: Schedule, start: Array | None = None, label: str | None = None
) -> Array:
    """x ← x · Aᵀ(1 / λ) / (share · Aᵀ1), over each subset's events, where `share` is its part of all the prompts."""
    scan = likelihood.model.scan
    seen, prompts = likelihood.sensitivity > 0, scan.prompts_in(blocks)
    inverse = np.where(seen, 1 / np.maximum(likelihood.sensitivity, np.float32(1e-30)), np.float32(0))
    level = prompts / likelihood.sensitivity.sum(dtype=float) / 2
    image = (seen * (level if start is None else np.maximum(start, 0.01 * level))).astype(np.float32)
    subsets = _subsets(blocks[scan.prompts[blocks] > 0], schedule.subsets)
    mean, averaged = np.zeros_like(image), np.float32(0)
    for step in progress(range(schedule.updates), schedule.updates, label):
        subset = subsets[step % len(subsets)]
        share = np.float32(scan.prompts_in(subset) / prompts)
        image *= np.maximum(likelihood.ratios(image, subset) * inverse / share, np.float32(0.05))
        image[image < 1e-9 * level] = 1e-9 * level  # far above the subnormal numbers, which are slow
        image *= seen
        if step >= schedule.updates - schedule.averaged:
            mean += share * image
            averaged += share
    return mean / averaged
