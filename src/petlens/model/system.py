"""What a scan is expected to count. For a pair of detectors, per unit of exposure:

    gain · (attenuation · line integral of activity + scatter / hardware) + randoms

`gain` holds geometry, efficiency, dead time and the `hardware`'s transmission along the line: see `Detection`.
Scattered photons come by other ways, so they are spared that shadow. Attenuation, activity and scatter are read where
the line lies in the head's frame at that moment. Activity is in the image's unit, at time 0.

A model is of one window of time. Its *exposure* is the counting time, discounted for decay, times the annihilations per
second per mm³ in one unit of the image. Only sums over the window are modelled. The activity and the randoms are their
means over it, and the exposure is dealt to its moments in proportion to their prompts. So the activity may change
within the window, even from nothing, and bias no mean.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from petlens.core.compute import Array, without_blas_threads
from petlens.core.efficiency import Efficiency
from petlens.core.errors import InputError, check_range
from petlens.core.isotopes import F18
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Events, Norm, PlannedScan, Scan
from petlens.core.scanner import Scanner
from petlens.core.volume import MM3_PER_ML, Volume
from petlens.model.attenuation import Attenuation
from petlens.model.detection import Detection
from petlens.model.field import image_grid
from petlens.model.likelihood import Likelihood
from petlens.model.randoms import Randoms, estimate_randoms, even_randoms
from petlens.model.scatter import Scatter
from petlens.model.scatter_fit import with_scatter
from petlens.model.scatter_timing import ScatterTiming
from petlens.operators.event_lines import event_lines

HARDWARE_MM, HARDWARE_VIEWS = 3.5, 126  # fine enough for the rungs of a coil
NEVER = np.float32(1e25)  # the background of an event that the model cannot have counted, so that it moves no image
VOXELS_MM, PSFS_MM = (0.5, 8.0), (0.0, 20.0)  # the ranges that are accepted


def _shadow(scanner: Scanner, hardware: Volume | None) -> Attenuation | None:
    return Attenuation.of(hardware, scanner, scanner.max_slope, HARDWARE_MM, HARDWARE_VIEWS) if hardware else None


@dataclass(frozen=True, eq=False)
class Terms:
    """The model on n lines, whose ends are (3, n) in the head's frame. `randoms` are per unit of exposure."""

    starts_mm: Array
    ends_mm: Array
    gain: Array
    hardware: Array
    randoms: Array
    tof_mm: Array | None

    def __getitem__(self, rows: Array) -> "Terms":
        tof_mm = None if self.tof_mm is None else self.tof_mm.take(rows)
        lines = self.starts_mm.take(rows, 1), self.ends_mm.take(rows, 1)
        return Terms(*lines, self.gain.take(rows), self.hardware.take(rows), self.randoms.take(rows), tof_mm)

    def scatter(self, table: Scatter) -> Array:
        """What a table of scatter adds to the line integrals that `gain` multiplies."""
        return table.at(self.starts_mm, self.ends_mm) / self.hardware


