"""From a dose, a weight and a window to the counts that a scanner would record.

    trues and scatter = efficiency · (what perfect detectors would count of the head's annihilations)
    randoms per second = coincidence window · singles² · (the share of all pairs that is recorded)

The efficiency is the scanner's NEMA sensitivity over that of perfect detectors in its shape. Dead time is left out.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.head import Head
from petlens.core.isotopes import BQ_PER_MBQ, F18, chosen
from petlens.core.limits import DURATION_S
from petlens.core.scanner import Scanner
from petlens.core.volume import MM3_PER_ML, MM_PER_CM, WATER_PER_CM, Grid, Volume
from petlens.detectability.counts import CountModel
from petlens.detectability.plan import Plan
from petlens.imaging.resampling import coarsen, region_means
from petlens.model.system import SystemModel

ML_PER_KG = 1000.0  # as SUV has it
NEMA_LINE_MM, LINE_WIDTH_MM = 700.0, 28.0  # the source of NEMA NU 2, widened so that no single pair stands out
DIRECTIONS = 112  # give the total counts to 0.5%
HEAD_DEPTH_MM, BODY_DEPTH_MM = 55.0, 110.0  # of water, that take as many photons as a head and a trunk do, sideways
HARDWARE_PASSES = 0.9  # the share of pairs that passes a usual bed and head holder or coil
BODY_MM = np.linspace(200, 900, 15)  # below the middle of the brain: where the rest of the dose is taken to lie
SOURCE_MM, SAMPLED_DETECTORS, SAMPLED_PAIRS = 16.0, 1000, 400_000  # singles need no more detail
LATEST_START_S = 14 * 86400  # antibodies with Zr-89 are scanned after a week


@dataclass(frozen=True)
class Protocol:
    """How a scan is to be made.

    Attributes:
        dose_mbq: the activity injected.
        weight_kg: the subject's weight.
        start_s: when the scan starts, after the injection.
        duration_s: how long it lasts.
        isotope: such as F-18.
        suv: the mean over all the labels during the scan, corrected for decay.
    """

    dose_mbq: float
    weight_kg: float
    start_s: float
    duration_s: float
    isotope: str
    suv: float

    def __post_init__(self) -> None:
        check_range("dose_mbq", self.dose_mbq, 0.01, 5000)
        check_range("weight_kg", self.weight_kg, 0.5, 400)
        check_range("start_s", self.start_s, 0, LATEST_START_S)
        check_range("duration_s", self.duration_s, 1, DURATION_S)
        check_range("suv", self.suv, 0.001, 1000)
        object.__setattr__(self, "isotope", chosen(self.isotope).name)

    def decayed_s(self, power: int = 1) -> float:
        """∫ (positrons per second per Bq injected)^power dt over the scan."""
        isotope = chosen(self.isotope)
        assert isotope.branching is not None
        rate = power * np.log(2) / isotope.half_life_s
        return float(
            isotope.branching**power * np.exp(-rate * self.start_s) * -np.expm1(-rate * self.duration_s) / rate
        )

    def in_bq_ml(self, head: Head) -> Head:
        """The head with its activity at this dose, as it would be without decay."""
        means = np.nan_to_num(region_means(head.activity, head.regions)) if head.uptakes is None else head.uptakes
        mean = np.average(means, weights=head.regions.volumes_ml)
        scale = self.suv * self.dose_mbq * BQ_PER_MBQ / (self.weight_kg * ML_PER_KG) / mean
        activity = head.activity.holding(head.activity.data * np.float32(scale))
        if (share := _total_bq(activity) / (self.dose_mbq * BQ_PER_MBQ)) > 1:
            raise InputError(f"with `suv={self.suv:g}` and this `weight_kg`, the head holds {share:.1f} times the dose")
        return replace(head, activity=activity, uptakes=None if head.uptakes is None else head.uptakes * scale)


def _total_bq(activity: Volume) -> float:
    return float(activity.data.sum(dtype=float) * activity.grid.voxel_ml)


def _perfect_counts(model: SystemModel, activity: Volume, mumap: Volume) -> tuple[float, float]:
    """The trues and scatter of perfect detectors, if each Bq gave one annihilation."""
    plan = Plan(1, Plan.scatter_fraction * bool(mumap.data.any()), directions=DIRECTIONS)
    trues, scatter = CountModel.of(model, activity, mumap, activity.bounds_mm(), plan).totals
    return trues / MM3_PER_ML, scatter / MM3_PER_ML


def _pair_efficiency(scanner: Scanner) -> float:
    """The chance that a pair of photons which reaches the detectors is counted."""
    model, shape = SystemModel.planned(scanner), np.array([LINE_WIDTH_MM, LINE_WIDTH_MM, NEMA_LINE_MM]) // 4
    if scanner.sensitivity_cps_per_kbq is None:
        raise InputError(f"a dose needs the NEMA sensitivity of {scanner.name}: give `sensitivity_cps_per_kbq`")
    line = Volume(np.ones(shape.astype(int), np.float32), Grid.centred(shape.astype(int), 4.0, np.zeros(3)).affine)
    assert F18.branching is not None
    perfect = 1000 * F18.branching * _perfect_counts(model, line, line.holding(0 * line.data))[0] / _total_bq(line)
    if scanner.sensitivity_cps_per_kbq > perfect:
        raise InputError(
            f"`sensitivity_cps_per_kbq` is more than the {perfect:.0f} that perfect detectors would give in the shape "
            f"of {scanner.name}"
        )
    return scanner.sensitivity_cps_per_kbq / perfect


def _reaching(scanner: Scanner, points_mm: Array, depths_mm: Array) -> Array:
    """For each point, the share of its photons that reaches a detector: Σ area · cos · passed / (4π distance²).

    A body is long, so a photon at the angle θ to its axis crosses depth / sin θ of it.
    """
    some = np.random.default_rng(0).permutation(len(scanner))[:SAMPLED_DETECTORS]
    toward_mm = points_mm[:, None] - scanner.positions_mm[some]
    apart_mm, sideways_mm = np.linalg.norm(toward_mm, axis=2), np.linalg.norm(toward_mm[..., :2], axis=2) + 1e-6
    passed = np.exp(-WATER_PER_CM / MM_PER_CM * depths_mm[:, None] * apart_mm / sideways_mm)
    facing = (toward_mm * scanner.normals[some]).sum(2).clip(0) / apart_mm**3
    return (facing * passed) @ scanner.areas_mm2[some] * len(scanner) / len(some) / (4 * np.pi)


def _photons_in(scanner: Scanner, head: Head, dose_bq: float) -> float:
    """The photons that reach the detectors from the head and the rest of the body, if each Bq gave one annihilation."""
    sources, centre_mm = coarsen(head.activity, SOURCE_MM, SOURCE_MM), head.regions.centroids_mm.mean(0)
    voxels = np.argwhere(sources.data > 0)
    points_mm, own_bq = sources.grid.to_mm(voxels), sources.data[*voxels.T] * sources.grid.voxel_ml
    rest_bq = np.full(len(BODY_MM), max(dose_bq - own_bq.sum(), 0) / len(BODY_MM))
    points_mm = np.vstack([points_mm, centre_mm - np.outer(BODY_MM, [0, 0, 1])])
    depths_mm = np.where(points_mm[:, 2] > centre_mm[2] - BODY_MM[0] + 1, HEAD_DEPTH_MM, BODY_DEPTH_MM)
    return 2 * float(_reaching(scanner, points_mm, depths_mm) @ np.append(own_bq, rest_bq))


def _recorded_share(scanner: Scanner) -> float:
    """Σ aᵢ aⱼ over the recorded pairs, where a is a detector's share of the singles."""
    (first, second, stands_for), shares = scanner.sample_pairs(SAMPLED_PAIRS), scanner.areas_mm2.astype(float)
    return float(shares[first] @ shares[second] * stands_for / shares.sum() ** 2)


