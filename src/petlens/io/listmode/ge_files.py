"""What GE's lists, norm files and geometry files share: version 9 of its raw data format, RDF, which is HDF5.

No real file has been tried. The sources are STIR's GEHDF5Wrapper.cxx, and NiftyPET's and CASToR's SIGNA tables.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.errors import InputError
from petlens.core.scanner import Scanner
from petlens.io.scanner_file import read_scanner

MAGIC, VERSION = b"\x89HDF\r\n\x1a\n", 9
CRYSTAL_FACTORS, GEOMETRY = "3DCrystalEfficiency/crystalEfficiency", "SegmentData/Segment4/3D_Norm_Correction/slice"
# Both scanners have the same flat modules.
ACROSS, BLOCK_ACROSS, BLOCK_ALONG = 16, 4, 9  # crystals across a module, and across and along a block
PITCH_ACROSS_MM, GAP_ACROSS_MM, PITCH_ALONG_MM, GAP_ALONG_MM = 3.975, 0.3, 5.3156, 2.8
MOST_RINGS = 64  # that a record can number
MODELS = {28: ("signa", 357), 34: ("discovery-mi", 415)}  # by the modules in a ring: the name, and the radial bins


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        import h5py
    except ImportError as error:
        raise InputError(
            f"{path} is HDF5, as GE's files are, which needs an extra: pip install 'petlens[ge]'"
        ) from error
    try:
        with h5py.File(path) as file:
            yield file
    except InputError:
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise InputError(f"{path} is HDF5, but damaged or not a GE list or norm file") from error


def value(file: Any, name: str) -> Any:
    return np.ravel(file[f"HeaderData/{name}"][:1])[0].item()


def table(file: Any, name: str, shape: tuple[int, int]) -> Any:
    """A dataset, if it has the shape that the scanner gives it."""
    if (found := file[name].shape) != shape:
        raise InputError(f"{file.filename}: {name} has the shape {found}, where this scanner has {shape}")
    return file[name][...]


def kind_of(file: Any) -> str:
    """One of `list-mode`, `norm`, `geometry` and `sinogram`. Another version of the format is refused."""
    if (version := value(file, "RDFConfiguration/fileVersion/majorVersion")) != VERSION:
        raise InputError(
            f"{file.filename} is in GE's format RDF{version}, which has no open description; only RDF9 is read"
        )
    if value(file, "RDFConfiguration/isListFile"):
        return "list-mode"
    return "norm" if CRYSTAL_FACTORS in file else "geometry" if GEOMETRY + "1" in file else "sinogram"


def layout_of(file: Any) -> tuple[int, int]:
    """The rings, and the crystals in each. Every Discovery MI has the same name, so the blocks are counted."""
    modules, blocks = (
        value(file, f"SystemGeometry/{key}") for key in ("radialModulesPerSystem", "axialBlocksPerModule")
    )
    if modules not in MODELS or not 0 < blocks * BLOCK_ALONG <= MOST_RINGS:
        raise InputError(f"{file.filename} is from a GE scanner other than the SIGNA PET/MR and the Discovery MI")
    return int(blocks * BLOCK_ALONG), int(modules * ACROSS)


def scanner_of(file: Any) -> Scanner:
    """Detector `ring * crystals per ring + crystal`, in GE's numbering. Module 0 is at +y, and the next toward +x.

    The blur, timing resolution and energy resolution are those of the built-in scanner of that name.
    """
    rings, crystals = layout_of(file)
    (name, radial_bins), radius_mm = MODELS[crystals // ACROSS], value(file, "SystemGeometry/effectiveRingDiameter") / 2
    ring, module, across = np.indices((rings, crystals // ACROSS, ACROSS)).reshape(3, -1)
    across_mm = PITCH_ACROSS_MM * across + GAP_ACROSS_MM * (across // BLOCK_ACROSS)
    along_mm = PITCH_ALONG_MM * ring + GAP_ALONG_MM * (ring // BLOCK_ALONG)
    turn = np.exp(-2j * np.pi * module * ACROSS / crystals)
    in_plane_mm = (across_mm - across_mm.mean() + 1j * radius_mm) * turn
    step_ns, before, after, low_kev, high_kev = (
        value(file, f"AcqParameters/EDCATParameters/{key}")
        for key in (
            *("coincTimingPrecision", "negCoincidenceWindow", "posCoincidenceWindow"),
            *("lower_energy_limit", "upper_energy_limit"),
        )
    )
    return replace(
        read_scanner(name),
        positions_mm=np.column_stack([in_plane_mm.real, in_plane_mm.imag, along_mm - along_mm.mean()]),
        normals=np.column_stack([turn.imag, -turn.real, 0 * ring]),
        sizes_mm=np.array([PITCH_ACROSS_MM, PITCH_ALONG_MM]),
        shares=np.ones(1),
        modules=np.zeros(1, int),
        fov_radius_mm=radius_mm * np.sin(np.pi * (radial_bins // 2 - 1) / crystals),  # all such lines have a bin
        max_axial_mm=float(np.ptp(along_mm)) + PITCH_ALONG_MM / 2,
        tof_bin_ps=1000 * step_ns,
        window_ns=(before + after + 1) * step_ns,
        energy_window_kev=(float(low_kev), float(high_kev)),
        sensitivity_cps_per_kbq=None,
    )
