"""Checks given poses against the PET data: do they describe the same motion, at the same time?"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import LEVERS_MM, Poses, to_matrices, to_parameters
from petlens.tracking.regression import during

MOVED_MM = 0.3  # less than this, root mean square, is within the noise of registration
MOST_LAGS = 4000  # that are tried: every 0.5 s over half an hour


@dataclass(frozen=True)
class Agreement:
    """Root mean square figures in mm. Adding `lag_s` to the given times makes them fit best.

    `unexplained_mm` is at the times as given, and None if too few of those fall in the scan to judge.
    """

    moved_mm: float
    unexplained_mm: float | None
    lag_s: float | None
    best_mm: float | None
    count: int = 0

    @property
    def checkable(self) -> bool:
        return self.best_mm is not None and self.moved_mm > MOVED_MM

    @property
    def fits_somewhere(self) -> bool:
        return self.best_mm is not None and self.checkable and self.best_mm < 0.6 * self.moved_mm

    @property
    def shifted(self) -> bool:
        """Another time fits clearly better."""
        if not self.fits_somewhere or self.best_mm is None or self.lag_s is None or abs(self.lag_s) < 1.5:
            return False
        worse = max(1.4, np.sqrt(1 + 30 / self.count))  # a few poses fit some other time by chance
        return self.unexplained_mm is not None and self.unexplained_mm > max(worse * self.best_mm, MOVED_MM)


def reference_change(tracked: Array, given: Array) -> Array:
    """The matrix G with tracked @ G nearest to given, from two (n, 6) series; outliers have little say."""
    changes = to_parameters(np.linalg.inv(to_matrices(tracked)) @ to_matrices(given))
    apart = np.linalg.norm((changes - np.median(changes, axis=0)) * LEVERS_MM, axis=1)
    return to_matrices(changes[apart <= 2 * np.median(apart) + 1e-9].mean(0))


def _rms(rows_mm: Array, lost: int = 1) -> float:
    return float(np.sqrt(((rows_mm - rows_mm.mean(0)) ** 2).sum() / (len(rows_mm) - lost)))


def _against_track(tracked: Array, given: Array) -> float:
    changes = np.linalg.inv(to_matrices(tracked)) @ to_matrices(given)
    return _rms(to_parameters(changes) * LEVERS_MM)


def _against_signals(signals: Array, given: Array) -> float:
    design = np.column_stack([np.ones(len(signals)), signals])
    return _rms((given - design @ np.linalg.lstsq(design, given)[0]) * LEVERS_MM, design.shape[1])


def compare(edges_s: Array, values: Array, filled: Array, given: Poses, tracked: bool) -> Agreement:
    """`values` has a row per frame: tracked poses, or else surrogate signals. Poses are about the head's centre."""
    misfit: Callable[[Array, Array], float] = _against_track if tracked else _against_signals
    fewest = 4 if tracked else 3 * values.shape[1] + 5
    given = given[:: len(given) // 400 + 1]
    rows = np.column_stack([values, filled])

    def judge(lag_s: float) -> tuple[float, float, int]:
        shifted = replace(given, onset_s=given.onset_s + lag_s)
        inside = (shifted.middle_s >= 0) & (shifted.middle_s <= edges_s[-1])
        means = during(edges_s, rows, shifted[inside])
        counted = means[:, -1] > 0.5
        if counted.sum() < fewest:
            return np.inf, 0.0, 0
        poses = given.parameters[inside][counted]
        return misfit(means[counted, :-1], poses), _rms(poses * LEVERS_MM), len(poses)

    low_s, high_s = -given.middle_s[-1], edges_s[-1] - given.middle_s[0]
    step_s = max(0.5, (high_s - low_s) / MOST_LAGS)
    lags_s = np.append(np.arange(np.ceil(low_s / step_s), high_s / step_s) * step_s, 0.0)
    left_mm, moved_mm, counts = np.array([judge(lag_s) for lag_s in lags_s]).T
    usable = counts >= max(0.6 * counts.max(), 1)
    if not usable.any():
        return Agreement(_rms(given.parameters * LEVERS_MM, 0), None, None, None)
    best = np.argmin(np.where(usable, left_mm / np.maximum(moved_mm, MOVED_MM / 2), np.inf))
    as_given_mm = float(left_mm[-1]) if counts[-1] else None
    return Agreement(float(moved_mm[best]), as_given_mm, float(lags_s[best]), float(left_mm[best]), int(counts[best]))
