"""MR time series: NIfTI with a BIDS sidecar, or a DICOM folder."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.scan import DAY_S
from petlens.core.volume import Volume
from petlens.io import dicom_images
from petlens.io.nifti import open_image, voxels_of
from petlens.io.sidecars import read_sidecar, times_in, with_sidecar
from petlens.io.text import PathLike

CLOCK = re.compile(r"(\d\d?):(\d\d?):(\d\d?(?:\.\d*)?)")
DICOM_CLOCK = re.compile(r"(\d\d)(\d\d)(\d\d(?:\.\d*)?)")
SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3}


@dataclass(frozen=True, eq=False)
class MrSeries:
    """`onset_s` counts from the first volume, which began at the local time of day `clock_s`, if that is known."""

    volumes: list[Volume]
    onset_s: Array
    duration_s: Array
    clock_s: float | None
    files: list[Path]


def _clock_s(sidecar: dict[str, Any], path: Path) -> float | None:
    text = str(sidecar.get("AcquisitionTime") or sidecar.get("AcquisitionDateTime") or "").rpartition("T")[2]
    if not text:
        return None
    match = CLOCK.fullmatch(text) or DICOM_CLOCK.fullmatch(text)
    if not match:
        raise InputError(f"{path}: the acquisition time {text[:30]!r} is not a local time such as 14:05:09.5")
    return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])


def _timing(image: Any, sidecar: dict[str, Any], count: int, tr_s: float | None, path: Path) -> tuple[Array, Array]:
    if tr_s is not None:
        lengths_s = np.full(count, tr_s)
    elif "VolumeTiming" in sidecar:
        onset_s = times_in(sidecar, "VolumeTiming", count, path)
        if count < 2 or np.diff(onset_s).min() <= 0:
            raise InputError(f"{path}: VolumeTiming must rise from volume to volume")
        return onset_s - onset_s[0], np.full(count, np.diff(onset_s).min())
    elif "RepetitionTime" in sidecar and not isinstance(sidecar.get("RepetitionTimePreparation"), list):
        lengths_s = times_in(sidecar, "RepetitionTime", count, path, each=True)
    elif "RepetitionTimePreparation" in sidecar:  # every shot of a volume is prepared afresh
        shots = times_in({"NumberShots": 1} | sidecar, "NumberShots", count, path, each=True)
        lengths_s = shots * times_in(sidecar, "RepetitionTimePreparation", count, path, each=True)
    else:
        unit = image.header.get_xyzt_units()[1] if hasattr(image.header, "get_xyzt_units") else None
        step = image.header.get_zooms()[3] if len(image.shape) > 3 else math.nan
        lengths_s = np.full(count, step * SECONDS_PER_UNIT.get(str(unit), math.nan), float)
    if not ((lengths_s >= 0.05) & (lengths_s <= 120)).all():
        found = "is not recorded" if np.isnan(lengths_s[0]) else f"reads as {lengths_s[0]:g} s"
        raise InputError(f"the time per volume of {path} {found}: give it in seconds with --tr")
    return np.cumsum(lengths_s) - lengths_s, lengths_s


def _read_nifti(path: Path, tr_s: float | None) -> MrSeries:
    image, grid = open_image(path)
    if math.prod(image.shape) > limits.SERIES_VOXELS:
        raise InputError(f"{path} holds more than the {limits.SERIES_VOXELS:,} voxels allowed")
    files, sidecar = with_sidecar(path), read_sidecar(path)
    timing = _timing(image, sidecar, math.prod(image.shape[3:]), tr_s, files[-1])
    stack = np.moveaxis(np.nan_to_num(voxels_of(image, path), copy=False).reshape(*grid.shape, -1), 3, 0)
    return MrSeries([Volume(data, grid.affine) for data in stack], *timing, _clock_s(sidecar, files[-1]), files)


def _read_dicom(files: list[Path], tr_s: float | None) -> MrSeries:
    series = dicom_images.read_series(files)
    clock_s = np.array(series.clock_s)
    onset_s = (clock_s - clock_s[0]) % DAY_S
    stamped = len(onset_s) > 1 and (np.diff(onset_s) > 0).all()
    length_s = tr_s or (np.diff(onset_s).min() if stamped else series.tr_s)
    if not length_s:
        raise InputError(f"the time per volume of {files[0].parent} is not recorded: give it in seconds with --tr")
    onset_s = onset_s if stamped else np.arange(len(onset_s)) * length_s
    start_s = None if np.isnan(clock_s[0]) else float(clock_s[0])
    return MrSeries(series.volumes, onset_s, np.full(len(onset_s), length_s), start_s, files)


def read_mr(paths: Sequence[PathLike], tr_s: float | None = None) -> MrSeries:
    """Several series as one, in the order in which they were acquired."""
    if tr_s is not None:
        check_range("--tr", tr_s, 0.05, 120)
    parts = []
    for path in map(Path, paths):
        if not path.is_dir():
            parts.append(_read_nifti(path, tr_s))
        elif groups := dicom_images.group_series(path):
            parts += [_read_dicom(files, tr_s) for files in groups]
        else:
            raise InputError(f"{path} holds no DICOM images")
    if len(parts) == 1:
        return parts[0]
    clocks_s = np.array([math.nan if part.clock_s is None else part.clock_s for part in parts])
    if np.isnan(clocks_s).any():
        lacking = parts[int(np.isnan(clocks_s).argmax())].files[0]
        raise InputError(f"{lacking} has no AcquisitionTime, so it cannot be placed among the other MR series")
    starts_s = (clocks_s - clocks_s[0] + DAY_S / 2) % DAY_S
    ordered = [(parts[n], starts_s[n] - starts_s.min()) for n in np.argsort(starts_s)]
    onset_s = np.concatenate([part.onset_s + start_s for part, start_s in ordered])
    if (np.diff(onset_s) <= 0).any():
        raise InputError("the MR series overlap in time: check their AcquisitionTime, and give each only once")
    return MrSeries(
        [volume for part, _ in ordered for volume in part.volumes],
        onset_s,
        np.concatenate([part.duration_s for part, _ in ordered]),
        ordered[0][0].clock_s,
        [file for part, _ in ordered for file in part.files],
    )
