"""Places labels on a PET image of any tracer, by how much of the image they can explain.

At points p in and around the labels, the smoothed image y(T p) is modelled as m(p) = Σ aᵣ bᵣ(p), where bᵣ is region
r's mask under the same blur and aᵣ is free. Gauss-Newton steps find the transform T at which the residual y − m is
unrelated to ∇m. The slopes are the model's and not the image's, whose noise would pull the labels toward quiet places.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse, special
from scipy.sparse.linalg import splu
from scipy.stats import qmc

from petlens.core.compute import Array
from petlens.core.poses import LEVERS_MM, about, move, to_matrices
from petlens.core.regions import Regions
from petlens.core.volume import FWHM_PER_SIGMA, Grid, Volume
from petlens.imaging.changes import rigid_motions
from petlens.imaging.levels import activity_quantile, filled_by_slice
from petlens.imaging.resampling import coarsen, resample_labels, sample, smooth

IMAGE_FWHM_MM = 6.0  # the blur that a reconstruction already has
FINE_MM, COARSE_MM = 9.0, 18.0  # the total blur at which labels are placed, and at which they are first found
POINTS = {FINE_MM: 30_000, COARSE_MM: 6_000}
CEILING = 1.7  # times the typical level. Vessels and glands are brighter, and no label accounts for them
VOXEL_MM, BLUR_SAMPLES = 2.0, 64
# Over the vault, a head follows its brain in layers: CSF, skull, scalp and air. Below, only the first two are fitted,
# and in patches, as is any unlabelled part of the brain.
LAYERS_MM, LAYERS_BELOW, PATCH_MM = (3.0, 7.0, 11.0, 15.0, 20.0), 2, 50.0
CLEFT_MM = 12.0  # half the width of the widest gap between labels that counts as within the brain
END_MM = 8.0  # slices this near an end of the image are too noisy to fit
STEPS, SETTLED_MM = 40, 0.02
STRETCHES = (6, 7, 8)  # the parameters, after the six of a pose, that lengthen the labels along each axis


@dataclass(frozen=True, eq=False)
class Placing:
    """`matrix` moves the labels onto the image, whose `mean` and `variance` there leave `residual` unexplained."""

    matrix: Array
    mean: float = 0.0
    variance: float = 0.0
    residual: float = 0.0

    @property
    def misfit(self) -> float:
        """The residual over the squared mean, so that labels gain nothing by lying in the air."""
        return self.residual / self.mean**2 if self.mean > 0 else np.inf

    @property
    def unexplained(self) -> float:
        return self.residual / self.variance if self.variance > 0 else 1.0

    @property
    def stretches(self) -> Array:
        """The logarithm of the head's length in the image over that in the labels, along each of their axes."""
        return np.log(np.linalg.norm(self.matrix[:3, :3], axis=0))


@dataclass(frozen=True, eq=False)
class Target:
    """The root of an image's capped values, at each blur. `seen_mm` is the axial range in which it is fitted."""

    levels: dict[float, Volume]
    seen_mm: Array

    @classmethod
    def of(cls, pet: Volume) -> "Target":
        fine = smooth(pet, np.sqrt(FINE_MM**2 - IMAGE_FWHM_MM**2))
        fine = fine.holding(np.clip(fine.data, 0, CEILING * activity_quantile(fine.data, 0.5)))
        coarse = coarsen(smooth(fine, np.sqrt(COARSE_MM**2 - FINE_MM**2)), COARSE_MM / 4)
        levels = {blur_mm: each.holding(np.sqrt(each.data)) for blur_mm, each in ((FINE_MM, fine), (COARSE_MM, coarse))}
        return cls(levels, np.array(pet.bounds_mm(-END_MM))[:, 2])


