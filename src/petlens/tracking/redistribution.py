"""The false motion that a changing uptake causes, found from the part of the change that no motion could mimic.

Uptake changes smoothly in space, or by kind of tissue. Each period's residual is fitted with such changes. Time
courses that stand above the noise are kept, and the pose that they would be mistaken for is subtracted.
"""

import numpy as np
from scipy import linalg, ndimage

from petlens.core.compute import Array, each
from petlens.imaging.changes import HEAD_RADIUS_MM, polynomials
from petlens.operators.backend import backend
from petlens.tracking.anchor import Residuals
from petlens.tracking.template import Template, masked_blur

VIEWS = slice(None, None, 2)


def _changes(template: Template) -> list[Array]:
    """Images of ways in which uptake can change: smoothly in space, by level, local contrast or depth, and by blur."""
    image, head, step_mm = template.image, template.support, template.lines.step_mm
    places = template.places_mm / HEAD_RADIUS_MM
    soft = ndimage.gaussian_filter(image, 2 / step_mm)
    level = soft / np.percentile(soft[head], 90)
    contrast = soft / (masked_blur(image, head, 12 / step_mm) + np.float32(1e-3) * soft.max())
    body = ndimage.binary_fill_holes(ndimage.gaussian_filter(level, 1) > 0.12)
    depth_mm = ndimage.distance_transform_edt(body, sampling=step_mm).astype(np.float32)
    kinds = [np.clip((level - edge) / 0.25, 0, 1) for edge in (0.1, 0.35, 0.6, 0.85)]
    kinds += [np.clip((contrast - edge) / 0.3, 0, 1) for edge in (0.6, 0.9, 1.2)]
    kinds += [np.clip((depth_mm - edge) / width, 0, 1) for edge, width in ((6, 6), (12, 8), (20, 15), (35, 25))]
    mixed = [kind * place for kind in (kinds[1], kinds[5]) for place in places]
    blurs = each(lambda sigma_mm: ndimage.gaussian_filter(image, sigma_mm / step_mm), (3, 8, 25))
    hazes = [blurs[2] * place for place in places]  # scatter, which follows the trues only roughly
    return [image * head * factor for factor in polynomials(places) + kinds + mixed] + blurs + hazes


class Redistribution:
    """The basis is that of the gain, the six motions and the changes of uptake."""

    def __init__(self, template: Template) -> None:
        self._used = np.flatnonzero(template.project(template.support.astype(np.float32), VIEWS) > 0)
        model, images = template.expected[VIEWS].take(self._used), [*template.motion_images, *_changes(template)]
        self._weight = 1 / (model + template.background)
        self._basis = np.empty((1 + len(images), len(model)), np.float32)
        self._basis[0] = model
        each(
            lambda n: np.copyto(self._basis[n + 1], template.project(images[n], VIEWS).take(self._used)),
            range(len(images)),
        )

    def measure(self, residuals: Residuals) -> tuple[Array, float, Array]:
        """One period's scores, its information on the gain, and its weights for `gram`."""
        residual, exposure = backend().get(residuals.moving)[VIEWS].reshape(-1, 2).take(self._used, 0).T * self._weight
        return (
            np.dot(self._basis, residual.copy()).astype(float),
            float(np.dot(self._basis[0] ** 2, exposure)),
            exposure,
        )

    def gram(self, weights: Array) -> Array:
        """Of the basis, for the sum of all periods' weights."""

        def part(start: int) -> Array:
            scaled = self._basis[:, start : start + 8192] * np.sqrt(weights[start : start + 8192])
            return np.dot(scaled, scaled.T).astype(float)

        return np.sum(each(part, range(0, len(weights), 8192)), axis=0)


def false_motion(scores: Array, share: Array, total: Array, information: Array) -> Array:
    """(periods, 6): the small motion of the head that each period's uptake imitates.

    Each period has its scores and its share of the `total` Gram matrix. `information` is the frames' own on the six
    motions, summed. It is less than the tables promise, because reading them blurs them, and a change of uptake pulls
    the fit further by as much.
    """
    mimicry = np.linalg.lstsq(total[:7, :7], total[:7, 7:], 1e-14)[0]
    left = total[7:, 7:] - total[7:, :7] @ mimicry
    scale = 1 / np.sqrt(np.diag(total)[7:] + 1e-30)
    values, vectors = linalg.eigh(left * np.outer(scale, scale))
    whitener = scale[:, None] * vectors[:, values > 2e-6] / np.sqrt(values[values > 2e-6])
    white = (scores[:, 7:] - scores[:, :7] @ mimicry) @ whitener
    root = np.sqrt(share)[:, None] + 1e-9
    courses, strengths, patterns = np.linalg.svd((white - share[:, None] * white.sum(0)) / root, full_matrices=False)
    noise = np.sqrt(white.shape).sum()  # the largest singular value of pure noise
    kept = np.maximum(strengths - 2 * noise**2 / np.maximum(strengths, 1e-9), 0)
    pull = (total[1:7, 7:] - np.outer(total[1:7, 0], total[0, 7:]) / total[0, 0]) * VIEWS.step
    return (courses * kept) @ patterns / root @ whitener.T @ np.linalg.solve(information, pull).T
