"""A window's scatter: simulated from a rough image, and scaled to the lines that miss the head.

Those *tails* count only scatter and randoms. Two sources are scaled to them: the activity in the image, and any body
beyond the scanner's ends, which cannot be imaged and is taken as evenly active.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, each
from petlens.core.volume import MATTER_PER_CM, WATER_PER_CM, Grid, Volume
from petlens.imaging.resampling import resample, resample_once, smooth
from petlens.model.em import Schedule, osem
from petlens.model.field import image_grid
from petlens.model.likelihood import BATCH_EVENTS, Likelihood
from petlens.model.scatter import RAY_VOXEL_MM, Scatter, simulate_scatter
from petlens.operators.joseph import Projector

if TYPE_CHECKING:
    from petlens.model.system import SystemModel, Terms

ROUGH_MM, ROUGH_UPDATES, ROUGH_PROMPTS = 5.0, 20, 3e6
START_FWHM_MM = 6.0  # takes the noise of a sample out of an image that others start from
TRIALS = (3e5, 2e6)  # of pairs, by the prompts. The most make their sum over the tails right to 0.1%
TAIL_REACH_MM = 190.0  # from the head. Further out, multiple scatter and the scanner's own parts take over
NEAR_MM, BEYOND_MM = 60.0, 150.0  # past the scanner's ends: matter that scatters the head's photons; and any source
NECK_MM2 = 2000.0  # a slice with this much tissue is not yet the end of a body
SCALE_ERROR = 0.15  # of the simulation's own scale, given an energy window that is only nominal
OUTSIDE_ERROR = 3.0  # the body outside holds about as much per ml as the head, give or take this many times that


def _slab(mumap: Volume, low_mm: float, high_mm: float) -> Volume:
    corners_mm = np.array(mumap.bounds_mm(RAY_VOXEL_MM))
    corners_mm[:, 2] = low_mm, high_mm
    return resample_once(mumap, Grid.covering(corners_mm[0], corners_mm[1], RAY_VOXEL_MM))


def head_scatter(model: "SystemModel", pose: Array, activity: Volume) -> Scatter:
    """The scatter of the activity in an image, by the head and the hardware, for a head at a 4 × 4 `pose`."""
    assert model.attenuation is not None
    scanner, hardware = model.scanner, model.detection.hardware
    near = _slab(
        model.attenuation.mumap, *(np.array(scanner.axial_range_mm) - pose[2, 3].round(-1) + (-NEAR_MM, NEAR_MM))
    )
    return simulate_scatter(scanner, pose, activity, near, hardware.mumap if hardware else None)


def _outside_scatter(model: "SystemModel", pose: Array) -> Scatter | None:
    """That of a unit of activity in all tissue beyond the ends. A map that stops there, in mid-neck, is continued."""
    assert model.mumap is not None
    low_mm, high_mm = np.array(model.scanner.axial_range_mm) - pose[2, 3]
    mu = _slab(model.mumap, low_mm - BEYOND_MM, high_mm + BEYOND_MM)
    mu = mu.holding(mu.data.copy())
    heights_mm = mu.affine[2, 3] + RAY_VOXEL_MM * np.arange(mu.data.shape[2])
    filled = np.flatnonzero((mu.data > WATER_PER_CM / 2).sum((0, 1)) * RAY_VOXEL_MM**2 > NECK_MM2)
    if len(filled) > 1 and heights_mm[filled[0]] < low_mm + 3 * RAY_VOXEL_MM:
        mu.data[..., : filled[1]] = mu.data[..., filled[1], None]
    outside = (mu.data > WATER_PER_CM / 2) & ((heights_mm < low_mm) | (heights_mm > high_mm))
    return simulate_scatter(model.scanner, pose, mu.holding(outside), mu, None) if outside.any() else None


@dataclass(frozen=True, eq=False)
class Tails:
    """The model at the prompts of a sample that lie in the tails, and at pairs that stand for all, in or out of them.

    `gains` turns a value at each of those pairs into its counts in the sample. `pose` is the sample's mean.
    """

    prompts: list["Terms"]
    pairs: "Terms"
    gains: Array
    in_tails: Array
    pose: Array

    @classmethod
    def of(cls, model: "SystemModel", blocks: Array, grid: Grid) -> "Tails":
        """`grid` holds the head. A line is in the tails if it misses all matter and activity, by a voxel."""
        assert model.mumap is not None and model.head is not None
        wide = Grid.centred(tuple(np.array(grid.shape) + 8), grid.voxel_mm[0], grid.centre_mm)
        active = ndimage.binary_erosion(resample(model.head, wide).data > 0.5, iterations=2)
        shadow = ndimage.binary_dilation((resample_once(model.mumap, wide).data > MATTER_PER_CM) | active)

        def in_tails(terms: "Terms") -> Array:
            along, toward = terms.ends_mm - terms.starts_mm, wide.centre_mm.astype("f4")[:, None] - terms.starts_mm
            near = np.abs(along[0] * toward[1] - along[1] * toward[0]) < TAIL_REACH_MM * np.hypot(along[0], along[1])
            return near & (terms.gain > 0) & (Projector(wide).forward(shadow, terms.starts_mm, terms.ends_mm) == 0)

        def of_prompts(batch: Array) -> "Terms":
            terms = model.terms(model.scan.read(batch))
            return terms[np.flatnonzero(in_tails(terms))]

        prompts = each(of_prompts, model.scan.batches(blocks, BATCH_EVENTS))
        pairs, exposure = model.sample_pairs(blocks, int(np.clip(model.scan.prompts_in(blocks), *TRIALS)))
        return cls(prompts, pairs, exposure * pairs.gain, in_tails(pairs), model.mean_pose(blocks))

    def fit(self, sources: list[Scatter], priors: Array, errors: Array) -> tuple[Array, Array]:
        """The sources' scales a ≥ 0, and the counts that each then gives on all lines. They maximise

        Σ_prompts log(a · scatter + randoms / gain) − a · (counts in the tails) − ½ Σ ((a − prior) / error)²
        """
        *batches, at_pairs = each(
            lambda terms: np.array([terms.scatter(source) for source in sources], float), [*self.prompts, self.pairs]
        )
        at_prompts, randoms = np.hstack(batches), np.concatenate([terms.randoms / terms.gain for terms in self.prompts])
        in_tails = at_pairs @ (self.gains * self.in_tails)
        scales, floor = priors, 1e-3 * (priors @ at_pairs).mean() + 1e-30
        for _ in range(12):
            ratios = at_prompts / (scales @ at_prompts + randoms + floor)
            gradient = ratios.sum(1) - in_tails - (scales - priors) / errors**2
            curvature, free = ratios @ ratios.T + np.diag(errors**-2), (scales > 1e-3 * priors) | (gradient > 0)
            step = np.zeros(len(scales))
            step[free] = np.linalg.solve(curvature[np.ix_(free, free)], gradient[free])
            scales = np.maximum(scales + step, scales / 4)
        return scales, scales * (at_pairs @ self.gains)


def with_scatter(model: "SystemModel", blocks: Array, like: "SystemModel | None" = None) -> "SystemModel":
    """The model of a window with its scatter, the share of scattered prompts, and the rough image behind them.

    The image needs the scatter, and the scatter the image, so there are two rounds. If a longer window `like` this one
    has its scatter, that stands in for the first.
    """
    scan, grid = model.scan, image_grid(model, ROUGH_MM)
    sample = scan.sample(blocks, ROUGH_PROMPTS)
    likelihood, schedule = Likelihood(model, sample, grid), Schedule.of(scan, sample, ROUGH_MM, ROUGH_UPDATES)
    unrandom = max(scan.prompts_in(sample) - model.randoms_in(sample), 1.0)
    if like is None or like.scatter is None:
        image = osem(likelihood, schedule)
        if model.attenuation is None or not _in_matter(model, image).data.any():
            return replace(model, activity=smooth(image, START_FWHM_MM))
        tails = Tails.of(model, sample, grid)
        outside = _outside_scatter(model, tails.pose)
        model = _fitted(model, tails, image, outside, unrandom)
        image = osem(likelihood.of_model(model), schedule, smooth(image, START_FWHM_MM))
    else:
        tails, outside = Tails.of(model, sample, grid), like.scatter.outside
        scale = like.scatter_fraction * unrandom / (tails.pairs.scatter(like.scatter) @ tails.gains + 1e-30)
        borrowed = replace(like.scatter, table=like.scatter.table * np.float32(scale))
        image = osem(likelihood.of_model(replace(model, scatter=borrowed, activity=like.activity)), schedule)
    return _fitted(model, tails, image, outside, unrandom)


def _in_matter(model: "SystemModel", image: Volume) -> Volume:
    assert model.mumap is not None
    return image.holding(
        image.data * ndimage.binary_dilation(resample_once(model.mumap, image.grid).data > MATTER_PER_CM / 2)
    )


def _fitted(
    model: "SystemModel", tails: Tails, image: Volume, outside: Scatter | None, unrandom: float
) -> "SystemModel":
    """With the scatter of an image and of the body `outside`, scaled to the tails of a sample of `unrandom` counts."""
    activity = _in_matter(model, image)
    head, level = head_scatter(model, tails.pose, activity), activity.data.sum() / np.count_nonzero(activity.data)
    sources = [head, *([] if outside is None else [replace(head, table=outside.on(head.lines))])]
    priors, errors = np.array([[1, level], [SCALE_ERROR, OUTSIDE_ERROR * level]], float)[:, : len(sources)]
    scales, counts = tails.fit(sources, priors, errors)
    table = np.tensordot(scales, [source.table for source in sources], 1).astype(np.float32)
    scatter, fraction = Scatter(head.lines, table, outside), min(float(counts.sum()) / unrandom, 1.0)
    return replace(model, scatter=scatter, scatter_fraction=fraction, activity=smooth(image, START_FWHM_MM))
