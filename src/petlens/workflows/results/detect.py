"""A scan's limits of detection, with their tables, maps and page."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner
from petlens.core.volume import Volume
from petlens.detectability.analysis import Analysis, is_active
from petlens.detectability.plan import Plan
from petlens.io.images.nifti import write_nifti
from petlens.io.outputs.folder import Stage, Writer
from petlens.io.tables.delimited import write_table
from petlens.report.content import DoseCurves, Section
from petlens.workflows.results.base import Result

DOSE_FACTORS = 10 ** np.linspace(-2, 2, 9)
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
    head: tuple[Scanner, Regions] | None = None  # for the report
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, analyses: Sequence[Analysis], chosen: Array, dose_kept: Array | None = None) -> "DetectResult":
        """For the `chosen` regions. `dose_kept` is the share of each one's information that motion would leave."""
        first, tables = analyses[0], [analysis.table() for analysis in analyses]
        plan, regions = first.plan, first.head.regions
        if dose_kept is not None:
            uncorrected = first.hidden_contrast(plan.events * dose_kept)
            tables[0] = tables[0].assign(hidden_contrast_uncorrected=uncorrected, dose_kept=dose_kept)
        tables = [table[chosen].assign(scanner=each.model.scanner.name) for table, each in zip(tables, analyses)]
        named, events = tables[0][["index", "name"]].reset_index(drop=True), plan.events * DOSE_FACTORS
        curves = np.column_stack([first.hidden_contrast(np.where(chosen, count, 0))[chosen] for count in events])
        dose = named.loc[named.index.repeat(len(events))].reset_index(drop=True)
        # A speck or a cold region would always be the weakest.
        fair = (regions.volumes_ml >= plan.subregion_ml) & is_active(first.uptakes, regions.names)
        information, changes = first.weakest_changes(chosen & fair, WEAKEST_CHANGES)
        return cls(
            pd.concat(tables, ignore_index=True),
            first.contrast_map(),
            first.subregions(),
            dose.assign(events=np.tile(events, len(named)), hidden_contrast=curves.ravel()),
            named.assign(**{f"change_{number}": change[chosen] for number, change in enumerate(changes.T, 1)}),
            information,
            pd.DataFrame(first.fisher, pd.Index(regions.distinct_names, name="name"), regions.distinct_names),
            plan,
            (first.model.scanner, regions),
        )

    @property
    def fisher(self) -> Array | None:
        """`fisher_table` as an array, in the order of the regions' indices."""
        return None if self.fisher_table is None else self.fisher_table.to_numpy()

    @property
    def _curves(self) -> DoseCurves:
        events, values = self.dose[["events", "hidden_contrast"]].to_numpy().T.reshape(2, -1, len(DOSE_FACTORS))
        return DoseCurves("hidden_contrast", events[0], values, self.plan.events)

    def _stages(self) -> list[Stage]:
        assert self.fisher_table is not None
        tables = {"regions.tsv": self.table, "dose.tsv": self.dose, "weakest_changes.tsv": self.weakest_changes}
        tables["fisher.tsv"] = self.fisher_table.reset_index(allow_duplicates=True)
        images = {"subregions.nii.gz": self.subregions, "hidden_contrast.nii.gz": self.hidden_contrast}
        files: dict[str, Writer] = {name: partial(write_table, table=table) for name, table in tables.items()}
        files |= {name: partial(write_nifti, volume=volume) for name, volume in images.items()}
        summary = {"weakest_information": self.weakest_information}
        return [Stage("detect", self.sources, asdict(self.plan) | self.settings, files, summary)]

    def _describe(self) -> list[Section]:
        from petlens.report.detectability import comparison_section, detect_section, weakest_figure

        assert self.head is not None
        (scanner, regions), by_scanner = self.head, self.table.groupby("scanner", sort=False)
        tables = {name: table.reset_index(drop=True) for name, table in by_scanner}
        section = detect_section(tables[scanner.name], self._curves, self.hidden_contrast, self.plan, scanner)
        if len(self.weakest_information) > 1:
            changes = (
                self.weakest_changes.drop(columns="name").set_index("index").reindex(regions.indices, fill_value=0)
            )
            weakest_figure(section.figures, regions, self.weakest_information, changes.to_numpy())
        section.notes = self.remarks
        return [section] + ([comparison_section(tables)] if len(tables) > 1 else [])
