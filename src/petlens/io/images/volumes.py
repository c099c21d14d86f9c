"""An image from any format, and the checks that make it labels, activity or attenuation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.scan import Acquisition
from petlens.core.volume import WATER_PER_CM, Volume
from petlens.io.images import dicom_images
from petlens.io.images.interfile_image import read_interfile_image
from petlens.io.images.nifti import read_nifti
from petlens.io.images.sidecars import read_sidecar, with_sidecar
from petlens.io.interfile import Header, is_interfile
from petlens.io.text import PathLike, existing_file

PER_CM = {"1/cm": 1.0, "cm-1": 1.0, "1/mm": 10.0, "mm-1": 10.0, "1/m": 0.01, "m-1": 0.01, "1e-4/cm": 1e-4}
# Carney et al. 2006. By tube voltage in kV: the Hounsfield number at which bone begins, and 1/cm per unit above it.
BONE = {
    80: (50, 3.64e-5),
    100: (52, 4.43e-5),
    110: (43, 4.92e-5),
    120: (47, 5.1e-5),
    130: (37, 5.51e-5),
    140: (30, 5.64e-5),
}
USUAL_KV = 120.0
NEGATIVE_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Image:
    """`unit` is what the file says of its values, if anything, and `tube_kv` of a CT's voltage."""

    volume: Volume
    name: str
    files: list[Path]
    unit: str = ""
    tube_kv: object = None

    @property
    def is_dicom(self) -> bool:
        return bool(self.files and dicom_images.dicom_files(self.files[0]))


def read_image(source: PathLike, acquisition: Acquisition | None = None, dynamic: bool = False) -> Image:
    """NIfTI, FreeSurfer, Interfile or DICOM, by its folder or any one of its files.

    The scan's `acquisition` gives the bed and the orientation. A `dynamic` image may have a fourth axis, of frames.
    """
    path, acquisition = Path(source), acquisition or Acquisition()
    if path.is_dir() or dicom_images.dicom_files(existing_file(path)):
        if len(groups := dicom_images.series_at(path)) != 1:
            raise InputError(
                f"{path} holds {len(groups)} DICOM image series where one is needed: name a file of that one"
            )
        return read_dicom_image(groups[0], acquisition, dynamic)
    if is_interfile(path):
        header = Header.read(path)
        volume, unit = read_interfile_image(header, acquisition.orientation), header.text("quantification units")
        return Image(volume, str(path), [path, header.data_file()], unit)
    sidecar = read_sidecar(path)
    return Image(
        read_nifti(path, dynamic), str(path), with_sidecar(path), str(sidecar.get("Units", "")), sidecar.get("KVP")
    )


def read_dicom_image(files: list[Path], acquisition: Acquisition, dynamic: bool = False) -> Image:
    found, name = dicom_images.read_series(files), str(files[0].parent)
    if (count := sum(len(series.volumes) for series in found)) != 1 and not (dynamic and len(found) == 1):
        raise InputError(f"{name} holds {count} volumes, as frames or echoes, where one is needed")
    (series,) = found
    to_scanner = acquisition.from_dicom(mr=series.description.startswith("MR"))
    if "PETLENS" in series.description and series.description.startswith("PT"):  # ours is about the isocentre already
        to_scanner = np.eye(4)
    unit = "HU" if series.description.startswith("CT") else "1e-4/cm" if is_mumap(series.description) else ""
    volume = series.volumes[0].moved(to_scanner)
    if count > 1:
        volume = volume.holding(np.stack([each.data for each in series.volumes], -1))
    return Image(volume, name, files, unit, series.tube_kv)


def is_mumap(description: str) -> bool:
    return any(word in description.replace("_", "").replace("-", "") for word in ("UMAP", "MUMAP"))


def as_labels(image: Image) -> Volume:
    data = image.volume.data
    if data.dtype.kind == "f":
        data = np.nan_to_num(data, posinf=0.5, neginf=0.5)
        if np.abs(data - np.round(data)).max() > 1e-3:
            raise InputError(f"{image.name} is not a label image: its values are not whole numbers")
        data = np.round(data)
    if data.min() < 0 or float(data.max()) >= 2**31:
        raise InputError(f"{image.name} has labels outside 0 to {2**31 - 1:,}")
    return image.volume.holding(data.astype(np.int32))


def as_activity(image: Image) -> tuple[Volume, int]:
    """The activity, and how many voxels were NaN or negative and now hold none."""
    data = image.volume.data.astype(np.float32)
    unusable = ~(np.isfinite(data) & (data >= 0))
    negative = -np.nansum(data[unusable & np.isfinite(data)], dtype=float)
    data[unusable] = 0
    if not data.max() > 0:
        raise InputError(f"{image.name} holds no activity")
    if negative > NEGATIVE_SHARE * data.sum(dtype=float):
        raise InputError(f"{image.name} is not an image of activity: much of it is negative")
    return image.volume.holding(data), int(unusable.sum())


def as_anatomy(image: Image) -> Volume:
    """An MR image on any scale, with the air at 0."""
    data = np.nan_to_num(image.volume.data.astype(np.float32), posinf=0, neginf=0)
    data = (data - min(float(np.percentile(data[::2, ::2, ::2], 10)), 0.0)).clip(0)
    if not data.max() > data.min():
        raise InputError(f"{image.name} is blank")
    return image.volume.holding(data)


def _from_hounsfield(data: Array, image: Image) -> Array:
    tube_kv = image.tube_kv or USUAL_KV
    if not isinstance(tube_kv, int | float) or not min(BONE) <= tube_kv <= max(BONE):
        raise InputError(f"{image.name}: a CT can be converted only if its KVP is from {min(BONE)} to {max(BONE)}")
    knee, slope = (np.interp(tube_kv, list(BONE), column) for column in zip(*BONE.values()))
    per_cm = WATER_PER_CM * (1 + np.minimum(data, knee) / 1000) + slope * np.maximum(data - knee, 0)
    return np.where(data > -900, per_cm, 0)


def _likely_unit(lowest: float, typical: float, least_per_cm: float) -> str:
    if lowest < -100:
        return "Hounsfield units"
    if 0.1 * least_per_cm <= typical < least_per_cm:
        return "1/mm"
    return "1/cm × 10,000" if 300 < typical < 5e4 else "another unit, if it is an attenuation map at all"


def as_attenuation(image: Image, tissue: bool = True) -> Volume:
    """In 1/cm. A map of `tissue` must be mostly like water; one of hardware need only be in range."""
    data = np.nan_to_num(image.volume.data.astype(np.float32), posinf=0, neginf=0)
    unit = image.unit.lower().replace("^", "").replace(" ", "")
    if unit == "hu":
        data = _from_hounsfield(data, image)
    data = (data * PER_CM.get(unit, 1.0)).astype(np.float32)
    if not data.max() > 0:
        raise InputError(f"{image.name} holds no attenuation")
    typical = float(np.median(data[data > 0.2 * np.percentile(data[data > 0], 99)]))
    low, high = (0.05, 0.2) if tissue else (0.02, 5.0)
    if data.min() < -100 or not low <= typical <= high:
        likely = _likely_unit(data.min(), typical, low)
        raise InputError(
            f"{image.name} has typical values of {typical:.3g}: it looks to be in {likely}, and must be in 1/cm"
        )
    return image.volume.holding(np.where(data > 1e-3, data, np.float32(0)))
