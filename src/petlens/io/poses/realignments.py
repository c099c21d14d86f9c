"""Other programs' realignment files.

Each reader returns matrices from the reference position to the moved one, in RAS.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import PARAMETERS, Poses, about, brain_points_mm, displacement_mm, move, to_parameters
from petlens.core.volume import Grid, Volume
from petlens.io.images.nifti import grid_of, open_image, voxels_of, write_nifti
from petlens.io.images.sidecars import generated_by
from petlens.io.poses.pose_table import check_units
from petlens.io.poses.transforms import afni_axes, fsl_axes, itk_text, read_itk, read_lta
from petlens.io.tables.delimited import NUMBER, find_table, read_numbers, read_table
from petlens.io.text import PathLike, existing_file

ITK_BINARY = b"Transform_"
SAME_POSE_MM = 0.05  # two readings of a file that are this close are as good as one


@dataclass(frozen=True)
class _Images:
    """The image that the program took as its reference, and the moving one if that was on another grid."""

    reference_path: PathLike | None
    moving_path: PathLike | None

    @cached_property
    def reference(self) -> Any:
        if self.reference_path is None:
            raise InputError("this pose format is relative to an image's grid: give that image with `PoseFile.image`")
        return open_image(self.reference_path)[0]

    @cached_property
    def intensities(self) -> Array:
        """The reference's voxels. Of a series, MCFLIRT takes the middle volume."""
        middle = (..., self.reference.shape[3] // 2) if len(self.reference.shape) == 4 else ...
        data = np.nan_to_num(voxels_of(self.reference, str(self.reference_path), middle).astype(float))
        if np.ptp(data) == 0:
            raise InputError(f"{self.reference_path} is blank, so the centre of rotation is unknown")
        return data

    @property
    def grids(self) -> tuple[Grid, Grid]:
        """The reference's, then the moving image's."""
        reference = grid_of(self.reference, self.reference_path)
        return reference, reference if self.moving_path is None else open_image(self.moving_path)[1]


def _turns(axes: str, angles_rad: Array, shifts_mm: Array, source: Path) -> Array:
    """T · R₁ R₂ R₃ for each row, the turns being about `axes` in that order."""
    count = len(angles_rad)
    check_units(Poses(np.arange(count), np.ones(count), np.column_stack([shifts_mm, angles_rad])), source)
    matrices = np.tile(np.eye(4), (count, 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = Rotation.from_euler(axes, angles_rad).as_matrix(), shifts_mm
    return matrices


def _columns(path: Path, *widths: int) -> Array:
    rows = read_numbers(path)
    if rows.shape[1] not in widths:
        raise InputError(f"{path} has {rows.shape[1]} columns where this format has {' or '.join(map(str, widths))}")
    return rows


def _squares(path: Path) -> Array:
    rows = _columns(path, 4)
    if len(rows) % 4:
        raise InputError(f"{path} has {len(rows)} rows, which is not a whole number of 4 × 4 matrices")
    return rows.reshape(-1, 4, 4)


def _spm(path: Path, images: _Images) -> Array:
    rows = _columns(path, 6)
    return np.linalg.inv(_turns("XYZ", rows[:, 3:] * (-1, 1, -1), rows[:, :3], path))


def _from_fsl(matrices: Array, images: _Images) -> Array:
    reference, moving = map(fsl_axes, images.grids)
    return np.linalg.inv(matrices @ moving) @ reference


def _fsl_parameters(angles_rad: Array, shifts_mm: Array, images: _Images, path: Path) -> Array:
    """MCFLIRT turns about the centre of intensity of its reference."""
    data, grid = images.intensities, images.grids[0]
    centre = np.array([ndimage.center_of_mass(data - data.min())[:3]])
    centre_mm = move(fsl_axes(grid), grid.to_mm(centre))[0]
    return _from_fsl(about(_turns("XYZ", -angles_rad, shifts_mm, path), centre_mm), images)


def _fsl(path: Path, images: _Images) -> Array:
    rows = _columns(path, 6, 4)
    if rows.shape[1] == 4:
        return _from_fsl(_squares(path), images)
    return _fsl_parameters(rows[:, :3], rows[:, 3:], images, path)


def _confounds(path: Path) -> tuple[Array, Array]:
    """The angles, then the shifts."""
    rows = read_table(path, PARAMETERS).numbers(*PARAMETERS)
    return rows[:, 3:], rows[:, :3]


def _fmriprep24(path: Path, images: _Images) -> Array:
    """Up to version 24, fMRIPrep copied MCFLIRT's own parameters."""
    return _fsl_parameters(*_confounds(path), images, path)


def _fmriprep25(path: Path, images: _Images) -> Array:
    """From version 25, and in PETPrep, an FSL matrix (R, t) is stored as the angles of Rᵀ and the shift t − Rᵀc + c.

    Here c is the reference's centre of intensity in voxels times their size, with no axis reversed.
    """
    matrices = _turns("XYZ", *_confounds(path), path)
    centre_mm = np.array(ndimage.center_of_mass(images.intensities)[:3]) * images.grids[0].voxel_mm
    matrices[:, :3, 3] += matrices[:, :3, :3] @ centre_mm - centre_mm
    matrices[:, :3, :3] = np.swapaxes(matrices[:, :3, :3], 1, 2).copy()
    return _from_fsl(matrices, images)


def _copied_from_mcflirt(path: Path) -> bool:
    """MCFLIRT prints six digits. Other columns must hold more, or the whole table may have been rounded since."""

    def rounded(values: Array) -> bool:
        return np.allclose(values, [float(f"{value:.6g}") for value in values], 1e-12, 0)

    table = read_table(path, PARAMETERS)
    motion = table.numbers(*PARAMETERS).ravel()
    others = np.array([float(cells[-1]) for cells in table.cells.values() if NUMBER.fullmatch(cells[-1])])
    fixed_decimals = np.allclose(motion, motion.round(7), 1e-12, 0)
    return rounded(motion) and not fixed_decimals and not rounded(others)


def _fmriprep(path: Path, images: _Images) -> Array:
    """The table does not say which version wrote it. The dataset may, and so may the six digits that MCFLIRT prints."""
    program, major = generated_by(path)
    if program == "petprep" or find_table(path, ("max_tot",)):
        return _petprep(path, images)
    if program == "fmriprep" and major is not None:
        return (_fmriprep24 if major < 25 else _fmriprep25)(path, images)
    old, new = _fmriprep24(path, images), _fmriprep25(path, images)
    if _copied_from_mcflirt(path):
        return old
    if (apart_mm := displacement_mm(old, new, brain_points_mm(images.grids[0].centre_mm)).max()) > SAME_POSE_MM:
        raise InputError(
            f"{path} does not say which fMRIPrep wrote it, and version 25 changed its meaning by up to "
            f"{apart_mm:.1f} mm: give the matrices in *_from-orig_to-*_xfm.txt, or `PoseFile.format` fmriprep24 or "
            "fmriprep25"
        )
    return new


def _petprep(path: Path, images: _Images) -> Array:
    """petprep_hmc, known by its column max_tot, takes an FSL matrix apart as it is, turning about the grid's corner."""
    if not find_table(path, ("max_tot",)):
        return _fmriprep25(path, images)
    return _from_fsl(_turns("XYZ", -_confounds(path)[0], _confounds(path)[1], path), images)


def _afni(path: Path, images: _Images) -> Array:
    rows = _columns(path, 6, 9, 12)
    reference, moving = map(afni_axes, images.grids)
    if rows.shape[1] == 12:
        matrices = np.concatenate([rows.reshape(-1, 3, 4), np.tile(np.eye(4)[3], (len(rows), 1, 1))], axis=1)
    else:
        roll, pitch, yaw, up, left, back = rows[:, 1:7].T if rows.shape[1] == 9 else rows.T
        undo = _turns("YXZ", np.radians([yaw, pitch, roll]).T, np.column_stack([left, back, up]), path)
        matrices = np.linalg.inv(about(undo, move(reference, images.grids[0].centre_mm[None])[0]))
    return np.linalg.inv(moving) @ matrices @ reference


FORMATS: dict[str, Callable[[Path, _Images], Array]] = {
    "spm": _spm,
    "fsl": _fsl,
    "afni": _afni,
    "itk": lambda path, images: read_itk(path),
    "niftyreg": lambda path, images: _squares(path),
    "lta": lambda path, images: read_lta(path),
    "fmriprep": _fmriprep,
    "fmriprep24": _fmriprep24,
    "fmriprep25": _fmriprep25,
    "petprep": _petprep,
}


def _format_of(path: Path) -> str:
    """Only where the file leaves no doubt: six bare columns or a bare matrix could be any program's."""
    with path.open("rb") as file:
        start = file.read(100)
    name = path.name.lower()
    if ITK_BINARY in start or b"Insight Transform" in start:
        return "itk"
    if name.endswith(".lta"):
        return "lta"
    if name.endswith((".par", ".fsl", ".mat")) or re.fullmatch(r"mat_\d+", name):
        return "fsl"
    if name.endswith((".1d", ".afni")) or b"3dvolreg matrices" in start:
        return "afni"
    if name.startswith("rp_"):
        return "spm"
    if find_table(path, PARAMETERS) and ("confounds" in name or find_table(path, ("max_tot",))):
        return "fmriprep"
    raise InputError(
        f"{path} lacks the columns onset, duration and {PARAMETERS[0]} … {PARAMETERS[-1]} of a pose table; "
        f"if another program wrote it, say which with `PoseFile.format` ({', '.join(FORMATS)}, yrt)"
    )


def pose_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder in the order of the numbers in their names."""
    if not path.is_dir():
        return [existing_file(path)]
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    if not files:
        raise InputError(f"{path} is an empty folder")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(12), file.name))


def read_realignment(
    path: PathLike, format: str | None = None, image: PathLike | None = None, moving_image: PathLike | None = None
) -> Array:
    """(n, 4, 4) from a file, or from a folder with a file per volume."""
    files, images = pose_files(Path(path)), _Images(image, moving_image)
    format = (format or _format_of(files[0])).lower()
    if format not in FORMATS:
        raise InputError(f"unknown pose format {format!r}: choose from {', '.join(FORMATS)}, yrt")
    try:
        matrices = np.concatenate([FORMATS[format](file, images) for file in files]).astype(float)
    except InputError:
        raise
    except Exception as error:  # scipy has no single error for a damaged .mat file
        raise InputError(f"{path} cannot be read as {format} transforms") from error
    check_rigid(matrices, path)
    return matrices


def check_rigid(matrices: Array, path: PathLike) -> None:
    turns = matrices[:, :3, :3]
    rigid = np.isfinite(matrices).all() and np.allclose(turns @ np.swapaxes(turns, 1, 2), np.eye(3), atol=0.02)
    if not rigid or (np.linalg.det(turns) < 0).any() or not np.allclose(matrices[:, 3], (0, 0, 0, 1), atol=1e-4):
        raise InputError(f"{path} holds a transform that is not rigid")
    if np.abs(to_parameters(matrices)[:, :3]).max() > 1000:
        raise InputError(f"{path} holds a shift of over a metre")


def write_itk(path: Path, poses: Poses) -> None:
    path.write_text(itk_text(poses.matrices), encoding="ascii")


def write_fsl(folder: Path, poses: Poses, reference: Volume) -> None:
    """A MAT_ file per pose, as MCFLIRT writes them, and beside the folder the image whose grid they refer to."""
    write_nifti(folder.with_name(folder.stem + "_reference.nii.gz"), reference)
    axes = fsl_axes(reference.grid)
    folder.mkdir()
    for row, matrix in enumerate(axes @ np.linalg.inv(axes @ poses.matrices)):
        np.savetxt(folder / f"MAT_{row:04d}", matrix, "%.8f")
