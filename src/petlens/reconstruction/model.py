"""What a scan is expected to count. For a pair of detectors, per second:

    gain · (attenuation · line integral of activity + scatter) + randoms

`gain` holds geometry, efficiency, dead time and the hardware's attenuation. Attenuation, activity and scatter are read
where the line lies in the head's frame at that moment. Activity is in counts per second per mm³ at time 0.

A model is of one window, and its seconds are seconds of exposure: counting time, discounted for decay. Only sums over
the window are modelled. The activity and the randoms are their means over it, and the exposure is dealt to its moments
in proportion to their prompts. So the activity may change within the window, even from nothing, and bias no mean.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.efficiency import Efficiency
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Events, Scan
from petlens.core.scanner import Scanner
from petlens.core.volume import Volume
from petlens.physics.attenuation import Attenuation
from petlens.physics.binning import ColumnPairs, ring_pairs_recorded
from petlens.physics.pairs import pair_efficiency
from petlens.physics.scatter import Scatter

SCATTER_SPREAD_MM = 55.0  # along a line, for TOF


@dataclass(frozen=True, eq=False)
class Terms:
    """The model at some events. Lines are (3, n) in the head's frame."""

    starts_mm: Array
    ends_mm: Array
    gain: Array
    randoms: Array
    tof_mm: Array | None

    def __getitem__(self, rows: Array) -> "Terms":
        tof_mm = None if self.tof_mm is None else self.tof_mm.take(rows)
        lines = self.starts_mm.take(rows, 1), self.ends_mm.take(rows, 1)
        return Terms(*lines, self.gain.take(rows), self.randoms.take(rows), tof_mm)


@kernel
def _lines(first: Array, second: Array, counts: Array, matrices: Array, positions: Array) -> tuple[Array, Array, Array]:
    """End points through each block's matrix, and each line's obliquity in the scanner."""
    starts, ends = np.empty((3, len(first)), np.float32), np.empty((3, len(first)), np.float32)
    slant = np.empty(len(first), np.float32)
    stop = np.uint64(0)
    for block in range(len(counts)):
        m, start = matrices[block], stop
        stop = min(start + np.uint64(counts[block]), np.uint64(len(first)))
        for n in range(start, stop):
            x1, y1, z1 = positions[first[n], 0], positions[first[n], 1], positions[first[n], 2]
            x2, y2, z2 = positions[second[n], 0], positions[second[n], 1], positions[second[n], 2]
            for axis in range(3):
                starts[axis, n] = m[axis, 0] * x1 + m[axis, 1] * y1 + m[axis, 2] * z1 + m[axis, 3]
                ends[axis, n] = m[axis, 0] * x2 + m[axis, 1] * y2 + m[axis, 2] * z2 + m[axis, 3]
            flat = (x2 - x1) * (x2 - x1) + (y2 - y1) * (y2 - y1)
            cosine2 = flat / (flat + (z2 - z1) * (z2 - z1) + np.float32(1e-6))
            slant[n] = cosine2 * cosine2
    return starts, ends, slant


def dither_mm(scanner: Scanner) -> float:
    """The side of the cube within which each line is shifted: the spacing of the lines, half that of the crystals."""
    return min(scanner.cylinder.column_pitch_mm, scanner.cylinder.ring_pitch_mm) / 2


@kernel
def _dither(first: Array, second: Array, ticks: Array, side_mm: float, starts: Array, ends: Array) -> None:
    """Shift each line within a cube, by a hash of its event, so that batches and threads change nothing."""
    word = np.uint32
    for axis in range(3):
        for n in range(len(first)):
            mixed = word(
                (first[n] + second[n]) * word(0x9E3779B1) + ticks[n] * word(0xC2B2AE35) + (first[n] ^ second[n])
            )
            mixed = word(word(mixed ^ (mixed >> word(15))) * word(0x85EBCA6B))
            shift = (np.float32(np.int32((mixed >> word(22 - 10 * axis)) & word(1023))) - np.float32(511.5)) * side_mm
            starts[axis, n] += shift * np.float32(1 / 1024)
            ends[axis, n] += shift * np.float32(1 / 1024)


