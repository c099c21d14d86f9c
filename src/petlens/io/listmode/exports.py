"""The containers that an mMR exports list mode and norms in. Each holds an Interfile header and a binary payload:

- a header file with its data file;
- DICOM, with the payload inside or in a `.bf` of the same name;
- `.ptd`: the payload, then a DICOM file.

A `.dcm` that comes with a `.bf` still holds a short stub where the payload would be, so the `.bf` always comes first.
Nothing but the header, the payload and the patient's weight is taken from DICOM.
"""

import io
from pathlib import Path
from typing import Any

from petlens.core import limits
from petlens.core.errors import InputError
from petlens.io.interfile import Header, header_of, is_interfile
from petlens.io.listmode.mmr import Payload
from petlens.io.text import existing_file

PREAMBLE = bytes(128) + b"DICM"
HEADER_TAGS, PAYLOAD_TAG = (0x00291010, 0x00291110), 0x7FE11010
STUB_BYTES = 10_240
TAIL_BYTES = 1 << 20


def _is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(PREAMBLE))[128:] == b"DICM"


def _siblings(path: Path, *suffixes: str) -> list[Path]:
    names = {(stem + suffix).lower() for stem in (path.stem, path.name) for suffix in suffixes}
    return [
        other
        for other in sorted(path.parent.iterdir())
        if other.name.lower() in names and other != path and other.is_file()
    ]


def _dicom(path: Path, source: Any) -> tuple[Header | None, Payload | None]:
    import pydicom

    from petlens.io.images.dicom_images import reading

    with reading(path):
        dataset = pydicom.dcmread(
            source, defer_size=limits.HEADER_BYTES, specific_tags=[*HEADER_TAGS, PAYLOAD_TAG, "PatientWeight"]
        )
        found: list[Any] = [dataset.get_item(tag, keep_deferred=True) for tag in (*HEADER_TAGS, PAYLOAD_TAG)]
        texts = [item.value for item in found[:2] if item is not None and isinstance(item.value, bytes)]
        texts = [text for text in texts if b"interfile" in text[:512].lower() and not text.startswith(b"SV10")]
        payload = None
        if found[2] is not None and getattr(found[2], "length", None):
            payload = Payload(
                path, found[2].value_tell, min(found[2].length, path.stat().st_size - found[2].value_tell)
            )
        weight_kg = dataset.get("PatientWeight")
    header = Header.parse(path, texts[0]) if texts else None
    if header is not None and isinstance(weight_kg, float):
        header = header.saying("patient weight (kg)", float(weight_kg))
    return header, payload


def _ptd(path: Path) -> tuple[Header | None, Payload | None]:
    with path.open("rb") as file:
        start = file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        tail = file.read()
    if (place := tail.rfind(PREAMBLE)) < 0:
        return None, None
    return _dicom(path, io.BytesIO(tail[place:]))[0], Payload(path, 0, start + place)


def find_export(path: Path) -> tuple[Header | None, Payload | None]:
    """What a file holds by itself. The payload is None where it lies in another file."""
    if is_interfile(path) and not _is_dicom(path):
        return Header.read(path), None
    return _dicom(path, path) if _is_dicom(path) else _ptd(path)


def open_header(path: Path) -> Header:
    """The header for whichever file of an export the user has."""
    if (header := find_export(existing_file(path))[0]) is not None:
        return header
    if _is_dicom(path):
        raise InputError(f"{path} is DICOM, but not an mMR's list mode or norm")
    for sibling in _siblings(path, ".dcm", ".ima", "") if path.suffix.lower() == ".bf" else []:
        header = header or find_export(sibling)[0]
    if (header := header or header_of(path)) is None:
        beside = path.stem + ".dcm" if path.suffix.lower() == ".bf" else path.name + ".hdr"
        raise InputError(
            f"{path} is not a list-mode or norm file that petlens knows, and no header ({beside}) is beside it"
        )
    return header


def _whole(data: Path, offset: int = 0) -> Payload:
    return Payload(data, offset, existing_file(data).stat().st_size - offset)


def payload_of(header: Header, given: Path) -> Payload:
    """The payload that goes with a header. `given` is the file of the export that the user named."""
    path, inside = header.path, find_export(header.path)[1]
    if not _is_dicom(path):
        return inside or _whole(header.data_file() if given == path else given, header.data_offset())
    beside = _siblings(path, ".bf") if given == path else [given]
    if len(beside) > 1:
        raise InputError(f"{beside[0].name} and {beside[1].name} could each hold the data of {path}: give one of them")
    if inside is not None and inside.size == STUB_BYTES:
        inside = None
    if not beside:
        if inside is None:
            raise InputError(f"the data of {path} are missing: looked for {path.stem}.bf beside it")
        return inside
    payload = _whole(beside[0])
    if inside is not None and inside.size > payload.size:
        raise InputError(
            f"{path} holds more data than the {beside[0].name} beside it: move the one that does not belong"
        )
    return payload
