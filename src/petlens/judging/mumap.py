"""An attenuation map: found wherever it lies, registered to the events, and tested by how its outline fits theirs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import (
    PARAMETERS,
    about,
    brain_points_mm,
    displacement_mm,
    to_matrices,
    to_parameters,
    translation,
)
from petlens.core.volume import MATTER_PER_CM, Volume
from petlens.imaging.levels import bright, crown_mm, outline
from petlens.imaging.registration import MOST_SAMPLES, register
from petlens.imaging.resampling import coarsen, resample, smooth
from petlens.imaging.symmetry import unfixed_parameters
from petlens.judging.skin import REACH_MM, Emission, body_of, skin_offsets_mm
from petlens.judging.verdict import UNALIGNED_MM, Verdict

MISFIT_MM = 4.0  # of seven patches of skin in ten. A head that is 5% larger lies this far out
CLEAR_MM = 2.0  # under this, no other place or orientation could fit clearly better
OUTSIDE_SHARE, OUTSIDE_MM = 0.1, 6.0  # of the clear activity may lie this far outside the map's tissue
# Registration moves a map that is in place by about this much, somewhere in the brain. Half a millimetre of that tilts
# the image by ±2%. Beyond the second figure, the error no longer matters to the choice.
REGISTRATION_MM, NEARBY_MM = 1.3, 6.0
FAR_MM = 60.0  # a map from further away was made on another couch
OUTLINE_TRUES = 1e5  # with fewer, the skin is lost in the noise
SURE_TRUES = 4e5  # with fewer, registration errs by millimetres, so it must be seen to help
HEAD_RADIUS_MM = 90.0
STAYING_OVERLAP = 0.03  # another start must overlap the head by this much more than the map does where it is
OTHER_START_MM, LEAST_OVERLAP = (
    5.0,
    0.3,
)  # a second start is worth registering if it differs so much, and is on the head
# With many counts, the registration is surer than the skin's misfit. With few, it must also improve that.
WORSE_IF_SURE_MM, BETTER_IF_UNSURE_MM = 1.0, 0.5
FLIP_SAMPLES = 3000  # enough to tell whether another orientation fits
FLIPS = {
    "upside down, or the patient orientation has head first and feet first the wrong way round": [
        (1, 1, -1),
        (1, -1, -1),
    ],
    "back to front, or the patient orientation has prone and supine the wrong way round": [(-1, -1, 1)],
}


@dataclass(frozen=True, eq=False)
class Fit:
    """The map, moved by `matrix`, against the events."""

    emission: Emission
    mumap: Volume
    matrix: Array

    @cached_property
    def _found_mm(self) -> Array:
        return skin_offsets_mm(self.emission, self.mumap.moved(self.matrix))

    @property
    def offsets_mm(self) -> Array:
        return np.nan_to_num(self._found_mm, nan=REACH_MM)

    @property
    def misfit_mm(self) -> float:
        return float(np.percentile(np.abs(self.offsets_mm), 70))

    @property
    def eccentricity_mm(self) -> float:
        """How unevenly deep under the map's surface the activity ends: little, inside a cold scalp that is in place."""
        found_mm = self._found_mm[~np.isnan(self._found_mm)]
        return float(np.abs(found_mm - np.median(found_mm)).mean()) if len(found_mm) > 3 else np.inf

    @cached_property
    def outside(self) -> float:
        """The share of the clear activity that the map leaves in the air."""
        image = self.emission.image
        soft = smooth(image.holding(image.data * self.emission.trusted), 12)
        tissue = resample(self.mumap.moved(self.matrix), image.grid).data > MATTER_PER_CM
        near = ndimage.binary_dilation(tissue, iterations=max(round(OUTSIDE_MM / image.grid.voxel_mm[0]), 1))
        return float(np.average(~near, weights=soft.data * bright(soft, 0.7)))

    def shift_mm(self, start: Array | None = None) -> float:
        """The furthest that `matrix` moves any part of the brain from where `start` has it."""
        points_mm, start = brain_points_mm(self.emission.image.centroid_mm()), np.eye(4) if start is None else start
        return float(displacement_mm(np.linalg.inv(self.matrix), np.linalg.inv(start), points_mm))


