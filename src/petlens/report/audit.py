"""The page's section on the audit of an image."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from petlens.auditing.scores import FAMILY_ERROR, MOST_FINDINGS, POWER
from petlens.core.compute import Array
from petlens.core.poses import move
from petlens.core.volume import Volume
from petlens.report.content import Column, Layer, Section, Table, Target, plural
from petlens.report.image import frame_control
from petlens.report.methods import corrections
from petlens.report.slices import activity_layer, slices

Spots = Sequence[Mapping[str, Any]]
UNTESTED = "the frame has too few counts to test"


def _place(row: Mapping[str, Any]) -> str:
    return f"({row['x']:.0f}, {row['y']:.0f}, {row['z']:.0f}) mm"


def _when(row: Mapping[str, Any], frames: pd.DataFrame) -> str:
    return f", from {row['frame_start']:g} to {row['frame_end']:g} s" if len(frames) > 1 else ""


def _of_none(frames: pd.DataFrame) -> str:
    tested = frames.dropna(subset="findable")
    best, worst = (tested.loc[row] for row in (tested["findable"].idxmin(), tested["findable"].idxmax()))
    where = f"at half of the places searched, and one of {best['findable_mostly']:.0%} at nine in ten"
    others = f" That is in the best frame; in the worst it takes {worst['findable']:.0%}." if len(tested) > 1 else ""
    return (
        f"The raw data contradict the image nowhere. They would have shown an error of {best['findable']:.0%} in "
        f"{best['ball_ml']:g} ml {where}; a smaller one may remain.{others}"
    )


def _of_findings(findings: pd.DataFrame, frames: pd.DataFrame) -> str:
    if findings.empty:
        return _of_none(frames)
    top, places = findings.iloc[0], plural(len(findings), "place")
    where = f"{_place(top)} in {top['region']}" if pd.notna(top["region"]) else _place(top)
    strongest = (
        f"The strongest is at {where}{_when(top, frames)}, where the data hold {abs(top['contrast']):.0%} "
        f"{'less' if top['z_score'] < 0 else 'more'} than the image shows (95% interval "
        f"{top['contrast_low']:+.0%} to {top['contrast_high']:+.0%})."
    )
    if len(frames) > 1:
        places = f"{plural(len(findings), 'finding')}, over {plural(int((frames['findings'] > 0).sum()), 'frame')}"
    if frames["findings"].max() < MOST_FINDINGS:
        return f"The raw data contradict the image in {places}. {strongest}"
    return (
        f"The raw data contradict the image in at least {places}. {strongest} So many suggest a missing correction, "
        "such as motion or hardware, rather than lesions."
    )


def _of_spots(spots: Spots) -> list[str]:
    """A sentence for each place, over all frames."""
    count = sum(spot["frame_start"] == spots[0]["frame_start"] for spot in spots)  # each frame lists them all, in order
    verdicts = [(_place(spots[number]), [spot["verdict"] for spot in spots[number::count]]) for number in range(count)]
    return [
        f"The spot at {place} is "
        + ", ".join(word + f" in {plural(times, 'frame')}" * (len(own) > 1) for word, times in Counter(own).items())
        + "."
        for place, own in verdicts
    ]


def _verdict(findings: pd.DataFrame, frames: pd.DataFrame, spots: Spots, shift_mm: float | None) -> str:
    sentences = [_of_findings(findings, frames), *_of_spots(spots)]
    if untested := frames["findable"].isna().sum():
        sentences.append(f"Of the {len(frames)} frames, {untested} had too few counts to test.")
    if shift_mm is not None:
        misplaced = f"it lies up to {shift_mm:.1f} mm from the data, and was aligned before the test"
        sentences.insert(0, f"The image is misregistered: {misplaced}.")
    return " ".join(sentences)


def _targets(rows: pd.DataFrame, frames: pd.DataFrame) -> list[Target]:
    numbers = np.searchsorted(frames["frame_start"], rows["frame_start"]) if len(frames) > 1 else [0] * len(rows)
    return [
        Target((), tuple(place), int(frame)) for place, frame in zip(rows[["x", "y", "z"]].values.tolist(), numbers)
    ]


def audit_section(
    image: Volume,
    z: Volume,
    findings: pd.DataFrame,
    frames: pd.DataFrame,
    threshold: float,
    spots: Spots,
    shift_mm: float | None,
    facts: Mapping[str, str],
    to_scan: Array,
) -> Section:
    """`shift_mm` is None unless the image was misregistered. `image` is the frame with the highest score.

    Spots are in the space of the image as it was given, which `to_scan` takes to that of the viewer.
    """
    section = Section("Audit", _verdict(findings, frames, spots, shift_mm))
    series, title = z, "The image"
    if len(frames) > 1:
        z = z.holding(z.data[..., strongest := int(np.abs(z.data).max((0, 1, 2)).argmax())])
        windows_s = frames[["frame_start", "frame_end"]].to_numpy()
        section.control = replace(frame_control(windows_s, frames["prompts"].tolist()), start=strongest)
        title += f", in frame {strongest + 1} only"
    section.text = [
        (
            "The z map tests, at each point, whether the raw data hold more (positive) or less (negative) than the "
            f"image shows in a small ball. Findings exceed |z| = {threshold:.1f}, which chance does in under "
            f"{FAMILY_ERROR:.0%} of scans. The image's scale, its smoothing and smooth errors across the head are "
            "allowed for. No finding does not prove a feature real: name a spot to learn whether the data could tell."
        )
    ]
    reach = float(np.ceil(threshold + 1))
    scores_layer = Layer("Data less image", z, "z score", -reach, reach, "RdBu_r", ".0f", masked=True)
    still = [activity_layer(title, image, "the scan's scale"), scores_layer]
    section.layers = [replace(scores_layer, volume=series), still[0]]
    places_mm = findings[["x", "y", "z"]].to_numpy() if len(findings) else [z.holding(z.data != 0).centroid_mm()]
    through = "strongest finding" if len(findings) else "middle of the brain"
    caption = f"The image and the z map, through the {through}."
    slices(section.figures, "audit", caption, still, [places_mm[0]] * 2)
    times = [Column("frame_start", "From, s", "g"), Column("frame_end", "To, s", "g")]
    place = times * (len(frames) > 1) + [Column(axis, f"{axis}, mm", ".0f") for axis in "xyz"]
    scores = [Column("z_score", "z score", "+.1f"), Column("contrast", "Data less image", "+.0%")]
    if len(findings):
        caption = (
            "Findings; choose one to go there. Negative: the image shows more than the data hold. Sizes allow for "
            "having been picked as peaks."
        )
        ends = Column("contrast_low", "95% from", "+.0%"), Column("contrast_high", "to", "+.0%")
        region = Column("region", "Region", missing="no labels were given, or none lies there")
        section.tables.append(
            Table(caption, findings, [*place, *scores, *ends, region], targets=_targets(findings, frames))
        )
    columns = [
        Column("prompts", "Prompts", "count"),
        Column("findings", "Findings", ".0f", UNTESTED),
        Column("findable", "Findable at half of the places", ".0%", UNTESTED),
        Column("findable_mostly", "At nine in ten", ".0%", UNTESTED),
    ]
    caption = f"The error in one ball that would be a finding with {POWER:.0%} power."
    section.tables.append(Table(caption, frames, times + columns))
    if len(named := pd.DataFrame(spots)):
        columns = [
            *place,
            Column("verdict", "Verdict"),
            *scores,
            Column("detectable", "Least error the data reveal", ".0%", "the image is empty there"),
        ]
        aligned = named.assign(**dict(zip("xyz", move(to_scan, named[["x", "y", "z"]].to_numpy()).T)))
        section.tables.append(Table("The spots that you named.", named, columns, targets=_targets(aligned, frames)))
    section.methods = (
        "The image was tested against the list-mode data by a score test for a local change at each voxel, "
        "standardised by its Fisher information (Merabet et al. 2024), after fitting scale, smoothing, position "
        f"and smooth bias. The family-wise error was held at {FAMILY_ERROR:.0%} by Bonferroni's method. Sizes and "
        f"their intervals are conditional on that selection. {corrections(facts)}"
    )
    return section
