"""Results, read again from their folders."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.errors import InputError
from petlens.core.poses import brain_points_mm
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.detectability.plan import Plan
from petlens.detectability.protocol import Protocol
from petlens.io import site_file
from petlens.io.images.nifti import open_image, read_nifti, voxels_of
from petlens.io.images.sidecars import read_json
from petlens.io.images.volumes import read_image
from petlens.io.outputs import stir
from petlens.io.outputs.folder import ALIGNED_MUMAP, MANIFEST, Folder, Saved
from petlens.io.poses.pose_table import read_own_poses
from petlens.io.poses.transforms import read_rigid
from petlens.io.tables.delimited import read_own_table
from petlens.io.tables.region_tables import read_names
from petlens.io.text import PathLike
from petlens.workflows.arguments.options import MotionOptions, ReconOptions
from petlens.workflows.calibrate import CalibrationResult
from petlens.workflows.cohort import CohortResult, cohort_table
from petlens.workflows.export import ExportResult
from petlens.workflows.info import Info
from petlens.workflows.results.audit import AuditResult
from petlens.workflows.results.detect import DetectResult
from petlens.workflows.results.motion import MotionResult
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.regional import COVARIANCE, Regional
from petlens.workflows.results.sidecar import windows_in
from petlens.workflows.run import RunResult
from petlens.workflows.simulate import Simulation
from petlens.workflows.study import DetectabilityStudy, MotionStudy


class _Stage:
    """One stage's record, and its files."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, record = folder, folder.stages[name]
        self.files, self.settings, self.summary = record["files"], record["settings"], record["summary"]

    def read(self, name: str, reader: Callable[[Path], Any]) -> Any:
        """None if the stage did not write that file."""
        return reader(self.folder.path / name) if name in self.files else None

    def options(self, kind: type[Any]) -> Any:
        return kind(**{each.name: self.settings[each.name] for each in fields(kind) if each.name in self.settings})


def _motion(stage: _Stage) -> MotionResult:
    summary = stage.summary
    return MotionResult(
        stage.read("pose.tsv", read_own_poses),
        summary["method"],
        np.array(summary.get("points_mm", brain_points_mm(np.zeros(3)))),
        stage.read("mr_pose.tsv", read_own_poses) or stage.read("given_pose.tsv", read_own_poses),
        summary["leave_one_out_mm"],
        unfixed=summary.get("unfixed", []),
        options=stage.options(MotionOptions),
    )


def _as_saved(path: Path) -> Volume:
    """A series keeps its fourth axis, even if it has one frame."""
    image, grid = open_image(path)
    return Volume(voxels_of(image, path), grid.affine)


def _recon(stage: _Stage) -> ReconResult:
    stem = "pet" if "pet.json" in stage.files else "nac_pet"
    sidecar, labels = stage.read(f"{stem}.json", read_json), stage.read("aligned_labels.nii.gz", read_nifti)
    regions, windows_s = None if labels is None else Regions(labels), windows_in(sidecar)
    if regions is not None:
        regions = Regions(
            labels, dict(zip(regions.indices.tolist(), stage.read("tacs.tsv", read_own_table).columns[2:]))
        )
    if windows_s is None:
        raise ValueError("the frames have no times")
    image, before = (stage.read(f"{name}.nii.gz", _as_saved) for name in (stem, f"uncorrected_{stem}"))
    mumap, strains = stage.read(ALIGNED_MUMAP, read_nifti), stage.summary.get("strains", {})
    result = ReconResult(image, windows_s, sidecar, mumap, stage.options(ReconOptions), regions, before, strains)
    table, asymmetry, reference = (
        stage.read(f"{name}.tsv", read_own_table) for name in ("regional", "asymmetry", "reference")
    )
    if table is not None:
        result.regional = Regional(table, stage.read(COVARIANCE, np.load), asymmetry, reference)
    result.to_t1 = stage.read("pet_to_t1w.lta", read_rigid)
    result.t1_grid = stage.read(f"{stem}_t1w.nii.gz", lambda path: open_image(path)[1])
    return result


def _calibration(stage: _Stage) -> CalibrationResult:
    site = stage.read(site_file.NAME, site_file.read_site)
    summary = stage.summary
    return CalibrationResult(site, summary["error"], summary["spread"], stage.settings, summary.get("margin"))


def _export(stage: _Stage) -> ExportResult:
    layout = stir.SinogramLayout(**stage.summary["layout"])
    mumap = stage.read("mumap.hv", lambda path: read_image(path).volume)
    return ExportResult(layout, {}, mumap, stage.summary["unit"], stage.settings)


