"""The page's section on the audit of an image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from petlens.auditing.scores import MOST_FINDINGS
from petlens.core.volume import Volume
from petlens.report.content import Column, Layer, Section, Table, plural
from petlens.report.drawing import activity_layer, slices

Spots = Sequence[Mapping[str, Any]]


def _place(row: Mapping[str, Any]) -> str:
    return f"({row['x']:.0f}, {row['y']:.0f}, {row['z']:.0f}) mm"


def _of_findings(findings: pd.DataFrame) -> str:
    if findings.empty:
        return "The raw data contradict the image nowhere."
    top, places = findings.iloc[0], plural(len(findings), "place")
    where = f"{_place(top)} in {top['region']}" if pd.notna(top["region"]) else _place(top)
    excess = f"{abs(top['contrast']):.0%} {'less' if top['z_score'] < 0 else 'more'}"
    strongest = f"The strongest is at {where}, where the data hold {excess} than the image shows."
    if len(findings) < MOST_FINDINGS:
        return f"The raw data contradict the image in {places}. {strongest}"
    return (
        f"The raw data contradict the image in at least {places}. {strongest} So many suggest a missing correction, "
        "such as motion or hardware, rather than lesions."
    )


def _verdict(findings: pd.DataFrame, spots: Spots, shift_mm: float | None) -> str:
    verdict = " ".join(
        [_of_findings(findings), *(f"The spot at {_place(spot)} is {spot['verdict']}." for spot in spots)]
    )
    if shift_mm is None:
        return verdict
    return (
        f"The image is misregistered: it lies up to {shift_mm:.1f} mm from the data, and was aligned before the test. "
        + verdict
    )


def audit_section(
    image: Volume, z: Volume, findings: pd.DataFrame, threshold: float, spots: Spots, shift_mm: float | None
) -> Section:
    """`shift_mm` is None unless the image was misregistered."""
    section = Section("Audit", _verdict(findings, spots, shift_mm))
    section.text = [
        (
            "The z map tests, at each point, whether the raw data hold more (positive) or less (negative) than the "
            f"image shows in a small ball. Findings exceed |z| = {threshold:.1f}, which chance does in under one scan "
            "in twenty. The image's scale, its smoothing and smooth errors across the head are allowed for. No finding "
            "does not prove a feature real: name a spot to learn whether the data could tell."
        )
    ]
    reach = float(np.ceil(threshold + 1))
    section.layers = [activity_layer("The image", image), Layer("z", z, -reach, reach, "RdBu_r", ".0f", masked=True)]
    places_mm = findings[["x", "y", "z"]].to_numpy() if len(findings) else [z.holding(z.data != 0).centroid_mm()]
    through = "strongest finding" if len(findings) else "middle of the brain"
    caption = f"The image and the z map, through the {through}."
    slices(section.figures, "audit", caption, section.layers, [places_mm[0]] * 2)
    place = [Column(axis, f"{axis}, mm", ".0f") for axis in "xyz"]
    scores = [Column("z_score", "z score", "+.1f"), Column("contrast", "Data less image", "+.0%")]
    if len(findings):
        caption = "Findings. Negative: the image shows more than the data hold."
        section.tables.append(Table(caption, findings, [*place, *scores, Column("region", "Region")]))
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
