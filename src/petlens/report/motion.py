"""The page's section on head motion."""

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.poses import Poses
from petlens.report.content import Chart, Column, Panel, Section, Series, Table, listed, plural
from petlens.report.drawing import BLACK
from petlens.tracking.movements import IMAGE_FWHM_MM, MOVEMENT_MM, TOLERATED_LOSS, Movements

FROM_GIVEN = "Head pose was estimated from {count} given poses"
ON_SIGNAL = "on {signal} of {frame_s:g} s sinograms"
METHODS = {
    "track": (
        "Rigid head pose was estimated from the list-mode data in ticks of 50 ms or more, by the Poisson score against "
        "templates built from other parts of the same scan, one pair for each phase of the tracer. The path is the "
        "posterior mean under a prior of rest, drift, quick moves and rhythms, by reversible-jump sampling."
    ),
    "nearest": "Head pose was taken from the nearest in time of {count} given poses.",
    "interpolate": "Head pose was interpolated linearly in time between {count} given poses.",
    "linear": f"{FROM_GIVEN} by linear regression {ON_SIGNAL} (Gillman et al. 2020).",
    "rbf": (f"{FROM_GIVEN} by radial-basis regression {ON_SIGNAL} (Gillman et al. 2020)."),
    "safe": (f"{FROM_GIVEN} by bounded Gaussian-process regression {ON_SIGNAL}, after Gillman et al. 2020."),
}
SIGNALS = {"pca": "five principal components", "rate": "the count rate", "moments": "six moments"}


AXES = "right", "forward", "up", "nod (x)", "tilt (y)", "turn (z)"
Z_95, MOST_TIMED, MOST_LISTED = 1.96, 5, 2000
MOVEMENT_COLUMNS = [
    Column("onset", "Start, s", ".1f"),
    Column("duration", "Lasted, s", ".1f"),
    Column("peak_mm", "Size, mm", ".1f"),
    Column("lasting_mm", "Of which stayed, mm", ".1f"),
]


def _when(found: pd.DataFrame) -> str:
    if found.empty:
        return "It made no sudden movement."
    largest = found.nlargest(MOST_TIMED, "peak_mm").sort_values("onset")
    times = listed([f"{row.onset:.1f} s ({row.peak_mm:.1f} mm)" for row in largest.itertuples()])
    which = "the largest " * (len(found) > MOST_TIMED)
    return f"It made {plural(len(found), 'distinct movement')}, {which}at {times}, each from where it began."


def _verdict(movements: Movements, found: pd.DataFrame) -> str:
    poses, away_mm = movements.poses, movements.displacement_mm
    needs = "needs" if movements.needs_correction else "does not need"
    furthest = f", at {poses.middle_s[away_mm.argmax()]:.1f} s" * bool(away_mm.max() > 0)
    verdict = (
        f"This scan {needs} motion correction: uncorrected, motion would blur the image by {movements.blur_mm:.1f} mm. "
        f"The head was up to {away_mm.max():.1f} mm from its reference position{furthest}. {_when(found)}"
    )
    if poses.tracked is not None and not poses.tracked.all():
        verdict += f" For {poses.duration_s[~poses.tracked].sum().round(1):g} s, it could not be tracked."
    return verdict


def displacement_panel(movements: Movements) -> Panel:
    error_mm = None if movements.error_mm is None else Z_95 * movements.error_mm
    series = Series("", movements.poses.middle_s, movements.displacement_mm, colour=BLACK, error=error_mm)
    return Panel("displacement, mm", [series], from_zero=True)


def untracked_s(poses: Poses) -> Array:
    """(n, 2): the start and stop of each run of rows that were not tracked."""
    if poses.tracked is None:
        return np.empty((0, 2))
    first, stop = np.flatnonzero(np.diff(~poses.tracked, prepend=False, append=False)).reshape(-1, 2).T
    return np.column_stack([poses.onset_s[first], (poses.onset_s + poses.duration_s)[stop - 1]])


def _chart(movements: Movements, given: Poses | None) -> Chart:
    poses, panels, errors = movements.poses, [displacement_panel(movements)], movements.poses.standard_errors
    for label, unit, columns in (("translation, mm", 1, range(3)), ("rotation, degrees", 180 / np.pi, range(3, 6))):
        series = []
        for colour, column in enumerate(columns):
            band = None if errors is None else Z_95 * unit * errors[:, column]
            series.append(
                Series(AXES[column], poses.middle_s, unit * poses.parameters[:, column], "line", colour, band)
            )
            if given is not None:
                series.append(Series("", given.middle_s, unit * given.parameters[:, column], "dots", colour))
        panels.append(Panel(label, series))
    caption = "Head pose over time."
    caption += " Bands are 95% intervals, and grey marks times that were not tracked." * (errors is not None)
    caption += " Dots are the given poses." * (given is not None)
    return Chart("poses", caption, "time, s", panels, shaded=untracked_s(poses).tolist())


def motion_section(
    movements: Movements, given: Poses | None, from_mr: bool, method: str, surrogate: str, frame_s: float
) -> Section:
    section = Section("Head motion", _verdict(movements, found := movements.table()), charts=[_chart(movements, given)])
    section.text = [
        "Displacement is that of the point of the brain that moves furthest. A scan needs correction if its motion "
        f"would widen an image's {IMAGE_FWHM_MM:g} mm resolution by more than {TOLERATED_LOSS:.0%}; here it would "
        f"by {movements.resolution_lost:.0%}."
    ]
    section.methods = "Each MR volume was registered rigidly to the first, to give a pose. " * from_mr
    section.methods += METHODS[method].format(count=len(given or ()), signal=SIGNALS[surrogate], frame_s=frame_s)
    if given and method == "track":
        section.methods += f" {len(given)} given poses joined as measurements."
    if len(found):
        caption = (
            f"Movements of {MOVEMENT_MM:g} mm or more. Each is measured from where it began, and not from the "
            "reference position."
        )
        section.tables = [Table(caption, found.nlargest(MOST_LISTED, "peak_mm").sort_index(), MOVEMENT_COLUMNS)]
    return section
