"""The head's templates, learned from bursts of events.

Events are drawn to their own noise in a template, which would hide a third of any small turn. So the bursts are dealt
into two *folds*, each fold makes a template, and each is later measured against the other's.
"""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from petlens.core.compute import Array, each, progress, stream
from petlens.core.errors import InputError
from petlens.core.poses import Poses, about, clustered, displacement_mm, spread_mm, to_matrices, translation
from petlens.core.scan import Scan
from petlens.model.system import SystemModel
from petlens.operators.backend import backend
from petlens.operators.crossings import Crossings
from petlens.operators.moving import as_sinogram
from petlens.tracking.anchor import Anchors, Residuals
from petlens.tracking.bins import Bins
from petlens.tracking.matching import MIN_TRUES, POINTS_MM, Match, Matcher, enough, shared_anchors
from petlens.tracking.phases import Misfits
from petlens.tracking.sinograms import COMPONENTS, centre_of_counts, coarse_binning, principal_scores, stabilised
from petlens.tracking.smoothing import smooth
from petlens.tracking.spans import middle_of
from petlens.tracking.template import Template

REACH_MM = 2.0  # a longer step is taken again from a new anchor
PHASE_REACH_MM = 1.5  # bursts this near one pose enter a phase's template together, which widens it by a tenth
SEARCH_PROMPTS, PHASES_PROMPTS = 3e7, 8e7  # are read for one pair of templates, and for several. More gain little
FEWEST_READ = 3e4  # prompts of a burst, to fix its pose to about 1 mm
CALM_PROMPTS, CALM_BURSTS = 6e6, 300  # the most in the first template, and the most bursts to choose them from
RUNS = 6  # of bursts in a scan or a phase, which go to the two folds in turn
JUMP_MM = 5.0  # a burst that may hold so long a move misfits for that reason, so it says nothing of the tracer
SHADOW_POSES = 4  # stand for all, in the small share of the shadow that depends on them
TOO_FEW = "the scan holds too few true counts to track the head"


