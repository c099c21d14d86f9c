"""How far the phases' templates lie from one another, read from the detail that they share, such as the scalp.

A change of uptake is mistaken for motion, so each phase's template is made a little out of place. But it mostly scales
a neighbourhood as a whole, so two images that are each divided by their local level differ mainly by that displacement.
Neighbourhoods where they still differ, as beside a vessel that empties, lose their say.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, each
from petlens.core.poses import LEVERS_MM, SURFACE_MM, move, to_matrices
from petlens.imaging.changes import rigid_motions, slopes_back
from petlens.tracking.template import Template

NOISE_MM, LOCAL_MM = 3.2, 8.0  # standard deviations: of the smoothing against noise, and of a neighbourhood
FAINT = 0.3  # of the head's mean level. The noise of fainter places is that of their surroundings
BLOCK_MM = 70.0  # the errors in two blocks of this side are taken as independent
REWEIGHTINGS, MOST_STEPS, SETTLED_MM = 3, 5, 1.2  # a shorter step is right to a few percent
CHANCE = 0.05  # of what noise adds to a fold's information. Less that both folds share may be an accident
MOST_STEP_MM = 5.0  # along each parameter: about the most that uptake displaces a template
LEAST_ERROR_MM = 0.01  # keeps the covariance invertible


@dataclass(frozen=True, eq=False)
class _Box:
    """The voxels around the skull: `used` marks those above the neck that every phase has seen."""

    slices: tuple[slice, ...]
    used: Array
    places_mm: Array
    step_mm: float

    @classmethod
    def around(cls, pairs: list[list[Template]]) -> "_Box":
        best = max((pair[0] for pair in pairs), key=lambda template: template.counts)
        used = best.support & (best.places_mm[2] > best.neck_mm)
        seen = used & np.all([template.well_seen for pair in pairs for template in pair], axis=0)
        used = seen if seen.any() else used
        slices = ndimage.find_objects(ndimage.binary_dilation(used, iterations=2).astype(np.uint8))[0]
        return cls(slices, used[slices], best.places_mm[(slice(None), *slices)], best.lines.step_mm)

    def blurred(self, image: Array, sigma_mm: float) -> Array:
        return ndimage.gaussian_filter(image, sigma_mm / self.step_mm, truncate=2.5)

    def folds(self, pair: list[Template]) -> Array:
        """(2, *box): a phase's two images, at a mean of 1."""
        images = np.array([self.blurred(template.estimate[self.slices], NOISE_MM) for template in pair])
        return images / images[:, self.used].mean(1)[:, None, None, None]

    def moved(self, folds: Array, pose: Array) -> Array:
        points_mm, corner_mm = self.places_mm.reshape(3, -1).T, self.places_mm[:, 0, 0, 0]
        indices = ((move(to_matrices(-pose), points_mm) - corner_mm) / self.step_mm).T
        images = [ndimage.map_coordinates(image, indices, order=1, mode="nearest") for image in folds]
        return np.reshape(images, folds.shape)

    @property
    def blocks(self) -> Array:
        return np.ravel_multi_index((self.places_mm[:, self.used] // BLOCK_MM).astype(int), (16,) * 3, "wrap")


def _step(box: _Box, first: Array, second: Array) -> tuple[Array, Array]:
    """The small motion of the second phase that fits it to the first, and (voxels, 6): each one's part in its error.

    With m the mean image, it solves  first − second = α m + θ · ∂m/∂θ,  where α is constant in each neighbourhood. The
    derivatives of one fold are tested against the other's, or their noise would shrink θ.
    """
    means = (first + second) / 2
    mean = means.mean(0)
    energy = box.blurred(mean**2, LOCAL_MM) + np.float32(1e-6)

    def detail(image: Array) -> Array:
        return image - mean * box.blurred(mean * image, LOCAL_MM) / energy

    gradients = ([detail(slope)[box.used] for slope in slopes_back(image, box.step_mm)] for image in means)
    one, other = (
        np.array(rigid_motions(each, box.places_mm[:, box.used])) / LEVERS_MM[:, None].astype("f4")
        for each in gradients
    )
    difference, both = detail((first - second).mean(0))[box.used], (one + other) / 2
    weights = even = 1 / (np.sqrt(energy[box.used]) + FAINT)
    for _ in range(REWEIGHTINGS + 1):
        normal = ((one * weights) @ other.T).astype(float)
        values, vectors = np.linalg.eigh((normal + normal.T) / 2)
        chance = np.abs(vectors.T @ ((one - other) * weights) @ (one - other).T @ vectors).diagonal() * CHANCE
        inverse = (vectors / np.maximum(values, chance + 1e-9)) @ vectors.T
        step = inverse @ (both @ (weights * difference))
        left, squares = difference - step.astype("f4") @ both, np.zeros(mean.shape, np.float32)
        squares[box.used], used = left**2 * even, weights
        squares = box.blurred(squares, LOCAL_MM)[box.used]
        weights = even / (1 + squares / np.median(squares))
    return step / LEVERS_MM, (both * (used * left)).T @ inverse / LEVERS_MM


def misalignments(pairs: list[list[Template]]) -> tuple[Array, Array]:
    """(phases, 6): the pose that a head at rest would be given in each phase, from that in the richest.

    Also returns their covariance. It is the sandwich estimate, from how far blocks of the head disagree, so it holds
    both the noise and what the model lacks.
    """
    least = np.tile(LEAST_ERROR_MM / LEVERS_MM, len(pairs))
    if len(pairs) == 1:
        return np.zeros((1, 6)), np.diag(least**2)
    box = _Box.around(pairs)
    blocks = np.unique(box.blocks, return_inverse=True)[1]

    def fitted(phases: tuple[Array, Array]) -> tuple[Array, Array]:
        (first, second), pose = phases, np.zeros(6)
        for _ in range(MOST_STEPS):
            step, parts = _step(box, first, box.moved(second, pose) if pose.any() else second)
            pose += np.clip(step, -MOST_STEP_MM / LEVERS_MM, MOST_STEP_MM / LEVERS_MM)
            if np.linalg.norm(step * SURFACE_MM) < SETTLED_MM:
                break
        return pose, np.column_stack([np.bincount(blocks, part) for part in parts.T])

    steps, parts = map(np.array, zip(*each(fitted, list(pairwise(each(box.folds, pairs))))))
    poses, errors = (np.cumsum(np.insert(each, 0, 0, axis=0), axis=0) for each in (steps, parts))
    middle = np.argmax([pair[0].counts + pair[1].counts for pair in pairs])
    errors = (errors - errors[middle]).swapaxes(0, 1).reshape(errors.shape[1], -1)
    return poses - poses[middle], errors.T @ errors + np.diag(least**2)
