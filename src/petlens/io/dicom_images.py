"""DICOM images: a slice per file, Siemens mosaics or enhanced multi-frame. Only geometry, time and pixels are used."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.misc import is_dicom
from pydicom.valuerep import DT, TM

from petlens.core import limits
from petlens.core.errors import InputError
from petlens.core.volume import LPS, Volume
from petlens.io.nifti import check_grid


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """`clock_s` is the local time of day at which each volume began, NaN where the files do not say."""

    volumes: list[Volume]
    clock_s: list[float]
    tr_s: float | None
    description: str
    tube_kv: float | None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """pydicom's warnings and errors quote values, which may be the patient's, so none is passed on."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except (InputError, OSError):
            raise
        except Exception:
            raise InputError(f"{path} is damaged, or DICOM of a kind that petlens cannot read") from None


def dicom_files(path: Path) -> list[Path]:
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and file.name != "DICOMDIR" and is_dicom(file)]


def group_series(path: Path) -> list[list[Path]]:
    """The image files under a folder, series by series."""
    groups, voxels = defaultdict(list), 0
    for file in dicom_files(path):
        with reading(file):
            dataset = pydicom.dcmread(file, specific_tags=["Rows", "Columns", "NumberOfFrames", "SeriesInstanceUID"])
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


def _clock_s(dataset: Any) -> float:
    if text := dataset.get("AcquisitionTime"):
        time: Any = TM(text)
    elif text := dataset.get("AcquisitionDateTime"):
        time = DT(text)
    else:
        return math.nan
    return float(time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6)


def read_series(files: list[Path]) -> DicomSeries:
    with reading(files[0].parent):
        datasets = [pydicom.dcmread(file) for file in files]
        datasets.sort(key=lambda each: (int(each.get("AcquisitionNumber") or 0), int(each.get("InstanceNumber") or 0)))
        first = datasets[0]
        if "MOSAIC" in first.get("ImageType", ()) or "PerFrameFunctionalGroupsSequence" in first:
            timed = [pair for dataset in datasets for pair in _whole_volumes(dataset)]
        else:
            timed = _stacks(datasets, files[0].parent)
        tr_s = float(first.RepetitionTime) / 1000 if first.get("RepetitionTime") else None
        tube_kv = float(first.KVP) if first.get("KVP") else None
    for volume, _ in timed:
        check_grid(volume.grid, files[0].parent)
    volumes, clocks_s = map(list, zip(*timed))
    return DicomSeries(volumes, clocks_s, tr_s, description_of(files[0]), tube_kv)


def _whole_volumes(dataset: Any) -> list[tuple[Volume, float]]:
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    wrapper = wrapper_from_data(dataset)
    data = wrapper.get_data().astype(np.float32)
    stack = np.moveaxis(data.reshape(*data.shape[:3], -1), 3, 0)
    return [(Volume(each, LPS @ wrapper.affine), _clock_s(dataset)) for each in stack]


def _stacks(datasets: list[Any], folder: Path) -> list[tuple[Volume, float]]:
    along_row, down_column = np.array(datasets[0].ImageOrientationPatient, float).reshape(2, 3)
    places = defaultdict(list)
    for dataset in datasets:
        if not np.allclose(np.array(dataset.ImageOrientationPatient, float), [*along_row, *down_column], atol=1e-3):
            raise InputError(f"the slices in {folder} are not parallel")
        depth_mm = np.array(dataset.ImagePositionPatient, float) @ np.cross(along_row, down_column)
        places[round(depth_mm * 50 + 0.123)].append(dataset)
    slices = [places[depth] for depth in sorted(places)]
    steps_mm = np.diff([np.array(repeats[0].ImagePositionPatient, float) for repeats in slices], axis=0)
    if len(slices) < 2 or len({len(repeats) for repeats in slices}) > 1 or np.ptp(steps_mm, axis=0).max() > 0.1:
        raise InputError(f"slices are missing from {folder}: its {len(datasets)} files do not form whole volumes")
    row_mm, column_mm = map(float, datasets[0].PixelSpacing)
    affine = np.eye(4)
    corner_mm = np.array(slices[0][0].ImagePositionPatient, float)
    affine[:3] = np.column_stack([down_column * row_mm, along_row * column_mm, steps_mm.mean(0), corner_mm])
    return [
        (Volume(np.stack([_pixels(each) for each in stack], -1), LPS @ affine), min(map(_clock_s, stack)))
        for stack in zip(*slices)
    ]


def _pixels(dataset: Any) -> Any:
    slope, intercept = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
    return (dataset.pixel_array * slope + intercept).astype(np.float32)
