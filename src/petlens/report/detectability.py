"""The page's section on what contrast a scan can show."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.isotopes import MINUTE_S
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner
from petlens.core.volume import Volume
from petlens.detectability.plan import Plan
from petlens.detectability.protocol import Protocol
from petlens.detectability.summary import OF_WHOLE_REGIONS, summarised, typical
from petlens.detectability.tables import STEP_FACTORS
from petlens.report.content import (
    Chart,
    Column,
    Control,
    Figure,
    Layer,
    Panel,
    Section,
    Series,
    Table,
    Target,
    count_text,
    listed,
    value_text,
)
from petlens.report.headlines import headline
from petlens.report.slices import OFF_MIDLINE_MM, slices

PLANNED = int(np.flatnonzero(STEP_FACTORS == 1)[0])
NAMED_CURVES, NAMED_IN_METHODS = 3, 6
MOST_ROWS = 300  # of one table or chart, so that a fine atlas does not make a page of tens of MB
OUTGROWN, UNSEEN = "randoms would outgrow any dose", "no change of any size would be found"
CARRIED = ("name", "information", "sub_information")  # beside a table's own columns, for the reason of an n/a
NAME, VOLUME = Column("name", "Region"), Column("volume_ml", "Volume, ml", ".1f")
# A table shows those of its columns that the result has. The first is the one to plan by.
STUDY_COLUMNS = [
    Column("subjects_needed", "Subjects needed", ",.0f", "over a million would be needed"),
    Column("enough_dose_mbq", "More buys little beyond, MBq", ".2g"),
    Column("enough_events", "More buys little beyond, prompts", "count"),
]
MEASURE_COLUMNS = [
    Column("standard_error", "Standard error", "percent"),
    Column("measurable_contrast", "Measurable change", "percent"),
    Column("measure_dose_needed_mbq", "Dose needed, MBq", ".2g", OUTGROWN),
    Column("measure_events_needed", "Prompts needed", "count"),
    Column("uptake", "Uptake", ".3g"),
]
BOUND_COLUMNS = [
    Column("detectable_contrast", "Detectable increase", "percent", UNSEEN),
    Column(
        "detectable_decrease",
        "Detectable decrease",
        "percent",
        "a fall to nothing would be missed at the planned dose or this one",
    ),
    Column("dose_needed_mbq", "Dose needed, MBq", ".2g", OUTGROWN),
    Column("events_needed", "Prompts needed", "count"),
    Column("region_detectable_contrast", "Detectable in the whole region", "percent", UNSEEN),
    Column("hidden_contrast", "Hidden contrast", "percent", UNSEEN),
]
MOTION_COLUMNS = [
    Column("bias_uncorrected", "Bias of the mean", "+percent", "the region lies mostly outside the image"),
    Column("dose_kept", "Information kept", ".0%"),
    Column("hidden_contrast_uncorrected", "Hidden contrast then", "percent", UNSEEN),
]
RISK_COLUMNS = [
    Column("power", "Power", ".0%"),
    Column("auc", "AUC", ".3f"),
    Column("bayes_risk", "Bayes risk", ".3f"),
    Column("smooth_risk", "Smooth risk", ".3f"),
    Column("taylor_risk", "Second order", ".3f", "the second-order formula would be negative"),
    Column("hidden_contrast_others_unknown", "Hidden, others unknown", "percent", UNSEEN),
    Column("effect_shape", "Size and shape", ".2f"),
    Column("effect_activity", "Activity", ".2f"),
    Column("effect_position", "Position", ".2f"),
]


def reason(plan: Plan, row: Mapping[Any, Any], column: Column) -> str | None:
    if "information" not in row or pd.isna(row["information"]):
        return "half or more of those regions have no value"
    if not row["information"] > 0:
        return "the region holds no activity that the scanner sees"
    if pd.isna(row["sub_information"]) and not column.key.startswith(OF_WHOLE_REGIONS):
        return f"the region is smaller than {plan.subregion_ml:g} ml"
    return None


def _listed(planned: pd.DataFrame) -> pd.Index:
    """The rows that a page has room for: those in the headlines first, and of them the largest."""
    return planned.nlargest(MOST_ROWS, ["in_headlines", "volume_ml"]).index.sort_values()


def stepped_table(caption: str, steps: Sequence[pd.DataFrame], columns: Sequence[Column], plan: Plan) -> Table:
    """With the row that the headlines quote on top, and the regions that it leaves out set aside."""
    kept, count = _listed(steps[PLANNED]), len(summarised(steps[PLANNED]))
    planned = steps[PLANNED].loc[kept]
    if len(kept) < len(steps[PLANNED]):
        caption += f" These are {len(kept)} of the largest regions; regions.tsv has all {len(steps[PLANNED])}."
    targets = [Target((row,)) for row in planned.index.tolist()]
    styles = ["" if counted else "aside" for counted in planned["in_headlines"]]
    if count == 1:
        steps = [rows.loc[kept] for rows in steps]
    else:

        def topped(rows: pd.DataFrame) -> pd.DataFrame:
            medians: dict[str, Any] = {each.key: typical(rows, each.key) for each in (*columns, VOLUME)}
            if medians.get("bias_uncorrected", np.nan) >= 0:
                medians["bias_uncorrected"] = "±" + value_text(medians["bias_uncorrected"], "percent")
            top = {"name": f"Typical: the median of {count}", **medians}
            return pd.DataFrame([top, *rows.loc[kept, [*medians, *CARRIED]].to_dict("records")])

        steps, targets, styles = list(map(topped, steps)), [Target(), *targets], ["typical", *styles]
    return Table(caption, steps[PLANNED], [NAME, *columns, VOLUME], steps, targets, styles, partial(reason, plan))


def dose_axis(steps: Sequence[pd.DataFrame], protocol: Protocol | None) -> tuple[Array, str]:
    if protocol is not None:
        return protocol.dose_mbq * STEP_FACTORS, "dose, MBq"
    return np.array([rows["events"].iloc[0] for rows in steps]) / 1e6, "prompts, millions"


def dose_control(steps: Sequence[pd.DataFrame], protocol: Protocol | None, verdicts: Sequence[str]) -> Control:
    """Without a protocol, more prompts mean a longer scan."""
    labels = [
        f"{count_text(rows['events'].iloc[0])} prompts" if protocol is None else f"{protocol.dose_mbq * factor:.4g} MBq"
        for factor, rows in zip(STEP_FACTORS, steps)
    ]
    kind = "scan's length" if protocol is None else "planned dose"
    labels = [f"Dose: {label}, {factor:g} × the {kind}" for factor, label in zip(STEP_FACTORS, labels)]
    verdicts = [
        f"At {factor:g} × the {kind}: " * bool(factor != 1) + text for factor, text in zip(STEP_FACTORS, verdicts)
    ]
    return Control("dose", labels, PLANNED, verdicts)


def _chart(name: str, steps: Sequence[pd.DataFrame], column: Column, protocol: Protocol | None) -> list[Chart]:
    planned, (doses, x_label) = steps[PLANNED], dose_axis(steps, protocol)
    if (shown := summarised(planned).dropna(subset=column.key)).empty:
        return []
    values, is_share = np.array([rows[column.key] for rows in steps]).T, column.format == "percent"
    worst, kept = shown.nlargest(NAMED_CURVES, [column.key, "standard_error"]).index, _listed(planned)
    series = [
        Series(label, doses, own * (100 if is_share else 1), region=row, named=row in worst, faint=row in shown.index)
        for row, label, own in zip(planned.index.tolist(), planned["name"], values)
        if row in kept or row in worst
    ]
    caption = (
        f"{column.title} against dose, on {planned['scanner'].iloc[0]}. The regions that you choose are named, or else "
        "the worst of those in the headline."
    )
    panel = Panel(column.title.lower() + ", %" * is_share, series, log=True)
    return [Chart(name, caption, x_label, [panel], True, cursors=np.column_stack([doses, doses]).tolist())]


def weakest_figure(figures: list[Figure], regions: Regions, information: Array, changes: Array, scanner: str) -> None:
    layers, places_mm = [], []
    for number, (value, change) in enumerate(zip(information[:3], changes.T), 1):
        strongest, top = int(np.abs(change).argmax()), float(np.abs(change).max())
        title = f"{number}: mostly {regions.distinct_names[strongest][:40]} (information {value_text(value, '.2g')})"
        layers.append(Layer(title, regions.paint(change + 1e-9), "change", -top, top, "coolwarm", ".0%", masked=True))
        places_mm.append(regions.labels.grid.to_mm(regions.voxels[strongest])[len(regions.voxels[strongest]) // 2])
    caption = (
        f"The least distinguishable changes on {scanner}: the relative changes of unit norm that alter the expected "
        "counts least. Their information is at the planned dose."
    )
    slices(figures, "weakest_changes", caption, layers, places_mm)


def _tables(steps: Sequence[pd.DataFrame], plan: Plan) -> list[Table]:
    change, part = f"a change of {100 * plan.contrast:+,.5g}%", f"{plan.subregion_ml:g} ml"
    scanner = steps[PLANNED]["scanner"].iloc[0]
    captions = {
        f"How many subjects does a study on {scanner} need? For {change} in the whole region.": STUDY_COLUMNS,
        f"How well does {scanner} measure each whole region, with the others unknown? Needs are for "
        f"{change}.": MEASURE_COLUMNS,
        f"What could an ideal reader see in {part} on {scanner}? Needs are for {change}.": BOUND_COLUMNS,
        "What would the motion cost if it were left uncorrected?": MOTION_COLUMNS,
        f"The ideal reader's error rates for {change} on {scanner}. Size and shape, activity and position multiply to "
        "the whole region's information over that of an average region.": RISK_COLUMNS,
    }
    return [
        stepped_table(caption, steps, known, plan)
        for caption, columns in captions.items()
        if (known := [column for column in columns if column.key in steps[PLANNED]])
    ]


def _add_map(section: Section, steps: Sequence[pd.DataFrame], contrasts: Volume, plan: Plan) -> None:
    """The map is for weak changes, so at another dose it scales as the typical standard error does."""
    if not len(values := contrasts.data[contrasts.data > 0]):
        return
    high, scanner = float(min(np.percentile(values, 97), 5 * np.median(values))), steps[PLANNED]["scanner"].iloc[0]
    errors = np.array([typical(rows, "standard_error") for rows in steps])
    title, scales = (
        f"Hidden contrast in {plan.subregion_ml:g} ml, on {scanner}",
        np.nan_to_num(errors / errors[PLANNED], nan=1),
    )
    section.layers = [Layer(title, contrasts, "increase", 0.0, high, "viridis", ".0%", True, scales=scales.tolist())]
    inside_mm = contrasts.grid.to_mm(np.argwhere(contrasts.data > 0)[::11])
    middle_mm = inside_mm[np.linalg.norm(inside_mm - inside_mm.mean(0) - OFF_MIDLINE_MM, axis=1).argmin()]
    caption = f"Hidden contrast at each point, on {scanner} at the planned dose. Brighter places can hide more."
    slices(section.figures, "hidden_contrast", caption, section.layers, [middle_mm])


def _study_methods(table: pd.DataFrame, plan: Plan) -> str:
    rows, paired = summarised(table), plan.test_retest is not None
    regions = listed(list(rows["name"])) if len(rows) <= NAMED_IN_METHODS else f"each of {len(rows)} regions"
    counts = [typical(table, "subjects_needed"), rows["subjects_needed"].max(skipna=False)]
    middle, most = (count_text(count) if count > 0 else "over a million" for count in counts)
    return (
        f"Sample sizes are for a two-sided {'paired' if paired else 'two-sample'} t test of a change of "
        f"{100 * plan.contrast:+,.5g}% in {regions}, with {plan.power:.0%} power at a level of "
        f"{100 * plan.false_positives:g}% for each region. The standard deviation "
        f"{'of the difference between two scans' if paired else 'between subjects'} was taken as "
        f"{100 * (plan.spread or 0):.3g}%, and counting noise was added to it. That gives {middle} subjects"
        f"{' in each group' * (not paired)}{f' for the median region, and {most} for the worst' * (most != middle)}."
    )


def detect_section(
    steps: Sequence[pd.DataFrame],
    contrasts: Volume,
    plan: Plan,
    protocol: Protocol | None,
    scanners: Sequence[Scanner],
    asked: bool,
    has_map: bool,
) -> Section:
    """`steps` are the first scanner's rows at each of `STEP_FACTORS`, with the regions' numbers as their index."""
    scanner, verdicts = scanners[0], []
    for factor, rows in zip(STEP_FACTORS.tolist(), steps):
        verdicts.append(headline(rows, plan, protocol, factor, asked))
    section = Section("Detectable contrast", verdicts[PLANNED], tables=_tables(steps, plan))
    section.control = dose_control(steps, protocol, verdicts)
    section.text = [
        "A measurement fits the activity of every region, and of what lies next to the labels, at once. Its standard "
        "error is the least that counting noise allows, and the measurable change is the one found with "
        f"{plan.power:.0%} power at {plan.false_positives:.1%} false positives, against a known value.",
        f"Hidden contrast is the relative increase, in the {plan.subregion_ml:g} ml at the heart of a region, at which "
        f"the smooth risk of mistaking it for no change is still {plan.risk:g}. Detectable contrast is what the best "
        "possible test finds with that power. Both assume that the place and everything else are known, so real "
        "readers do worse.",
        "Plan by the first column of the table that asks your question. The dose control moves every value that "
        "depends on the dose, the headline too; what is needed does not. Regions in italics are not in the headline. "
        "A median leaves out the regions that are too small for its column. Choose a row to go to its region, or a "
        "heading to sort.",
    ]
    _add_map(section, steps, contrasts, plan)
    if plan.spread is not None:
        section.charts += _chart("subjects", steps, STUDY_COLUMNS[0], protocol)
    section.charts += _chart("dose", steps, BOUND_COLUMNS[0], protocol)
    section.facts = {
        "Model of the scan": (
            f"{scanner.name}, {count_text(plan.events)} prompts, randoms {plan.randoms_fraction:.0%} of prompts, "
            f"scatter {plan.scatter_fraction:.0%} of the rest"
        )
    }
    timing = "" if scanner.tof_fwhm_ps is None else ", with time of flight"
    attenuation = "attenuation" if has_map else "the attenuation of a head of water"
    losses = ["single scatter (Watson 2000)"] * (plan.scatter_fraction > 0) + ["randoms"] * (plan.randoms_fraction > 0)
    section.methods = (
        "Regional detectability was computed from the Poisson Fisher information (Merabet et al. 2024) of "
        f"{count_text(plan.events)} prompts on the {scanner.name} geometry{timing}, with "
        f"{listed([attenuation, *losses, 'detector blur'])}. Hidden contrast is the increase in "
        f"a {plan.subregion_ml:g} ml subregion at which the exact smooth risk equals {plan.risk:g}. "
        "Standard errors are from the inverse of the regions' information matrix."
    )
    if protocol is not None:
        section.methods += (
            f" Prompts were predicted for {protocol.dose_mbq:g} MBq of {protocol.isotope} in {protocol.weight_kg:g} "
            f"kg, scanned for {protocol.duration_s / MINUTE_S:.4g} minutes from {protocol.start_s / MINUTE_S:.4g} "
            "minutes after the injection, from a NEMA sensitivity of "
            f"{scanner.sensitivity_cps_per_kbq:g} cps/kBq and a mean SUV of {protocol.suv:.2g}, without dead time."
        )
    if len(scanners) > 1:
        section.methods += f" The same was done for {listed([other.name for other in scanners[1:]])}."
    if "dose_kept" in steps[PLANNED]:
        section.methods += " The cost of leaving the motion uncorrected was found by blurring with the scan's poses."
    if plan.spread is not None:
        section.methods = f"{_study_methods(steps[PLANNED], plan)} {section.methods}"
    return section
