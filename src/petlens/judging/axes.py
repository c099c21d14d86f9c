"""A scanner's axes, from something that lies in the patient's: the vendor's image of a scan, or its attenuation map.

Both are compared with an image that has no attenuation correction, and so owes nothing to either.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, each
from petlens.core.errors import InputError
from petlens.core.poses import brain_points_mm, move, to_matrices, translation
from petlens.core.volume import Grid, Volume
from petlens.imaging.changes import HEAD_RADIUS_MM, polynomials, rigid_motions
from petlens.imaging.levels import activity_quantile, crown_mm, outline
from petlens.imaging.registration import correlation, register
from petlens.imaging.resampling import coarsen, resample, sample, smooth
from petlens.imaging.symmetry import unfixed_parameters
from petlens.judging.mumap import MISFIT_MM, OUTLINE_TRUES, Search
from petlens.judging.skin import Emission

DETAIL_MM, TREND_MM = 9.0, 36.0  # FWHM: attenuation changes more slowly than the second, so it divides out
ANGLES, SEARCHED_VOXELS, SLIDES_MM = 24, 3000, (-24, -12, 0, 12, 24)
HOPEFUL = 0.8  # of the best start's fit. One with less is too far behind to be worth registering
COMPARED_MM, BLURS_MM = 10.0, (-9.0, -6.0, 0.0, 6.0, 9.0)
BLOCK_MM = 30.0  # errors are taken as independent from one cube of this side to the next
CLEAR_MARGIN = 5.0  # standard errors
LEAST_SHARE = 0.4  # of the difference between two placings that the events must show, where 1 is all of it
# A map settles the axes if it needs at most the first shift across the bore, and all other axes need the second and so
# many times as much. A head seldom moves that far between its map and its scan, and hardly ever to its mirror image.
IN_PLACE_MM, ASTRAY_MM, ASTRAY_FACTOR = 5.0, 8.0, 3.0
RIVAL_OVERLAP = 0.12  # a map that overlaps the head less than the best by this much is no rival


@dataclass(frozen=True, eq=False)
class AxesFit:
    """`matrix` takes a point of the scan's image to the vendor's, and may mirror it.

    `margin` is by how many standard errors the events prefer the best placing to this one.
    """

    matrix: Array
    likeness: float
    margin: float = 0.0


def _detail(image: Volume, known: Array | None = None) -> Volume:
    """An image over its own trend, from the voxels that are `known`."""
    weights = image.holding(np.ones_like(image.data) if known is None else known)
    fine, trend = (
        smooth(image.holding(image.data * weights.data), fwhm_mm).data / smooth(weights, fwhm_mm).data.clip(0.01)
        for fwhm_mm in (DETAIL_MM, TREND_MM)
    )
    return image.holding(fine / (trend + np.float32(0.3 * activity_quantile(trend, 0.5))))


class Comparison:
    """The scan's image beside the vendor's, in every way that the scanner's axes could lie."""

    def __init__(self, emission: Emission, vendor: Volume) -> None:
        image, trusted = emission.image, emission.trusted
        head = outline(coarsen(vendor, 2 * DETAIL_MM / 3), 0.2)
        vendor = resample(vendor, Grid.covering(*head.bounds_mm(TREND_MM), float(image.grid.voxel_mm[0])))
        self.own, self.theirs = _detail(image, trusted), _detail(vendor)
        heads = outline(image.holding(image.data * trusted), 0.5), outline(vendor, 0.4)
        self.centres_mm = [head.centroid_mm() for head in heads]
        self.mask = ndimage.binary_dilation(heads[0].data) & ndimage.binary_erosion(trusted, iterations=2)
        if self.mask.sum() < SEARCHED_VOXELS / 10:
            raise InputError("the scan shows too small an object to compare an image with")
        unfixed = unfixed_parameters(image, trusted, emission.trues)
        self.unfixed = sorted({*unfixed, 3, 4}) if 5 in unfixed else unfixed  # a round phantom cannot have nodded

    def _starts(self) -> list[AxesFit]:
        """For each handedness and each way along the bore, the best turn about it, and that turn plus 180°."""
        voxels = np.random.default_rng(0).permutation(np.argwhere(self.mask))[:SEARCHED_VOXELS]
        points_mm, own = self.own.grid.to_mm(voxels), smooth(self.own, 2 * DETAIL_MM).data[*voxels.T]
        theirs, (from_mm, to_mm), starts = smooth(self.theirs, 2 * DETAIL_MM), self.centres_mm, []
        for across, along in product((1, -1), (1, -1)):
            poses = [
                [[*to_mm[:2], to_mm[2] + slide_mm, 0, 0, 2 * np.pi * step / ANGLES] for slide_mm in SLIDES_MM]
                for step in range(ANGLES)
            ]
            matrices = to_matrices(np.array(poses)) @ np.diag([across, 1, along, 1]) @ translation(-from_mm)
            values = sample(theirs, move(matrices, points_mm).reshape(-1, 3)).reshape(ANGLES, len(SLIDES_MM), -1)
            fits = (values - values.mean(2, keepdims=True)) @ own / (len(own) * own.std() * values.std(2) + 1e-9)
            best = 0 if self.is_round else int(fits.max(1).argmax())
            for step in (best, (best + ANGLES // 2) % ANGLES):
                starts.append(AxesFit(matrices[step, fits[step].argmax()], fits[step].max()))
        return starts

    @property
    def is_round(self) -> bool:
        """Whether the object looks the same when it is turned about the bore."""
        return 5 in self.unfixed

    def _refined(self, start: AxesFit, least: float) -> AxesFit:
        matrix, moved = start.matrix, self.theirs.moved(np.linalg.inv(start.matrix))
        if start.likeness >= least:
            with suppress(InputError):  # they do not overlap
                matrix = matrix @ register(self.own, moved, self.mask, (5.0, 1.0), True, None, self.unfixed, 10_000)
        return AxesFit(matrix, correlation(self.own, self.theirs, self.mask, matrix))

    def _margin(self, best: Array, rival: Array) -> float:
        """Fits own = m + θ d, with m the mean of the two placed images and d half their difference.

        θ is 1 if the best is right, and −1 if its rival is. The fit also allows m a blur, a small move and a smooth
        factor. The margin is θ over its standard error, which comes from the scatter between blocks of voxels.
        """
        one, other = (resample(self.theirs.moved(np.linalg.inv(matrix)), self.own.grid) for matrix in (best, rival))
        mean = one.holding((one.data + other.data) / 2)
        places_mm = self.own.grid.coordinates_mm() - self.centres_mm[0][:, None, None, None]
        places = places_mm / HEAD_RADIUS_MM
        allowed = [np.ones_like(mean.data), mean.data, smooth(mean, DETAIL_MM).data, smooth(mean, TREND_MM).data]
        allowed += [*rigid_motions(np.gradient(mean.data), places), *(mean.data * by for by in polynomials(places))]
        basis = np.column_stack([change[self.mask] for change in allowed]).astype(float)
        pair = np.column_stack([self.own.data[self.mask], (one.data - other.data)[self.mask] / 2])
        own, difference = (pair - basis @ np.linalg.lstsq(basis, pair)[0]).T
        share = own @ difference / (total := difference @ difference + 1e-30)
        blocks = np.unique(np.floor(places_mm[:, self.mask].T / BLOCK_MM) @ (1, 100, 10_000), return_inverse=True)[1]
        error = np.linalg.norm(np.bincount(blocks, difference * (own - share * difference))) / total
        return float(share / (error + 1e-9)) if share > LEAST_SHARE else 0.0

    def ranked(self) -> list[AxesFit]:
        """The best placing, and then its rivals from the smallest margin up."""
        starts = self._starts()
        refined = partial(self._refined, least=HOPEFUL * max(start.likeness for start in starts))
        best, *rivals = sorted(each(refined, starts), key=lambda placing: -placing.likeness)
        margins = each(lambda rival: 0.0 if self.is_round else self._margin(best.matrix, rival.matrix), rivals)
        judged = [AxesFit(rival.matrix, rival.likeness, margin) for rival, margin in zip(rivals, margins)]
        return [best, *sorted(judged, key=lambda placing: placing.margin)]


def misfit_beyond_noise(halves: list[Volume], vendor: Volume, mask: Array) -> float:
    """The root mean square by which the vendor's image would differ from the events' if theirs had no noise.

    `halves` are corrected images of alternate events, so the product of their two differences is free of their noise.
    All are smoothed and scaled to a mean of 1 in the `mask`. Of a few blurs of one side or the other, the best counts.
    """

    def at(blur_mm: float) -> float:
        own_mm, their_mm = np.hypot(COMPARED_MM, [max(-blur_mm, 0), max(blur_mm, 0)])
        images = [*(smooth(half, own_mm) for half in halves), smooth(placed, their_mm)]
        one, other, theirs = (image.data[mask] / (image.data[mask].mean() + 1e-30) for image in images)
        return float(np.sqrt(max(np.mean((one - theirs) * (other - theirs)), 0)))

    placed = resample(vendor, halves[0].grid)
    return min(each(at, BLURS_MM))


def settled_by_map(emission: Emission, mumap: Volume, changes: list[Array]) -> tuple[int, float, float] | None:
    """Which of some changes of the scan's axes puts the head where the map is, if only one does.

    Returns its number, and the shifts across the bore that the map needs with it and with the next best. Along the
    bore, a map may be anywhere, since the couch moves.
    """
    if emission.trues < OUTLINE_TRUES or not (search := Search(emission, mumap)).body.data.any():
        return None
    points_mm, starts = brain_points_mm(emission.image.centroid_mm()), []
    for back in map(np.linalg.inv, changes):
        head, body = search.head.moved(np.linalg.inv(back)), search.body
        starts.append(back @ translation((crown_mm(head) - crown_mm(body)) * (0, 0, 1)))
    overlaps = np.array([search.overlap(start) for start in starts])

    def needs(row: int) -> tuple[float, float]:
        fit = search.refined(starts[row], 6000)
        moves_mm = move(starts[row] @ np.linalg.inv(fit.matrix), points_mm) - points_mm
        return float(np.hypot(*moves_mm.T[:2]).max()), fit.misfit_mm

    rows = np.flatnonzero(overlaps > overlaps.max() - RIVAL_OVERLAP)
    shifts_mm, misfits_mm = np.array(each(needs, rows.tolist())).T
    shifts_mm[misfits_mm > max(MISFIT_MM, 2 * misfits_mm.min())] = np.inf
    best, (least_mm, next_mm) = int(shifts_mm.argmin()), np.sort(np.append(shifts_mm, np.inf))[:2]
    if least_mm > IN_PLACE_MM or misfits_mm[best] > MISFIT_MM or next_mm < max(ASTRAY_MM, ASTRAY_FACTOR * least_mm):
        return None
    return int(rows[best]), float(least_mm), float(next_mm)
