"""A quick scanner. It draws lines rather than following photons: a decay, a direction, survival by the attenuation
along the line, and for scatter one deflection inside the head, even in angle. Resolution is a Gaussian.

It shares no physics with the system model. Photons are counted by the face that they really cross.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array, kernel, stream
from petlens.core.errors import InputError
from petlens.core.isotopes import F18
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Events
from petlens.core.scanner import Scanner
from petlens.core.volume import FWHM_PER_SIGMA, WATER_PER_CM, Grid, Volume
from petlens.imaging.resampling import resample
from petlens.simulation.faces import Faces

SCATTER_PATH_MM = 40.0  # the chance of a scatter goes as the path over this, which keeps it under 1 with the survival
MARGIN_RAD = 0.03  # beyond the steepest line between the middles of two faces
MU_VOXEL_MM = 2.0
BATCH_DECAYS, TRIAL_DECAYS = 150_000, 400_000
TRUES, SCATTER, RANDOMS = range(3)


@dataclass(frozen=True)
class SimulatedScan:
    duration_s: float
    prompts_per_s: float
    scatter_fraction: float
    randoms_fraction: float
    seed: int


@dataclass(frozen=True, eq=False)
class Kinetics:
    """`kinds` numbers each voxel's kind of tissue. `shares` gives (kinds, times): their activity over its highest."""

    kinds: Array
    shares: Callable[[Array], Array]


@kernel
def _path_mm(mu: Array, places: Array, headings: Array) -> Array:
    """The length of water that would attenuate as much as each whole line. Both are (3, n), with places in voxels."""
    paths = np.zeros(places.shape[1], np.float32)
    for n in range(len(paths)):
        for sense in (-1.0, 1.0):
            di, dj, dk = sense * headings[0, n], sense * headings[1, n], sense * headings[2, n]
            i, j, k = places[0, n] + 0.5 + di / 2, places[1, n] + 0.5 + dj / 2, places[2, n] + 0.5 + dk / 2
            while 0 <= i < mu.shape[0] and 0 <= j < mu.shape[1] and 0 <= k < mu.shape[2]:
                paths[n] += mu[np.uint32(i), np.uint32(j), np.uint32(k)]
                i, j, k = i + di, j + dj, k + dk
    return paths * np.float32(MU_VOXEL_MM / WATER_PER_CM)