def _detect(stage: _Stage) -> DetectResult:
    fisher = stage.read("fisher.tsv", read_own_table)
    return DetectResult(
        stage.read("regions.tsv", read_own_table),
        stage.read("hidden_contrast.nii.gz", read_nifti),
        stage.read("subregions.nii.gz", read_nifti),
        stage.read("dose.tsv", read_own_table),
        stage.read("weakest_changes.tsv", read_own_table),
        np.array(stage.summary["weakest_information"]),
        None if fisher is None else fisher.set_index("name").astype(float),
        stage.options(Plan),
        stage.options(Protocol) if "dose_mbq" in stage.settings else None,
    )


def _audit(stage: _Stage) -> AuditResult:
    spots, summary = stage.read("spots.tsv", read_own_table), stage.summary
    findings, z = stage.read("findings.tsv", read_own_table), stage.read("z.nii.gz", partial(read_nifti, dynamic=True))
    verdicts, frames = [] if spots is None else spots.to_dict("records"), stage.read("frames.tsv", read_own_table)
    return AuditResult(findings, z, verdicts, summary["shift_mm"], summary["threshold"], frames, summary.get("spread"))


def _simulation(stage: _Stage) -> Simulation:
    activity, mumap, labels = (stage.read(f"{name}.nii.gz", read_nifti) for name in ("activity", "mumap", "labels"))
    regions = labels and Regions(labels, stage.read("names.tsv", read_names))
    poses, t1 = stage.read("true_pose.tsv", read_own_poses), stage.read("t1.nii.gz", read_nifti)
    return Simulation(poses, activity, mumap, regions, stage.settings["format"], t1=t1)


def _study(stage: _Stage) -> MotionStudy | DetectabilityStudy:
    if "norms.tsv" in stage.files:
        return DetectabilityStudy(stage.read("norms.tsv", read_own_table))
    return MotionStudy(stage.read("mmd.tsv", read_own_table))


READERS: dict[str, Callable[[_Stage], Any]] = {
    "motion": _motion,
    "recon": _recon,
    "calibrate": _calibration,
    "export": _export,
    "detect": _detect,
    "audit": _audit,
    "simulate": _simulation,
    "study": _study,
    "info": lambda stage: Info(**stage.read("info.json", read_json), files=[]),
    "group": lambda stage: CohortResult(stage.read("group.tsv", read_own_table), [], {}),
}
STAGES = {
    "run": ["motion", "recon", "detect"],
    "bids": ["group"],
    **{name: [name] for name in READERS if name != "group"},
}


def load(folder: PathLike, command: str | None = None) -> Any:
    """The result that was saved in a folder, by this or any earlier version.

    It is of the class that the command returned, with all that the folder holds. Its `save` copies those files.

    Args:
        folder: an output folder, or the derivatives of `bids`.
        command: such as `motion`, where several have saved into one folder. The default is the last, which
            alone has `verdicts` and `notes`, since they are those of the folder's report.
    """
    found = Folder.read(Path(folder).absolute())
    if not found.stages and (records := sorted(found.path.glob("logs/*/record.json"))):
        return CohortResult(cohort_table([record.parent.name for record in records], found.path), [], {})
    if not found.stages:
        raise InputError(f"{folder} holds no saved result: it has no {MANIFEST}, or its save was cut off")
    names = STAGES.get((command or found.command).partition(" ")[0], [""])
    if not set(names) <= found.stages.keys():
        raise InputError(
            f"{folder} holds no whole result of {command or found.command}, but has {', '.join(found.stages)}"
        )
    try:
        parts = [READERS[name](_Stage(found, name)) for name in names]
        # The report is the last command's. That of `run` has a verdict for each of its three parts.
        reported = STAGES[found.command.partition(" ")[0]]
        report = found.stages.get("report", {}).get("summary", {}) if set(names) <= set(reported) else {}
        verdicts, notes = report.get("verdicts", []), report.get("notes", [])
        for name, part in zip(names, parts):
            own = verdicts if len(reported) == 1 or not verdicts else [verdicts[reported.index(name)]]
            part.saved = Saved(found, [name], own, notes)
        result = RunResult(*parts) if len(parts) > 1 else parts[0]
        if names == reported or len(parts) > 1:
            result.saved = Saved(found, names + ["report"] * bool(report), verdicts, notes)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{folder} is damaged: its files are not as petlens wrote them") from error
    return result
