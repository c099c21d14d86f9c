"""The tracker's model, made linear at one pose, and the scores of events under it.

A span's expected counts are gain · efficiency · template(pose⁻¹ line) + randoms. Near the anchor they are linear in
the gain and in six small motions: a basis B, with weights W = 1 / variance. The score BᵀW(prompts − randoms) is a sum
over events of a row that is looked up. So its cost follows the events, and a span of any length has one.
"""

import threading

import numpy as np

from petlens.core.compute import Array, each
from petlens.core.poses import LEVERS_MM, to_matrices, translation
from petlens.operators.backend import backend
from petlens.operators.crossings import Crossings
from petlens.operators.moving import as_sinogram
from petlens.operators.stacks import ADDED_CHANNELS, READ_CHANNELS
from petlens.tracking.bins import Bins, Counted
from petlens.tracking.scoring import (
    TERMS,
    count_cells,
    gram_of,
    score,
    score_moments,
    unexplained,
    whiten,
    whiten_moments,
)
from petlens.tracking.template import Template
from petlens.tracking.timing import moment_tables, pivots_mm, variances_mm2

NOISE_FLOOR = 0.02  # of the mean trues per bin: keeps bins where the template is empty from outweighing the head
HELD = 1e4  # the weight that holds an unfixed parameter at zero, over that of the data on it
GAIN_SIGMAS = 7.0  # the least ratio of a span's trues to their noise, since its motion is divided by them
LEAST_WEIGHT = 0.01  # of a line that is not trusted. It still enters the template
NECK_RADIUS_MM, NECK_RAMP_MM = 45.0, 15.0  # a slanted line dips this far across it; its weight falls over this height
USUAL = np.eye(6) / 1.25  # the correction of a step, until it is measured
PROBE_MM, PROBED_PROMPTS = 0.8, 2e6  # so many events measure the response to such a move to 2%
RESPONSES = (0.6, 2.0)  # a response beyond these is the noise of too few events
SAMPLED = 11  # every so many bins give the level of the counts, which only sets the weights


class Residuals:
    """What bursts leave unexplained, summed in the head's frame and in the scanner's."""

    def __init__(self, bins: Bins) -> None:
        self.moving = backend().zeros((*bins.lines.shape, ADDED_CHANNELS))  # residual counts, exposure
        self.still = np.zeros((*bins.binning.shape[:2], 2))  # residual counts, expected trues

    def add(self, other: "Residuals") -> None:
        backend().add(self.moving, 1, other.moving)
        self.still += other.still


