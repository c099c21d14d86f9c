"""Makes an image comparable with the data, by fitting its place, scale, smoothing and smooth bias."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import brain_points_mm, displacement_mm, translation
from petlens.core.volume import Volume
from petlens.imaging.changes import HEAD_RADIUS_MM, polynomials, rigid_motions
from petlens.imaging.levels import bright
from petlens.imaging.registration import correlation, register
from petlens.imaging.resampling import resample, smooth
from petlens.model.fisher import Information

MISREGISTERED_MM = 1.5  # about three times the error of the registration itself
MIN_CORRELATION = 0.6  # with less, the two images are not of one head
BLURS_MM = (4, 7, 11, 18, 30)  # mixtures of these imitate any smoothing filter


@dataclass(frozen=True, eq=False)
class Placed:
    """The image on the audit's grid and in its unit. Where it is not `covered`, the scan's own image stands in."""

    image: Volume
    covered: Array
    matrix: Array
    shift_mm: float


def place(image: Volume, own: Volume) -> Placed:
    """Register an image to the scan's own, and scale it to the same sum over the brain.

    An image that is stripped to the brain is registered by the brain's inside alone.
    """
    soft = smooth(own, 6)
    brain = ndimage.binary_fill_holes(ndimage.binary_opening(bright(soft, 0.4)))
    fitted = (
        ndimage.binary_erosion(brain)
        if (resample(image, own.grid).data[~brain] > 0).mean() < 0.2
        else ndimage.binary_dilation(brain, iterations=2)
    )
    coarse = resample(smooth(image, 4), own.grid)
    starts = [np.eye(4), translation(image.centroid_mm() - own.centroid_mm())]
    start = max(starts, key=lambda matrix: correlation(soft, image, fitted, matrix))
    to_image = register(own, coarse if start is starts[0] else smooth(image, 4), fitted, (6.0, 3.0), True, start)
    matrix = np.linalg.inv(to_image)
    shift_mm = float(displacement_mm(matrix, np.eye(4), brain_points_mm(own.centroid_mm())))
    moved = image.moved(matrix)
    data = resample(smooth(moved, 3), own.grid).data
    if (likeness := correlation(soft, smooth(own.holding(data), 5), fitted, np.eye(4))) < MIN_CORRELATION:
        raise InputError(
            f"the image is not of this scan: even aligned, it correlates with the data by only {likeness:.2f}"
        )
    covered = resample(moved.holding(ndimage.binary_fill_holes(moved.data != 0)), own.grid).data > 0.999
    stripped = own.data[~ndimage.binary_dilation(covered, iterations=2)].sum() > 0.02 * own.data.sum()
    covered = ndimage.binary_erosion(covered) if stripped else np.ones_like(covered)
    data = data * (own.data[brain & covered].sum() / data[brain & covered].sum())
    return Placed(own.holding(np.where(covered, data, own.data).astype(np.float32)), covered & brain, matrix, shift_mm)


def nuisance_changes(placed: Placed, own: Volume) -> list[Array]:
    """Changes that are no fault of the image: any filter, a smooth factor, a shift, and the world outside."""
    image = placed.image.data
    centre_mm = own.centroid_mm().astype(np.float32)
    places = (own.grid.coordinates_mm() - centre_mm[:, None, None, None]) / HEAD_RADIUS_MM
    details = [image - smooth(placed.image, fwhm_mm).data for fwhm_mm in BLURS_MM]
    along_axes = [image - ndimage.gaussian_filter1d(image, 1, axis, mode="nearest") for axis in (0, 2)]
    motions = rigid_motions(np.gradient(smooth(placed.image, 4).data), places)
    radius2 = (places**2).sum(0)
    outside = smooth(own, 8).data * ~ndimage.binary_dilation(placed.covered, iterations=3)
    biases = [image * factor for factor in polynomials(places)]
    return [image, *details, *along_axes, details[2] * radius2, *biases, *motions, outside]


def misplaced_attenuation(mumap: Volume, own: Volume) -> list[Array]:
    """The activity that a slightly moved or blurred attenuation map imitates: its change, times the activity nearby."""
    mu, nearby = resample(mumap, own.grid), smooth(own, 20).data
    motions = rigid_motions(np.gradient(mu.data), own.grid.coordinates_mm() / HEAD_RADIUS_MM)
    return [change * nearby for change in (*motions, mu.data - smooth(mu, 6).data)]


def fit_nuisance(
    image: Array, changes: list[Array], information: Information, gradients: Sequence[Callable[[Array], Array]]
) -> tuple[Array, Array]:
    """The image with the mixture of changes that the data like best, and the gradient of the log likelihood there.

    Each step of Fisher scoring adds B (Bᵀ I B)⁻¹ Bᵀ ∇log L, where the columns of B are the `changes`. There is a step
    for each of the `gradients`, of which only the last need be exact.
    """
    basis = np.array(changes)
    flat = basis.reshape(len(basis), -1)
    gram = information.gram(changes)
    scale = 1 / np.sqrt(np.diag(gram) + 1e-300)
    inverse = np.linalg.pinv(gram * np.outer(scale, scale), 1e-7, hermitian=True) * np.outer(scale, scale)
    for gradient_at in gradients:
        start = np.maximum(image, 0)  # sharpening leaves negative voxels, where the likelihood has poles
        gradient = gradient_at(start) - information.apply(image - start)
        weights = inverse @ np.array([np.dot(row.astype(float), gradient.ravel()) for row in flat])
        change = (weights.astype(np.float32) @ flat).reshape(image.shape)
        image = image + change
    return image, gradient - information.apply(change)  # the last step is small, so its effect can be predicted
