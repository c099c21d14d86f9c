"""Pose from the list-mode data alone: alternate between the template and every frame's pose, then smooth."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import interpolate, ndimage
from scipy.spatial.distance import cdist

from petlens.core.compute import Array, stream
from petlens.core.errors import InputError
from petlens.core.poses import LEVERS_MM, Poses, to_matrices, translation
from petlens.core.scan import Scan
from petlens.model.system import SystemModel
from petlens.operators.moving import add_moved
from petlens.tracking.bins import Bins
from petlens.tracking.matching import Match, Matcher, Residuals, enough
from petlens.tracking.redistribution import Redistribution, false_motion
from petlens.tracking.sinograms import Frames, centre_of_counts
from petlens.tracking.smoothing import smooth
from petlens.tracking.template import Template
from petlens.tracking.timing import moment_tables

REACHES_MM = np.array([2.0, 1.2, 0.8])  # one pass each
TEMPLATE_PROMPTS = 1.2e8  # passes that only build the template read no more than this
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
    rich = rich[:: len(rich) // 1000 + 1]
    scores = frames.principal_components()[rich]
    distances = cdist(scores, scores)
    count = int(np.clip(len(rich) / 6, 1, 2e7 / frames.totals[rich].mean() + 1))
    nearest = distances[np.sort(distances, axis=1)[:, count - 1].argmin()]
    return np.sort(rich[np.argsort(nearest)[:count]])


def _first_template(bins: Bins, blocks: Array) -> Template:
    """From blocks in which the head is taken as still."""
    trues, randoms = bins.trues(blocks)
    randoms *= float(bins.randoms.sum())
    if not enough(float(trues.sum()), randoms):
        raise InputError("the frames hold too few true counts to track the head: use a longer `frame_s`")
    values = np.stack([trues, bins.gain * (trues.sum() / bins.gain.sum())]).reshape(2, *bins.binning.shape)
    counts, exposure = tables = np.zeros((2, *bins.lines.shape), np.float32)
    add_moved(bins.lines, tables, bins.binning.bundles, np.eye(4), values)
    template = Template(bins.lines, counts, exposure, randoms / float(trues.sum()) + LEAST_BACKGROUND)
    template.fit(counts, exposure)
    return template


@dataclass(eq=False)
class Tracker:
    """The state of the alternation. `calm_mm` is the centre of the counts that the first template was made from."""

    frames: Frames
    bins: Bins
    template: Template
    calm_mm: Array
    matches: dict[int, Match] = field(default_factory=dict)
    guesses: dict[int, Array] = field(default_factory=dict)
    tof_tables: Array | None = None

    @classmethod
    def started(cls, model: SystemModel, frames: Frames) -> "Tracker":
        """With a template from the calmest frames."""
        calm = np.concatenate([model.scan.blocks(*frames.edges_s[row : row + 2]) for row in _calm_frames(frames)])
        bins = Bins.around(model, calm_mm := centre_of_counts(model.scan, calm))
        return cls(frames, bins, _first_template(bins, calm), calm_mm)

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

    def match_period(self, period: Array, reach_mm: float) -> tuple[dict[int, Match], Residuals]:
        """Fit a run of frames, each from its last pose or its neighbour's, or else from its centre of counts."""
        matcher, matches, last = Matcher(self.bins, self.template, reach_mm, self.tof_tables), {}, None
        for frame in period.tolist():
            if not self.frames.filled[frame]:
                continue
            guess = self.guesses.get(frame, last)
            match = None if guess is None else matcher.match(self.blocks(frame), guess)
            if match := match or matcher.match(self.blocks(frame), self._afresh(frame)):
                matches[frame], last = match, match.pose
        return matches, matcher.finish()

    def refine(self, periods: list[Array], reach_mm: float) -> None:
        """One round of the alternation: the poses, then the hardware's shadow and the template."""
        total, self.matches = Residuals(self.bins, self.template), {}
        for matches, residuals in stream(
            lambda period: self.match_period(period, reach_mm), periods, "Learning the head"
        ):
            self.matches |= matches
            total.add(residuals)
        poses = self.poses()
        assert poses.covariance is not None and poses.tracked is not None
        rough = smooth(poses.parameters, poses.covariance, poses.tracked, sweeps=25)[0]
        smoothed = translation(self.centre_mm) @ to_matrices(rough)
        self.guesses = {frame: smoothed[frame] for frame in self.matches}
        self.bins = self.bins.with_shadow(*total.still)
        residual, exposure = total.moving
        self.template.fit(residual + exposure * self.template.tables[0], exposure)

    def finish(self, periods: list[Array], reach_mm: float) -> Array:
        """Match every frame, and return the false motion in each."""
        count, self.matches = len(self.frames.counts), {}
        if self.scan.scanner.tof_fwhm_ps is not None:  # only now, so that the template stays that of the counts
            self.tof_tables = moment_tables(self.template)
        redistribution = Redistribution(self.template) if len(periods) > 2 else None

        def work(period: Array) -> tuple[dict[int, Match], tuple[Array, Array] | None]:
            matches, residuals = self.match_period(period, reach_mm)
            return matches, redistribution.measure(residuals) if redistribution and matches else None

        middles, measured = [], []
        for matches, measure in stream(work, periods, "Tracking"):
            self.matches |= matches
            if measure is not None:
                middles.append(np.average(list(matches), weights=self.frames.totals[list(matches)]))
                measured.append(measure)
        if len(measured) < 3:
            return np.zeros((count, 6))
        information = np.linalg.inv([match.covariance for match in self.matches.values()]).sum(0)
        line = interpolate.make_interp_spline(middles, false_motion(measured, information), k=1)
        return line(np.clip(np.arange(count), min(self.matches), max(self.matches)))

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


def track(model: SystemModel, frames: Frames) -> Track:
    """Each frame's pose. Of the model, only what stays still is used: the template stands for the head."""
    scan, tracker = model.scan, Tracker.started(model, frames)
    count = len(frames.counts)
    periods = np.array_split(np.arange(count), int(np.clip(count // PERIOD_FRAMES, 1, MAX_PERIODS)))
    every = int(np.ceil(scan.prompts.sum(dtype=np.int64) / TEMPLATE_PROMPTS))
    reaches_mm = REACHES_MM * np.clip(count / 100, 0.15, 1)  # a frame that is much of its template must settle closely
    for reach_mm in reaches_mm[:-1]:
        tracker.refine([period[: len(period) // every + 1] for period in periods], reach_mm)
    false = tracker.finish(periods, reaches_mm[-1])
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