class Anchor:
    """One thread's working space, which `place` sets at a pose. With the `moment_tables`, time of flight is used."""

    def __init__(self, bins: Bins, template: Template, tables: Array, moments: Array | None) -> None:
        self.bins, self.template, self._tables, self._moments, size = bins, template, tables, moments, bins.binning.size
        # √W B, and a row of zeros for prompts outside. `score` loads two rows at a time, so one more lies behind it.
        self._rows = np.zeros((size + 2, READ_CHANNELS), np.float32)[:-1]
        self._used_cell, self.correction = bins.cell_of.copy(), USUAL
        self._timed = np.zeros((0 if moments is None else size + 1, READ_CHANNELS), np.float32)
        self._counts, self._left = np.zeros(size + 1, np.int32), np.empty((*bins.binning.shape, ADDED_CHANNELS), "f4")

    def place(self, pose: Array, trues: float, randoms: float) -> None:
        """`pose` maps the template, about its centre, into the scanner. The counts are those of a typical span."""
        bins, rows, lines, device = self.bins, self._rows[:-1], self.template.lines, backend()
        self.pose, to_head = pose, (translation(lines.centre_mm) @ np.linalg.inv(pose))[None]
        self._crossings = Crossings.of(lines, bins.binning.bundles, to_head)
        self._sums, self._randoms = np.zeros(TERMS), 0.0
        device.read_planes(self._tables, self._crossings, rows.reshape(*bins.binning.shape, -1))
        levels, gains = rows[::SAMPLED, 0].clip(0), bins.gain[::SAMPLED]
        self.gain = trues / (SAMPLED * float(np.dot(levels, gains)) + 1e-20)
        floor = NOISE_FLOOR * trues / (SAMPLED * float(np.dot(levels > 0, gains)) + 1e-20)
        shares = self._trust()
        gram, self._of_randoms = np.zeros((TERMS, TERMS)), np.zeros(TERMS)
        if self._moments is not None:
            timed, self._odd = self._timed[:-1], Crossings.of(lines, bins.binning.bundles, to_head, odd=True)
            device.read_planes(self._moments, self._odd, timed.reshape(*bins.binning.shape, -1))
            per_true, per_random = np.multiply(variances_mm2(bins.model.scanner), (self.gain, randoms))
            self._pivots_mm = pivots = pivots_mm(bins.binning.bundles, lines.centre_mm, pose)
            self._of_randoms[1:] = whiten_moments(
                timed, rows, pivots, bins.gain, bins.randoms, shares, per_true, per_random
            )
            gram[1:, 1:] = gram_of(timed)[1:TERMS, 1:TERMS]
        self._cells = np.zeros((bins.cell_of[-1], READ_CHANNELS), np.float32)  # of B, and of the randoms
        self._of_randoms += whiten(
            rows,
            bins.gain,
            bins.randoms,
            shares,
            (self.gain, floor, randoms),
            bins.cell_of,
            self._used_cell,
            self._cells,
        )
        gram += gram_of(rows)[:TERMS, :TERMS]
        scale = 1 / np.sqrt(np.outer(np.diag(gram), np.diag(gram)) + 1e-60)
        held = np.isin(np.arange(TERMS), np.add(self.template.unfixed, 1))
        self.inverse = np.linalg.inv(gram * scale + np.diag(np.where(held, HELD, 1e-9))) * scale
        self._per_random = self._of_randoms[0] / (gram[0, 0] + 1e-60)  # the gain that one random would be taken for
        self._typical_noise = self.gain + randoms * self._per_random

    def _trust(self) -> Array:
        """For each plane, the root of the weight that it keeps: less near the scanner's ends, and in the neck.

        The neck follows the head only in part.
        """
        bundles, neck_mm = self.bins.binning.bundles, self.pose[2, 3] + self.template.neck_mm
        above_mm = bundles.heights_mm - NECK_RADIUS_MM * np.abs(bundles.plane_slopes) - neck_mm
        weights = np.minimum(0.5 + above_mm / NECK_RAMP_MM, self.bins.within_ends)
        return np.sqrt(weights.clip(LEAST_WEIGHT, 1), dtype=np.float32)

    def steps(self, counted: Counted) -> tuple[Array, Array, Array]:
        """For each span: the small motion before the anchor's pose, its covariance, and the solution that it is from.

        That is the gain, and then the gain times the motions: `inverse` · BᵀW(prompts − randoms). It is zero for a span
        whose trues do not stand clear of their noise. W is a typical span's, so the trues' and the randoms' parts of
        the covariance are each scaled to this one's.
        """
        scores = np.empty((len(counted.ends), TERMS))
        score(counted.bins, counted.ends, self._rows, scores)
        if len(self._timed):
            score_moments(counted.bins, counted.along_mm, counted.ends, self._timed, scores)
        solutions = (scores - np.outer(counted.randoms, self._of_randoms)) @ self.inverse
        noise = (solutions[:, 0].clip(0) + counted.randoms * self._per_random) / self._typical_noise
        clear = solutions[:, 0] > GAIN_SIGMAS * np.sqrt(noise * self.inverse[0, 0])
        gains, solutions = np.where(clear, solutions[:, 0], 1)[:, None], solutions * clear[:, None]
        covariance = self.correction @ self.inverse[1:, 1:] @ self.correction.T
        scales = (noise + ~clear)[:, None] / gains**2
        return solutions[:, 1:] @ self.correction.T / gains, covariance * scales[..., None], solutions

    def apparent(self, seen: tuple[Array, Array | None]) -> Array:
        """The small motion that another template's counts, and their moments if any are used, would be mistaken for."""
        (expected, moments), rows, timed = seen, self._rows[:-1], self._timed[:-1]
        trues = as_sinogram(expected, self._crossings) * self.bins.gain
        scores = ((trues * rows[:, TERMS]) @ rows)[:TERMS]
        if moments is not None:
            apart = as_sinogram(moments, self._odd) * self.bins.gain - trues * (timed[:, 0] - self._pivots_mm)
            scores[1:] += ((apart * timed[:, TERMS]) @ timed)[1:TERMS]
        solution = scores @ self.inverse
        return self.correction @ solution[1:] / solution[0]

    def accept(self, counted: Counted, solution: Array) -> Array:
        """Add a burst to the sums. Returns (3, n): in the wide cells, its residual, expected trues and variance."""
        count_cells(counted.bins, self._used_cell, self._counts, cells := np.zeros(len(self._cells) + 1, np.int32))
        self._sums += solution
        self._randoms += (randoms := counted.randoms.sum())
        trues, background = np.maximum(self._cells[:, :TERMS] @ solution, 0), randoms * self._cells[:, TERMS]
        return np.array([cells[:-1] - background - trues, trues, trues + background], np.float32)

    def add_residuals(self, residuals: Residuals) -> None:
        """Move the counts that the accepted bursts leave unexplained, and their exposure, to both sums."""
        if self._sums[0] > 0:
            bins, sums = self.bins, self._sums.astype(np.float32)
            unexplained(
                self._counts, self._rows, bins.gain, bins.randoms, sums, self._randoms, self._left, residuals.still
            )
            backend().add_planes(residuals.moving, self._crossings, self._left)
            self._sums, self._randoms = np.zeros(TERMS), 0.0


