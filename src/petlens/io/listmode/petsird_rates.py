"""PETSIRD's blocks of singles and of dead time, as a value for each detector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.singles import Singles
from petlens.io.listmode import petsird_header
from petlens.io.listmode.petsird_schema import DEAD_TIME, SINGLES, Schema

LEAST_LIVE = 0.05  # a detector that is given as less alive than this is taken as this, so that none divides by 0


def _by_unit(information: Any, types: Array, block: Any, within: list[Array]) -> Array:
    """From 0.12 on, modules share singles units. A module that belongs to none takes the mean of the others."""
    unit = np.concatenate(information.moduleSinglesUnitIdxLUTs)[petsird_header.modules_of(types)[0]]
    by_unit = np.reshape(block.singlesPerSinglesUnitHistogram, (unit.max() + 1, -1)) @ within[0]
    counts = by_unit[unit] / np.bincount(unit + 1)[unit + 1]
    return np.where(unit >= 0, counts, np.mean(counts, where=unit >= 0))


def _singles_by_detector(information: Any, block: Any) -> Array:
    """Within the energy window of the events. A histogram's axes are the module or detector, and then the energy."""
    types, within, counts = petsird_header.module_types(information), [], []
    for singles, events in zip(information.singlesHistogramEnergyBinEdges, information.eventEnergyBinEdges):
        edges_kev = singles.edges.clip(events.edges[0], events.edges[-1]) if len(events.edges) else singles.edges
        within.append(np.diff(edges_kev) / np.diff(singles.edges) if len(singles.edges) > 1 else np.ones(1))
    by_type = block.singlesHistograms if hasattr(block, "singlesHistograms") else block.singlesPerDetectionBinHistogram
    if not sum(map(len, by_type)):
        return _by_unit(information, types, block, within)
    for histogram, (_, energies, bins, elements), shares in zip(by_type, types, within, strict=True):
        sharing = elements if information.singlesHistogramLevel == "module" else 1
        counts.append(np.repeat(histogram.reshape(bins // energies // sharing, -1) @ shares / sharing, sharing))
    return np.concatenate(counts)


def _by_module(types: Array, tables: list[list[Any]]) -> Array:
    """Factors a whose products aᵢ aⱼ stand for the live fractions of pairs of modules: exactly, if those are even."""
    counts = types[:, 2] // types[:, 1] // types[:, 3]
    starts, sums, known = np.cumsum(counts) - counts, np.zeros(counts.sum()), np.zeros(counts.sum())
    for a, b, table in ((a, b, each) for a, row in enumerate(tables) for b, each in enumerate(row)):
        rows = table[0] if isinstance(table, list) and len(table) == 1 else table  # from 0.10 on, a list of one matrix
        if len(rows) == 1 and len(rows[0]) == 1:
            rows = np.full((counts[a], counts[b]), rows[0][0])
        for module, row in enumerate(map(np.ravel, rows), starts[a]):
            partners = starts[b] + np.flatnonzero(row > 0)
            sums[partners], known[partners] = sums[partners] + row[row > 0], known[partners] + 1
            sums[module], known[module] = sums[module] + row[row > 0].sum(), known[module] + len(partners)
    return (sums + (known == 0)) / known.clip(1) / np.sqrt(sums.sum() / known.sum() if known.any() else 1)


def _live_by_detector(information: Any, block: Any) -> Array:
    """All zero for a block that only holds a place."""
    types, given = petsird_header.module_types(information), block.aliveTimeFractions
    singles = given.singlesAliveTimeFractions or [[]] * len(types)
    live = [
        np.reshape(values, (bins // energies, energies)).mean(1) if len(values) else np.ones(bins // energies)
        for values, (_, energies, bins, _) in zip(singles, types, strict=True)
    ]
    named = vars(given)
    pairs = named.get("modulePairAliveTimeFractions") or named.get("moduleCoincidenceAliveTimeFractions") or []
    fractions = np.concatenate(live) * _by_module(types, pairs)[petsird_header.modules_of(types)[0]]
    if not fractions.any():
        return fractions
    if not 0 <= fractions.min() <= fractions.max() < 1.5 or np.median(fractions) < LEAST_LIVE:
        raise ValueError("these are no fractions")
    return fractions.clip(LEAST_LIVE)


@dataclass(frozen=True, eq=False)
class Rates:
    """`blocks` are rows of the file's index, with times on the scan's clock. They are read only when needed."""

    path: Path
    schema: Schema
    information: Any
    blocks: Array

    def _read(self, block: Any, by_detector: Any, name: str) -> Array:
        try:
            return by_detector(self.information, self.schema.read_block(self.path, block))
        except (ValueError, IndexError, AttributeError, TypeError) as error:
            raise InputError(f"{self.path}: its {name} are impossible, or do not match its detectors") from error

    def _filled(self, name: str) -> Array:
        """An empty list is one byte, and these blocks hold no more than two."""
        blocks = self.schema.blocks_of(self.blocks, name)
        return blocks[(blocks["stop_ms"] > blocks["start_ms"]) & (blocks["stop"] - blocks["content"] > 2)]

    def singles(self) -> Singles | None:
        def cps(row: int) -> Array:
            counts = self._read(blocks[row], _singles_by_detector, "singles histograms")
            return counts * (1000 / (blocks[row]["stop_ms"] - blocks[row]["start_ms"]))

        blocks = self._filled(SINGLES)
        return Singles((blocks["start_ms"] + blocks["stop_ms"]) / 2000, cps) if len(blocks) else None

    def live_fractions(self, times_s: Array) -> Array | None:
        """Each detector's, for a window whose prompts the times each stand for an equal share of.

        Prompts at a live fraction f stand for 1 / f² as many, so the result is the mean of that to the power −½.
        """
        if not len(blocks := self._filled(DEAD_TIME)):
            return None
        rows = np.searchsorted(blocks["stop_ms"], 1000 * times_s, "right").clip(max=len(blocks) - 1)
        rows, shares = np.unique(rows, return_counts=True)
        live = np.array([self._read(block, _live_by_detector, "dead-time fractions") for block in blocks[rows]])
        if not (given := live.any(1)).any():
            return None
        return np.average(live[given] ** -2.0, axis=0, weights=shares[given]) ** -0.5
