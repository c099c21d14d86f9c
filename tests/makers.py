"""Files as scanners and other programs write them."""

import io
import shutil

import nibabel as nib
import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

from petlens.core.volume import Volume

PATIENT = {"PatientName": "Zyxwell^Quentina", "PatientID": "ID77310419", "PatientBirthDate": "19470612"}
SECRETS = (b"Zyxwell", b"Quentina", b"77310419", b"19470612")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def words_of(header):
    return np.fromfile(header.with_suffix(""), "<u4")


def copy_of(folder, to, *edits):
    """The header of a copy of a simulated scan, after some (old, new) edits."""
    to.mkdir(parents=True, exist_ok=True)
    for name in ("scan.l", "scan.l.hdr"):
        shutil.copyfile(folder / name, to / name)
    for old, new in edits:
        edit(to / "scan.l.hdr", old, new)
    return to / "scan.l.hdr"


def dicom_bytes(**fields):
    dataset = Dataset()
    dataset.update({"SOPClassUID": MRImageStorage, "SOPInstanceUID": generate_uid(), **PATIENT})
    for key, value in fields.items():
        if key.startswith("x"):
            dataset.add_new(int(key[1:], 16), "OB", value + b"\0" * (len(value) % 2))
        else:
            setattr(dataset, key, value)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def write_container(kind, stem, header, payload):
    """Returns the file that a user would name."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    tags = {"x00291010": b"SV10\4\3\2\1", "x00291110": header} if kind == "second tag" else {"x00291010": header}
    if kind == "ptd":
        stem.with_suffix(".ptd").write_bytes(payload + dicom_bytes(**tags))
        return stem.with_suffix(".ptd")
    stem.with_suffix(".dcm").write_bytes(dicom_bytes(**tags, **({"x7FE11010": payload} if kind == "inside" else {})))
    if kind != "inside":
        stem.with_suffix(".bf").write_bytes(payload)
    return stem.with_suffix(".bf" if kind == "bf" else ".dcm")


def write_slices(folder, volumes, times=("120000",), series=None, **fields):
    """Axis-aligned RAS volumes as classic DICOM, in shuffled file order."""
    folder.mkdir(parents=True)
    series, number = series or generate_uid(), 0
    for volume, time in zip(volumes, times):
        for level in range(volume.data.shape[2]):
            last = np.array(volume.data.shape) - 1
            corner = volume.grid.to_mm(np.array([[*last[:2], level]]))[0] * (-1, -1, 1)
            pixels, number = np.round(volume.data[::-1, ::-1, level].T).clip(0).astype("<u2"), number + 1
            content = dicom_bytes(
                SeriesInstanceUID=series,
                InstanceNumber=number,
                AcquisitionTime=time,
                Rows=pixels.shape[0],
                Columns=pixels.shape[1],
                PixelSpacing=volume.grid.voxel_mm[1::-1].tolist(),
                ImagePositionPatient=corner.tolist(),
                ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
                SamplesPerPixel=1,
                PhotometricInterpretation="MONOCHROME2",
                BitsAllocated=16,
                BitsStored=16,
                HighBit=15,
                PixelRepresentation=0,
                PixelData=pixels.tobytes(),
                **{"Modality": "MR", **fields},
            )
            (folder / f"{number * 7919 % 100003}.IMA").write_bytes(content)
    return folder


def restored(volume, codes):
    """The same image, stored along other axes."""
    image = nib.Nifti1Image(volume.data, volume.affine)
    turn = nib.orientations.ornt_transform(nib.io_orientation(volume.affine), nib.orientations.axcodes2ornt(codes))
    image = image.as_reoriented(turn)
    return Volume(np.ascontiguousarray(image.dataobj), image.affine)
