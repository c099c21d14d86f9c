"""What contrast a reconstructed scan can show, from its own image, counts, scatter and randoms."""

from dataclasses import replace

import numpy as np

from petlens.core.head import Head
from petlens.core.poses import Poses, clustered
from petlens.core.regions import Regions
from petlens.detectability.analysis import analyse
from petlens.detectability.motion_cost import dose_kept
from petlens.detectability.plan import Plan
from petlens.imaging.levels import outline
from petlens.imaging.resampling import coarsen, smooth
from petlens.model.system import SystemModel
from petlens.workflows.results.detect import DetectResult
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.sidecar import FrameRecord

ACTIVITY_FWHM_MM = 5.0


def _with_counts(plan: Plan, frames: list[FrameRecord]) -> Plan:
    prompts, randoms, scatter = np.array([[each.prompts, each.randoms, each.scatter_fraction] for each in frames]).T
    return replace(
        plan,
        events=float(prompts.sum()),
        scatter_fraction=min(float(np.average(scatter, weights=np.maximum(prompts - randoms, 1e-9))), 0.95),
        randoms_fraction=min(float(randoms.sum() / prompts.sum()), 0.99),
    )


def own_limits(
    model: SystemModel, poses: Poses, corrected: ReconResult, regions: Regions | None, plan: Plan
) -> DetectResult:
    """`corrected` has an attenuation map. Its counts take the place of those in `plan`."""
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
    scan, analysis = model.scan, analyse(head, model, _with_counts(plan, corrected.counts))
    blocks = np.concatenate([scan.blocks(*window) for window in corrected.windows_s])
    kept = dose_kept(analysis, *clustered(poses.at(scan.quantile_times_s(blocks)), 0.3, 16))
    result = DetectResult.of([analysis], np.ones(len(regions), bool), kept)
    return replace(result, remarks=remarks, settings={"scanner": [scan.scanner.name]})
