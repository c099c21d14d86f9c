"""The rigid motions that an object cannot show, such as any turn of a sphere, or that of a cylinder about its axis."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.volume import Volume
from petlens.imaging.changes import rigid_motions
from petlens.imaging.resampling import smooth

SHAPE_FWHM_MM = 16.0  # leaves the shape of a head, and little of the noise that would pass for detail
# In a shift's effect on the image. A head's weakest turn has 0.08 or more. A ball's has what noise gives it: under the
# first figure, plus the second over the root of the image's counts.
LEAST_CHANGE, NOISE_CHANGE = 0.02, 21.0


def relative_changes(image: Volume, trusted: Array) -> Array:
    """(6, 6): Σ (∂x/∂pᵢ)(∂x/∂pⱼ) over the `trusted` voxels of the smoothed image x, whose voxels are cubes along RAS.

    Turns are about the middle of the object, in mm at its surface. The matrix is scaled so that a shift, on average
    over the three axes, gives 1.
    """
    soft = smooth(image.holding(image.data * trusted), SHAPE_FWHM_MM).data
    soft /= np.maximum(smooth(image.holding(trusted), SHAPE_FWHM_MM).data, 1e-3)
    inner = ndimage.binary_erosion(trusted, iterations=2)
    gradient, places_mm = np.array(np.gradient(soft))[:, inner], image.grid.coordinates_mm()[:, inner]
    energy = (gradient**2).sum(0, dtype=float) + 1e-300
    places_mm = places_mm - np.average(places_mm, axis=1, weights=energy)[:, None]
    rows = np.array(rigid_motions(gradient, places_mm / np.sqrt(np.average((places_mm**2).sum(0), weights=energy))))
    return 3 * rows @ rows.T / energy.sum()


def unfixed_parameters(image: Volume, trusted: Array, counts: float = 1e6) -> list[int]:
    """The numbers of the pose parameters whose effect on the image the others can undo, to within its noise.

    Shifts are taken first, so that a ball off the centre keeps them and loses its turns.
    """
    changes = relative_changes(image, trusted)
    least = LEAST_CHANGE + NOISE_CHANGE / np.sqrt(max(counts, 1))
    fixed: list[int] = []
    for group in ((0, 1, 2), (3, 4, 5)):
        for _ in group:
            left = np.diag(changes - changes[:, fixed] @ np.linalg.solve(changes[np.ix_(fixed, fixed)], changes[fixed]))
            if left[best := max(group, key=lambda parameter: left[parameter])] > least:
                fixed.append(best)
    return [parameter for parameter in range(6) if parameter not in fixed]
