"""The page's section on a reconstructed image."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from petlens.core.compute import Array, each
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.imaging.resampling import smooth
from petlens.report.content import Control, Layer, Section, count_text, listed
from petlens.report.methods import corrections
from petlens.report.slices import OFF_MIDLINE_MM, activity_layer, slices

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
    done = [word for code, word in CORRECTIONS.items() if code in sidecar["CorrectedImage"]]
    return listed(done) or "detector efficiency"


def _verdict(sidecar: Mapping[str, Any]) -> str:
    prompts = count_text(sum(sidecar["Prompts"]))
    frames = f" in {len(sidecar['Prompts'])} frames," * (len(sidecar["Prompts"]) > 1)
    verdict = f"The image holds {prompts} prompts{frames} and is corrected for {_corrected_for(sidecar)}."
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


def _methods(sidecar: Mapping[str, Any], facts: Mapping[str, str], voxel_mm: float) -> str:
    used = dict(zip(sidecar["ReconMethodParameterLabels"], sidecar["ReconMethodParameterValues"]))
    coarse, updates, passes, subsets = (
        _span(sidecar[key]) for key in ("CoarseUpdates", "Updates", "Iterations", "Subsets")
    )
    projectors = " or, by frame, ".join(PROJECTORS[binned] for binned in sorted(set(sidecar.get("Binned", [False]))))
    starts_s, lengths_s = sidecar["FrameTimesStart"], sidecar["FrameDuration"]
    subject = "One image" if len(starts_s) == 1 else f"{len(starts_s)} frames"
    text = (
        f"{subject} from {starts_s[0]:g} to {starts_s[-1] + lengths_s[-1]:g} s of the scan "
        f"{'was' if len(starts_s) == 1 else 'were'} reconstructed by {sidecar['ReconMethodName']} (Hudson and Larkin "
        f"1994) with {projectors}, corrected for {_corrected_for(sidecar)}. From a start smoothed by "
        f"{used['start_smoothing_fwhm']:g} mm, {coarse} updates on {used['coarse_voxel']:g} mm voxels were followed by "
        f"{updates} updates on {voxel_mm:g} mm voxels (iterations: {passes}; subsets: {subsets}), and "
        "those of the last iteration were averaged. Lines were dithered between the crystals, which blurs by "
        f"{used['line_dither_fwhm']:g} mm, and the slices at the scanner's ends were smoothed by "
        f"{used['axial_end_smoothing_fwhm']:g} mm."
    )
    text += f" {corrections(facts)}"
    if "PMOT" in sidecar["CorrectedImage"]:
        text += f" The reference position was {sidecar['ReferencePosition']}."
    if used["psf_fwhm"]:
        text += f" Resolution was modelled as a Gaussian of {used['psf_fwhm']:g} mm."
    if "ReconFilterSize" in sidecar:
        text += f" Images were smoothed by {sidecar['ReconFilterSize']:g} mm."
    if "DoseCalibrationFactor" in sidecar:
        text += f" Values were calibrated to Bq/mL, by a factor of {sidecar['DoseCalibrationFactor']:.4g}."
    if "SUVFactor" in sidecar:
        text += " SUV is by body weight."
    if "ReferenceRegions" in sidecar:
        text += f" The reference region was {', '.join(sidecar['ReferenceRegions'])}."
    return text


def _display_fwhm_mm(prompts: float) -> int:
    """4 mm at 30 million prompts. It goes as prompts^(−1/5), the usual rule for the width of a smoother."""
    return round(float(np.clip(4 * (3e7 / max(prompts, 1)) ** 0.2, 2, 10)))


def frame_control(windows_s: Array, prompts: Sequence[float]) -> Control:
    """It starts at the fullest frame."""
    labels = [
        f"Frame {number} of {len(windows_s)}: {start_s:g} to {stop_s:g} s, {count_text(count)} prompts"
        for number, ((start_s, stop_s), count) in enumerate(zip(windows_s, prompts), 1)
    ]
    return Control("frame", labels, int(np.argmax(prompts)))


def add_frames(section: Section, series: Volume, windows_s: Array, sidecar: Mapping[str, Any]) -> None:
    def shown(frame: int) -> Layer:
        image = smooth(series.holding(series.data[..., frame]), _display_fwhm_mm(sidecar["Prompts"][frame]))
        return activity_layer("Frame by frame", image, sidecar["Units"])

    frames = each(shown, range(len(windows_s)))
    highs = [frame.high if frame.volume.data.any() else 1e-30 for frame in frames]
    volume = series.holding(np.stack([frame.volume.data for frame in frames], -1))
    section.layers.insert(0, replace(frames[0], volume=volume, high=max(highs), highs=highs))
    section.control = frame_control(windows_s, sidecar["Prompts"])
    section.text[0] += " Single frames are smoothed by up to 10 mm, as their counts need."


def image_section(
    image: Volume,
    before: Volume | None,
    sidecar: Mapping[str, Any],
    facts: Mapping[str, str],
    mumap: Volume | None,
    regions: Regions | None,
    t1: Volume | None,
) -> Section:
    """`image` is the mean of all frames, and `before` the same without motion correction."""
    section = Section("Image", _verdict(sidecar), methods=_methods(sidecar, facts, image.grid.voxel_mm[0]))
    fwhm_mm, unit = _display_fwhm_mm(sum(sidecar["Prompts"])), sidecar["Units"]
    section.text = [f"Slices are smoothed by {fwhm_mm:g} mm for display, and the patient's left is on the left."]
    together = ", all frames" * (len(sidecar["Prompts"]) > 1)
    title = ("PET" if before is None else "After motion correction") + together
    shown = activity_layer(title + ", not attenuation-corrected" * (mumap is None), smooth(image, fwhm_mm), unit)
    section.layers, caption = [shown], "The image."
    if before is not None:
        section.layers.append(
            activity_layer(f"Before motion correction{together}", smooth(before, fwhm_mm), unit, shown)
        )
        caption = "The same window, before and after motion correction."
    bright = image.holding(shown.volume.data > shown.high / 2)
    middle_mm = (bright.centroid_mm() if bright.data.any() else image.grid.centre_mm) + OFF_MIDLINE_MM
    slices(section.figures, "image", caption, section.layers[::-1], [middle_mm] * 2)
    if mumap is not None:
        caption = "Outlines of tissue and bone in the attenuation map, as it was used."
        slices(section.figures, "mumap_overlay", caption, [shown], [middle_mm], (mumap, (0.05, 0.12)))
    if t1 is not None and t1.data.any():
        section.anatomy = activity_layer("T1", t1, "arbitrary units")
        section.anatomy = replace(section.anatomy, colours="gray")
    if regions is not None:
        beneath = [shown, *filter(None, [section.anatomy])]
        caption = "The labels' borders, as they were used."
        slices(section.figures, "labels_overlay", caption, beneath, [middle_mm] * 2, labels=regions.labels)
    return section
