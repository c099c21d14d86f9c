"""A scan's limits of detection, with their tables, maps and page."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner
from petlens.core.tissues import tissues_of
from petlens.core.volume import Volume
from petlens.detectability.analysis import Analysis, is_active
from petlens.detectability.plan import Plan
from petlens.detectability.protocol import Protocol
from petlens.detectability.summary import in_headlines
from petlens.detectability.tables import STEP_FACTORS, Tables
from petlens.io.images.nifti import write_nifti
from petlens.io.outputs.folder import Stage, Writer
from petlens.io.tables.delimited import write_table
from petlens.report.content import Atlas, Section
from petlens.workflows.results.base import Result

WEAKEST_CHANGES = 5


@dataclass(eq=False)
class DetectResult(Result):
    """The limits of one scan, on one scanner or several. All but `table` are for the first.

    Attributes:
        table: the content of regions.tsv: a row per region and scanner.
        hidden_contrast: the limit for a small ball at every labelled voxel.
        subregions: the labels of the subregions.
        dose: the content of dose.tsv.
        weakest_changes: the content of weakest_changes.tsv.
        fisher_table: the Fisher information matrix of all regions' uptakes, with their names on both axes. Its
            inverse is the least covariance of unbiased estimates. None for a folder from before version 0.4.
        plan: the scan, and what was asked of it.
        protocol: the dose and window that its counts follow from, if they were not given.
        has_map: whether the attenuation came from a map, and not from taking the head as water.
    """

    command = "detect"
    title = "Detectable contrast"
    table: pd.DataFrame
    hidden_contrast: Volume
    subregions: Volume
    dose: pd.DataFrame
    weakest_changes: pd.DataFrame
    weakest_information: Array
    fisher_table: pd.DataFrame | None
    plan: Plan
    protocol: Protocol | None = None
    head: tuple[list[Scanner], Regions] | None = None  # for the report,
    by_dose: dict[str, list[pd.DataFrame]] = field(default_factory=dict)  # as are each scanner's rows at `STEP_FACTORS`
    settings: dict[str, Any] = field(default_factory=dict)
    has_map: bool = True

    @classmethod
    def of(
        cls,
        analyses: Sequence[Analysis],
        asked: Array | None = None,
        protocol: Protocol | None = None,
        motion: Mapping[str, Array] | None = None,
    ) -> "DetectResult":
        """For the regions `asked` for, or for all. `motion` holds further columns."""
        first, plan, regions = analyses[0], analyses[0].plan, analyses[0].head.regions
        tables, tissues = [Tables(each, protocol) for each in analyses], tissues_of(regions)
        active, chosen = is_active(first.uptakes, tissues), np.ones(len(regions), bool) if asked is None else asked
        summarised = in_headlines(regions, tissues, active) if asked is None else asked
        more = {**(motion or {}), "tissue": tissues, "in_headlines": summarised.astype(int)}
        rows = [
            table.regions().assign(**more, scanner=each.model.scanner.name, events=each.plan.events)[chosen]
            for table, each in zip(tables, analyses)
        ]
        named = rows[0][["index", "name"]].reset_index(drop=True)
        names = np.array(regions.distinct_names, object)[chosen]
        fair = active & (regions.volumes_ml >= plan.subregion_ml)  # a speck or a cold region would be the weakest
        information, changes = first.weakest_changes(chosen & fair, WEAKEST_CHANGES)
        return cls(
            pd.concat(rows, ignore_index=True),
            first.contrast_map(),
            first.subregions(),
            tables[0].against_dose(chosen),
            named.assign(**{f"change_{number}": change[chosen] for number, change in enumerate(changes.T, 1)}),
            information,
            pd.DataFrame(first.fisher, pd.Index(regions.distinct_names, name="name"), regions.distinct_names),
            plan,
            protocol,
            ([each.model.scanner for each in analyses], regions),
            {
                each.model.scanner.name: [table.at_dose(own.assign(name=names), factor) for factor in STEP_FACTORS]
                for table, each, own in zip(tables, analyses, rows)
            },
        )

    @property
    def fisher(self) -> Array | None:
        """`fisher_table` as an array, in the order of the regions' indices."""
        return None if self.fisher_table is None else self.fisher_table.to_numpy()

    @property
    def all_settings(self) -> dict[str, Any]:
        return asdict(self.plan) | (asdict(self.protocol) if self.protocol else {}) | self.settings

    def _stages(self) -> list[Stage]:
        assert self.fisher_table is not None
        tables = {"regions.tsv": self.table, "dose.tsv": self.dose, "weakest_changes.tsv": self.weakest_changes}
        tables["fisher.tsv"] = self.fisher_table.reset_index(allow_duplicates=True)
        images = {"subregions.nii.gz": self.subregions, "hidden_contrast.nii.gz": self.hidden_contrast}
        files: dict[str, Writer] = {name: partial(write_table, table=table) for name, table in tables.items()}
        files |= {name: partial(write_nifti, volume=volume) for name, volume in images.items()}
        summary = {"weakest_information": self.weakest_information}
        return [Stage("detect", self.sources, self.all_settings, files, summary)]

    def _describe(self) -> list[Section]:
        from petlens.report.comparison import comparison_section
        from petlens.report.detectability import detect_section, weakest_figure

        assert self.head is not None
        (scanners, regions), asked = self.head, bool(self.settings.get("regions"))
        steps = self.by_dose[scanners[0].name]
        section = detect_section(steps, self.hidden_contrast, self.plan, self.protocol, scanners, asked, self.has_map)
        section.atlas, section.notes = Atlas(regions, regions.distinct_names), self.remarks
        if len(self.weakest_information) > 1:
            changes = (
                self.weakest_changes.drop(columns="name").set_index("index").reindex(regions.indices, fill_value=0)
            )
            weakest_figure(section.figures, regions, self.weakest_information, changes.to_numpy(), scanners[0].name)
        return [section] + ([comparison_section(self.by_dose, self.plan, self.protocol)] if len(scanners) > 1 else [])
