"""A list-mode scan: an index of short time blocks, any of which can be read as events."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from petlens.core import limits
from petlens.core.axes import Axes
from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency
from petlens.core.errors import InputError
from petlens.core.isotopes import Isotope
from petlens.core.poses import translation
from petlens.core.scanner import Scanner
from petlens.core.singles import Singles

BATCH_EVENTS = 1 << 19
LEAST_PAUSE_MS = 50  # a shorter gap changes no frame by a noticeable share
PAUSE_EVENTS = 30  # a gap that should have held this many events, at the rate before it, is no accident
SAMPLED_RUNS = 2000  # of neighbouring blocks make up a sample. More would only be slower to read
RATE_BLOCKS = 100  # that rate is taken over this many blocks


@dataclass(frozen=True)
class Events:
    """Coincidences in time order.

    `first` and `second` index the scanner's detectors. The first `counts[0]` events happened at `times_s[0]`, and
    so on. `tof_mm` is the distance from the middle of the line toward `second`, or None without time of flight.
    """

    first: Array
    second: Array
    times_s: Array
    counts: Array
    tof_mm: Array | None = None

    def __len__(self) -> int:
        return len(self.first)


@dataclass(frozen=True)
class Acquisition:
    """What the file says of the study. It holds nothing that identifies the patient; None means not recorded."""

    isotope: Isotope | None = None
    tracer: str | None = None
    injected_bq: float | None = None
    injection_s: float | None = None  # on the scan's clock, so usually negative
    start_gmt_s: float | None = None  # time of day
    start_local_s: float | None = None
    gantry_offset_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)  # an MR point plus this is its PET position
    bed_mm: float = 0.0  # a DICOM position along the body, less this, is the position about the isocentre
    orientation: str | None = None
    weight_kg: float | None = None
    frames_s: tuple[tuple[float, float], ...] = ()  # the start and stop of each frame that a sidecar gives

    @property
    def half_life_s(self) -> float | None:
        return None if self.isotope is None else self.isotope.half_life_s

    @property
    def clock_s(self) -> float | None:
        """The time of day at the start: local if that is known, and else GMT."""
        return self.start_gmt_s if self.start_local_s is None else self.start_local_s

    @property
    def suv_per_bq_ml(self) -> float | None:
        """In g/mL: the weight, over the dose as it has decayed by time 0."""
        if not (self.weight_kg and self.injected_bq and self.half_life_s) or self.injection_s is None:
            return None
        return 1000 * self.weight_kg / (self.injected_bq * 2 ** (self.injection_s / self.half_life_s))

    def from_dicom(self, mr: bool) -> Array:
        """The matrix that takes the RAS coordinates of an image from this scanner to those about the isocentre."""
        return translation(np.array(self.gantry_offset_mm if mr else (0, 0, 0)) - (0, 0, self.bed_mm))


class Norm(ABC):
    """A vendor's normalisation. Each format that has one brings its own `tables`."""

    tables: dict[str, Array]
    files: list[Path]

    @property
    @abstractmethod
    def crystals(self) -> Array | None:
        """(rings, crystals in a ring): their efficiencies, in the scanner's order; None if it holds only geometry."""

    @abstractmethod
    def efficiency(self, scanner: Scanner) -> Efficiency: ...

    def live_fractions(self, singles: Singles, start_s: float, stop_s: float) -> Array | None:
        """By detector, the share of photons that dead time spares in a window; None without a model of that."""
        return None