class Anchors:
    """A template's tables, and an anchor on them for each thread: fresh pages for each task would stall the others."""

    def __init__(self, bins: Bins, template: Template) -> None:
        self.bins, self.template, self.correction, self._local = bins, template, USUAL, threading.local()
        self._parts = template, template.tables(), moment_tables(template) if bins.timed else None

    @property
    def own(self) -> Anchor:
        if not hasattr(self._local, "anchor"):
            self._local.anchor = Anchor(self.bins, *self._parts)
        self._local.anchor.correction = self.correction
        return self._local.anchor

    def calibrate(self, pose: Array, blocks: Array) -> None:
        """Set the `correction` of steps, from blocks in which the head lies near six `pose` parameters.

        The template is smoother than the counts, so a step overshoots, by about a quarter. That is measured by moving
        the anchor a known way along each parameter and scoring the same events again.
        """
        counted = self.bins.counted([self.bins.model.scan.sample(blocks, PROBED_PROMPTS)])
        self.correction = np.eye(6)
        start, nudges = translation(self.bins.lines.centre_mm) @ to_matrices(pose), PROBE_MM / LEVERS_MM

        def step(nudge: Array) -> tuple[Array, ...]:
            self.own.place(start @ to_matrices(nudge), max(self.bins.trues_in(counted), 1), float(counted.randoms[0]))
            return self.own.steps(counted)

        (still, covariance, _), *nudged = found = each(step, [np.zeros(6), *np.diag(nudges)])
        if not all(solutions.any() for *_, solutions in found):
            self.correction = USUAL
            return
        root = np.linalg.cholesky(covariance[0])
        response = np.linalg.solve(root, (np.vstack([still - each[0] for each in nudged]).T / nudges) @ root)
        values, vectors = np.linalg.eigh((response + response.T) / 2)
        self.correction = root @ (vectors / values.clip(*RESPONSES)) @ vectors.T @ np.linalg.inv(root)

    def apparent(self, pose: Array, seen: list[tuple[Array, Array | None]]) -> Array:
        """(templates, 6): `Anchor.apparent`, for a head at six `pose` parameters about the template's centre."""
        anchor = self.own
        anchor.place(translation(self.bins.lines.centre_mm) @ to_matrices(pose), 1.0, float(anchor.template.background))
        return np.array(each(anchor.apparent, seen))
