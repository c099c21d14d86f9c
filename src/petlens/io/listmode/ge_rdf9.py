"""GE SIGNA PET/MR and Discovery MI list mode, with records of 6 bytes.

A record is three 16-bit words. Where the first ends in binary 101 it is a coincidence: the TOF step is that word's top
9 bits, signed, and the others are the high and the low crystal, each as 64 × crystal + ring. Where the first ends in
0000001, the others hold the time in ms. There are no delayeds, but each crystal's singles are counted every second.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import isotopes, limits
from petlens.core.axes import Axes
from petlens.core.compute import Array, kernel
from petlens.core.errors import InputError
from petlens.core.isotopes import DAY_S, Isotope
from petlens.core.scan import Acquisition, Events, Scan
from petlens.core.scanner import ORIENTATIONS, TOF_MM_PER_PS
from petlens.core.singles import Singles
from petlens.io.listmode.ge_files import kind_of, layout_of, opened, scanner_of, table, value

SIX_BYTE_MODE, RECORDS, RECORD_BYTES, SURVEY_RECORDS = 802, "ListData/listData", 6, 1 << 20
SINGLES, SAMPLE_S = "Singles/CrystalSingles/sample", 1.0
LIKELY_AXES = Axes("RAI")  # module 0 is at the top. The signs of x and z are a guess, which only starts the search


@kernel
def _survey(records: Array, now_ms: int, rows: Array) -> tuple[int, int]:
    """Fill a row for each time with events: that time, its first record, its last record + 1, and its prompts.

    Returns the rows and the last time; or −1 and the record, at one whose length or time is impossible.
    """
    count = first = prompts = 0
    for n in range(len(records) + 1):
        word = records[n, 0] if n < len(records) else 1
        prompts += word & 0b111 == 0b101
        if word & 0b11 != 1:
            return -1, n
        if word & 0x7F == 1:
            rows[count, 0], rows[count, 1], rows[count, 2], rows[count, 3] = now_ms, first, n, prompts
            count, first, prompts = count + (prompts > 0), n, 0
            if n < len(records):
                time_ms = np.int64(records[n, 1]) | np.int64(records[n, 2]) << 16
                if time_ms < now_ms:
                    return -1, n
                now_ms = int(time_ms)
    return count, now_ms


@kernel
def _decode(records: Array, rings: int, crystals: int, step_mm: float, low: Array, high: Array, tof_mm: Array) -> int:
    """Fill the arrays, and return the number of events, or −1 if one names a crystal that does not exist."""
    count = 0
    for n in range(len(records)):
        word, one, other = records[n, 0], records[n, 1], records[n, 2]
        if word & 0b111 == 0b101:
            if max(one & 63, other & 63) >= rings or max(one, other) >> 6 >= crystals or count == len(low):
                return -1
            high[count], low[count] = (one & 63) * crystals + (one >> 6), (other & 63) * crystals + (other >> 6)
            tof_mm[count], count = (np.int16(word) >> 7) * step_mm, count + 1
    return count


def _records(dataset: Any, start: int, stop: int) -> Array:
    return dataset[RECORD_BYTES * start : RECORD_BYTES * stop].view("<u2").reshape(-1, 3)


@dataclass(eq=False, kw_only=True)
class Rdf9Scan(Scan):
    """An event's `second` detector is its high one, toward which a positive time of flight lies."""

    places: Array  # (blocks, 2): the first record of each, and the one after its last
    layout: tuple[int, int]  # the rings, and the crystals in each

    def read(self, blocks: Array, delayed: bool = False) -> Events:
        counts, parts = (self.delayeds if delayed else self.prompts)[blocks], [np.empty((0, 3), np.uint16)]
        if counts.any():
            with opened(self.files[0]) as file:
                dataset, runs = file[RECORDS], np.split(blocks, np.flatnonzero(np.diff(blocks) != 1) + 1)
                parts += [_records(dataset, self.places[run[0], 0], self.places[run[-1], 1]) for run in runs]
        low, high, tof_mm = (np.empty(counts.sum(), kind) for kind in (np.uint32, np.uint32, np.float32))
        step_mm = self.tof_sign * self.scanner.tof_bin_ps * TOF_MM_PER_PS
        if _decode(np.concatenate(parts), *self.layout, step_mm, low, high, tof_mm) != len(low):
            raise InputError(f"{self.files[0]} is damaged: an event names a crystal that does not exist")
        return Events(low, high, self.times_s(blocks), counts, tof_mm)


