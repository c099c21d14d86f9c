"""Each frame's pose against the template, by Fisher scoring.

A frame's expected counts are gain · efficiency · template(pose⁻¹ line) + randoms. Near an anchor pose they are linear
in the gain and in six small motions, so one matrix product fits a frame, and most frames share their anchor.
"""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.poses import LEVERS_MM, brain_points_mm, displacement_mm, spread_mm, to_matrices, translation
from petlens.operators.moving import add_moved, read_moved
from petlens.tracking.bins import Bins
from petlens.tracking.template import Template
from petlens.tracking.timing import Timing, moments

POINTS_MM = brain_points_mm(np.zeros(3))
MAX_STEPS, MAX_STEP_MM = 30, 25.0  # a longer step could leave the head behind
MIN_TRUES, MAX_SPREAD_MM = 300, 10.0  # so few trues fix a pose to about this, which is no use
NOISE_FLOOR = 0.02  # of the mean trues per bin: keeps bins where the template is empty from outweighing the head
HELD = 1e4  # the weight that holds an unfixed parameter at zero, over that of the data on it


def enough(trues: float, randoms: float) -> bool:
    """Whether there are trues to speak of, five standard deviations clear of the randoms."""
    return trues >= max(MIN_TRUES, 5 * np.sqrt(randoms))


@dataclass(frozen=True, eq=False)
class Match:
    """`pose` maps the template, about its centre, into the scanner, and `covariance` is of small motions before it.

    `cells` is (3, n): in a few wide cells, the residual, the expected trues and the variance.
    """

    pose: Array
    covariance: Array
    cells: Array


class Residuals:
    """What frames leave unexplained, summed in the head's frame and in the scanner's."""

    def __init__(self, bins: Bins, template: Template) -> None:
        self.moving = np.zeros((2, *template.lines.shape), np.float32)  # residual counts, exposure
        self.still = np.zeros((2, *bins.binning.shape[:2]))  # residual counts, expected trues

    def add(self, other: "Residuals") -> None:
        self.moving += other.moving
        self.still += other.still


@kernel
def _whiten(basis: Array, efficiency: Array, randoms: Array, gain: float, floor: float, root: Array) -> Array:
    """Scale the basis to counts over their standard deviation, in place, and return its Gram matrix."""
    gram = np.zeros((len(basis), len(basis)))
    for start in range(0, len(root), 1024):
        part = range(np.uint64(start), np.uint64(min(start + 1024, len(root))))
        for n in part:
            variance = efficiency[n] * (np.float32(gain) * basis[0, n] + np.float32(floor)) + randoms[n]
            root[n] = np.float32(1) / np.sqrt(variance + np.float32(1e-12))
        for i in range(len(basis)):
            for n in part:
                basis[i, n] *= efficiency[n] * root[n]
            for j in range(i + 1):
                total = np.float32(0)
                for n in part:
                    total += basis[i, n] * basis[j, n]
                gram[i, j] += total
                gram[j, i] = gram[i, j]
    return gram


