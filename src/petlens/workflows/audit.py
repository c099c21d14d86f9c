"""An image against the raw data that it claims to come from."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from petlens.auditing.scores import VOXEL_MM, Audit
from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.regions import Regions
from petlens.core.volume import Grid, Volume
from petlens.imaging.balls import ball
from petlens.io.scans import norm_and_mumap
from petlens.io.sidecars import read_sidecar
from petlens.reconstruction.frames import converge
from petlens.reconstruction.preview import image_grid
from petlens.workflows.audit_result import AuditResult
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
    command,
)
from petlens.workflows.labels import placed_labels
from petlens.workflows.motion import motion
from petlens.workflows.windows import windows_of

NEAREST_REGION_MM = 8.0
OWN_PROMPTS = 3e7  # the scan's own image only places the one that is tested


def _ball_at(point_mm: Array, volume_ml: float) -> Volume:
    shares = ball(volume_ml, 1.0)
    return Volume(shares, Grid.centred(shares.shape, 1.0, point_mm).affine)


def _is_motion_corrected(files: list[Path]) -> bool:
    return bool(files) and "PMOT" in str(read_sidecar(files[0]).get("CorrectedImage"))


def _region_at(regions: Regions, point_mm: Array) -> str | None:
    apart_mm = [np.linalg.norm(regions.labels.grid.to_mm(voxels) - point_mm, axis=1).min() for voxels in regions.voxels]
    return regions.names[int(np.argmin(apart_mm))] if min(apart_mm) < NEAREST_REGION_MM else None


@command
def audit(
    scan: ScanLike,
    image: ImageLike,
    *,
    mumap: ImageLike | None = None,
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
        scan: any file of the scan, a loaded one, or a folder that also holds the norm and the attenuation map.
        image: in any unit and on any grid.
        mumap: the head's attenuation in 1/cm. It is needed.
        hardware: the attenuation of the bed and coils.
        norm: the vendor's norm file.
        poses: the motion that the image is corrected for. Without them the head is taken as still, unless the
            image's sidecar says that petlens corrected it; then it is tracked.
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
    norm, mumap = norm_and_mumap(scan, norm, mumap)
    if mumap is None:
        raise InputError("audit needs the head's attenuation map: give --mumap")
    inputs = Inputs()
    scan = inputs.scan(scan)
    (window,) = windows_of(scan, start_s, stop_s)
    undone = inputs.motion_to_undo(poses, reference_s)
    candidate = inputs.activity("image", image)
    regions = inputs.optional_regions(labels, names)
    spots = [_ball_at(np.array(point_mm, float), spot_ml) for point_mm in spots_mm]
    if spot_mask is not None:
        mask = inputs.activity("spot", spot_mask)
        spots.append(mask.holding(mask.data / mask.data.max()))
    hardware, mumap = inputs.attenuation("hardware", hardware), inputs.attenuation("mumap", mumap)
    if undone is None and _is_motion_corrected(inputs.sources["image"]):
        undone = motion(scan, reference_s=reference_s).poses
        inputs.notes.append("The image is corrected for motion and no poses were given, so the head was tracked.")
    corrections = Corrections(scan, undone, inputs.norm(norm), hardware, mumap, align_mumap)

    blocks = scan.blocks(*window)
    coarse = converge(corrections.during(*window), scan.sample(blocks, OWN_PROMPTS), corrections.head)
    test = Audit(coarse, blocks, image_grid(coarse.model, corrections.head, VOXEL_MM), candidate, spot_ml)
    findings = test.findings().assign(region=None)
    facts = {"Scan": info(scan).line(), **corrections.facts}
    facts["Spread of z beyond counting noise"] = f"a factor of {test.inflation:.2f}, which is divided out"
    if regions is not None:
        regions, facts["Labels"] = placed_labels(test.own, regions, align_labels)
        findings["region"] = [_region_at(regions, point_mm) for point_mm in findings[["x", "y", "z"]].to_numpy()]
    verdicts = [
        dict(zip("xyz", spot.centroid_mm().round(2).tolist())) | asdict(test.judge(spot, contrast)) for spot in spots
    ]
    settings = {
        "spot_ml": spot_ml,
        "contrast": contrast,
        "start_s": window[0].item(),
        "stop_s": window[1].item(),
        "reference_s": reference_s,
        "align_mumap": align_mumap,
    }
    return AuditResult(
        findings=findings,
        z=test.z_map(),
        spots=verdicts,
        shift_mm=test.placed.shift_mm,
        threshold=test.threshold,
        image=test.placed.image,
        remarks=corrections.notes + inputs.notes,
        facts=facts,
        settings=settings,
        sources=inputs.sources,
    )
