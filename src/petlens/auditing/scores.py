"""Score tests of an image against its data.

For a local change δ, z = δᵀ∇log L / √(δᵀIδ) is standard normal if the image is right. δ is a soft ball less its
surround, so that slight errors in scatter or attenuation, which are smooth, raise no alarm.

No model of a scanner is exact, and with enough counts its errors would be findings. So `MODEL_ERROR` is added to the
counting noise. If z still spreads too widely over the brain, that is divided out too, up to `MOST_EXCESS`; a lesion is
too small to change that spread.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import ndimage, special

from petlens.auditing.candidate import Placed, fit_nuisance, misplaced_attenuation, nuisance_changes, place
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import SIGMA_PER_MAD, Grid, Volume
from petlens.imaging.balls import ball, ball_means, ball_radius_mm, filtered
from petlens.imaging.levels import activity_quantile
from petlens.imaging.resampling import resample
from petlens.model.attenuation import Attenuation
from petlens.model.field import image_grid
from petlens.model.fisher import Information
from petlens.model.likelihood import Likelihood
from petlens.model.system import SystemModel

VOXEL_MM, ATTENUATION_VIEWS = 3.0, 84
SOFT_MM = 2.4  # a standard deviation. It keeps the probe from asking about detail that no scanner resolves
FAMILY_ERROR = 0.05  # the chance of any finding in a right image
SPOT_ERROR, SPOT_POWER = 0.02, 0.8  # the two-sided false alarms and the power for a named spot
MOST_FINDINGS = 25  # more point to a missing correction
MODEL_ERROR = 0.012  # a standard deviation, as a share of the brain's typical activity
MOST_EXCESS = 1.25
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


@dataclass(frozen=True, eq=False)
class Audit:
    """The score at every voxel of `own`, the scan's own image. `fitted` is the tested one, with its nuisance fitted.

    Images are on one grid. `response` is probeᵀ I ball, `noise` is √(probeᵀ I probe), and `tolerance` is the model's
    error as an activity.
    """

    own: Volume
    placed: Placed
    fitted: Volume
    gradient: Array
    information: Information
    searched: Array
    ball_ml: float
    probe: Array
    response: Array
    noise: Array
    tolerance: float

    @property
    def grid(self) -> Grid:
        return self.own.grid

    @cached_property
    def _excess(self) -> float:
        """The robust spread of z over the brain, as far as it is divided out."""
        z = filtered(self.own.holding(self.gradient), self.probe).data / np.hypot(
            self.noise, self.tolerance * self.response
        )
        return float(np.clip(SIGMA_PER_MAD * np.median(np.abs(z[self.searched])), 1, MOST_EXCESS))

    @cached_property
    def _deviation(self) -> Array:
        return self._excess * np.hypot(self.noise, self.tolerance * self.response)

    @property
    def inflation(self) -> float:
        """How much wider than counting noise the scores are taken to be."""
        return float(np.median((self._deviation / self.noise)[self.searched]))

    @property
    def threshold(self) -> float:
        """Bonferroni's, two-sided, over the voxels searched."""
        return float(-special.ndtri(FAMILY_ERROR / 2 / self.searched.sum()))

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
        level, radius_mm = ball_means(self.fitted, self.ball_ml).data, ball_radius_mm(self.ball_ml)
        free = self.searched.copy()
        while len(rows) < MOST_FINDINGS:
            z = self._z(gradient) * free
            peak = np.unravel_index(np.abs(z).argmax(), z.shape)
            if abs(z[peak]) < self.threshold:
                break
            point_mm = self.grid.to_mm(np.array([peak]))[0]
            amount = z[peak] * self._deviation[peak] / self.response[peak]
            rows.append([*point_mm, float(z[peak]), amount / max(level[peak], 0.02 * level.max())])
            gradient -= self.information.apply(amount * self._ball_at(point_mm, radius_mm))
            free &= self._ball_at(point_mm, 2 * radius_mm) == 0
        table = pd.DataFrame(rows, columns=["x", "y", "z", "z_score", "contrast"], dtype=float)
        return table.sort_values("z_score", key=np.abs, ascending=False, ignore_index=True)

    def judge(self, spot: Volume, contrast: float) -> SpotVerdict:
        """Supported means that the data agree, and would not if the image were wrong there by `contrast`, or by as
        much as the spot stands out from everything near it."""
        shares = resample(spot.moved(self.placed.matrix), self.grid).data
        if not (shares * self.searched).sum() > 0.3 * spot.data.sum() * spot.grid.voxel_ml / self.grid.voxel_ml:
            raise InputError("the spot lies outside the part of the image that holds activity")
        image = self.fitted.data
        level = float(np.average(image, weights=shares))
        unit = max(level, 0.02 * float(image.max()))
        probe = _probe(shares, float(shares.sum()) * self.grid.voxel_ml)
        (variance, response), _ = self.information.gram([probe, shares])
        deviation = self._excess * float(np.hypot(np.sqrt(variance), self.tolerance * response))
        score = float(np.vdot(probe.astype(float), self.gradient))
        limit = -special.ndtri(SPOT_ERROR / 2)
        detectable = float((limit + special.ndtri(SPOT_POWER)) * deviation / response / unit)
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


def audit_image(model: SystemModel, coarse: Volume, blocks: Array, image: Volume, ball_ml: float) -> Audit:
    """Score an image against the prompts of some blocks, for changes in balls of `ball_ml`. `coarse` is their own."""
    grid = image_grid(model, VOXEL_MM)
    assert model.mumap is not None
    own = resample(coarse, grid)
    placed = place(image, own)
    # The gradient is a small difference of two sums, so both must see the attenuation equally sharply.
    sharp = Attenuation.of(model.mumap, model.scanner, model.max_slope, VOXEL_MM, ATTENUATION_VIEWS)
    likelihood = Likelihood(replace(model, attenuation=sharp), blocks, grid, tof=False)
    information = likelihood.information(own.data)
    changes = nuisance_changes(placed, own) + misplaced_attenuation(model.mumap, own)
    sample = likelihood.subsets(max(int(model.scan.prompts_in(blocks) / FIRST_STEP_PROMPTS), 1))[0]
    scale = model.scan.prompts_in(blocks) / model.scan.prompts_in(sample.blocks)
    gradients = [lambda x: scale * sample.gradient(x), likelihood.gradient]
    activity, gradient = fit_nuisance(placed.image.data, changes, information, gradients)
    searched = placed.covered & ndimage.binary_erosion(likelihood.seen, iterations=4)
    if not searched.any():
        raise InputError("the image covers none of the activity in the scan")
    pattern = np.pad(ball(ball_ml, VOXEL_MM), int(3 * _surround_mm(ball_ml) / VOXEL_MM) + 2)
    probe, tolerance = _probe(pattern, ball_ml), MODEL_ERROR * activity_quantile(activity[searched].clip(0), 0.5)
    response, noise = information.everywhere(probe, pattern), np.sqrt(information.everywhere(probe, probe).clip(1e-30))
    fitted = own.holding(activity)
    return Audit(own, placed, fitted, gradient, information, searched, ball_ml, probe, response, noise, tolerance)