def _check(file: Any, path: Path) -> None:
    if (kind := kind_of(file)) != "list-mode":
        raise InputError(f"{path} is a GE {kind} file, not a list-mode scan")
    if value(file, "ListHeader/isListCompressed"):
        raise InputError(f"{path} is a compressed GE list: unpack it with unglepl on the scanner's console")
    if value(file, "AcqParameters/EDCATParameters/coinOutputMode") != SIX_BYTE_MODE:
        raise InputError(f"{path} is a GE list in a calibration mode; only 6-byte records are read")


def _acquisition(file: Any, path: Path, isotope: Isotope | None) -> Acquisition:
    name, half_life_s, branching = (
        value(file, f"ExamData/{key}") for key in ("radionuclideName", "halfLife", "positronFraction")
    )
    entry, position = (value(file, f"AcqParameters/LandmarkParameters/patient{key}") for key in ("Entry", "Position"))
    return Acquisition(
        isotope or isotopes.recorded(name.decode(errors="replace"), half_life_s or None, branching or None, path),
        start_gmt_s=value(file, "AcqStats/frameStartTime") % DAY_S,
        orientation=("HF", "FF")[entry] + ("S", "P", "DL", "DR")[position],
    )


def _index(file: Any, path: Path, first_ms: int) -> tuple[Array, int]:
    """The rows of `_survey`, and the last time tag. Events before the first tag are at the header's `first_ms`."""
    parts, now_ms, size = [np.empty((0, 4), np.int64)], -1, len(dataset := file[RECORDS]) // RECORD_BYTES
    if size * RECORD_BYTES > path.stat().st_size and dataset.compression is None:
        raise InputError(f"{path} is damaged or cut short: it is smaller than the list that it should hold")
    rows = np.empty((SURVEY_RECORDS + 1, 4), np.int64)
    for start in range(0, size, SURVEY_RECORDS):
        count, now_ms = _survey(_records(dataset, start, min(start + SURVEY_RECORDS, size)), now_ms, rows)
        if count < 0:
            raise InputError(f"{path} is damaged: the length or time of record {start + now_ms} is impossible")
        parts.append(rows[:count] + np.array([0, start, start, 0]))
    index = np.concatenate(parts)
    index[index[:, 0] < 0, 0] = min(first_ms, index[index[:, 0] >= 0, 0].min(initial=first_ms))
    return index, now_ms


def _singles_cps(path: Path, layout: tuple[int, int], sample: int) -> Array:
    with opened(path) as file:
        return table(file, f"{SINGLES}{sample + 1}", layout).ravel() / SAMPLE_S


def read_rdf9(path: Path, axes: Axes | None, orientation: str | None, isotope: Isotope | None) -> Scan:
    """Time counts from the start of the frame that the header names, or from the first time tag if that is later.

    The last three arguments are the user's, in place of what the file says.
    """
    with opened(path) as file:
        _check(file, path)
        scanner, layout, acquisition = scanner_of(file), layout_of(file), _acquisition(file, path, isotope)
        first_ms, zero_ms = value(file, "ListHeader/firstTmAbsTimeStamp"), value(file, "AcqStats/frameStartCoincTStamp")
        (rows, last_ms), zero_ms = _index(file, path, first_ms), max(zero_ms, first_ms)
        samples = min(int(value(file, "SinglesHeader/numValidSamples")), limits.DURATION_S)
    if last_ms - zero_ms > limits.DURATION_S * 1000:
        raise InputError(f"{path} runs past the {limits.DURATION_S // 3600} h limit")
    early = rows[:, 0] < zero_ms
    if early.all():
        raise InputError(f"{path} holds no prompt events")
    times_ms, *places, prompts = rows[~early].T
    notes = [
        f"The frame starts {(zero_ms - first_ms) / 1000:g} s after the list's first time tag, from which STIR counts. "
        f"Time counts from the frame's start, and the {rows[early, 3].sum():,} events before it are left out."
    ]
    orientation = None if axes else orientation or acquisition.orientation
    if orientation is not None and orientation not in ORIENTATIONS:
        raise InputError(f"the patient of {path} lies on one side: name the directions of its axes with `axes`")
    scan = Rdf9Scan(
        scanner=scanner,
        start_ms=(times_ms - zero_ms).astype(np.int32),
        prompts=prompts.astype(np.int32),
        delayeds=np.zeros(len(prompts), np.int32),
        block_ms=1,
        duration_s=(max(last_ms, int(times_ms[-1]) + 1) - zero_ms) / 1000,
        files=[path],
        acquisition=replace(acquisition, orientation=orientation),
        notes=notes * (zero_ms != first_ms),
        singles=Singles(SAMPLE_S * (np.arange(samples) + 0.5), partial(_singles_cps, path, layout))
        if samples
        else None,
        format="GE RDF9",
        zero_ms=zero_ms,
        places=np.column_stack(places),
        layout=layout,
    )
    return scan.with_axes(axes or LIKELY_AXES, "as given" if axes else None)