def counted(
    protocol: Protocol,
    head: Head,
    model: SystemModel,
    scatter_fraction: float | None = None,
    randoms_fraction: float | None = None,
) -> dict[str, Any]:
    """The counts in a `Plan`, for a head in Bq/mL. A fraction that is given takes the place of the model's."""
    scanner, efficiency = model.scanner, _pair_efficiency(model.scanner)
    trues, scatter = _perfect_counts(model, coarsen(head.activity, 4.0, 4.0), head.mumap)
    scatter_fraction = scatter / (trues + scatter) if scatter_fraction is None else scatter_fraction
    unrandom = trues * efficiency * protocol.decayed_s() / (1 - scatter_fraction)
    unrandom *= HARDWARE_PASSES if model.detection.hardware is None else 1
    if randoms_fraction is None:
        singles = np.sqrt(efficiency * HARDWARE_PASSES) * _photons_in(scanner, head, protocol.dose_mbq * BQ_PER_MBQ)
        randoms = 1e-9 * scanner.window_ns * singles**2 * _recorded_share(scanner) * protocol.decayed_s(2)
        randoms_fraction = float(randoms / (randoms + unrandom + 1e-300))
    if unrandom < 1:
        raise InputError(f"this protocol gives no counts: too little of the {protocol.isotope} is left at `start_s`")
    events = unrandom / (1 - randoms_fraction)
    return {"events": events, "scatter_fraction": scatter_fraction, "randoms_fraction": randoms_fraction}
