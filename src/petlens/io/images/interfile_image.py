"""Interfile images as STIR writes them: x toward the left, y posterior and z toward the feet, for a patient lying
head first and supine, with the middle slice at the middle of the scanner."""

import math

import numpy as np

from petlens.core.errors import InputError
from petlens.core.scanner import ORIENTATIONS
from petlens.core.volume import Grid, Volume
from petlens.io.images.nifti import check_grid
from petlens.io.interfile import Header
from petlens.io.listmode.mmr_header import kind_of

ENDS, SIDES = {"head_in": "HF", "feet_in": "FF"}, {"supine": "S", "prone": "P"}


def read_interfile_image(header: Header, orientation: str | None = None) -> Volume:
    """`orientation` is the scan's, for a header that gives none."""
    path = header.path
    if (kind := kind_of(header)) != "image":
        raise InputError(f"{path} is a {kind} file, not an image")
    end, side = (header.text(f"patient {key}").lower() for key in ("orientation", "rotation"))
    converted = "nm_mrac2mu" in header.text("comment") or end.upper() in ORIENTATIONS
    if converted or header.text("SMS-MI header name space") or header.text("$umap origin"):
        raise InputError(
            f"{path} is a Siemens-style Interfile image, whose header does not fix the order of its slices: give the "
            "DICOM that it was made from, or NIfTI"
        )
    if end not in (*ENDS, "unknown", "") or side not in (*SIDES, "unknown", ""):
        raise InputError(f"{path} has a patient who is not head in or feet in, supine or prone: give DICOM or NIfTI")
    signs = ORIENTATIONS.get(ENDS.get(end, (orientation or "")[:2]) + SIDES.get(side, (orientation or "")[2:]))
    if signs is None:
        raise InputError(f"{path} gives no patient orientation and rotation, so left and right are unknown")
    size, voxel_mm = (
        np.array([header.number(f"{key}[{axis}]") or 0 for axis in (1, 2, 3)])
        for key in ("matrix size", "scaling factor (mm/pixel)")
    )
    if size.min() < 1 or size.max() > 1e5 or voxel_mm.min() <= 0:
        raise InputError(f"{path} lacks a usable matrix size or scaling factor on each of three axes")
    if "float" not in header.text("number format").lower() or header.number("number of bytes per pixel") != 4:
        raise InputError(f"{path} does not hold 32-bit floats")
    offsets_mm = [header.number(f"first pixel offset (mm)[{axis}]") for axis in (1, 2, 3)]
    first_mm = [-(size[n] // 2) * voxel_mm[n] if offsets_mm[n] is None else offsets_mm[n] for n in (0, 1)]
    affine = np.diag([*voxel_mm, 1.0])
    affine[:3, 3] = *first_mm, (offsets_mm[2] or 0) - (size[2] - 1) / 2 * voxel_mm[2]
    affine[:3] *= -np.array(signs)[:, None]
    grid = Grid(tuple(size.astype(int).tolist()), affine)
    check_grid(grid, path)
    data, order = header.data_file(), "<" if "little" in header.text("imagedata byte order").lower() else ">"
    if data.stat().st_size < header.data_offset() + 4 * math.prod(grid.shape):
        raise InputError(f"{data} is cut short: it holds fewer than the {math.prod(grid.shape):,} voxels in its header")
    stated = (header.number(key) or 1 for key in ("number of time frames", "matrix size[4]"))
    if (count := max(*stated, (data.stat().st_size - header.data_offset()) // (4 * math.prod(grid.shape)))) > 1:
        raise InputError(f"{path} holds {count:g} volumes where one is needed")
    values = np.fromfile(data, f"{order}f4", math.prod(grid.shape), offset=header.data_offset()).astype(np.float32)
    values *= header.number("image scaling factor[1]") or 1
    return Volume(np.ascontiguousarray(values.reshape(grid.shape[::-1]).T), affine)
