"""GE SIGNA PET/MR and Discovery MI list mode, version 9 of GE's raw data format: HDF5 with 6-byte records.

A record is three 16-bit words. Where the first ends in binary 101 it is a coincidence: the TOF step is that word's top
9 bits, signed, and the others are the high and the low crystal, each as 64 × crystal + ring. Where the first ends in
0000001, the others hold the time in ms. Sources: STIR's CListRecordGEHDF5.h and GEHDF5Wrapper.cxx, and NiftyPET.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import isotopes, limits
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.isotopes import DAY_S, Isotope
from petlens.core.scan import Acquisition, Events, Scan
from petlens.core.scanner import TOF_MM_PER_PS, Scanner

MAGIC, VERSION, SIX_BYTE_MODE = b"\x89HDF\r\n\x1a\n", 9, 802
RECORDS, RECORD_BYTES, SURVEY_RECORDS = "ListData/listData", 6, 1 << 20
# Both scanners have the same flat modules. The figures are those of CASToR's and NiftyPET's tables for the SIGNA.
ACROSS, BLOCK_ACROSS, BLOCK_ALONG = 16, 4, 9  # crystals across a module, and across and along a block
PITCH_ACROSS_MM, GAP_ACROSS_MM, PITCH_ALONG_MM, GAP_ALONG_MM = 3.975, 0.3, 5.3156, 2.8
MODELS = {28: ("signa", 390.0), 34: ("discovery-mi", 375.0)}  # by modules in a ring: the name, and TOF FWHM in ps
FOV_RADIUS_MM, FWHM_MM = 300.0, 4.3  # nominal
COUNT_ONLY = (
    "petlens can count a GE list's events, but not yet analyse them: which of GE's axes is the patient's left has "
    "not been verified"
)


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import h5py
    except ImportError as error:
        raise InputError(
            f"{path} is HDF5, as GE's lists are, which needs an extra: pip install 'petlens[ge]'"
        ) from error
    try:
        with h5py.File(path) as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(f"{path} is HDF5, but damaged or not a GE list") from error


def _value(file: Any, name: str) -> Any:
    return np.ravel(file[f"HeaderData/{name}"][:1])[0].item()


def _records(file: Any, start: int, stop: int) -> Array:
    return file[RECORDS][RECORD_BYTES * start : RECORD_BYTES * stop].view("<u2").reshape(-1, 3)


def _is_coincidence(records: Array) -> Array:
    return records[:, 0] & 0b111 == 0b101


@dataclass(eq=False, kw_only=True)
class Rdf9Scan(Scan):
    """Detector `ring * crystals per ring + crystal` is numbered as GE does, and an event's `second` is its high one."""

    places: Array  # (blocks, 2): the first record of each, and the one after its last
    crystals_per_ring: int

    def read(self, blocks: Array, delayed: bool = False) -> Events:
        parts = [np.empty((0, 3), np.uint16)]
        if len(blocks) and not delayed:
            with _opened(self.files[0]) as file:
                runs = np.split(blocks, np.flatnonzero(np.diff(blocks) != 1) + 1)
                parts += [_records(file, self.places[run[0], 0], self.places[run[-1], 1]) for run in runs]
        records = np.concatenate(parts)
        records = records[_is_coincidence(records)]
        crystal, ring = np.divmod(records[:, 1:].astype(np.uint32), 64)
        high, low = (ring * self.crystals_per_ring + crystal).T
        if (crystal >= self.crystals_per_ring).any() or (np.maximum(high, low) >= len(self.scanner)).any():
            raise InputError(f"{self.files[0]} is damaged: an event names a crystal that does not exist")
        tof_mm = (records[:, 0].astype(np.int16) >> 7) * np.float32(self.scanner.tof_bin_ps * TOF_MM_PER_PS)
        return Events(low, high, self.times_s(blocks), (self.delayeds if delayed else self.prompts)[blocks], tof_mm)


def _check(file: Any, path: Path) -> None:
    if (version := _value(file, "RDFConfiguration/fileVersion/majorVersion")) != VERSION:
        raise InputError(f"{path} is in GE's format RDF{version}, which has no open description; only RDF9 is read")
    if not _value(file, "RDFConfiguration/isListFile"):
        raise InputError(f"{path} is a GE sinogram or calibration file, not list mode")
    if _value(file, "ListHeader/isListCompressed"):
        raise InputError(f"{path} is a compressed GE list: unpack it with unglepl on the scanner's console")
    if _value(file, "AcqParameters/EDCATParameters/coinOutputMode") != SIX_BYTE_MODE:
        raise InputError(f"{path} is a GE list in a calibration mode; only 6-byte records are read")


