"""A motion-corrected image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from petlens.core.compute import Array, progress, without_blas_threads
from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.imaging.resampling import resample, smooth
from petlens.judging.labels import examine_size
from petlens.judging.verdict import Judge
from petlens.model.system import SystemModel
from petlens.quantification.rows import Rows
from petlens.workflows.arguments.inputs import (
    ImageLike,
    Inputs,
    LabelsLike,
    MergeLike,
    NamesLike,
    NormLike,
    PosesLike,
    ScanLike,
    SiteLike,
    TransformLike,
)
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.arguments.windows import mean_position, windows_of
from petlens.workflows.info import scan_line
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.sidecar import mean_pose, pet_sidecar
from petlens.workflows.steps.anatomy import Anatomy
from petlens.workflows.steps.corrections import Corrections, Supplied, corrections_for
from petlens.workflows.steps.images import Frames
from petlens.workflows.steps.regional import Tabulator

SHOWN_T1_MM = 1.25


def _images(
    corrections: Corrections, windows: Array, anatomy: Anatomy, options: ReconOptions, judge: Judge
) -> ReconResult:
    """The anatomy is placed on all the frames together before any one is made, so that a misfit is refused early."""
    model, scan, static = corrections.model, corrections.model.scan, len(windows) == 1
    assert model.head is not None
    frames, calibration = Frames(model, windows, options), options.calibration or model.calibration
    scale, imaged, table = (calibration or 1) / (model.calibration or 1), None, None
    if static or anatomy.regions is not None or anatomy.t1 is not None:
        imaged = frames.together()
        anatomy = anatomy.placed(imaged.image, model.head, options.align_labels, judge)
        if anatomy.regions is not None:
            table = Tabulator(imaged, anatomy, options, scale, len(windows))
            anatomy = table.anatomy

    def shown(image: Volume) -> Volume:
        return image.holding(smooth(image, options.smooth_mm).data * np.float32(scale))

    data, mean, records = np.zeros((*frames.grid.shape, len(windows)), "f4"), np.zeros(frames.grid.shape, "f4"), []
    for frame, window in enumerate(progress(windows, len(windows), None if static else "Frames")):
        if not static:
            del imaged  # its counts, before the next frame's come
            imaged = frames.one(window)
        records.append(record := frames.record(window, imaged))
        if imaged is not None:
            data[..., frame] = shown(imaged.image).data
            mean += imaged.image.data * np.float32(record.live_s + 1e-9)
        if table is not None:
            table.add(window, imaged, Volume(data[..., frame], frames.grid.affine), round(record.live_s, 3) > 0)
    del imaged
    mean /= sum(record.live_s + 1e-9 for record in records)
    before = shown(frames.uncorrected(Volume(mean, frames.grid.affine))) if options.compare else None
    sidecar = pet_sidecar(scan, windows, records, corrections.applied, calibration, options)
    sidecar["AttenuationMapShift"] = corrections.mumap_shift_mm
    image = Volume(data[..., 0] if static and not options.frames else data, frames.grid.affine)
    result = ReconResult(image, windows, sidecar, model.mumap, options, anatomy.regions, before, counts=records)
    result.t1_grid, result.to_t1 = None if anatomy.t1 is None else anatomy.t1.grid, anatomy.to_t1
    if anatomy.t1 is not None and anatomy.to_t1 is not None:
        result.t1 = resample(anatomy.t1.moved(np.linalg.inv(anatomy.to_t1)), frames.grid.with_voxels(SHOWN_T1_MM))
    if table is not None:
        sidecar |= table.description
        result.regional = table.result(scan.acquisition.injection_s, sidecar.get("SUVFactor"))
        result.fitted = table.fitted
    return result


def _remarks(result: ReconResult) -> Iterator[str]:
    if paused := result.sidecar["LiveTime"].count(0):
        yield f"The scanner did not count during {paused} of the frames; they are left at zero."
    if result.regional is None:
        return
    means = result.regional.table.groupby("name", sort=False)["mean"].count()
    if outside := list(means.index[means == 0]):
        yield (
            f"{len(outside)} of the regions, such as {outside[0]}, lie mostly outside the image. Their values are "
            "n/a, as is any ratio to them."
        )
    if result.mumap is None:
        yield "The regions' own activity, its errors and its asymmetry need an attenuation map."
    elif "DoseCalibrationFactor" in result.sidecar and "SUVFactor" not in result.sidecar:
        needed = {"InjectionStart": "`injection_s`", "InjectedRadioactivity": "`dose_mbq`", "BodyWeight": "`weight_kg`"}
        yield f"For SUV, also give {' and '.join(name for key, name in needed.items() if key not in result.sidecar)}."


def reconstruct(
    model: SystemModel, windows: Array, supplied: Supplied, anatomy: Anatomy, options: ReconOptions, reference: str
) -> ReconResult:
    """`recon`, from loaded and checked inputs. `reference` says what the poses' reference position is."""
    scan, judge = model.scan, Judge.trusting(options.trust)
    corrections = corrections_for(model, supplied, (windows[0, 0], windows[-1, 1]), judge)
    result = _images(corrections, windows, anatomy, options, judge)
    result.sidecar["ReferencePosition"] = reference
    if supplied.poses is not None:
        result.sidecar["MeanPose"] = mean_pose(scan, supplied.poses, windows).tolist()
        result.poses = supplied.poses
    result.strains, result.remarks = judge.strains, [*corrections.notes, *judge.notes, *_remarks(result)]
    result.facts = {
        "Scan": scan_line(scan),
        "Reference position": reference,
        **corrections.facts,
        **judge.facts,
    }
    return result


