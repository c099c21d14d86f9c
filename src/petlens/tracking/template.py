"""The head as the scanner sees it, attenuation and scatter included, in the head's own frame.

The template is the projection of an image times a smooth factor. Being a projection, it has far fewer unknowns than
there are lines, and cannot take on the pattern of a coil or bed outside the head. The smooth factor holds what no
image explains: the part of attenuation and scatter that is not the projection of anything.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, each, kernel, shares
from petlens.core.volume import Volume
from petlens.imaging.changes import rigid_motions, slopes_back
from petlens.imaging.symmetry import unfixed_parameters
from petlens.operators.backend import backend
from petlens.operators.lines import ALL, LineGrid
from petlens.operators.stacks import READ_CHANNELS

LEAST_BACKGROUND = 0.05  # of the trues, in the weights, so that a scan with no randoms has some
ITERATIONS = 4  # more fix no pose better
SUBSETS = 7  # of views, six in each
FLOOR = 0.03  # of the mean level: lets the factor reach lines that miss the image
DAMPING = 0.02  # of the best-seen voxel's weight: stills those that few lines cross
STEP_LIMITS = (0.3, 3)  # of a factor in one update, since counts less randoms can be negative
EDGE = 0.15  # of the head's level, or of the highest sensitivity: where either is taken to end
CROWN_MM2, SKULL_MM = 1500.0, 170.0  # the top of a head has this section, and its skull ends this far below
LEAST_BLUR_MM = 2.0  # a standard deviation. A sharper template fixes poses no better, and draws events to its own noise
SHARP_COUNTS = 3e7  # from here on, the image is limited by resolution and not by noise


def _smooth_lines(table: Array) -> Array:
    """A wide Gaussian over a table of lines, continued past half a turn. The result is half as fine in u and z."""
    views, slopes, offsets, heights = table.shape
    coarse = table.reshape(views, slopes, offsets // 2, 2, heights // 2, 2)
    coarse = coarse[:, :, :, 0] + coarse[:, :, :, 1]
    coarse = coarse[..., 0] + coarse[..., 1]
    turn = np.concatenate([coarse, coarse[:, ::-1, ::-1]])
    turn = ndimage.gaussian_filter1d(turn, views / 14, axis=0, mode="wrap", truncate=2.5)[:views]
    return ndimage.gaussian_filter(turn, (0, 1, 1.3, 1.3), mode="constant", truncate=2.5)


def _doubled(coarse: Array) -> Array:
    """Linear interpolation back from the grid of `_smooth_lines`."""
    for axis in (2, 3):
        sides = ([0.25, 0.75, 0], [0, 0.75, 0.25])
        halves = np.stack([ndimage.correlate1d(coarse, taps, axis, mode="nearest") for taps in sides], axis + 1)
        coarse = halves.reshape(*coarse.shape[:axis], -1, *coarse.shape[axis + 1 :])
    return coarse


def masked_blur(image: Array, mask: Array, sigma: float) -> Array:
    weight = ndimage.gaussian_filter(mask.astype(np.float32), sigma)
    return ndimage.gaussian_filter(image * mask, sigma) / np.maximum(weight, 1e-6)


def stacked(makers: list[Callable[[], Array]], lines: LineGrid) -> Array:
    """Some tables, made in parallel and put as the back end's `read_planes` takes them."""
    planar, stack = (
        np.empty((len(makers), *lines.shape), np.float32),
        np.empty((*lines.shape, READ_CHANNELS), np.float32),
    )
    each(lambda channel: np.copyto(planar[channel], makers[channel]()), range(len(makers)))
    flat = planar.reshape(len(makers), -1), stack.reshape(-1, READ_CHANNELS)
    each(lambda part: _interleave(*flat, *part), shares(planar[0].size))
    return backend().put(stack)


@kernel
def _interleave(planar: Array, stack: Array, start: int, stop: int) -> None:
    for n in range(np.uint64(start), np.uint64(stop)):
        for channel in range(READ_CHANNELS):
            stack[n, channel] = planar[channel, n] if channel < len(planar) else 0


