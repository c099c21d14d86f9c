"""Pose from the list-mode data alone, in continuous time."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from scipy import linalg

from petlens.core.compute import Array, each
from petlens.core.errors import InputError
from petlens.core.poses import LEVERS_MM, Poses, translation
from petlens.model.system import SystemModel
from petlens.tracking.alignment import misalignments
from petlens.tracking.doubts import Doubts
from petlens.tracking.learning import TOO_FEW, Learned, learn
from petlens.tracking.smoothing import Offsets, smooth
from petlens.tracking.spans import blocks_between, burst_edges_s, tick_edges_s
from petlens.tracking.template import Template
from petlens.tracking.ticks import follow
from petlens.tracking.timing import moment_table

MAX_MISFIT = 0.3  # a burst whose counts differ from the template's by more is not of the same rigid head
MOVED_MM = 0.3  # a root mean square. A head that keeps closer than this to one place gives the model no new error
UNTRACKED_MM = 2.0  # the least error of a time that was not tracked
STILL_CHI2 = 0.5  # per parameter. Taking a path with less for none widens its error by a fifth at most
CLEAR_SIGMAS = 4.0  # standard errors: a path that strays this far has moved, however briefly
UNFIXED_ERRORS = np.array([100.0] * 3 + [np.pi / np.sqrt(3)] * 3)  # anywhere in view; any angle


@dataclass(frozen=True, eq=False)
class Track:
    """Poses as they were measured, before smoothing, about `centre_mm` and from an arbitrary reference.

    Beside their own noise they have the `offsets` of the phases, and the model's errors: (rows, 6, 6) `systematic`
    covariances, which averaging over time does not reduce. The parameters numbered in `unfixed` are those that the
    object's shape cannot fix: they are zero, with errors as wide as their range.
    """

    measured: Poses
    offsets: Offsets
    systematic: Array
    centre_mm: Array
    unfixed: list[int]

    def in_scanner(self, poses: Poses) -> Poses:
        return poses.composed(translation(self.centre_mm), translation(-self.centre_mm))

    def about_centre(self, poses: Poses) -> Poses:
        return poses.composed(translation(-self.centre_mm), translation(self.centre_mm))

    def smoothed(self) -> Poses:
        """The path, about the centre. Where the head was not tracked, it may have been anywhere it has been."""
        path = smooth(self.measured, self.offsets)
        assert path.covariance is not None and path.tracked is not None
        unknown = np.maximum(path.parameters.var(0), (UNTRACKED_MM / LEVERS_MM) ** 2)
        covariance = path.covariance + np.where(path.tracked[:, None, None], self.systematic, np.diag(unknown))
        path.parameters[:, self.unfixed] = 0
        path = replace(path, covariance=_unfixed(covariance, self.unfixed))
        if _is_still(path, self.unfixed):
            return replace(path, parameters=np.tile(path.parameters.mean(0), (len(path), 1)))
        return path


def _is_still(path: Poses, unfixed: list[int]) -> bool:
    """Whether the path departs from one place by much less than its errors overall, and nowhere clearly."""
    assert path.standard_errors is not None and path.tracked is not None
    parameters, errors = path.parameters[path.tracked], path.standard_errors[path.tracked]
    scaled = (parameters - np.average(parameters, 0, errors**-2)) / errors
    return bool((scaled**2).sum(1).mean() <= STILL_CHI2 * (6 - len(unfixed)) and np.abs(scaled).max() < CLEAR_SIGMAS)


def _unfixed(covariance: Array, unfixed: list[int]) -> Array:
    free = np.isin(np.arange(6), unfixed)
    return covariance * np.outer(~free, ~free) + np.diag(free * UNFIXED_ERRORS**2)


@dataclass(frozen=True, eq=False)
class _Judged:
    """By burst: the `mixing` of the phases, whether it is of the same rigid head, and the model's errors.

    `passing` multiplies a burst's variance, and `lasting` is a covariance. `trends` has a slow course in each phase,
    and `trend_covariances` those of the false motion that follows each.
    """

    mixing: Array
    rigid: Array
    passing: Array
    lasting: Array
    trends: Array
    trend_covariances: list[Array]

    @classmethod
    def of(cls, learned: Learned) -> "_Judged":
        rows, misfits, poses = learned.matched.rows, learned.matched.misfits, learned.matched.poses
        assert poses.covariance is not None
        firsts = np.unique(learned.phase[rows], return_index=True)[1]
        mixing = np.eye(len(learned.templates))[learned.phase]
        mixing[rows] = misfits.mixing(firsts)
        misfits = misfits.less(mixing[rows] @ misfits.patterns(firsts))
        if not (rigid := np.isin(np.arange(len(poses)), rows[misfits.sizes < MAX_MISFIT])).any():
            raise InputError("the counts do not behave as those of one rigid head, so it could not be tracked")
        doubts, (passing, lasting) = Doubts.of(misfits, learned.bins.controls), np.zeros((2, len(poses)))
        passing[rows], lasting[rows] = doubts.by_burst()
        away_mm = (learned.rough.parameters[rows] - learned.rough.parameters[rows].mean(0)) * LEVERS_MM
        ways, sizes, _ = np.linalg.svd(away_mm, full_matrices=False)
        if (moved := sizes > MOVED_MM * np.sqrt(len(rows))).any():  # errors that follow the head's place
            lasting[rows] += doubts.along(ways[:, moved]) * (ways[:, moved] ** 2).sum(1)
        trends, covariances = 0 * mixing, []
        for number, own in enumerate(np.split(rows, firsts[1:])):
            trends[own, number] = (line := np.arange(len(own)) - (len(own) - 1) / 2) / (np.linalg.norm(line) + 1e-9)
            covariances.append(doubts.along(trends[rows, number, None]) * poses.covariance[own].mean(0))
        return cls(mixing, rigid, 1 + passing, lasting[:, None, None] * poses.covariance, trends, covariances)


def _as_seen(timed: bool, pair: list[Template]) -> tuple[Array, Array | None]:
    """A phase's counts along each line and, with time of flight, their moments."""
    one, other = pair
    moments = moment_table(one, one.estimate) + moment_table(other, other.estimate) if timed else None
    return one.sharp() + other.sharp(), moments


