"""The errors that the model's own faults add to the poses, read from patterns that no rigid motion makes.

Unknown hardware, a neck or an uptake that the templates miss leave a misfit. The part of it that looks like motion is
taken for motion, and cannot be seen. But there is no reason for that part to be larger than the parts that look like a
stretch or a shear, and those *controls* can be seen. So each pose parameter is given as much χ² of model error as a
control has on average, beyond noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.tracking.phases import Misfits
from petlens.tracking.smoothing import positive_mean

NEIGHBOURS = 9  # bursts, over which a lasting misfit is told from a passing one


@dataclass(frozen=True, eq=False)
class Doubts:
    """`scores` is (bursts, controls), with a variance of 1 if the model is right."""

    scores: Array

    @classmethod
    def of(cls, misfits: Misfits, controls: Array) -> "Doubts":
        """`controls` is (n, cells)."""
        information = misfits.weights * misfits.expected
        values, vectors = np.linalg.eigh((controls * information.sum(0)) @ controls.T + np.eye(len(controls)))
        white = controls.T @ (vectors / np.sqrt(values))
        return cls((misfits.weights * misfits.residuals) @ white / np.sqrt(information @ white**2 + 1e-12))

    def by_burst(self) -> tuple[Array, Array]:
        """What a passing and a lasting misfit add to each burst's variance, as multiples of it.

        The variance of a median of n scores is π / 2n.
        """
        lasting, count = ndimage.median_filter(self.scores, (NEIGHBOURS, 1), mode="mirror"), self.scores.shape[1]
        by_chance = 1 + 3 * np.sqrt(2 / count)  # the most that noise gives a mean χ², with three standard deviations
        passing = ((self.scores - lasting) ** 2).mean(1) - by_chance
        return passing.clip(0), ((lasting**2).mean(1) - np.pi / 2 / NEIGHBOURS * by_chance).clip(0)

    def along(self, courses: Array) -> float:
        """The variance of an error that follows one of some orthonormal (bursts, n) courses, over that of its noise."""
        squares = (courses.T @ self.scores) ** 2
        return positive_mean(float(squares.mean() - 1), np.sqrt(2 / squares.size))
