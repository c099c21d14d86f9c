"""Score tests of an image against its data.

For a local change δ, z = δᵀ∇log L / √(δᵀIδ) is standard normal if the image is right. δ is a soft ball less its
surround, so that slight errors in scatter or attenuation, which are smooth, raise no alarm.

No model of a scanner is exact, and with enough counts its errors would be findings. So a tolerance is added to the
counting noise. If z still spreads too widely over the brain, that is divided out too, up to `MOST_EXCESS`; a lesion is
too small to change that spread.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import ndimage, special

from petlens.auditing.candidate import Placement, fit_nuisance, misplaced_attenuation, nuisance_changes
from petlens.auditing.sizes import true_size
from petlens.auditing.tolerance import tolerances
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import FWHM_PER_SIGMA, SIGMA_PER_MAD, Grid, Volume
from petlens.imaging.balls import ball, ball_means, ball_radius_mm, filtered
from petlens.imaging.levels import activity_quantile
from petlens.imaging.resampling import resample
from petlens.model.attenuation import Attenuation
from petlens.model.fisher import Information
from petlens.model.likelihood import Likelihood
from petlens.model.system import SystemModel
from petlens.operators.histogram import TENT_VARIANCE

VOXEL_MM, ATTENUATION_VIEWS = 3.0, 84
SOFT_MM = 2.4  # a standard deviation. It keeps the probe from asking about detail that no scanner resolves
FAMILY_ERROR = 0.05  # the chance of any finding in a right image
SPOT_ERROR = 0.02  # the two-sided false alarms for a named spot, in all frames together
POWER = 0.8  # with which an error counts as one that the data would reveal
LEAST_LEVEL = 0.03  # of the typical activity: what a contrast is relative to where the image shows nothing
MOST_FINDINGS = 25  # more point to a missing correction
MOST_EXCESS = 1.25
FINDINGS = ["x", "y", "z", "z_score", "contrast", "contrast_low", "contrast_high"]
FIRST_STEP_PROMPTS = 1e7  # bring the nuisance near enough for one step with all events to finish it


@dataclass(frozen=True)
class SpotVerdict:
    """`contrast` is how much more the data hold than the image, and `detectable` the least that they would reveal."""

    verdict: str
    z_score: float
    contrast: float
    detectable: float
    shown: float


def _surround_mm(volume_ml: float) -> float:
    return max(ball_radius_mm(volume_ml), 6.0)


def _probe(pattern: Array, volume_ml: float) -> Array:
    """The change that is tested for: a pattern, softened, less its surround."""
    soft = ndimage.gaussian_filter(pattern, SOFT_MM / VOXEL_MM, mode="constant")
    return soft - ndimage.gaussian_filter(soft, _surround_mm(volume_ml) / VOXEL_MM, mode="constant", truncate=3)


def _as_scanned(pattern: Array, model: SystemModel) -> Array:
    """Blurred by the scanner, and by the interpolation that brings its events to the voxels."""
    variance = (model.scanner.fwhm_mm / FWHM_PER_SIGMA / VOXEL_MM) ** 2 + TENT_VARIANCE
    return ndimage.gaussian_filter(pattern, np.sqrt(variance), mode="constant")


@dataclass(frozen=True, eq=False)
class Audit:
    """The score at every voxel of `own`, the scan's own image. `fitted` is the tested one, with its nuisance fitted.

    Images are on one grid. `response` is probeᵀ I ball, for a ball as the scanner blurs it; `noise` is
    √(probeᵀ I probe); and `tolerance` is the model's error as an activity. So many `frames` share the chance of error.
    """

    own: Volume
    placement: Placement
    placed: Volume
    fitted: Volume
    gradient: Array
    information: Information
    searched: Array
    ball_ml: float
    probe: Array
    response: Array
    noise: Array
    tolerance: Array
    frames: int

    @property
    def grid(self) -> Grid:
        return self.own.grid

    @cached_property
    def spread(self) -> float:
        """The robust spread of z over the brain, before any is divided out. It is 1 if the errors are as modelled."""
        z = filtered(self.own.holding(self.gradient), self.probe).data / np.hypot(
            self.noise, self.tolerance * self.response
        )
        return float(SIGMA_PER_MAD * np.median(np.abs(z[self.searched])))

    @property
    def _excess(self) -> float:
        """As much of that as is divided out."""
        return float(np.clip(self.spread, 1, MOST_EXCESS))

    @cached_property
    def _deviation(self) -> Array:
        return self._excess * np.hypot(self.noise, self.tolerance * self.response)

    @property
    def inflation(self) -> float:
        """How much wider than counting noise the scores are taken to be."""
        return float(np.median((self._deviation / self.noise)[self.searched]))

    @property
    def threshold(self) -> float:
        """Bonferroni's, two-sided, over the voxels searched in all frames."""
        return float(-special.ndtri(FAMILY_ERROR / 2 / self.searched.sum() / self.frames))

    @cached_property
    def _contrast_per_z(self) -> Array:
        """The change in a ball, as a share of the image's value there, that moves its score by 1.

        The change is free of the scanner's blur, so that is taken out of the value too, to first order.
        """
        level = ball_means(self.fitted, self.ball_ml).data
        level = 2 * level - self._blurred(level)
        typical = activity_quantile(level[self.searched].clip(0), 0.5)
        return self._deviation / np.maximum(self.response * np.maximum(level, LEAST_LEVEL * typical), 1e-30)

    @property
    def findable(self) -> Array:
        """The error of a ball that would be a finding with `POWER`: at the median voxel, and in nine out of ten."""
        return (self.threshold + special.ndtri(POWER)) * np.quantile(self._contrast_per_z[self.searched], [0.5, 0.9])

    def _blurred(self, pattern: Array) -> Array:
        return _as_scanned(pattern, self.information.cells.model)

    def _z(self, gradient: Array) -> Array:
        return filtered(Volume(gradient, self.grid.affine), self.probe).data / self._deviation * self.searched

    def z_map(self) -> Volume:
        return Volume(self._z(self.gradient).astype(np.float32), self.grid.affine)

    def _ball_at(self, point_mm: Array, radius_mm: float) -> Array:
        distance_mm = np.linalg.norm(self.grid.coordinates_mm() - point_mm[:, None, None, None], axis=0)
        return np.clip((radius_mm - distance_mm) / VOXEL_MM + 0.5, 0, 1).astype(np.float32)

    def findings(self) -> pd.DataFrame:
        """Each peak's effect is taken out before the next is sought, so that its halo is not a finding too."""
        gradient = self.gradient.copy()
        rows: list[list[float]] = []
        radius_mm, free = ball_radius_mm(self.ball_ml), self.searched.copy()
        while len(rows) < MOST_FINDINGS:
            z = self._z(gradient) * free
            peak = np.unravel_index(np.abs(z).argmax(), z.shape)
            if abs(z[peak]) < self.threshold:
                break
            point_mm = self.grid.to_mm(np.array([peak]))[0]
            amount = z[peak] * self._deviation[peak] / self.response[peak]
            near = self._contrast_per_z[self._ball_at(point_mm, VOXEL_MM) >= 0.5]  # the peak may be a voxel out
            sizes = np.array(true_size(float(abs(z[peak])), self.threshold)) * np.array(
                [self._contrast_per_z[peak], near.min(), near.max()]
            )
            size, *ends = sizes * float(np.sign(z[peak]))
            rows.append([*point_mm, float(z[peak]), size, *sorted(ends)])
            gradient -= self.information.apply(amount * self._blurred(self._ball_at(point_mm, radius_mm)))
            free &= self._ball_at(point_mm, 2 * radius_mm) == 0
        return pd.DataFrame(rows, columns=FINDINGS, dtype=float)

    def judge(self, spot: Volume, contrast: float) -> SpotVerdict:
        """Supported means that the data agree, and would not if the image were wrong there by `contrast`, or by as
        much as the spot stands out from everything near it."""
        shares = resample(spot.moved(self.placement.matrix), self.grid).data
        if not (shares * self.searched).sum() > 0.3 * spot.data.sum() * spot.grid.voxel_ml / self.grid.voxel_ml:
            raise InputError("the spot lies outside the part of the image that holds activity")
        image = self.fitted.data
        level = float(np.average(image, weights=shares))
        unit = max(level, 0.02 * float(image.max()))
        probe = _probe(shares, float(shares.sum()) * self.grid.voxel_ml)
        (variance, response), _ = self.information.gram([probe, self._blurred(shares)])
        deviation = self._excess * float(
            np.hypot(np.sqrt(variance), np.average(self.tolerance, weights=shares) * response)
        )
        score = float(np.vdot(probe.astype(float), self.gradient))
        limit = -special.ndtri(SPOT_ERROR / 2 / self.frames)
        detectable = float((limit + special.ndtri(POWER)) * deviation / response / unit)
        found = SpotVerdict(
            "", score / deviation, float(score / response / unit), detectable, self._shown(shares, level)
        )
        if abs(found.z_score) > limit:
            return replace(found, verdict="contradicted")
        enough = max(abs(contrast), abs(found.shown)) >= detectable
        return replace(found, verdict="supported" if enough else "below what this scan can show")

    def _shown(self, shares: Array, level: float) -> float:
        """How far a spot lies outside the range of like-sized spots around it, relative to its own level."""
        volume_ml = float(shares.sum()) * self.grid.voxel_ml
        away_mm = ndimage.distance_transform_edt(shares < shares.max() / 2, sampling=VOXEL_MM)
        away_mm -= ball_radius_mm(volume_ml)
        around = ball_means(self.fitted, volume_ml).data[(away_mm > 0) & (away_mm < 15)]
        return float((level - np.clip(level, *np.percentile(around, [2, 98]))) / max(abs(level), 1e-30))