def check_together(scan: Scan, mumap: Volume | None, anatomy: Anatomy, options: ReconOptions) -> None:
    """Refuse, before any work, options that the inputs cannot serve."""
    isotope = scan.acquisition.isotope
    if options.calibration is not None and mumap is None:
        raise InputError("`site` or `calibration` needs `mumap`: without attenuation correction, values are not Bq/mL")
    if options.calibration is not None and not (isotope and isotope.branching):
        raise InputError("the scan does not name its isotope, which Bq/mL depend on: give `isotope`")
    if anatomy.regions is not None:
        Rows.of(anatomy.regions, options.merge, options.reference_region)
        Judge.trusting(options.trust).accept(examine_size(anatomy.regions, options.align_labels and not anatomy.t1))
    elif options.reference_region or options.merge:
        raise InputError(f"`{'merge' if options.merge else 'reference_region'}` needs `labels`")


@without_blas_threads
def recon(
    scan: ScanLike,
    poses: PosesLike | None = None,
    *,
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    labels: LabelsLike | None = None,
    names: NamesLike | None = None,
    t1: ImageLike | None = None,
    t1_transform: TransformLike | None = None,
    site: SiteLike | None = None,
    merge: MergeLike = (),
    reference_region: Sequence[str] = (),
    voxel_mm: float = ReconOptions.voxel_mm,
    start_s: float | None = None,
    stop_s: float | None = None,
    frames: str | None = None,
    frames_from: str = ReconOptions.frames_from,
    reference_s: tuple[float, float] | None = None,
    iterations: int = ReconOptions.iterations,
    psf_mm: float = 0.0,
    smooth_mm: float = 0.0,
    calibration: float | None = None,
    align_mumap: bool = True,
    align_labels: bool = True,
    trust: Sequence[str] = (),
    dicom: bool = False,
    compare: bool = False,
) -> ReconResult:
    """Reconstruct a scan, with every event moved back to the reference position.

    Args:
        scan: any file of the scan, a loaded one, or a folder that also holds the norm and the attenuation maps.
        poses: the motion to undo.
        mumap: the head's attenuation in 1/cm. Without it, the image is not corrected for attenuation or scatter.
        hardware: the attenuation of the bed and coils, which stay still.
        norm: the vendor's norm file. Without it, efficiencies come from geometry and the delayed events.
        labels: the regions to give values for.
        names: the regions' names.
        t1: the subject's anatomical image, anywhere in space. The labels then lie in its space.
        t1_transform: an LTA or ITK file like those written, or the matrix that takes a point of the reference position
            to the T1, in place of a registration.
        site: site.toml or its folder, from `calibrate`, for the scanner's axes and for values in Bq/mL.
        merge: more regions, each made of several: such as `{"striatum": ["*putamen", "*caudate"]}`, or a table with the
            columns `group` and `index` or `name`.
        reference_region: regions, by name or index, whose joint value the ratios are taken to.
        voxel_mm: the side of a voxel.
        start_s: the start of the window.
        stop_s: its end.
        frames: dynamic frames from the start of the window, such as `6x10,4x60`, or `0:60,300:600`.
        frames_from: `injection` counts those frames from the injection, and cuts them to the data.
        reference_s: (start, stop) of the window whose mean position is the reference.
        iterations: passes of 21 subsets on the final grid. A sparse frame gets as many updates from fewer subsets.
        psf_mm: the FWHM of the resolution to model, or 0.
        smooth_mm: the FWHM of a Gaussian applied afterwards, or 0.
        calibration: Bq/mL per cps/mL, from a phantom of any isotope, reconstructed with the same corrections.
        align_mumap: register the attenuation map to the head.
        align_labels: register the labels, or their T1, to the image.
        trust: inputs to use even if the events contradict them: `poses`, `mumap`, `labels`, `t1`, `norm` or
            `orientation`.
        dicom: also write a DICOM series.
        compare: also reconstruct the window, from up to about 60 million prompts, without motion correction.
    """
    inputs = Inputs()
    scan = inputs.scan(scan, site, mumap)
    windows, moving = windows_of(scan, start_s, stop_s, frames, frames_from), poses is not None
    anatomy = Anatomy(inputs.optional_regions(labels, names), inputs.t1(t1), inputs.transform(t1_transform))
    model, head_map = inputs.model(scan, norm, hardware), inputs.mumap(scan, mumap)
    options = ReconOptions(
        start_s=windows[0, 0].item(),
        stop_s=windows[-1, 1].item(),
        frames=frames,
        frames_from=frames_from,
        voxel_mm=voxel_mm,
        iterations=iterations,
        psf_mm=psf_mm,
        smooth_mm=smooth_mm,
        calibration=inputs.calibration(model, head_map, calibration),
        reference_region=reference_region,
        merge=inputs.groups(merge),
        reference_s=reference_s if moving else None,
        align_mumap=align_mumap,
        align_labels=align_labels,
        trust=trust,
        dicom=dicom,
        compare=compare and moving,
    )
    supplied = Supplied(inputs.motion_to_undo(scan, poses, reference_s), head_map, align_mumap)
    check_together(scan, supplied.mumap, anatomy, options)
    reference = "that of the given poses" if moving else "wherever the head was: motion is not corrected"
    reference = reference if options.reference_s is None else mean_position(*options.reference_s)
    result = reconstruct(model, windows, supplied, anatomy, options, reference)
    return replace(result, sources=inputs.sources)
