"""A scan's limits of detection, with their tables, maps and page."""

from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.volume import Volume
from petlens.detectability.analysis import Analysis, is_active
from petlens.io.images.nifti import write_nifti
from petlens.io.outputs.folder import Stage, Writer
from petlens.io.tables.delimited import write_table
from petlens.workflows.arguments.inputs import Sources
from petlens.workflows.results.base import Result

if TYPE_CHECKING:
    from petlens.report.content import DoseCurves, Section

DOSE_FACTORS = 10 ** np.linspace(-2, 2, 9)
WEAKEST_CHANGES = 5


@dataclass(eq=False)
class DetectResult(Result):
    """The limits of one scan, on one scanner or several. Images and the report's figures are of the first."""

    command = "detect"
    title = "Detectable contrast"
    analyses: list[Analysis]
    chosen: Array
    dose_kept: Array | None = None
    remarks: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    sources: Sources = field(default_factory=dict)

    @cached_property
    def _tables(self) -> dict[str, pd.DataFrame]:
        tables = {analysis.scanner.name: analysis.table() for analysis in self.analyses}
        if self.dose_kept is not None:
            first = self.analyses[0]
            uncorrected = first.hidden_contrast(first.plan.events * self.dose_kept)
            tables[first.scanner.name] = tables[first.scanner.name].assign(
                hidden_contrast_uncorrected=uncorrected, dose_kept=self.dose_kept
            )
        return {name: table[self.chosen].reset_index(drop=True) for name, table in tables.items()}

    @property
    def table(self) -> pd.DataFrame:
        """The content of regions.tsv: a row per region and scanner."""
        return pd.concat([table.assign(scanner=name) for name, table in self._tables.items()], ignore_index=True)

    @property
    def fisher(self) -> Array:
        """The Fisher information matrix of all regions' uptakes, in the order of their indices."""
        return self.analyses[0].fisher

    @cached_property
    def hidden_contrast(self) -> Volume:
        """The limit for a small ball at every labelled voxel."""
        return self.analyses[0].contrast_map()

    @cached_property
    def _dose(self) -> "DoseCurves":
        from petlens.report.content import DoseCurves

        first = self.analyses[0]
        events = first.plan.events * DOSE_FACTORS
        values = np.column_stack(
            [first.hidden_contrast(np.where(self.chosen, count, 0))[self.chosen] for count in events]
        )
        return DoseCurves("hidden_contrast", events, values, first.plan.events)

    @cached_property
    def _weakest(self) -> tuple[Array, Array]:
        """Among regions with a subregion and a fair uptake: a speck or a cold region would always be the weakest."""
        first = self.analyses[0]
        regions = first.head.regions
        fair = (regions.volumes_ml >= first.plan.subregion_ml) & is_active(first.uptakes, regions.names)
        return first.weakest_changes(self.chosen & fair, WEAKEST_CHANGES)

    def _stages(self) -> list[Stage]:
        first, dose = self.analyses[0], self._dose
        table, (information, changes) = self._tables[first.scanner.name], self._weakest
        named = table[["index", "name"]]
        curves = named.loc[named.index.repeat(len(dose.events))].assign(
            events=np.tile(dose.events, len(named)), hidden_contrast=dose.values.ravel()
        )
        weakest = named.assign(
            **{f"change_{number}": change[self.chosen] for number, change in enumerate(changes.T, 1)}
        )
        files: dict[str, Writer] = {
            "regions.tsv": partial(write_table, table=self.table),
            "dose.tsv": partial(write_table, table=curves),
            "weakest_changes.tsv": partial(write_table, table=weakest),
            "subregions.nii.gz": partial(write_nifti, volume=first.subregions()),
            "hidden_contrast.nii.gz": partial(write_nifti, volume=self.hidden_contrast),
        }
        settings = asdict(first.plan) | self.settings
        return [Stage("detect", self.sources, settings, files, {"weakest_information": information})]

    def _describe(self) -> list["Section"]:
        from petlens.report.detectability import comparison_section, detect_section, weakest_figure

        first = self.analyses[0]
        table = self._tables[first.scanner.name]
        section = detect_section(table, self._dose, self.hidden_contrast, first.plan, first.scanner)
        if len(self._weakest[0]) > 1:
            weakest_figure(section.figures, first.head.regions, *self._weakest)
        section.notes = self.remarks
        return [section] + ([comparison_section(self._tables)] if len(self.analyses) > 1 else [])
