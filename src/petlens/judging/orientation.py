"""Which end of the scanner the neck leaves by, against the orientation in the header."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.volume import Volume
from petlens.imaging.levels import activity_quantile
from petlens.judging.verdict import Verdict

SECTION_MM2 = 2500.0  # a slice's level is that of its brightest part of this area: a quarter of a neck
NECK, AIR = 0.25, 0.15  # of the head's level. An FDG neck is at 0.35 or more, and scatter above a head at 0.1 or less
NARROW = 0.8  # a neck has less than this share of the widest slice's area, and a cylinder does not
NECK_MM = 80.0  # that slice is further than this from a neck's end, and nearer to a crown that the scanner cuts off


@dataclass(frozen=True)
class Ends:
    """The level of activity at the scanner's lower and upper ends, over the head's, and whether the upper is a neck."""

    low: float
    high: float
    narrow_above: bool

    @classmethod
    def of(cls, survey: Volume) -> "Ends":
        """From a coarse image of the whole field of view, without attenuation correction."""
        voxel_mm = survey.grid.voxel_mm[0]
        soft = ndimage.gaussian_filter(survey.data, np.array([10, 10, 4]) / voxel_mm)
        ranked = np.sort(soft.reshape(-1, soft.shape[2]), axis=0)
        typical = activity_quantile(soft[..., 2:-2] if soft.shape[2] > 4 else soft, 0.7)
        levels = ranked[-min(round(SECTION_MM2 / voxel_mm**2), len(ranked))] / typical
        areas = (ranked > np.maximum(np.minimum(levels, 1), NECK) * typical / 2).sum(0)
        widest = int(ndimage.uniform_filter1d(areas.astype(float), 5).argmax())
        narrow = areas[-3:].mean() < NARROW * areas[widest] and (len(areas) - widest) * voxel_mm > NECK_MM
        return cls(float(levels[:2].mean()), float(levels[-2:].mean()), bool(narrow))

    @property
    def shows_skin(self) -> bool:
        """Whether a body carries activity out of the scanner. Its skin then holds some; a phantom's wall may not."""
        return max(self.low, self.high if self.narrow_above else 0) > NECK


def examine_orientation(ends: Ends, orientation: str | None) -> Verdict:
    """Head first or feet first. Prone against supine shows only in the attenuation map."""
    stated = orientation or "as given"
    if not ends.shows_skin:
        return Verdict("orientation", f"{stated}; the events show no neck to check that by")
    strain = min(ends.high / NECK, AIR / max(ends.low, 1e-6)) * ends.narrow_above
    if strain <= 1:
        return Verdict("orientation", f"{stated}; the neck lies toward the feet, as it should", strain)
    objection = (
        f"the head is upside down: its neck leaves the scanner where the crown should be, so the patient orientation "
        f"({stated}) has head first and feet first the wrong way round. Give the right one with `orientation`"
    )
    return Verdict("orientation", f"{stated}, though the head is then upside down", strain, objection)
