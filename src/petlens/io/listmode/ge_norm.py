"""GE's norm and geometry files. Both hold factors by sinogram bin, and a norm file also one for each crystal.

All are corrections, so their inverses are the efficiencies. The only source is STIR's BinNormalisationFromGEHDF5.cxx.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency, SinogramFactors
from petlens.core.errors import InputError
from petlens.core.rings import rings_of
from petlens.core.scan import Norm
from petlens.core.scanner import Scanner
from petlens.io.listmode.ge_files import (
    ACROSS,
    CRYSTAL_FACTORS,
    GEOMETRY,
    MODELS,
    kind_of,
    layout_of,
    opened,
    table,
    value,
)

PER_UNIT = 2.2110049e-4  # a geometric correction per unit of its integer. STIR gives no reason for it


def _planes(rings: int) -> Array:
    """(rings, rings): the plane of two rings, where the segment's sign is that of the second less the first.

    Segment 0 holds the ring differences −1 to 1, and segment k those of 2k and 2k + 1. They run 0, 1, −1, 2 ….
    """
    first, second = np.indices((rings, rings))
    segment = np.abs(second - first) // 2
    sizes = np.repeat(2 * (rings - 2 * np.arange(segment.max() + 1)) - 1, 2)[1:]
    return (np.cumsum(sizes) - sizes)[2 * segment - (second - first > 1)] + first + second - 2 * segment


@dataclass(frozen=True, eq=False)
class GeNorm(Norm):
    """`tables` has `geometry`, as (view modulo 16, radial bin, plane or all planes), and may have `crystals`."""

    tables: dict[str, Array]
    files: list[Path]
    layout: tuple[int, int]

    @property
    def crystals(self) -> Array | None:
        return self.tables.get("crystals")

    def efficiency(self, scanner: Scanner) -> Efficiency:
        (rings, crystals), found = self.layout, rings_of(scanner)
        name, radial_bins = MODELS[crystals // ACROSS]
        if (scanner.name, len(scanner)) != (name, rings * crystals) or found is None:
            raise InputError(f"the norm file is for a {name} of {rings} rings, and the scan is from another scanner")
        by_crystal = np.ones(len(scanner), np.float32) if self.crystals is None else self.crystals.ravel()
        if (geometry := self.tables.get("geometry")) is None:
            return Efficiency(by_crystal)
        # The two crystals of each bin, first as STIR numbers views, bins and crystals. GE's all run the other way.
        view, radial = np.indices((crystals // 2, radial_bins))
        own_view, offset = crystals // 2 - 1 - view, radial_bins // 2 - radial
        ends = own_view + offset // 2, own_view - (offset + 1) // 2 + crystals // 2
        one, other = (found.column_of[crystals - 1 - end % crystals] for end in ends)
        kinds = np.zeros((crystals, crystals), np.uint16)
        kinds[one, other] = 2 * (1 + view % ACROSS * radial_bins + radial)
        kinds[other, one] = kinds[one, other] + 1
        ring_of, planes = found.ring_of[::crystals], np.zeros((rings, rings), np.uint16)
        planes[np.ix_(ring_of, ring_of)] = _planes(rings) * (geometry.shape[2] > 1)
        profiles = np.pad(geometry.reshape(-1, geometry.shape[2]), [(1, 0), (0, 0)])
        even = np.ones((2, rings, rings), np.float32)
        factors = SinogramFactors(found.places, kinds, even, profiles, np.stack([planes, planes.T]))
        return Efficiency(by_crystal, factors, measured=True)


def _inverse(corrections: Array, path: Path) -> Array:
    """A correction of 0 marks what does not count."""
    if not (np.isfinite(corrections).all() and corrections.min() >= 0 and 1e-3 < np.median(corrections) < 1e3):
        raise InputError(f"{path} is damaged or not a norm file: its factors are not plausible")
    return np.divide(1, corrections, out=np.zeros(corrections.shape, np.float32), where=corrections > 1e-6)


def _tables(file: Any, path: Path) -> dict[str, Array]:
    (rings, crystals), tables = layout_of(file), {}
    radial_bins = MODELS[crystals // ACROSS][1]
    if CRYSTAL_FACTORS in file:
        tables["crystals"] = _inverse(table(file, CRYSTAL_FACTORS, (rings, 2 * crystals))[:, :crystals], path)
    if GEOMETRY + "1" in file:
        if value(file, "Sorter/Segment4/dimension3Size") > 1:
            shape = int(_planes(rings).max()) + 1, radial_bins
            integers = np.array([table(file, f"{GEOMETRY}{view + 1}", shape).T for view in range(ACROSS)])
        else:
            integers = table(file, GEOMETRY + "1", (ACROSS, radial_bins))[..., None]
        tables["geometry"] = _inverse(integers * np.float32(PER_UNIT), path)
    return tables


def read_ge_norm(paths: list[Path]) -> GeNorm:
    """From a norm file, a geometry file, or one of each. Where both hold a table, the first one's is used."""
    tables: dict[str, Array] = {}
    layouts, used = set(), list[Path]()
    for path in paths:
        with opened(path) as file:
            if (kind := kind_of(file)) not in ("norm", "geometry"):
                raise InputError(f"{path} is a GE {kind} file, not a norm file")
            if "geometry" not in tables:
                tables, used = _tables(file, path) | tables, [*used, path]
                layouts.add(layout_of(file))
    if len(layouts) > 1:
        raise InputError(f"{paths[0]} and the geometry file beside it are of different scanners")
    return GeNorm(tables, used, layouts.pop())