@dataclass(frozen=True, eq=False)
class Simulator:
    """`voxels` and `running` list the activity and its running sum; `trials_per_ms` is by kind of prompt."""

    scanner: Scanner
    faces: Faces
    activity: Volume
    mu: Volume | None
    poses: Poses
    protocol: SimulatedScan
    voxels: Array
    running: Array
    trials_per_ms: Array
    kinetics: Kinetics | None = None

    @classmethod
    def of(
        cls, scanner: Scanner, activity: Volume, mumap: Volume, poses: Poses, protocol: SimulatedScan
    ) -> "Simulator":
        """Tries some decays of each kind, to learn how many give the rates that were asked for."""
        mu = None
        if mumap.data.any():
            corners_mm = np.array([*activity.bounds_mm(MU_VOXEL_MM), *mumap.bounds_mm(MU_VOXEL_MM)])
            mu = resample(mumap, Grid.covering(corners_mm.min(0), corners_mm.max(0), MU_VOXEL_MM))
        voxels, running = np.argwhere(activity.data > 0), np.cumsum(activity.data[activity.data > 0], dtype=float)
        untried = cls(
            scanner, Faces.of(scanner), activity, mu, poses, protocol, voxels.astype("f4"), running, np.ones(3)
        )
        shares = (1 - protocol.randoms_fraction) * np.array(
            [1 - protocol.scatter_fraction, protocol.scatter_fraction, 0]
        )
        shares[RANDOMS], random, trials = protocol.randoms_fraction, np.random.default_rng(0), np.array([TRIAL_DECAYS])
        yields = [
            len(untried._draw(kind, random, np.zeros(1), trials)[0]) / TRIAL_DECAYS if share else 1
            for kind, share in enumerate(shares)
        ]
        if min(yields) < 1e-3:
            raise InputError(f"almost none of the activity is seen by {scanner.name}: is it in the field of view?")
        return replace(untried, trials_per_ms=protocol.prompts_per_s / 1000 * shares / yields)

    def batches(self) -> Iterator[tuple[Events, Events]]:
        """(prompts, delayeds) in consecutive blocks of 1 ms."""
        blocks = max(round(self.protocol.duration_s * 1000), 1)
        size, kinds = int(np.clip(BATCH_DECAYS / self.trials_per_ms.sum(), 1, 1000)), (TRUES, SCATTER, RANDOMS, RANDOMS)

        def batch(first: int) -> tuple[Events, Events]:
            random = np.random.default_rng([self.protocol.seed, first])
            times_s = (np.arange(first, min(first + size, blocks)) + 0.5) / 1000
            decay = np.exp2(-times_s / F18.half_life_s)
            rates = [self.trials_per_ms[kind] * decay ** (2 if kind == RANDOMS else 1) for kind in kinds]
            drawn = [self._draw(kind, random, times_s, random.poisson(rate)) for kind, rate in zip(kinds, rates)]
            return self._events(drawn[:3], times_s), self._events(drawn[3:], times_s)

        return stream(batch, range(0, blocks, size), "Simulating")

    def _events(self, parts: list[tuple[Array, ...]], times_s: Array) -> Events:
        block, first, second, tof_mm = map(np.concatenate, zip(*parts))
        order, counts = np.argsort(block, kind="stable"), np.bincount(block, minlength=len(times_s))
        kept_mm = None if self.scanner.tof_fwhm_ps is None else tof_mm[order].astype("f4")
        return Events(first[order], second[order], times_s, counts, kept_mm)

    def _draw(self, kind: int, random: np.random.Generator, times_s: Array, trials: Array) -> tuple[Array, ...]:
        """The block, two detectors and TOF of the prompts of one kind that some trials give."""
        block = np.repeat(np.arange(len(trials)), trials)
        if kind == RANDOMS:
            first, second = random.integers(len(self.scanner), size=(2, len(block)))
            tof_mm = (random.random(len(block)) - 0.5) * self.scanner.window_mm
        else:
            block, first, second, tof_mm = self._decays(random, block, times_s, kind == SCATTER)
        kept = (first >= 0) & (second >= 0) & self.scanner.records(*np.clip([first, second], 0, None).astype(np.uint32))
        return block[kept], first[kept], second[kept], tof_mm[kept]

    def _decays(self, random: np.random.Generator, block: Array, times_s: Array, scattered: bool) -> tuple[Array, ...]:
        count, scanner, f, matrices = len(block), self.scanner, np.float32, to_matrices(self.poses.at(times_s))
        chosen = random.permutation(np.searchsorted(self.running, np.sort(random.random(count)) * self.running[-1]))
        at_mm = self.activity.grid.to_mm(self.voxels[chosen] + random.random((count, 3), f) - 0.5)
        # Compton's formula gives the widest deflection that leaves a photon in the energy window.
        deflection_rad = scattered * np.arccos(max(2 - 511 / max(scanner.energy_window_kev[0], 1), 0.5))
        # Only directions that could be counted are drawn.
        widest_rad = min(np.arctan(scanner.max_slope) + MARGIN_RAD + deflection_rad, np.pi / 2)
        turn, rise = f(2 * np.pi) * random.random(count, f), f(np.sin(widest_rad)) * (2 * random.random(count, f) - 1)
        heading = np.array([np.cos(turn), np.sin(turn), rise])
        heading[:2] *= np.sqrt(1 - rise**2)
        turns, path_mm = matrices[block, :3, :3].astype(f), np.zeros(count, f)
        if self.mu is not None:
            path_mm = _path_mm(self.mu.data, self.mu.grid.to_indices(at_mm).T, np.einsum("nji,jn->in", turns, heading))
        chance = np.exp(-path_mm * f(WATER_PER_CM / 10)) * (path_mm / SCATTER_PATH_MM if scattered and self.mu else 1)
        if self.kinetics is not None:
            kinds = self.kinetics.kinds[*self.voxels[chosen].astype(int).T]
            chance = chance * self.kinetics.shares(times_s)[kinds, block]
        kept = random.random(count, f) < chance
        block, heading, path_mm = block[kept], heading[:, kept], path_mm[kept]
        at_mm = np.einsum("nij,nj->in", turns[kept], at_mm[kept]) + matrices[block, :3, 3].T
        of_faces_mm2 = scanner.lattice_mm[1:].prod() / 6  # the variance that the faces' own size gives a line's middle
        at_mm += random.normal(0, np.sqrt(max((scanner.fwhm_mm / FWHM_PER_SIGMA) ** 2 - of_faces_mm2, 0)), at_mm.shape)
        first, back_mm = self.faces.hit(at_mm, -heading, random)
        before_mm = random.random(len(block)) * path_mm / 2 * scattered
        aside = np.cross(heading, random.normal(size=heading.shape), axis=0) if scattered else heading
        onward = heading + aside / np.linalg.norm(aside, axis=0) * np.tan(
            deflection_rad * random.random(len(block)) ** 0.5
        )
        second, forth_mm = self.faces.hit(at_mm + before_mm * heading, onward / np.linalg.norm(onward, axis=0), random)
        timing_mm = (scanner.tof_sigma_mm or 0) * random.normal(size=len(block))
        return block, first, second, (back_mm - forth_mm - before_mm) / 2 + timing_mm
