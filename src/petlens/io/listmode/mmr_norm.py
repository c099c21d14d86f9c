"""The mMR's component normalisation, `.n`: eight little-endian float32 tables."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency, SinogramFactors
from petlens.core.errors import InputError
from petlens.core.rings import rings_of
from petlens.core.scan import Norm
from petlens.core.scanner import Scanner
from petlens.core.singles import Singles
from petlens.io.listmode import petlink
from petlens.io.listmode.mmr import Payload
from petlens.io.listmode.petlink import CRYSTALS, RADIAL_BINS, RINGS

TABLES = {
    "geometry": (2 * RINGS - 1, RADIAL_BINS),
    "interference": (RADIAL_BINS, 9),
    "crystals": (RINGS, CRYSTALS),
    "axial": (837,),
    "paralysing": (RINGS,),
    "nonparalysing": (RINGS,),
    "unused": (9 + 837,),
}
BYTES = 4 * sum(map(math.prod, TABLES.values()))
SPAN_11_PLANES = (127, 115, 115, 93, 93, 71, 71, 49, 49, 27, 27)


@dataclass(frozen=True, eq=False)
class MmrNorm(Norm):
    tables: dict[str, Array]
    files: list[Path]

    @property
    def crystals(self) -> Array:
        return np.roll(self.tables["crystals"], 1, axis=1)  # the file counts crystals from 1

    def efficiency(self, scanner: Scanner) -> Efficiency:
        if scanner.name != "mmr" or (layout := rings_of(scanner)) is None:
            raise InputError(f"the norm file is for an mMR, and the scan is from {scanner.name}")
        tables, crystals = self.tables, self.crystals.ravel() * scanner.live
        view, radial = np.divmod(np.arange(petlink.PLANE_BINS), RADIAL_BINS)
        one, other = layout.column_of[petlink.crystal_pairs().T]
        kinds = np.zeros((CRYSTALS, CRYSTALS), np.uint16)
        kinds[one, other] = 2 * (1 + radial * 9 + view % 9)
        kinds[other, one] = kinds[one, other] + 1
        profiles = (tables["geometry"].T[:, None] * tables["interference"][..., None]).reshape(-1, 2 * RINGS - 1)
        ring_of = layout.ring_of[::CRYSTALS]
        rings = np.zeros((RINGS, RINGS), np.float32)
        rings[np.ix_(ring_of, ring_of)] = self._ring_factors()
        profiles = np.ascontiguousarray(np.vstack([0 * profiles[:1], profiles[:, :: -1 if ring_of[0] else 1]]))
        factors = SinogramFactors(layout.places, kinds, np.stack([rings, rings.T]), profiles)
        return Efficiency(crystals, factors, measured=True)

    def _ring_factors(self) -> Array:
        first, second = petlink.ring_pairs().T.astype(int)
        group = (np.abs(second - first) + 5) // 11
        segment = np.where(second < first, 2 * group - 1, 2 * group).clip(0)
        plane = np.cumsum((0, *SPAN_11_PLANES))[segment] + first + second - np.maximum(11 * group - 5, 0)
        factors = np.zeros((RINGS, RINGS))
        factors[first, second] = 1 / self.tables["axial"][plane]
        return factors

    def live_fractions(self, singles: Singles, start_s: float, stop_s: float) -> Array:
        """exp(qP / (1 + qN)) / (1 + qN), as in NiftyPET: q is a block's rate, and P < 0 and N are its ring's."""
        ring = np.arange(RINGS * CRYSTALS) // CRYSTALS
        block_cps = singles.mean_cps(start_s, stop_s) * petlink.BUCKET_CRYSTALS / 2
        waiting = 1 + block_cps * self.tables["nonparalysing"][ring]
        return np.exp(block_cps * self.tables["paralysing"][ring] / waiting) / waiting


def read_norm_payload(payload: Payload, files: list[Path]) -> MmrNorm:
    if payload.size != BYTES:
        raise InputError(f"{payload.path} holds {payload.size:,} bytes, where an mMR norm file has {BYTES:,}")
    values = payload.words(np.array([[0, BYTES // 4]])).view("<f4")
    parts = np.split(values, np.cumsum([math.prod(shape) for shape in TABLES.values()])[:-1])
    tables = {name: part.reshape(shape) for (name, shape), part in zip(TABLES.items(), parts)}
    used = np.concatenate(parts[:4])
    if not np.isfinite(values).all() or used.min() < 0 or used.max() > 1000 or tables["axial"].min() < 1e-3:
        raise InputError(f"{payload.path} is damaged or not a norm file: its factors are not plausible")
    return MmrNorm(tables, files)
