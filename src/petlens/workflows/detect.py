"""What contrast a scan can show in each region."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.poses import translation
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner
from petlens.core.volume import Volume
from petlens.detectability.analysis import Analysis, Plan, is_active
from petlens.detectability.head import Head, fdg_uptake, painted_activity, water_around
from petlens.io.images import as_activity
from petlens.io.nifti import write_nifti
from petlens.io.output import Stage, Writer
from petlens.io.region_tables import read_uptake
from petlens.io.scanner_file import read_scanner
from petlens.io.tables import write_table
from petlens.io.text import PathLike
from petlens.workflows.inputs import ImageLike, Inputs, LabelsLike, NamesLike, Sources, command
from petlens.workflows.result import Result

if TYPE_CHECKING:
    from petlens.report.content import DoseCurves, Section

ScannerLike = PathLike | Scanner
DOSE_FACTORS = 10 ** np.linspace(-2, 2, 9)
WEAKEST_CHANGES = 5
WATER_NOTE = (
    "There is no attenuation map, so the head is modelled as water around the labels and the activity, with no skull."
)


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
        """Among regions with a subregion and a fair uptake;
        a speck or a cold region is always the weakest otherwise.
        """
        first = self.analyses[0]
        fair = (first.head.regions.volumes_ml >= first.plan.subregion_ml) & is_active(first.uptakes)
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
        return [
            Stage(
                "detect", self.sources, asdict(first.plan) | self.settings, files, {"weakest_information": information}
            )
        ]

    def _describe(self) -> list["Section"]:
        from petlens.report.detectability import comparison_section, detect_section, weakest_figure

        first = self.analyses[0]
        scanner = first.scanner
        section = detect_section(
            self._tables[scanner.name],
            self._dose,
            self.hidden_contrast,
            first.plan,
            scanner.name,
            scanner.tof_fwhm_ps is not None,
        )
        if len(self._weakest[0]) > 1:
            weakest_figure(section.figures, first.head.regions, *self._weakest)
        section.notes = self.remarks
        return [section] + ([comparison_section(self._tables)] if len(self.analyses) > 1 else [])


def _activity(
    inputs: Inputs, regions: Regions, activity: ImageLike | None, uptake: PathLike | Mapping[int, float] | None
) -> tuple[Regions, Volume, list[str]]:
    if activity is not None and uptake is not None:
        raise InputError("give --activity or --uptake, not both")
    if activity is not None:
        volume, cleared = as_activity(inputs.image("activity", activity))
        return (
            regions,
            volume,
            [f"{cleared:,} voxels of the activity were NaN or negative, and are taken as no activity."] * bool(cleared),
        )
    remarks = ["Activity is even within each region, and there is none outside the labels."]
    if uptake is None:
        values, remarks = (
            fdg_uptake(regions),
            [*remarks, "No uptake was given, so typical FDG values for FreeSurfer's regions are used."],
        )
    elif isinstance(uptake, Mapping):
        values, inputs.sources["uptake"] = dict(uptake), []
    else:
        (values, names), inputs.sources["uptake"] = read_uptake(uptake), [Path(uptake)]
        regions = Regions(regions.labels, {**names, **regions.known_names})
    return regions, painted_activity(regions, values), remarks


def _scanners(
    inputs: Inputs, given: ScannerLike | Sequence[ScannerLike], fwhm_mm: float | None, tof: bool
) -> list[Scanner]:
    sources = [given] if isinstance(given, str | os.PathLike | Scanner) else list(given)
    scanners = [source if isinstance(source, Scanner) else read_scanner(source) for source in sources]
    if files := [
        Path(source) for source in sources if not isinstance(source, Scanner) and str(source).lower().endswith(".toml")
    ]:
        inputs.sources["scanner"] = files
    if len({scanner.name for scanner in scanners}) < max(len(scanners), 1):
        raise InputError("give one or more scanners, each with a name of its own")
    check_range("--fwhm", 1 if fwhm_mm is None else fwhm_mm, 1, 30)
    return [
        replace(each, fwhm_mm=fwhm_mm or each.fwhm_mm, tof_fwhm_ps=each.tof_fwhm_ps if tof else None)
        for each in scanners
    ]


@command
def detect(
    labels: LabelsLike,
    *,
    scanner: ScannerLike | Sequence[ScannerLike],
    events: float,
    names: NamesLike | None = None,
    activity: ImageLike | None = None,
    uptake: PathLike | Mapping[int, float] | None = None,
    mumap: ImageLike | None = None,
    regions: Sequence[str] = (),
    position_mm: Sequence[float] | None = None,
    fwhm_mm: float | None = None,
    tof: bool = True,
    **plan: Any,
) -> DetectResult:
    """Compute the contrast that each region can hide, and the dose that would reveal a given one.

    Args:
        labels: the regions, as whole numbers with 0 for the background.
        scanner: a built-in scanner's name, a TOML file, or several to compare.
        events: the expected number of prompts.
        names: the regions' names.
        activity: an image of the activity, on any grid.
        uptake: in place of `activity`, each label's uptake. With neither, FreeSurfer labels get typical FDG values.
        mumap: attenuation in 1/cm. Without it, the head is water.
        regions: report only these, by name, index or pattern. The others still add their counts.
        position_mm: move the whole head so that the labels' centre is here.
        fwhm_mm: the blur of the data, in place of the scanner's.
        tof: use time of flight where the scanner has it.
        **plan: the other fields of `Plan`, such as `scatter_fraction` and `contrast`.
    """
    asked, inputs = Plan(events, **plan), Inputs()
    scanners = _scanners(inputs, scanner, fwhm_mm, tof)
    labelled, volume, remarks = _activity(inputs, inputs.regions(labels, names), activity, uptake)
    chosen = (
        labelled.choose([regions] if isinstance(regions, str) else regions) if regions else np.ones(len(labelled), bool)
    )
    given = inputs.attenuation("mumap", mumap)
    Head(labelled, volume, given or volume.holding(np.zeros((1, 1, 1), np.float32))).check_overlap()
    head = Head(labelled, volume, given or water_around(labelled, volume))
    if position_mm is not None:
        if len(position_mm) != 3 or not np.abs(position_mm).max() < 1000:
            raise InputError("--position must be x, y and z in mm")
        head = head.moved(
            translation(np.array(position_mm) - np.average(labelled.centroids_mm, axis=0, weights=labelled.volumes_ml))
        )
    for each in scanners:
        if len(outside := np.flatnonzero(chosen & ~head.in_view(each))):
            low_mm, high_mm = each.cylinder.axial_range_mm
            raise InputError(
                f"{len(outside)} of the regions, such as {labelled.names[outside[0]]}, lie outside the field of "
                f"view of {each.name} (z from {low_mm:.0f} to {high_mm:.0f} mm): centre the head with --position 0 "
                "0 0, or choose --regions"
            )
    settings = {
        "scanner": [each.name for each in scanners],
        "fwhm_mm": [each.fwhm_mm for each in scanners],
        "tof": tof,
        "position_mm": position_mm,
        "regions": regions or None,
    }
    analyses = [Analysis(head, each, asked) for each in scanners]
    return DetectResult(analyses, chosen, None, remarks + [WATER_NOTE] * (given is None), settings, inputs.sources)
