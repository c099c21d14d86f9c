"""What a series of poses amounts to: displacement, distinct movements, and the blur they leave in an image."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import ndimage, signal

from petlens.core.compute import Array
from petlens.core.poses import (
    SURFACE_MM,
    Poses,
    about,
    displacement_mm,
    move,
    spread_mm,
    to_matrices,
    to_parameters,
    translation,
)
from petlens.core.volume import FWHM_PER_SIGMA

MOVEMENT_MM, MOVEMENT_MM_PER_S = 1.0, 0.35  # less blurs no image; drift and breathing are slower
STEP_S, TREMOR_S = 0.05, 0.125  # the speed is taken at such steps, after a Gaussian that leaves 1% of a 4 Hz tremor
SLOW = (0.02, 0.5)  # a move begins and ends at the speed of drift, or at these shares of its own top speed if nearer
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
    def mean_displacement_mm(self) -> float:
        return float(np.average(self.displacement_mm, weights=self.poses.duration_s + 1e-9))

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
        """A row for each quick move of `MOVEMENT_MM` or more. A move out and back is two.

        Each is a peak of the head's speed. Its start and length are those of an eased move with the same mean and
        variance in time: the variance of that is its length² / 20.
        """
        centre_mm, poses = self.points_mm.mean(0), self.poses
        times_s = np.arange(poses.onset_s[0], poses.onset_s[-1] + poses.duration_s[-1] + STEP_S, STEP_S)
        centred = Poses(poses.onset_s, poses.duration_s, to_parameters(about(poses.matrices, -centre_mm)))
        path = ndimage.gaussian_filter1d(centred.at(times_s), TREMOR_S / STEP_S, axis=0, mode="nearest")
        speeds = np.pad(np.linalg.norm(np.diff(path, axis=0) * SURFACE_MM, axis=1) / STEP_S, 1)
        peaks, found = signal.find_peaks(speeds, MOVEMENT_MM_PER_S, prominence=0)
        peaks = peaks[found["prominences"] > speeds[peaks] / 2]
        valleys = [0, *(one + speeds[one:other].argmin() for one, other in pairwise(peaks)), len(speeds) - 1]
        rows = []
        for peak, (before, after) in zip(peaks, pairwise(valleys)):
            floor = np.clip(MOVEMENT_MM_PER_S, *(share * speeds[peak] for share in SLOW))
            slow = np.flatnonzero(speeds[before:after] < floor) + before
            first, last = slow[slow < peak].max(initial=before), slow[slow > peak].min(initial=after) - 1
            matrices = to_matrices(path[first : last + 1])
            if (away_mm := displacement_mm(matrices, matrices[0], self.points_mm - centre_mm)).max() >= MOVEMENT_MM:
                steps_s, weights = times_s[first:last] + STEP_S / 2, speeds[first + 1 : last + 1]
                middle_s = np.average(steps_s, weights=weights)
                length_s = np.sqrt(
                    max(20 * (np.average((steps_s - middle_s) ** 2, weights=weights) - TREMOR_S**2), STEP_S**2)
                )
                rows.append([max(middle_s - length_s / 2, times_s[0]), length_s, away_mm.max(), away_mm[-1]])
        return pd.DataFrame(rows, columns=["onset", "duration", "peak_mm", "lasting_mm"], dtype=float)
