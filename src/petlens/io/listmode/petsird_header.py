"""From a PETSIRD header to a scanner, its efficiencies and its calibration."""

from dataclasses import replace
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency, Modules
from petlens.core.errors import InputError
from petlens.core.scanner import ORIENTATIONS, TOF_MM_PER_PS, Scanner
from petlens.core.volume import LPS_SIGNS

DIRECTIONS = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}
FWHM_PER_PITCH = 0.83  # the header gives no spatial resolution; this ratio holds within 10% for the built-in scanners
# A detector counts between these shares of the pairs that reach it. The range is far narrower than the factor of 1,000
# between activity per mm³ and per mL, which the standard leaves open, so at most one of the two readings falls in it.
POSSIBLE_EFFICIENCY = (0.02, 2.0)


def to_ras(orientation: str, axes: str | None) -> Array:
    if axes is None:
        return np.diag(LPS_SIGNS * ORIENTATIONS[orientation])
    matrix = np.array([DIRECTIONS.get(letter, (0, 0, 0)) for letter in axes.upper()]).T
    if matrix.shape != (3, 3) or round(abs(np.linalg.det(matrix))) != 1:
        raise InputError(f"`axes` must be three letters such as LPS: where the file's x, y and z point; not {axes!r}")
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


def scanner_of(header: Any, turn: Array) -> Scanner:
    """`turn` takes the file's axes to RAS. The isocentre is midway along the detectors, wherever the file has z = 0."""
    information = header.scanner
    types = module_types(information)
    positions_mm = np.vstack([_positions_mm(each) for each in information.scanner_geometry.replicated_modules])
    positions_mm[:, 2] -= (positions_mm[:, 2].min() + positions_mm[:, 2].max()) / 2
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
        positions_mm=np.ascontiguousarray(positions_mm @ turn.T, np.float32),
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


def _module_pairs(information: Any, types: Array) -> tuple[Array, Array] | None:
    """`Modules.groups` and `Modules.values`, averaged over energy. An empty table counts as 1; None if all are."""
    given, counts = information.detection_efficiencies, types[:, 2] // types[:, 1] // types[:, 3]
    lookups = {
        (a, b): lookup for a, row in enumerate(given.module_pair_sgidlut) for b, lookup in enumerate(row[: a + 1])
    }
    vectors = {
        (a, b): each for a, row in enumerate(given.module_pair_efficiencies_vectors) for b, each in enumerate(row)
    }
    if not any(len(row) for lookup in lookups.values() for row in lookup):
        return None
    starts, widest = np.cumsum(counts) - counts, types[:, 3].max()
    spectra = [table.sum(0) / max(table.sum(), 1e-30) for table in _bin_efficiencies(information, types)]
    groups, values = (
        np.ones((counts.sum(), counts.sum()), np.int32),
        [np.full((widest, widest), n, "f4") for n in (0, 1)],
    )
    for (a, b), lookup in lookups.items():
        rows = []  # of `values`, by symmetry group
        for pair in vectors.get((a, b), []):
            rows.append(len(values) if np.size(pair.values) else 1)
            if np.size(pair.values):
                table = np.array(pair.values).reshape(types[a, 3], types[a, 1], types[b, 3], types[b, 1])
                table = np.einsum("iajb,a,b->ij", table, spectra[a], spectra[b])
                values.append(np.pad(table, [(0, widest - size) for size in table.shape]).astype(np.float32))
        for place, symmetry in enumerate(np.array(each, int) for each in lookup):
            if rows and symmetry.max(initial=0) >= len(rows):
                raise InputError("a module pair refers to a symmetry group that the file lacks")
            recorded = np.take(rows, symmetry.clip(0)) if rows else 1
            groups[starts[a] + place, starts[b] : starts[b] + len(symmetry)] = np.where(symmetry < 0, 0, recorded)
    used, groups[...] = np.unique(np.tril(groups), return_inverse=True)
    if not _usable(pairs := np.array(values)[used]):
        raise InputError("the module-pair efficiencies are not all numbers of 0 or more")
    return groups, pairs


def efficiency_of(header: Any, scanner: Scanner) -> tuple[Efficiency | None, float]:
    """The efficiencies, summed over energy bins and scaled to a mean of 1, and the mean that was taken out.

    They are None if the file gives only constants, so that the delayeds may do better.
    """
    information, cylinder = header.scanner, scanner.cylinder
    types = module_types(information)
    crystals = np.concatenate([table.sum(1) for table in _bin_efficiencies(information, types)])
    mean = float(crystals[crystals > 0].mean())
    efficiency = Efficiency.of_crystals(cylinder.arrange(crystals / mean))
    if (tables := _module_pairs(information, types)) is None:
        return efficiency if np.ptp(crystals[crystals > 0]) > 0 else None, mean**2
    groups, pairs = tables
    counts, pair_mean = types[:, 2] // types[:, 1] // types[:, 3], float(pairs[pairs > 0].mean())
    module = np.repeat(np.arange(counts.sum()), np.repeat(types[:, 3], counts))
    element = np.concatenate([np.tile(np.arange(size), count) for count, size in zip(counts, types[:, 3])])
    module, element = (cylinder.arrange(each).astype(np.uint32) for each in (module, element))
    modules = Modules(module, element, groups, pairs / np.float32(pair_mean))
    return replace(efficiency, modules=modules, measured=bool(np.ptp(pairs[pairs > 0]) > 0)), mean**2 * pair_mean


def calibrated_efficiency(header: Any, scanner: Scanner) -> float | None:
    """The scanner's counts over those of perfect detectors, by the file's calibration factor.

    The file expects, of a pair, factor · efficiencies · the line integral of annihilations in mm, where perfect
    detectors count `Scanner.pair_share` of that integral. None for a factor of 0 or 1, which writers use for none, and
    for one that no scanner could have.
    """
    if (factor := header.scanner.detection_efficiencies.calibration_factor) in (0, 1):
        return None
    per_mm3 = factor * efficiency_of(header, scanner)[1] / scanner.pair_share
    low, high = POSSIBLE_EFFICIENCY
    return next((float(share) for share in (per_mm3, 1000 * per_mm3) if low < share < high), None)
