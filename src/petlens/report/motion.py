"""The page's section on head motion."""

import numpy as np

from petlens.core.poses import Poses
from petlens.report.content import Column, Figure, Section, Table, plural
from petlens.report.drawing import COLOURS, drawing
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


MOVEMENT_COLUMNS = [
    Column("onset", "Start, s", ".1f"),
    Column("duration", "Lasted, s", ".1f"),
    Column("peak_mm", "Furthest, mm", ".1f"),
    Column("lasting_mm", "Stayed, mm", ".1f"),
]


def _verdict(movements: Movements) -> str:
    poses, count = movements.poses, len(movements.table())
    needs = "needs" if movements.needs_correction else "does not need"
    sudden = plural(count, "distinct movement") if count else "no sudden movement"
    verdict = (
        f"This scan {needs} motion correction: uncorrected, motion would blur the image by {movements.blur_mm:.1f} mm. "
        f"The head was up to {movements.displacement_mm.max():.1f} mm from its reference position, with {sudden}."
    )
    if poses.tracked is not None and not poses.tracked.all():
        verdict += f" For {poses.duration_s[~poses.tracked].sum().round(1):g} s, it could not be tracked."
    return verdict


def _trace_figure(figures: list[Figure], movements: Movements, given: Poses | None) -> None:
    poses, error_mm = movements.poses, movements.error_mm
    caption = "Head pose over time."
    if error_mm is not None:
        caption += " Bands are 95% intervals, and grey marks times that were not tracked."
    if given is not None:
        caption += " Dots are the given poses."
    times_s, style = poses.middle_s, {"linewidth": 1.2, "marker": "." if len(poses) < 3 else ""}
    with drawing(figures, "poses", caption, 6, 3, sharex=True) as ((away,), (shifts,), (turns,)):
        away.plot(times_s, movements.displacement_mm, color="black", **style)
        if error_mm is not None:
            band = movements.displacement_mm + 1.96 * np.outer([-1, 1], error_mm)
            away.fill_between(times_s, *band.clip(0), color="black", alpha=0.2, linewidth=0)
        for column in range(6):
            panel, unit, colour = (shifts, turns)[column // 3], (1, 180 / np.pi)[column // 3], COLOURS[column % 3]
            label = ("right", "forward", "up", "nod (x)", "tilt (y)", "turn (z)")[column]
            panel.plot(times_s, unit * poses.parameters[:, column], color=colour, label=label, **style)
            if poses.standard_errors is not None:
                band = poses.parameters[:, column] + 1.96 * np.outer([-1, 1], poses.standard_errors[:, column])
                panel.fill_between(times_s, *unit * band, color=colour, alpha=0.25, linewidth=0)
            if given is not None:
                panel.plot(given.middle_s, unit * given.parameters[:, column], ".", color=colour, markersize=4)
        if poses.tracked is not None:
            away.fill_between(
                times_s, 0, 1, ~poses.tracked, step="mid", color="0.85", transform=away.get_xaxis_transform(), zorder=0
            )
        away.set(ylabel="displacement, mm", ylim=(0, None))
        shifts.set(ylabel="translation, mm")
        turns.set(ylabel="rotation, degrees", xlabel="time, s")
        for panel in (shifts, turns):
            panel.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 0.95))


def motion_section(movements: Movements, given: Poses | None, method: str, surrogate: str, frame_s: float) -> Section:
    section = Section("Head motion", _verdict(movements))
    section.text = [
        "Displacement is that of the point of the brain that moves furthest. A scan needs correction if its motion "
        f"would widen an image's {IMAGE_FWHM_MM:g} mm resolution by more than {TOLERATED_LOSS:.0%}; here it would "
        f"by {movements.resolution_lost:.0%}."
    ]
    section.methods = METHODS[method].format(count=len(given or ()), signal=SIGNALS[surrogate], frame_s=frame_s)
    if given and method == "track":
        section.methods += f" {len(given)} given poses joined as measurements."
    _trace_figure(section.figures, movements, given)
    if len(found := movements.table()):
        caption = f"Movements of {MOVEMENT_MM:g} mm or more, measured from where each began."
        section.tables = [Table(caption, found.head(2000), MOVEMENT_COLUMNS)]
    return section