class Search:
    """Registers a map by mutual information, keeping the pose parameters that the object cannot fix."""

    def __init__(self, emission: Emission, mumap: Volume) -> None:
        self.emission, image = emission, emission.image
        self.mumap, self.coarse = mumap, coarsen(mumap, 2.0, 40.0)
        self.body = body_of(coarsen(self.coarse, 4.0, 24.0))
        self.head = outline(image.holding(image.data * emission.trusted), 0.35)
        self.unfixed = unfixed_parameters(image, emission.trusted, emission.trues)
        mask = ndimage.binary_fill_holes(bright(smooth(image, 8), 0.15))
        self._mask = (ndimage.distance_transform_edt(~mask, sampling=image.grid.voxel_mm) < 12) & emission.trusted
        self._rooted = image.holding(np.sqrt(smooth(image, 3).data))

    def at(self, matrix: Array) -> Fit:
        return Fit(self.emission, self.mumap, matrix)

    def overlap(self, matrix: Array) -> float:
        """Dice's, between the map's body and the events'."""
        body = resample(self.body.moved(matrix), self.head.grid).data * self.emission.trusted
        return float(2 * body[self.head.data].sum() / (body.sum() + self.head.data.sum()))

    def by_crown(self, signs: tuple[int, int, int] = (1, 1, 1)) -> Array:
        """The matrix that reverses some of the map's axes, and puts its crown on that of the events."""
        flip = about(np.diag([*signs, 1.0]), self.body.grid.centre_mm)
        if not self.body.data.any():
            return flip
        return translation(crown_mm(self.head) - crown_mm(self.body.moved(flip))) @ flip

    def refined(self, start: Array, samples: int = MOST_SAMPLES) -> Fit:
        try:
            moved = self.coarse.moved(start)
            to_map = register(self._rooted, moved, self._mask, (6.0, 3.0, 1.8), False, None, self.unfixed, samples)
        except InputError:  # they do not overlap
            return self.at(start)
        return self.at(np.linalg.inv(to_map) @ start)


def _best_place(search: Search, starts: list[Array], shows_skin: bool) -> Fit:
    """The first of `starts` is where the map is."""
    emission, here = search.emission, search.at(starts[0])
    overlaps = [search.overlap(start) + STAYING_OVERLAP * (start is starts[0]) for start in starts]
    ranked = [starts[row] for row in np.argsort(overlaps)[::-1]]
    if emission.trues < OUTLINE_TRUES:
        return here if here.outside <= OUTSIDE_SHARE else search.refined(ranked[0])
    found = search.refined(ranked[0])
    if shows_skin and found.misfit_mm > CLEAR_MM:
        others = [
            start
            for start in ranked[1:]
            if search.at(start).shift_mm(ranked[0]) > OTHER_START_MM and search.overlap(start) > LEAST_OVERLAP
        ]
        found = min([found, *map(search.refined, others[:1])], key=lambda fit: fit.misfit_mm)
    if here.outside > OUTSIDE_SHARE:
        return found
    if not shows_skin and found.misfit_mm > MISFIT_MM:
        # Activity may lie anywhere in a round phantom, but a brain has only one place in a head.
        body = search.body.holding(search.body.data.astype(np.float32))
        is_round = unfixed_parameters(body, np.ones_like(search.body.data))
        return here if is_round or found.eccentricity_mm > here.eccentricity_mm + 1 else found
    allowed_mm = WORSE_IF_SURE_MM if emission.trues > SURE_TRUES else -BETTER_IF_UNSURE_MM
    return found if found.misfit_mm < here.misfit_mm + allowed_mm else here


def _flipped(search: Search, to_beat_mm: float) -> tuple[float, str]:
    """The misfit of the map in its best other orientation, and what that would mean."""
    starts = [(search.by_crown(signs), cause) for cause, flips in FLIPS.items() for signs in flips]
    fits = [(search.refined(start, FLIP_SAMPLES), cause) for start, cause in starts]
    best, cause = min(fits, key=lambda pair: pair[0].misfit_mm)
    again = [search.refined(best.matrix)] if CLEAR_MM < best.misfit_mm < to_beat_mm else []
    return min(fit.misfit_mm for fit in [best, *again]), cause


