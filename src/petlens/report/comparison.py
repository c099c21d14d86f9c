"""The page's section that compares scanners."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from petlens.detectability.plan import Plan
from petlens.detectability.protocol import Protocol
from petlens.detectability.summary import typical
from petlens.report.content import Chart, Panel, Section, Series, count_text, listed, percent, value_text
from petlens.report.detectability import (
    BOUND_COLUMNS,
    MEASURE_COLUMNS,
    PLANNED,
    STUDY_COLUMNS,
    dose_axis,
    dose_control,
    stepped_table,
)

ByDose = Mapping[str, Sequence[pd.DataFrame]]  # each scanner's rows, at each position of the dose control


def _verdict(by_dose: ByDose, step: int, plan: Plan, protocol: Protocol | None) -> str:
    tables = {name: steps[step] for name, steps in by_dose.items()}
    if any(np.isnan(typical(table, "standard_error")) for table in tables.values()):
        return "These regions hold no activity that every scanner sees, so there is nothing to compare."
    ranked = sorted(tables, key=lambda name: typical(tables[name], "standard_error"))
    errors = [
        f"{percent(typical(tables[name], 'standard_error'))} on {name}"
        + f" ({count_text(tables[name]['events'].iloc[0])} prompts)" * (protocol is not None)
        for name in ranked
    ]

    def needed(name: str) -> str:
        if protocol is None:
            return f"{count_text(typical(tables[name], 'measure_events_needed'))} prompts on {name}"
        dose_mbq = typical(tables[name], "measure_dose_needed_mbq")
        return f"{value_text(dose_mbq, '.2g')} MBq on {name}" if dose_mbq > 0 else f"more than any dose on {name}"

    if plan.spread is not None:
        subjects = [(typical(tables[name], "subjects_needed"), name) for name in ranked]
        sizes = [f"{count_text(count) if count > 0 else 'over a million'} on {name}" for count, name in subjects]
        study = (
            f" Subjects needed are {listed(sizes)}, {'in each group' if plan.test_retest is None else 'scanned twice'}."
        )
    else:
        study = ""
    return (
        f"At equal {'dose' if protocol else 'counts'}, a typical region has a standard error of {listed(errors)}."
        f"{study} To measure a change of {100 * plan.contrast:+,.5g}% in one scan, against a known value, takes "
        f"{listed(list(map(needed, ranked)))}."
    )


def comparison_section(by_dose: ByDose, plan: Plan, protocol: Protocol | None) -> Section:
    first = next(iter(by_dose.values()))
    verdicts = [_verdict(by_dose, step, plan, protocol) for step in range(len(first))]
    section = Section("Scanners compared", verdicts[PLANNED], control=dose_control(first, protocol, verdicts))
    if protocol is None:
        section.text = [
            "Every scanner is given the same prompts, scatter and randoms. To compare doses, give a protocol."
        ]
    doses, x_label = dose_axis(first, protocol)
    series = [
        Series(name, doses, 100 * np.array([typical(rows, "standard_error") for rows in steps]))
        for name, steps in by_dose.items()
    ]
    caption = f"A typical region's standard error against dose, on {listed(list(by_dose))}."
    cursors = np.column_stack([doses, doses]).tolist()
    panels = [Panel("standard error, %", series, log=True)]
    section.charts = [Chart("scanners", caption, x_label, panels, True, cursors=cursors)]
    needs = MEASURE_COLUMNS[2 if protocol else 3], BOUND_COLUMNS[2 if protocol else 3]
    asked = f"a change of {100 * plan.contrast:+,.5g}%"
    captions = {
        f"Subjects needed to find {asked}": STUDY_COLUMNS[0],
        f"{needs[0].title}, to measure {asked} in the whole region": needs[0],
        "Standard error": MEASURE_COLUMNS[0],
        f"{needs[1].title}, for an ideal reader to see {asked} in {plan.subregion_ml:g} ml": needs[1],
        f"Detectable increase in {plan.subregion_ml:g} ml": BOUND_COLUMNS[0],
    }
    for caption, column in captions.items():
        if column.key in first[PLANNED]:
            keys = {name: f"{column.key} on {name}" for name in by_dose}
            wide = [
                rows.assign(**{key: by_dose[name][step][column.key] for name, key in keys.items()})
                for step, rows in enumerate(first)
            ]
            columns = [replace(column, key=key, title=name) for name, key in keys.items()]
            section.tables.append(stepped_table(f"{caption}, by scanner.", wide, columns, plan))
    return section
