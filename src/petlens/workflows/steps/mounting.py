"""Settles which way a scan's detectors lie, and its times of flight run, before anything depends on either."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from petlens.core.axes import MOST_OFFSET_MM, Axes, along_the_bore
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.io.site_file import Site
from petlens.judging.axes import CLEAR_MARGIN, Comparison, misfit_beyond_noise, settled_by_map
from petlens.judging.events import tof_is_reversed
from petlens.judging.skin import EMISSION_PROMPTS, Emission
from petlens.model.em import Schedule, osem
from petlens.model.field import find_head, survey
from petlens.model.likelihood import Likelihood
from petlens.model.system import SystemModel

COMPARED_PROMPTS, HALF_UPDATES = 6e6, 30
MOST_MISFIT = 0.11  # between two images of one scan
# A registration errs by about this much, so less is taken as none.
LEAST_TURN_DEG, LEAST_OFFSET_MM = 0.5, 1.2
MOST_TILT_DEG = 1.5  # no scanner leans more: an image that does was corrected for motion, or moved in some other way
REVERSED = "The file's times of flight are reversed, since the events lie clearly closer together that way."


def with_right_timing(scan: Scan) -> Scan:
    if scan.scanner.tof_fwhm_ps is None or not tof_is_reversed(scan):
        return scan
    return replace(scan, tof_sign=-scan.tof_sign, notes=[*scan.notes, REVERSED])


def emission_of(model: SystemModel, window_s: tuple[float, float], prompts: float = EMISSION_PROMPTS) -> Emission:
    model, blocks = model.during(*window_s), model.scan.blocks(*window_s)
    return Emission.of(replace(model, head=find_head(survey(model, blocks))), blocks, prompts)


def with_site(scan: Scan, site: Site | None) -> Scan:
    if site is None:
        return scan
    if (site.scanner.casefold(), site.detectors) != (scan.scanner.name.casefold(), len(scan.scanner)):
        raise InputError(
            f"`site` is of the scanner {site.scanner[:40]!r}, and this scan of another: {scan.scanner.name!r}"
        )
    if site.axes is None:
        return scan
    if scan.axes_from != "as given":
        return scan.with_axes(site.axes, "as the site measured them")
    # The site's axes are for a patient who lies head first and supine, and the given ones for this patient.
    lying = scan.to_ras @ np.linalg.inv(Axes(site.axes.letters).to_ras())
    if np.linalg.det(lying) < 0 or abs(lying[2, 2]) < 0.5:
        raise InputError(
            f"`site` has the axes {site.axes.letters}, and no patient could lie so that they become the "
            f"{scan.axes.letters} of `axes`: give only one"
        )
    return scan.with_axes(Axes.of(lying @ site.axes.to_ras()), "as given, with the site's turn and offset")


def with_known_axes(scan: Scan, mumap: Callable[[], Volume | None]) -> Scan:
    """Refuses a scan whose axes are a guess, unless its attenuation map lies where only one choice puts the head."""
    if scan.axes_from is not None:
        return scan
    if (head_map := mumap()) is not None:
        choices, orientation = along_the_bore(), scan.acquisition.orientation
        changes = [axes.to_ras(orientation) @ np.linalg.inv(scan.to_ras) for axes in choices]
        if found := settled_by_map(emission_of(SystemModel.of(scan), (0, scan.duration_s)), head_map, changes):
            row, least_mm, next_mm = found
            others = f"any others {next_mm:.0f} mm or more" if np.isfinite(next_mm) else "no others fit it"
            account = f"by the attenuation map, which they leave {least_mm:.1f} mm out of place, and {others}"
            scan = scan.with_axes(choices[row], account)
            scan.notes.append(f"The file's axes are taken as {scan.axes}, {account}. Confirm them with `calibrate`.")
            return scan
    raise InputError(
        f"which of the axes in {scan.format} is the patient's left is not known"
        f"{', and the attenuation map does not settle it' * (head_map is not None)}: give `site`, from calibrate with "
        "the vendor's `image` of a scan; or `axes`, if you know them"
    )


@dataclass(frozen=True, eq=False)
class Mounting:
    """What the vendor's image shows of a scanner's axes. The `scan` has the best, and `vendor` lies on its head."""

    scan: Scan
    vendor: Volume
    margin: float
    account: str

    @property
    def settled(self) -> bool:
        return self.margin >= CLEAR_MARGIN


def _kept(to_ras: Array, orientation: str | None) -> tuple[Axes, str]:
    """The part of a registration that belongs to the scanner, and not to this scan; and a word on any other part."""
    tilt_deg, offset_mm, to_ras = np.degrees(np.arccos(min(abs(to_ras[2, 2]), 1))), to_ras[:3, 3], to_ras.copy()
    moved, far = tilt_deg > MOST_TILT_DEG, np.abs(offset_mm) > MOST_OFFSET_MM
    to_ras[:3, 3] = offset_mm * (np.abs(offset_mm) > LEAST_OFFSET_MM) * ~far * (not moved and not far[:2].any())
    axes = Axes.of(to_ras, orientation)
    if abs(axes.turn_deg) < (3 * tilt_deg if moved else LEAST_TURN_DEG):
        axes = replace(axes, turn_deg=0.0)
    if moved:
        return (
            axes,
            f" The image is tilted by {tilt_deg:.1f}°, so it has been moved, and shows no offset or small turn.",
        )
    couch = f" Its zero lies {np.abs(offset_mm).max():.0f} mm away, which is taken as the couch's doing."
    return axes, couch * bool(far.any())


def by_image(model: SystemModel, window_s: tuple[float, float], vendor: Volume, holds_couch: bool) -> Mounting:
    """If the `vendor`'s coordinates may still hold the couch's position, they show no offset along the bore."""
    scan, orientation = model.scan, model.scan.acquisition.orientation
    best, *rivals = Comparison(emission_of(model, window_s, COMPARED_PROMPTS), vendor).ranked()
    tied = [best, *(rival for rival in rivals if rival.margin < CLEAR_MARGIN)]
    chosen, margin = max(tied, key=lambda placing: np.trace(placing.matrix)), rivals[0].margin
    axes, aside = _kept(chosen.matrix @ scan.to_ras, orientation)
    if holds_couch:
        axes = replace(axes, offset_mm=(*axes.offset_mm[:2], 0.0))
    if len(tied) == 1:
        next_best = _kept(rivals[0].matrix @ scan.to_ras, orientation)[0].letters
        account = (
            f"The scanner's axes are {axes}. They beat the next best, {next_best}, by {margin:.0f} standard errors."
        )
        if scan.axes_from is not None and axes.letters != scan.axes.letters:
            account += f" Without this site file they are taken as {scan.axes.letters}, which is wrong."
    else:
        letters = dict.fromkeys(_kept(each.matrix @ scan.to_ras, orientation)[0].letters for each in tied)
        axes, aside = replace(scan.axes, letters=axes.letters), ""
        account = (
            f"The object is too symmetric, or its counts too few, to settle a mirror: {', '.join(letters)} fit about "
            f"as well, with a margin of {margin:.1f} standard errors where {CLEAR_MARGIN:g} are needed. So left and "
            "right are not proved, and this image adds no axes to site.toml. Use a scan of a head, or of a phantom "
            "with a marker on one side."
        )
    mounted = scan.with_axes(axes, "by the vendor's image" if len(tied) == 1 else scan.axes_from)
    placed = vendor.moved(mounted.to_ras @ np.linalg.inv(chosen.matrix @ scan.to_ras))
    return Mounting(mounted, placed, margin, account + aside)


def check_same_scan(model: SystemModel, image: Volume, vendor: Volume, mask: Array) -> float:
    """Refuse the image of another head. `image` is the model's own, and the `mask` on its grid."""
    blocks = model.scan.sample(model.scan.blocks(*model.window_s), COMPARED_PROMPTS)
    halves = [
        osem(half, Schedule.of(model.scan, half.blocks, image.grid.voxel_mm[0], HALF_UPDATES))
        for half in Likelihood(model, blocks, image.grid).subsets(2)
    ]
    if (misfit := misfit_beyond_noise(halves, vendor, mask)) > MOST_MISFIT:
        raise InputError(
            f"the image is not of this scan: whichever way the axes lie, it differs from the events' by {misfit:.0%} "
            f"beyond their noise, where {MOST_MISFIT:.0%} is allowed. Or else `mumap` or `hardware` is wrong or missing"
        )
    return misfit
