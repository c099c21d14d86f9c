"""The pages of the two published experiments, and of a cohort."""

import numpy as np
import pandas as pd

from petlens.report.content import Column, DoseCurves, Section, Table, count_text
from petlens.report.detectability import active, dose_figure
from petlens.report.drawing import COLOURS, drawing, log_axis
from petlens.tracking.experiment import METHODS, groups

NORMS = ("Σ δu²", "Σ V δu²", "Σ V² δu²")


def motion_study_section(trials: pd.DataFrame, summary: pd.DataFrame, tests: pd.DataFrame) -> Section:
    overall = summary.iloc[-1][list(METHODS)].astype(float).sort_values()
    listed = ", ".join(f"{value:.2f} mm for {name}" for name, value in overall.items())
    section = Section(
        "Pose estimators compared", f"Over {summary.iloc[-1]['series']} series, the mean MMD is {listed}."
    )
    section.text = [
        (
            "Each method is trained on every d-th pose, for d from 10 to 30, and scored against the whole series. "
            "A series is high-motion if any region moves over 1 mm."
        )
    ]
    parts = groups(trials)
    with drawing(section.figures, "mmd_by_d", "MMD against the spacing of the training poses.", 3.2, 1, len(parts)) as (
        panels,
    ):
        for panel, (name, part) in zip(panels, parts.items()):
            panel.plot(part.groupby("d")[list(METHODS)].mean(), label=METHODS)
            panel.set(
                title=name, xlabel="d", ylabel="MMD, mm", ylim=(0, 2.2 * part[list(METHODS)].mean().median() + 1e-6)
            )
        panels[0].legend(fontsize=8)
    with drawing(
        section.figures, "mmd_by_method", "MMD over all series and d, without outliers.", 3.4, 1, len(parts)
    ) as (panels,):
        for panel, (name, part) in zip(panels, parts.items()):
            panel.boxplot(part[list(METHODS)], showfliers=False)
            panel.set_xticks(np.arange(len(METHODS)) + 1, METHODS, rotation=45, ha="right")
            panel.set(title=name, ylabel="MMD, mm")
    pairs = [Column(key, key.capitalize()) for key in ("group", "method", "against")]
    section.tables = [
        Table(
            "Mean MMD in mm.",
            summary,
            [
                Column("group", "Group"),
                Column("series", "Series", ".0f"),
                *(Column(name, name, ".2f") for name in METHODS),
            ],
        ),
        Table(
            "Wilcoxon's signed-rank tests. The 21 values of d share their series, so these p-values overstate "
            "the evidence.",
            tests,
            [*pairs, Column("median_difference_mm", "Median difference, mm", "+.2f"), Column("p", "p", ".1g")],
        ),
    ]
    section.methods = (
        "Pose estimators were compared by the mean over time of the largest displacement error, as in Gillman et "
        "al. 2020."
    )
    return section


def detectability_study_section(table: pd.DataFrame, dose: DoseCurves, slopes: list[float]) -> Section:
    worst = active(table).nlargest(5, "hidden_contrast")
    verdict = (
        f"Information for a change of unit norm goes as volume to the power {slopes[0]:.2f}, {slopes[1]:.2f} and "
        f"{slopes[2]:.2f} under the three norms."
    )
    if len(worst):
        verdict += (
            f" With {count_text(dose.planned)} prompts, the active regions that hide most are "
            + ", ".join(f"{row.name} ({row.hidden_contrast:.1%})" for row in worst.itertuples())
            + "."
        )
    section = Section("The local geometry of this scan", verdict)
    for beta, norm in enumerate(NORMS):
        with drawing(
            section.figures,
            f"figure_{beta + 1}",
            f"Figure {beta + 1}. Information for a change with {norm} = 1, against volume.",
            3.6,
        ) as ((panel,),):
            seen = table[table[f"information_beta_{beta}"] > 0]
            dots = panel.scatter(
                seen["volume_ml"], seen[f"information_beta_{beta}"], c=seen["uptake"], s=16, cmap="viridis"
            )
            panel.figure.colorbar(dots, label="uptake")
            panel.set(xlabel="volume, ml", ylabel="information")
            log_axis(panel.xaxis)
            log_axis(panel.yaxis)
    if len(worst):
        ranked = active(table).sort_values("sub_information")
        with drawing(
            section.figures,
            "figure_4",
            "Figure 4. Information for a relative change of each active region's subregion: all, and the lowest.",
            4,
            1,
            2,
        ) as ((every, lowest),):
            every.plot(np.arange(len(ranked)) + 1, ranked["sub_information"], ".")
            every.set(xlabel="rank", ylabel="information", ylim=(0, None))
            lowest.barh(
                np.arange(len(few := ranked.head(12))),
                few["sub_information"],
                color=COLOURS[1],
                tick_label=few["name"].str[:32],
            )
            lowest.invert_yaxis()
        dose_figure(section.figures, "figure_5", table, dose, "Figure 5. Hidden contrast against dose.")
    columns = [
        Column("name", "Region"),
        Column("volume_ml", "Volume, ml", ".1f"),
        *(Column(f"information_beta_{beta}", norm, ".3g") for beta, norm in enumerate(NORMS)),
    ]
    section.tables = [
        Table(
            "Information under each norm.",
            table,
            [
                *columns,
                Column("sub_information", "Relative", ".3g"),
                Column("hidden_contrast", "Hidden contrast", ".1%"),
            ],
            dose,
        )
    ]
    section.methods = "Regions were scored by their Fisher information under the norms of Merabet et al. 2024."
    return section


def cohort_section(table: pd.DataFrame, pages: dict[str, str]) -> Section:
    done, odd = table[table["status"] == "done"], table[table["outlier"].notna()]
    verdict = (
        f"{len(done)} of {len(table)} scans are complete, and {int((done['needs_correction'] == 1).sum())} needed "
        "motion correction."
    )
    section = Section(
        "Cohort",
        verdict + (f" Look first at {', '.join(odd['scan'].head(5))}." if len(odd) else " None stands out."),
        links=pages,
    )
    if len(done):
        with drawing(
            section.figures, "cohort", "Motion and the typical region's hidden contrast, a dot per scan.", 3.6
        ) as ((panel,),):
            panel.scatter(
                done["mean_displacement_mm"],
                100 * done["hidden_contrast"],
                c=np.where(done["outlier"].notna(), COLOURS[1], COLOURS[0]),
            )
            for row in done[done["outlier"].notna()].dropna(subset="hidden_contrast").itertuples():
                panel.annotate(
                    row.scan,
                    (row.mean_displacement_mm, 100 * row.hidden_contrast),
                    (-4, 4),
                    textcoords="offset points",
                    ha="right",
                )
            panel.set(xlabel="mean displacement, mm", ylabel="hidden contrast, %")
    columns = [
        Column("scan", "Scan"),
        Column("outlier", "Stands out for"),
        Column("mean_displacement_mm", "Mean displacement, mm", ".2f"),
        Column("max_displacement_mm", "Largest, mm", ".1f"),
        Column("prompts", "Prompts", ".3g"),
        Column("hidden_contrast", "Hidden contrast", ".1%"),
        Column("dose_kept", "Dose kept if uncorrected", ".0%"),
    ]
    section.tables = [
        Table(
            "Failures and outliers come first. An outlier lies 3.5 robust standard deviations, and 20%, above "
            "the median.",
            table,
            columns,
        )
    ]
    return section
