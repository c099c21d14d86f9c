"""Given poses, against the motion that the tracker finds in the events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import SURFACE_MM, Poses, about, to_matrices, to_parameters
from petlens.judging.verdict import Verdict
from petlens.model.system import SystemModel
from petlens.tracking.regression import during
from petlens.tracking.tracker import track_spans

# Every distance here is a root mean square, over time and over the surface of the brain.
WRONG_MM = 2.5  # half the resolution of an image
WRONG_SHARE = 0.25  # of a large motion, which the tracker itself follows less closely
MISSED_MM = 1.5  # for poses that show next to no motion; changing uptake imitates less than this
SLIP_MM = 0.5  # a known slip is refused from this size on,
SLIP_SHARE = 0.45  # if undoing it leaves no more than this share of the error
SLIP_CHI2 = 50.0  # and lowers χ² by this much
LEAST_COVERED = 0.5  # of the prompts, between the first pose and the last
GAPPED_MM, ROW_REACH_S = 1.0, 1.0  # the limit for poses whose rows, each widened by this, hold less than that share
LEAST_ROW_MS = 8.0  # rows this far apart that run on for a hundred scans are not in seconds
BURST_TRUES, MOST_BURSTS, FEWEST_BURSTS = (4e4, 1.5e5), 90, 4
MOST_LAGS = 600
MOST_SWING_MM = 4.0  # within one burst


@dataclass(frozen=True, eq=False)
class Measured:
    """The head's pose in the events, about `centre_mm` and from any reference: (n, 6), with its `variances`.

    Each row is a mean over the moments in the same row of `times_s`.
    """

    parameters: Array
    variances: Array
    times_s: Array
    centre_mm: Array

    @property
    def poses(self) -> Poses:
        """About the isocentre."""
        matrices = about(to_matrices(self.parameters), self.centre_mm)
        return Poses(self.times_s[:, 0], np.ptp(self.times_s, axis=1), to_parameters(matrices))

    def misfit(self, given: Poses) -> tuple[float, float]:
        """How far poses are out, in mm beyond what noise explains, and their χ². The choice of reference is fitted."""
        moments = to_parameters(about(to_matrices(given.at(self.times_s)), -self.centre_mm))
        changes = to_parameters(np.linalg.inv(to_matrices(self.parameters)) @ to_matrices(moments.mean(1))) * SURFACE_MM
        # A moving head is not found quite at its mean. The cap keeps wild poses from excusing themselves.
        swings_mm = np.minimum(moments.std(1) * SURFACE_MM, MOST_SWING_MM)
        variances = self.variances * SURFACE_MM**2 + swings_mm**2 / 4
        weights = 1 / (variances + np.median(variances, axis=0))
        squares = (changes - np.average(changes, axis=0, weights=weights)) ** 2
        fixed = np.median(self.variances * SURFACE_MM**2, axis=0) < 10**2
        excess = np.average(squares - variances, axis=0, weights=weights)[fixed].sum()
        return float(np.sqrt(max(excess, 0))), float((squares / variances).sum())


def measure(model: SystemModel, blocks: Array) -> Measured | None:
    """Track the head in bursts that are spread evenly over the counts. None if those are too few."""
    scan, randoms = model.scan, model.randoms
    running = np.maximum.accumulate(np.cumsum(scan.prompts[blocks] - randoms.per_block[blocks], dtype=float))
    size = float(np.clip(running[-1] / 60, *BURST_TRUES))
    firsts = np.linspace(0, running[-1] - size, int(np.clip(running[-1] // size, 0, MOST_BURSTS)))
    bursts = [blocks[slice(*np.searchsorted(running, [first, first + size]))] for first in firsts]
    if len(bursts := [burst for burst in bursts if len(burst)]) < FEWEST_BURSTS:
        return None
    edges_s = (
        np.append([scan.start_ms[burst[0]] for burst in bursts], scan.start_ms[bursts[-1][-1]] + scan.block_ms) / 1000
    )
    try:
        found = track_spans(model, edges_s, bursts, edges_s, bursts)
    except InputError:
        return None
    poses, times_s = found.measured, np.array([scan.quantile_times_s(burst, 16) for burst in bursts])
    assert poses.standard_errors is not None and poses.tracked is not None
    if (kept := poses.tracked).sum() < FEWEST_BURSTS:
        return None
    variances = poses.standard_errors**2 + np.einsum("nii->ni", found.systematic) + found.offsets.variances
    return Measured(poses.parameters[kept], variances[kept], times_s[kept], found.centre_mm)


def _moved_mm(poses: Poses, times_s: Array) -> Array:
    """The spread of each parameter."""
    return poses.at(times_s.ravel()).std(0) * SURFACE_MM


def _slips(given: Poses, measured: Measured) -> Iterator[tuple[str, Poses]]:
    """Mistakes that people make with poses, each with the poses as they would be without it."""

    def scaled(factors: Sequence[float]) -> Poses:
        return replace(given, parameters=given.parameters * factors)

    yield (
        "they are inverted: a pose takes the reference position to the moved one",
        replace(given, parameters=to_parameters(np.linalg.inv(given.matrices))),
    )
    yield "their shifts are in metres, and must be in mm", scaled([1000] * 3 + [1] * 3)
    yield "their shifts are in cm, and must be in mm", scaled([10] * 3 + [1] * 3)
    yield "their axes are LPS, not RAS, or the patient orientation is wrong", scaled([-1, -1, 1, -1, -1, 1])
    yield "they are mirrored from left to right", scaled([-1, 1, 1, 1, -1, -1])
    yield "their turns have the opposite sign", scaled([1, 1, 1, -1, -1, -1])
    yield (
        "their times are in minutes, and must be in s",
        replace(given, onset_s=given.onset_s * 60, duration_s=given.duration_s * 60),
    )
    first_s, last_s = measured.times_s.min(), measured.times_s.max()
    if given.middle_s[-1] > 100 * last_s:
        in_seconds = replace(given, onset_s=given.onset_s / 1000, duration_s=given.duration_s / 1000)
        yield "their times look like ms, and must be in s", in_seconds
    lags_s = np.linspace(first_s - given.middle_s[-1], last_s - given.middle_s[0], MOST_LAGS)
    brief = replace(measured, times_s=measured.times_s[:, 1::4] if measured.times_s.shape[1] > 4 else measured.times_s)
    for _ in range(2):
        best_s = min(lags_s, key=lambda lag_s: brief.misfit(replace(given, onset_s=given.onset_s + lag_s))[1])
        lags_s = best_s + np.linspace(-1, 1, 21) * (lags_s[1] - lags_s[0])
    if abs(best_s) > np.median(np.diff(given.middle_s, append=given.middle_s[-1] + 1)):
        yield f"their clock is out: add {best_s:+.1f} s to their times", replace(given, onset_s=given.onset_s + best_s)


def _slip_in(given: Poses, measured: Measured) -> tuple[float, str]:
    """The strain from the best of the known mistakes, and its description.

    Undoing one must also explain motion that is really there, or any that flattens noisy poses would seem to.
    """
    (error_mm, misfit), (moved_mm, still) = measured.misfit(given), measured.misfit(Poses.still(1))
    # Inverted poses err by twice the motion, so by four times its χ².
    candidates = [(cause, poses, min(error_mm, moved_mm), still, 4) for cause, poses in _slips(given, measured)]
    shifts_mm, turns_mm = np.linalg.norm(_moved_mm(given, measured.times_s).reshape(2, 3), axis=1)
    if turns_mm > 4 * shifts_mm:  # a head turns about its back, and so shifts too
        in_radians = replace(given, parameters=given.parameters * ([1] * 3 + [np.pi / 180] * 3))
        candidates.append(("their turns are in degrees, and must be in radians", in_radians, error_mm, misfit, 1))
    found = []
    for cause, poses, to_explain_mm, baseline, weight in candidates:
        left_mm, left = measured.misfit(poses)
        significance = min(misfit - left, weight * (baseline - left)) / SLIP_CHI2
        strain = min(error_mm / SLIP_MM, SLIP_SHARE * to_explain_mm / (left_mm + 1e-3), significance)
        found.append((strain > 1, -left if strain > 1 else strain, strain, cause))
    return max(found)[2:]


def compare(given: Poses, measured: Measured, held: float = 1.0) -> Verdict:
    """`held` is the share of the counts that fall in the poses' rows."""
    error_mm, moved_mm = measured.misfit(given)[0], measured.misfit(Poses.still(1))[0]
    account = f"they follow the motion in the events, of {moved_mm:.1f} mm, to {error_mm:.1f} mm beyond noise"
    slip, cause = _slip_in(given, measured) if error_mm > SLIP_MM / 2 else (0.0, "")
    still = np.linalg.norm(_moved_mm(given, measured.times_s)) < WRONG_SHARE * moved_mm
    strain = max(slip, error_mm / (MISSED_MM if still else max(WRONG_MM, WRONG_SHARE * moved_mm)))
    strain = max(strain, error_mm / GAPPED_MM * (held < LEAST_COVERED))
    if strain <= 1:
        return Verdict("poses", account, strain)
    if slip <= 1:
        cause = "check that they are of this scan and cover it, in s, mm and radians, and not inverted"
        cause = "they show next to none, as do those of a series that has already been realigned" if still else cause
        if held < LEAST_COVERED:
            cause = f"their rows cover only {held:.0%} of the counts: give them to `run`, which tracks the rest"
    return Verdict(
        "poses", account, strain, f"the poses differ from the motion in the events by {error_mm:.1f} mm; {cause}"
    )


