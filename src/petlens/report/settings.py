"""A run's settings, as words."""

from collections.abc import Collection, Mapping
from typing import Any

from petlens.report.content import count_text, listed, value_text

# A setting that is not here is named by its own words, and its ending gives its unit.
NAMES = {
    "align_labels": "Labels registered",
    "align_mumap": "Attenuation map registered",
    "beta": "Power of the volume in the norm",
    "between_subject": "Spread between subjects",
    "calibration": "Bq/mL per cps/mL",
    "compare": "Also without motion correction",
    "concentration": "The phantom's Bq/mL",
    "contrast": "Change of interest",
    "dicom": "DICOM written",
    "directions": "Directions summed over",
    "events": "Prompts",
    "false_positives": "False positives",
    "frame_s": "Length of a pose row",
    "frames_from": "Frames count from the",
    "fwhm_mm": "Blur of the data",
    "merge": "Merged regions",
    "method": "Method for poses",
    "mr_start_s": "Start of the MR series",
    "psf_mm": "Resolution model",
    "reference_s": "Window of the reference position",
    "risk": "Risk at which a contrast is hidden",
    "sensitivity_cps_per_kbq": "NEMA sensitivity",
    "smooth_mm": "Smoothing",
    "surrogate": "Signal for regressions",
    "suv": "Mean SUV",
    "test_retest": "Spread between two scans",
    "to": "Exported for",
    "tof": "Time of flight, where a scanner has it",
    "tr_s": "Time per MR volume",
    "trust": "Inputs used on trust",
}
UNITS = {"_cps_per_kbq": "cps/kBq", "_mbq": "MBq", "_mm": "mm", "_ml": "ml", "_kg": "kg", "_s": "s"}
SHARES = (
    "between_subject",
    "contrast",
    "false_positives",
    "power",
    "randoms_fraction",
    "scatter_fraction",
    "test_retest",
)
REGRESSIONS = ("linear", "rbf", "safe")
NONE_AT_ZERO = ("psf_mm", "smooth_mm")


def _words(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return "; ".join(f"{name}: {_words(key, members)}" for name, members in value.items())
    if isinstance(value, list | tuple):
        items = [_words(key, item) for item in value]
        return " to ".join(items) if key == "reference_s" else listed(items)
    if not isinstance(value, int | float):
        return str(value)
    return (
        f"{100 * value:.3g}%" if key in SHARES else count_text(value) if key == "events" else value_text(value, ".5g")
    )


def in_effect(settings: Mapping[str, Any], inputs: Collection[str]) -> dict[str, Any]:
    """Without the settings for an input that was not among the `inputs`, or for a method that was not used."""
    idle = {"align_mumap": "mumap" not in inputs, "align_labels": "labels" not in inputs}
    idle["surrogate"] = settings.get("method") not in REGRESSIONS
    return {key: value for key, value in settings.items() if not idle.get(key)}


def in_words(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those that are not set are left out."""
    described = {}
    for key, value in settings.items():
        ending = next((ending for ending in UNITS if key.endswith(ending)), "")
        name = NAMES.get(key, key.removesuffix(ending).replace("_", " ").capitalize())
        if key in NONE_AT_ZERO and not value:
            described[name] = "none"
        elif value is not None and (text := _words(key, value)):
            described[name] = f"{text} {UNITS.get(ending, '')}".strip()
    return described
