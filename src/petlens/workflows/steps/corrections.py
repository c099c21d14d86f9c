"""Puts together the model of a scan from whatever the user has, with each input tested against the events."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core.efficiency import Efficiency
from petlens.core.errors import InputError
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.io.listmode.mmr_norm import Norm
from petlens.io.listmode.petlink import SINGLES_BUCKETS
from petlens.judging.mumap import examine_mumap
from petlens.judging.orientation import Ends, examine_orientation
from petlens.judging.poses import examine_poses, measure
from petlens.judging.skin import EMISSION_PROMPTS, Emission
from petlens.judging.verdict import Judge, Verdict
from petlens.physics.attenuation import Attenuation
from petlens.physics.singles import estimate_singles
from petlens.reconstruction.model import Model
from petlens.reconstruction.preview import find_head, survey

SINGLES_PROMPTS = 3e8
MIN_PROMPTS = 1000
STILL_MM = 1.0  # less motion than this does not blur or move the head's outline
WIDENED = 1.05  # times a window's own prompts
NOT_MADE = {
    "ATTN SCAT": (
        "There is no attenuation map: the image is not corrected for attenuation or scatter, and is not quantitative."
    ),
    "RAN": "The scan holds no delayed events, so randoms are not corrected.",
    "DECY": "The scan does not name its isotope, and none was given, so decay is not corrected.",
    "DTIM": "Dead time is not corrected: that needs a norm file, and singles rates in the scan.",
    "PMOT": "No poses were given, so motion is not corrected.",
}


@dataclass(frozen=True, eq=False)
class Supplied:
    """Inputs besides the scan. `tracked` poses and a `guessed` map come from its events, so need no test."""

    poses: Poses | None = None
    norm: Norm | None = None
    hardware: Volume | None = None
    mumap: Volume | None = None
    align_mumap: bool = True
    tracked: bool = False
    guessed: bool = False


@dataclass(frozen=True, eq=False)
class Corrections:
    """`head` is a mask of where the activity is, and `efficiencies` says where those came from."""

    model: Model
    head: Volume
    supplied: Supplied
    efficiencies: str
    mumap_shift_mm: float | None = None

    @property
    def _made(self) -> dict[str, bool]:
        scan, supplied = self.model.scan, self.supplied
        return {
            "ATTN SCAT": supplied.mumap is not None,
            "RAN": bool(scan.delayeds.any()),
            "DECY": scan.acquisition.half_life_s is not None,
            "DTIM": supplied.norm is not None and len(scan.singles) > 0,
            "PMOT": supplied.poses is not None,
        }

    @property
    def applied(self) -> list[str]:
        """DICOM's codes for the corrections made."""
        return ["NORM", *(code for codes, done in self._made.items() if done for code in codes.split())]

    @property
    def notes(self) -> list[str]:
        notes = list(self.model.scan.notes)
        if self.supplied.hardware is None and self.supplied.mumap is not None:
            notes.append("There is no hardware map, so attenuation by the bed and coils is not corrected.")
        return notes + [NOT_MADE[codes] for codes, done in self._made.items() if not done]

    def during(self, start_s: float, stop_s: float) -> Model:
        """The model of a window, with its own exposure, randoms and dead time."""
        model, scan, norm = replace(self.model, window_s=(start_s, stop_s)), self.model.scan, self.supplied.norm
        if norm is None or len(scan.singles) == 0:
            return model
        times_s, bucket, rate = scan.singles.T
        apart_s = np.maximum(np.maximum(start_s - times_s, times_s - stop_s), 0)
        near = apart_s <= apart_s.min() + 2  # buckets are polled every 2 s
        # Most events come when the rate is high, so each poll counts by its rate.
        weights, sums = (np.bincount(bucket[near].astype(int), rate[near] ** n, SINGLES_BUCKETS) for n in (1, 2))
        rates = np.where(weights > 0, sums / np.maximum(weights, 1e-9), sums.sum() / max(weights.sum(), 1e-9))
        return replace(model, efficiency=model.efficiency.scaled(norm.live_fraction(scan.scanner, rates)))


