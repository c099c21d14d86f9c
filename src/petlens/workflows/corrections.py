"""Puts together the model of a scan from whatever the user has, and says what was missing."""

from dataclasses import replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency
from petlens.core.errors import InputError
from petlens.core.poses import Poses
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.imaging.alignment import align_mumap, check_covered, covered
from petlens.io.mmr_norm import Norm
from petlens.io.petlink import SINGLES_BUCKETS
from petlens.physics.attenuation import Attenuation
from petlens.physics.singles import estimate_singles
from petlens.reconstruction.model import Model
from petlens.reconstruction.preview import coarse_image, find_head, image_grid

SINGLES_PROMPTS = 3e8
ALIGNING_PROMPTS = (5e5, 6e6)  # the fewest that can, and the most that are used
MIN_PROMPTS = 1000
NOT_MADE = {
    "ATTN SCAT": (
        "There is no attenuation map: the image is not corrected for attenuation or scatter, and is not quantitative."
    ),
    "RAN": "The scan holds no delayed events, so randoms are not corrected.",
    "DECY": "The scan does not give the half-life, so decay is not corrected.",
    "DTIM": "Dead time is not corrected: that needs a norm file, and singles rates in the scan.",
    "PMOT": "No poses were given, so motion is not corrected.",
}


class Corrections:
    """`applied` lists DICOM's codes for the corrections made."""

    def __init__(
        self,
        scan: Scan,
        poses: Poses | None,
        norm: Norm | None,
        hardware: Volume | None,
        mumap: Volume | None,
        align: bool,
    ) -> None:
        self.scan, self.norm = scan, norm
        self.notes = list(scan.notes)
        self.facts: dict[str, str] = {}
        self.mumap_shift_mm: float | None = None
        blocks = scan.blocks()
        if scan.prompts.sum(dtype=np.int64) < MIN_PROMPTS:
            raise InputError(f"the scan holds under {MIN_PROMPTS:,} prompts, too few for an image")
        singles = estimate_singles(scan, blocks, SINGLES_PROMPTS)
        if norm is not None:
            efficiency, self.facts["Efficiencies"] = norm.efficiency(scan.scanner), "the norm file"
        elif (own := scan.efficiency()) is not None:
            efficiency, self.facts["Efficiencies"] = own, "the scan's own tables"
        else:
            efficiency = Efficiency.of_crystals(singles.efficiency)
            self.facts["Efficiencies"] = "geometry, and crystals estimated from the delayeds"
        self.model = Model(scan, self._poses(poses), efficiency, singles.rates)
        if hardware is not None:
            self.model = replace(self.model, hardware=Attenuation.of(hardware, scan.scanner.max_slope, 3.5, 126))
        self.head = find_head(self.model, blocks)
        if mumap is not None:
            self.model = self.model.with_mumap(self._placed(mumap, blocks, align))
        made = {
            "ATTN SCAT": mumap is not None,
            "RAN": scan.delayeds.any(),
            "DECY": scan.acquisition.half_life_s is not None,
            "DTIM": norm is not None and len(scan.singles) > 0,
            "PMOT": poses is not None,
        }
        self.applied = ["NORM", *(code for codes, done in made.items() if done for code in codes.split())]
        if hardware is None and mumap is not None:
            self.notes.append("There is no hardware map, so attenuation by the bed and coils is not corrected.")
        self.notes += [NOT_MADE[codes] for codes, done in made.items() if not done]

    def _poses(self, poses: Poses | None) -> Poses:
        duration_s = self.scan.duration_s
        if poses is None:
            return Poses.still(duration_s)
        first_s, last_s = poses.onset_s[0], poses.onset_s[-1] + poses.duration_s[-1]
        if first_s > duration_s or last_s < 0:
            raise InputError(
                f"the poses run from {first_s:.0f} to {last_s:.0f} s and the scan from 0 to {duration_s:.0f} s, "
                "so nothing overlaps"
            )
        if max(first_s, 0) + max(duration_s - last_s, 0) > max(0.02 * duration_s, 2):
            self.notes.append(
                f"The poses cover only {max(first_s, 0):.0f} to {min(last_s, duration_s):.0f} s; outside that, "
                "the nearest is held."
            )
        return poses

    def _placed(self, mumap: Volume, blocks: Array, align: bool) -> Volume:
        prompts = self.scan.prompts.sum(dtype=np.int64)
        enough = prompts >= ALIGNING_PROMPTS[0]
        grid = image_grid(self.model, self.head, 3.0 if enough and align else 6.0)
        uncorrected = coarse_image(self.model, blocks, grid, 30 if enough else 10, ALIGNING_PROMPTS[1])
        if not (align and enough):
            check_covered(covered(uncorrected, mumap, np.eye(4)))
            why = ": the scan has too few counts to align it" if align else ""
            self.facts["Attenuation map"] = f"used where it was{why}"
            return mumap
        found = align_mumap(uncorrected, mumap, [np.eye(4), self.scan.acquisition.from_dicom(mr=False)])
        self.mumap_shift_mm = found.shift_mm
        self.facts["Attenuation map"] = f"aligned to the head, which moved it by up to {found.shift_mm:.1f} mm"
        return mumap.moved(found.matrix)

    def during(self, start_s: float, stop_s: float) -> Model:
        """The model with a window's dead time."""
        if self.norm is None or len(self.scan.singles) == 0:
            return self.model
        times_s, bucket, rate = self.scan.singles.T
        apart_s = np.maximum(np.maximum(start_s - times_s, times_s - stop_s), 0)
        near = apart_s <= apart_s.min() + 2  # buckets are polled every 2 s
        counts = np.bincount(bucket[near].astype(int), minlength=SINGLES_BUCKETS)
        sums = np.bincount(bucket[near].astype(int), rate[near], SINGLES_BUCKETS)
        rates = np.where(counts > 0, sums / np.maximum(counts, 1), rate[near].mean())
        live = self.norm.live_fraction(self.scan.scanner, rates)
        return replace(self.model, efficiency=self.model.efficiency.scaled(live))
