"""The page's section on a calibration."""

import numpy as np

from petlens.core.volume import Volume
from petlens.imaging.resampling import resample, smooth
from petlens.quantification.phantom import DEPTH_MM, Level
from petlens.report.content import Section
from petlens.report.slices import activity_layer, slices

SHOWN_FWHM_MM = 8.0
USE = "Give site.toml as `site` for values in Bq/mL, with any isotope."


def _drawn(section: Section, level: Level, caption: str) -> Section:
    measured = level.interior.holding(level.interior.data.astype(np.float32))
    caption = f"{caption}, with the outline of the part that was measured."
    slices(section.figures, "phantom", caption, section.layers, [measured.centroid_mm()], (measured, (0.5,)))
    return section


def phantom_section(factor: float, level: Level, image: Volume) -> Section:
    """`image` is in Bq/mL."""
    verdict = (
        f"One cps/mL is {factor:.4g} Bq/mL, with a standard error of {level.error:.1%} beyond that of the phantom's "
        f"assay. The phantom is even to {level.spread:.1%}. {USE}"
    )
    methods = (
        f"The scanner was calibrated by the mean of a uniform phantom's image, {DEPTH_MM:g} mm or more from its edge."
    )
    layers = [activity_layer("Phantom", smooth(image, SHOWN_FWHM_MM), "Bq/mL")]
    return _drawn(Section("Calibration", verdict, layers=layers, methods=methods), level, "The phantom")


def vendor_section(factor: float, level: Level, image: Volume, vendor: Volume, axes: str) -> Section:
    """Both images are in Bq/mL. `axes` says what was found of them."""
    verdict = (
        f"{axes} One cps/mL is {factor:.4g} Bq/mL, with a standard error of {level.error:.1%} beyond that of the "
        f"vendor's own calibration. Smoothed, the two images agree to {level.spread:.1%}. {USE}"
    )
    methods = "The scanner's axes and scale were found by matching an image of one scan to the vendor's."
    layers = [
        activity_layer(title, smooth(resample(each, image.grid), SHOWN_FWHM_MM), "Bq/mL")
        for title, each in {"petlens's image": image, "The vendor's image": vendor}.items()
    ]
    return _drawn(Section("Calibration", verdict, layers=layers, methods=methods), level, "Both images")
