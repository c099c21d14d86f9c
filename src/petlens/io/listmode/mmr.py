"""Siemens Biograph mMR list mode: one pass builds an index of its milliseconds, and events are decoded on demand."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from petlens.core import limits
from petlens.core.axes import Axes
from petlens.core.compute import Array, stream
from petlens.core.errors import InputError
from petlens.core.isotopes import Isotope
from petlens.core.scan import Events, Scan
from petlens.core.singles import Singles
from petlens.io.interfile import Header
from petlens.io.listmode import mmr_header, petlink

SURVEY_WORDS = 1 << 19
MAX_SHARE_BEYOND = 0.001
GANTRY_AXES = Axes("LPS")  # the file numbers crystals, and has no axes. These are the gantry's
POLL_S = 2.0  # every singles bucket is polled once in this time


@dataclass(frozen=True)
class Payload:
    """A stretch of a file that holds an export's binary data."""

    path: Path
    offset: int
    size: int

    def words(self, runs: Array) -> Array:
        """The 32-bit words of some (start, stop) runs, joined."""
        words = np.empty(int((runs[:, 1] - runs[:, 0]).sum()), "<u4")
        filled = 0
        with self.path.open("rb") as file:
            for start, stop in runs.tolist():
                file.seek(self.offset + 4 * start)
                if file.readinto(words[filled : filled + stop - start].data) != 4 * (stop - start):
                    raise InputError(f"{self.path} became shorter while it was being read")
                filled += stop - start
        return words


@dataclass(eq=False, kw_only=True)
class MmrScan(Scan):
    payload: Payload
    starts: Array  # the first word of each block, then the end of the last

    def read(self, blocks: Array, delayed: bool = False) -> Events:
        first_of_run = np.diff(blocks, prepend=-2) != 1
        runs = np.column_stack([self.starts[blocks[first_of_run]], self.starts[blocks[np.roll(first_of_run, -1)] + 1]])
        first, second = petlink.decode(self.payload.words(runs), delayed)
        counts = (self.delayeds if delayed else self.prompts)[blocks]
        if len(first) != counts.sum():
            raise InputError(f"{self.payload.path} changed while it was being read")
        return Events(first, second, self.times_s(blocks), counts)


class _Index:
    """Joins the surveys of consecutive runs of words, checking the clock as it goes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.first_ms: int | None = None
        self.now_ms = 0
        self.beyond = 0
        self.columns: list[list[Array]] = [[], [], [], []]
        self.singles: list[Array] = []

    def add(self, start: int, rows: Array, singles: Array, beyond: int) -> None:
        rows[:, 0] += start
        if self.first_ms is None and len(rows) > 1:
            self.first_ms = int(rows[1, 1])
        rows[:, 1] -= self.first_ms or 0
        rows[0, 1] = self.now_ms
        wrong = np.flatnonzero((np.diff(rows[:, 1]) < 0) | (rows[1:, 1] > limits.DURATION_S * 1000))
        if len(wrong):
            (_, before_ms), (word, after_ms) = rows[wrong[0] : wrong[0] + 2, :2]
            fault = "steps backwards" if after_ms < before_ms else f"leaps past the {limits.DURATION_S // 3600} h limit"
            raise InputError(
                f"{self.path} is damaged or not list mode: the time tag at word {word} (byte {4 * word}) {fault}, "
                f"from {before_ms / 1000:.3f} s to {after_ms / 1000:.3f} s"
            )
        self.now_ms = int(rows[-1, 1])
        self.beyond += beyond
        self.singles.append(np.column_stack([rows[singles[:, 0], 1] / 1000, singles[:, 1:]]))
        rows = rows[rows[:, 2] + rows[:, 3] > 0]
        for column, values, kind in zip(self.columns, rows.T, (np.int64, np.int32, np.int32, np.int32)):
            column.append(values.astype(kind))


def _crystal_cps(bucket_cps: Array, live: Array, row: int) -> Array:
    return bucket_cps[row, petlink.buckets()] * live / petlink.BUCKET_CRYSTALS


def _singles(polls: Array, scale: float, live: Array) -> Singles | None:
    """From rows of time in s, bucket and rate. A bucket that a round of polls misses takes the mean of the others."""
    if not polls[:, 2].any():
        return None
    rounds = np.unique(polls[:, 0] // POLL_S, return_inverse=True)[1]
    times_s, means = (np.bincount(rounds, column) / np.bincount(rounds) for column in polls.T[::2])
    rates = np.repeat(means[:, None], petlink.SINGLES_BUCKETS, axis=1)
    rates[rounds, polls[:, 1].astype(int)] = polls[:, 2]
    return Singles(times_s, partial(_crystal_cps, rates * scale, live))


def read_mmr(header: Header, payload: Payload, isotope: Isotope | None) -> MmrScan:
    """Index a scan. Counts and duration come from the data; the header's are only compared with them."""
    mmr_header.check_list_mode(header)
    scanner, acquisition = mmr_header.scanner_of(header), mmr_header.acquisition_of(header, isotope)
    size = max(payload.size, 0) // 4

    def survey(start: int) -> tuple:
        return start, *petlink.survey(payload.words(np.array([[start, min(start + SURVEY_WORDS, size)]])))

    index = _Index(payload.path)
    for surveyed in stream(survey, range(0, size, SURVEY_WORDS), "Reading the scan"):
        index.add(*surveyed)
    if index.first_ms is None:
        raise InputError(f"{payload.path} holds no time tags: it is empty, or not list-mode data")
    starts, start_ms, prompts, delayeds = map(np.concatenate, index.columns)
    events = int(prompts.sum(dtype=np.int64) + delayeds.sum(dtype=np.int64))
    if index.beyond > max(MAX_SHARE_BEYOND * events, 10):
        raise InputError(
            f"{payload.path} is damaged or not from an mMR: {index.beyond:,} of its {events + index.beyond:,} events "
            "have a bin address beyond the last sinogram"
        )
    if not prompts.any():
        raise InputError(f"{payload.path} holds no prompt events")
    scan = MmrScan(
        scanner=scanner,
        start_ms=start_ms,
        prompts=prompts,
        delayeds=delayeds,
        block_ms=1,
        duration_s=(index.now_ms + 1) / 1000,
        files=list(dict.fromkeys([payload.path, header.path])),
        acquisition=acquisition,
        singles=_singles(np.concatenate(index.singles), header.number("singles scale factor") or 8, scanner.live),
        format="Siemens PETLINK, 32-bit",
        zero_ms=index.first_ms,
        to_ras=GANTRY_AXES.to_ras(acquisition.orientation),
        axes=GANTRY_AXES,
        axes_from="those on which STIR and NiftyPET agree",
        payload=payload,
        starts=np.append(starts, size),
    )
    scan.notes += _shortfalls(header, scan, index.beyond)
    return scan


def _shortfalls(header: Header, scan: MmrScan, beyond: int) -> list[str]:
    notes = []
    promised, present = header.number("total listmode word counts") or 0, scan.payload.size // 4
    if promised > present:
        notes.append(
            f"The file is cut short: it holds {present:,} of the {promised:,.0f} words in its header. "
            f"The {scan.duration_s:g} s present are used."
        )
    if scan.payload.size % 4:
        notes.append(f"The file ends inside a word; its last {scan.payload.size % 4} bytes are left out.")
    if beyond:
        notes.append(f"{beyond:,} events with a bin address beyond the last sinogram are left out.")
    return notes
