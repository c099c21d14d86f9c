"""The findings of an audit, with their files and page."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd

from petlens.auditing.candidate import MISREGISTERED_MM
from petlens.core.compute import Array
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.io.images.nifti import write_nifti
from petlens.io.outputs.folder import Stage, Writer
from petlens.io.tables.delimited import write_table
from petlens.report.content import Atlas, Section
from petlens.workflows.results.base import Result


@dataclass(eq=False)
class AuditResult(Result):
    """Where an image and its data disagree.

    Attributes:
        findings: the content of findings.tsv, strongest first.
        z: the score at each voxel searched, and 0 elsewhere; 4-D for a dynamic image.
        spots: a row for each spot named and frame, with its `verdict`.
        shift_mm: how far the image lay from the data. It was aligned before it was tested.
        frames: the content of frames.tsv, with the error that each could have shown; None for a folder from before
            version 0.8.
        spread: that of the scores in the frame with the highest, before any excess over 1 was divided out; None for a
            folder from before version 0.9.
    """

    command = "audit"
    title = "Audit of an image against its raw data"
    findings: pd.DataFrame
    z: Volume
    spots: list[dict[str, Any]]
    shift_mm: float
    threshold: float
    frames: pd.DataFrame | None
    spread: float | None = None
    image: Volume | None = None  # for the report, as are the regions
    regions: Regions | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    to_scan: Array | None = None  # and the matrix that aligned the image

    @property
    def misregistered(self) -> bool:
        return self.shift_mm > MISREGISTERED_MM

    def _stages(self) -> list[Stage]:
        assert self.frames is not None
        files: dict[str, Writer] = {
            "findings.tsv": partial(write_table, table=self.findings),
            "frames.tsv": partial(write_table, table=self.frames),
            "z.nii.gz": partial(write_nifti, volume=self.z),
        }
        if self.spots:
            files["spots.tsv"] = partial(write_table, table=pd.DataFrame(self.spots))
        summary = {
            "findings": len(self.findings),
            "threshold": self.threshold,
            "spread": self.spread,
            "shift_mm": self.shift_mm,
            "misregistered": self.misregistered,
        }
        return [Stage("audit", self.sources, self.settings, files, summary)]

    def _describe(self) -> list[Section]:
        from petlens.report.audit import audit_section

        assert self.image is not None and self.frames is not None and self.to_scan is not None
        shift_mm = self.shift_mm if self.misregistered else None
        section = audit_section(
            self.image,
            self.z,
            self.findings,
            self.frames,
            self.threshold,
            self.spots,
            shift_mm,
            self.facts,
            self.to_scan,
        )
        section.atlas = None if self.regions is None else Atlas(self.regions, self.regions.distinct_names)
        section.notes, section.facts = self.remarks, self.facts
        return [section]
