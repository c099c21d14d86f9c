"""Pose from the list-mode data alone: alternate between the template and every frame's pose, then smooth."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TypeVar

import numpy as np
from scipy import interpolate, ndimage
from scipy.spatial.distance import cdist

from petlens.core.compute import Array, stream
from petlens.core.errors import InputError
from petlens.core.poses import LEVERS_MM, Poses, to_matrices, translation
from petlens.core.scan import Scan
from petlens.model.system import SystemModel
from petlens.operators.backend import backend
from petlens.operators.crossings import Crossings
from petlens.tracking.anchor import Anchor, Residuals
from petlens.tracking.bins import Bins
from petlens.tracking.matching import Match, Matcher, enough
from petlens.tracking.redistribution import Redistribution, false_motion
from petlens.tracking.sinograms import COMPONENTS, Frames, centre_of_counts, principal_scores
from petlens.tracking.smoothing import smooth
from petlens.tracking.template import Template
from petlens.tracking.timing import moment_tables

Digest = TypeVar("Digest")

REACHES_MM = np.array([2.0, 1.0, 0.7])  # one pass each
TEMPLATE_PROMPTS, TEMPLATE_PERIODS = (3e7, 1e8), 24  # the passes that only build the template read no more than this
POOLED_PROMPTS, FEWEST_POOLS = 8e4, 100  # they join sparse frames, until each fixes a pose to about 0.5 mm
LOOK_AHEAD = 40  # frames, whose guesses choose the place of an anchor
PERIOD_FRAMES, MAX_PERIODS = 15, 120  # a period is one task, and one sample of how the uptake changes
LEAST_BACKGROUND = 0.05  # of the trues, in the template's weights, so that a scan with no randoms has some
MAX_MISFIT = 0.3  # a frame whose counts differ from the template's by more is not of the same rigid head
UNTRACKED_MM = 2.0  # the least error of a frame that was not tracked
# Set so that the 95% intervals cover on simulated scans: χ² beyond noise that doubles a frame's variance; the share of
# the false motion that may be left; and the error per mm that the head lies from the template.
SURPRISE, FALSE_LEFT, ERROR_PER_MM = 10.0, 0.15, 0.003
UNFIXED_ERRORS = np.array([100.0] * 3 + [np.pi / np.sqrt(3)] * 3)  # anywhere in view; any angle
UNRESOLVED = 0.025  # of a frame's own variance: tremor this far under the noise cannot be told from rest


@dataclass(frozen=True, eq=False)
class Track:
    """Each frame's own measurement, before smoothing, as a pose about `centre_mm` from an arbitrary reference.

    `systematic` is (frames, 6): variances that averaging over time does not reduce. The parameters numbered in
    `unfixed` are those that the object's shape cannot fix: they are zero, with errors as wide as their range.
    """

    measured: Poses
    systematic: Array
    centre_mm: Array
    unfixed: list[int]

    def in_scanner(self, poses: Poses) -> Poses:
        return poses.composed(translation(self.centre_mm), translation(-self.centre_mm))

    def about_centre(self, poses: Poses) -> Poses:
        return poses.composed(translation(-self.centre_mm), translation(self.centre_mm))

    def smoothed(self) -> Poses:
        """The result, about the isocentre. A frame that was not tracked may have been anywhere the head has been."""
        poses = self.measured
        assert poses.covariance is not None and poses.tracked is not None
        parameters, covariance = smooth(poses.parameters, poses.covariance, poses.tracked)
        unknown = np.maximum(parameters.var(0), (UNTRACKED_MM / LEVERS_MM) ** 2)
        unknown[self.unfixed] = UNFIXED_ERRORS[self.unfixed] ** 2
        covariance += np.where(poses.tracked[:, None], self.systematic, unknown)[:, None] * np.eye(6)
        covariance += UNRESOLVED * poses.covariance * poses.tracked[:, None, None]
        return self.in_scanner(replace(poses, parameters=parameters, covariance=covariance))


def _calm_frames(frames: Frames) -> Array:
    """The sixth of the scan, by counts, whose frames are most alike: the head is in one place in them."""
    rich = np.flatnonzero(frames.totals >= 0.5 * np.median(frames.totals[frames.filled]))
    rich = rich[:: len(rich) // 600 + 1]
    scores = principal_scores(frames.stabilised(rich), COMPONENTS)
    distances = cdist(scores, scores)
    count = int(np.clip(len(rich) / 6, 1, 2e7 / frames.totals[rich].mean() + 1))
    nearest = distances[np.sort(distances, axis=1)[:, count - 1].argmin()]
    return np.sort(rich[np.argsort(nearest)[:count]])


def _first_template(bins: Bins, blocks: Array) -> Template:
    """From blocks in which the head is taken as still."""
    randoms, device = bins.model.randoms_in(blocks), backend()
    trues = bins.binning.histogram(bins.model.scan, blocks) - np.float32(randoms) * bins.randoms
    if not enough(float(trues.sum()), randoms := randoms * bins.random_share):
        raise InputError("the frames hold too few true counts to track the head: use a longer `frame_s`")
    values = np.stack([trues, bins.gain * (trues.sum() / bins.gain.sum())], -1).reshape(*bins.binning.shape, 2)
    device.add_planes(tables := Residuals(bins).moving, Crossings.of(bins.lines, bins.binning.bundles), values)
    counts, exposure = np.moveaxis(device.get(tables), -1, 0).copy()
    template = Template(bins.lines, counts, exposure, randoms / float(trues.sum()) + LEAST_BACKGROUND)
    template.fit(counts, exposure)
    return template


@dataclass(eq=False)
class Tracker:
    """The state of the alternation. `calm_mm` is the centre of the counts that the first template was made from.

    `matches` and `guesses` are by row of `frames`.
    """

    frames: Frames
    bins: Bins
    template: Template
    calm_mm: Array
    slack: float
    matches: dict[int, Match] = field(default_factory=dict)
    guesses: dict[int, Array] = field(default_factory=dict)

    @classmethod
    def started(cls, model: SystemModel, frames: Frames) -> "Tracker":
        """With a template from the calmest frames."""
        calm = np.concatenate([model.scan.blocks(*frames.edges_s[row : row + 2]) for row in _calm_frames(frames)])
        bins = Bins.around(model, calm_mm := centre_of_counts(model.scan, calm))
        slack = np.clip(len(frames.counts) / FEWEST_POOLS, 0.15, 1)  # a frame that is much of its template must settle
        return cls(frames, bins, _first_template(bins, calm), calm_mm, float(slack))

    @property
    def scan(self) -> Scan:
        return self.bins.model.scan

    @property
    def centre_mm(self) -> Array:
        return self.template.lines.centre_mm

    def blocks(self, frame: int) -> Array:
        return self.scan.blocks(*self.frames.edges_s[frame : frame + 2])

    def _afresh(self, frame: int) -> Array:
        """A guess from the frame alone: the template, shifted to the frame's centre of counts."""
        return translation(self.centre_mm + centre_of_counts(self.scan, self.blocks(frame), 5e4) - self.calm_mm)

    def _match_period(self, period: Array, matcher: Matcher) -> dict[int, Match]:
        """Fit a run of frames, each from its last pose or its neighbour's anchor, or else from its centre of counts."""
        matches: dict[int, Match] = {}
        frames = period[self.frames.filled[period]].tolist()
        for place, frame in enumerate(frames):
            counted, guessed = self.bins.counted(self.blocks(frame)), frames[place : place + LOOK_AHEAD]
            guesses = [self.guesses[each] for each in takewhile(self.guesses.__contains__, guessed)]
            # The anchor stays for a frame with no guess, unless a failed fit led it astray or the template is new.
            if not guesses and matches and not (self.guesses and frames[place - 1] in matches):
                guesses = [matches[max(matches)].pose]
            match = matcher.match(counted, guesses) if guesses or matches else None
            if match := match or matcher.match(counted, [self._afresh(frame)]):
                matches[frame] = match
        return matches

    def _pass(
        self, periods: list[Array], reach_mm: float, digest: Callable[[Residuals], Digest], label: str
    ) -> Iterator[tuple[list[int], Digest]]:
        """Match the frames anew. Yields each period's, with what `digest` makes of its residuals."""
        moments, own, self.matches = moment_tables(self.template) if self.bins.timed else None, threading.local(), {}

        def work(period: Array) -> tuple[dict[int, Match], Digest]:
            if not hasattr(own, "anchor"):  # fresh pages for each period would stall the other threads
                own.anchor = Anchor(self.bins, self.template, moments)
            matcher = Matcher(own.anchor, reach_mm, self.slack)
            return self._match_period(period, matcher), digest(matcher.finish())

        for matches, digested in stream(work, periods, label):
            self.matches |= matches
            if matches:
                yield list(matches), digested

    def refine(self, periods: list[Array], reach_mm: float) -> None:
        """One round of the alternation: the poses, then the hardware's shadow and the template."""
        total = Residuals(self.bins)
        for _, residuals in self._pass(periods, reach_mm, lambda residuals: residuals, "Learning the head"):
            total.add(residuals)
        poses = self.poses()
        assert poses.covariance is not None and poses.tracked is not None
        rough = smooth(poses.parameters, poses.covariance, poses.tracked, sweeps=25)[0]
        smoothed = translation(self.centre_mm) @ to_matrices(rough)
        self.guesses = {frame: smoothed[frame] for frame in self.matches}
        self.bins = self.bins.with_shadow(*np.moveaxis(total.still, -1, 0))
        residual, exposure = np.moveaxis(backend().get(total.moving), -1, 0)
        self.template.fit(residual + exposure * self.template.expected, exposure.copy())

    def split_into(self, frames: Frames) -> None:
        """Go on with frames that the present ones were pooled from. Each starts from the pose of its pool."""
        pools = np.searchsorted(self.frames.edges_s, frames.middle_s) - 1
        self.guesses = {frame: self.guesses[pool] for frame, pool in enumerate(pools.tolist()) if pool in self.guesses}
        self.frames = frames

    def finish(self, periods: list[Array], reach_mm: float) -> Array:
        """Match every frame, and return the false motion in each."""
        count, changes = len(self.frames.counts), Redistribution(self.template) if len(periods) > 2 else None
        # Time of flight comes in only now, so that the template stays that of the counts.
        self.bins = replace(self.bins, timed=self.scan.scanner.tof_fwhm_ps is not None)
        middles, measured, weights = [], [], np.zeros((), np.float32)
        for frames, found in self._pass(periods, reach_mm, lambda each: changes and changes.measure(each), "Tracking"):
            if found:
                middles.append(np.average(frames, weights=self.frames.totals[frames]))
                measured.append(found[:2])
                weights = weights + found[2]
        if changes is None or len(measured) < 3:
            return np.zeros((count, 6))
        (scores, sizes), matches = map(np.array, zip(*measured)), self.matches.values()
        information = np.linalg.inv([match.covariance for match in matches]).sum(0)
        false = false_motion(scores, sizes / sizes.sum(), changes.gram(weights), information)
        frames_used = np.clip(np.arange(count), min(self.matches), max(self.matches))
        return interpolate.make_interp_spline(middles, false, k=1)(frames_used)

    def poses(self, false: Array | None = None) -> Poses:
        """Every frame's pose about `centre_mm`, less the (frames, 6) `false` motion."""
        if not self.matches:
            raise InputError("no frame holds enough true counts to track the head: use a longer `frame_s`")
        edges_s, rows = self.frames.edges_s, list(self.matches)
        count = len(edges_s) - 1
        anchors, covariance = np.tile(translation(self.centre_mm), (count, 1, 1)), np.tile(np.eye(6), (count, 1, 1))
        anchors[rows] = [match.pose for match in self.matches.values()]
        covariance[rows] = [match.covariance for match in self.matches.values()]
        small = np.zeros((count, 6)) if false is None else -false
        steps = Poses(edges_s[:-1], np.diff(edges_s), small, covariance, np.isin(np.arange(count), rows))
        return steps.composed(translation(-self.centre_mm) @ anchors, np.eye(4))


