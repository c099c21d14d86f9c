"""Puts together the model of a scan from whatever the user has, with each input tested against the events."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from petlens.core.errors import InputError
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.judging.events import examine_norm
from petlens.judging.mumap import examine_mumap
from petlens.judging.orientation import Ends, examine_orientation
from petlens.judging.poses import examine_poses, measure
from petlens.judging.skin import EMISSION_PROMPTS, Emission
from petlens.judging.verdict import Judge, Verdict
from petlens.model.field import find_head, survey
from petlens.model.system import SystemModel

MIN_PROMPTS = 1000
STILL_MM = 1.0  # less motion than this does not blur or move the head's outline
WIDENED = 1.05  # times a window's own prompts
NOT_MADE = {
    "ATTN SCAT": (
        "There is no attenuation map: the image is not corrected for attenuation or scatter, and is not quantitative."
    ),
    "RAN": "The scan holds neither delayed events nor singles, so randoms are not corrected.",
    "DECY": "The scan does not name its isotope, and none was given, so decay is not corrected.",
    "DTIM": "Dead time is not corrected: that needs an mMR's norm file and singles, or PETSIRD's blocks of it.",
    "PMOT": "No poses were given, so motion is not corrected.",
}


@dataclass(frozen=True, eq=False)
class Supplied:
    """What is known of the head. `tracked` poses and a `guessed` map come from the scan's events, so need no test."""

    poses: Poses | None = None
    mumap: Volume | None = None
    align_mumap: bool = True
    tracked: bool = False
    guessed: bool = False


@dataclass(frozen=True, eq=False)
class Corrections:
    """A model that knows where the head is, with an account of what it corrects."""

    model: SystemModel
    supplied: Supplied
    mumap_shift_mm: float | None = None

    @cached_property
    def _made(self) -> dict[str, bool]:
        model = self.model
        return {
            "ATTN SCAT": model.mumap is not None,
            "RAN": model.randoms.source is not None,
            "DECY": model.scan.acquisition.half_life_s is not None,
            "DTIM": model.live_fractions(0, model.scan.duration_s) is not None,
            "PMOT": self.supplied.poses is not None,
        }

    @property
    def applied(self) -> list[str]:
        """DICOM's codes for the corrections made."""
        return ["NORM", *(code for codes, done in self._made.items() if done for code in codes.split())]

    @property
    def notes(self) -> list[str]:
        notes = list(self.model.scan.notes)
        if self.model.detection.hardware is None and self.model.mumap is not None:
            notes.append("There is no hardware map, so attenuation by the bed and coils is not corrected.")
        return notes + [NOT_MADE[codes] for codes, done in self._made.items() if not done]

    @property
    def facts(self) -> dict[str, str]:
        model, source = self.model, self.model.randoms.source
        estimated = f"geometry, and crystals estimated from the {source}" if source else "geometry alone"
        efficiencies = (
            "the norm file" if model.norm else "the scan's own tables" if model.scan.efficiency() else estimated
        )
        scan, isotope = model.scan, model.scan.acquisition.isotope
        modelled = model.norm is not None and scan.singles is not None
        taken = {
            "Axes": f"{scan.axes}: {scan.axes_from or 'a guess'}",
            "Efficiencies": efficiencies,
            "Randoms": source and f"from the {source}",
            "Dead time": self._made["DTIM"]
            and ("by the norm's model of the singles" if modelled else "as the file gives it"),
            "Decay": isotope and f"a half-life of {isotope.half_life_s:g} s",
            "Time of flight": scan.tof_sign < 0 and "reversed from those in the file",
            "Hardware": model.detection.hardware and "its map was used where it was",
            "Motion": self.supplied.poses and ("tracked" if self.supplied.tracked else "as given") + ", and undone",
        }
        return {name: text for name, text in taken.items() if isinstance(text, str)}


