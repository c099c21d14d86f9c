"""Images as a DICOM PET series, a slice per file. Patient fields are left empty, and every identifier is new."""

from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, PositronEmissionTomographyImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from petlens.core.compute import Array
from petlens.core.volume import LPS_SIGNS, Volume

EMPTY = (
    "PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber "
    "ReferringPhysicianName PositionReferenceIndicator AcquisitionDate AcquisitionTime CollimatorType"
)
EMPTY_LISTS = (
    "RadiopharmaceuticalInformationSequence PatientOrientationCodeSequence PatientGantryRelationshipCodeSequence"
)


def _decimals(*values: float) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def write_dicom(folder: Path, image: Volume, windows_s: Array, corrections: list[str], becquerels: bool) -> None:
    """`image` has cubic voxels along the RAS axes, and a fourth axis if there are several windows."""
    frames = np.moveaxis(image.data.reshape(*image.data.shape[:3], -1), 3, 0)
    columns, rows, slices = image.grid.shape
    shared = {
        **dict.fromkeys(EMPTY.split(), ""),
        **{name: [] for name in EMPTY_LISTS.split()},
        **{name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        "SOPClassUID": PositronEmissionTomographyImageStorage,
        "Modality": "PT",
        "Manufacturer": "petlens",
        "SeriesDescription": "petlens" if "ATTN" in corrections else "petlens not attenuation-corrected",
        "SeriesNumber": 1,
        "SeriesDate": "19000101",
        "SeriesTime": "000000",
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "SeriesType": ["DYNAMIC" if len(frames) > 1 else "STATIC", "IMAGE"],
        "Units": "BQML" if becquerels else "PROPCPS",
        "CountsSource": "EMISSION",
        "CorrectedImage": corrections,
        "DecayCorrection": "START" if "DECY" in corrections else "NONE",
        "NumberOfSlices": slices,
        **({"NumberOfTimeSlices": len(frames)} if len(frames) > 1 else {}),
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
    folder.mkdir()
    for frame, (data, (start_s, stop_s)) in enumerate(zip(frames, windows_s)):
        for level in range(slices):
            number, slope = frame * slices + level + 1, float(data[..., level].max()) / 65535 or 1.0
            dataset = Dataset()
            dataset.update(shared)
            dataset.SOPInstanceUID = generate_uid()
            dataset.InstanceNumber = dataset.ImageIndex = number
            corner_mm = image.grid.to_mm(np.array([[columns - 1, rows - 1, level]]))[0]
            dataset.ImagePositionPatient = _decimals(*corner_mm * LPS_SIGNS)
            dataset.FrameReferenceTime = _decimals(500 * (start_s + stop_s))
            dataset.ActualFrameDuration = round(1000 * (stop_s - start_s))
            dataset.RescaleSlope = _decimals(slope)
            dataset.PixelData = np.round(data[::-1, ::-1, level].T / slope).clip(0, 65535).astype("<u2").tobytes()
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            dataset.save_as(folder / f"{number:05d}.dcm", enforce_file_format=True)
