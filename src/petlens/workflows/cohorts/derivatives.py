"""One scan of a cohort: `run`, published under the names that PETPrep gives its own outputs."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.detectability.summary import typical
from petlens.io import injection
from petlens.io.bids import BidsScan
from petlens.io.images.mr import read_mr
from petlens.io.images.sidecars import generated_by, read_json
from petlens.io.outputs.archive import digest
from petlens.io.outputs.folder import FORMAT_VERSION, check_folder, write_atomically, write_json
from petlens.io.outputs.ownership import check_own, checksums_by_age, is_inside, remove, sha256
from petlens.io.scans import read_scan
from petlens.judging.verdict import Contradiction
from petlens.workflows.arguments.inputs import Inputs
from petlens.workflows.results.planned import check_output
from petlens.workflows.run import RunResult, run
from petlens.workflows.steps.sparse_poses import mr_start_s

IGNORED = (
    "*.html",
    "logs",
    "figures",
    "petlens.json",
    "group.tsv",
    "*_xfm.txt",
    "*_timeseries.*",
    "*_tacs.*",
    "*_ratios.*",
    "*_regional.*",
    "*_asymmetry.*",
    "*_morph.*",
    "*_weights.*",
    "*_xfm.lta",
    "*.tac",
    "*_detectability.*",
)
SPARE = {
    "poses": ("mr", "The session's MR series gave no poses"),
    **dict.fromkeys(("t1", "labels"), ("t1", "The subject's T1 was not used")),
}
RECORD = "record.json"
CHECKSUMS = ".petlens"  # apart from logs/, which users delete
END_BYTES = 4 << 20
POSE_COLUMNS = {
    "Description": (
        "The head's pose in RAS about the isocentre: x(t) = Rz(rot_z) Ry(rot_y) Rx(rot_x) x + trans. These are not "
        "FSL's parameters."
    ),
    **{name: {"Units": "s"} for name in ("onset", "duration")},
    **{f"{kind}_{axis}": {"Units": unit} for kind, unit in (("trans", "mm"), ("rot", "rad")) for axis in "xyz"},
}


def describe_dataset(out: Path) -> None:
    """Whatever the user has added to the description or to .bidsignore stays."""
    check_folder(out)
    path, ignoring = out / "dataset_description.json", out / ".bidsignore"
    description: dict[str, Any] = {
        "Name": "petlens",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{}],
    }
    if path.exists():
        if generated_by(path)[0] != "petlens":
            raise InputError(f"{out} already holds another dataset: choose a folder of its own for the derivatives")
        description = read_json(path)
    description["GeneratedBy"][0] |= {"Name": "petlens", "Version": version("petlens")}
    write_atomically(path, partial(write_json, content=description))
    lines = ignoring.read_bytes().splitlines() if ignoring.exists() else []
    lines += [line for line in map(str.encode, IGNORED) if line not in lines]
    write_atomically(ignoring, partial(Path.write_bytes, data=b"\n".join([*lines, b""])))


def read_record(out: Path, name: str) -> dict[str, Any]:
    """What was last done for a scan; empty if nothing was."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((out / "logs" / name / RECORD).read_bytes()))
    return {}


def _written(out: Path, name: str) -> list[tuple[str, str]]:
    """Each file that was published for a scan, with its checksum. Format 1 lists them in the record, without."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        if (record := read_record(out, name)).get("format_version") == 1:
            return list(checksums_by_age(out, record["files"], out / "logs" / name / RECORD).items())
        pairs = json.loads((out / CHECKSUMS / f"{name}.json").read_bytes())
        return [(file, checksum) for file, checksum in pairs if is_inside(file)]
    return []


def _stamp(path: Path) -> list[object]:
    """A file by its size, its time and both its ends, where headers are. A rerun need not read a cohort's terabytes."""
    status = path.stat()
    with path.open("rb") as file:
        ends = hashlib.sha256(file.read(END_BYTES))
        file.seek(max(status.st_size - END_BYTES, file.tell()))
        ends.update(file.read())
    return [path.name, status.st_size, status.st_mtime_ns, ends.hexdigest()]


