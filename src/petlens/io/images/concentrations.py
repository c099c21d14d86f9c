"""Another program's PET image, in Bq/mL at the start of the scan."""

import numpy as np
import pydicom
from pydicom.misc import is_dicom

from petlens.core.errors import InputError
from petlens.core.scan import Acquisition
from petlens.core.volume import Volume
from petlens.io.images.dicom_images import reading
from petlens.io.images.sidecars import read_sidecar
from petlens.io.images.volumes import Image, as_activity

BQ_PER_ML = {"": 1.0, "bqml": 1.0, "bq/ml": 1.0, "bq/cc": 1.0, "kbq/ml": 1e3, "kbq/cc": 1e3, "mbq/ml": 1e6}


def _stated(image: Image, acquisition: Acquisition) -> tuple[str, float | None, bool]:
    """The unit; the scan time that decay is corrected to, or None if it is unknown; and whether it is corrected."""
    if image.files and is_dicom(image.files[0]):
        with reading(image.files[0]):
            tags = pydicom.dcmread(image.files[0], stop_before_pixels=True)
            unit, decay = str(tags.get("Units", "")), str(tags.get("DecayCorrection", "START"))
            if "ATTN" not in tags.get("CorrectedImage", ["ATTN"]):
                raise InputError(f"{image.name} is not corrected for attenuation")
        return unit, acquisition.injection_s if decay == "ADMIN" else 0.0, decay != "NONE"
    sidecar = read_sidecar(image.files[0]) if image.files else {}
    times_s = [sidecar.get(key, 0) for key in ("ImageDecayCorrectionTime", "ScanStart")]
    known = all(type(each) in (int, float) and abs(each) < 1e6 for each in times_s)
    return image.unit, times_s[0] - times_s[1] if known else None, sidecar.get("ImageDecayCorrected") is not False


def as_concentration(image: Image, acquisition: Acquisition) -> Volume:
    """An image that does not say is taken to be in Bq/mL, and corrected for decay to the start."""
    unit, corrected_to_s, corrected = _stated(image, acquisition)
    if (factor := BQ_PER_ML.get(unit.lower().replace(" ", ""))) is None:
        raise InputError(f"{image.name} is in {unit[:20]!r}, and must be in Bq/mL")
    if not corrected:
        raise InputError(f"{image.name} is not corrected for decay")
    if corrected_to_s is None:
        raise InputError(
            f"{image.name} is corrected for decay to a time that the scan does not place: give `injection_s`"
        )
    decayed = 2 ** np.clip(corrected_to_s / (acquisition.half_life_s or np.inf), -30, 30)
    return (volume := as_activity(image)[0]).holding(volume.data * np.float32(factor * decayed))
