"""Sparse poses from an MR series or a file: placed on the scan's clock, and checked against the PET data."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import each
from petlens.core.errors import InputError, check_range
from petlens.core.isotopes import DAY_S
from petlens.core.poses import Poses, to_parameters
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.io.images.mr import MrSeries
from petlens.judging.verdict import Contradiction, Judge, Verdict
from petlens.tracking.clock import Agreement


@dataclass(frozen=True, eq=False)
class SparsePoses:
    """`start_s` is where the first MR volume was placed, and None for poses from a file."""

    poses: Poses
    start_s: float | None = None
    reference: Volume | None = None


def mr_start_s(scan: Scan, series: MrSeries) -> float:
    """From the two clocks. If the PET's is in another zone, the check against its signal catches that."""
    pet_s = scan.acquisition.clock_s
    if series.clock_s is None or pet_s is None:
        lacking = "the MR series has no AcquisitionTime" if series.clock_s is None else "the scan has no study time"
        raise InputError(f"{lacking}: give the scan time at which the first volume began with `mr_start_s`")
    return (series.clock_s - pet_s + DAY_S / 2) % DAY_S - DAY_S / 2


def realign(scan: Scan, series: MrSeries, start_s: float | None) -> SparsePoses:
    from petlens.imaging.realignment import Realigner

    start_s = mr_start_s(scan, series) if start_s is None else start_s
    check_range("mr_start_s", start_s, -1e6, 1e6)
    if len(series.volumes) < 2:
        raise InputError("too few poses: the MR series has one volume, and at least 2 are needed")
    to_pet = scan.acquisition.from_dicom(mr=True)
    first, *later = (volume.moved(to_pet) for volume in series.volumes)
    matrices = [np.eye(4), *each(Realigner(first).pose, later, "Registering MR")]
    return SparsePoses(
        Poses(series.onset_s + start_s, series.duration_s, to_parameters(np.array(matrices))), start_s, first
    )


def in_scan(poses: Poses, duration_s: float) -> Poses:
    """The rows that fall in the scan: by their middle, or by holding its start or end."""
    ends_late_enough = poses.onset_s + poses.duration_s * 0.999 >= 0
    return poses[ends_late_enough & (poses.onset_s < duration_s + 1e-6 * (poses.duration_s == 0))]


def _remedy(given: SparsePoses, lag_s: float) -> str:
    if given.start_s is None:
        return f"add {lag_s:+.1f} s to their times"
    return f"if that is right, give `mr_start_s={given.start_s + lag_s:.1f}`"


def check_clock(given: SparsePoses, agreement: Agreement, duration_s: float, judge: Judge) -> str:
    """Stop if the poses are not on the scan's clock, and else say what was checked."""
    poses, lag_s = given.poses, agreement.lag_s or 0.0
    inside = len(in_scan(poses, duration_s))
    if inside == 0:
        where = (
            f"the poses run from {poses.onset_s[0]:.0f} to {poses.onset_s[-1] + poses.duration_s[-1]:.0f} s and the "
            f"scan from 0 to {duration_s:.0f} s"
        )
        if agreement.fits_somewhere:
            raise InputError(
                f"{where}, so nothing overlaps; the PET signal matches them at an offset of {lag_s:+.1f} s: "
                f"{_remedy(given, lag_s)}"
            )
        raise InputError(
            f"{where}, an offset of {poses.onset_s[0]:+.0f} s, so nothing overlaps; PET time is GMT and MR time "
            "local: give `mr_start_s`"
        )
    if agreement.shifted:
        matched = f"the PET signal matches the poses at an offset of {lag_s:+.1f} s"
        objection = f"the clocks disagree: {matched}; {_remedy(given, lag_s)}"
        judge.accept(Verdict("poses", "their clock is out", np.inf, objection))
        return f"The given poses' clock seems to be out by {lag_s:+.1f} s."
    if inside < 2:
        raise Contradiction.of(
            "poses",
            f"too few poses: {inside} of the {len(poses)} given falls within the scan, and at least 2 are needed",
        )
    left_mm = agreement.unexplained_mm
    if left_mm is None:
        return "Too few of the given poses fall in the scan to check their clock against the PET signal."
    if not agreement.checkable:
        return "The head never moved enough to check the given poses' clock against the PET signal."
    if not agreement.fits_somewhere:
        return "The PET signal does not follow the given poses closely enough to confirm their clock."
    return f"The given poses' clock agrees with the PET signal, which follows them to {left_mm:.2f} mm."
