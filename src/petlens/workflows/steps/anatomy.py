"""The subject's T1 and labels, placed on an image of the scan."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.judging.labels import covers_part_of_brain, examine_carried, examine_labels
from petlens.judging.t1 import examine_t1
from petlens.judging.verdict import Judge


@dataclass(frozen=True, eq=False)
class Anatomy:
    """With a `t1`, the labels lie in its space. `to_t1` takes a point of the reference position there.

    A `movable` one was placed by petlens, and the events may place it better.
    """

    regions: Regions | None = None
    t1: Volume | None = None
    to_t1: Array | None = None
    movable: bool = False

    def __post_init__(self) -> None:
        if self.t1 is None and self.to_t1 is not None:
            raise InputError("`t1_transform` needs `t1`")

    def placed(self, pet: Volume, head: Volume, align: bool, judge: Judge) -> "Anatomy":
        """With the labels in the reference position. `head` is a mask of where the activity is."""
        regions, to_t1, free = self.regions, self.to_t1, align and self.to_t1 is None
        if self.t1 is not None:
            verdict, matrix = examine_t1(
                pet, head, self.t1, None if free else np.linalg.inv(np.eye(4) if to_t1 is None else to_t1)
            )
            judge.accept(verdict)
            regions, to_t1 = None if regions is None else regions.moved(matrix), np.linalg.inv(matrix)
        if regions is None:
            return replace(self, to_t1=to_t1)
        if self.t1 is None:
            verdict, regions = examine_labels(pet, regions, align)
        else:
            verdict = examine_carried(pet, head, regions)
        judge.accept(verdict)
        return Anatomy(
            regions, self.t1, to_t1, free and verdict.objection is None and not covers_part_of_brain(regions)
        )

    def following(self, regions: Regions) -> "Anatomy":
        """The same labels in a better place, with the T1 moved along."""
        assert self.regions is not None
        back = self.regions.labels.affine @ np.linalg.inv(regions.labels.affine)
        return replace(self, regions=regions, to_t1=None if self.to_t1 is None else self.to_t1 @ back)