@dataclass(eq=False)
class Scan(ABC):
    """Blocks last `block_ms` and begin at `start_ms`; those with no event are left out of the index.

    `files` begins with the one that holds the events. If the scan was given as a folder, `beside` lists what else is in
    it, by the parameter that takes each: `norm`, `mumap` and `hardware`.

    The file has a clock and axes of its own. On that clock, time 0 is `zero_ms`. In those axes, the isocentre is at
    `isocentre_mm`, and `to_ras` takes points about it to the patient's axes. `axes_from` says how the `axes` are known,
    and is None while they are only a guess. `tof_sign` is −1 where the file's times of flight are being reversed.
    """

    scanner: Scanner
    start_ms: Array
    prompts: Array
    delayeds: Array
    block_ms: int
    duration_s: float
    files: list[Path] = field(default_factory=list)
    acquisition: Acquisition = field(default_factory=Acquisition)
    notes: list[str] = field(default_factory=list)
    singles: Singles | None = None
    beside: dict[str, list[Path]] = field(default_factory=dict)
    _: KW_ONLY
    format: str = "events in memory"
    zero_ms: int = 0
    isocentre_mm: Array = field(default_factory=lambda: np.zeros(3))
    to_ras: Array = field(default_factory=lambda: np.eye(4))
    axes: Axes = Axes("RAS")  # noqa: RUF009  (it cannot change)
    axes_from: str | None = "as given"
    tof_sign: int = 1

    @abstractmethod
    def read(self, blocks: Array, delayed: bool = False) -> Events:
        """The prompts, or the delayeds, of the given blocks in rising order. Safe to call from several threads."""

    def efficiency(self) -> Efficiency | None:
        """The detection efficiencies, where the file itself holds them."""
        return None

    def live_fractions(self, blocks: Array) -> Array | None:
        """By detector, the share of photons that dead time spares in some blocks, where the file itself says."""
        return None

    def with_axes(self, axes: Axes, known_from: str | None) -> Self:
        """The same events, with the detectors where other axes put them."""
        to_ras = axes.to_ras(self.acquisition.orientation)
        scanner = self.scanner.moved(to_ras @ np.linalg.inv(self.to_ras))
        return replace(self, scanner=scanner, to_ras=to_ras, axes=axes, axes_from=known_from, notes=list(self.notes))

    @property
    def file_to_ras(self) -> Array:
        return self.to_ras @ translation(-self.isocentre_mm)

    @cached_property
    def calibration(self) -> float | None:
        """The scanner's counts over those of perfect detectors, where the file itself is calibrated."""
        return None

    def times_s(self, blocks: Array) -> Array:
        return (self.start_ms[blocks] + self.block_ms / 2) / 1000

    def blocks(self, start_s: float = 0.0, stop_s: float = np.inf) -> Array:
        """The blocks whose middle lies in the window. Adjoining windows share none and miss none."""
        return np.arange(*self.first_blocks(np.array([start_s, stop_s])), dtype=np.int32)

    def first_blocks(self, times_s: Array) -> Array:
        """For each time, the first block whose middle does not come before it."""
        edges_ms = np.ceil(np.clip(times_s, -1, self.duration_s + 1) * 1000 - self.block_ms / 2 - 1e-6)
        return np.searchsorted(self.start_ms, edges_ms.astype(self.start_ms.dtype))

    def window_s(self, start_s: float | None, stop_s: float | None) -> tuple[float, float]:
        """A window that a user asks for, cut to the data."""
        start_s, stop_s = start_s or 0.0, self.duration_s if stop_s is None else stop_s
        if not 0 <= start_s < min(stop_s, self.duration_s) or np.isnan(stop_s):
            raise InputError(
                f"the window {start_s:g} to {stop_s:g} s holds none of the scan, which lasts {self.duration_s:g} s"
            )
        return start_s, min(stop_s, self.duration_s)

    def prompts_in(self, blocks: Array) -> int:
        return int(self.prompts[blocks].sum(dtype=np.int64))

    def delayeds_in(self, blocks: Array) -> int:
        return int(self.delayeds[blocks].sum(dtype=np.int64))

    def batches(self, blocks: Array, events: int = BATCH_EVENTS) -> list[Array]:
        """Split blocks into runs of about `events` events, small enough to hold in memory."""
        running = np.cumsum(self.prompts[blocks] + self.delayeds[blocks], dtype=np.int64) // events
        return np.split(blocks, np.flatnonzero(np.diff(running)) + 1) if len(blocks) else []

    def sample(self, blocks: Array, prompts: float) -> Array:
        """Blocks spread evenly through `blocks` that hold about `prompts` prompts, or all if there are fewer."""
        every = max(int(self.prompts_in(blocks) / prompts), 1)
        run = max(len(blocks) // (every * SAMPLED_RUNS), 1)
        chosen = (np.arange(0, len(blocks), every * run)[:, None] + np.arange(run)).ravel()
        return blocks[chosen[chosen < len(blocks)]]

    def quantile_times_s(self, blocks: Array, count: int = 2000) -> Array:
        """Times that each stand for an equal share of the blocks' prompts."""
        running = np.cumsum(self.prompts[blocks], dtype=float)
        return self.times_s(blocks[np.searchsorted(running, (np.arange(count) + 0.5) / count * running[-1])])

    @cached_property
    def pauses_s(self) -> Array:
        """(n, 2): the start and stop of each time in which the scanner did not count.

        A tracer can arrive at once, but it cannot vanish. So a gap is a pause only if it follows a rate that would have
        filled it; the quiet before an injection is time in which the scanner counted and saw nothing.
        """
        steps_ms = np.diff(self.start_ms, append=round(self.duration_s * 1000))
        gaps = np.flatnonzero(steps_ms > max(LEAST_PAUSE_MS, 5 * np.median(steps_ms)))
        earlier, running = np.maximum(gaps - RATE_BLOCKS, 0), np.cumsum(self.prompts + self.delayeds, dtype=np.int64)
        per_ms = (running[gaps] - running[earlier]) / np.maximum(self.start_ms[gaps] - self.start_ms[earlier], 1)
        paused = gaps[(per_ms * steps_ms[gaps] > PAUSE_EVENTS) & (running[gaps] - running[earlier] > PAUSE_EVENTS)]
        return (self.start_ms[paused, None] + np.column_stack([0 * paused + self.block_ms, steps_ms[paused]])) / 1000

    def live_s(self, start_s: float = 0.0, stop_s: float = np.inf, half_life_s: float | None = None) -> float:
        """The counting time of a window's blocks: ∫ 2^(−t / half-life) dt, leaving out the pauses."""
        block_s = self.block_ms / 1000
        window_s = np.clip(np.ceil(np.array([start_s, stop_s]) / block_s - 0.5 - 1e-6) * block_s, 0, self.duration_s)
        edges_s = np.vstack([window_s, np.clip(self.pauses_s, *window_s)])
        if half_life_s is not None:
            edges_s = -half_life_s / np.log(2) * np.expm1(-np.log(2) * edges_s / half_life_s)
        whole_s, *paused_s = np.diff(edges_s)[:, 0]
        return max(float(whole_s - sum(paused_s)), 0.0)

    def frame_edges_s(self, frame_s: float) -> Array:
        """Edges of equal frames. The last ends with the data, and absorbs a remainder under half a frame."""
        if not frame_s >= self.block_ms / 1000:
            raise InputError(f"`frame_s` must be at least {self.block_ms / 1000:g} s, not {frame_s:g}")
        count = max(round(self.duration_s / frame_s), 1)
        if count > limits.FRAMES:
            raise InputError(f"`frame_s={frame_s:g}` gives {count:,} frames; the limit is {limits.FRAMES:,}")
        return np.concatenate([[0.0], np.arange(1, count) * frame_s, [self.duration_s]])


class PlannedScan(Scan):
    """One second with one prompt, for the model of a scan that has not been made. It has no events."""

    @classmethod
    def on(cls, scanner: Scanner) -> "PlannedScan":
        return cls(scanner, np.zeros(1, np.int32), np.ones(1, np.int32), np.zeros(1, np.int32), 1000, 1.0)

    def read(self, blocks: Array, delayed: bool = False) -> Events:
        raise InputError("a planned scan has no events")
