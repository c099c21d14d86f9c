"""The pages of the two published experiments."""

import numpy as np
import pandas as pd

from petlens.detectability.analysis import is_active
from petlens.report.content import Column, Figure, Section, Table, count_text
from petlens.report.drawing import COLOURS, drawing, log_axis
from petlens.tracking.experiment import METHODS, groups

NORMS = ("Σ δu²", "Σ V δu²", "Σ V² δu²")
SMALL = "the region is smaller than a subregion, or holds no activity"
MEAN_COLUMNS = [
    Column("group", "Group"),
    Column("series", "Series", ".0f"),
    *(Column(name, name, ".2f") for name in METHODS),
]
TEST_COLUMNS = [
    *(Column(key, key.capitalize()) for key in ("group", "method", "against")),
    Column("median_difference_mm", "Median difference, mm", "+.2f"),
    Column("p", "p", ".1g", "the two methods never differ"),
]
NORM_COLUMNS = [
    Column("name", "Region"),
    Column("volume_ml", "Volume, ml", ".1f"),
    *(Column(f"information_beta_{beta}", norm, ".3g") for beta, norm in enumerate(NORMS)),
    Column("sub_information", "Relative", ".3g", SMALL),
    Column("hidden_contrast", "Hidden contrast", ".1%", SMALL),
]


def _mmd_figures(figures: list[Figure], trials: pd.DataFrame) -> None:
    parts, methods = groups(trials), list(METHODS)
    caption = "MMD against the spacing of the training poses."
    with drawing(figures, "mmd_by_d", caption, 3.2, 1, len(parts)) as (panels,):
        for panel, (name, part) in zip(panels, parts.items()):
            panel.plot(part.groupby("d")[methods].mean(), label=methods)
            panel.set(title=name, xlabel="d", ylabel="MMD, mm", ylim=(0, 2.2 * part[methods].mean().median() + 1e-6))
        panels[0].legend(fontsize=8)
    caption = "MMD over all series and d, without outliers."
    with drawing(figures, "mmd_by_method", caption, 3.4, 1, len(parts)) as (panels,):
        for panel, (name, part) in zip(panels, parts.items()):
            panel.boxplot(part[methods], showfliers=False)
            panel.set_xticks(np.arange(len(methods)) + 1, methods, rotation=45, ha="right")
            panel.set(title=name, ylabel="MMD, mm")


def motion_study_section(trials: pd.DataFrame, summary: pd.DataFrame, tests: pd.DataFrame) -> Section:
    overall = summary.iloc[-1]
    means_mm = overall[list(METHODS)].astype(float).sort_values()
    listed = ", ".join(f"{value:.2f} mm for {name}" for name, value in means_mm.items())
    section = Section("Pose estimators compared", f"Over {overall['series']} series, the mean MMD is {listed}.")
    section.text = [
        "Each method is trained on every d-th pose, for d from 10 to 30, and scored against the whole series. "
        "A series is high-motion if any region moves over 1 mm."
    ]
    _mmd_figures(section.figures, trials)
    caption = (
        "Wilcoxon's signed-rank tests. The 21 values of d share their series, so these p-values overstate the evidence."
    )
    section.tables = [Table("Mean MMD in mm.", summary, MEAN_COLUMNS), Table(caption, tests, TEST_COLUMNS)]
    section.methods = (
        "Pose estimators were compared by the mean over time of the largest displacement error, as in Gillman et "
        "al. 2020."
    )
    return section


def _norm_figure(figures: list[Figure], table: pd.DataFrame, beta: int) -> None:
    column = f"information_beta_{beta}"
    seen = table[table[column] > 0]
    caption = f"Figure {beta + 1}. Information for a change with {NORMS[beta]} = 1, against volume."
    with drawing(figures, f"figure_{beta + 1}", caption, 3.6) as ((panel,),):
        dots = panel.scatter(seen["volume_ml"], seen[column], c=seen["uptake"], s=16, cmap="viridis")
        panel.figure.colorbar(dots, label="uptake")
        panel.set(xlabel="volume, ml", ylabel="information")
        log_axis(panel.xaxis)
        log_axis(panel.yaxis)


def _active(table: pd.DataFrame) -> pd.DataFrame:
    """The paper scores white matter too, where the headlines of `detect` do not."""
    known = table[table["hidden_contrast"].notna()]
    return known[is_active(known["uptake"].to_numpy(), known["tissue"])]


def _dose_figure(figures: list[Figure], dose: pd.DataFrame, shown: pd.DataFrame, worst: pd.DataFrame) -> None:
    curves = 100 * dose.pivot(index="events", columns="index", values="hidden_contrast")
    with drawing(figures, "figure_5", "Figure 5. Hidden contrast against dose.", 4) as ((panel,),):
        panel.plot(curves.index / 1e6, curves[shown["index"]], color="0.82", linewidth=0.6)
        for index, name in zip(worst["index"], worst["name"]):
            panel.plot(curves.index / 1e6, curves[index], label=f" {name[:40]}")
        panel.set(xlabel="prompts, millions", ylabel="hidden contrast, %")
        log_axis(panel.xaxis)
        log_axis(panel.yaxis, dense=True)
        panel.legend()


def _rank_figure(figures: list[Figure], table: pd.DataFrame) -> None:
    ranked = _active(table).sort_values("sub_information")
    few = ranked.head(12)
    caption = "Figure 4. Information for a relative change of each active region's subregion: all, and the lowest."
    with drawing(figures, "figure_4", caption, 4, 1, 2) as ((every, lowest),):
        every.plot(np.arange(len(ranked)) + 1, ranked["sub_information"], ".")
        every.set(xlabel="rank", ylabel="information", ylim=(0, None))
        lowest.barh(np.arange(len(few)), few["sub_information"], color=COLOURS[1], tick_label=few["name"].str[:32])
        lowest.invert_yaxis()


def detectability_study_section(table: pd.DataFrame, dose: pd.DataFrame, slopes: list[float]) -> Section:
    verdict = (
        f"Information for a change of unit norm goes as volume to the power {slopes[0]:.2f}, {slopes[1]:.2f} and "
        f"{slopes[2]:.2f} under the three norms."
    )
    section = Section("The local geometry of this scan", verdict)
    for beta in range(len(NORMS)):
        _norm_figure(section.figures, table, beta)
    if len(worst := _active(table).nlargest(5, "hidden_contrast")):
        listed = ", ".join(f"{row.name} ({row.hidden_contrast:.1%})" for row in worst.itertuples())
        section.verdict += (
            f" With {count_text(table['events'].iloc[0])} prompts, the active regions that hide most are {listed}."
        )
        _rank_figure(section.figures, table)
        _dose_figure(section.figures, dose, _active(table), worst)
    section.tables = [Table("Information under each norm.", table, NORM_COLUMNS)]
    section.methods = "Regions were scored by their Fisher information under the norms of Merabet et al. 2024."
    return section
