"""Images as a DICOM PET series, a slice per file. No field identifies the patient, and every identifier is new."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, PositronEmissionTomographyImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from petlens.core import isotopes
from petlens.core.volume import LPS_SIGNS, Volume

# The real date could identify the patient. From noon, a scan and its injection stay within the one day that viewers
# assume when they compute SUV.
START = datetime(1900, 1, 1, 12)
EMPTY = (
    "PatientName PatientID PatientBirthDate PatientSex StudyID AccessionNumber ReferringPhysicianName "
    "PositionReferenceIndicator CollimatorType"
)
EMPTY_LISTS = "PatientOrientationCodeSequence PatientGantryRelationshipCodeSequence"


def _decimals(*values: float) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _dataset(fields: Mapping[str, Any]) -> Dataset:
    dataset = Dataset()
    dataset.update(dict(fields))
    return dataset


def _moment(name: str, seconds: float) -> dict[str, str]:
    moment = START + timedelta(seconds=seconds)
    return {f"{name}Date": f"{moment:%Y%m%d}", f"{name}Time": f"{moment:%H%M%S.%f}"}


def _tracer(sidecar: Mapping[str, Any]) -> Dataset:
    """What a viewer needs for SUV, as far as it is known."""
    isotope, half_life_s = isotopes.named(sidecar["TracerRadionuclide"]), sidecar.get("RadionuclideHalfLife")
    fields: dict[str, Any] = {"RadionuclideCodeSequence": []}
    if isotope is not None:
        meaning = f"^{str(isotope.name).partition('-')[2]}^{isotope.element}"
        scheme = "DCM" if isotope.code.startswith("1266") else "SCT"
        code = {"CodeValue": isotope.code, "CodingSchemeDesignator": scheme, "CodeMeaning": meaning}
        fields["RadionuclideCodeSequence"] = [_dataset(code)]
    fields |= {
        key: _decimals(sidecar[key])
        for key in ("RadionuclideHalfLife", "RadionuclidePositronFraction")
        if key in sidecar
    }
    if "InjectedRadioactivity" in sidecar and "InjectionStart" in sidecar:
        dose_bq, injection_s = sidecar["InjectedRadioactivity"] * isotopes.BQ_PER_MBQ, sidecar["InjectionStart"]
        if half_life_s and abs(injection_s) >= 12 * isotopes.HOUR_S:  # on another day: give what is left at the start
            dose_bq, injection_s = dose_bq * 2 ** float(np.clip(injection_s / half_life_s, -50, 50)), 0
        date, time = _moment("", float(np.clip(injection_s, -1e9, 1e9))).values()
        fields["RadionuclideTotalDose"] = _decimals(dose_bq)
        fields["RadiopharmaceuticalStartTime"], fields["RadiopharmaceuticalStartDateTime"] = time, date + time
    return _dataset(fields)


def _series(image: Volume, sidecar: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that all slices share."""
    corrections, frames = sidecar["CorrectedImage"], len(sidecar["FrameDuration"])
    columns, rows, slices = image.grid.shape
    return {
        **dict.fromkeys(EMPTY.split(), ""),
        **{name: [] for name in EMPTY_LISTS.split()},
        **{name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        **_moment("Study", 0),
        **_moment("Series", 0),
        **({"PatientWeight": _decimals(sidecar["BodyWeight"])} if "BodyWeight" in sidecar else {}),
        "RadiopharmaceuticalInformationSequence": [_tracer(sidecar)],
        "SOPClassUID": PositronEmissionTomographyImageStorage,
        "Modality": "PT",
        "Manufacturer": "petlens",
        "BodyPartExamined": "BRAIN",
        "SeriesDescription": "petlens" if "ATTN" in corrections else "petlens not attenuation-corrected",
        "SeriesNumber": 1,
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "SeriesType": ["DYNAMIC" if frames > 1 else "STATIC", "IMAGE"],
        "Units": "BQML" if sidecar["Units"] == "Bq/mL" else "PROPCPS",
        "CountsSource": "EMISSION",
        "CorrectedImage": corrections,
        "DecayCorrection": "START" if "DECY" in corrections else "NONE",
        "NumberOfSlices": slices,
        **({"NumberOfTimeSlices": frames} if frames > 1 else {}),
        "Rows": rows,
        "Columns": columns,
        "PixelSpacing": _decimals(*image.grid.voxel_mm[1::-1]),
        "SliceThickness": _decimals(image.grid.voxel_mm[2]),
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "RescaleIntercept": 0,
    }


def _timing(start_s: float, duration_s: float, half_life_s: float | None) -> dict[str, Any]:
    """A frame's times. Its reference time is that at which the decaying activity has its mean value."""
    fields: dict[str, Any] = {**_moment("Acquisition", start_s), "ActualFrameDuration": round(1000 * duration_s)}
    mean_s = duration_s / 2
    if half_life_s is not None:
        rate = np.log(2) / half_life_s
        mean_s = np.log(rate * duration_s / -np.expm1(-rate * duration_s)) / rate
        fields["DecayFactor"] = _decimals(np.exp(rate * (start_s + mean_s)))
    return fields | {"FrameReferenceTime": _decimals(1000 * (start_s + mean_s))}


def write_dicom(folder: Path, image: Volume, sidecar: Mapping[str, Any]) -> None:
    """`image` has cubic voxels along the RAS axes, and a fourth axis if its BIDS `sidecar` lists several frames."""
    frames = np.moveaxis(image.data.reshape(*image.data.shape[:3], -1), 3, 0)
    (columns, rows, slices), series = image.grid.shape, _series(image, sidecar)
    folder.mkdir()
    for frame, (data, *window_s) in enumerate(zip(frames, sidecar["FrameTimesStart"], sidecar["FrameDuration"])):
        shared = series | _timing(window_s[0], window_s[1], sidecar.get("RadionuclideHalfLife"))
        for level in range(slices):
            number, slope = frame * slices + level + 1, float(data[..., level].max()) / 65535 or 1.0
            dataset = _dataset(shared)
            dataset.SOPInstanceUID = generate_uid()
            dataset.InstanceNumber = dataset.ImageIndex = number
            corner_mm = image.grid.to_mm(np.array([[columns - 1, rows - 1, level]]))[0]
            dataset.ImagePositionPatient = _decimals(*corner_mm * LPS_SIGNS)
            dataset.RescaleSlope = _decimals(slope)
            dataset.PixelData = np.round(data[::-1, ::-1, level].T / slope).clip(0, 65535).astype("<u2").tobytes()
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            dataset.save_as(folder / f"{number:05d}.dcm", enforce_file_format=True)
