"""The page's section on head motion."""

import numpy as np

from petlens.core.poses import Poses
from petlens.report.content import Column, Section, Table
from petlens.report.drawing import COLOURS, drawing
from petlens.tracking.movements import IMAGE_FWHM_MM, MOVEMENT_MM, TOLERATED_LOSS, Movements

REGRESSION = "from {count} given poses by {how} on {signal} of {frame_s:g} s sinograms"
METHODS = {
    "track": (
        "Rigid head pose was estimated in {frame_s:g} s frames from the list-mode data, by maximising the Poisson "
        "likelihood against a template built from the scan itself, and smoothed by a random walk with heavy-tailed "
        "steps (Gerlach et al. 2000)."
    ),
    "nearest": "Head pose was taken from the nearest in time of {count} given poses.",
    "interpolate": "Head pose was interpolated linearly in time between {count} given poses.",
    "linear": "Head pose was estimated " + REGRESSION.replace("{how}", "linear regression") + " (Gillman et al. 2020).",
    "rbf": "Head pose was estimated "
    + REGRESSION.replace("{how}", "radial-basis regression")
    + " (Gillman et al. 2020).",
    "safe": "Head pose was estimated "
    + REGRESSION.replace("{how}", "bounded Gaussian-process regression")
    + ", after Gillman et al. 2020.",
}
SIGNALS = {"pca": "five principal components", "rate": "the count rate", "moments": "six moments"}


def _verdict(movements: Movements) -> str:
    count, blind = (
        len(movements.table()),
        0 if movements.poses.tracked is None else int((~movements.poses.tracked).sum()),
    )
    moved = f"The head was up to {movements.displacement_mm.max():.1f} mm from its reference position"
    moved += f", with {count} distinct movement{'s' * (count != 1)}." if count else ", with no sudden movement."
    lost = f"uncorrected, motion would blur the image by {movements.blur_mm:.1f} mm"
    advice = (
        f"This scan needs motion correction: {lost}."
        if movements.needs_correction
        else f"This scan does not need motion correction: {lost}."
    )
    return f"{advice} {moved}" + f" {blind} of {len(movements.poses)} frames could not be tracked." * bool(blind)


def motion_section(movements: Movements, given: Poses | None, method: str, surrogate: str, frame_s: float) -> Section:
    poses, error_mm = movements.poses, movements.error_mm
    section = Section("Head motion", _verdict(movements))
    section.text = [
        (
            "Displacement is that of the point of the brain that moves furthest. A scan needs correction if its motion "
            f"would widen an image's {IMAGE_FWHM_MM:g} mm resolution by more than {TOLERATED_LOSS:.0%}; here it would "
            f"by {movements.resolution_lost:.0%}."
        )
    ]
    section.methods = METHODS[method].format(count=len(given or ()), signal=SIGNALS[surrogate], frame_s=frame_s)
    section.methods += f" {len(given)} given poses joined as measurements." if given and method == "track" else ""
    caption = "Head pose over time." + " Bands are 95% intervals, and grey marks frames that were not tracked." * (
        error_mm is not None
    )
    caption += " Dots are the given poses." * (given is not None)
    times_s, style = poses.middle_s, {"linewidth": 1.2, "marker": "." if len(poses) < 3 else ""}
    with drawing(section.figures, "poses", caption, 6, 3, sharex=True) as ((away,), (shifts,), (turns,)):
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
    if len(found := movements.table()):
        columns = [
            Column("onset", "Start, s", ".1f"),
            Column("duration", "Lasted, s", ".1f"),
            Column("peak_mm", "Furthest, mm", ".1f"),
            Column("lasting_mm", "Stayed, mm", ".1f"),
        ]
        section.tables = [
            Table(
                f"Movements of {MOVEMENT_MM:g} mm or more, measured from where each began.", found.head(2000), columns
            )
        ]
    return section
