"""From whichever file or folder a user has to the scan, norm and attenuation map in it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.io import mmr_header
from petlens.io.exports import find_export, open_header, payload_of
from petlens.io.mmr import read_mmr
from petlens.io.mmr_norm import Norm, read_norm_payload
from petlens.io.petsird import is_petsird, read_petsird
from petlens.io.text import PathLike, existing_file

MOST_FILES = 100_000
MUMAP_SUFFIXES = (".nii", ".nii.gz", ".mgz", ".hv")


def _file_of(source: Path, kind: str) -> Path:
    """The file itself, or a folder's one file of a kind."""
    path = ScanFolder.search(source).only(kind) if source.is_dir() else source
    if path is None:
        raise InputError(f"{source} holds 0 {kind} files where one is needed: name the file itself")
    return path


def read_scan(source: PathLike, axes: str | None = None) -> Scan:
    """Open a list-mode scan: any file of an mMR export, a PETSIRD file, or a folder that holds one scan.

    `axes` names the patient's directions along a PETSIRD file's x, y and z, such as "LPS".
    """
    path = _file_of(Path(source), "list-mode")
    if is_petsird(existing_file(path)):
        return read_petsird(path, axes)
    if axes is not None:
        raise InputError("--axes is for PETSIRD files; an mMR file records the patient's orientation itself")
    header, payload = open_header(path)
    mmr_header.check_list_mode(header)
    return read_mmr(header, payload or payload_of(header))


def norm_and_mumap(scan: object, norm: Any, mumap: Any) -> tuple[Any, Any]:
    """Those given; and if the scan was given as a folder, its own in place of any that is None."""
    if not (isinstance(scan, str | os.PathLike) and Path(scan).is_dir()):
        return norm, mumap
    folder = ScanFolder.search(Path(scan))
    return folder.only("norm") if norm is None else norm, folder.only("attenuation") if mumap is None else mumap


def read_norm(source: PathLike) -> Norm:
    path = _file_of(Path(source), "norm")
    header, payload = open_header(path)
    if (kind := mmr_header.kind_of(header)) != "norm":
        raise InputError(f"{path} is {'an' if kind == 'image' else 'a'} {kind} file, not a norm file")
    mmr_header.check_model(header)
    payload = payload or payload_of(header)
    return read_norm_payload(payload, list(dict.fromkeys([payload.path, header.path])))


@dataclass(frozen=True)
class ScanFolder:
    """The files under a folder, by kind. A DICOM attenuation map is listed by its first file."""

    path: Path
    found: dict[str, list[Path]]

    @classmethod
    def search(cls, path: Path) -> "ScanFolder":
        from petlens.io.dicom_images import description_of, group_series
        from petlens.io.images import is_mumap

        found: dict[str, list[Path]] = {"list-mode": [], "norm": [], "attenuation": []}
        for count, file in enumerate(path.rglob("*")):
            if count > MOST_FILES:
                raise InputError(f"{path} holds over {MOST_FILES:,} files: give the scan's own folder")
            if not file.is_file() or any(part.startswith(".") for part in file.relative_to(path).parts):
                continue
            name = file.name.upper()
            if name.lower().endswith(MUMAP_SUFFIXES):
                if is_mumap(name) and "HARDWARE" not in name:
                    found["attenuation"].append(file)
            elif is_petsird(file):
                found["list-mode"].append(file)
            elif (header := find_export(file)[0]) is not None:
                found.setdefault(mmr_header.kind_of(header), []).append(file)
        found["attenuation"] += [files[0] for files in group_series(path) if is_mumap(description_of(files[0]))]
        return cls(path, {kind: sorted(files) for kind, files in found.items()})

    def only(self, kind: str) -> Path | None:
        files = self.found[kind]
        if len(files) > 1:
            raise InputError(f"{self.path} holds {len(files)} {kind} files where one is needed: name the file itself")
        return files[0] if files else None
