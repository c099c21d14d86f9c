"""Each frame's pose against the template, by Fisher scoring.

A frame's expected counts are gain · efficiency · template(pose⁻¹ line) + randoms. Near an anchor pose they are linear
in the gain and in six small motions, so one matrix product fits a frame, and most frames share their anchor.
"""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.poses import LEVERS_MM, brain_points_mm, displacement_mm, spread_mm, to_matrices, translation
from petlens.physics.moving import add_moved, read_moved
from petlens.tracking.setting import Setting
from petlens.tracking.template import Template
from petlens.tracking.timing import Timing, moments

POINTS_MM = brain_points_mm(np.zeros(3))
MAX_STEPS, MAX_STEP_MM = 30, 25.0
MIN_TRUES = 300
MAX_SPREAD_MM = 10.0
HELD = 1e4  # the weight that holds an unfixed parameter at zero, over that of the data on it


@dataclass(frozen=True, eq=False)
class Match:
    """`pose` maps the template, about its centre, into the scanner, and `covariance` is of small motions before it.

    `cells` is (3, n): in a few wide cells, the residual, the expected trues and the variance.
    """

    pose: Array
    covariance: Array
    cells: Array


class Evidence:
    """What frames leave unexplained, summed in the head's frame and in the scanner's."""

    def __init__(self, setting: Setting, template: Template) -> None:
        self.moving = np.zeros((2, *template.lines.shape), np.float32)  # residual counts, exposure
        self.still = np.zeros((2, *setting.binning.shape[:2]))  # residual counts, expected trues

    def add(self, other: "Evidence") -> None:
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
    """The model, made linear at one pose, and the frames fitted there so far. It keeps its basis in `room`."""

    def __init__(
        self,
        setting: Setting,
        template: Template,
        pose: Array,
        trues: float,
        delayeds: float,
        timed: Array | None,
        room: Array,
    ) -> None:
        self.setting, self.template, self.pose = setting, template, pose
        self.to_head = translation(template.lines.centre_mm) @ np.linalg.inv(pose)
        self.basis = read_moved(
            template.lines, template.tables, setting.binning.bundles, self.to_head, out=room
        ).reshape(7, -1)
        self.efficiency = setting.efficiency * (self.basis[0] > 0)
        self.gain = trues / (float(np.dot(self.basis[0], self.efficiency)) + 1e-20)
        self.cells = np.array([setting.cells(row * self.efficiency) for row in self.basis])
        self.timing = (
            None if timed is None else Timing(setting, timed, pose, self.basis, self.efficiency, self.gain, delayeds)
        )
        self.root = np.empty_like(self.efficiency)
        floor = 0.02 * trues / (float(self.efficiency.sum()) + 1e-20)
        gram = _whiten(self.basis, self.efficiency, np.float32(delayeds) * setting.randoms, self.gain, floor, self.root)
        gram += self.timing.gram if self.timing else 0
        scale = 1 / np.sqrt(np.outer(np.diag(gram), np.diag(gram)) + 1e-60)
        held = np.isin(np.arange(7), np.add(template.unfixed, 1))
        self.inverse = np.linalg.inv(gram * scale + np.diag(np.where(held, HELD, 1e-9))) * scale
        self.trues, self.sums = np.zeros_like(self.root), np.zeros(7)

    def solve(self, trues: Array, found: Array | None) -> Array:
        """The gain, then the gain times each of the six motions."""
        timed = self.timing.scores(trues, found) if self.timing and found is not None else 0
        return self.inverse @ (np.dot(self.basis, trues * self.root) + timed)  # `@` would hold the GIL

    def accept(self, trues: Array, delayeds: float, solution: Array) -> Array:
        """Count a frame as evidence, and return its `Match.cells`."""
        self.trues += trues
        self.sums += solution
        expected = np.maximum(solution @ self.cells, 0)
        residual = self.setting.cells(trues * (self.efficiency > 0)) - expected
        return np.array([residual, expected, expected + delayeds * self.setting.random_cells], np.float32)

    def hand_in(self, evidence: Evidence) -> None:
        if self.sums[0] <= 0:
            return
        bundles = self.setting.binning.bundles
        expected = self.sums.astype(np.float32) @ self.basis / self.root
        values = np.stack([(self.trues - expected) * (self.efficiency > 0), np.float32(self.sums[0]) * self.efficiency])
        values = values.reshape(2, *bundles.shape)
        add_moved(self.template.lines, evidence.moving, bundles, self.to_head, values)
        evidence.still += values[0].sum(2), expected.reshape(bundles.shape).sum(2)


class Matcher:
    """Fits consecutive frames. A new anchor is set when the head is over `reach_mm` from the last.

    With the `moment_tables` as `timed`, time of flight is used too.
    """

    def __init__(self, setting: Setting, template: Template, reach_mm: float, timed: Array | None = None) -> None:
        self.setting, self.template, self.reach_mm = setting, template, reach_mm
        self.timed = timed
        self._evidence = Evidence(setting, template)
        self._anchor: Anchor | None = None
        self._room = np.empty((7, *setting.binning.shape), np.float32)  # fresh pages would stall other threads

    def match(self, blocks: Array, guess: Array) -> Match | None:
        """None if the frame has too few counts to fix a pose, or the fit does not settle."""
        scan = self.setting.scan
        delayeds = float(scan.delayeds[blocks].sum(dtype=np.int64))
        trues = self.setting.binning.histogram(scan, blocks) - np.float32(delayeds) * self.setting.randoms
        total = float(trues.sum())
        if total < max(MIN_TRUES, 5 * np.sqrt(delayeds)):
            return None
        found = None if self.timed is None else moments(self.setting, blocks)
        before, stride = None, 1.0
        for attempt in range(MAX_STEPS):
            anchor = self._anchor_near(guess, total, delayeds)
            solution = anchor.solve(trues, found)
            if solution[0] <= 0:
                return None
            step, covariance = solution[1:] / solution[0], anchor.inverse[1:, 1:] / (anchor.gain * solution[0])
            if not spread_mm(covariance) < MAX_SPREAD_MM:
                return None
            distance_mm = float(displacement_mm(to_matrices(step), np.eye(4), POINTS_MM))
            near_mm = self.reach_mm * (1 + 2 * spread_mm(covariance)) + spread_mm(covariance) * (attempt > 8)
            if distance_mm <= near_mm:
                return Match(anchor.pose @ to_matrices(step), covariance, anchor.accept(trues, delayeds, solution))
            if before is not None:  # a secant: steps fall short far from the fit, and overshoot in a noisy template
                left = (step * LEVERS_MM) @ before / (before @ before)
                stride = float(np.clip(stride / max(1 - left, 0.5), 0.2, 4))
            stride = min(stride, MAX_STEP_MM / distance_mm)
            before, guess = step * LEVERS_MM, anchor.pose @ to_matrices(step * stride)
            self.finish()
        return None

    def _anchor_near(self, pose: Array, trues: float, delayeds: float) -> Anchor:
        if self._anchor is None or displacement_mm(pose, self._anchor.pose, POINTS_MM) > self.reach_mm:
            self.finish()
            self._anchor = Anchor(self.setting, self.template, pose, trues, delayeds, self.timed, self._room)
        return self._anchor

    def finish(self) -> Evidence:
        """The evidence of all frames so far."""
        if self._anchor is not None:
            self._anchor.hand_in(self._evidence)
            self._anchor = None
        return self._evidence
