"""Labels: registered to an image of the scan, and tested by whether they would fit it better resized or turned over."""

from functools import partial

import numpy as np
from scipy import ndimage

from petlens.core.compute import each
from petlens.core.errors import InputError
from petlens.core.poses import brain_points_mm, displacement_mm, translation
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.imaging.label_fit import COARSE_MM, FINE_MM, STRETCHES, LabelModel, Placing, Target
from petlens.imaging.levels import crown_mm, filled_by_slice, outline
from petlens.imaging.resampling import coarsen, region_means, sample
from petlens.imaging.symmetry import unfixed_parameters
from petlens.judging.verdict import UNALIGNED_MM, Verdict

LEAST_ML = 400.0  # less than this is too small a part of the brain to find by its contrast alone
FLATTEST = 0.55  # the least extent of the labels over their greatest: about 0.7 for a brain, and 0.4 for a hemisphere
UNEXPLAINED = 0.2  # of the coarse image's variance. Noise alone leaves 0.05 of an image of 200,000 prompts
# Two atlases of one head differ in length by 2%. The more of the image is noise, the less sure is its own length.
SIZE_SHARE, SIZE_PER_UNEXPLAINED = 0.05, 0.2
TURNED_BETTER = 1.15  # times the misfit of the labels when turned over
CARRIED_MM = 8.0  # the labels' own fit can be 5 mm out where the tracer hardly shows the brain
SCALP_MM = 5.0  # the events' crown is the brain's own for some tracers, and about twice this much higher for others
FLIPS = {(1, 1, -1): "upside down", (-1, -1, 1): "back to front", (1, -1, -1): "upside down and back to front"}


class _Search:
    def __init__(self, pet: Volume) -> None:
        self.target, coarse = Target.of(pet), coarsen(pet, 4.0)
        unfixed = unfixed_parameters(coarse, ndimage.binary_erosion(coarse.data > 0, iterations=3))
        self.free = [parameter for parameter in range(6) if parameter not in unfixed]
        rooted = self.target.levels[FINE_MM]
        self.head = outline(rooted.holding(rooted.data**2), 0.35)

    def found(self, template: LabelModel, anywhere: bool = True) -> Placing:
        """Coarsely, from crown on crown and, if `anywhere`, from where the labels are and from centre on centre."""
        starts = [translation(crown_mm(self.head) - (0, 0, SCALP_MM) - crown_mm(template.brain))]
        if anywhere:
            starts = [np.eye(4), *starts, translation(self.head.centroid_mm() - template.brain.centroid_mm())]
        here, *others = (template.fit(self.target, COARSE_MM, start, self.free) for start in starts)
        best = min([here, *others], key=lambda placing: placing.misfit)
        return best if TURNED_BETTER * best.misfit < here.misfit else here

    def examined(self, regions: Regions) -> tuple[Placing, float, str]:
        """The labels' place, the strain, and what to say if that is over 1."""

        def sought(signs: tuple[int, int, int]) -> tuple[LabelModel, Placing]:
            template = LabelModel(regions if (unturned := min(signs) > 0) else regions.moved(np.diag([*signs, 1.0])))
            return template, self.found(template, unturned)

        (template, *_), (coarse, *flipped) = zip(*each(sought, [(1, 1, 1), *(FLIPS if len(self.free) == 6 else ())]))
        placed = template.fit(self.target, FINE_MM, coarse.matrix, self.free)
        if flipped:  # a round phantom fits as well either way up
            turned = {cause: placing.misfit for cause, placing in zip(FLIPS.values(), flipped)}
            cause = min(turned, key=turned.__getitem__)
            better = min(coarse.misfit, 1e3) / max(turned[cause], 1e-9) / TURNED_BETTER
        else:
            better, cause = 0.0, ""
        freely = partial(template.fit, self.target, free=[*self.free, *STRETCHES])
        starts = placed.matrix, freely(COARSE_MM, coarse.matrix).matrix
        stretched = min(each(partial(freely, FINE_MM), starts), key=lambda placing: placing.unexplained)
        stretches, allowed = stretched.stretches, SIZE_SHARE + SIZE_PER_UNEXPLAINED * stretched.unexplained
        larger = np.expm1(-stretches.mean())
        doubts = [
            (better, f"they are {cause}, or the patient orientation is wrong"),
            (
                abs(stretches.mean()) / allowed,
                f"they are of another head, about {abs(larger):.0%} {'larger' if larger > 0 else 'smaller'}",
            ),
            (np.abs(stretches).max() / allowed / 2, "they are of a head of another shape"),
            (coarse.unexplained / UNEXPLAINED, "are they of this head, and of its whole brain?"),
        ]
        strain, cause = max(doubts)
        return placed, float(strain), f"the labels do not fit the image: {doubts[0][1] if better > 1 else cause}"