class Anchor:
    """The model, made linear at one pose, and the frames fitted there so far. It keeps its basis in `workspace`."""

    def __init__(
        self,
        bins: Bins,
        template: Template,
        pose: Array,
        trues: float,
        randoms: float,
        tof_tables: Array | None,
        workspace: Array,
    ) -> None:
        self.bins, self.template, self.pose = bins, template, pose
        self.to_head = translation(template.lines.centre_mm) @ np.linalg.inv(pose)
        self.basis = read_moved(
            template.lines, template.tables, bins.binning.bundles, self.to_head, out=workspace
        ).reshape(7, -1)
        self.efficiency = bins.gain * (self.basis[0] > 0)
        self.gain = trues / (float(np.dot(self.basis[0], self.efficiency)) + 1e-20)
        self.cells = np.array([bins.cells(row * self.efficiency) for row in self.basis])
        self.timing = (
            None
            if tof_tables is None
            else Timing(bins, tof_tables, pose, self.basis, self.efficiency, self.gain, randoms)
        )
        self.root = np.empty_like(self.efficiency)
        floor = NOISE_FLOOR * trues / (float(self.efficiency.sum()) + 1e-20)
        gram = _whiten(self.basis, self.efficiency, np.float32(randoms) * bins.randoms, self.gain, floor, self.root)
        gram += self.timing.gram if self.timing else 0
        scale = 1 / np.sqrt(np.outer(np.diag(gram), np.diag(gram)) + 1e-60)
        held = np.isin(np.arange(7), np.add(template.unfixed, 1))
        self.inverse = np.linalg.inv(gram * scale + np.diag(np.where(held, HELD, 1e-9))) * scale
        self.trues, self.sums = np.zeros_like(self.root), np.zeros(7)

    def solve(self, trues: Array, found: Array | None) -> Array:
        """(BᵀWB)⁻¹ BᵀW y, for basis B and weights W = 1/variance: the gain, then it times the six motions."""
        by_tof = self.timing.scores(trues, found) if self.timing and found is not None else 0
        return self.inverse @ (np.dot(self.basis, trues * self.root) + by_tof)  # `@` would hold the GIL

    def accept(self, trues: Array, randoms: float, solution: Array) -> Array:
        """Add a frame to the sums, and return its `Match.cells`."""
        self.trues += trues
        self.sums += solution
        expected = np.maximum(solution @ self.cells, 0)
        residual = self.bins.cells(trues * (self.efficiency > 0)) - expected
        return np.array([residual, expected, expected + randoms * self.bins.random_cells], np.float32)

    def add_residuals(self, residuals: Residuals) -> None:
        """Add the counts that the accepted frames leave unexplained, and their exposure, to both sums."""
        if self.sums[0] <= 0:
            return
        bundles = self.bins.binning.bundles
        expected = self.sums.astype(np.float32) @ self.basis / self.root
        values = np.stack([(self.trues - expected) * (self.efficiency > 0), np.float32(self.sums[0]) * self.efficiency])
        values = values.reshape(2, *bundles.shape)
        add_moved(self.template.lines, residuals.moving, bundles, self.to_head, values)
        residuals.still += values[0].sum(2), expected.reshape(bundles.shape).sum(2)


class Matcher:
    """Fits consecutive frames. A new anchor is set when the head is over `reach_mm` from the last.

    With the `moment_tables` as `tof_tables`, time of flight is used too.
    """

    def __init__(self, bins: Bins, template: Template, reach_mm: float, tof_tables: Array | None = None) -> None:
        self.bins, self.template, self.reach_mm = bins, template, reach_mm
        self.tof_tables = tof_tables
        self._residuals = Residuals(bins, template)
        self._anchor: Anchor | None = None
        self._workspace = np.empty((7, *bins.binning.shape), np.float32)  # fresh pages would stall other threads

    def match(self, blocks: Array, guess: Array) -> Match | None:
        """None if the frame has too few counts to fix a pose, or the fit does not settle."""
        trues, randoms = self.bins.trues(blocks)
        if not enough(total := float(trues.sum()), randoms):
            return None
        found = None if self.tof_tables is None else moments(self.bins, blocks)
        before, stride = None, 1.0
        for attempt in range(MAX_STEPS):
            anchor = self._anchor_near(guess, total, randoms)
            solution = anchor.solve(trues, found)
            if solution[0] <= 0:
                return None
            step, covariance = solution[1:] / solution[0], anchor.inverse[1:, 1:] / (anchor.gain * solution[0])
            if not spread_mm(covariance) < MAX_SPREAD_MM:
                return None
            distance_mm = float(displacement_mm(to_matrices(step), np.eye(4), POINTS_MM))
            near_mm = self.reach_mm * (1 + 2 * spread_mm(covariance)) + spread_mm(covariance) * (attempt > 8)
            if distance_mm <= near_mm:
                return Match(anchor.pose @ to_matrices(step), covariance, anchor.accept(trues, randoms, solution))
            if before is not None:  # a secant: steps fall short far from the fit, and overshoot in a noisy template
                left = (step * LEVERS_MM) @ before / (before @ before)
                stride = float(np.clip(stride / max(1 - left, 0.5), 0.2, 4))
            stride = min(stride, MAX_STEP_MM / distance_mm)
            before, guess = step * LEVERS_MM, anchor.pose @ to_matrices(step * stride)
            self.finish()
        return None

    def _anchor_near(self, pose: Array, trues: float, randoms: float) -> Anchor:
        if self._anchor is None or displacement_mm(pose, self._anchor.pose, POINTS_MM) > self.reach_mm:
            self.finish()
            self._anchor = Anchor(self.bins, self.template, pose, trues, randoms, self.tof_tables, self._workspace)
        return self._anchor

    def finish(self) -> Residuals:
        """The residuals of all frames so far."""
        if self._anchor is not None:
            self._anchor.add_residuals(self._residuals)
            self._anchor = None
        return self._residuals