def _telling_window_s(scan: Scan, poses: Poses | None, window_s: tuple[float, float]) -> tuple[float, float]:
    """The time whose events place the head: all that the poses span; or else the window, widened if it is sparse.

    Poses that never move count as none, so that correcting a still head changes nothing.
    """
    if poses is not None and poses.parameters.any():
        return min(poses.onset_s[0], window_s[0]), max(poses.onset_s[-1] + poses.duration_s[-1], window_s[1])
    blocks, running = scan.blocks(*window_s), np.cumsum(scan.prompts, dtype=np.int64)
    lacking = max(EMISSION_PROMPTS / 4 - scan.prompts_in(blocks), 0)
    ends = np.searchsorted(running, running[blocks[[0, -1]]] + [-lacking, lacking]).clip(0, len(running) - 1)
    return min(scan.start_ms[ends[0]] / 1000, window_s[0]), max(scan.times_s(ends)[1] + 1e-3, window_s[1])


def _steadied(model: SystemModel, window_s: tuple[float, float]) -> SystemModel | None:
    """The model with the head's motion undone, to its mean position in a window. None if no motion can be seen."""
    scan = model.scan
    if (measured := measure(model, scan.blocks(*model.window_s))) is None:
        return None
    if measured.misfit(Poses.still(scan.duration_s))[0] < STILL_MM:
        return None
    mean = to_matrices(measured.poses.at(scan.quantile_times_s(scan.blocks(*window_s))).mean(0))
    return replace(model, poses=measured.poses.composed(np.eye(4), np.linalg.inv(mean)))


def _placed_mumap(
    model: SystemModel, ends: Ends, supplied: Supplied, window_s: tuple[float, float]
) -> tuple[Verdict, Volume, float | None]:
    """Without poses, motion is undone if it could mislead: if the map fails, or events beyond the window place it."""
    scan, mumap, blocks = model.scan, supplied.mumap, model.scan.blocks(*model.window_s)
    assert mumap is not None

    def examined(model: SystemModel) -> tuple[Verdict, Volume, float | None]:
        from_dicom = scan.acquisition.from_dicom(mr=False)
        return examine_mumap(Emission.of(model, blocks), mumap, from_dicom, ends.shows_skin, supplied.align_mumap)

    if supplied.poses is not None:
        return examined(model)
    if scan.prompts_in(blocks) > WIDENED * scan.prompts_in(scan.blocks(*window_s)):
        return examined(_steadied(model, window_s) or model)
    found = examined(model)
    return examined(steadied) if found[0].objection and (steadied := _steadied(model, window_s)) else found


def corrections_for(model: SystemModel, supplied: Supplied, window_s: tuple[float, float], judge: Judge) -> Corrections:
    """The corrections for images within a window, in the reference position of the poses.

    `model` holds what stays still.
    """
    scan = model.scan
    if scan.prompts_in(scan.blocks()) < MIN_PROMPTS:
        raise InputError(f"the scan holds under {MIN_PROMPTS:,} prompts, too few for an image")
    if (verdict := examine_norm(model)) is not None:
        judge.accept(verdict)
    telling_s = _telling_window_s(scan, supplied.poses, window_s)
    if supplied.poses is not None and not supplied.tracked:
        judge.accept(examine_poses(model, supplied.poses, scan.blocks(*window_s), scan.blocks(*telling_s)))
    model = replace(model, poses=supplied.poses or model.poses, window_s=telling_s)
    surveyed = survey(model, scan.blocks(*telling_s))
    model, ends = replace(model, head=find_head(surveyed)), Ends.of(surveyed)
    judge.accept(examine_orientation(ends, scan.acquisition.orientation))
    if supplied.mumap is None or supplied.guessed:
        return Corrections(model.with_mumap(supplied.mumap) if supplied.mumap else model, supplied)
    verdict, mumap, shift_mm = _placed_mumap(model, ends, supplied, window_s)
    judge.accept(verdict)
    return Corrections(model.with_mumap(mumap), supplied, shift_mm)