@dataclass(frozen=True, eq=False)
class SystemModel:
    """All that lies between an image and a scan's counts. `petlens.system_model` makes one.

    Attributes:
        scan: the events, with their scanner.
        poses: the motion of the head.
        mumap: the head's attenuation in 1/cm, as it was placed, or None.
        notes: assumptions made, and anything that was missing.
    """

    scan: Scan
    detection: Detection
    randoms: Randoms
    poses: Poses
    norm: Norm | None = None
    mumap: Volume | None = None
    attenuation: Attenuation | None = None
    window_s: tuple[float, float] = (0.0, np.inf)
    head: Volume | None = None  # a mask of where the activity is
    scatter: Scatter | None = None
    scatter_fraction: float = 0.0  # of the window's prompts that are not random
    activity: Volume | None = None  # the rough image that the scatter was simulated from
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, scan: Scan, norm: Norm | None = None, hardware: Volume | None = None) -> "SystemModel":
        """For a head that is still and clear. Efficiencies come from the norm, the scan's file, or else its singles."""
        scanner, randoms = scan.scanner, estimate_randoms(scan)
        efficiency = norm.efficiency(scanner) if norm else scan.efficiency() or Efficiency(randoms.crystals)
        if norm is not None and norm.crystals is None:
            efficiency = efficiency.scaled(randoms.crystals)
        detection = Detection(scanner, efficiency, randoms.pattern, _shadow(scanner, hardware))
        return cls(scan, detection, randoms, Poses.still(scan.duration_s), norm)

    @classmethod
    def planned(cls, scanner: Scanner, hardware: Volume | None = None) -> "SystemModel":
        """For a scan that has not been made: even detectors and even randoms."""
        randoms = even_randoms(scanner, np.ones(1))
        detection = Detection(scanner, Efficiency(randoms.crystals), randoms.pattern, _shadow(scanner, hardware))
        return cls(PlannedScan.on(scanner), detection, randoms, Poses.still(1))

    def with_mumap(self, mumap: Volume) -> "SystemModel":
        mumap = mumap.holding(mumap.data)  # the model's own, since what is resampled from it is kept
        return replace(self, mumap=mumap, attenuation=Attenuation.of(mumap, self.scanner, self.max_slope))

    def during(self, start_s: float, stop_s: float) -> "SystemModel":
        """The model of a window, with its own exposure, randoms and dead time, and no scatter yet."""
        live = self.live_fractions(start_s, stop_s)
        detection = self.detection if live is None else replace(self.detection, live_fractions=live)
        return replace(self, detection=detection, window_s=(start_s, stop_s), scatter=None, activity=None)

    def live_fractions(self, start_s: float, stop_s: float) -> Array | None:
        """By the norm's model of the singles, or else as the scan's file gives them; None if neither does."""
        scan = self.scan
        if self.norm is not None and scan.singles is not None:
            return self.norm.live_fractions(scan.singles, start_s, stop_s)
        return scan.live_fractions(blocks) if len(blocks := scan.blocks(start_s, stop_s)) else None

    @without_blas_threads
    def likelihood(
        self, voxel_mm: float = 2.0, start_s: float | None = None, stop_s: float | None = None, psf_mm: float = 0.0
    ) -> Likelihood:
        """The likelihood of the prompts in a window, with that window's randoms and scatter.

        Args:
            voxel_mm: the side of a voxel. The grid is the one that `recon` uses.
            start_s: the start of the window.
            stop_s: its end.
            psf_mm: the FWHM of the resolution to model, or 0.
        """
        check_range("voxel_mm", voxel_mm, *VOXELS_MM)
        check_range("psf_mm", psf_mm, *PSFS_MM)
        window_s = self.scan.window_s(start_s, stop_s)
        if not self.scan.prompts_in(blocks := self.scan.blocks(*window_s)):
            raise InputError(f"the scan holds no prompts between {window_s[0]:g} and {window_s[1]:g} s")
        return Likelihood(with_scatter(self.during(*window_s), blocks), blocks, image_grid(self, voxel_mm), psf_mm)

    @property
    def scanner(self) -> Scanner:
        return self.detection.scanner

    @cached_property
    def max_slope(self) -> float:
        """Of lines in the head's frame."""
        return self.max_slope_at(self.poses.matrices)

    def max_slope_at(self, matrices: Array) -> float:
        tilt = np.arccos(np.clip(matrices[:, 2, 2].min(), 0.7, 1))
        return float(np.tan(min(np.arctan(self.scanner.max_slope) + tilt, np.radians(70))))

    @property
    def calibration(self) -> float | None:
        """Bq/mL per cps/mL, if the scan's file has its own and the model is quantitative. Images are then in Bq/mL."""
        isotope, efficiency = self.scan.acquisition.isotope, self.scan.calibration
        assert F18.branching is not None
        return 1 / (efficiency * F18.branching) if efficiency and isotope and isotope.branching and self.mumap else None

    def typical_poses(self, blocks: Array) -> Array:
        """(n, 6): poses that each stand for an equal share of the blocks' exposure."""
        return self.poses.at(self.scan.quantile_times_s(blocks))

    def mean_pose(self, blocks: Array) -> Array:
        return to_matrices(self.typical_poses(blocks).mean(0))

    def randoms_in(self, blocks: Array) -> float:
        return float(self.randoms.per_block[blocks].sum(dtype=float))

    @cached_property
    def _window(self) -> tuple[float, int, float]:
        """The whole window's exposure, prompts and randoms.

        One cps/mL is as many decays as would give one count per second in perfect detectors if they were of F-18. So
        one calibration serves every isotope.
        """
        scan, blocks, isotope = self.scan, self.scan.blocks(*self.window_s), self.scan.acquisition.isotope
        assert F18.branching is not None
        per_unit = ((isotope and isotope.branching) or F18.branching) / F18.branching / (self.calibration or 1)
        exposure = scan.live_s(*self.window_s, scan.acquisition.half_life_s) * per_unit / MM3_PER_ML
        return exposure, scan.prompts_in(blocks), self.randoms_in(blocks)

    def exposure(self, blocks: Array) -> float:
        """The share of the window's exposure that some of its blocks stand for."""
        exposure, prompts, _ = self._window
        return exposure * self.scan.prompts_in(blocks) / prompts

    @property
    def randoms_per_exposure(self) -> float:
        exposure, _, randoms = self._window
        return randoms / exposure

    def terms(self, events: Events, dithered: bool = False) -> Terms:
        gain, hardware, randoms = self.detection.of_pairs(events.first, events.second)
        lines = event_lines(self.scanner.positions_mm, self.scanner.lattice_mm * dithered, events, self.poses)
        return Terms(*lines, gain, hardware, randoms * np.float32(self.randoms_per_exposure), events.tof_mm)

    def sample_pairs(self, blocks: Array, trials: int) -> tuple[Terms, float]:
        """Pairs and times drawn evenly, and the exposure that each stands for in `blocks`."""
        first, second, stands_for = self.scanner.sample_pairs(trials)
        order, times_s = np.random.default_rng(0).permutation(len(first)), self.scan.quantile_times_s(blocks)
        counts = np.diff(np.linspace(0, len(first), len(times_s) + 1).astype(np.int32))
        return self.terms(Events(first[order], second[order], times_s, counts)), stands_for * self.exposure(blocks)

    def transmission(self, starts_mm: Array, ends_mm: Array) -> Array:
        """The head's, on lines in its own frame."""
        if self.attenuation is None:
            return np.ones(starts_mm.shape[1], np.float32)
        return self.attenuation.at(starts_mm, ends_mm)

    def background(self, terms: Terms) -> Array:
        """Scatter and randoms over gain · attenuation: in the unit of the line integral that they are added to."""
        values = np.where(terms.gain > 0, terms.randoms / np.maximum(terms.gain, np.float32(1e-20)), NEVER)
        scatter = np.float32(0) if self.scatter is None else terms.scatter(self.scatter)
        if terms.tof_mm is not None:
            values /= np.float32(self.scanner.window_mm)
            scatter *= (
                1 if self.scatter is None else self.scatter_timing.at(terms.starts_mm, terms.ends_mm, terms.tof_mm)
            )
        return (values + scatter) / (self.transmission(terms.starts_mm, terms.ends_mm) + np.float32(1e-6))

    @cached_property
    def scatter_timing(self) -> ScatterTiming:
        assert self.activity is not None and self.scanner.tof_sigma_mm is not None
        return ScatterTiming.of(self.activity, self.scanner.tof_sigma_mm)
