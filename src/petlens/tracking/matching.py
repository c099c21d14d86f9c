"""Each frame's pose against the template, by Fisher scoring. Most frames share their anchor with others."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import LEVERS_MM, brain_points_mm, displacement_mm, spread_mm, to_matrices
from petlens.tracking.anchor import Anchor, Residuals
from petlens.tracking.bins import Counted

POINTS_MM = brain_points_mm(np.zeros(3))
MAX_STEPS, MAX_STEP_MM = 30, 25.0  # a longer step could leave the head behind
MIN_TRUES, MAX_SPREAD_MM = 300, 10.0  # so few trues fix a pose to about this, which is no use
NOISE_CHI2 = 22.5  # noise alone gives a longer step once in a thousand frames. A shorter one needs no new anchor


def enough(trues: float, randoms: float) -> bool:
    """Whether there are trues to speak of, five standard deviations clear of the randoms."""
    return trues >= max(MIN_TRUES, 5 * np.sqrt(randoms))


@dataclass(frozen=True, eq=False)
class Match:
    """`pose` maps the template, about its centre, into the scanner, and `covariance` is of small motions before it.

    `cells` is (3, n): in a few wide cells, the residual, the expected trues and the variance.
    """

    pose: Array
    covariance: Array
    cells: Array


class Matcher:
    """Fits consecutive frames. The anchor is moved when the head is over `reach_mm` from it.

    A `slack` under 1 shortens both that and the steps that are put down to noise.
    """

    def __init__(self, anchor: Anchor, reach_mm: float, slack: float) -> None:
        self.anchor, self.reach_mm, self._noise_chi2 = anchor, slack * reach_mm, slack**2 * NOISE_CHI2
        self._placed = False
        self._residuals = Residuals(anchor.bins)

    def match(self, counted: Counted, guesses: list[Array]) -> Match | None:
        """None if the frame has too few counts to fix a pose, or the fit does not settle.

        The first of the `guesses` is this frame's pose. Any more are those of the next, for a new anchor to serve too.
        With none, the fit starts from the anchor where it is.
        """
        anchor, randoms = self.anchor, float(counted.randoms.sum())
        trues = np.count_nonzero(counted.bins < anchor.bins.binning.size) - randoms * anchor.bins.random_share
        if not enough(trues, randoms):
            return None
        if guesses and (not self._placed or displacement_mm(guesses[0], anchor.pose, POINTS_MM) > self.reach_mm):
            self._place(_serving_longest(np.array(guesses), self.reach_mm), trues, randoms)
        before, stride = None, 1.0
        for attempt in range(MAX_STEPS):
            scores, cells = anchor.scores(counted)
            if (solution := anchor.inverse @ scores.sum(0))[0] <= 0:
                return None
            step, covariance = solution[1:] / solution[0], anchor.inverse[1:, 1:] / (anchor.gain * solution[0])
            if not (noise_mm := spread_mm(covariance)) < MAX_SPREAD_MM:
                return None
            distance_mm = float(displacement_mm(moved := to_matrices(step), np.eye(4), POINTS_MM))
            near_mm = self.reach_mm * (1 + 2 * noise_mm) + noise_mm * (attempt > 8)
            if distance_mm <= near_mm or step @ np.linalg.solve(covariance, step) < self._noise_chi2:
                return Match(anchor.pose @ moved, covariance, anchor.accept(counted, cells, solution))
            if before is not None:  # a secant: steps fall short far from the fit, and overshoot in a noisy template
                left = (step * LEVERS_MM) @ before / (before @ before)
                stride = float(np.clip(stride / max(1 - left, 0.5), 0.2, 4))
            stride, before = min(stride, MAX_STEP_MM / distance_mm), step * LEVERS_MM
            self._place(anchor.pose @ to_matrices(step * stride), trues, randoms)
        return None

    def _place(self, pose: Array, trues: float, randoms: float) -> None:
        self.finish()
        self.anchor.place(pose, trues, randoms)
        self._placed = True

    def finish(self) -> Residuals:
        """The residuals of all frames so far."""
        if self._placed:
            self.anchor.add_residuals(self._residuals)
        return self._residuals


def _serving_longest(guesses: Array, reach_mm: float) -> Array:
    """Of (n, 4, 4) poses in turn, the one within reach of the longest run from the first."""
    within = displacement_mm(guesses[:, None], guesses, POINTS_MM) <= reach_mm
    return guesses[np.cumprod(within, axis=1).sum(1).argmax()]
