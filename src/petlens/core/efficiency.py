"""How likely each pair of detectors is to count a coincidence that reaches it."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array


@dataclass(frozen=True, eq=False)
class Efficiency:
    """crystals[c₁, r₁] · crystals[c₂, r₂] · rings[kind % 2, r₁, r₂] · profiles[kind // 2, r₁ + r₂].

    Here kind = kinds[c₁, c₂], and columns and rings are those of the scanner's `Cylinder`. A `measured` efficiency
    already holds the fall with a line's obliquity; otherwise the models apply that.
    """

    crystals: Array
    rings: Array
    profiles: Array
    kinds: Array
    measured: bool = False

    @classmethod
    def of_crystals(cls, crystals: Array) -> "Efficiency":
        columns, rings = crystals.shape
        ones = np.ones((2, rings, rings), np.float32), np.ones((1, 2 * rings - 1), np.float32)
        return cls(crystals, *ones, np.zeros((columns, columns), np.uint16))

    @property
    def tables(self) -> tuple[Array, Array, Array, Array]:
        return self.crystals, self.rings, self.profiles, self.kinds

    def scaled(self, crystals: Array) -> "Efficiency":
        return replace(self, crystals=(self.crystals * crystals).astype(np.float32))