def examine_rows(given: Poses, tracked: Poses, centre_mm: Array) -> Verdict:
    """For sparse poses that are to join a track, which is about `centre_mm` and has rows of one length."""
    assert tracked.standard_errors is not None and tracked.tracked is not None
    rows, edges_s = given[:: len(given) // 400 + 1], tracked.edges_s
    means = during(edges_s, np.column_stack([tracked.parameters, tracked.standard_errors**2, tracked.tracked]), rows)
    if (kept := means[:, -1] > 0.5).sum() < 2:
        return Verdict("poses", "not tested: too few of them fall where the head was tracked", tested=False)
    # A row much shorter than a frame may catch a moment that the frame's mean does not.
    swing = during(
        edges_s, np.gradient(tracked.parameters, axis=0) ** 2 if len(tracked) > 1 else 0 * tracked.parameters, rows
    )
    variances = means[:, 6:12] + swing / 4 * (rows.duration_s < np.median(np.diff(edges_s)))[:, None]
    return compare(given, Measured(means[kept, :6], variances[kept], rows.middle_s[kept, None], centre_mm))


def examine_clock(given: Poses, duration_s: float) -> Verdict | None:
    """A verdict on poses whose times can only be milliseconds; else None."""
    last_s = given.onset_s[-1] + given.duration_s[-1]
    if len(given) > 2 and last_s > 100 * duration_s and np.median(np.diff(given.onset_s)) > LEAST_ROW_MS:
        spans = f"the poses run to {last_s:,.0f} and the scan to {duration_s:g} s"
        objection = f"{spans}: their times look like ms, and must be in s"
        return Verdict("poses", "their times look like ms", np.inf, objection)
    return None


def _held(given: Poses, times_s: Array) -> float:
    """The share of some moments that fall in or near a row."""
    begun = np.searchsorted(given.onset_s - ROW_REACH_S, times_s, "right") - 1
    return float(np.mean((begun >= 0) & (times_s <= (given.onset_s + given.duration_s)[begun] + ROW_REACH_S)))


def examine_poses(model: SystemModel, given: Poses, blocks: Array, telling: Array) -> Verdict:
    """For poses that are to be undone in `blocks`. They are tested on all the `telling` ones, which place the head."""
    scan = model.scan
    if (verdict := examine_clock(given, scan.duration_s)) is not None:
        return verdict
    first_s, last_s = given.onset_s[0], given.onset_s[-1] + given.duration_s[-1]
    covered = scan.prompts_in(np.intersect1d(blocks, scan.blocks(first_s, last_s))) / scan.prompts_in(blocks)
    measured = measure(model, telling)
    verdict = (
        Verdict("poses", "not tested: the counts are too few to track", tested=False)
        if measured is None
        else compare(given, measured, _held(given, scan.quantile_times_s(blocks)))
    )
    if covered >= LEAST_COVERED or "times" in (verdict.objection or ""):
        return verdict
    objection = (
        f"the poses run from {first_s:.0f} to {last_s:.0f} s and the scan from 0 to {scan.duration_s:.0f} s, so "
        f"{f'they cover only {covered:.0%} of its counts' if covered else 'nothing overlaps'}: give them to `run`, "
        "which tracks the rest, or choose a window with `start_s` and `stop_s`"
    )
    return Verdict("poses", verdict.account, LEAST_COVERED / max(covered, 1e-3), objection)
