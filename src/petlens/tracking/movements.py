"""What a series of poses amounts to: displacement, distinct movements, and the blur they leave in an image."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.poses import Poses, displacement_mm, move, spread_mm, translation
from petlens.core.volume import FWHM_PER_SIGMA

MOVEMENT_MM, MOVEMENT_MM_PER_S = 1.0, 0.3  # less than the first blurs no image, and drift is slower than the second
IMAGE_FWHM_MM = 4.5  # of a default reconstruction
TOLERATED_LOSS = 0.05  # of resolution: a convention


@dataclass(frozen=True, eq=False)
class Movements:
    """Displacements are of whichever of `points_mm` moves furthest."""

    poses: Poses
    points_mm: Array

    @property
    def displacement_mm(self) -> Array:
        return displacement_mm(self.poses.matrices, np.eye(4), self.points_mm)

    @property
    def error_mm(self) -> Array | None:
        centre_mm = self.points_mm.mean(0)
        covariance = self.poses.composed(translation(-centre_mm), translation(centre_mm)).covariance
        return None if covariance is None else spread_mm(covariance)

    @property
    def blur_mm(self) -> float:
        """The FWHM of a Gaussian with the same spread as the point that wanders most."""
        places_mm = move(self.poses.matrices, self.points_mm)
        weights = self.poses.duration_s + 1e-9
        squares = ((places_mm - np.average(places_mm, axis=0, weights=weights)) ** 2).sum(-1)
        return FWHM_PER_SIGMA * float(np.sqrt(np.average(squares, axis=0, weights=weights).max() / 3))

    @property
    def resolution_lost(self) -> float:
        return float(np.hypot(1, self.blur_mm / IMAGE_FWHM_MM) - 1)

    @property
    def needs_correction(self) -> bool:
        return self.resolution_lost > TOLERATED_LOSS

    def table(self) -> pd.DataFrame:
        """A row for each run of frames in which the head moved briskly, and by `MOVEMENT_MM` or more."""
        matrices, times_s = self.poses.matrices, self.poses.middle_s
        steps_mm = displacement_mm(matrices[1:], matrices[:-1], self.points_mm)
        runs = ndimage.label(steps_mm > np.minimum(MOVEMENT_MM_PER_S * np.diff(times_s), MOVEMENT_MM))[0]
        rows = []
        for (run,) in ndimage.find_objects(runs) if len(runs) else []:
            away_mm = displacement_mm(matrices[run.start : run.stop + 1], matrices[run.start], self.points_mm)
            if away_mm.max() >= MOVEMENT_MM:
                rows.append([times_s[run.start], times_s[run.stop] - times_s[run.start], away_mm.max(), away_mm[-1]])
        return pd.DataFrame(rows, columns=["onset", "duration", "peak_mm", "lasting_mm"], dtype=float)
