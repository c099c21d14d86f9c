"""An image against the raw data that it claims to come from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from petlens.auditing.candidate import MISREGISTERED_MM
from petlens.auditing.scores import MOST_FINDINGS, VOXEL_MM, Audit
from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.io.images import as_activity
from petlens.io.nifti import write_nifti
from petlens.io.output import Stage, Writer
from petlens.io.tables import write_table
from petlens.reconstruction.frames import converge
from petlens.reconstruction.preview import image_grid
from petlens.workflows.corrections import Corrections
from petlens.workflows.info import info
from petlens.workflows.inputs import (
    ImageLike,
    Inputs,
    LabelsLike,
    NamesLike,
    NormLike,
    PosesLike,
    ScanLike,
    Sources,
    command,
)
from petlens.workflows.recon import placed_labels, window_of
from petlens.workflows.result import Result

if TYPE_CHECKING:
    from petlens.report.content import Section

NEAREST_REGION_MM = 8.0


@dataclass(eq=False)
class AuditResult(Result):
    """Where an image and its data disagree.

    Attributes:
        findings: the content of findings.tsv, strongest first.
        z: the score at each voxel searched, and 0 elsewhere.
        spots: a row for each spot named, with its `verdict`.
        shift_mm: how far the image lay from the data. It was aligned before it was tested.
    """

    command = "audit"
    title = "Audit of an image against its raw data"
    findings: pd.DataFrame
    z: Volume
    spots: list[dict[str, Any]]
    shift_mm: float
    threshold: float
    image: Volume
    remarks: list[str]
    facts: dict[str, str]
    settings: dict[str, Any]
    sources: Sources

    @property
    def misregistered(self) -> bool:
        return self.shift_mm > MISREGISTERED_MM

    def _stages(self) -> list[Stage]:
        files: dict[str, Writer] = {
            "findings.tsv": partial(write_table, table=self.findings),
            "z.nii.gz": partial(write_nifti, volume=self.z),
        }
        if self.spots:
            files["spots.tsv"] = partial(write_table, table=pd.DataFrame(self.spots))
        summary = {
            "findings": len(self.findings),
            "threshold": self.threshold,
            "shift_mm": self.shift_mm,
            "misregistered": self.misregistered,
        }
        return [Stage("audit", self.sources, self.settings, files, summary)]

    def _describe(self) -> list["Section"]:
        from petlens.report.image import audit_section

        section, count = (
            audit_section(self.image, self.z, self.findings, self.threshold, self.spots),
            len(self.findings),
        )
        sentences = [
            (
                f"The image is misregistered: it lies up to {self.shift_mm:.1f} mm from the data, and was aligned "
                "before the test."
            )
        ] * self.misregistered
        if count == 0:
            sentences.append("The raw data contradict the image nowhere.")
        else:
            top = self.findings.iloc[0]
            where = f"({top['x']:.0f}, {top['y']:.0f}, {top['z']:.0f}) mm" + (
                f" in {top['region']}" if pd.notna(top["region"]) else ""
            )
            sentences.append(
                f"The raw data contradict the image in {'at least ' * (count == MOST_FINDINGS)}{count} "
                f"place{'s' * (count > 1)}. The strongest is at {where}, where the data hold "
                f"{abs(top['contrast']):.0%} {'less' if top['z_score'] < 0 else 'more'} than the image shows."
            )
            sentences += ["So many suggest a missing correction, such as motion or hardware, rather than lesions."] * (
                count == MOST_FINDINGS
            )
        sentences += [
            f"The spot at ({spot['x']:.0f}, {spot['y']:.0f}, {spot['z']:.0f}) mm is {spot['verdict']}."
            for spot in self.spots
        ]
        section.verdict, section.notes, section.facts = " ".join(sentences), self.remarks, self.facts
        return [section]


def _region_at(regions: Regions, point_mm: Array) -> str | None:
    apart_mm = [np.linalg.norm(regions.labels.grid.to_mm(voxels) - point_mm, axis=1).min() for voxels in regions.voxels]
    return regions.names[int(np.argmin(apart_mm))] if min(apart_mm) < NEAREST_REGION_MM else None


@command
def audit(
    scan: ScanLike,
    image: ImageLike,
    *,
    mumap: ImageLike,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    poses: PosesLike | None = None,
    labels: LabelsLike | None = None,
    names: NamesLike | None = None,
    spots_mm: Sequence[Sequence[float]] = (),
    spot_mask: ImageLike | None = None,
    spot_ml: float = 2.0,
    contrast: float = 0.15,
    start_s: float | None = None,
    stop_s: float | None = None,
    reference_s: tuple[float, float] | None = None,
    align_mumap: bool = True,
    align_labels: bool = True,
) -> AuditResult:
    """Test an attenuation-corrected image, from any software, against the list-mode data.

    Args:
        scan: any file of the scan, or a loaded one.
        image: in any unit and on any grid.
        mumap: the head's attenuation in 1/cm.
        hardware: the attenuation of the bed and coils.
        norm: the vendor's norm file.
        poses: the motion that the image is corrected for.
        labels: regions, to say where the findings lie.
        names: the regions' names.
        spots_mm: positions in the image, each (x, y, z), to give a verdict on.
        spot_mask: a further spot, as a mask.
        spot_ml: the volume of the ball that is searched for, and that a position stands for.
        contrast: a spot is supported only if the data would reveal an error this large, or as large as the spot's own
            contrast.
        start_s: the start of the window that the image shows.
        stop_s: its end.
        reference_s: (start, stop) of the window whose mean position is the reference.
        align_mumap: register the attenuation map to the head.
        align_labels: register the labels to the image.
    """
    check_range("--spot-ml", spot_ml, 0.1, 30)
    check_range("--contrast", contrast, -1, 100)
    if any(len(point) != 3 or not np.abs(point).max() < 1000 for point in spots_mm):
        raise InputError("--spot must be x, y and z in mm")
    inputs = Inputs()
    scan = inputs.scan(scan)
    (window,), undone = window_of(scan, start_s, stop_s), None if poses is None else inputs.poses(poses)
    if undone is not None and reference_s is not None:
        undone = undone.relative_to(*reference_s)
    candidate, cleared = as_activity(inputs.image("image", image))
    regions = None if labels is None else inputs.regions(labels, names)
    masks = [] if spot_mask is None else [as_activity(inputs.image("spot", spot_mask))[0]]
    maps = inputs.attenuation("hardware", hardware), inputs.attenuation("mumap", mumap)
    corrections, blocks = Corrections(scan, undone, inputs.norm(norm), *maps, align_mumap), scan.blocks(*window)
    coarse = converge(corrections.during(*window), blocks, corrections.head)
    test = Audit(coarse, blocks, image_grid(coarse.model, corrections.head, VOXEL_MM), candidate, spot_ml)
    findings, facts = test.findings().assign(region=None), {"Scan": info(scan).line(), **corrections.facts}
    facts["Spread of z beyond counting noise"] = f"a factor of {test.inflation:.2f}, which is divided out"
    if regions is not None:
        regions, facts["Labels"] = placed_labels(test.own, regions, align_labels)
        findings["region"] = [_region_at(regions, point_mm) for point_mm in findings[["x", "y", "z"]].to_numpy()]
    spots = [test.spot_at(np.array(point, float), spot_ml) for point in spots_mm] + [
        mask.holding(mask.data / mask.data.max()) for mask in masks
    ]
    verdicts = [
        dict(zip("xyz", spot.centroid_mm().round(2).tolist())) | asdict(test.judge(spot, contrast)) for spot in spots
    ]
    remarks = corrections.notes + [
        f"{cleared:,} voxels of the image were NaN or negative, and are taken as no activity."
    ] * bool(cleared)
    settings = {
        "spot_ml": spot_ml,
        "contrast": contrast,
        "start_s": window[0].item(),
        "stop_s": window[1].item(),
        "reference_s": reference_s,
        "align_mumap": align_mumap,
    }
    return AuditResult(
        findings,
        test.z_map(),
        verdicts,
        test.placed.shift_mm,
        test.threshold,
        test.placed.image,
        remarks,
        facts,
        settings,
        inputs.sources,
    )