def _misfit(matches: list[Match]) -> tuple[Array, Array]:
    """For each frame, the relative misfit beyond noise, and the χ² beyond noise that its neighbours do not share."""
    residual, expected, variance = np.moveaxis(np.array([match.cells for match in matches]), 1, 0)
    used = variance > 3
    variance, cells = np.maximum(variance, 3), used.sum(1)
    margin = cells + 4 * np.sqrt(2 * cells)
    excess = (used * residual**2 / variance).sum(1) - margin
    misfit = np.sqrt(np.maximum(excess, 0) / ((used * expected**2 / variance).sum(1) + 1e-9))
    shared = ndimage.median_filter(residual / variance, (9, 1), mode="mirror") * variance
    return misfit, np.maximum((used * (residual - shared) ** 2 / variance).sum(1) - 1.2 * margin, 0)


def _periods(count: int, most: int) -> list[Array]:
    return np.array_split(np.arange(count), int(np.clip(count // PERIOD_FRAMES, 1, most)))


def track(model: SystemModel, frames: Frames) -> Track:
    """Each frame's pose. Of the model, only what stays still is used: the template stands for the head."""
    pools = frames.pooled(min(POOLED_PROMPTS, frames.totals.sum() / FEWEST_POOLS))
    tracker, count = Tracker.started(model, pools), len(frames.counts)
    for reach_mm, prompts in zip(REACHES_MM, TEMPLATE_PROMPTS):
        share = min(prompts / pools.totals.sum(), 1)
        periods = _periods(len(pools.counts), TEMPLATE_PERIODS)
        tracker.refine([period[: math.ceil(len(period) * share)] for period in periods], reach_mm)
    tracker.split_into(frames)
    firsts = [pools.edges_s[period[0]] for period in _periods(len(pools.counts), MAX_PERIODS)]
    false = tracker.finish(np.split(np.arange(count), np.searchsorted(frames.edges_s, firsts[1:])), REACHES_MM[-1])
    poses = tracker.poses(false)
    assert poses.covariance is not None and poses.tracked is not None
    misfit, surprise = np.zeros((2, count))
    misfit[poses.tracked], surprise[poses.tracked] = _misfit(
        [tracker.matches[frame] for frame in sorted(tracker.matches)]
    )
    tracked = poses.tracked & (misfit < MAX_MISFIT)
    if not tracked.any():
        raise InputError("the counts do not behave as those of one rigid head, so no frame could be tracked")
    template_noise = 2 * frames.totals / frames.totals.sum()
    widened = poses.covariance * (1 + template_noise + surprise / SURPRISE)[:, None, None]
    measured = replace(poses, covariance=widened, tracked=tracked)
    away_mm = np.linalg.norm(poses.parameters * LEVERS_MM, axis=1)
    systematic = (FALSE_LEFT * false) ** 2 + (np.hypot(misfit, ERROR_PER_MM * away_mm)[:, None] / LEVERS_MM) ** 2
    unfixed = tracker.template.unfixed
    measured.parameters[:, unfixed], systematic[:, unfixed] = 0, UNFIXED_ERRORS[unfixed] ** 2
    return Track(measured, systematic, tracker.centre_mm, unfixed)
