"""From whichever file or folder a user has to the scan, norm and attenuation map in it."""

from contextlib import suppress
from pathlib import Path

from petlens.core import isotopes
from petlens.core.axes import Axes
from petlens.core.errors import InputError
from petlens.core.scan import Norm, Scan
from petlens.core.scanner import ORIENTATIONS
from petlens.io.injection import described_by, stated
from petlens.io.listmode import ge_files, mmr_header
from petlens.io.listmode.exports import find_export, open_header, payload_of
from petlens.io.listmode.ge_files import is_hdf5
from petlens.io.listmode.ge_norm import read_ge_norm
from petlens.io.listmode.ge_rdf9 import read_rdf9
from petlens.io.listmode.mmr import read_mmr
from petlens.io.listmode.mmr_norm import read_norm_payload
from petlens.io.listmode.other_formats import refuse_if_known
from petlens.io.listmode.petsird import is_petsird, read_petsird
from petlens.io.outputs.folder import ALIGNED_MUMAP, MANIFEST
from petlens.io.text import PathLike, existing_file

MOST_FILES = 100_000
MUMAP_SUFFIXES = (".nii", ".nii.gz", ".mgz", ".hv")
COMPANIONS = {"norm": "norm files", "mumap": "attenuation maps", "hardware": "hardware maps"}


def _file_of(source: Path, kind: str, found: dict[str, list[Path]]) -> Path:
    """The file itself, or the one file of a kind among those `found` in a folder."""
    if len(files := found.get(kind, [source])) != 1:
        raise InputError(f"{source} holds {len(files)} {kind} files where one is needed: name the file itself")
    return files[0]


def read_scan(
    source: PathLike,
    axes: str | Axes | None = None,
    *,
    orientation: str | None = None,
    isotope: str | None = None,
    pet_json: PathLike | None = None,
    injection_s: float | None = None,
    dose_mbq: float | None = None,
    weight_kg: float | None = None,
) -> Scan:
    """Open a list-mode scan: any file of an mMR export, a PETSIRD file, a GE list, or a folder that holds one scan.

    Args:
        source: the file or folder. A folder's norm, attenuation map and hardware map go with the scan.
        axes: the patient's directions along the x, y and z of a PETSIRD or GE file, such as "LPS".
        orientation: HFS, HFP, FFS or FFP, in place of the file's.
        isotope: such as "C-11", in place of the file's.
        pet_json: a BIDS PET sidecar, whose injection, dose and weight take the place of the file's. Its frames become
            those of `recon` and `run`, unless they are given others.
        injection_s: the time of the injection on the scan's clock, so negative if it came first.
        dose_mbq: the activity injected, at that time.
        weight_kg: the subject's weight. These three take the place of both the file's and the sidecar's.
    """
    if orientation is not None and ((orientation := orientation.upper()) not in ORIENTATIONS or axes is not None):
        raise InputError(f"`orientation` must be one of {', '.join(ORIENTATIONS)}, and does not go with `axes`")
    path, nuclide = Path(source), None if isotope is None else isotopes.chosen(isotope)
    found = search_folder(path) if path.is_dir() else {}
    path = _file_of(path, "list-mode", found)
    if is_petsird(existing_file(path)) or is_hdf5(path):
        reader = read_rdf9 if is_hdf5(path) else read_petsird
        scan = reader(path, Axes(axes) if isinstance(axes, str) else axes, orientation, nuclide)
    else:
        refuse_if_known(path)
        mmr_header.check_list_mode(header := open_header(path))
        if axes is not None:
            raise InputError("`axes` is for PETSIRD and GE files; for an mMR file, give `orientation`")
        payload = payload_of(header, path)
        scan = read_mmr(header.saying("patient orientation", orientation) if orientation else header, payload, nuclide)
    if pet_json is not None:
        scan.acquisition = described_by(scan.acquisition, Path(pet_json), injection_s, nuclide is not None)
        scan.files.append(Path(pet_json))
    scan.acquisition = stated(scan.acquisition, injection_s, dose_mbq, weight_kg)
    if found.get("unreadable") and is_hdf5(path):
        scan.notes.append(
            "An HDF5 file in the scan's folder is damaged or not GE's. If it is a norm file, it is not used."
        )
    scan.beside = {kind: found[kind] for kind in COMPANIONS if found.get(kind)}
    return scan


def companion(scan: Scan, kind: str) -> Path | None:
    """The file of one of the `COMPANIONS` in the folder that the scan was given as."""
    if len(files := scan.beside.get(kind, [])) > 1:
        raise InputError(f"the scan's folder holds {len(files)} {COMPANIONS[kind]}: choose one with `{kind}`")
    return files[0] if files else None


def read_norm(source: PathLike) -> Norm:
    """From a file or a folder. A GE norm file takes any geometry that it lacks from the one such file beside it."""
    path = Path(source)
    path = _file_of(path, "norm", search_folder(path) if path.is_dir() else {})
    if is_hdf5(existing_file(path)):
        beside = [file for file in sorted(path.parent.iterdir()) if file != path and _ge_kind(file) == "geometry"]
        norm = read_ge_norm([path, *beside * (len(beside) == 1)])
        if len(beside) > 1 and "geometry" not in norm.tables:
            raise InputError(f"{path} holds no geometry, and {len(beside)} geometry files lie beside it: keep only one")
        return norm
    header = open_header(path)
    if (kind := mmr_header.kind_of(header)) != "norm":
        raise InputError(f"{path} is {'an' if kind == 'image' else 'a'} {kind} file, not a norm file")
    mmr_header.check_model(header)
    payload = payload_of(header, path)
    return read_norm_payload(payload, list(dict.fromkeys([payload.path, header.path])))


def _ge_kind(path: Path) -> str | None:
    """None for any file but HDF5. Of those that cannot be read as GE's, a list is known by its name."""
    with suppress(InputError, OSError):
        if not (path.is_file() and is_hdf5(path)):
            return None
        with ge_files.opened(path) as file:
            return ge_files.kind_of(file)
    return "list-mode" if path.suffix.upper() == ".BLF" else "unreadable"


def search_folder(path: Path) -> dict[str, list[Path]]:
    """The files under a folder, by kind. A DICOM attenuation map is listed by its first file."""
    from petlens.io.images.dicom_images import description_of, group_series
    from petlens.io.images.volumes import is_mumap

    found: dict[str, list[Path]] = {kind: [] for kind in ("list-mode", *COMPANIONS)}

    def add_map(file: Path, words: str) -> None:
        found["hardware" if "HARDWARE" in words else "mumap"].append(file)

    for count, file in enumerate(path.rglob("*")):
        if count > MOST_FILES:
            raise InputError(f"{path} holds over {MOST_FILES:,} files: give the scan's own folder")
        if not file.is_file() or any(part.startswith(".") for part in file.relative_to(path).parts):
            continue
        name = file.name.upper()
        if name.lower().endswith(MUMAP_SUFFIXES):
            is_output = file.name == ALIGNED_MUMAP and file.with_name(MANIFEST).exists()
            if (is_mumap(name) or "HARDWARE" in name) and not is_output:
                add_map(file, name)
        elif kind := "list-mode" if is_petsird(file) else _ge_kind(file):
            found.setdefault(kind, []).append(file)
        elif (header := find_export(file)[0]) is not None:
            found.setdefault(mmr_header.kind_of(header), []).append(file)
    found["norm"] = found["norm"] or found.get("geometry", [])
    for file, *_ in group_series(path):
        if is_mumap(description := description_of(file)):
            add_map(file, description)
    return {kind: sorted(files) for kind, files in found.items()}
