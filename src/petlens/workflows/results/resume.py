"""Finished stages, kept so that an interrupted run can resume.

One is reused only if all that went into it is unchanged.
"""

import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import petlens
from petlens.core.poses import Poses
from petlens.core.regions import Regions
from petlens.core.scan import Scan
from petlens.core.volume import Grid, Volume
from petlens.io.images import dicom_images
from petlens.io.images.sidecars import with_sidecar
from petlens.io.outputs.archive import digest, read_archive, write_archive
from petlens.io.outputs.ownership import fingerprint
from petlens.io.poses.pose_file import PoseFile
from petlens.model.em import Schedule
from petlens.model.system import SystemModel
from petlens.reconstruction.frames import Steps
from petlens.workflows.arguments.options import MotionOptions, ReconOptions
from petlens.workflows.results.motion import MotionResult
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.regional import Fitted, Regional
from petlens.workflows.results.sidecar import FrameRecord
from petlens.workflows.steps.corrections import Supplied

STORED = (
    *(MotionResult, MotionOptions, Poses),
    *(ReconResult, ReconOptions, FrameRecord, Schedule, Steps, Fitted, Regional, Regions, Grid, Volume),
)
Staged = TypeVar("Staged", MotionResult, ReconResult)
Arguments = ParamSpec("Arguments")


@cache
def _code() -> str:
    root = Path(petlens.__file__).parent
    return digest([fingerprint(path) for path in sorted(root.rglob("*")) if path.suffix in (".py", ".toml")])


def _files(path: Path) -> list[Path]:
    """A path with all that a reader may take along: a folder's content, a series' slices, or a sidecar."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    if dicom_images.dicom_files(path):
        return dicom_images.dicom_files(path.parent)
    return with_sidecar(path)


def _content(value: Any, files: dict[str, Path]) -> Any:
    """An option as plain data, with every file replaced by its checksum and entered in `files`."""

    def checksums(paths: list[Path]) -> list[str]:
        sums = [fingerprint(path)["sha256"] for path in paths]
        files.update(zip(sums, paths))
        return sums

    if isinstance(value, Scan):
        described = value.acquisition, value.notes, value.axes_from
        return [checksums(value.files), value.scanner.positions_mm, value.prompts, *described]
    if isinstance(value, SystemModel):
        hardware, norm = value.detection.hardware, value.norm and value.norm.tables
        return [_content(value.scan, files), norm, hardware and hardware.mumap]
    if isinstance(value, PoseFile | Supplied):
        return _content(vars(value), files)
    if isinstance(value, Mapping):
        return {key: _content(item, files) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_content(item, files) for item in value]
    if isinstance(value, str | os.PathLike) and str(value) and os.path.exists(value):  # noqa: PTH110  (never raises)
        return [str(value), checksums(_files(Path(value)))]
    return str(value) if isinstance(value, os.PathLike) else value


def staged(
    folder: Path | None,
    name: str,
    work: Callable[Arguments, Staged],
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Staged:
    """What `work` returns for its arguments, or its stored result.

    Files are stored by checksum, because their names may be the patient's.
    """
    if folder is None:
        return work(*arguments, **keywords)
    files: dict[str, Path] = {}
    path = folder / f"{name}.npz"
    key = digest([_code(), _content([arguments, keywords], files)])
    with suppress(OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        stored_key, sums, result = read_archive(path, STORED)
        if stored_key == key:
            return replace(result, sources={role: [files[each] for each in found] for role, found in sums.items()})
    result = work(*arguments, **keywords)
    sums = {role: [fingerprint(file)["sha256"] for file in found] for role, found in result.sources.items()}
    write_archive(path, [key, sums, replace(result, sources={})])
    return result
