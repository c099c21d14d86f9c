"""The page that summarises a cohort."""

import pandas as pd

from petlens.report.content import Chart, Column, Panel, Section, Series, Table, Target

UNFINISHED, TOO_SMALL = "the scan is not complete", "no region of this scan is large and active enough"
COLUMNS = [
    Column("scan", "Scan"),
    Column("outlier", "Stands out for"),
    Column("needs", "Needs motion correction"),
    Column("mean_displacement_mm", "Mean displacement, mm", ".2f"),
    Column("max_displacement_mm", "Largest, mm", ".1f"),
    Column("prompts", "Prompts", "count"),
    Column("hidden_contrast", "Hidden contrast", "percent", TOO_SMALL),
    Column("bias_uncorrected", "Bias if uncorrected", "percent", TOO_SMALL),
    Column("dose_kept", "Information kept if uncorrected", ".0%", TOO_SMALL),
]


def _overview(done: pd.DataFrame) -> Chart:
    series = [
        Series(
            name,
            rows["mean_displacement_mm"].to_numpy(float),
            100 * rows["hidden_contrast"].to_numpy(float),
            "dots",
            colour,
            labels=rows["scan"].tolist(),
        )
        for colour, (name, odd) in enumerate({"as the others": False, "stands out": True}.items())
        if len(rows := done[done["outlier"].notna() == odd])
    ]
    caption = "Motion and the typical region's hidden contrast, a dot per scan."
    return Chart("cohort", caption, "mean displacement, mm", [Panel("hidden contrast, %", series)])


def cohort_section(table: pd.DataFrame) -> Section:
    done, odd = table[table["status"] == "done"], table[table["outlier"].notna()]
    moved = int((done["needs_correction"] == 1).sum())
    advice = f"Look first at {', '.join(odd['scan'].head(5))}." if len(odd) else "None stands out."
    verdict = f"{len(done)} of {len(table)} scans are complete, and {moved} needed motion correction. {advice}"
    section = Section("Cohort", verdict, charts=[_overview(done)] if len(done) else [])
    caption = (
        "Failures and outliers come first. An outlier lies 3.5 robust standard deviations, and 20%, above the median."
    )
    rows = table.assign(outlier=table["outlier"].fillna(""), needs=table["needs_correction"].map({0: "no", 1: "yes"}))
    targets = [Target(page=f"{row.scan}.html" * (row.status == "done")) for row in table.itertuples()]
    section.tables = [
        Table(
            caption, rows, COLUMNS, (), targets, reason=lambda row, _: None if row["status"] == "done" else UNFINISHED
        )
    ]
    return section
