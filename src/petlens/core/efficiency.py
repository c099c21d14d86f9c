"""How likely each pair of detectors is to count a coincidence that reaches it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from petlens.core.compute import Array, kernel


class ModuleFactors(NamedTuple):
    """A pair's factor is values[groups[m₁, m₂], e₁, e₂], with m₁ ≥ m₂. `module` and `element` are by detector."""

    module: Array = np.zeros(0, np.uint32)
    element: Array = np.zeros(0, np.uint32)
    groups: Array = np.zeros((0, 0), np.int32)
    values: Array = np.zeros((0, 0, 0), np.float32)


class SinogramFactors(NamedTuple):
    """A pair's factor is rings[kind % 2, r₁, r₂] · profiles[kind // 2, r₁ + r₂], where kind = kinds[c₁, c₂].

    Columns c and rings r are those of the scanner's `Rings`, and `places` is `Rings.places`. If there are `planes`,
    planes[kind % 2, r₁, r₂] takes the place of r₁ + r₂.
    """

    places: Array = np.zeros(0, np.uint32)
    kinds: Array = np.zeros((0, 0), np.uint16)
    rings: Array = np.zeros((0, 0, 0), np.float32)
    profiles: Array = np.zeros((0, 0), np.float32)
    planes: Array = np.zeros((0, 0, 0), np.uint16)


@dataclass(frozen=True, eq=False)
class Efficiency:
    """crystals[first] · crystals[second], times the factors of the pair that a format may bring. It has no unit.

    A `measured` efficiency already holds how the pair's solid angle differs from that of a central one.
    """

    crystals: Array
    sinogram: SinogramFactors = SinogramFactors()  # noqa: RUF009  (a tuple, which cannot change)
    modules: ModuleFactors = ModuleFactors()  # noqa: RUF009
    measured: bool = False

    def of_pairs(self, first: Array, second: Array) -> Array:
        return _of_pairs(first, second, self.crystals.astype(np.float32, copy=False), self.sinogram, self.modules)

    def scaled(self, crystals: Array | float) -> "Efficiency":
        return replace(self, crystals=(self.crystals * crystals).astype(np.float32))


@kernel
def module_factor(modules: ModuleFactors, one: int, other: int) -> float:
    module, element, groups, values = modules
    high, low = (one, other) if module[one] >= module[other] else (other, one)
    return values[groups[module[high], module[low]], element[high], element[low]]


@kernel
def _of_pairs(first: Array, second: Array, crystals: Array, sinogram: SinogramFactors, modules: ModuleFactors) -> Array:
    places, kinds, rings, profiles, planes = sinogram
    values = np.empty(len(first), np.float32)
    for n in range(len(first)):
        values[n] = crystals[first[n]] * crystals[second[n]]
    for n in range(len(first) if len(places) else 0):
        one, other = places[first[n]], places[second[n]]
        kind, r1, r2 = kinds[np.uint16(one), np.uint16(other)], np.uint16(one >> 16), np.uint16(other >> 16)
        plane = planes[np.uint8(kind & 1), r1, r2] if len(planes) else np.uint16(r1 + r2)
        values[n] *= rings[np.uint8(kind & 1), r1, r2] * profiles[np.uint16(kind >> 1), plane]
    for n in range(len(first) if len(modules.values) else 0):
        values[n] *= module_factor(modules, first[n], second[n])
    return values