def _telling_window_s(scan: Scan, poses: Poses | None, window_s: tuple[float, float]) -> tuple[float, float]:
    """The time whose events place the head: all that the poses span; or else the window, widened if it is sparse."""
    if poses is not None:
        return min(poses.onset_s[0], window_s[0]), max(poses.onset_s[-1] + poses.duration_s[-1], window_s[1])
    blocks, running = scan.blocks(*window_s), np.cumsum(scan.prompts, dtype=np.int64)
    lacking = max(EMISSION_PROMPTS / 4 - scan.prompts_in(blocks), 0)
    ends = np.searchsorted(running, running[blocks[[0, -1]]] + [-lacking, lacking]).clip(0, len(running) - 1)
    return min(scan.start_ms[ends[0]] / 1000, window_s[0]), max(scan.times_s(ends)[1] + 1e-3, window_s[1])


def _steadied(model: Model, window_s: tuple[float, float]) -> Model | None:
    """The model with the head's motion undone, to its mean position in a window. None if no motion can be seen."""
    scan = model.scan
    if (measured := measure(scan, scan.blocks(*model.window_s))) is None:
        return None
    if measured.misfit(Poses.still(scan.duration_s))[0] < STILL_MM:
        return None
    mean = to_matrices(measured.poses.at(scan.quantile_times_s(scan.blocks(*window_s))).mean(0))
    return replace(model, poses=measured.poses.composed(np.eye(4), np.linalg.inv(mean)))


def _placed_mumap(
    model: Model, head: Volume, ends: Ends, supplied: Supplied, window_s: tuple[float, float]
) -> tuple[Verdict, Volume, float | None]:
    """Without poses, motion is undone if it could mislead: if the map fails, or events beyond the window place it."""
    scan, mumap, blocks = model.scan, supplied.mumap, model.scan.blocks(*model.window_s)
    assert mumap is not None

    def examined(model: Model) -> tuple[Verdict, Volume, float | None]:
        from_dicom = scan.acquisition.from_dicom(mr=False)
        return examine_mumap(Emission.of(model, blocks, head), mumap, from_dicom, ends.shows_skin, supplied.align_mumap)

    if supplied.poses is not None:
        return examined(model)
    if scan.prompts_in(blocks) > WIDENED * scan.prompts_in(scan.blocks(*window_s)):
        return examined(_steadied(model, window_s) or model)
    found = examined(model)
    return examined(steadied) if found[0].objection and (steadied := _steadied(model, window_s)) else found


def corrections_for(scan: Scan, supplied: Supplied, window_s: tuple[float, float], judge: Judge) -> Corrections:
    """The corrections for images within a window, in the reference position of the poses."""
    if scan.prompts_in(scan.blocks()) < MIN_PROMPTS:
        raise InputError(f"the scan holds under {MIN_PROMPTS:,} prompts, too few for an image")
    telling_s = _telling_window_s(scan, supplied.poses, window_s)
    if supplied.poses is not None and not supplied.tracked:
        judge.accept(examine_poses(scan, supplied.poses, scan.blocks(*window_s), scan.blocks(*telling_s)))
    singles = estimate_singles(scan, scan.blocks(), SINGLES_PROMPTS)
    if supplied.norm is not None:
        efficiency, source = supplied.norm.efficiency(scan.scanner), "the norm file"
    elif (own := scan.efficiency()) is not None:
        efficiency, source = own, "the scan's own tables"
    else:
        efficiency = Efficiency.of_crystals(singles.efficiency)
        source = "geometry, and crystals estimated from the delayeds"
    poses = Poses.still(scan.duration_s) if supplied.poses is None else supplied.poses
    model = Model(scan, poses, efficiency, singles.rates, window_s=telling_s)
    if supplied.hardware is not None:
        model = replace(model, hardware=Attenuation.of(supplied.hardware, scan.scanner.max_slope, 3.5, 126))
    surveyed = survey(model, scan.blocks(*model.window_s))
    head, ends = find_head(surveyed), Ends.of(surveyed)
    judge.accept(examine_orientation(ends, scan.acquisition.orientation))
    if supplied.mumap is None:
        return Corrections(model, head, supplied, source)
    if supplied.guessed:
        return Corrections(model.with_mumap(supplied.mumap), head, supplied, source)
    verdict, mumap, shift_mm = _placed_mumap(model, head, ends, supplied, window_s)
    judge.accept(verdict)
    return Corrections(model.with_mumap(mumap), head, supplied, source, shift_mm)
