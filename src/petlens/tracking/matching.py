"""A burst's pose against the template, by Fisher scoring, and the choice of anchors that many bursts or ticks share."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster import vq
from scipy.spatial import distance

from petlens.core.compute import Array
from petlens.core.poses import LEVERS_MM, SURFACE_MM, brain_points_mm, displacement_mm, spread_mm, to_matrices
from petlens.tracking.anchor import Anchor, Anchors, Residuals
from petlens.tracking.bins import Counted

POINTS_MM = brain_points_mm(np.zeros(3))
MAX_STEPS, MAX_STEP_MM = 30, 25.0  # a longer step could leave the head behind
MIN_TRUES, MAX_SPREAD_MM = 300, 10.0  # so few trues fix a pose to about this, which is no use
NOISE_CHI2 = 22.5  # noise alone gives a longer step once in a thousand bursts. A shorter one needs no new anchor
SHARED_PROMPTS = 6e6  # of one anchor, before it is made again for another thread. It then costs a tenth of the work
CALIBRATION_MM = 1.0  # within this of one place, a head responds as if it were still
SLIGHT_PROMPTS = 6e4  # are too few to be worth an anchor, if another lies within twice the reach


def enough(trues: float, randoms: float) -> bool:
    """Whether there are trues to speak of, five standard deviations clear of the randoms."""
    return trues >= max(MIN_TRUES, 5 * np.sqrt(randoms))


def shared_anchors(
    guesses: Array, prompts: Array, reach_mm: float, most: float = SHARED_PROMPTS
) -> list[tuple[Array, Array]]:
    """Few poses that lie within reach of all (n, 6) `guesses`, each with the rows that it serves, in any order of time.

    Distances are a root mean square over the brain's surface. One that would serve over the `most` prompts is split.
    """
    places_mm, left, centres_mm, served = guesses * SURFACE_MM, np.arange(len(guesses)), [], []
    while len(left):
        centre_mm = places_mm[left[0]]
        for _ in range(3):
            near = ((places_mm[left] - centre_mm) ** 2).sum(1) <= reach_mm**2
            centre_mm = places_mm[left[near]].mean(0)
        centres_mm.append(centre_mm)
        served.append(prompts[left[near]].sum())
        left = left[~near]
    kept: list[Array] = []
    for n in np.argsort(served, kind="stable")[::-1]:
        if served[n] >= SLIGHT_PROMPTS or not kept or distance.cdist(kept, [centres_mm[n]]).min() > 2 * reach_mm:
            kept.append(centres_mm[n])
    nearest, anchors = vq.vq(places_mm, np.array(kept))[0], []
    for rows in (np.flatnonzero(nearest == n) for n in np.unique(nearest)):
        parts = np.array_split(rows, min(int(prompts[rows].sum() / most) + 1, len(rows)))
        anchors += [(np.average(guesses[part], 0, prompts[part] + 1e-9), part) for part in parts]
    return anchors


def calibrate(anchors: Anchors, spans: list[Array], guesses: Array) -> None:
    """On the spans of blocks in which the head lies where it lies most."""
    prompts = np.array([anchors.bins.model.scan.prompts_in(blocks) for blocks in spans])
    pose, rows = max(shared_anchors(guesses, prompts, CALIBRATION_MM), key=lambda each: prompts[each[1]].sum())
    anchors.calibrate(pose, np.concatenate([spans[row] for row in rows]))


@dataclass(frozen=True, eq=False)
class Match:
    """`pose` maps the template, about its centre, into the scanner, and `covariance` is of small motions before it.

    `cells` is (3, n): in a few wide cells, the residual, the expected trues and the variance.
    """

    pose: Array
    covariance: Array
    cells: Array


class Matcher:
    """Fits one burst after another. The anchor is moved when the head is over `reach_mm` from it."""

    def __init__(self, anchor: Anchor, reach_mm: float) -> None:
        self.anchor, self.reach_mm, self._placed = anchor, reach_mm, False
        self._residuals = Residuals(anchor.bins)

    def match(self, counted: Counted, start: Array | None) -> Match | None:
        """None if the burst has too few counts to fix a pose, or the fit does not settle.

        With no pose to `start` from, the fit starts from the anchor where it is.
        """
        anchor, randoms = self.anchor, float(counted.randoms.sum())
        if not enough(trues := anchor.bins.trues_in(counted), randoms):
            return None
        if start is not None:
            self._place(start, trues, randoms)
        before, stride = None, 1.0
        for attempt in range(MAX_STEPS):
            steps, covariances, gains = anchor.steps(counted)
            if not (gains[0, 0] > 0 and (noise_mm := spread_mm(covariance := covariances[0])) < MAX_SPREAD_MM):
                return None
            distance_mm = float(displacement_mm(moved := to_matrices(step := steps[0]), np.eye(4), POINTS_MM))
            near_mm = self.reach_mm + noise_mm * (1 + (attempt > 8))
            if distance_mm <= near_mm or step @ np.linalg.solve(covariance, step) < NOISE_CHI2:
                return Match(anchor.pose @ moved, covariance, anchor.accept(counted, gains[0]))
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
        """The residuals of all bursts so far."""
        if self._placed:
            self.anchor.add_residuals(self._residuals)
        return self._residuals
