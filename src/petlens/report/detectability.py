"""The page's section on what contrast a scan can show."""

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner
from petlens.core.volume import Volume
from petlens.detectability.analysis import is_active
from petlens.detectability.plan import Plan
from petlens.report.content import Column, DoseCurves, Figure, Layer, Section, Table, count_text, value_text
from petlens.report.drawing import OFF_MIDLINE_MM, drawing, log_axis, slices

COLUMNS = [
    Column("name", "Region"),
    Column("volume_ml", "Volume, ml", ".1f"),
    Column("uptake", "Uptake", ".3g"),
    Column("hidden_contrast", "Hidden contrast", ".1%"),
    Column("detectable_contrast", "Detectable increase", ".1%"),
    Column("detectable_decrease", "Detectable decrease", ".1%"),
    Column("events_needed", "Prompts needed", ".2g"),
]
MOTION_COLUMNS = [
    Column("hidden_contrast_uncorrected", "Hidden if uncorrected", ".1%"),
    Column("dose_kept", "Dose kept if uncorrected", ".0%"),
]
RISK_COLUMNS = [
    Column("name", "Region"),
    Column("smooth_risk", "Smooth risk", ".3f"),
    Column("bayes_risk", "Bayes risk", ".3f"),
    Column("taylor_risk", "Second order", ".3f"),
    Column("auc", "AUC", ".3f"),
    Column("power", "Power", ".0%"),
    Column("hidden_contrast_others_unknown", "Hidden, others unknown", ".1%"),
    Column("effect_shape", "Size and shape", ".2f"),
    Column("effect_activity", "Activity", ".2f"),
    Column("effect_position", "Position", ".2f"),
]


def active(table: pd.DataFrame) -> pd.DataFrame:
    known = table[table["hidden_contrast"].notna()]
    return known[is_active(known["uptake"].to_numpy(), known["name"])]


def _verdict(table: pd.DataFrame, plan: Plan) -> str:
    judged = active(table)
    if judged.empty:
        return f"No active region holds {plan.subregion_ml:g} ml; regions.tsv gives the limits for whole regions."
    worst = judged.loc[judged["hidden_contrast"].idxmax()]
    typical = "a typical region" if len(judged) > 1 else worst["name"]
    at_worst = f", and one of {worst['hidden_contrast']:.1%} in {worst['name']}" if len(judged) > 1 else ""
    change = f"{'an increase' if plan.contrast > 0 else 'a decrease'} of {100 * abs(plan.contrast):,.5g}%"
    needed = count_text(judged["events_needed"].median())
    verdict = (
        f"With {count_text(plan.events)} prompts, an increase of {judged['hidden_contrast'].median():.1%} in "
        f"{plan.subregion_ml:g} ml of {typical} could go unseen by any reader or reconstruction{at_worst}. To find "
        f"{change} with {plan.power:.0%} power in {typical} takes {needed} prompts."
    )
    if "dose_kept" in table:
        verdict += f" Without motion correction, {typical} keeps {judged['dose_kept'].median():.0%} of the dose."
    return verdict


def dose_figure(figures: list[Figure], name: str, table: pd.DataFrame, dose: DoseCurves, caption: str) -> None:
    worst = active(table).nlargest(5, "hidden_contrast")
    with drawing(figures, name, caption, 4) as ((panel,),):
        panel.plot(dose.events / 1e6, dose.values[active(table).index].T, color="0.82", linewidth=0.6)
        for row, label in worst["name"].items():
            panel.plot(dose.events / 1e6, dose.values[row], label=f" {label[:40]}")
        panel.axvline(dose.planned / 1e6, color="black", linewidth=0.8, linestyle=":")
        panel.set(xlabel="prompts, millions", ylabel="hidden contrast")
        log_axis(panel.xaxis)
        log_axis(panel.yaxis, ".1%", dense=True)
        panel.legend()