class Template:
    """`expected` is the template, which `fit` made from so many `counts`. A shallow copy can be fitted on its own.

    `background` is the level of the randoms, in the template's own unit. It only weights the fit.
    """

    def __init__(
        self, lines: LineGrid, counts: Array, exposure: Array, background: float, like: "Template | None" = None
    ) -> None:
        """Fitted from an even image that gives as many counts, and from the factor of a template `like` it."""
        self.lines, self.background = lines, np.float32(background + LEAST_BACKGROUND)
        self.places_mm = lines.cube.coordinates_mm() - lines.centre_mm.astype(np.float32)[:, None, None, None]
        self._inside = np.hypot(*self.places_mm[:2]) < lines.offsets_mm[-1] - lines.step_mm
        self._factor: Array = np.ones(lines.shape, np.float32) if like is None else like._factor
        self._floor = np.float32(FLOOR * counts.sum() / exposure.sum())
        self.estimate = self._inside.astype(np.float32)
        self.estimate *= counts.sum() / (exposure * self.project(self.estimate)).sum()
        self.fit(counts, exposure)

    def project(self, image: Array, views: slice = ALL) -> Array:
        table = self.lines.project(image, views)
        table *= self._factor[views]
        return table

    def fit(self, counts: Array, exposure: Array) -> None:
        """Move toward `counts` ≈ `exposure` × template. Fewer counts get more smoothing."""
        self.counts, self.estimate = max(float(counts.sum()), 1.0), self.estimate.copy()
        lack = max(SHARP_COUNTS / self.counts, 1.0)
        for subset in range(ITERATIONS * SUBSETS):
            self._update(counts, exposure, slice(3 * subset % SUBSETS, None, SUBSETS))
        self.support = self._support()
        outside = masked_blur(self.estimate, self._inside & ~self.support, 12 / self.lines.step_mm)
        self.estimate = np.where(self.support, self.estimate, outside) * self._inside
        sigma_mm = max(2.0 * (lack**0.3 - 1) ** 0.7, LEAST_BLUR_MM)
        self.image = ndimage.gaussian_filter(self.estimate, sigma_mm / self.lines.step_mm, mode="nearest")
        model = self.project(self.image) + self._floor * self._factor
        seen, expected = each(_smooth_lines, [counts, exposure * model])
        damping = 0.01 * expected.max() + 2
        change = _doubled(np.clip((seen + damping) / (expected + damping), *STEP_LIMITS))
        self._factor = self._factor * change
        self.expected, self.motion_images = model * change, self._derivatives(exposure)
        self.neck_mm = self._neck_mm()
        # Pose parameters that the object's shape cannot fix, though the template's noise would seem to.
        image = Volume(self.image, self.lines.cube.affine)
        self.unfixed = unfixed_parameters(image, self.well_seen & self._inside, self.counts)

    def sharp(self) -> Array:
        """`expected`, from the image before it was smoothed."""
        return self.project(self.estimate) + self._floor * self._factor

    def tables(self) -> Array:
        """The template, stacked with its change per mm and per radian about its centre."""
        changes = (partial(self.project, image) for image in self.motion_images)
        return stacked([lambda: self.expected, *changes], self.lines)

    def _neck_mm(self) -> float:
        """The height about the centre below which the neck begins, from that of the top of the head."""
        level = ndimage.gaussian_filter(self.image * self.well_seen, 1)
        areas_mm2 = ((level > EDGE * np.percentile(level[self.support], 90)) & self.support).sum(
            (0, 1)
        ) * self.lines.step_mm**2
        return float(self.places_mm[2, 0, 0][areas_mm2 >= min(CROWN_MM2, areas_mm2.max())].max()) - SKULL_MM

    def _update(self, counts: Array, exposure: Array, views: slice) -> None:
        """A damped EM step on some views: x ← x · (Pᵀ w counts + d) / (Pᵀ w expected + d), with w = 1/variance."""
        model = self.project(self.estimate, views) + self._floor * self._factor[views]
        weight = self._factor[views] / (model + self.background)
        seen, expected = each(
            lambda table: self.lines.backproject(weight * table, views, self._inside[..., 0]),
            [counts[views], exposure[views] * model],
        )
        damping = np.float32(DAMPING) * expected.max()
        self.estimate *= np.clip((seen + damping) / (expected + damping), *STEP_LIMITS)

    def _support(self) -> Array:
        blurred = ndimage.gaussian_filter(self.estimate, 6 / self.lines.step_mm)
        head = ndimage.binary_fill_holes(blurred > EDGE * np.percentile(blurred[self._inside], 95))
        return ndimage.binary_dilation(head, iterations=3) & self._inside

    def _derivatives(self, exposure: Array) -> list[Array]:
        """The image's derivatives, faded out where its edges are those of the grid or the scanner, not the head."""
        few = slice(None, None, SUBSETS)
        seen = self.lines.backproject(exposure[few], few)
        self.well_seen = seen > EDGE * seen.max()
        core = self.support & ndimage.binary_erosion(self._inside, iterations=3)
        trust = ndimage.gaussian_filter(core * np.clip(6 * seen / seen.max() - 0.5, 0, 1), 1)
        return rigid_motions([slope * trust for slope in slopes_back(self.image, self.lines.step_mm)], self.places_mm)
