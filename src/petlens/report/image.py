"""The page's section on a reconstructed image."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.imaging.resampling import smooth
from petlens.report.content import Section, count_text
from petlens.report.drawing import OFF_MIDLINE_MM, activity_layer, drawing, slices

CORRECTIONS = {
    "PMOT": "motion",
    "ATTN": "attenuation",
    "SCAT": "scatter",
    "RAN": "randoms",
    "DECY": "decay",
    "DTIM": "dead time",
}
PROJECTORS = {
    False: "the projector of Joseph 1982",
    True: "a distance-driven projector on cells of lines in the head's frame",
}


def _corrected_for(sidecar: Mapping[str, Any]) -> str:
    listed = ", ".join(word for code, word in CORRECTIONS.items() if code in sidecar["CorrectedImage"])
    return " and ".join(listed.rsplit(", ", 1)) or "detector efficiency"


def _verdict(sidecar: Mapping[str, Any]) -> str:
    prompts = count_text(sum(sidecar["Prompts"]))
    verdict = f"The image holds {prompts} prompts and is corrected for {_corrected_for(sidecar)}."
    if "ReferenceRegions" in sidecar:
        verdict += f" Ratios are to the mean of {', '.join(sidecar['ReferenceRegions'])}."
    if "ATTN" not in sidecar["CorrectedImage"]:
        return f"{verdict} It is not attenuation-corrected, so it is not quantitative."
    if "DoseCalibrationFactor" not in sidecar:
        return f"{verdict} Its unit, {sidecar['Units']}, is proportional to activity but not calibrated."
    return verdict


def _span(counts: list[int]) -> str:
    low, high = min(filter(None, counts)), max(counts)
    return f"{low}" if low == high else f"{low} to {high}"


def _methods(sidecar: Mapping[str, Any], voxel_mm: float) -> str:
    used = dict(zip(sidecar["ReconMethodParameterLabels"], sidecar["ReconMethodParameterValues"]))
    coarse, updates, passes, subsets = (
        _span(sidecar[key]) for key in ("CoarseUpdates", "Updates", "Iterations", "Subsets")
    )
    projectors = " or, by frame, ".join(PROJECTORS[binned] for binned in sorted(set(sidecar.get("Binned", [False]))))
    text = (
        f"Images were reconstructed by {sidecar['ReconMethodName']} (Hudson and Larkin 1994) with {projectors}, "
        f"corrected for {_corrected_for(sidecar)}. From a start smoothed by "
        f"{used['start_smoothing_fwhm']:g} mm, {coarse} updates on {used['coarse_voxel']:g} mm voxels were followed by "
        f"{updates} updates on {voxel_mm:g} mm voxels (iterations: {passes}; subsets: {subsets}), and "
        "those of the last iteration were averaged. Lines were dithered between the crystals, which blurs by "
        f"{used['line_dither_fwhm']:g} mm, and the slices at the scanner's ends were smoothed by "
        f"{used['axial_end_smoothing_fwhm']:g} mm."
    )
    if "PMOT" in sidecar["CorrectedImage"]:
        text += (
            " Each event was moved by its own pose, and the sensitivity averaged over the poses (Rahmim et al. 2004)."
            f" The reference position was {sidecar['ReferencePosition']}."
        )
    if "SCAT" in sidecar["CorrectedImage"]:
        text += (
            " Scatter was a single-scatter simulation (Watson 2000) of the head, any hardware and the body outside the "
            "scanner, with an allowance for double scatter, scaled to the lines that miss the head."
        )
    if used["psf_fwhm"]:
        text += f" Resolution was modelled as a Gaussian of {used['psf_fwhm']:g} mm."
    if "ReconFilterSize" in sidecar:
        text += f" Images were smoothed by {sidecar['ReconFilterSize']:g} mm."
    if "ReferenceRegions" in sidecar:
        text += f" The reference region was {', '.join(sidecar['ReferenceRegions'])}."
    return text


def image_section(
    image: Volume,
    before: Volume | None,
    sidecar: Mapping[str, Any],
    mumap: Volume | None,
    regions: Regions | None,
) -> Section:
    """`before` is the same window without motion correction."""
    section = Section("Image", _verdict(sidecar), methods=_methods(sidecar, image.grid.voxel_mm[0]))
    fwhm_mm = round(float(np.clip(4 * (3e7 / sum(sidecar["Prompts"])) ** 0.2, 2, 10)))
    image = smooth(image, fwhm_mm)
    section.text = [
        f"Slices are smoothed by {fwhm_mm:g} mm for display, and the patient's left is on the left. Values are "
        f"in {sidecar['Units']}."
    ]
    title = "PET" if before is None else "After motion correction"
    shown = activity_layer(f"{title}, not attenuation-corrected" if mumap is None else title, image)
    section.layers, caption = [shown], "The image."
    if before is not None:
        section.layers.append(activity_layer("Before motion correction", smooth(before, fwhm_mm), shown))
        caption = "The same window, before and after motion correction."
    bright = image.holding(image.data > shown.high / 2)
    middle_mm = (bright.centroid_mm() if bright.data.any() else image.grid.centre_mm) + OFF_MIDLINE_MM
    slices(section.figures, "image", caption, section.layers[::-1], [middle_mm] * 2)
    if mumap is not None:
        caption = "Outlines of tissue and bone in the attenuation map, as it was used."
        slices(section.figures, "mumap_overlay", caption, [shown], [middle_mm], (mumap, (0.05, 0.12)))
    if regions is not None:
        labelled = regions.labels.holding((regions.labels.data > 0).astype(np.float32))
        caption = "The outline of the labels, as they were used."
        slices(section.figures, "labels_overlay", caption, [shown], [middle_mm], (labelled, (0.5,)))
    return section


def add_curves(section: Section, curves: pd.DataFrame, unit: str) -> None:
    with drawing(section.figures, "tacs", "Time-activity curves of the regions.", 3.2) as ((panel,),):
        panel.plot(curves.iloc[:, :2].mean(axis=1), curves.iloc[:, 2:], linewidth=0.8)
        panel.set(xlabel="time, s", ylabel=unit, ylim=(0, None))
