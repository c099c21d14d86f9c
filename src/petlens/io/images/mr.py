"""MR time series that can give poses: NIfTI with a BIDS sidecar, or a DICOM folder.

A scanner saves one acquisition as several series: echoes, phases, and a copy that it has realigned itself. Poses come
from the unaligned magnitude of the first echo, and the others are named as left out.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.isotopes import DAY_S
from petlens.core.volume import Volume
from petlens.io.images import dicom_images, mr_timing
from petlens.io.images.dicom_slices import component_of
from petlens.io.images.nifti import open_image, voxels_of
from petlens.io.images.sidecars import read_sidecar, with_sidecar
from petlens.io.text import PathLike

PARTS = {"phase": "phase", "real": "real", "imag": "imaginary"}  # of BIDS names
REALIGNED = re.compile(r"\bMOCO(SERIES)?\b|_DESC-PREPROC_")
NEGATIVE_SHARE = 0.2  # interpolation leaves a few voxels of a magnitude below zero; half of a phase image's are
SAME_ACQUISITION_S = 0.5  # the echoes of one excitation are stamped this close together, or closer


@dataclass(frozen=True, eq=False)
class MrSeries:
    """`onset_s` counts from the start of the series, at the local time of day `clock_s`, if that is known.

    `unfit` says what the series is, if it is of a kind that cannot give poses.
    """

    volumes: list[Volume]
    onset_s: Array
    duration_s: Array
    clock_s: float | None
    files: list[Path]
    echo_ms: float = 0.0
    unfit: str | None = None
    notes: list[str] = field(default_factory=list)


def _unfit(component: str, description: str, first: Volume) -> str | None:
    if component != "magnitude":
        return f"a {component} image, not a magnitude"
    if (first.data < -0.05 * np.abs(first.data).max()).mean() > NEGATIVE_SHARE:
        return "a phase or difference image, not a magnitude"
    return "already realigned" if REALIGNED.search(description.upper()) else None


def _echo_ms(sidecar: dict[str, Any], path: Path) -> float:
    """Where no time is recorded, the echo's number stands in for it."""
    if isinstance(echo_s := sidecar.get("EchoTime"), int | float):
        return 1000 * echo_s
    return float(match[1]) if (match := re.search(r"_(?:echo-|e)(\d{1,3})[_.]", path.name)) else 0.0


def _read_nifti(path: Path, tr_s: float | None) -> MrSeries:
    image, grid = open_image(path)
    if math.prod(image.shape) > limits.SERIES_VOXELS:
        raise InputError(f"{path} holds more than the {limits.SERIES_VOXELS:,} voxels allowed")
    if sum(size > 1 for size in image.shape[3:]) > 1:
        raise InputError(f"{path} has a fifth axis, such as echoes: give one echo's magnitude as a 4-D image")
    files, sidecar = with_sidecar(path), read_sidecar(path)
    timing = mr_timing.volume_times(image, sidecar, math.prod(image.shape[3:]), tr_s, files[-1])
    stack = np.moveaxis(np.nan_to_num(voxels_of(image, path), copy=False).reshape(*grid.shape, -1), 3, 0)
    volumes = [Volume(data, grid.affine) for data in stack]
    named = [part for word, part in PARTS.items() if f"_part-{word}_" in path.name]
    component = "phase" if sidecar.get("Units") == "rad" else component_of(named or sidecar.get("ImageType"))
    unfit = _unfit(component, f"{sidecar.get('ImageType')} {sidecar.get('SeriesDescription')} {path.name}", volumes[0])
    return MrSeries(volumes, *timing, mr_timing.clock_s(sidecar, files[-1]), files, _echo_ms(sidecar, path), unfit)


def _from_dicom(series: dicom_images.DicomSeries, files: list[Path], tr_s: float | None) -> MrSeries:
    clock_s = np.array(series.clock_s)
    onset_s = (clock_s - clock_s[0]) % DAY_S
    stamped = len(onset_s) > 1 and (np.diff(onset_s) > 0).all()
    if not (stamped or tr_s) and series.three_d and len(onset_s) > 1:
        raise mr_timing.segmented(files[0].parent)
    length_s = tr_s or (np.diff(onset_s).min() if stamped else series.tr_s)
    if not length_s:
        raise InputError(f"the time per volume of {files[0].parent} is not recorded: give it in seconds with `tr_s`")
    onset_s = onset_s if stamped else np.arange(len(onset_s)) * length_s
    start_s = None if np.isnan(clock_s[0]) else float(clock_s[0])
    unfit = _unfit(series.component, series.description, series.volumes[0])
    return MrSeries(series.volumes, onset_s, np.full(len(onset_s), length_s), start_s, files, series.echo_ms, unfit)


def _read(path: Path, tr_s: float | None) -> list[MrSeries]:
    if not (path.is_dir() or dicom_images.dicom_files(path)):
        return [_read_nifti(path, tr_s)]
    if not (groups := dicom_images.series_at(path)):
        raise InputError(f"{path} holds no DICOM images")
    if not (found := [_from_dicom(each, files, tr_s) for files in groups for each in dicom_images.read_series(files)]):
        raise InputError(f"{path} holds only localizer images")
    return found


def _is_later_echo(part: MrSeries, other: MrSeries) -> bool:
    together = abs((part.clock_s or 0) - (other.clock_s or 0)) < SAME_ACQUISITION_S
    return together and len(part.volumes) == len(other.volumes) and part.echo_ms > other.echo_ms


def _joined(parts: list[MrSeries]) -> MrSeries:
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


def read_mr(paths: Sequence[PathLike], tr_s: float | None = None) -> MrSeries:
    """Several series as one, in the order in which they were acquired."""
    if tr_s is not None:
        check_range("tr_s", tr_s, *mr_timing.VOLUME_S)
    parts = [part for path in paths for part in _read(Path(path), tr_s)]
    if not (fit := [part for part in parts if part.unfit is None]):
        raise InputError(
            f"{parts[0].files[0]} is {parts[0].unfit}, so it cannot give poses: give the magnitude series as it "
            "was acquired"
        )
    used = [part for part in fit if not any(_is_later_echo(part, other) for other in fit)]
    left_out = Counter(part.unfit or "a later echo" for part in parts if part not in used)
    notes = [f"{count} of the MR series gave no poses, being {why}." for why, count in left_out.items()]
    return replace(used[0] if len(used) == 1 else _joined(used), notes=notes)