def _scanner(file: Any, path: Path) -> tuple[Scanner, int]:
    """The scanner in GE's own axes, with module 0 at +y, and its crystals per ring."""
    modules, blocks = (
        _value(file, f"SystemGeometry/{key}") for key in ("radialModulesPerSystem", "axialBlocksPerModule")
    )
    if modules not in MODELS or not 0 < blocks * BLOCK_ALONG <= 64:
        raise InputError(f"{path} is from a GE scanner other than the SIGNA PET/MR and the Discovery MI")
    rings, radius_mm = blocks * BLOCK_ALONG, _value(file, "SystemGeometry/effectiveRingDiameter") / 2
    ring, module, across = np.indices((rings, modules, ACROSS)).reshape(3, -1)
    across_mm = PITCH_ACROSS_MM * across + GAP_ACROSS_MM * (across // BLOCK_ACROSS)
    along_mm = PITCH_ALONG_MM * ring + GAP_ALONG_MM * (ring // BLOCK_ALONG)
    turn = np.exp(-2j * np.pi * module / modules)
    in_plane_mm = (across_mm - across_mm.mean() + 1j * radius_mm) * turn
    step_ns, *steps = (
        _value(file, f"AcqParameters/EDCATParameters/{key}")
        for key in ("coincTimingPrecision", "posCoincidenceWindow", "negCoincidenceWindow")
    )
    scanner = Scanner(
        name=MODELS[modules][0],
        positions_mm=np.column_stack([in_plane_mm.real, in_plane_mm.imag, along_mm - along_mm.mean()]),
        normals=np.column_stack([turn.imag, -turn.real, 0 * ring]),
        sizes_mm=np.array([PITCH_ACROSS_MM, PITCH_ALONG_MM]),
        fov_radius_mm=FOV_RADIUS_MM,
        max_axial_mm=float(np.ptp(along_mm)) + PITCH_ALONG_MM / 2,
        fwhm_mm=FWHM_MM,
        tof_fwhm_ps=MODELS[modules][1],
        tof_bin_ps=1000 * step_ns,
        window_ns=(sum(steps) + 1) * step_ns,
    )
    return scanner, modules * ACROSS


def _acquisition(file: Any, path: Path, isotope: Isotope | None) -> Acquisition:
    name, half_life_s, branching = (
        _value(file, f"ExamData/{key}") for key in ("radionuclideName", "halfLife", "positronFraction")
    )
    entry, position = (_value(file, f"AcqParameters/LandmarkParameters/patient{key}") for key in ("Entry", "Position"))
    return Acquisition(
        isotope or isotopes.recorded(name.decode(errors="replace"), half_life_s, branching, path),
        start_gmt_s=_value(file, "AcqStats/frameStartTime") % DAY_S,
        orientation=("HF", "FF")[entry] + ("S", "P", "DL", "DR")[position],
    )


def _index(file: Any, path: Path, zero_ms: int) -> tuple[Array, int]:
    """A row for each ms with events (its time, first record, last record + 1, prompts), and the last time tag."""
    parts, now_ms, size = [], 0, len(file[RECORDS]) // RECORD_BYTES
    for start in range(0, size, SURVEY_RECORDS):
        records = _records(file, start, min(start + SURVEY_RECORDS, size))
        tags = np.flatnonzero(records[:, 0] & 0x7F == 1)
        times_ms = np.append(now_ms, np.maximum(records[tags, 1:] @ np.array([1, 1 << 16]) - zero_ms, -1))
        if (records[:, 0] & 0b11 != 1).any() or (np.diff(times_ms[start == 0 :]) < 0).any():
            raise InputError(f"{path} is damaged after record {start}: a record's length or time is impossible")
        if (now_ms := int(times_ms[-1])) > limits.DURATION_S * 1000:
            raise InputError(f"{path} runs past the {limits.DURATION_S // 3600} h limit")
        edges = np.concatenate([[0], tags, [len(records)]])
        prompts = np.diff(np.append(0, np.cumsum(_is_coincidence(records)))[edges])
        parts.append(np.column_stack([times_ms, start + edges[:-1], start + edges[1:], prompts])[prompts > 0])
    return np.concatenate(parts or [np.empty((0, 4), int)]), now_ms


def read_rdf9(path: Path, isotope: Isotope | None) -> Rdf9Scan:
    """Time counts from the start of the frame that the header names. A list may begin a little before it."""
    with _opened(path) as file:
        _check(file, path)
        (scanner, crystals_per_ring), acquisition = _scanner(file, path), _acquisition(file, path, isotope)
        rows, last_ms = _index(file, path, _value(file, "AcqStats/frameStartCoincTStamp"))
    early = np.flatnonzero(rows[:, 0] < 0).max(initial=-1) + 1
    if early == len(rows):
        raise InputError(f"{path} holds no prompt events")
    left_out, (start_ms, *places, prompts) = rows[:early, 3].sum(), rows[early:].T
    return Rdf9Scan(
        scanner=scanner,
        start_ms=start_ms.astype(np.int32),
        prompts=prompts.astype(np.int32),
        delayeds=np.zeros(len(prompts), np.int32),
        block_ms=1,
        duration_s=max(last_ms, int(start_ms[-1]) + 1) / 1000,
        files=[path],
        acquisition=acquisition,
        notes=[f"{left_out:,} events from before the frame's start are left out."] if left_out else [],
        unusable=COUNT_ONLY,
        places=np.column_stack(places),
        crystals_per_ring=crystals_per_ring,
    )
