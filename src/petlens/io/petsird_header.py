"""From a PETSIRD header to a scanner, its efficiencies and the facts of the acquisition."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency, Modules
from petlens.core.errors import InputError
from petlens.core.scan import Acquisition
from petlens.core.scanner import ORIENTATIONS, TOF_MM_PER_PS, Scanner
from petlens.core.volume import LPS_SIGNS

DIRECTIONS = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}
HALF_LIVES_S = {"F-18": 6586.2, "C-11": 1221.8, "O-15": 122.24, "N-13": 597.9, "Ga-68": 4062.6, "Rb-82": 75.5}
ELEMENTS = {"F": "fluorine", "C": "carbon", "O": "oxygen", "N": "nitrogen", "Ga": "gallium", "Rb": "rubidium"}
FWHM_PER_PITCH = 0.83  # the header gives no spatial resolution; this ratio holds within 10% for the built-in scanners


def orientation_of(header: Any) -> str:
    if header.exam is None:
        return "HFS"
    codes = header.exam.patient_orientation
    words = (
        codes.patient_orientation_modifier_code_sequence.code_meaning
        + codes.patient_gantry_relationship_code_sequence.code_meaning
    ).lower()
    if "decubitus" in words:
        raise InputError("the patient lies on one side: name the directions of the scanner's axes with --axes")
    return ("FF" if "feet" in words else "HF") + ("P" if "prone" in words else "S")


def to_ras(header: Any, axes: str | None) -> Array:
    if axes is None:
        return np.diag(LPS_SIGNS * ORIENTATIONS[orientation_of(header)])
    matrix = np.array([DIRECTIONS.get(letter, (0, 0, 0)) for letter in axes.upper()]).T
    if matrix.shape != (3, 3) or round(abs(np.linalg.det(matrix))) != 1:
        raise InputError(f"--axes must be three letters such as LPS: where the file's x, y and z point; not {axes!r}")
    return matrix


def module_types(information: Any) -> Array:
    """A row per type of module: its first detector, energy bins, detection bins and elements per module."""
    rows, first = [], 0
    for modules, energies in zip(
        information.scanner_geometry.replicated_modules, information.event_energy_bin_edges, strict=True
    ):
        elements, bins = len(modules.object.detecting_elements.transforms), max(len(energies.edges) - 1, 1)
        rows.append([first, bins, len(modules.transforms) * elements * bins, elements])
        first += len(modules.transforms) * elements
    if not 16 <= first <= limits.DETECTORS or len(rows) > 16:
        raise InputError(f"the scanner has {first:,} detectors; petlens reads 16 to {limits.DETECTORS:,}")
    return np.array(rows, np.int64)


def _positions_mm(modules: Any) -> Array:
    elements = modules.object.detecting_elements
    centre_mm = np.append(np.mean([corner.c for corner in elements.object.shape.corners], axis=0), 1)
    local_mm = np.array([each.matrix for each in elements.transforms]) @ centre_mm
    placed = np.array([each.matrix for each in modules.transforms], float)
    return (local_mm @ placed[:, :, :3].transpose(0, 2, 1) + placed[:, None, :, 3]).reshape(-1, 3)


def tof_centres_mm(information: Any) -> Array:
    types = len(information.scanner_geometry.replicated_modules)
    edges = {(a, b): each.edges for a, row in enumerate(information.tof_bin_edges) for b, each in enumerate(row)}
    table = np.zeros((types, types, max([len(each) - 1 for each in edges.values()] + [1])), np.float32)
    for (a, b), each in edges.items():
        if len(each) > 1:
            table[a, b, : len(each) - 1] = table[b, a, : len(each) - 1] = (each[1:] + each[:-1]) / 2
    if not np.abs(table).max() < 1e4:
        raise InputError("the TOF bin edges are not lengths in mm")
    return table


def _usable(efficiencies: Array) -> bool:
    return bool(np.isfinite(efficiencies).all() and efficiencies.min() >= 0 and efficiencies.any())


def _bin_efficiencies(information: Any, types: Array) -> list[Array]:
    """For each type, (detectors, energy bins)."""
    given = information.detection_efficiencies.detection_bin_efficiencies or [[]] * len(types)
    tables = [
        np.array(values or np.ones(row[2]), float).reshape(row[2] // row[1], row[1])
        for values, row in zip(given, types, strict=True)
    ]
    if not _usable(np.concatenate(tables, axis=None)):
        raise InputError("the detection efficiencies are not all numbers of 0 or more")
    return tables


def scanner_of(header: Any, axes: str | None) -> Scanner:
    information = header.scanner
    types = module_types(information)
    positions_mm = np.vstack([_positions_mm(each) for each in information.scanner_geometry.replicated_modules])
    if not np.abs(positions_mm).max() < 2000:
        raise InputError("the detectors lie over 2 m from the centre: positions must be in mm")
    edges_mm = information.tof_bin_edges[0][0].edges if information.tof_bin_edges else np.empty(0)
    resolution_mm = max(max(row) for row in information.tof_resolution) if len(edges_mm) > 2 else 0.0
    if len(edges_mm) > 2 and not (0 < resolution_mm < 1e4 and (np.diff(edges_mm) > 0).all()):
        raise InputError("the file has TOF bins, but no usable TOF resolution or bin edges")
    energies_kev = information.event_energy_bin_edges[0].edges
    usable = len(energies_kev) > 1 and 0 <= energies_kev[0] < 511 < energies_kev[-1]
    spread = (information.energy_resolution_at_511 or [0])[0]
    return Scanner(
        name="PETSIRD " + " ".join(information.model_name.split())[:40],
        positions_mm=np.ascontiguousarray(positions_mm @ to_ras(header, axes).T, np.float32),
        live=np.concatenate([table.any(1) for table in _bin_efficiencies(information, types)]),
        fov_radius_mm=float(np.hypot(*positions_mm.T[:2]).max()),
        max_axial_mm=float(np.ptp(positions_mm[:, 2])) + 0.5,
        fwhm_mm=4.0,
        tof_fwhm_ps=resolution_mm / TOF_MM_PER_PS or None,
        tof_bin_ps=float(np.median(np.diff(edges_mm))) / TOF_MM_PER_PS if resolution_mm else 0.0,
        window_ns=float(np.clip(np.ptp(edges_mm) / TOF_MM_PER_PS / 1000, 0.1, 100)) if resolution_mm else 4.5,
        energy_window_kev=(float(energies_kev[0]), float(energies_kev[-1])) if usable else (425.0, 650.0),
        energy_resolution=float(spread) if 0 < spread < 1 else 0.12,
    )


def efficiency_of(header: Any, scanner: Scanner) -> Efficiency | None:
    """Summed over energy bins. None if the file gives only constants, so that the delayeds may do better."""
    information, cylinder = header.scanner, scanner.cylinder
    types = module_types(information)
    tables = _bin_efficiencies(information, types)
    crystals = np.concatenate([table.sum(1) for table in tables])
    efficiency = Efficiency.of_crystals(cylinder.arrange(crystals / crystals[crystals > 0].mean()))
    given = information.detection_efficiencies
    if not (given.module_pair_sgidlut and given.module_pair_efficiencies_vectors):
        return efficiency if np.ptp(crystals[crystals > 0]) > 0 else None
    counts = types[:, 2] // types[:, 1] // types[:, 3]
    starts, widest = np.cumsum(counts) - counts, types[:, 3].max()
    spectra = [table.sum(0) / max(table.sum(), 1e-30) for table in tables]
    groups, values = np.zeros((counts.sum(), counts.sum()), np.int32), [np.zeros((widest, widest), np.float32)]
    for a, row in enumerate(given.module_pair_sgidlut):
        for b, lookup in enumerate(row[: a + 1]):
            base, known = len(values), given.module_pair_efficiencies_vectors[a][b]
            for pair in known:
                table = np.array(pair.values).reshape(types[a, 3], types[a, 1], types[b, 3], types[b, 1])
                table = np.einsum("iajb,a,b->ij", table, spectra[a], spectra[b])
                values.append(np.pad(table, [(0, widest - size) for size in table.shape]).astype(np.float32))
            for place, symmetry in enumerate(map(np.array, lookup)):
                if len(symmetry) and symmetry.max() >= len(known):
                    raise InputError("a module pair refers to a symmetry group that the file lacks")
                partners = slice(starts[b], starts[b] + len(symmetry))
                groups[starts[a] + place, partners] = np.where(symmetry < 0, 0, base + symmetry)
    pairs = np.array(values)
    if not _usable(pairs):
        raise InputError("the module-pair efficiencies are not all numbers of 0 or more")
    module = np.concatenate(
        [np.repeat(start + np.arange(count), size) for start, count, size in zip(starts, counts, types[:, 3])]
    )
    element = np.concatenate([np.tile(np.arange(size), count) for count, size in zip(counts, types[:, 3])])
    module, element = (cylinder.arrange(each).astype(np.uint32) for each in (module, element))
    modules = Modules(module, element, groups, pairs / pairs[pairs > 0].mean())
    return replace(efficiency, modules=modules, measured=bool(np.ptp(pairs[pairs > 0]) > 0))


def acquisition_of(header: Any) -> Acquisition:
    """Only the isotope is taken from the exam; nothing of the patient is."""
    for drug in header.exam.radiopharmaceuticals if header.exam else []:
        meaning = drug.radionuclide_code_sequence.code_meaning.lower()
        numbers, words = re.findall(r"\d+", meaning), re.findall("[a-z]+", meaning)
        for isotope, half_life_s in HALF_LIVES_S.items():
            symbol, mass = isotope.split("-")
            if numbers == [mass] and (symbol.lower() in words or ELEMENTS[symbol] in words):
                return Acquisition(half_life_s=half_life_s, isotope=isotope)
    return Acquisition()
