"""The false motion that a changing uptake causes, found from the part of the change that no motion could mimic.

Uptake changes smoothly in space, or by kind of tissue. Each period's residual is fitted with such changes. Time
courses that stand above the noise are kept, and the pose that they would be mistaken for is subtracted.
"""

import numpy as np
from scipy import linalg, ndimage

from petlens.core.compute import Array, each
from petlens.imaging.changes import HEAD_RADIUS_MM, polynomials
from petlens.tracking.matching import Residuals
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
    def __init__(self, template: Template) -> None:
        model = template.tables[0, VIEWS]
        self._used = template.project(template.support.astype(np.float32), VIEWS) > 0
        self._weight = 1 / (model[self._used] + template.background)
        rows = [table[VIEWS][self._used] for table in template.tables]
        rows += each(lambda change: template.project(change, VIEWS)[self._used], _changes(template))
        self._basis = np.array(rows)

    def measure(self, residuals: Residuals) -> tuple[Array, Array]:
        """One period's scores and Gram matrix, for the gain, the six motions and the changes of uptake."""
        residual, exposure = (table[VIEWS][self._used] for table in residuals.moving)
        root, gram = np.sqrt(exposure * self._weight), np.zeros((len(self._basis),) * 2)
        for start in range(0, len(root), 8192):
            scaled = self._basis[:, start : start + 8192] * root[start : start + 8192]
            gram += scaled @ scaled.T
        return np.dot(self._basis, residual * self._weight).astype(float), gram


def false_motion(measured: list[tuple[Array, Array]], information: Array) -> Array:
    """(periods, 6): the small motion of the head that each period's uptake imitates.

    `information` is the frames' own on the six motions, summed. It is less than the tables promise, because reading
    them blurs them, and a change of uptake pulls the fit further by as much.
    """
    scores, grams = map(np.array, zip(*measured))
    total = grams.sum(0)
    share = grams[:, 0, 0] / total[0, 0]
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
