"""PETSIRD list mode. The `petsird` package reads the header; compiled kernels index and decode the events."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency
from petlens.core.errors import InputError
from petlens.core.isotopes import Isotope
from petlens.core.scan import Events, Scan
from petlens.core.scanner import Scanner
from petlens.core.singles import Singles
from petlens.io.listmode import petsird_exam, petsird_header, yardl

MAGIC = b"yardl"
VERSION = "0.12"
WINDOW_BYTES, BLOCK_BYTES = 8 << 20, 512 << 20
FEWEST_RANDOMS, SURVEYED_RANDOMS = 20_000, 1_000_000
SURELY_SEEN = 12.0  # where this many are expected, none comes by chance 6 times in a million


def is_petsird(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def package() -> Any:
    try:
        import petsird
    except ImportError as error:
        raise InputError("PETSIRD needs an extra: pip install 'petlens[petsird]'") from error
    return petsird


@dataclass(eq=False, kw_only=True)
class PetsirdScan(Scan):
    path: Path
    places: Array  # (blocks, 3): where the prompts begin, the delayeds begin, and the delayeds end
    types: Array
    tof_mm: Array
    header: Any

    def efficiency(self) -> Efficiency | None:
        try:
            return petsird_header.efficiency_of(self.header, self.scanner)[0]
        except (ValueError, IndexError) as error:
            raise InputError(f"{self.path}: its efficiencies do not match its detectors ({error})") from error

    @cached_property
    def calibration(self) -> float | None:
        return petsird_header.calibrated_efficiency(self.header, self.scanner)

    def read(self, blocks: Array, delayed: bool = False) -> Events:
        counts = (self.delayeds if delayed else self.prompts)[blocks]
        first, second, along = (np.empty(counts.sum(), kind) for kind in (np.uint32, np.uint32, np.float32))
        places, filled = self.places[:, int(delayed) :], 0
        with self.path.open("rb") as file:
            for run in np.split(blocks, np.flatnonzero(np.diff(blocks) != 1) + 1) if len(blocks) else []:
                start = file.seek(places[run[0], 0])
                data = np.frombuffer(file.read(places[run[-1], 1] - start), np.uint8)
                targets = first[filled:], second[filled:], along[filled:]
                found = yardl.decode(data, places[run, 0] - start, self.types, self.tof_mm, *targets)
                if found != (self.delayeds if delayed else self.prompts)[run].sum():
                    raise InputError(
                        f"{self.path} is damaged after byte {start}: an event names a detector or TOF bin that "
                        "does not exist"
                    )
                filled += found
        return Events(first, second, self.times_s(blocks), counts, along if self.scanner.tof_fwhm_ps else None)


def _read_header(path: Path) -> tuple[Any, int]:
    """The header, and the place after it."""
    petsird = package()
    with path.open("rb") as file:
        start = file.read(len(MAGIC) + 9)
        length, used = yardl.varint(np.frombuffer(start, np.uint8), len(MAGIC) + 4)
        file.seek(max(used, 0))
        if (schema := file.read(min(length, limits.HEADER_BYTES))) != petsird.PETSIRDReaderBase.schema.encode():
            digest = hashlib.sha256(schema).hexdigest()[:8]
            raise InputError(
                f"{path} has another schema ({digest}) than PETSIRD {VERSION}, the one version that petlens reads"
            )
        file.seek(0)
        try:
            reader = petsird.BinaryPETSIRDReader(file, skip_completed_check=True)
            header = reader.read_header()
        except Exception:  # its message may quote the exam, which names the patient
            raise InputError(f"the header of {path} is damaged or cut short") from None
        return header, file.tell() - reader._stream._last_read_count + reader._stream._offset


def _index(path: Path, place: int) -> tuple[Array, bool]:
    """The rows of `yardl.survey` for events and singles, and whether the file is whole."""
    parts, waiting, size = [np.empty((0, 8), np.int64)], 0, WINDOW_BYTES
    standing: dict[int, bytes] = {}
    with path.open("rb") as file:
        while True:
            file.seek(place)
            data = np.frombuffer(file.read(size), np.uint8)
            rows, used, waiting, state = yardl.survey(data, waiting)
            for kind, _, _, start, stop in rows[np.isin(rows[:, 0], (yardl.BED, yardl.GANTRY)), :5]:
                if standing.setdefault(kind, data[start:stop].tobytes()) != data[start:stop].tobytes():
                    raise InputError(f"the bed or gantry moves during {path}; petlens needs both to stand still")
            rows[:, 3:6] += place
            parts.append(rows[np.isin(rows[:, 0], (yardl.EVENTS, yardl.SINGLES))])
            place += used
            if state == yardl.DAMAGED or (used == 0 and len(data) >= BLOCK_BYTES):
                raise InputError(
                    f"{path} is damaged at byte {place}, or has a time block of over {BLOCK_BYTES >> 20} MB"
                )
            if state == yardl.ENDED or (used == 0 and len(data) < size):
                return np.concatenate(parts), state == yardl.ENDED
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
    one, other = scanner.positions_mm[first].T, scanner.positions_mm[second].T
    offsets_mm = np.abs(one[0] * other[1] - one[1] * other[0]) / (np.hypot(*(one - other)[:2]) + 1e-6)
    axial_mm = np.abs(one[2] - other[2]).max() + scanner.lattice_mm[2]
    scanner = replace(scanner, fov_radius_mm=float(offsets_mm.max()) + 0.1, max_axial_mm=float(axial_mm))
    seen, possible = np.zeros((2, *scanner.coincident.shape))
    for table, ends in ((seen, (first, second)), (possible, scanner.sample_pairs(SURVEYED_RANDOMS)[:2])):
        np.add.at(table, (scanner.modules[ends[0]], scanner.modules[ends[1]]), 1)
        table += table.T
    # Prompts are mostly not randoms, so the faintest tenth of the module pairs show how many to expect.
    expected = possible * np.quantile((seen / np.maximum(possible, 1))[(seen > 0) & (possible > 0)], 0.1)
    return replace(scanner, coincident=(seen > 0) | (expected < SURELY_SEEN))


def _singles_cps(path: Path, information: Any, rows: Array, row: int) -> Array:
    start_ms, stop_ms, start, middle, stop = rows[row, :5]
    data = np.fromfile(path, np.uint8, stop - start, offset=start)
    try:
        counts = petsird_header.singles_by_detector(
            information, yardl.histogram(data, 0), yardl.histogram(data, middle - start)
        )
    except (ValueError, IndexError) as error:
        raise InputError(f"{path}: its singles histograms do not match its detectors") from error
    return counts * (1000 / (stop_ms - start_ms))


def _singles(path: Path, information: Any, rows: Array, zero_ms: int) -> Singles | None:
    """From a row per singles histogram: start ms, stop ms, and the places that bound its two parts."""
    rows = rows[(rows[:, 1] > rows[:, 0]) & (rows[:, 4] - rows[:, 2] > 2)]  # an empty part is one byte
    return (
        Singles((rows[:, :2].mean(1) - zero_ms) / 1000, partial(_singles_cps, path, information, rows))
        if len(rows)
        else None
    )


def read_petsird(path: Path, axes: str | None, orientation: str | None, isotope: Isotope | None) -> PetsirdScan:
    """The last three arguments are the user's, in place of what the file says."""
    header, place = _read_header(path)
    try:
        with np.errstate(all="ignore"):
            if axes is None:
                orientation = orientation or petsird_exam.orientation_of(header.exam)
            acquisition = replace(petsird_exam.acquisition_of(header.exam, isotope), orientation=orientation)
            scanner = petsird_header.scanner_of(header, petsird_header.to_ras(orientation or "HFS", axes))
            types, tof_mm = petsird_header.module_types(header.scanner), petsird_header.tof_centres_mm(header.scanner)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        cause = error if isinstance(error, InputError) else "the parts of its scanner description do not match"
        raise InputError(f"{path}: {cause}") from None
    indexed, whole = _index(path, place)
    rows, histograms = (indexed[indexed[:, 0] == kind, 1:] for kind in (yardl.EVENTS, yardl.SINGLES))
    if not rows[:, 5].any():
        raise InputError(f"{path} holds no prompt events")
    start_ms = rows[:, 0] - rows[0, 0]
    backwards = (np.diff(start_ms, prepend=0) < 0) | (rows[:, 1] < rows[:, 0])
    if len(wrong := np.flatnonzero(backwards | (rows[:, 1] - rows[0, 0] > limits.DURATION_S * 1000))):
        raise InputError(
            f"{path}: the time block at byte {rows[wrong[0], 2]} steps backwards, or past the "
            f"{limits.DURATION_S // 3600} h limit"
        )
    block_ms, filled = max(int(np.median(rows[:, 1] - rows[:, 0])), 1), rows[:, 5] + rows[:, 6] > 0
    scan = PetsirdScan(
        scanner=scanner,
        start_ms=start_ms[filled].astype(np.int32),
        prompts=rows[filled, 5].astype(np.int32),
        delayeds=rows[filled, 6].astype(np.int32),
        block_ms=block_ms,
        duration_s=max(int(rows[-1, 1] - rows[0, 0]), int(start_ms[-1]) + block_ms // 2 + 1) / 1000,
        files=[path],
        acquisition=acquisition,
        singles=_singles(path, header.scanner, histograms, rows[0, 0]),
        path=path,
        places=rows[filled, 2:5],
        types=types,
        tof_mm=tof_mm,
        header=header,
    )
    scan.scanner = _with_limits(scan)
    if axes is None:
        scan.notes.append(
            "PETSIRD does not standardise its axes. They are taken as left, posterior and superior for a patient lying "
            f"head first and supine, and the patient as {orientation or 'HFS'}. Other axes can be given."
        )
    if not whole:
        scan.notes.append("The file is cut short. Its whole time blocks are used.")
    return scan
