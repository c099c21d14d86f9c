"""From a head and a scanner to the contrast that each region can hide."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, ndimage

from petlens.core.compute import Array, each
from petlens.core.head import Head
from petlens.core.tissues import FLUID
from petlens.core.volume import Grid, Volume
from petlens.detectability.counts import CountModel
from petlens.detectability.fisher import Patterns, PatternSums, information
from petlens.detectability.plan import Plan
from petlens.detectability.rim import RIM_MM, rim_patches
from petlens.detectability.risk import Spectrum
from petlens.detectability.subregions import subregion
from petlens.imaging.balls import ball_means, ball_radius_mm
from petlens.imaging.resampling import resample, sample
from petlens.model.system import SystemModel

MAP_VOXEL_MM = 4.0  # the information of a ball varies only over centimetres
SPAN_MARGIN_MM = 10.0  # around the labels, for their blur
ACTIVE_SHARE = 0.35  # of the upper quartile of uptakes: just above white matter with FDG


def is_active(uptakes: Array, tissues: Iterable[str]) -> Array:
    """A fair uptake. In a nearly cold region any relative change is hidden, which says little.

    Fluid is left out in any case, because in a blurred image it borrows its neighbours' uptake.
    """
    tissue = np.array([each != FLUID for each in tissues], bool)
    return tissue & (uptakes >= ACTIVE_SHARE * np.quantile(uptakes, 0.75)) if len(uptakes) else tissue


def _correlations(fisher: Array) -> Array:
    """Fᵢⱼ / √(Fᵢᵢ Fⱼⱼ), and 0 for a pattern that is not seen."""
    scale = np.sqrt(np.maximum(np.diag(fisher), 1e-300))
    return fisher / np.outer(scale, scale)


def _inverse(correlations: Array) -> Array:
    """A trace on the diagonal keeps this finite for patterns that are not seen, or cannot be told apart."""
    return linalg.inv(correlations + 1e-9 * np.eye(len(correlations)))


@dataclass(frozen=True, eq=False)
class Analysis:
    """The result of one pass over the directions. All that follows from it is cheap, at any dose.

    `patterns` are the regions, then the subregions of those numbered in `parents`. Their uptakes are over `unit`, which
    keeps float32 sums in range. `map_voxels` are the voxels of `map_grid` at which a ball's information was summed.
    `rim_fisher` is (regions + patches)², with the patches of the unlabelled rim last.
    """

    head: Head
    model: SystemModel
    plan: Plan
    patterns: Patterns
    parents: Array
    unit: float
    map_grid: Grid
    map_voxels: Array
    sums: PatternSums
    rim_fisher: Array

    @cached_property
    def spectra(self) -> list[Spectrum]:
        return [Spectrum.from_sums(sums) for sums in self.sums.spectra]

    @property
    def uptakes(self) -> Array:
        return self.patterns.uptakes[: self.patterns.regions] * self.unit

    @property
    def fisher(self) -> Array:
        """The information matrix of the regions' uptakes, at the planned dose."""
        count = self.patterns.regions
        return self.sums.fisher[:count, :count] * self.plan.events / self.unit**2

    def by_parent(self, values: Array | list[float]) -> Array:
        result = np.full(self.patterns.regions, np.nan)
        result[self.parents] = values
        return result

    def hidden_contrast(self, events: Array) -> Array:
        """Of each region's subregion, at that region's own number of prompts."""
        pairs = zip(self.spectra[self.patterns.regions :], events[self.parents])
        return self.by_parent([spectrum.contrast(self.plan.hidden, count) for spectrum, count in pairs])

    def kept_with_others_unknown(self) -> Array:
        """For each pattern, the share of its information left when all other regions' uptakes are fitted too.

        This is the Schur complement. One inverse serves all, since leaving a region out is a rank-one change to it.
        """
        count = self.patterns.regions
        cross = _correlations(self.sums.fisher)[:count]
        own = np.concatenate([np.arange(count), self.parents])
        inverse = _inverse(cross[:, :count])
        cross[own, np.arange(len(own))] = 0
        solved = inverse @ cross
        explained = (cross * solved).sum(0) - solved[own, np.arange(len(own))] ** 2 / np.diag(inverse)[own]
        return np.clip(1 - explained, 0, 1)

    def relative_errors(self) -> Array:
        """Each region's least standard error over its uptake, if all regions and the rim are fitted together."""
        count, inverse = self.patterns.regions, _inverse(_correlations(self.rim_fisher))
        own = np.diag(self.rim_fisher)[:count] * self.patterns.uptakes[:count] ** 2 * self.plan.events
        return np.sqrt(np.diag(inverse)[:count] / np.where(own > 0, own, np.nan))

    def subregions(self) -> Volume:
        labels = self.head.regions.labels
        data = np.zeros(labels.data.shape, np.int32)
        for region, voxels in zip(self.parents, self.patterns.voxels[self.patterns.regions :]):
            data[tuple(voxels.T)] = self.head.regions.indices[region]
        return labels.holding(data)

    def contrast_map(self) -> Volume:
        """At each labelled voxel, the hidden contrast of a ball relative to the mean activity in it; 0 elsewhere."""
        labels = self.head.regions.labels
        coarse = np.zeros(self.map_grid.shape, np.float32)
        coarse[tuple(self.map_voxels.T)] = self.sums.ball * self.plan.events
        fine = Grid.covering(*labels.bounds_mm(4 + ball_radius_mm(self.plan.subregion_ml)), 2.0)
        local = ball_means(resample(self.head.activity, fine), self.plan.subregion_ml)
        level = resample(local, labels.grid).data / self.unit
        total = level**2 * resample(Volume(coarse, self.map_grid.affine), labels.grid).data
        shown = (labels.data != 0) & (level > 1e-5) & (total > 0)
        data = np.where(labels.data != 0, np.float32(np.nan), np.float32(0))
        data[shown] = np.sqrt(self.plan.hidden.information / total[shown])
        return labels.holding(data)

    def weakest_changes(self, wanted: Array, count: int) -> tuple[Array, Array]:
        """The least distinguishable changes among the `wanted` regions: the lowest generalised eigenvectors.

        Returns their information, and (regions, count) of δu/u, of unit norm Σ (δu/u)².
        """
        used = np.flatnonzero(wanted & (self.uptakes > 0))
        if len(used) == 0:
            return np.empty(0), np.empty((len(wanted), 0))
        norm = self.uptakes[used] ** -2.0
        matrix = self.fisher[np.ix_(used, used)] / np.sqrt(np.outer(norm, norm))
        values, vectors = (part[..., :count] for part in linalg.eigh(matrix))
        changes = np.zeros((len(wanted), len(values)))
        changes[used] = vectors / (np.sqrt(norm) * self.uptakes[used])[:, None]
        return values, changes * np.sign(changes[np.abs(changes).argmax(0), np.arange(len(values))])


