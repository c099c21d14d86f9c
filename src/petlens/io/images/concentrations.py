"""Another program's PET image, in Bq/mL at the start of the scan."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pydicom

from petlens.core.errors import InputError
from petlens.core.isotopes import DAY_S
from petlens.core.scan import Acquisition
from petlens.core.volume import Volume
from petlens.io.images import mr_timing
from petlens.io.images.dicom_images import reading
from petlens.io.images.sidecars import read_sidecar
from petlens.io.images.volumes import Image, as_activity

BQ_PER_ML = {"": 1.0, "bqml": 1.0, "bq/ml": 1.0, "bq/cc": 1.0, "kbq/ml": 1e3, "kbq/cc": 1e3, "mbq/ml": 1e6}
CLOCKS_AGREE_S = 20.0  # in which even C-11 decays by only 1%


def _series_start_s(image: Image, tags: Mapping[str, Any], acquisition: Acquisition, start_s: float) -> float:
    """The scan time that DICOM's START means. An image of a later window may count from either start."""
    if start_s < CLOCKS_AGREE_S:
        return 0.0
    clock_s = mr_timing.clock_s({"AcquisitionTime": tags.get("SeriesTime")}, image.files[0])
    if clock_s is not None and acquisition.clock_s is not None:
        series_s = (clock_s - acquisition.clock_s + DAY_S / 2) % DAY_S - DAY_S / 2
        if -CLOCKS_AGREE_S < series_s < start_s + CLOCKS_AGREE_S:
            return series_s
    raise InputError(
        "the image is corrected for decay to the start of its series, and the clocks do not say when that was in the "
        "scan: use an image from the scan's start, or NIfTI with ImageDecayCorrectionTime in its sidecar"
    )


def _corrected_to_s(image: Image, tags: Mapping[str, Any], acquisition: Acquisition, start_s: float) -> float:
    """The scan time that decay is corrected to. `tags` are DICOM's or a sidecar's, where dcm2niix keeps their names."""
    decay = str(tags.get("DecayCorrection", "")).upper()
    if decay == "NONE" or tags.get("ImageDecayCorrected") is False:
        raise InputError(f"{image.name} is not corrected for decay")
    if decay == "START" and "ImageDecayCorrectionTime" not in tags:
        return _series_start_s(image, tags, acquisition, start_s)
    if decay == "ADMIN" and "ImageDecayCorrectionTime" not in tags:
        if acquisition.injection_s is None:
            raise InputError(f"{image.name} is corrected for decay to the injection: give its time with `injection_s`")
        return acquisition.injection_s
    times_s = [tags.get(key, 0) for key in ("ImageDecayCorrectionTime", "ScanStart")]
    if not all(type(each) in (int, float) and abs(each) < 1e6 for each in times_s):
        raise InputError(f"the sidecar of {image.name} must give ImageDecayCorrectionTime and ScanStart in seconds")
    return float(times_s[0] - times_s[1])


def as_concentration(image: Image, acquisition: Acquisition, start_s: float = 0.0) -> Volume:
    """For an image of the scan from `start_s` on. One that does not say is in Bq/mL, and corrected to time 0."""
    if image.is_dicom:
        with reading(image.files[0]):
            header = pydicom.dcmread(image.files[0], stop_before_pixels=True)
            tags = {key: str(header.get(key, "")) for key in ("Units", "DecayCorrection", "SeriesTime")}
            if "ATTN" not in header.get("CorrectedImage", ["ATTN"]):
                raise InputError(f"{image.name} is not corrected for attenuation")
    else:
        tags = (read_sidecar(image.files[0]) if image.files else {}) | {"Units": image.unit}
    if (factor := BQ_PER_ML.get(tags["Units"].lower().replace(" ", ""))) is None:
        raise InputError(f"{image.name} is in {tags['Units'][:20]!r}, and must be in Bq/mL")
    corrected_to_s = _corrected_to_s(image, tags, acquisition, start_s)
    decayed = 2 ** np.clip(corrected_to_s / (acquisition.half_life_s or np.inf), -30, 30)
    return (volume := as_activity(image)[0]).holding(volume.data * np.float32(factor * decayed))
