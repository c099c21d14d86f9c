"""How the tracer's pattern changes in a scan, as seen in what the bursts leave unexplained in a few wide cells.

The scan is cut into *phases*, each with a template of its own. A burst's pattern is a mixture of the phases' patterns.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from petlens.core.compute import Array

MOST_PHASES = 6  # each costs about 1.5 s
LEAST_CHANGE = 0.02  # between two phases, as a root mean square share of the counts. It is mistaken for about 0.2 mm
LEAST_TRUES = 6e4  # in a phase: fewer make no usable template
FEWEST_COUNTS = 3.0  # of variance in a cell, for its χ² to mean something
COURSE_DEGREE = 4  # of a phase's course in time: enough for a rise and a fall, and too few to follow noise


@dataclass(frozen=True, eq=False)
class Misfits:
    """By (burst, cell): the counts left by the best pose and gain, the trues expected, and the variance."""

    residuals: Array
    expected: Array
    variances: Array

    @property
    def trues(self) -> Array:
        return self.expected.sum(1)

    @property
    def weights(self) -> Array:
        """Of the residuals, in a fit of relative changes."""
        return self.expected / np.maximum(self.variances, FEWEST_COUNTS)

    def patterns(self, firsts: Array) -> Array:
        """(phases, cells): the relative misfit of the bursts from each of some to the next."""
        seen, information = (np.add.reduceat(self.weights * each, firsts) for each in (self.residuals, self.expected))
        return seen / (information + 1)

    def phases(self) -> Array:
        """The first burst of each. Cuts are added one by one, each where it explains most, and then settled in turn."""
        seen, information, trues = (
            np.cumsum(np.insert(each, 0, 0, axis=0), axis=0, dtype=float)
            for each in (self.weights * self.residuals, self.weights * self.expected, self.trues)
        )

        def best_cut(start: int, stop: int) -> tuple[float, int]:
            """The χ² that it explains beyond noise, or 0 if the two sides differ too little."""
            cuts = np.arange(start + 1, stop)
            cuts = cuts[np.minimum(trues[cuts] - trues[start], trues[stop] - trues[cuts]) >= LEAST_TRUES]
            if not len(cuts):
                return 0.0, start
            early, late = information[cuts] - information[start] + 1, information[stop] - information[cuts] + 1
            apart, joint = (
                (seen[cuts] - seen[start]) / early - (seen[stop] - seen[cuts]) / late,
                1 / (1 / early + 1 / late),
            )
            excess = (apart**2 * joint - (joint > 1)).sum(1)
            excess *= excess > LEAST_CHANGE**2 * joint.sum(1)
            return float(excess.max()), int(cuts[excess.argmax()])

        edges = [0, len(self.residuals)]
        while len(edges) <= MOST_PHASES and (best := max(best_cut(*ends) for ends in pairwise(edges)))[0] > 0:
            edges = sorted([*edges, best[1]])
            for n in range(1, len(edges) - 1):
                gain, cut = best_cut(edges[n - 1], edges[n + 1])
                edges[n] = cut if gain > 0 else edges[n]
        return np.array(edges[:-1])

    def mixing(self, firsts: Array) -> Array:
        """(bursts, phases): weights that sum to 1, and make each burst's pattern of its phase's and the adjoining ones.

        They are drawn toward its own phase by a prior of ±1, and may be negative, as at the very start of a bolus.
        Uptake changes smoothly, so within a phase they are a polynomial in the burst's number.
        """
        patterns, weights = self.patterns(firsts), self.weights
        mixing = np.zeros((len(weights), len(firsts)))
        for own, rows in enumerate(np.split(np.arange(len(weights)), firsts[1:])):
            others = [n for n in (own - 1, own + 1) if 0 <= n < len(firsts)]
            ways = patterns[others] - patterns[own]
            normal = np.einsum("bc,ic,jc->bij", (weights * self.expected)[rows], ways, ways) + np.eye(len(others))
            scores = (weights[rows] * (self.residuals[rows] - self.expected[rows] * patterns[own])) @ ways.T
            course = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(rows)), min(COURSE_DEGREE, len(rows) // 2))
            shares = np.linalg.lstsq(course, np.linalg.solve(normal, scores[..., None])[..., 0])[0]
            mixing[rows[:, None], others] = course @ shares
            mixing[rows, own] = 1 - mixing[rows].sum(1)
        return mixing

    def less(self, relative: Array) -> "Misfits":
        """With a (bursts, cells) pattern taken as explained."""
        return Misfits(self.residuals - relative * self.expected, self.expected, self.variances)

    @property
    def sizes(self) -> Array:
        """Each burst's root mean square misfit as a share of its trues, as far as it is clearly beyond noise."""
        used, variances = self.variances > FEWEST_COUNTS, np.maximum(self.variances, FEWEST_COUNTS)
        excess = (used * self.residuals**2 / variances).sum(1) - used.sum(1) - 4 * np.sqrt(2 * used.sum(1))
        return np.sqrt(excess.clip(0) / ((used * self.expected**2 / variances).sum(1) + 1e-9))
