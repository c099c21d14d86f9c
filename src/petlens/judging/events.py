"""Two things that a format's description may have wrong, and the events can show: TOF's sign, and a norm's order."""

import numpy as np

from petlens.core.compute import Array
from petlens.core.scan import Scan
from petlens.judging.verdict import Verdict
from petlens.model.system import SystemModel

TIMED_PROMPTS, CELL_MM, REACH_MM, PARTS = 4e5, 20.0, 200.0, 16
SURE = 6.0  # standard errors
LEAST_GAIN = 0.01  # in compactness. A round object on the axis has less, and then the sign hardly matters
LEAST_CORRELATION = 0.3  # of a norm's crystals with the singles, for an arrangement to count as fitting


def _compactness(points_mm: Array) -> Array:
    """For each of some parts of the points, the chance that one of them shares a cell with one of the other parts."""
    side = round(2 * REACH_MM / CELL_MM)
    cells = np.floor((points_mm + REACH_MM) / CELL_MM).astype(int)
    inside = ((cells >= 0) & (cells < side)).all(1)
    flat = (np.arange(len(cells)) % PARTS * side**3 + cells @ (side**2, side, 1))[inside]
    counts = np.bincount(flat, minlength=PARTS * side**3).reshape(PARTS, -1).astype(float)
    return (counts * (counts.sum(0) - counts)).sum(1) / len(points_mm) ** 2


def tof_is_reversed(scan: Scan) -> bool:
    """Whether the points that the times of flight give lie clearly closer together with the other sign.

    The wrong sign reflects each point in the middle of its line, which smears the head around the axis.
    """
    events = scan.read(scan.sample(scan.blocks(), TIMED_PROMPTS))
    if events.tof_mm is None or len(events) < PARTS**2:
        return False
    one, other = scan.scanner.positions_mm[events.first], scan.scanner.positions_mm[events.second]
    shifts_mm = (other - one) * (events.tof_mm / (np.linalg.norm(other - one, axis=1) + 1e-6))[:, None]
    given, reverse = (_compactness((one + other) / 2 + sign * shifts_mm) for sign in (1, -1))
    gains = reverse - given
    error = 2 * gains.std(ddof=1) / np.sqrt(PARTS)  # each pair of points enters two parts
    return bool(gains.mean() > max(SURE * error, LEAST_GAIN * given.mean()))


def _fine_part(crystals: Array, live: Array) -> Array:
    """The logarithms, less each ring's mean, scaled to a sum of squares of 1."""
    logs = np.log(np.where(live, crystals, 1))
    logs = (logs - logs.sum(1, keepdims=True) / live.sum(1, keepdims=True).clip(1)) * live
    return logs / (np.linalg.norm(logs) + 1e-9)


def examine_norm(model: SystemModel) -> Verdict | None:
    """A crystal that counts more singles also counts more coincidences.

    So the norm's efficiencies must follow the singles best as they stand: not shifted, reversed or inverted.
    """
    if model.norm is None or (crystals := model.norm.crystals) is None or model.randoms.source is None:
        return None
    singles, source = model.randoms.crystals.reshape(crystals.shape), model.randoms.source
    live = model.scanner.live.reshape(crystals.shape) & (crystals > 0) & (singles > 0)
    own, seen = _fine_part(crystals, live), np.fft.rfft(_fine_part(singles, live))
    arrangements = {
        "shifted around the ring": own,
        "in reverse order around the ring": own[:, ::-1],
        "in reverse order along the axis": own[::-1],
        "in reverse order both ways": own[::-1, ::-1],
    }
    by_shift = {how: np.fft.irfft((seen * np.fft.rfft(each).conj()).sum(0)) for how, each in arrangements.items()}
    as_given = float(by_shift["shifted around the ring"][0])
    fits = {how: float(each.max()) for how, each in by_shift.items()} | {"inverted": -as_given}
    how = max(fits, key=fits.__getitem__)
    account = f"its crystals' efficiencies correlate with the {source} by {as_given:.2f}"
    strain = fits[how] / max(2 * as_given, LEAST_CORRELATION)
    objection = (
        f"the norm file does not line up with the scan: {account}, and by {fits[how]:.2f} when {how}. Without `norm`, "
        f"efficiencies come from the {source}"
    )
    return Verdict("norm", account, strain, objection if strain > 1 else None)