def enclosed(mask: Array, voxel_mm: float) -> Array:
    """The mask with its clefts and hollows filled, as the white matter within an atlas of the cortex."""
    near = ndimage.distance_transform_edt(~mask[::2, ::2, ::2], sampling=2 * voxel_mm) <= CLEFT_MM
    near = filled_by_slice(near)
    deep = ndimage.distance_transform_edt(near, sampling=2 * voxel_mm) > CLEFT_MM + 2 * voxel_mm
    return mask | deep[np.ix_(*(np.arange(size) // 2 for size in mask.shape))]


class LabelModel:
    """Labels as classes: the regions numbered from 0, then the layers around them, then the patches."""

    def __init__(self, regions: Regions) -> None:
        grid = Grid.covering(*regions.labels.bounds_mm(LAYERS_MM[-1] + 10), VOXEL_MM)
        labels = resample_labels(regions.labels, grid).data
        self.brain = Volume(enclosed(labels > 0, VOXEL_MM), grid.affine)
        apart_mm = ndimage.distance_transform_edt(~self.brain.data, sampling=VOXEL_MM)
        layers = np.searchsorted(LAYERS_MM, apart_mm)
        x, y, z = np.indices(grid.shape, sparse=True)
        vault, side = z > np.argwhere(self.brain.data)[:, 2].mean(), round(PATCH_MM / VOXEL_MM)
        patches = np.ravel_multi_index((x // side, y // side, z // side), np.array(grid.shape) // side + 1)
        in_patch = len(LAYERS_MM) + 1 + 3 * patches + np.select([self.brain.data, layers < LAYERS_BELOW], [0, 1], 2)
        around = len(regions) + np.where(vault & ~self.brain.data, layers, in_patch)
        self._classes = np.where(labels, np.searchsorted(regions.indices, labels), around)
        fitted = np.argwhere(layers < np.where(vault, len(LAYERS_MM), LAYERS_BELOW))
        self._voxels = np.random.default_rng(0).permutation(fitted)

    def _blurred(self, voxels: Array, blur_mm: float) -> tuple[Array, Array]:
        """The class at offsets δ from each voxel, drawn from the blur; and δ / σ², which weights them into a slope."""
        sigma_mm = blur_mm / FWHM_PER_SIGMA
        half = np.round(special.ndtri(qmc.Sobol(3, seed=0).random(BLUR_SAMPLES // 2)) * sigma_mm / VOXEL_MM)
        offsets = np.vstack([half, -half]).astype(int)
        around = np.clip(voxels[:, None] + offsets, 0, np.array(self._classes.shape) - 1)
        return self._classes[*np.moveaxis(around, 2, 0)], offsets * VOXEL_MM / sigma_mm**2

    def fit(self, target: Target, blur_mm: float, start: Array, free: Sequence[int]) -> Placing:
        """The placing that is reached from `start`, by the parameters numbered in `free`."""
        voxels, image = self._voxels[: POINTS[blur_mm]], target.levels[blur_mm]
        along_mm = move(start, self.brain.grid.to_mm(voxels))[:, 2]
        if (seen := (along_mm > target.seen_mm[0]) & (along_mm < target.seen_mm[1])).mean() < 0.25:
            return Placing(start)
        points_mm, (classes, to_slope) = self.brain.grid.to_mm(voxels[seen]), self._blurred(voxels[seen], blur_mm)
        rows, centre_mm = np.repeat(np.arange(len(classes)), BLUR_SAMPLES), points_mm.mean(0)
        masks = sparse.csr_array((np.full(len(rows), 1 / BLUR_SAMPLES), (rows, classes.ravel())))
        normal = splu(sparse.csc_array(masks.T @ masks + 0.1 * sparse.eye_array(masks.shape[1])))
        matrix, arms, step_mm = start, (points_mm - centre_mm).T / LEVERS_MM[3], np.zeros(9)
        for _ in range(STEPS):
            matrix = matrix @ _step(step_mm, centre_mm)
            values = sample(image, move(matrix, points_mm)).astype(float)
            levels = normal.solve(masks.T @ (values - values.mean()))
            residuals = values - values.mean() - masks @ levels
            slopes = (levels[classes] @ to_slope).T / BLUR_SAMPLES
            changes = np.array([*rigid_motions(slopes, arms), *slopes * arms])[list(free)].T
            changes -= masks @ normal.solve(masks.T @ changes)
            step_mm[list(free)] = np.clip(-np.linalg.lstsq(changes, residuals)[0], -blur_mm / 3, blur_mm / 3)
            if np.abs(step_mm).max() < SETTLED_MM:
                break
        return Placing(matrix, values.mean(), values.var(), float(np.mean(residuals**2)))


def _step(step_mm: Array, centre_mm: Array) -> Array:
    """Turns and stretches are in mm at the surface of the brain."""
    growth = np.diag([*np.exp(step_mm[6:] / LEVERS_MM[3]), 1])
    return about(to_matrices(step_mm[:6] / LEVERS_MM) @ growth, centre_mm)