def _key(scan: BidsScan, options: Mapping[str, Any]) -> str:
    homes = {path.parent for path in [*scan.files.values(), *scan.mr]}
    files = sorted(path for home in homes for path in home.iterdir() if path.is_file())
    files += [Path(options["names"])] if "names" in options else []
    settings = {key: str(value) for key, value in sorted(options.items())}
    return digest(
        [version("petlens"), list(map(_stamp, files)), len(scan.mr), sorted(scan.files), scan.weight_kg, settings]
    )


def is_current(scan: BidsScan, out: Path, options: Mapping[str, Any]) -> bool:
    record = read_record(out, scan.name)
    return (
        scan.fault is None
        and record.get("key") == _key(scan, options)
        and all((out / name).is_file() for name in record["files"])
    )


def _simultaneous(scan: Scan, paths: list[Path]) -> list[Path]:
    """The MR series that can give poses, and that the clocks place in the scan. The scan's notes say why others cannot.

    Messages name files, and those of a BIDS dataset are named by entities alone.
    """
    kept = []
    for path in paths:
        try:
            series = read_mr([path])
            if len(series.volumes) < 2 or not -series.onset_s[-1] < mr_start_s(scan, series) < scan.duration_s:
                raise InputError("by the clocks, it was not acquired during the scan")
            kept.append(path)
        except InputError as error:
            scan.notes.append(f"{path.name} gave no poses: {str(error).replace(str(path.parent) + os.sep, '')}.")
    return kept


def _summary(result: RunResult) -> dict[str, Any]:
    movements, table = result.motion.movements, result.detect.table
    medians = {column: typical(table, column) for column in ("hidden_contrast", "dose_kept", "bias_uncorrected")}
    return {
        "mean_displacement_mm": movements.mean_displacement_mm,
        "max_displacement_mm": float(movements.displacement_mm.max()),
        "needs_correction": int(movements.needs_correction),
        "prompts": sum(result.recon.sidecar["Prompts"]),
        **{key: None if np.isnan(value) else value for key, value in medians.items()},
    }


def _published_names(scan: BidsScan) -> dict[str, str]:
    """Each of the files of `run` that is published, with its name in the dataset."""
    stem = f"{scan.folder.as_posix()}/{scan.name}"
    seg = f"_seg-{scan.segmentation}" if scan.segmentation else ""
    plain, desc = ("", "preproc") if "mumap" in scan.files else ("nac_", "nac")
    return {
        **{f"{plain}pet{ending}": f"{stem}_desc-{desc}_pet{ending}" for ending in (".nii.gz", ".json")},
        "pose.tsv": f"{stem}_desc-confounds_timeseries.tsv",
        "pose.json": f"{stem}_desc-confounds_timeseries.json",
        "pose_itk.tfm": f"{stem}_from-orig_to-petref_mode-image_xfm.txt",
        "tacs.tsv": f"{stem}{seg}_desc-preproc_tacs.tsv",
        "ratios.tsv": f"{stem}{seg}_desc-preproc_ratios.tsv",
        "regional.tsv": f"{stem}{seg}_regional.tsv",
        "asymmetry.tsv": f"{stem}{seg}_asymmetry.tsv",
        **{
            f"kinetics/{column}{own}": f"{stem}_pvc-{pvc}{seg}_desc-preproc_tacs{ending}"
            for column, pvc in (("mean", "none"), ("activity", "events"))
            for own, ending in (("_tacs.tsv", ".tsv"), ("_tacs.json", ".json"), (".tac", ".tac"))
        },
        "kinetics/morph.tsv": f"{stem}{seg}_morph.tsv",
        "kinetics/weights.tsv": f"{stem}_desc-weights_weights.tsv",
        f"{plain}pet_t1w.nii.gz": f"{stem}_space-T1w_desc-{desc}_pet.nii.gz",
        "pet_t1w.json": f"{stem}_space-T1w_desc-{desc}_pet.json",
        "pet_to_t1w.tfm": f"{stem}_from-petref_to-T1w_mode-image_xfm.txt",
        "pet_to_t1w.lta": f"{stem}_from-petref_to-T1w_mode-image_xfm.lta",
        "regions.tsv": f"{stem}{seg}_detectability.tsv",
        "hidden_contrast.nii.gz": f"{stem}_desc-hidden_detectability.nii.gz",
        "report.html": f"{scan.name}.html",
    }


