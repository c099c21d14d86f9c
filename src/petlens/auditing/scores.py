"""Score tests of an image against its data.

For a local change δ, z = δᵀ∇log L / √(δᵀIδ) is standard normal if the image is right. δ is a soft ball less its
surround, so that slight errors in scatter or attenuation, which are smooth, raise no alarm.

No model of a scanner is exact, and with enough counts its errors would be findings. So `MODEL_ERROR` is added to the
counting noise. If z still spreads too widely over the brain, that is divided out too, up to `MOST_EXCESS`; a lesion is
too small to change that spread.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import ndimage, special

from petlens.auditing.candidate import Placed, allowances, forgive, misplaced_attenuation, place
from petlens.auditing.information import Information
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Grid, Volume
from petlens.imaging.balls import ball, ball_means, ball_radius_mm, filtered
from petlens.imaging.levels import activity_quantile
from petlens.imaging.resampling import resample
from petlens.physics.attenuation import Attenuation
from petlens.reconstruction.frames import Converged
from petlens.reconstruction.osem import Likelihood
from petlens.reconstruction.sensitivity import sensitivity

VOXEL_MM = 3.0
SOFT_MM = 2.4
FAMILY_ERROR = 0.05
SPOT_ERROR, SPOT_POWER = 0.02, 0.8
MOST_FINDINGS = 25
MODEL_ERROR = 0.012  # a standard deviation, as a share of the brain's typical activity
MOST_EXCESS = 1.25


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
    soft = ndimage.gaussian_filter(pattern, SOFT_MM / VOXEL_MM, mode="constant")
    return soft - ndimage.gaussian_filter(soft, _surround_mm(volume_ml) / VOXEL_MM, mode="constant", truncate=3)


class Audit:
    def __init__(self, coarse: Converged, blocks: Array, grid: Grid, image: Volume, ball_ml: float) -> None:
        model, own = coarse.model, resample(coarse.image, grid)
        self.grid, self.ball_ml, self.own = grid, ball_ml, own
        self.placed: Placed = place(image, own)
        self.information = Information(model, blocks, own)
        assert model.mumap is not None
        # The gradient is a small difference of two sums, so both must see the attenuation equally sharply.
        matched = replace(model, attenuation=Attenuation.of(model.mumap, model.max_slope, VOXEL_MM, 84))
        likelihood = Likelihood(matched, sensitivity(model, blocks, grid), timed=False)
        seen = likelihood.sensitivity > 0

        def gradient_at(activity: Array) -> Array:
            return (likelihood.ratios(activity * seen, blocks) - likelihood.sensitivity) * seen

        changes = allowances(self.placed, own) + misplaced_attenuation(model.mumap, own)
        activity, self.gradient = forgive(self.placed.image.data, changes, self.information, gradient_at)
        self.fitted = Volume(activity, grid.affine)
        self.searched = self.placed.covered & ndimage.binary_erosion(seen, iterations=4)
        if not self.searched.any():
            raise InputError("the image covers none of the activity in the scan")
        pattern = np.pad(ball(ball_ml, VOXEL_MM), int(3 * _surround_mm(ball_ml) / VOXEL_MM) + 2)
        self._probe = _probe(pattern, ball_ml)
        self._response = self.information.everywhere(self._probe, pattern)
        self._tolerance = MODEL_ERROR * activity_quantile(activity[self.searched].clip(0), 0.5)
        noise = np.sqrt(np.maximum(self.information.everywhere(self._probe, self._probe), 1e-30))
        self._deviation = np.hypot(noise, self._tolerance * self._response)
        spread = 1.4826 * np.median(np.abs(self._z(self.gradient)[self.searched]))
        self._excess = float(np.clip(spread, 1, MOST_EXCESS))
        self._deviation *= self._excess
        self.inflation = float(np.median((self._deviation / noise)[self.searched]))

    @property
    def threshold(self) -> float:
        """Bonferroni's, two-sided, over the voxels searched."""
        return float(-special.ndtri(FAMILY_ERROR / 2 / self.searched.sum()))

    def _z(self, gradient: Array) -> Array:
        return filtered(Volume(gradient, self.grid.affine), self._probe).data / self._deviation * self.searched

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
            amount = z[peak] * self._deviation[peak] / self._response[peak]
            rows.append([*point_mm, z[peak], amount / max(level[peak], 0.02 * level.max())])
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
        deviation = self._excess * float(np.hypot(np.sqrt(variance), self._tolerance * response))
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
