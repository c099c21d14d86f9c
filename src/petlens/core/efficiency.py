"""How likely each pair of detectors is to count a coincidence that reaches it."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array


@dataclass(frozen=True, eq=False)
class Modules:
    """A pair's factor is values[groups[m₁, m₂], e₁, e₂], with m₁ ≥ m₂. `module` and `element` are (column, ring)."""

    module: Array
    element: Array
    groups: Array
    values: Array


_NO_PLACES = np.zeros((0, 0), np.uint32)
NO_MODULES = Modules(_NO_PLACES, _NO_PLACES, np.zeros((0, 0), np.int32), np.zeros((0, 0, 0), np.float32))


@dataclass(frozen=True, eq=False)
class Efficiency:
    """crystals[c₁, r₁] · crystals[c₂, r₂] · rings[kind % 2, r₁, r₂] · profiles[kind // 2, r₁ + r₂] · modules.

    Here kind = kinds[c₁, c₂], and columns and rings are those of the scanner's `Cylinder`. A `measured` efficiency
    already holds the fall with a line's obliquity; otherwise the models apply that.
    """

    crystals: Array
    rings: Array
    profiles: Array
    kinds: Array
    modules: Modules = NO_MODULES
    measured: bool = False

    @classmethod
    def of_crystals(cls, crystals: Array) -> "Efficiency":
        columns, rings = crystals.shape
        ones = np.ones((2, rings, rings), np.float32), np.ones((1, 2 * rings - 1), np.float32)
        return cls(crystals, *ones, np.zeros((columns, columns), np.uint16))

    @property
    def tables(self) -> tuple[Array, Array, Array, Array, tuple[Array, ...]]:
        modules = self.modules.module, self.modules.element, self.modules.groups, self.modules.values
        return self.crystals, self.rings, self.profiles, self.kinds, modules

    def scaled(self, crystals: Array) -> "Efficiency":
        return replace(self, crystals=(self.crystals * crystals).astype(np.float32))