def track_spans(model: SystemModel, bursts_s: Array, bursts: list[Array], edges_s: Array, spans: list[Array]) -> Track:
    """The poses in some spans of blocks, by templates learned from some bursts. A burst's edges are also spans'."""
    learned, middles_s = learn(model, bursts_s, bursts), (edges_s[1:] + edges_s[:-1]) / 2
    judged, burst, pairs = _Judged.of(learned), np.searchsorted(bursts_s, middles_s, "right") - 1, learned.templates
    guesses = Poses(edges_s[:-1], np.diff(edges_s), learned.rough.at(middles_s), None, judged.rigid[burst])
    mixing, trends = (
        np.column_stack([np.interp(middles_s, learned.rough.middle_s, column) for column in courses.T])
        for courses in (judged.mixing, judged.trends)
    )
    # Time of flight comes in only now, so that the templates stay those of the counts.
    bins, parts = replace(learned.bins, timed=model.scanner.tof_fwhm_ps is not None), []
    offsets, uncertainty = misalignments(pairs)
    seen = each(partial(_as_seen, bins.timed), pairs)
    # One list serves all, or what a poor template holds at zero would pass for a precise measurement.
    richest = max(pairs, key=lambda pair: pair[0].counts + pair[1].counts)
    unfixed = sorted({*richest[0].unfixed, *richest[1].unfixed})
    for template in chain(*pairs):
        template.unfixed = unfixed
    for number, pair in enumerate(pairs):
        rows = np.flatnonzero(learned.phase[burst] == number)
        found, apparent = follow(
            bins, pair, learned.fold[burst[rows]], [spans[row] for row in rows], guesses[rows], seen
        )
        false = np.einsum("rp,rpi->ri", mixing[rows], apparent + offsets)
        parts.append(replace(found, parameters=found.parameters - false))
    measured = Poses.joined(parts)
    assert measured.covariance is not None and measured.tracked is not None
    if not measured.tracked.any():
        raise InputError(TOO_FEW)
    measured.parameters[:, unfixed] = 0
    return Track(
        replace(measured, covariance=_unfixed(measured.covariance * judged.passing[burst, None, None], unfixed)),
        Offsets(np.hstack([mixing, trends]), linalg.block_diag(uncertainty, *judged.trend_covariances)),
        judged.lasting[burst],
        bins.lines.centre_mm,
        unfixed,
    )


def track(model: SystemModel) -> Track:
    """The pose in every tick. Of the model, only what stays still is used: the templates stand for the head."""
    bursts_s = burst_edges_s(model, ticks_s := tick_edges_s(model))
    return track_spans(model, bursts_s, blocks_between(model, bursts_s), ticks_s, blocks_between(model, ticks_s))