def _check_publishable(scan: BidsScan, out: Path) -> list[tuple[str, str]]:
    """Refuse to replace a file that is not petlens's own. Returns those that are."""
    earlier = _written(out, scan.name)
    check_own(out, [*_published_names(scan).values(), *(name for name, _ in earlier)], earlier)
    return earlier


def _write_record(out: Path, scan: BidsScan, written: list[tuple[str, str]], content: dict[str, Any]) -> None:
    write_atomically(out / CHECKSUMS / f"{scan.name}.json", partial(write_json, content=written))
    record = {"format_version": FORMAT_VERSION, "files": sorted(dict(written)), **content}
    write_atomically(out / "logs" / scan.name / RECORD, partial(write_json, content=record))


def _publish(scan: BidsScan, out: Path, saved: Path, sidecars: dict[str, Any], content: dict[str, Any]) -> None:
    """Both versions of a file count as our own until all are in place. A scan that is cut off is done again."""
    earlier = _check_publishable(scan, out)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=saved) as hidden:
        for own, described in sidecars.items():
            write_json(Path(hidden, own), described)
        sources = {
            name: Path(hidden if own in sidecars else saved, own) for own, name in _published_names(scan).items()
        }
        written = [(name, sha256(source)) for name, source in sources.items() if source.exists()]
        _write_record(out, scan, earlier + written, {"status": "failed"})
        remove(out, dict(earlier).keys() - dict(written).keys())
        for name, _ in written:
            write_atomically(out / name, partial(shutil.copyfile, sources[name]))
    _write_record(out, scan, written, content)


def record_failure(scan: BidsScan, out: Path) -> None:
    """The cause is not stored: it names files, which may be named after the patient."""
    _write_record(out, scan, _written(out, scan.name), {"status": "failed"})


def _run_with_what_fits(given: dict[str, Any]) -> RunResult:
    """No one chose the MR series or the T1, and `run` can do without either. So one that fails is left out."""
    try:
        return run(**given)
    except Contradiction as error:
        option, words = SPARE.get(error.input, ("", ""))
        if not given.get(option):
            raise
        given["scan"].notes.append(f"{words}: {error}.")
        return _run_with_what_fits({name: value for name, value in given.items() if name != option})


def process(scan: BidsScan, out: Path, options: Mapping[str, Any]) -> None:
    if scan.fault is not None:
        raise InputError(scan.fault)
    key, saved = _key(scan, options), out / "logs" / scan.name
    _check_publishable(scan, out)
    given: dict[str, Any] = {**scan.files, **options, "resume": saved / ".stages"}
    stated = {name: given.pop(name, None) for name in ("axes", "orientation", "isotope", "pet_json", "injection_s")}
    given["scan"] = read = read_scan(scan.files["scan"], **stated)
    read.acquisition = injection.stated(
        read.acquisition, None, None, None if read.acquisition.weight_kg else scan.weight_kg
    )
    check_output(saved, "run", given)
    if "labels" not in given:
        given.pop("names", None)
    try:
        Inputs().t1(given.get("t1"))
    except InputError as error:
        read.notes.append(f"{SPARE['t1'][1]}: {str(error).replace(str(given.pop('t1').parent) + os.sep, '')}.")
    mr = _simultaneous(read, scan.mr) if given.pop("use_mr", True) else []
    result = _run_with_what_fits(given | {"mr": mr})
    result.save(saved, scan.name)
    sidecars: dict[str, Any] = {"pose.json": POSE_COLUMNS}
    if result.recon.to_t1 is not None:  # the LTA holds the T1's grid, and a T1's own path may name the patient
        space = f"bids::{_published_names(scan)['pet_to_t1w.lta']}"
        sidecars["pet_t1w.json"] = result.recon.sidecar | {"SpatialReference": space}
    _publish(scan, out, saved, sidecars, {"status": "done", "key": key, "summary": _summary(result)})
