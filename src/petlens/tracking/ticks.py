"""The pose in every tick: one step of Fisher scoring from an anchor that lies near it."""

from dataclasses import replace

import numpy as np

from petlens.core.compute import Array, each
from petlens.core.poses import SURFACE_MM, Poses, to_matrices, translation
from petlens.tracking.anchor import Anchors
from petlens.tracking.bins import Bins
from petlens.tracking.matching import calibrate, shared_anchors
from petlens.tracking.smoothing import smooth
from petlens.tracking.template import Template

REACH_MM = 0.9  # the counts respond to a step this long almost in proportion
FAR_MM = 4.0  # after a step this long, the head may be much further
MOST_ROUNDS = 7  # follow a jump of 4 cm
BATCH_PROMPTS = 4e5  # are scored at a time
LEAST_TRUES = 0.05  # for each random, in the weights of an anchor that serves next to none


def _measure(anchors: Anchors, spans: list[Array], guesses: Poses) -> tuple[Poses, Array]:
    """The poses in some spans of blocks, and the (spans, 6) anchors that they were measured from."""
    bins, count = anchors.bins, len(spans)
    prompts, used = np.array([bins.model.scan.prompts_in(blocks) for blocks in spans]), np.zeros((count, 6))
    steps, covariance, known = np.zeros((count, 6)), np.zeros((count, 6, 6)), np.zeros(count, bool)

    def work(task: tuple[Array, Array]) -> None:
        (pose, served), anchor = task, anchors.own
        used[served], randoms = pose, bins.model.randoms_in(np.concatenate([spans[row] for row in served]))
        trues = max(prompts[served].sum() - randoms, LEAST_TRUES * randoms + 1)
        anchor.place(translation(bins.lines.centre_mm) @ to_matrices(pose), trues, randoms)
        for batch in np.split(served, np.flatnonzero(np.diff(prompts[served].cumsum() // BATCH_PROMPTS)) + 1):
            steps[batch], covariance[batch], solutions = anchor.steps(bins.counted([spans[row] for row in batch]))
            known[batch] = solutions[:, 0] > 0

    each(work, shared_anchors(guesses.parameters, prompts, REACH_MM), "Tracking")
    found = Poses(guesses.onset_s, guesses.duration_s, steps, covariance, known)
    return found.composed(to_matrices(used), np.eye(4)), used


def follow(
    bins: Bins,
    pair: list[Template],
    fold: Array,
    spans: list[Array],
    guesses: Poses,
    seen: list[tuple[Array, Array | None]],
) -> tuple[Poses, Array]:
    """The pose in each span of one phase, about the template's centre, against the template of the other `fold`.

    Where a guess proves far out, the span is measured again. Those whose guess is not `tracked` are left out. Also
    returns (spans, phases, 6): the motion that what is `seen` of each phase would be mistaken for.
    """
    assert guesses.tracked is not None
    usable, count, anchors = guesses.tracked, len(spans), [Anchors(bins, template) for template in pair[::-1]]
    parameters, covariance, known = guesses.parameters.copy(), np.tile(np.eye(6), (count, 1, 1)), np.zeros(count, bool)
    measured, used = replace(guesses, parameters=parameters, covariance=covariance, tracked=known), parameters.copy()
    rows = np.flatnonzero(fold == (larger := np.bincount(fold).argmax()))
    calibrate(anchors[larger], [spans[row] for row in rows], parameters[rows])
    anchors[1 - larger].correction, wanted, last = anchors[larger].correction, usable, False
    for _ in range(MOST_ROUNDS):
        for number in np.unique(fold[wanted]):
            rows = np.flatnonzero(wanted & (fold == number))
            found, used[rows] = _measure(anchors[number], [spans[row] for row in rows], guesses[rows])
            parameters[rows], covariance[rows], known[rows] = found.parameters, found.covariance, found.tracked
        if last or not known.any():
            break
        guesses = smooth(measured, rounds=0)
        away_mm = np.linalg.norm((guesses.parameters - used) * SURFACE_MM, axis=1) * usable
        wanted, last = away_mm > 2 * REACH_MM, away_mm.max() < FAR_MM
    return measured, np.array([own.apparent(np.median(used, axis=0), seen) for own in anchors])[fold]
