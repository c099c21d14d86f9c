"""The system model of a scan, for programmers."""

from collections.abc import Sequence
from dataclasses import replace

from petlens.core.compute import without_blas_threads
from petlens.judging.verdict import Judge
from petlens.model.system import SystemModel
from petlens.workflows.arguments.inputs import ImageLike, Inputs, NormLike, PosesLike, ScanLike, SiteLike
from petlens.workflows.steps.corrections import Supplied, corrections_for


@without_blas_threads
def system_model(
    scan: ScanLike,
    poses: PosesLike | None = None,
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    *,
    site: SiteLike | None = None,
    reference_s: tuple[float, float] | None = None,
    align_mumap: bool = True,
    trust: Sequence[str] = (),
) -> SystemModel:
    """The model that `recon` and `audit` use, with its inputs tested against the events as theirs are.

    Args:
        scan: any file of the scan, a loaded one, or a folder that also holds the norm and the attenuation maps.
        poses: the motion to undo. Images are in their reference position.
        mumap: the head's attenuation in 1/cm. Without it, there is no attenuation or scatter in the model.
        hardware: the attenuation of the bed and coils.
        norm: the vendor's norm file.
        site: site.toml or its folder, from `calibrate`, for the scanner's axes.
        reference_s: (start, stop) of the window whose mean position is the reference.
        align_mumap: register the attenuation map to the head.
        trust: inputs to use even if the events contradict them, as in `recon`.
    """
    inputs, judge = Inputs(), Judge.trusting(trust)
    scan = inputs.scan(scan, site, mumap)
    supplied = Supplied(inputs.motion_to_undo(scan, poses, reference_s), inputs.mumap(scan, mumap), align_mumap)
    corrections = corrections_for(inputs.model(scan, norm, hardware), supplied, (0.0, scan.duration_s), judge)
    return replace(corrections.model, notes=(*corrections.notes, *judge.notes))
