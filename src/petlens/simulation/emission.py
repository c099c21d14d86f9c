"""A quick scanner. It draws lines rather than following photons: a decay, a direction, survival by the attenuation
along the line, and for scatter one small-angle deflection inside the head. Resolution is a Gaussian."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, stream
from petlens.core.errors import InputError
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Events
from petlens.core.scanner import FWHM_PER_SIGMA, Scanner
from petlens.core.volume import WATER_PER_CM, Volume
from petlens.physics.attenuation import Attenuation
from petlens.physics.binning import ColumnPairs, ring_pairs_recorded

F18_HALF_LIFE_S = 6586.2
DEFLECTION_RAD = 0.33  # along each of two axes, for photons that stay in the energy window
BATCH_DECAYS = 150_000


@dataclass(frozen=True)
class Acquiring:
    duration_s: float
    prompts_per_s: float
    scatter_fraction: float
    randoms_fraction: float
    seed: int


def _dot(one: Array, other: Array) -> Array:
    return np.einsum("in,in->n", one, other)


class Simulator:
    def __init__(self, scanner: Scanner, activity: Volume, mumap: Volume, poses: Poses, plan: Acquiring) -> None:
        self.scanner, self.poses, self.plan, self.grid = scanner, poses, plan, activity.grid
        self._voxels = np.argwhere(activity.data > 0).astype(np.float32)
        self._running = np.cumsum(activity.data[activity.data > 0], dtype=float)
        self._steepest = float(np.sin(np.arctan(scanner.max_slope) + 0.35 * (plan.scatter_fraction > 0)).clip(max=1))
        self._attenuation = Attenuation.of(mumap, 0.8, 3.0) if mumap.data.any() else None
        cylinder = scanner.cylinder
        self._detector = cylinder.arrange(np.where(scanner.live, np.arange(len(scanner.live)) + 1, 0)).astype("i4") - 1
        turns = np.linspace(-np.pi, np.pi, 8192)
        self._column_at = np.cos(turns[:, None] - cylinder.angles_rad).argmax(1)
        low_mm, high_mm = cylinder.axial_range_mm
        self._ring_edges_mm = np.array([low_mm, *(cylinder.rings_mm[1:] + cylinder.rings_mm[:-1]) / 2, high_mm])
        self._columns, self._rings = ColumnPairs.of(scanner), np.argwhere(ring_pairs_recorded(scanner))
        trues = (1 - plan.randoms_fraction) * (1 - plan.scatter_fraction)
        shares = trues, (1 - plan.randoms_fraction) - trues, plan.randoms_fraction
        random, trial = np.random.default_rng(0), np.array([400_000])
        yields = [
            len(self._draw(kind, random, np.zeros(1), trial)[0]) / trial[0] if share else 1
            for kind, share in enumerate(shares)
        ]
        if min(yields) < 1e-3:
            raise InputError(f"almost none of the activity is seen by {scanner.name}: is it in the field of view?")
        self._trials_per_ms = plan.prompts_per_s / 1000 * np.array(shares) / yields

    def batches(self) -> Iterator[tuple[Events, Events]]:
        """(prompts, delayeds) in consecutive blocks of 1 ms."""
        blocks = max(round(self.plan.duration_s * 1000), 1)
        size = int(np.clip(BATCH_DECAYS / self._trials_per_ms.sum(), 1, 1000))

        def batch(first: int) -> tuple[Events, Events]:
            random = np.random.default_rng([self.plan.seed, first])
            times_s = (np.arange(first, min(first + size, blocks)) + 0.5) / 1000
            decay = np.exp2(-times_s / F18_HALF_LIFE_S)
            rates = [self._trials_per_ms[kind] * decay ** (1 + kind // 2) for kind in (0, 1, 2, 2)]
            drawn = [self._draw(kind, random, times_s, random.poisson(rate)) for kind, rate in zip((0, 1, 2, 2), rates)]
            return self._events(drawn[:3], times_s), self._events(drawn[3:], times_s)

        return stream(batch, range(0, blocks, size), "Simulating")

    def _events(self, parts: list[tuple[Array, ...]], times_s: Array) -> Events:
        block, first, second, tof_mm = map(np.concatenate, zip(*parts))
        order, timed = np.argsort(block, kind="stable"), self.scanner.tof_fwhm_ps is not None
        counts = np.bincount(block, minlength=len(times_s))
        return Events(first[order], second[order], times_s, counts, tof_mm[order].astype("f4") if timed else None)

    def _draw(self, kind: int, random: np.random.Generator, times_s: Array, trials: Array) -> tuple[Array, ...]:
        """Block, two detectors and TOF of the trues (kind 0), scatters (1) or randoms (2) among some trials."""
        block = np.repeat(np.arange(len(trials)), trials)
        if kind == 2:
            across, along = (
                random.integers(len(pairs), size=len(block)) for pairs in (self._columns.first, self._rings)
            )
            first = self._detector[self._columns.first[across], self._rings[along, 0]]
            second = self._detector[self._columns.second[across], self._rings[along, 1]]
            tof_mm = (random.random(len(block)) - 0.5) * self.scanner.window_mm
        else:
            block, first, second, tof_mm = self._decays(random, block, to_matrices(self.poses.at(times_s)), kind == 1)
        one_mm, other_mm = self.scanner.positions_mm[first].T, self.scanner.positions_mm[second].T
        aside = np.abs(one_mm[0] * other_mm[1] - one_mm[1] * other_mm[0])
        kept = (first >= 0) & (second >= 0) & (np.abs(one_mm[2] - other_mm[2]) <= self.scanner.max_axial_mm)
        kept &= aside < self.scanner.fov_radius_mm * np.hypot(*(one_mm - other_mm)[:2])
        return block[kept], first[kept], second[kept], tof_mm[kept]

    def _decays(self, random: np.random.Generator, block: Array, matrices: Array, scattered: bool) -> tuple[Array, ...]:
        count, f = len(block), np.float32
        chosen = random.permutation(np.searchsorted(self._running, np.sort(random.random(count)) * self._running[-1]))
        at_mm = np.ascontiguousarray(self.grid.to_mm(self._voxels[chosen] + random.random((count, 3), f) - 0.5).T, f)
        turn, rise = f(2 * np.pi) * random.random(count, f), f(self._steepest) * (2 * random.random(count, f) - 1)
        heading = np.array([np.cos(turn), np.sin(turn), rise])
        heading[:2] *= np.sqrt(1 - rise**2)
        undo = matrices[:, :3, :3].astype(f)
        passed = np.ones(count, f)
        if self._attenuation is not None:
            passed = self._attenuation.at(at_mm, at_mm + 100 * np.einsum("nji,jn->in", undo[block], heading))
        path_mm = -np.log(passed + f(1e-9)) * f(10 / WATER_PER_CM)
        kept = random.random(count, f) < (passed * path_mm / 40 if scattered and self._attenuation else passed)
        block, at_mm, heading, path_mm = block[kept], at_mm[:, kept], heading[:, kept], path_mm[kept]
        at_mm = np.einsum("nij,jn->in", undo[block], at_mm) + matrices[block, :3, 3].T
        cylinder = self.scanner.cylinder
        binning = cylinder.column_pitch_mm * cylinder.ring_pitch_mm / 24
        at_mm += random.normal(0, np.sqrt(max((self.scanner.fwhm_mm / FWHM_PER_SIGMA) ** 2 - binning, 0)), at_mm.shape)
        first, back_mm = self._hit(at_mm, -heading)
        before_mm = random.random(len(block)) * path_mm / 2 * scattered
        onward = heading + random.normal(0, DEFLECTION_RAD, heading.shape) if scattered else heading
        second, forth_mm = self._hit(at_mm + before_mm * heading, onward / np.sqrt(_dot(onward, onward)))
        timing_mm = (self.scanner.tof_sigma_mm or 0) * random.normal(size=len(block))
        return block, first, second, (back_mm - forth_mm - before_mm) / 2 + timing_mm

    def _hit(self, at_mm: Array, heading: Array) -> tuple[Array, Array]:
        """The detector that each photon reaches, or -1, and the distance to it."""
        a, b = _dot(heading[:2], heading[:2]) + 1e-9, _dot(at_mm[:2], heading[:2])
        room = self.scanner.cylinder.radius_mm**2 - _dot(at_mm[:2], at_mm[:2])
        distance_mm = (np.sqrt(b * b + a * np.maximum(room, 0)) - b) / a
        x, y, z = at_mm + distance_mm * heading
        column = self._column_at[np.round((np.arctan2(y, x) + np.pi) / (2 * np.pi) * 8191).astype(int)]
        ring = np.searchsorted(self._ring_edges_mm, z) - 1
        inside = (ring >= 0) & (ring < self._detector.shape[1]) & (room > 0)
        return np.where(inside, self._detector[column, ring * inside], -1), distance_mm