def sharp_attenuation(model: SystemModel) -> Attenuation | None:
    """The gradient is a small difference of two sums, so both must see the attenuation equally sharply."""
    assert model.mumap is not None
    return Attenuation.of(model.mumap, model.scanner, model.max_slope, VOXEL_MM, ATTENUATION_VIEWS)


def audit_image(
    model: SystemModel, own: Volume, blocks: Array, image: Volume, placement: Placement, ball_ml: float, frames: int
) -> Audit:
    """Score one of some `frames` against the prompts of its blocks, for changes in balls of `ball_ml`.

    The model has its `sharp_attenuation`. `own` is a coarse image of those prompts, on voxels of `VOXEL_MM`.
    """
    assert model.mumap is not None
    placed, likelihood = placement.placed(image, own), Likelihood(model, blocks, own.grid)
    information = likelihood.information(own.data)
    changes = nuisance_changes(placed, placement.brain, own) + misplaced_attenuation(model.mumap, own)
    sample = likelihood.subsets(max(int(model.scan.prompts_in(blocks) / FIRST_STEP_PROMPTS), 1))[0]
    scale = model.scan.prompts_in(blocks) / model.scan.prompts_in(sample.blocks)
    gradients = [lambda x: scale * sample.gradient(x), likelihood.gradient]
    activity, gradient = fit_nuisance(placed.data, changes, information, gradients)
    searched = placement.brain & ndimage.binary_erosion(likelihood.seen, iterations=4)
    if not searched.any():
        raise InputError("the image covers none of the activity in the scan")
    pattern = np.pad(ball(ball_ml, VOXEL_MM), int(3 * _surround_mm(ball_ml) / VOXEL_MM) + 2)
    probe, fitted = _probe(pattern, ball_ml), own.holding(activity)
    response = information.everywhere(probe, _as_scanned(pattern, model))
    noise = np.sqrt(information.everywhere(probe, probe).clip(1e-30))
    tolerance = tolerances(fitted, model.mumap, searched, probe / np.vdot(probe, pattern), model.typical_poses(blocks))
    found = gradient, information, searched, ball_ml, probe, response, noise, tolerance
    return Audit(own, placement, placed, fitted, *found, frames)
