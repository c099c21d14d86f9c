"""PETSIRD list mode from version 0.7 on: an index of its time blocks, whose events are decoded on demand."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.axes import Axes
from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency
from petlens.core.errors import InputError
from petlens.core.isotopes import Isotope
from petlens.core.scan import Events, Scan
from petlens.core.scanner import Scanner
from petlens.io.listmode import petsird_exam, petsird_header
from petlens.io.listmode import petsird_kernels as kernels
from petlens.io.listmode.petsird_rates import Rates
from petlens.io.listmode.petsird_schema import DEAD_TIME, EVENTS, MAGIC, MOVEMENTS, SINGLES, Schema, read_start

WINDOW_BYTES, BLOCK_BYTES, BLOCKS_AT_ONCE = 2 << 20, 512 << 20, 1 << 12
FEWEST_RANDOMS, SURVEYED_RANDOMS = 20_000, 1_000_000
SURELY_SEEN = 12.0  # where this many are expected, none comes by chance 6 times in a million
DEAD_TIME_SAMPLES = 64  # of a window
USUAL_AXES = Axes("LPS")  # the standard has none. Its authors lean toward these, and simulated scans have them


def is_petsird(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@dataclass(eq=False, kw_only=True)
class PetsirdScan(Scan):
    path: Path
    places: Array  # (blocks, 3): where the prompts begin, the delayeds begin, and the block ends
    rates: Rates
    types: Array
    tof_mm: Array
    header: Any

    @contextmanager
    def _reading_efficiencies(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError) as error:
            raise InputError(f"{self.path}: its efficiencies do not match its detectors ({error})") from error

    def efficiency(self) -> Efficiency | None:
        with self._reading_efficiencies():
            return petsird_header.efficiency_of(self.header, self.scanner)[0]

    @cached_property
    def calibration(self) -> float | None:
        with self._reading_efficiencies():
            return petsird_header.calibrated_efficiency(self.header, self.scanner)

    def live_fractions(self, blocks: Array) -> Array | None:
        return self.rates.live_fractions(self.quantile_times_s(blocks, DEAD_TIME_SAMPLES))

    def read(self, blocks: Array, delayed: bool = False) -> Events:
        counts = (self.delayeds if delayed else self.prompts)[blocks]
        first, second, along = (np.empty(counts.sum(), kind) for kind in (np.uint32, np.uint32, np.float32))
        places, tof_mm, filled = self.places[:, int(delayed)], self.tof_sign * self.tof_mm, 0
        with self.path.open("rb") as file:
            for run in np.split(blocks, np.flatnonzero(np.diff(blocks) != 1) + 1) if len(blocks) else []:
                start = file.seek(places[run[0]])
                data = np.frombuffer(file.read(self.places[run[-1], 2] - start), np.uint8)
                targets = first[filled:], second[filled:], along[filled:]
                found = kernels.decode(data, places[run] - start, self.types, tof_mm, *targets)
                if found != (self.delayeds if delayed else self.prompts)[run].sum():
                    raise InputError(
                        f"{self.path} is damaged after byte {start}: an event names a detector or TOF bin that "
                        "does not exist"
                    )
                filled += found
        return Events(first, second, self.times_s(blocks), counts, along if self.scanner.tof_fwhm_ps else None)


def _index(path: Path, schema: Schema, place: int) -> tuple[Array, bool]:
    """The blocks of events, singles and dead time, and whether the file is whole."""
    parts, waiting, size = [np.empty(0, kernels.BLOCK)], 0, WINDOW_BYTES
    standing: dict[int, bytes] = {}
    with path.open("rb") as file:
        while True:
            file.seek(place)
            data, blocks = np.frombuffer(file.read(size), np.uint8), np.zeros(BLOCKS_AT_ONCE, kernels.BLOCK)
            count, used, waiting, state = kernels.survey(
                data, waiting, schema.steps, schema.firsts, schema.roles, blocks
            )
            for case, start, stop in schema.blocks_of(blocks[:count], *MOVEMENTS)[["case", "content", "stop"]]:
                if standing.setdefault(case, data[start:stop].tobytes()) != data[start:stop].tobytes():
                    raise InputError(f"the bed or gantry moves during {path}; petlens needs both to stand still")
            parts.append(schema.blocks_of(blocks[:count], EVENTS, SINGLES, DEAD_TIME))
            for name in ("start", "content", "stop", "prompts_at", "delayeds_at"):
                parts[-1][name] += place
            place += used
            if state == kernels.DAMAGED or (used == 0 and len(data) >= BLOCK_BYTES):
                raise InputError(
                    f"{path} is damaged at byte {place}, or has a time block of over {BLOCK_BYTES >> 20} MB"
                )
            if state == kernels.ENDED or (used == 0 and len(data) < size):
                return np.concatenate(parts), state == kernels.ENDED
            if used == 0:
                size *= 2


def _with_limits(scan: PetsirdScan) -> Scanner:
    """The header need not say which pairs are recorded, but the randoms fall on all of them and on no other."""
    scanner, delayed = scan.scanner, bool(scan.delayeds.any())
    counts = scan.delayeds if delayed else scan.prompts * (scan.singles is not None)
    if (total := int(counts.sum(dtype=np.int64))) < FEWEST_RANDOMS:
        return scanner
    batches = scan.batches(scan.blocks()[:: total // SURVEYED_RANDOMS + 1])
    read = (scan.read(batch, delayed) for batch in batches)
    first, second = np.hstack([[events.first, events.second] for events in read])
    one, other = (np.ascontiguousarray(scanner.positions_mm.T).take(ends, 1) for ends in (first, second))
    offsets_mm = np.abs(one[0] * other[1] - one[1] * other[0]) / (np.hypot(*(one - other)[:2]) + 1e-6)
    axial_mm = np.abs(one[2] - other[2]).max() + scanner.lattice_mm[2]
    scanner = replace(scanner, fov_radius_mm=float(offsets_mm.max()) + 0.1, max_axial_mm=float(axial_mm))
    if (modules := len(scanner.coincident)) == 1:
        return scanner

    def by_modules(first: Array, second: Array) -> Array:
        pairs = scanner.modules.take(first) * modules + scanner.modules.take(second)
        table = np.bincount(pairs, minlength=modules**2).reshape(modules, modules)
        return table + table.T

    seen, possible = by_modules(first, second), by_modules(*scanner.sample_pairs(SURVEYED_RANDOMS)[:2])
    # Prompts are mostly not randoms, so the faintest tenth of the module pairs show how many to expect.
    expected = possible * np.quantile((seen / np.maximum(possible, 1))[(seen > 0) & (possible > 0)], 0.1)
    return replace(scanner, coincident=(seen > 0) | (expected < SURELY_SEEN))


def read_petsird(path: Path, axes: Axes | None, orientation: str | None, isotope: Isotope | None) -> Scan:
    """The last three arguments are the user's, in place of what the file says."""
    schema, header, place = read_start(path)
    try:
        with np.errstate(all="ignore"):
            exam = getattr(header, "exam", None)
            if axes is None:
                orientation = orientation or petsird_exam.orientation_of(exam)
            acquisition = replace(petsird_exam.acquisition_of(exam, isotope), orientation=orientation)
            scanner, isocentre_mm = petsird_header.scanner_of(header)
            types, tof_mm = petsird_header.module_types(header.scanner), petsird_header.tof_centres_mm(header.scanner)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        cause = error if isinstance(error, InputError) else "the parts of its scanner description do not match"
        raise InputError(f"{path}: {cause}") from None
    except (AttributeError, TypeError) as error:
        differs = f"it has no field {error.name}" if isinstance(error, AttributeError) else "a field has another type"
        raise InputError(f"{path} is PETSIRD {schema.version}, which petlens cannot read: {differs}") from None
    indexed, whole = _index(path, schema, place)
    if not indexed["prompts"].any():
        raise InputError(f"{path} holds no prompt events")
    zero_ms = int(schema.blocks_of(indexed, EVENTS)["start_ms"][0])
    indexed["start_ms"] -= zero_ms
    indexed["stop_ms"] -= zero_ms
    rows = schema.blocks_of(indexed, EVENTS)
    rates = Rates(path, schema, header.scanner, schema.blocks_of(indexed, SINGLES, DEAD_TIME))
    start_ms, stop_ms = rows["start_ms"], rows["stop_ms"]
    backwards = (np.diff(start_ms, prepend=0) < 0) | (stop_ms < start_ms)
    if len(wrong := np.flatnonzero(backwards | (stop_ms > limits.DURATION_S * 1000))):
        raise InputError(
            f"{path}: the time block at byte {rows['start'][wrong[0]]} steps backwards, or past the "
            f"{limits.DURATION_S // 3600} h limit"
        )
    block_ms, filled = max(int(np.median(stop_ms - start_ms)), 1), rows[rows["prompts"] + rows["delayeds"] > 0]
    scan = PetsirdScan(
        scanner=scanner,
        start_ms=filled["start_ms"].astype(np.int32),
        prompts=filled["prompts"].astype(np.int32),
        delayeds=filled["delayeds"].astype(np.int32),
        block_ms=block_ms,
        duration_s=max(int(stop_ms[-1]), int(start_ms[-1]) + block_ms // 2 + 1) / 1000,
        files=[path],
        acquisition=acquisition,
        notes=[] if whole else ["The file is cut short. Its whole time blocks are used."],
        singles=rates.singles(),
        format=f"PETSIRD {schema.version}",
        zero_ms=zero_ms,
        isocentre_mm=isocentre_mm,
        path=path,
        places=np.column_stack([filled[name] for name in ("prompts_at", "delayeds_at", "stop")]),
        rates=rates,
        types=types,
        tof_mm=tof_mm,
        header=header,
    )
    simulated = header.scanner.modelName.startswith("simulated ")
    scan = scan.with_axes(axes or USUAL_AXES, "as given" if axes else "those of a simulation" if simulated else None)
    if not (axes or orientation or simulated):
        scan.notes.append(
            "The file does not say how the patient lay, so that is taken as head first and supine. If it was not, left "
            "and right may be wrong: give `orientation`."
        )
    scan.scanner = _with_limits(scan)
    return scan
