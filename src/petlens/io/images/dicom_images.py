"""DICOM images: a slice per file, Siemens mosaics or enhanced multi-frame. Only geometry, time and pixels are used."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom.misc import is_dicom

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import LPS, Grid, Volume
from petlens.io.images.dicom_slices import Slice, frame_tags, slices_in
from petlens.io.images.nifti import check_grid

EVEN_MM = 0.1  # positions are written with few decimals
THINNEST_MM, THICKEST_MM = 1.0, 12.0  # of the slices that an uneven stack is resampled to, and made of


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """`clock_s` is the local time of day at which each volume began, NaN where the files do not say."""

    volumes: list[Volume]
    clock_s: list[float]
    description: str
    component: str
    echo_ms: float
    tr_s: float | None
    tube_kv: float | None
    three_d: bool


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """pydicom's warnings and errors quote values, which may be the patient's, so none is passed on."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except (InputError, OSError):
            raise
        except Exception:
            raise InputError(f"{path} is damaged: its DICOM tags cannot be read") from None


def dicom_files(path: Path) -> list[Path]:
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and file.name != "DICOMDIR" and is_dicom(file)]


def group_series(path: Path) -> list[list[Path]]:
    """The image files under a folder, series by series."""
    groups, voxels = defaultdict(list), 0
    for file in dicom_files(path):
        with reading(file):
            dataset = pydicom.dcmread(file, specific_tags=["Rows", "Columns", "NumberOfFrames", "SeriesInstanceUID"])
            if len(dataset) == 0 and dataset.file_meta.TransferSyntaxUID.is_compressed:
                raise InputError(f"{file} is cut short: copy it again")
            if "Rows" in dataset:
                groups[dataset.get("SeriesInstanceUID")].append(file)
                voxels += dataset.Rows * dataset.Columns * int(dataset.get("NumberOfFrames") or 1)
        if voxels > limits.SERIES_VOXELS:
            raise InputError(f"{path} holds more than the {limits.SERIES_VOXELS:,} voxels allowed")
    return list(groups.values())


def description_of(file: Path) -> str:
    """Words that say what kind of image this is. They are matched against, and never shown."""
    with reading(file):
        dataset = pydicom.dcmread(file, stop_before_pixels=True)
        return " ".join(str(dataset.get(key, "")) for key in ("Modality", "ImageType", "SeriesDescription")).upper()


def series_at(path: Path) -> list[list[Path]]:
    """Every series under a folder, or the one that a file belongs to."""
    return group_series(path) if path.is_dir() else [files for files in group_series(path.parent) if path in files]


def read_series(files: list[Path]) -> list[DicomSeries]:
    """One for each echo and component in the files. A scout's picture that is saved along with them is passed over."""
    kinds: dict[tuple[str, float], list[Slice]] = defaultdict(list)
    for file in files:
        with reading(file):
            dataset = pydicom.dcmread(file)
            if "LOCALIZER" not in dataset.get("ImageType", ()):
                tags = frame_tags(dataset)
                facts = {
                    "tr_s": float(tags.get("RepetitionTime", 0)) / 1000 or None,
                    "tube_kv": float(tags.get("KVP", 0)) or None,
                    "three_d": tags.get("MRAcquisitionType") == "3D",
                }
                for each in slices_in(dataset, file):
                    kinds[each.component, each.echo_ms].append(each)
    description = description_of(files[0])
    return [
        DicomSeries(*_stacks(slices, files[0].parent), description, component, echo_ms, **facts)  # type: ignore[arg-type]
        for (component, echo_ms), slices in sorted(kinds.items())
    ]


def _stacks(slices: list[Slice], folder: Path) -> tuple[list[Volume], list[float]]:
    """The volumes that some slices form, and the time of day at which each began."""
    steps_mm = slices[0].plane_mm[:2]
    if any(
        not np.allclose(each.plane_mm[:2], steps_mm, atol=2e-3) or each.pixels.shape != slices[0].pixels.shape
        for each in slices
    ):
        raise InputError(
            f"the slices in {folder} are not parallel and of one size: keep one stack of them in the folder"
        )
    normal = np.cross(*steps_mm) / (np.linalg.norm(np.cross(*steps_mm)) + 1e-30)
    places = defaultdict(list)
    for each in sorted(slices, key=lambda each: each.order):
        places[round(float(np.nan_to_num(each.plane_mm[2] @ normal)) * 50 + 0.123)].append(each)
    repeats = [places[depth] for depth in sorted(places)]
    if len(repeats) < 2 or len({len(each) for each in repeats}) > 1:
        raise InputError(f"slices are missing from {folder}: its {len(slices)} do not form whole volumes")
    corners_mm = np.array([each[0].plane_mm[2] for each in repeats])
    levels = _even_levels(corners_mm @ normal, folder)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps_mm, (corners_mm[-1] - corners_mm[0]) / (len(levels) - 1), corners_mm[0]])
    check_grid(Grid((*slices[0].pixels.shape, len(levels)), LPS @ affine), folder)
    volumes = []
    for stack in zip(*repeats):
        data = np.stack([each.pixels for each in stack], -1)
        if not np.array_equal(levels, np.arange(len(stack))):
            data = data @ np.maximum(1 - np.abs(np.arange(len(stack))[:, None] - levels), 0).astype(np.float32)
        volumes.append(Volume(data, LPS @ affine))
    return volumes, [min(each.clock_s for each in stack) for stack in zip(*repeats)]


def _even_levels(depths_mm: Array, folder: Path) -> Array:
    """Evenly spaced places, as fractional numbers of the slices that lie at rising depths.

    A CT often has thin slices through the skull base and thick ones above. A step that stands out from both of its
    neighbours is something else: a slice that was lost.
    """
    steps_mm = np.diff(depths_mm)
    if np.ptp(steps_mm) <= EVEN_MM:
        return np.arange(len(depths_mm))
    holes = steps_mm > 1.5 * np.maximum(np.append(0, steps_mm[:-1]), np.append(steps_mm[1:], 0))
    if 0 < holes.sum() <= max(len(holes) / 5, 1) or steps_mm.max() > THICKEST_MM:
        raise InputError(f"slices are missing from {folder}: two neighbours are {steps_mm.max():.3g} mm apart")
    count = round(np.ptp(depths_mm) / max(steps_mm.min(), THINNEST_MM)) + 1
    return np.interp(np.linspace(depths_mm[0], depths_mm[-1], max(count, 2)), depths_mm, np.arange(len(depths_mm)))