def covers_part_of_brain(regions: Regions) -> bool:
    extents_mm = np.ptp(np.concatenate(regions.voxels), axis=0) * regions.labels.grid.voxel_mm
    return regions.volumes_ml.sum() < LEAST_ML or extents_mm.min() < FLATTEST * extents_mm.max()


def examine_size(regions: Regions, align: bool) -> Verdict:
    """What can be said before there is an image."""
    objection = (
        f"the labels cover {regions.volumes_ml.sum():.0f} ml, too little of the brain to register: give their `t1`, "
        "the whole segmentation that they come from or, if they are already in the scan's reference position, "
        "`align_labels=False`"
    )
    account = "used where they were; they cover too little of the brain to be tested against the events"
    return Verdict(
        "labels", account, None, objection if align and covers_part_of_brain(regions) else None, tested=False
    )


def _shift_mm(placed: Placing, regions: Regions) -> float:
    return float(displacement_mm(placed.matrix, np.eye(4), brain_points_mm(regions.centre_mm)))


def examine_carried(pet: Volume, head: Volume, regions: Regions) -> Verdict:
    """Labels that their T1 has placed. A few can only be tested by whether they lie in the `head`, a mask."""
    objection = "the labels do not lie in the space of `t1`: carried by it, they are {} the brain in the events"
    if covers_part_of_brain(regions):
        inside = sample(head.holding(filled_by_slice(head.data).astype(np.float32)), regions.centroids_mm)
        strain = 2 * (1 - float(np.average(inside, weights=regions.volumes_ml)))
        account = "carried by the T1; they cover too little of the brain to test that they were drawn on it"
        return Verdict("labels", account, strain, objection.format("outside") if strain > 1 else None, tested=False)
    placed, strain, misfit = _Search(pet).examined(regions)
    shift_mm = _shift_mm(placed, regions)
    objection = misfit if strain > 1 else objection.format(f"{shift_mm:.0f} mm from")
    strain = max(strain, shift_mm / CARRIED_MM)
    account = f"carried by the T1 to {shift_mm:.1f} mm from their own best fit to the image"
    return Verdict("labels", account, strain, objection if strain > 1 else None)


def examine_labels(pet: Volume, regions: Regions, align: bool) -> tuple[Verdict, Regions]:
    """The verdict, and the labels as they should be used. Labels that fail stay where they are."""
    if covers_part_of_brain(regions):
        if not np.nan_to_num(region_means(pet, regions)).any():
            raise InputError("the labels lie outside the image")
        return examine_size(regions, align), regions
    placed, strain, objection = _Search(pet).examined(regions)
    shift_mm = _shift_mm(placed, regions)
    fit = f"they explain {1 - placed.unexplained:.0%} of its variance"
    if not align and shift_mm / UNALIGNED_MM > strain <= 1:
        strain = shift_mm / UNALIGNED_MM
        objection = f"the labels lie {shift_mm:.0f} mm from the brain in the events: leave out `align_labels=False`"
    if align and strain <= 1:
        account = f"aligned to the image, which moved them by up to {shift_mm:.1f} mm; {fit}"
        return Verdict("labels", account, strain), regions.moved(placed.matrix)
    account = f"used where they were, {shift_mm:.1f} mm from their best fit to the image, where {fit}"
    return Verdict("labels", account, strain, objection if strain > 1 else None), regions