def _objection(search: Search, fit: Fit, shows_skin: bool) -> tuple[float, str]:
    """The strain, and what to say if it is over 1."""
    uncovered = (
        fit.outside / OUTSIDE_SHARE,
        f"the attenuation map is not of this head, or does not cover it: {fit.outside:.0%} of the activity is outside",
    )
    if search.emission.trues < OUTLINE_TRUES:
        return uncovered
    strain = fit.misfit_mm / MISFIT_MM if shows_skin else 0.0
    said = f"the outline of the attenuation map misses the skin in the events by {fit.misfit_mm:.1f} mm"
    if fit.misfit_mm > CLEAR_MM and (shows_skin or uncovered[0] > 1):
        flipped_mm, cause = _flipped(search, fit.misfit_mm)
        if (better := fit.misfit_mm / max(2 * flipped_mm, CLEAR_MM)) > 1 and flipped_mm < MISFIT_MM:
            return max(strain, better), f"{said}, and by {flipped_mm:.1f} mm when turned: the map is {cause}"
    larger = -float(np.median(fit.offsets_mm)) / HEAD_RADIUS_MM
    size = f", about {abs(larger):.0%} {'larger' if larger > 0 else 'smaller'}" if 0.03 < abs(larger) < 0.25 else ""
    return (strain, f"{said}: the map is not of this head{size}") if strain > min(uncovered[0], 1) else uncovered


def _without_couch(search: Search) -> Volume:
    near = ndimage.binary_dilation(search.body.data, iterations=2)
    return search.mumap.holding(search.mumap.data * (resample(search.body.holding(near), search.mumap.grid).data > 0.5))


def examine_mumap(
    emission: Emission, mumap: Volume, from_dicom: Array, shows_skin: bool, align: bool
) -> tuple[Verdict, Volume, float | None]:
    """The verdict, the map as it should be used, and how far it was moved, if it was.

    `from_dicom` is where the map would be if it still had its DICOM coordinates. Without `shows_skin`, the map may
    be larger than the activity, as a phantom is. A map that fails stays where it is, unless that is far away.
    """
    search = Search(emission, mumap)
    starts = [np.eye(4), from_dicom, search.by_crown()]
    fit = _best_place(search, starts, shows_skin)
    strain, objection = _objection(search, fit, shows_skin)
    shift_mm = fit.shift_mm()
    if not align and shift_mm / UNALIGNED_MM > strain <= 1:
        strain = shift_mm / UNALIGNED_MM
        objection = (
            f"the attenuation map lies {shift_mm:.0f} mm from the head in the events: leave out `align_mumap=False`"
        )
    judged = emission.trues >= OUTLINE_TRUES and (shows_skin or fit.misfit_mm <= MISFIT_MM)
    tested = (
        f"its outline is within {fit.misfit_mm:.1f} mm of the skin in the events"
        if judged
        else (f"the events show no skin to test it by, but it holds {1 - fit.outside:.0%} of the activity")
    )
    helps = strain <= 1 or search.at(starts[0]).outside > fit.outside + OUTSIDE_SHARE
    moved = align and shift_mm > REGISTRATION_MM and helps
    if moved and shift_mm < NEARBY_MM:
        # Of a small shift, part is the registration's own error. James and Stein's rule keeps the rest.
        fit = search.at(to_matrices(to_parameters(fit.matrix) * (1 - (REGISTRATION_MM / shift_mm) ** 2)))
        shift_mm = fit.shift_mm()
    if not moved:
        done = "used where it was" + (f", {shift_mm:.1f} mm from its best fit" if shift_mm > 0 else "")
    else:
        done = f"aligned to the head, which moved it by up to {shift_mm:.1f} mm"
        if search.unfixed:
            kept = ", ".join(PARAMETERS[each] for each in search.unfixed)
            done += f", but not in {kept}, which the object's shape cannot fix"
        if min(fit.shift_mm(start) for start in starts[:2]) > FAR_MM:
            mumap, done = _without_couch(search), f"{done}, and cleared of anything that it lay on"
    verdict = Verdict("mumap", f"{done}; {tested}", strain, objection if strain > 1 else None, judged)
    return (verdict, mumap.moved(fit.matrix), shift_mm) if moved else (verdict, mumap, None)