def weakest_figure(figures: list[Figure], regions: Regions, information: Array, changes: Array) -> None:
    layers, places_mm = [], []
    for number, (value, change) in enumerate(zip(information[:3], changes.T), 1):
        strongest, top = int(np.abs(change).argmax()), float(np.abs(change).max())
        title = f"{number}: mostly {regions.names[strongest][:40]} (information {value_text(value, '.2g')})"
        layers.append(Layer(title, regions.paint(change + 1e-9), -top, top, "coolwarm", ".0%", masked=True))
        places_mm.append(regions.labels.grid.to_mm(regions.voxels[strongest])[len(regions.voxels[strongest]) // 2])
    caption = (
        "The least distinguishable changes: the relative changes of unit norm that alter the expected counts least."
    )
    slices(figures, "weakest_changes", caption, layers, places_mm)


def detect_section(table: pd.DataFrame, dose: DoseCurves, contrasts: Volume, plan: Plan, scanner: Scanner) -> Section:
    section = Section("Detectable contrast", _verdict(table, plan))
    section.text = [
        (
            f"Hidden contrast is the relative increase, in the {plan.subregion_ml:g} ml at the heart of a region, at "
            f"which the smooth risk of mistaking it for no change is still {plan.risk:g}. Detectable contrast is what "
            f"the best possible test finds with {plan.power:.0%} power at {plan.false_positives:.1%} false positives. "
            "Both assume that the place and everything else are known, so real readers do worse."
        )
    ]
    values = contrasts.data[contrasts.data > 0]
    if len(values):
        high = float(min(np.percentile(values, 97), 5 * np.median(values)))
        section.layers = [
            Layer(f"Hidden contrast of a {plan.subregion_ml:g} ml ball", contrasts, 0.0, high, "viridis", ".0%", True)
        ]
        inside_mm = contrasts.grid.to_mm(np.argwhere(contrasts.data > 0)[::11])
        middle_mm = inside_mm[np.linalg.norm(inside_mm - inside_mm.mean(0) - OFF_MIDLINE_MM, axis=1).argmin()]
        caption = "Hidden contrast at each point. Brighter places can hide more."
        slices(section.figures, "hidden_contrast", caption, section.layers, [middle_mm])
    if not active(table).empty:
        caption = "Hidden contrast against dose, with the five worst active regions named."
        dose_figure(section.figures, "dose", table, dose, caption)
    needed = (
        f"Prompts needed are for a change of {100 * plan.contrast:+,.5g}%. The control changes the hidden contrast "
        "only. Click a heading to sort."
    )
    effects = (
        f"Error rates for a change of {100 * plan.contrast:+,.5g}%. The last three columns multiply to the whole "
        "region's information over that of an average region."
    )
    section.tables = [
        Table(needed, table, COLUMNS + MOTION_COLUMNS if "dose_kept" in table else COLUMNS, dose),
        Table(effects, table, RISK_COLUMNS),
    ]
    section.facts = {
        "Model of the scan": (
            f"{scanner.name}, {count_text(plan.events)} prompts, randoms {plan.randoms_fraction:.0%} of prompts, "
            f"scatter {plan.scatter_fraction:.0%} of the rest"
        )
    }
    timing = "" if scanner.tof_fwhm_ps is None else ", with time of flight"
    section.methods = (
        "Regional detectability was computed from the Poisson Fisher information (Merabet et al. 2024) of "
        f"{count_text(plan.events)} prompts on the {scanner.name} geometry{timing}, with "
        "attenuation, single scatter (Watson 2000), randoms and detector blur. Hidden contrast is the increase in "
        f"a {plan.subregion_ml:g} ml subregion at which the exact smooth risk equals {plan.risk:g}."
    )
    return section


def comparison_section(tables: dict[str, pd.DataFrame]) -> Section:
    wide = pd.DataFrame(
        {"name": next(iter(tables.values()))["name"]}
        | {f"#{name}": table["hidden_contrast"] for name, table in tables.items()}
    )
    medians = sorted((active(table)["hidden_contrast"].median(), name) for name, table in tables.items())
    listed = ", ".join(f"{value:.1%} on {name}" for value, name in medians)
    section = Section("Scanners compared", f"At equal counts, a typical region hides {listed}.")
    section.text = [
        "Every scanner is given the same prompts, scatter and randoms. How much activity and time it needs to count "
        "them is not modelled."
    ]
    columns = [Column("name", "Region"), *(Column(f"#{name}", name, ".1%") for name in tables)]
    section.tables = [Table("Hidden contrast by scanner.", wide, columns)]
    return section