def _calm_blocks(model: SystemModel, bursts: list[Array], searched: list[Array]) -> Array:
    """Those of the sixth of the bursts that are most alike: the head is in one place in them."""
    scan, rows = model.scan, np.flatnonzero([model.scan.prompts_in(blocks) for blocks in searched])
    rows = rows[:: len(rows) // CALM_BURSTS + 1]
    binning = coarse_binning(scan, centre_of_counts(scan, scan.blocks()))
    counts = np.array(each(partial(binning.histogram, scan), [searched[row] for row in rows]))
    distances = cdist(scores := principal_scores(stabilised(counts), COMPONENTS), scores)
    size = np.mean([scan.prompts_in(bursts[row]) for row in rows])
    count = int(np.clip(len(rows) / 6, 1, CALM_PROMPTS / size + 1))
    nearest = distances[np.sort(distances, axis=1)[:, count - 1].argmin()]
    return np.concatenate([bursts[row] for row in np.sort(rows[np.argsort(nearest)[:count]])])


def _tables(bins: Bins, lots: list[tuple[Array, Array]]) -> tuple[Array, Array, float] | None:
    """From some lots of blocks, each with the head's pose: the trues and their exposure in the template's frame.

    Also returns the randoms for each true. None if the trues are too few.
    """
    device, model, tables, randoms = backend(), bins.model, Residuals(bins).moving, 0.0
    for pose, blocks in lots:
        randoms += (own := model.randoms_in(blocks)) * bins.random_share
        trues = bins.binning.histogram(model.scan, blocks) - np.float32(own) * bins.randoms
        values = np.stack([trues, bins.gain * (max(trues.sum(), 1) / bins.gain.sum())], -1)
        to_head = np.linalg.inv(about(to_matrices(pose), bins.lines.centre_mm))
        at = Crossings.of(bins.lines, bins.binning.bundles, to_head[None])
        device.add_planes(tables, at, values.reshape(*bins.binning.shape, 2))
    counts, exposure = np.moveaxis(device.get(tables), -1, 0).copy()
    return (counts, exposure, randoms / total) if enough(total := float(counts.sum()), randoms) else None


def _counts(template: Template, residuals: Residuals) -> tuple[Array, Array]:
    """The counts and the exposure in the head's frame."""
    residual, exposure = np.moveaxis(backend().get(residuals.moving), -1, 0)
    return residual + exposure * template.expected, exposure.copy()


@dataclass(frozen=True, eq=False)
class Matched:
    """The bursts' `poses` about the template's centre, and the `misfits` of those that are `tracked`."""

    poses: Poses
    misfits: Misfits

    @classmethod
    def of(cls, edges_s: Array, matches: dict[int, Match], centre_mm: Array) -> "Matched":
        if not matches:
            raise InputError(TOO_FEW)
        rows, count = sorted(matches), len(edges_s) - 1
        found, covariance = np.tile(translation(centre_mm), (count, 1, 1)), np.tile(np.eye(6), (count, 1, 1))
        found[rows], covariance[rows] = [matches[n].pose for n in rows], [matches[n].covariance for n in rows]
        still = Poses(edges_s[:-1], np.diff(edges_s), np.zeros((count, 6)), covariance, np.isin(np.arange(count), rows))
        steps_mm = np.pad(displacement_mm(found[rows[1:]], found[rows[:-1]], POINTS_MM), 1)
        steady = np.maximum(steps_mm[1:], steps_mm[:-1]) < JUMP_MM + 3 * spread_mm(covariance[rows])
        residuals, expected, variances = np.moveaxis(np.array([matches[n].cells for n in rows]), 1, 0)
        misfits = Misfits(residuals * steady[:, None], expected * steady[:, None], variances)
        return cls(still.composed(translation(-centre_mm) @ found, np.eye(4)), misfits)

    @property
    def rows(self) -> Array:
        assert self.poses.tracked is not None
        return np.flatnonzero(self.poses.tracked)


@dataclass(frozen=True, eq=False)
class Learned:
    """`templates` has a pair for each phase. A burst went into the one at its `phase` and `fold`.

    `rough` is the bursts' poses, smoothed.
    """

    bins: Bins
    templates: list[list[Template]]
    phase: Array
    fold: Array
    matched: Matched
    rough: Poses


def _read(scan: Scan, bursts: list[Array], prompts: float) -> list[Array]:
    """The middle of each burst, to about so many prompts in all."""
    sizes = np.array([scan.prompts_in(blocks) + 1 for blocks in bursts])
    return list(map(partial(middle_of, scan), bursts, np.maximum(prompts / sizes.sum(), FEWEST_READ / sizes)))


def _runs(count: int) -> list[Array]:
    return np.array_split(np.arange(count), min(RUNS, count))


def _folds(count: int) -> Array:
    return np.concatenate([np.full(len(run), number % 2) for number, run in enumerate(_runs(count))])


def _fitted(start: Template, totals: list[Residuals]) -> list[Template]:
    """One from each sum of residuals under `start`, which itself stands in if there are too few counts."""

    def fitted(total: Residuals) -> Template:
        counts, exposure = _counts(start, total)
        if counts.sum() < MIN_TRUES:
            return start
        (template := copy.copy(start)).fit(counts, exposure)
        return template

    return each(fitted, totals)


def _search(anchors: Anchors, bursts: list[Array], calm_mm: Array) -> tuple[dict[int, Match], list[Residuals]]:
    """Follow the head through each run. Returns the matches, and each fold's residuals.

    A burst starts from the anchor of the one before, or else from the template shifted to its centre of counts.
    """
    bins, runs = anchors.bins, _runs(len(bursts))

    def work(run: Array) -> tuple[dict[int, Match], Residuals]:
        matcher = Matcher(anchors.own, REACH_MM)
        matches: dict[int, Match] = {}
        for row in run.tolist():
            counted, match = bins.counted([bursts[row]]), None
            if matches:  # a failed fit has led the anchor astray
                match = matcher.match(counted, None if row - 1 in matches else matches[max(matches)].pose)
            if match is None and len(counted.bins):
                shift_mm = centre_of_counts(bins.model.scan, bursts[row], 5e4) - calm_mm
                match = matcher.match(counted, translation(bins.lines.centre_mm + shift_mm))
            matches |= {row: match} if match else {}
        return matches, matcher.finish()

    matches: dict[int, Match] = {}
    totals = [Residuals(bins), Residuals(bins)]
    for number, (found, residuals) in enumerate(stream(work, runs, "Finding the head")):
        matches |= found
        totals[number % 2].add(residuals)
    return matches, totals


def _with_shadow(bins: Bins, old: Template, new: list[Template], totals: list[Residuals], matched: Matched) -> Bins:
    """Of the residuals under the `old` template, what the `new` ones do not explain is the hardware's."""
    matrices, shares = clustered(matched.poses.parameters[matched.rows], most=SHADOW_POSES)
    to_head = np.linalg.inv(about(matrices, bins.lines.centre_mm))
    at = Crossings.of(bins.lines, bins.binning.bundles, to_head, shares)
    before, after = each(
        lambda table: (as_sinogram(table, at) * bins.gain).reshape(bins.binning.shape).sum(2),
        [old.expected, (new[0].sharp() + new[1].sharp()) / 2],
    )
    residual, expected = np.moveaxis(totals[0].still + totals[1].still, -1, 0)
    return bins.with_shadow(residual - expected * (after - before) / (before + 1e-20), expected)


def _pair_for(bins: Bins, whole: Template, bursts: list[Array], poses: Array) -> list[Template]:
    """The two templates of one phase, from its bursts at their (n, 6) poses.

    That of the `whole` scan stands in if the counts are too few.
    """
    prompts, fold = np.array([bins.model.scan.prompts_in(blocks) for blocks in bursts]), _folds(len(bursts))

    def made(own: Array) -> Template | None:
        places = shared_anchors(poses[own], prompts[own], PHASE_REACH_MM, np.inf) if len(own) else []
        tables = _tables(bins, [(pose, np.concatenate([bursts[row] for row in own[part]])) for pose, part in places])
        return None if tables is None else Template(bins.lines, *tables, whole)

    one, other = each(made, [np.flatnonzero(fold == number) for number in range(2)])
    return [one or other or whole, other or one or whole]


def learn(model: SystemModel, edges_s: Array, bursts: list[Array]) -> Learned:
    """From the blocks between some edges. They are read once, or twice if the tracer's pattern changes."""
    calm = _calm_blocks(model, bursts, searched := _read(model.scan, bursts, SEARCH_PROMPTS))
    bins = Bins.around(model, calm_mm := centre_of_counts(model.scan, calm))
    if (tables := _tables(bins, [(np.zeros(6), calm)])) is None:
        raise InputError(TOO_FEW)
    matches, totals = _search(Anchors(bins, first := Template(bins.lines, *tables)), searched, calm_mm)
    matched, pair = Matched.of(edges_s, matches, bins.lines.centre_mm), _fitted(first, totals)
    bins, rough = _with_shadow(bins, first, pair, totals, matched), smooth(matched.poses, rounds=0)
    phases = np.split(np.arange(len(bursts)), matched.rows[matched.misfits.phases()[1:]])
    phase = np.repeat(np.arange(len(phases)), list(map(len, phases)))
    fold = np.concatenate([_folds(len(rows)) for rows in phases])
    if len(phases) == 1:
        return Learned(bins, [pair], phase, fold, matched, rough)
    read = _read(model.scan, bursts, PHASES_PROMPTS)
    pairs = [
        _pair_for(bins, pair[0], [read[row] for row in rows], rough.parameters[rows])
        for rows in progress(phases, len(phases), "Following the tracer")
    ]
    return Learned(bins, pairs, phase, fold, matched, rough)
