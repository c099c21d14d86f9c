"""The containers that an mMR exports list mode and norms in. Each holds an Interfile header and a binary payload:

- a header file with its data file;
- DICOM, with the payload inside or in a `.bf` of the same name;
- `.ptd`: the payload, then a DICOM file.

Nothing but the header and the payload is taken from DICOM.
"""

import io
from pathlib import Path
from typing import Any

from petlens.core import limits
from petlens.core.errors import InputError
from petlens.io.interfile import Header, header_of, is_interfile
from petlens.io.mmr import Payload
from petlens.io.text import existing_file

PREAMBLE = bytes(128) + b"DICM"
HEADER_TAGS, PAYLOAD_TAG = (0x00291010, 0x00291110), 0x7FE11010
TAIL_BYTES = 1 << 20


def _is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(PREAMBLE))[128:] == b"DICM"


def _siblings(path: Path, *suffixes: str) -> list[Path]:
    names = {(stem + suffix).lower() for stem in (path.stem, path.name) for suffix in suffixes}
    return [other for other in sorted(path.parent.iterdir()) if other.name.lower() in names and other != path]


def _dicom(path: Path, source: Any) -> tuple[Header | None, Payload | None]:
    import pydicom

    from petlens.io.dicom_images import reading

    with reading(path):
        dataset = pydicom.dcmread(source, defer_size=limits.HEADER_BYTES, specific_tags=[*HEADER_TAGS, PAYLOAD_TAG])
        found: list[Any] = [dataset.get_item(tag, keep_deferred=True) for tag in (*HEADER_TAGS, PAYLOAD_TAG)]
        texts = [item.value for item in found[:2] if item is not None and isinstance(item.value, bytes)]
        texts = [text for text in texts if b"interfile" in text[:512].lower() and not text.startswith(b"SV10")]
        payload = None
        if found[2] is not None and getattr(found[2], "length", None):
            payload = Payload(
                path, found[2].value_tell, min(found[2].length, path.stat().st_size - found[2].value_tell)
            )
    return Header.parse(path, texts[0]) if texts else None, payload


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


def open_header(path: Path) -> tuple[Header, Payload | None]:
    """The header for whichever file of an export the user has, and the payload if that is now known."""
    header, payload = find_export(existing_file(path))
    if header is not None:
        return header, payload
    if _is_dicom(path):
        raise InputError(f"{path} is DICOM, but not an mMR's list mode or norm")
    for sibling in _siblings(path, ".dcm", ".ima") if path.suffix.lower() == ".bf" else []:
        header = header or find_export(sibling)[0]
    if (header := header or header_of(path)) is None:
        beside = path.stem + ".dcm" if path.suffix.lower() == ".bf" else path.name + ".hdr"
        raise InputError(
            f"{path} is not a list-mode or norm file that petlens knows, and no header ({beside}) is beside it"
        )
    return header, _whole(path, header)


def _whole(data: Path, header: Header) -> Payload:
    offset = 0 if _is_dicom(header.path) else header.data_offset()
    return Payload(data, offset, existing_file(data).stat().st_size - offset)


def payload_of(header: Header) -> Payload:
    """The payload that lies beside a header."""
    if not _is_dicom(header.path):
        return _whole(header.data_file(), header)
    if not (found := _siblings(header.path, ".bf")):
        raise InputError(f"the data of {header.path} are missing: looked for {header.path.stem}.bf beside it")
    return _whole(found[0], header)
