"""One scan of a cohort: `run`, published under the names that PETPrep gives its own outputs."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.detectability.analysis import is_active
from petlens.io.archive import digest
from petlens.io.bids import BidsScan
from petlens.io.mr import read_mr
from petlens.io.output import FORMAT_VERSION, Writer, write_atomically, write_json
from petlens.io.scans import read_scan
from petlens.workflows.given import mr_start_s
from petlens.workflows.run import RunResult, run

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
    "*_detectability.*",
)
RECORD = "record.json"
POSE_COLUMNS = {
    "Description": (
        "The head's pose in RAS about the isocentre: x(t) = Rz(rot_z) Ry(rot_y) Rx(rot_x) x + trans. These are not "
        "FSL's parameters."
    ),
    **{name: {"Units": "s"} for name in ("onset", "duration")},
    **{f"{kind}_{axis}": {"Units": unit} for kind, unit in (("trans", "mm"), ("rot", "rad")) for axis in "xyz"},
}


def describe_dataset(out: Path) -> None:
    description = {
        "Name": "petlens",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "petlens", "Version": version("petlens")}],
    }
    if (path := out / "dataset_description.json").exists() and b'"petlens"' not in path.read_bytes():
        raise InputError(f"{out} already holds another dataset: choose a folder of its own for the derivatives")
    write_atomically(path, partial(write_json, content=description))
    write_atomically(out / ".bidsignore", partial(Path.write_text, data="\n".join(IGNORED) + "\n"))


def read_record(out: Path, name: str) -> dict[str, Any]:
    """What was last done for a scan; empty if nothing was."""
    with suppress(OSError, ValueError):
        return dict(json.loads((out / "logs" / name / RECORD).read_bytes()))
    return {}


def _key(scan: BidsScan, options: Mapping[str, Any]) -> str:
    """Files are judged by size and time here, so that a rerun need not read a cohort's terabytes."""
    homes = {path.parent for path in [*scan.files.values(), *scan.mr]}
    files = sorted(path for home in homes for path in home.iterdir() if path.is_file())
    files += [Path(options["names"])] if "names" in options else []
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    settings = {key: str(value) for key, value in sorted(options.items())}
    return digest([version("petlens"), stamps, len(scan.mr), sorted(scan.files), settings])


def is_current(scan: BidsScan, out: Path, options: Mapping[str, Any]) -> bool:
    record = read_record(out, scan.name)
    return (
        scan.fault is None
        and record.get("key") == _key(scan, options)
        and all((out / name).is_file() for name in record["files"])
    )


def _simultaneous(scan: Scan, paths: list[Path]) -> list[Path]:
    """The MR series that the clocks place in the scan. The rest of the session's say nothing of its motion."""
    kept = []
    for path in paths:
        with suppress(InputError):
            series = read_mr([path])
            start_s = mr_start_s(scan, series)
            if len(series.volumes) > 1 and -series.onset_s[-1] < start_s < scan.duration_s:
                kept.append(path)
    return kept


def _summary(result: RunResult) -> dict[str, Any]:
    movements, table = result.motion.movements, result.detect.table.dropna(subset="hidden_contrast")
    typical = table[is_active(table["uptake"].to_numpy(), table["name"])][["hidden_contrast", "dose_kept"]].median()
    return {
        "mean_displacement_mm": float(movements.displacement_mm.mean()),
        "max_displacement_mm": float(movements.displacement_mm.max()),
        "needs_correction": int(movements.needs_correction),
        "prompts": sum(result.recon.sidecar["Prompts"]),
        **{key: None if np.isnan(value) else float(value) for key, value in typical.items()},
    }


def _publications(scan: BidsScan, saved: Path) -> dict[Path, Writer]:
    stem = f"{scan.folder}/{scan.name}"
    seg = f"_seg-{scan.segmentation}" if scan.segmentation else ""
    names = {
        **{
            f"{plain}pet{ending}": f"{stem}_desc-{desc}_pet{ending}"
            for plain, desc in (("", "preproc"), ("nac_", "nac"))
            for ending in (".nii.gz", ".json")
        },
        "pose.tsv": f"{stem}_desc-confounds_timeseries.tsv",
        "pose_itk.tfm": f"{stem}_from-orig_to-petref_mode-image_xfm.txt",
        "tacs.tsv": f"{stem}{seg}_desc-preproc_tacs.tsv",
        "ratios.tsv": f"{stem}{seg}_desc-preproc_ratios.tsv",
        "regions.tsv": f"{stem}{seg}_detectability.tsv",
        "hidden_contrast.nii.gz": f"{stem}_desc-hidden_detectability.nii.gz",
        "report.html": f"{scan.name}.html",
    }
    files: dict[Path, Writer] = {
        Path(name): partial(shutil.copyfile, saved / own) for own, name in names.items() if (saved / own).exists()
    }
    return files | {Path(f"{stem}_desc-confounds_timeseries.json"): partial(write_json, content=POSE_COLUMNS)}


def _record(out: Path, scan: BidsScan, files: dict[Path, Writer], content: dict[str, Any]) -> None:
    """The record goes last, so a scan that is cut off is done again. Earlier outputs that are now stale are removed."""
    earlier = {
        name
        for name in read_record(out, scan.name).get("files", [])
        if (out / name).resolve().is_relative_to(out.resolve())
    }
    for name, writer in files.items():
        write_atomically(out / name, writer)
    names = [name.as_posix() for name in files] or sorted(earlier)
    for stale in earlier - set(names):
        (out / stale).unlink(missing_ok=True)
    record = {"format_version": FORMAT_VERSION, "files": names, **content}
    write_atomically(out / "logs" / scan.name / RECORD, partial(write_json, content=record))


def record_failure(scan: BidsScan, out: Path) -> None:
    """The cause is not stored: it names files, which may be named after the patient."""
    _record(out, scan, {}, {"status": "failed"})


def process(scan: BidsScan, out: Path, options: Mapping[str, Any]) -> None:
    if scan.fault is not None:
        raise InputError(scan.fault)
    key, saved = _key(scan, options), out / "logs" / scan.name
    given: dict[str, Any] = {**scan.files, **options}
    given["scan"] = read_scan(scan.files["scan"])
    if "labels" not in given:
        given.pop("names", None)
    mr = _simultaneous(given["scan"], scan.mr) if given.pop("use_mr", True) else []
    if len(mr) < len(scan.mr):
        given["scan"].notes.append(
            f"{len(scan.mr) - len(mr)} of the session's {len(scan.mr)} MR series are not used for poses."
        )
    result = run(**given, mr=mr, resume=saved / ".stages")
    result.save(saved)
    _record(out, scan, _publications(scan, saved), {"status": "done", "key": key, "summary": _summary(result)})
