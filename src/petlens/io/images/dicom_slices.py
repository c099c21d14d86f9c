"""The slices in a DICOM file, whether it holds one, a Siemens mosaic, or the frames of an enhanced image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.valuerep import DT, TM

from petlens.core.compute import Array
from petlens.core.errors import InputError

COMPONENTS = {"P": "phase", "PHASE": "phase", "R": "real", "REAL": "real", "I": "imaginary", "IMAGINARY": "imaginary"}


@dataclass(frozen=True, eq=False)
class Slice:
    """`plane_mm` has three rows in LPS: the step down a column, the step along a row, and the first pixel's place.

    `order` sorts repeats of a slice in time, and `clock_s` is the local time of day, or NaN. `component` is magnitude,
    phase, real or imaginary.
    """

    pixels: Array
    plane_mm: Array
    order: tuple[int, ...]
    clock_s: float
    echo_ms: float
    component: str


def component_of(image_type: Any) -> str:
    """From the values of ImageType."""
    words = [str(word).upper() for word in image_type] if image_type and not isinstance(image_type, str) else []
    return next((COMPONENTS[word] for word in words if word in COMPONENTS), "magnitude")


def frame_tags(dataset: Any, frame: int = 0) -> dict[str, Any]:
    """What holds for one frame, by keyword: the file's tags, under its shared groups', under the frame's own."""
    groups = [
        *dataset.get("SharedFunctionalGroupsSequence", []),
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
    ]
    items = [
        item
        for group in groups
        for element in group
        if element.VR == "SQ" and element.keyword
        for item in element.value[:1]
    ]
    tags = {tag.keyword: tag.value for item in (dataset, *items) for tag in item if tag.keyword and tag.VR != "SQ"}
    return {keyword: value for keyword, value in tags.items() if value not in (None, "")}


def _clock_s(tags: dict[str, Any]) -> float:
    if text := tags.get("FrameAcquisitionDateTime"):
        time: Any = DT(text)
    elif text := tags.get("AcquisitionTime"):
        time = TM(text)
    elif text := tags.get("AcquisitionDateTime"):
        time = DT(text)
    else:
        return math.nan
    return float(time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6)


def _pixels(dataset: Any, path: Path) -> Array:
    syntax = dataset.file_meta.TransferSyntaxUID
    if dataset.get("SamplesPerPixel", 1) != 1:
        raise InputError(f"{path} is a colour picture, not a measured image: give the series that it was made from")
    try:
        return dataset.pixel_array
    except Exception:  # pydicom has no single error for pixels that it cannot decode
        if not syntax.is_transfer_syntax or syntax.is_compressed:
            raise InputError(
                f"the pixels of {path} are damaged, or compressed in a way that no installed decoder reads "
                f"({syntax.name if syntax.is_transfer_syntax else 'a private one'}): export them uncompressed"
            ) from None
        raise InputError(f"the pixels of {path} are missing or cut short: copy the file again") from None


def _plane_mm(tags: dict[str, Any], path: Path) -> Array:
    if lacking := [
        key for key in ("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing") if key not in tags
    ]:
        raise InputError(f"{path} has no {lacking[0]}, so its place is unknown: export the original series")
    along_row, down_column = np.array(tags["ImageOrientationPatient"], float).reshape(2, 3)
    row_mm, column_mm = map(float, tags["PixelSpacing"])
    return np.array([down_column * row_mm, along_row * column_mm, np.array(tags["ImagePositionPatient"], float)])


def _tiles(dataset: Any, path: Path) -> Iterator[tuple[Array, Array]]:
    """A mosaic's slices and their planes. Only Siemens' private header says how they lie, and nibabel reads that."""
    from nibabel.nicom.dicomwrappers import MosaicWrapper, wrapper_from_data

    if not isinstance(mosaic := wrapper_from_data(dataset), MosaicWrapper):
        raise InputError(
            f"{path} is a mosaic whose private Siemens header has been removed: export it with its private tags"
        )
    down_mm, along_mm, across_mm, corner_mm = mosaic.affine[:3].T
    for level, pixels in enumerate(np.moveaxis(mosaic.get_unscaled_data(), 2, 0)):
        yield pixels, np.array([down_mm, along_mm, corner_mm + level * across_mm])


def slices_in(dataset: Any, path: Path) -> Iterator[Slice]:
    stack = _pixels(dataset, path).reshape(-1, dataset.Rows, dataset.Columns)
    if len(stack) > max(len(dataset.get("PerFrameFunctionalGroupsSequence", [])), 1):
        raise InputError(f"{path} holds {len(stack)} frames but not the place of each: convert it to NIfTI")
    for frame, pixels in enumerate(stack):
        tags = frame_tags(dataset, frame)
        numbers = (int(tags.get(key, 0)) for key in ("AcquisitionNumber", "TemporalPositionIndex", "InstanceNumber"))
        facts = (
            (*numbers, frame),
            _clock_s(tags),
            float(tags.get("EffectiveEchoTime", tags.get("EchoTime", 0))),
            component_of([tags["ComplexImageComponent"]] if "ComplexImageComponent" in tags else tags.get("ImageType")),
        )
        slope, intercept = float(tags.get("RescaleSlope") or 1), float(tags.get("RescaleIntercept", 0))
        tiles = _tiles(dataset, path) if "MOSAIC" in tags.get("ImageType", ()) else [(pixels, _plane_mm(tags, path))]
        for values, plane_mm in tiles:
            yield Slice((values * slope + intercept).astype(np.float32), plane_mm, *facts)
