"""What the page says of the regions' activity, of its course in time, and of left against right."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.quantification.asymmetry import FALSE_POSITIVES
from petlens.report.content import Chart, Column, Panel, Section, Series, Table, Target, plural
from petlens.report.motion import displacement_panel, untracked_s
from petlens.tracking.movements import Movements

MOST_VALUES = 20_000  # rows of regional.tsv that a page holds: 30 frames of 666 regions
LARGE_ML = 3.0  # a curve that is shown first is of a region this large, so that it is not mere noise
MOST_NAMED = 5
METHODS = (
    " Regional activities were fitted to the events by maximum likelihood, with the scanner's blur in the model and "
    "the unlabelled tissue as patches, which are fitted too under a weak prior. That corrects them for partial volume. "
    "Their errors are from the Fisher information, with allowances for the labels' place, the blur and the model."
)
UNFITTED, NO_REFERENCE = (
    "the frame holds no prompts to fit",
    "the reference has no activity in this frame, or lies outside the image",
)
COLUMNS = [
    Column("name", "Region"),
    Column("activity", "Activity", ".3g", UNFITTED),
    Column("activity_se", "± error", ".2g", UNFITTED),
    Column("suv", "SUV", ".2f", UNFITTED),
    Column("ratio", "Ratio to the reference", ".3f", NO_REFERENCE),
    Column("ratio_se", "± error", ".3f", NO_REFERENCE),
    Column("mean", "Image's mean", ".3g"),
    Column("volume_ml", "Volume, ml", ".1f"),
]
UNFITTED_COLUMNS = [
    COLUMNS[0],
    COLUMNS[-2],
    Column("mean_ratio", "Ratio to the reference", ".3f", NO_REFERENCE),
    COLUMNS[-1],
]
PAIR_COLUMNS = [
    Column("lower", "Lower side"),
    Column("deficit", "Below the other side by", ".1%"),
    Column("asymmetry", "Asymmetry", "+.1%"),
    Column("asymmetry_se", "± error", ".1%"),
    Column("z", "z", "+.1f"),
    Column("p", "p, allowing for all pairs", ".2g"),
]


def _asymmetry_verdict(pairs: pd.DataFrame) -> str:
    if not (tested := pairs["p"].count()):
        return (
            " Left and right cannot be compared: every pair is too faint, or outside the image." if len(pairs) else ""
        )
    found = pairs[pairs["p"] < FALSE_POSITIVES].sort_values("z", key=abs, ascending=False)
    if found.empty:
        return f" Of {plural(tested, 'left-right pair')}, none differs beyond its error."
    named = [f"{pair.lower} is {pair.deficit:.1%} lower" for pair in found.head(MOST_NAMED).itertuples()]
    more = f", and {len(found) - MOST_NAMED} more are in the table" if len(found) > MOST_NAMED else ""
    return (
        f" Of {plural(tested, 'left-right pair')}, {len(found)} differ{'s' * (len(found) == 1)} by more than chance, "
        f"allowing for their number. Against the other side, {'; '.join(named)}{more}. Healthy brains are not "
        "symmetric either, so this is no sign of disease by itself."
    )


def _reason(row: Mapping[Any, Any], column: Column) -> str | None:
    if not row["counted"]:
        return "the scanner did not count during this frame"
    if pd.isna(row["mean"]):
        return "the region lies mostly outside the image"
    return UNFITTED if column.key != "mean_ratio" and pd.isna(row.get("activity")) else None


def frames_of(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Each frame's rows. If there are too many for a page, those of the largest regions are kept."""
    frames = [rows.reset_index(drop=True) for _, rows in table.groupby("frame_start", sort=False)]
    kept = frames[0]["volume_ml"].nlargest(MOST_VALUES // len(frames)).sort_index().index
    return [rows.loc[kept].assign(counted=rows["mean"].notna().any()) for rows in frames]


def add_values(section: Section, frames: list[pd.DataFrame], regions: int, unit: str, fitted: bool) -> None:
    """Without an attenuation map nothing is `fitted`, and there are only the image's means."""
    shown = frames[section.control.start if section.control else 0]
    columns = [each for each in (COLUMNS if fitted else UNFITTED_COLUMNS) if each.key in shown]
    caption = (
        f"Regional values{' in the frame shown' * (len(frames) > 1)}, in {unit}. Choose a row to go to its region."
    )
    caption += f" These are the {len(shown)} largest; regional.tsv has all {regions}." * (len(shown) < regions)
    steps, targets = frames if len(frames) > 1 else (), [Target((row,)) for row in shown.index]
    section.tables.append(Table(caption, shown, columns, steps, targets, reason=_reason))
    if fitted:
        section.methods += METHODS
        section.text.append(
            "The image's mean mixes a region with its neighbours. Its activity is fitted to the events, and does not. "
            "Errors are one standard error, and leave out that of the calibration."
        )


def add_asymmetry(section: Section, pairs: pd.DataFrame, names: list[str]) -> None:
    size = pairs["asymmetry"].abs()
    pairs = pairs.assign(lower=pairs["left"].where(pairs["z"] < 0, pairs["right"]), deficit=2 * size / (2 + size))
    section.verdict += _asymmetry_verdict(pairs)
    if len(tested := pairs.dropna(subset="z").sort_values("z", key=abs, ascending=False)):
        section.methods += " Asymmetries were tested with Holm's correction."
        caption = "Left against right, over the whole window. Asymmetry is 2 (left − right) / (left + right)."
        caption += f" Too faint to test, or outside the image: {plural(len(pairs) - len(tested), 'pair')}." * (
            len(tested) < len(pairs)
        )
        sides = [(row.left, row.right)[:: 1 if row.z < 0 else -1] for row in tested.itertuples()]
        targets = [Target(tuple(map(names.index, both))) for both in sides]
        section.tables.append(Table(caption, tested, PAIR_COLUMNS, targets=targets))


def _curves(frames: list[pd.DataFrame], middles_s: Array, fitted: bool) -> list[Series]:
    """At first, the large regions that hold most, least and a middling amount are shown."""
    key, first = "activity" if fitted else "mean", frames[0]
    values, errors = (np.array([rows[column] for rows in frames]).T for column in (key, f"{key}_se"))
    large = np.flatnonzero(first["volume_ml"] >= min(LARGE_ML, first["volume_ml"].max()))
    ranked = large[np.argsort(np.nan_to_num(values[large]).sum(1))]
    named = ranked[[-1, len(ranked) // 2, len(ranked) // 10]]
    return [
        Series(name, middles_s, values[place], "curve", None, errors[place] if fitted else None, row, place in named)
        for place, (row, name) in enumerate(zip(first.index.tolist(), first["name"]))
    ]


def curves_chart(
    frames: list[pd.DataFrame] | Array, windows_s: Array, unit: str, fitted: bool, movements: Movements | None
) -> Chart:
    """`frames` has each frame's regions or, without labels, the mean over its head."""
    middles_s = windows_s.mean(1)
    if isinstance(frames, list):
        series = _curves(frames, middles_s, fitted)
        caption = "Time-activity curves. Choose regions by name, in the viewer or in the table."
        caption += " Bars are one standard error." * fitted
    else:
        series, caption = [Series("the head", middles_s, frames, "curve")], "The mean over the head, frame by frame."
    panels = [Panel(f"{'activity' if fitted else 'mean'}, {unit}", series, from_zero=True)]
    panels += [] if movements is None else [displacement_panel(movements)]
    shaded = [] if movements is None else untracked_s(movements.poses).tolist()
    caption += " The frame shown is marked in blue."
    return Chart("tacs", caption, "time in the scan, s", panels, shaded=shaded, cursors=windows_s.tolist())
