"""The scanner's scale, from a uniform phantom; or its axes and scale, from the vendor's image of any scan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from petlens.core.compute import without_blas_threads
from petlens.core.errors import InputError, check_range
from petlens.core.volume import Volume
from petlens.io import site_file
from petlens.io.images.concentrations import as_concentration
from petlens.io.outputs.folder import Stage
from petlens.io.site_file import Site
from petlens.judging.verdict import Judge
from petlens.model.system import SystemModel
from petlens.quantification.phantom import Level, relative_level, uniform_level
from petlens.report import methods
from petlens.report.content import Section
from petlens.workflows.arguments.inputs import ImageLike, Inputs, NormLike, ScanLike, SiteLike
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.arguments.windows import windows_of
from petlens.workflows.info import scan_line
from petlens.workflows.recon import check_together
from petlens.workflows.results.base import Result
from petlens.workflows.steps.anatomy import Anatomy
from petlens.workflows.steps.corrections import Supplied, corrections_for
from petlens.workflows.steps.images import Frames
from petlens.workflows.steps.mounting import Mounting, by_image, check_same_scan

VOXEL_MM = 4.0  # the level does not depend on it, and these are quick


@dataclass(eq=False)
class CalibrationResult(Result):
    """A scanner's calibration.

    Attributes:
        site: the content of site.toml.
        error: the standard error of the calibration, as a share of it. That of the assay or the vendor is not in it.
        spread: the standard deviation of the smoothed image about the phantom's mean or the vendor's image, as a share.
        margin: with an image, the standard errors by which the best axes beat the next. Under 5, none are kept.
    """

    command = "calibrate"
    title = "Calibration"
    site: Site
    error: float
    spread: float
    settings: dict[str, Any] = field(default_factory=dict)
    margin: float | None = None
    image: Volume | None = None
    level: Level | None = None
    mounting: Mounting | None = None

    def _stages(self) -> list[Stage]:
        summary = self.facts | {"error": self.error, "spread": self.spread, "margin": self.margin}
        files = {site_file.NAME: partial(site_file.write_site, site=self.site)}
        return [Stage("calibrate", self.sources, self.settings, files, summary)]

    def _describe(self) -> list[Section]:
        from petlens.report.calibration import phantom_section, vendor_section

        assert self.image is not None and self.level is not None
        shown = self.site.calibration, self.level, self.image
        found = self.mounting
        section = phantom_section(*shown) if found is None else vendor_section(*shown, found.vendor, found.account)
        section.notes, section.facts = self.remarks, self.facts
        section.methods += f" {methods.corrections(self.facts)}"
        return [section]


@without_blas_threads
def calibrate(
    scan: ScanLike,
    *,
    concentration: float | None = None,
    image: ImageLike | None = None,
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    site: SiteLike | None = None,
    start_s: float | None = None,
    stop_s: float | None = None,
    align_mumap: bool = True,
    trust: Sequence[str] = (),
) -> CalibrationResult:
    """Find the factor that turns a scanner's images into Bq/mL, for any isotope; and with an image, its axes.

    Args:
        scan: any of its files, a loaded one, or a folder with its norm and maps.
        concentration: the Bq/mL of a large, uniform phantom at the start of its scan.
        image: in place of that, the vendor's reconstruction of the same scan and window, in Bq/mL. For the axes, the
            scan must be of a head, or of a phantom with no symmetry.
        mumap: the attenuation of the phantom or head, in 1/cm.
        hardware: the attenuation of the bed and coils.
        norm: the vendor's norm file. The calibration then serves scans with a norm file, and otherwise those without.
        site: an earlier calibration, whose axes are used and kept unless the image settles others.
        start_s: the start of the window.
        stop_s: its end.
        align_mumap: register the attenuation map to the events.
        trust: inputs to use even if the events contradict them: `mumap`, `norm` or `orientation`.
    """
    if (concentration is None) == (image is None):
        raise InputError("give either `concentration`, of a uniform phantom, or the vendor's `image` of the scan")
    check_range("concentration", 1 if concentration is None else concentration, 1e-3, 1e9)
    inputs, judge, mounting = Inputs(), Judge.trusting(trust), None
    scan = inputs.any_scan(scan, site)
    if image is not None and scan.files and (scan.axes_from or "").startswith("as given"):
        raise InputError("`image` finds the axes, so leave `axes` out; say how the patient lay with `orientation`")
    windows = windows_of(scan, start_s, stop_s)[:1]
    supplied = Supplied(None, inputs.mumap(scan, mumap), align_mumap)
    if supplied.mumap is None:
        raise InputError("a calibration needs `mumap`: without attenuation correction, values are not Bq/mL")
    start_s, stop_s = windows[0].tolist()
    options = ReconOptions(
        start_s=start_s, stop_s=stop_s, voxel_mm=VOXEL_MM, calibration=1.0, align_mumap=align_mumap, trust=trust
    )
    check_together(scan, supplied.mumap, Anatomy(), options)
    if image is not None:
        vendor = inputs.image("image", image)
        mounting = by_image(
            SystemModel.of(scan, inputs.norm(scan, norm)),
            (start_s, stop_s),
            as_concentration(vendor, scan.acquisition, start_s),
            holds_couch=bool(scan.acquisition.bed_mm) and not vendor.is_dicom,
        )
        scan = mounting.scan
    model = inputs.model(scan, norm, hardware)
    corrections = corrections_for(model, supplied, (start_s, stop_s), judge)
    frames = Frames(corrections.model, windows, options)
    made = frames.together().image
    made = made.holding(made.data / np.float32(corrections.model.calibration or 1))
    facts = {"Scan": scan_line(scan), **corrections.facts, **judge.facts}
    if mounting is None:
        level = uniform_level(made, scan.scanner.axial_range_mm, scan.prompts_in(frames.blocks))
    else:
        level = relative_level(made, scan.scanner.axial_range_mm, mounting.vendor)
        misfit = check_same_scan(frames.whole, made, mounting.vendor, level.interior.data)
        facts["The vendor's image"] = f"beyond noise, it differs from the events' by {misfit:.1%}"
    axes = scan.axes if mounting and mounting.settled else inputs.site.axes if inputs.site else None
    factor = (concentration or 1) / level.mean
    return CalibrationResult(
        Site(scan.scanner.name, len(scan.scanner), model.norm is not None, factor, axes),
        level.error,
        level.spread,
        {"concentration": concentration, "start_s": start_s, "stop_s": stop_s, "align_mumap": align_mumap},
        mounting.margin if mounting else None,
        made.holding(made.data * np.float32(factor)),
        level,
        mounting,
        remarks=[remark for remark in corrections.notes + judge.notes if "No poses" not in remark],
        facts=facts,
        sources=inputs.sources,
    )