@dataclass(frozen=True, eq=False)
class Model:
    """`singles` is `Singles.rates`. `hardware` stays still; `mumap`, `attenuation` and `scatter` move with the head."""

    scan: Scan
    poses: Poses
    efficiency: Efficiency
    singles: Array
    hardware: Attenuation | None = None
    mumap: Volume | None = None
    attenuation: Attenuation | None = None
    scatter: Scatter | None = None
    window_s: tuple[float, float] = (0.0, np.inf)

    @property
    def max_slope(self) -> float:
        """Of lines in the head's frame."""
        tilt = np.arccos(np.clip(self.poses.matrices[:, 2, 2].min(), 0.7, 1))
        return float(np.tan(np.arctan(self.scan.scanner.max_slope) + tilt))

    def with_mumap(self, mumap: Volume) -> "Model":
        return replace(self, mumap=mumap, attenuation=Attenuation.of(mumap, self.max_slope))

    def typical_parameters(self, blocks: Array) -> Array:
        """Poses that each stand for an equal share of the blocks' exposure."""
        return self.poses.at(self.scan.quantile_times_s(blocks))

    @cached_property
    def _window(self) -> tuple[float, int, int]:
        """The whole window's exposure, prompts and delayeds."""
        scan, blocks = self.scan, self.scan.blocks(*self.window_s)
        exposure_s = scan.live_s(*self.window_s, scan.acquisition.half_life_s)
        return exposure_s, scan.prompts_in(blocks), scan.delayeds_in(blocks)

    def exposure_s(self, blocks: Array) -> float:
        """The share of the window's exposure that some of its blocks stand for."""
        exposure_s, prompts, _ = self._window
        return exposure_s * self.scan.prompts_in(blocks) / prompts

    @cached_property
    def _randoms(self) -> Efficiency:
        """Each pair's randoms per second of exposure."""
        exposure_s, _, delayeds = self._window
        return Efficiency.of_crystals(self.singles * np.float32(np.sqrt(delayeds / exposure_s)))

    def terms(self, events: Events, dithered: bool = False) -> Terms:
        """Lines lie on a lattice, which beats with the voxels' unless each is `dithered` within its cell."""
        scanner = self.scan.scanner
        matrices = np.linalg.inv(to_matrices(self.poses.at(events.times_s)))
        pairs = events.first, events.second
        starts_mm, ends_mm, slant = _lines(*pairs, events.counts, matrices.astype("f4"), scanner.positions_mm)
        if dithered:
            ticks = np.repeat((events.times_s * 1000).astype(np.uint32), events.counts)
            _dither(*pairs, ticks, np.float32(dither_mm(scanner)), starts_mm, ends_mm)
        gain = pair_efficiency(scanner, self.efficiency, *pairs)
        gain *= np.float32(scanner.pair_share)
        if not self.efficiency.measured:
            gain *= slant
        if self.hardware is not None:
            unmoved = np.tile(np.eye(4, dtype="f4"), (len(matrices), 1, 1))
            gain *= self.hardware.at(*_lines(*pairs, events.counts, unmoved, scanner.positions_mm)[:2])
        randoms = pair_efficiency(scanner, self._randoms, *pairs)
        return Terms(starts_mm, ends_mm, gain, randoms, events.tof_mm)

    def background(self, terms: Terms) -> Array:
        """Scatter and randoms, in the unit of the line integral that they are added to."""
        scanner = self.scan.scanner
        values = np.where(terms.gain > 0, terms.randoms / np.maximum(terms.gain, np.float32(1e-20)), np.float32(1e25))
        if terms.tof_mm is not None:
            values /= np.float32(scanner.window_mm)
        if self.scatter is not None:
            values += self.scatter.at(terms.starts_mm, terms.ends_mm) * self._scatter_along(terms)
        if self.attenuation is not None:
            values /= self.attenuation.at(terms.starts_mm, terms.ends_mm) + np.float32(1e-6)
        return values

    def _scatter_along(self, terms: Terms) -> Array | float:
        """Without TOF, 1. With it, a broad Gaussian about the point of the line nearest the head's centre."""
        if terms.tof_mm is None or self.attenuation is None:
            return 1.0
        along = terms.ends_mm - terms.starts_mm
        toward = self.attenuation.lines.centre_mm.astype("f4")[:, None] - (terms.starts_mm + terms.ends_mm) / 2
        apart_mm = terms.tof_mm - (along * toward).sum(0) / (np.linalg.norm(along, axis=0) + np.float32(1e-6))
        sigma_mm = float(np.hypot(SCATTER_SPREAD_MM, self.scan.scanner.tof_sigma_mm or 0))
        return np.exp(-((apart_mm / sigma_mm) ** 2) / 2) / (sigma_mm * 2.5066283)

    def sample_pairs(self, blocks: Array, count: int) -> tuple[Terms, float]:
        """Pairs and times drawn evenly, and the factor that turns a sum of rates over them into counts in `blocks`."""
        scan, random = self.scan, np.random.default_rng(0)
        cylinder, columns = scan.scanner.cylinder, ColumnPairs.of(scan.scanner)
        rings = np.argwhere(ring_pairs_recorded(scan.scanner))
        detector = cylinder.arrange(np.arange(len(cylinder.places)) + 1).astype(np.int64) - 1
        across, along = random.integers(len(columns.first), size=count), rings[random.integers(len(rings), size=count)]
        first, second = detector[columns.first[across], along[:, 0]], detector[columns.second[across], along[:, 1]]
        kept = (first >= 0) & (second >= 0)
        times_s = scan.quantile_times_s(blocks)
        counts = np.diff(np.linspace(0, kept.sum(), len(times_s) + 1).astype(np.int32))
        events = Events(first[kept].astype(np.uint32), second[kept].astype(np.uint32), times_s, counts)
        return self.terms(events), len(columns.first) * len(rings) / count * self.exposure_s(blocks)
