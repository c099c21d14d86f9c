"""The page's sections on a reconstructed image, and on the audit of one."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.imaging.resampling import smooth
from petlens.report.content import Column, Layer, Section, Table
from petlens.report.drawing import activity_layer, drawing, slices


def image_section(
    image: Volume, before: Volume | None, unit: str, prompts: float, mumap: Volume | None, regions: Regions | None
) -> Section:
    """`before` is the same window without motion correction."""
    fwhm_mm = round(float(np.clip(4 * (3e7 / prompts) ** 0.2, 2, 10)))
    section, image = Section("Image"), smooth(image, fwhm_mm)
    section.text = [
        (
            f"Slices are smoothed by {fwhm_mm:g} mm for display, and the patient's left is on the left. Values are "
            f"in {unit}."
        )
    ]
    title = "PET" if before is None else "After motion correction"
    shown = activity_layer(title + ", not attenuation-corrected" * (mumap is None), image)
    section.layers = [shown] + (
        [] if before is None else [activity_layer("Before motion correction", smooth(before, fwhm_mm), shown)]
    )
    bright = image.holding(image.data > shown.high / 2)
    middle_mm = (bright.centroid_mm() if bright.data.any() else image.grid.centre_mm) + np.array([12, 0, 0])
    caption = "The image." if before is None else "The same window, before and after motion correction."
    slices(section.figures, "image", caption, section.layers[::-1], [middle_mm] * 2)
    if mumap is not None:
        slices(
            section.figures,
            "mumap_overlay",
            "Outlines of tissue and bone in the attenuation map, as it was used.",
            [shown],
            [middle_mm],
            (mumap, (0.05, 0.12)),
        )
    if regions is not None:
        outline = regions.labels.holding((regions.labels.data > 0).astype(np.float32)), (0.5,)
        slices(
            section.figures,
            "labels_overlay",
            "The outline of the labels, as they were used.",
            [shown],
            [middle_mm],
            outline,
        )
    return section


def add_curves(section: Section, curves: pd.DataFrame, unit: str) -> None:
    with drawing(section.figures, "tacs", "Time-activity curves of the regions.", 3.2) as ((panel,),):
        panel.plot(curves.iloc[:, :2].mean(axis=1), curves.iloc[:, 2:], linewidth=0.8)
        panel.set(xlabel="time, s", ylabel=unit, ylim=(0, None))


def audit_section(
    image: Volume, z: Volume, findings: pd.DataFrame, threshold: float, spots: Sequence[Mapping[str, object]]
) -> Section:
    section = Section("Audit")
    section.text = [
        (
            "The z map tests, at each point, whether the raw data hold more (positive) or less (negative) than the "
            f"image shows in a small ball. Findings exceed |z| = {threshold:.1f}, which chance does in under one scan "
            "in twenty. The image's scale, its smoothing and smooth errors across the head are forgiven. No finding "
            "does not prove a feature real: name a spot to learn whether the data could tell."
        )
    ]
    reach = float(np.ceil(threshold + 1))
    section.layers = [activity_layer("The image", image), Layer("z", z, -reach, reach, "RdBu_r", ".0f", masked=True)]
    places_mm = findings[["x", "y", "z"]].to_numpy() if len(findings) else [z.holding(z.data != 0).centroid_mm()]
    caption = "The image and the z map, through the " + (
        "strongest finding." if len(findings) else "middle of the brain."
    )
    slices(section.figures, "audit", caption, section.layers, [places_mm[0]] * 2)
    place = [Column(axis, f"{axis}, mm", ".0f") for axis in "xyz"]
    scores = [Column("z_score", "z score", "+.1f"), Column("contrast", "Data less image", "+.0%")]
    if len(findings):
        section.tables.append(
            Table(
                "Findings. Negative: the image shows more than the data hold.",
                findings,
                [*place, *scores, Column("region", "Region")],
            )
        )
    if spots:
        columns = [
            *place,
            Column("verdict", "Verdict"),
            *scores,
            Column("detectable", "Least error the data reveal", ".0%"),
        ]
        section.tables.append(Table("The spots that you named.", pd.DataFrame(spots), columns))
    section.methods = (
        "The image was tested against the list-mode data by a score test for a local change at each voxel, "
        "standardised by its Fisher information (Merabet et al. 2024), after fitting scale, smoothing, position "
        "and smooth bias. The family-wise error was held at 5% by Bonferroni's method."
    )
    return section
