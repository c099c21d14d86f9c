"""What contrast a reconstructed scan can show, from its own image, counts, scatter and randoms."""

from typing import Any

import numpy as np

from petlens.core.head import Head
from petlens.core.poses import Poses, clustered
from petlens.core.regions import Regions
from petlens.core.scan import Scan
from petlens.detectability.analysis import Analysis, Plan
from petlens.detectability.motion_cost import dose_kept
from petlens.imaging.levels import outline
from petlens.imaging.resampling import coarsen, smooth
from petlens.workflows.results.detect import DetectResult
from petlens.workflows.results.recon import ReconResult

ACTIVITY_FWHM_MM = 5.0


def _plan(sidecar: dict[str, Any], asked: dict[str, Any]) -> Plan:
    prompts, delayeds = np.array(sidecar["Prompts"]), np.array(sidecar["Delayeds"])
    scatter = float(np.average(sidecar["ScatterFraction"], weights=np.maximum(prompts - delayeds, 1e-9))) / 100
    randoms = float(delayeds.sum() / prompts.sum())
    return Plan(float(prompts.sum()), min(scatter, 0.95), min(randoms, 0.99), **asked)


def own_limits(
    scan: Scan, poses: Poses, corrected: ReconResult, regions: Regions | None, asked: dict[str, Any]
) -> DetectResult:
    """`corrected` has an attenuation map, and `asked` holds the fields of `Plan` that the scan does not settle."""
    assert corrected.mumap is not None
    activity = smooth(corrected.mean_image, ACTIVITY_FWHM_MM)
    remarks = [
        f"Detectability takes this scan's image, smoothed by {ACTIVITY_FWHM_MM:g} mm, as the true activity, which "
        "understates the uptake of thin regions."
    ]
    if regions is None:
        brain = outline(activity, 0.45)
        regions = Regions(brain.holding(brain.data.astype(np.int32)), {1: "the whole brain"})
        remarks.append(
            "No labels were given, so the one region is the body of clear activity; the map shows the detail."
        )
    head = Head(regions, coarsen(activity, max(2.0, activity.grid.voxel_mm[0])), corrected.mumap)
    analysis = Analysis(head, scan.scanner, _plan(corrected.sidecar, asked))
    blocks = np.concatenate([scan.blocks(*window) for window in corrected.windows_s])
    parameters = poses.at(scan.quantile_times_s(blocks))
    kept = dose_kept(analysis, *clustered(parameters, 0.3, 16))
    return DetectResult([analysis], np.ones(len(regions), bool), kept, remarks, {"scanner": [scan.scanner.name]})