def analyse(head: Head, model: SystemModel, plan: Plan) -> Analysis:
    """The information on each region of a head, in the scanner, hardware and poses of `model`."""
    regions, labels, unit = head.regions, head.regions.labels, float(head.activity.data.max())
    parts = each(lambda voxels: subregion(labels.grid, voxels, plan.subregion_ml), regions.voxels)
    parents = np.array([region for region, part in enumerate(parts) if part is not None], int)
    voxels = regions.voxels + [regions.voxels[region][parts[region]] for region in parents]
    if head.uptakes is None:
        values = each(lambda own: sample(head.activity, labels.grid.to_mm(own)), voxels)
    else:
        values = [np.full(len(own), uptake) for own, uptake in zip(voxels, [*head.uptakes, *head.uptakes[parents]])]
    uptakes = np.array([each.mean(dtype=float) for each in values])
    shapes = [each / mean if mean > 0 else np.ones(len(each)) for each, mean in zip(values, uptakes)]
    patterns = Patterns(labels.grid, voxels, shapes, uptakes / unit, len(regions))
    map_grid = Grid.covering(*labels.bounds_mm(2 * MAP_VOXEL_MM), MAP_VOXEL_MM)
    labelled = resample(labels.holding(labels.data != 0), map_grid).data > 0
    map_voxels = np.argwhere(ndimage.binary_dilation(labelled, np.ones((3, 3, 3), bool)))
    activity = head.activity.holding(head.activity.data / unit)
    counts = CountModel.of(model, activity, head.mumap, labels.bounds_mm(SPAN_MARGIN_MM + RIM_MM), plan)
    patches, weight = rim_patches(labels)
    first, last = len(regions), len(regions) + len(patches)
    with_rim = Patterns(
        labels.grid,
        [*voxels[:first], *patches, *voxels[first:]],
        [*shapes[:first], *(np.full(len(each), weight) for each in patches), *shapes[first:]],
        np.insert(patterns.uptakes, first, np.zeros(len(patches))),
        last,
    )
    sums = information(counts, with_rim, map_grid.to_mm(map_voxels), plan.subregion_ml)
    own = sums.of_patterns(np.r_[:first, last : len(with_rim.voxels)])
    return Analysis(head, model, plan, patterns, parents, unit, map_grid, map_voxels, own, sums.fisher[:last, :last])
