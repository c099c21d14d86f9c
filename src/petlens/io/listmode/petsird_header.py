"""From a PETSIRD header to a scanner, its efficiencies and its calibration."""

from dataclasses import replace
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency, ModuleFactors
from petlens.core.errors import InputError
from petlens.core.scanner import TOF_MM_PER_PS, Scanner, is_barrel
from petlens.io.listmode.crystals import Crystals

FWHM_PER_PITCH = 0.83  # the header gives no spatial resolution; this ratio holds within 10% for the built-in scanners
MOST_MODULES = 4000  # with more, no table of their pairs is kept
# A detector counts between these shares of the pairs that reach it. The range is far narrower than the factor of 1,000
# between activity per mm³ and per mL, which the standard leaves open, so at most one of the two readings falls in it.
POSSIBLE_EFFICIENCY = (0.02, 2.0)


def module_types(information: Any) -> Array:
    """A row per type of module: its first detector, energy bins, detection bins and elements per module."""
    rows, first = [], 0
    for modules, energies in zip(
        information.scannerGeometry.replicatedModules, information.eventEnergyBinEdges, strict=True
    ):
        elements, bins = len(modules.object.detectingElements.transforms), max(len(energies.edges) - 1, 1)
        rows.append([first, bins, len(modules.transforms) * elements * bins, elements])
        first += len(modules.transforms) * elements
    if not 16 <= first <= limits.DETECTORS or len(rows) > 16:
        raise InputError(f"the scanner has {first:,} detectors; petlens reads 16 to {limits.DETECTORS:,}")
    return np.array(rows, np.int64)


def tof_centres_mm(information: Any) -> Array:
    types = len(information.scannerGeometry.replicatedModules)
    edges = {(a, b): each.edges for a, row in enumerate(information.tofBinEdges) for b, each in enumerate(row)}
    table = np.zeros((types, types, max([len(each) - 1 for each in edges.values()] + [1])), np.float32)
    for (a, b), each in ({(b, a): each for (a, b), each in edges.items()} | edges).items():
        if len(each) > 1:
            table[a, b, : len(each) - 1] = (each[1:] + each[:-1]) / 2
    if not np.abs(table).max() < 1e4:
        raise InputError("the TOF bin edges are not lengths in mm")
    return table


def _usable(efficiencies: Array) -> bool:
    return bool(np.isfinite(efficiencies).all() and efficiencies.min() >= 0 and efficiencies.any())


def _bin_efficiencies(information: Any, types: Array) -> list[Array]:
    """For each type, (detectors, energy bins)."""
    given = information.detectionEfficiencies.detectionBinEfficiencies or [[]] * len(types)
    tables = [
        np.array(values if len(values) else np.ones(row[2]), float).reshape(row[2] // row[1], row[1])
        for values, row in zip(given, types, strict=True)
    ]
    if not _usable(np.concatenate(tables, axis=None)):
        raise InputError("the detection efficiencies are not all numbers of 0 or more")
    return tables


def _boxes(modules: Any) -> tuple[Array, Array, Array]:
    """Those of one type of module: module transform × element transform × the corners of one box."""
    elements = modules.object.detectingElements
    corners_mm = elements.object.shape.corners.c.astype(float)
    inner, outer = (part.transforms.matrix.astype(float) for part in (elements, modules))
    turns = (outer[:, None, :, :3] @ inner[:, :, :3]).reshape(-1, 3, 3)
    shifts_mm = inner[:, :, 3] @ outer[:, :, :3].transpose(0, 2, 1) + outer[:, None, :, 3]
    return corners_mm, turns, shifts_mm.reshape(-1, 3)


def modules_of(types: Array) -> tuple[Array, Array]:
    """Each detector's module, counted through all types, and its element within that."""
    sizes = np.repeat(types[:, 3], types[:, 2] // types[:, 1] // types[:, 3])
    module = np.repeat(np.arange(len(sizes)), sizes)
    return module.astype(np.uint32), (np.arange(len(module)) - (np.cumsum(sizes) - sizes)[module]).astype(np.uint32)


def scanner_of(header: Any) -> tuple[Scanner, Array]:
    """The scanner in the file's axes but about its isocentre, and where that is in the file.

    A barrel's isocentre is midway along it, wherever the file has z = 0. A helmet has no middle, so the file's holds.
    """
    information = header.scanner
    types = module_types(information)
    crystals = Crystals.placed([_boxes(each) for each in information.scannerGeometry.replicatedModules])
    positions_mm, modules = crystals.interactions_mm, modules_of(types)[0]
    middle_mm = (positions_mm[:, 2].min() + positions_mm[:, 2].max()) / 2
    isocentre_mm = np.array([0, 0, middle_mm if is_barrel(crystals.normals) else 0])
    if modules.max() >= MOST_MODULES:
        modules = 0 * modules
    edges_mm = information.tofBinEdges[0][0].edges if information.tofBinEdges else np.empty(0)
    resolution_mm = float(np.concatenate(information.tofResolution).max()) if len(edges_mm) > 2 else 0.0
    if len(edges_mm) > 2 and not (0 < resolution_mm < 1e4 and (np.diff(edges_mm) > 0).all()):
        raise InputError("the file has TOF bins, but no usable TOF resolution or bin edges")
    energies_kev = information.eventEnergyBinEdges[0].edges
    usable = len(energies_kev) > 1 and 0 <= energies_kev[0] < 511 < energies_kev[-1]
    spread = next(iter(information.energyResolutionAt511), 0)
    scanner = Scanner(
        name="PETSIRD " + " ".join(information.modelName.split())[:40],
        positions_mm=positions_mm - isocentre_mm,
        normals=crystals.normals,
        sizes_mm=crystals.sizes_mm,
        fwhm_mm=float(np.clip(FWHM_PER_PITCH * np.median(crystals.sizes_mm, axis=0).max(), 1, 30)),
        shares=crystals.shares * np.concatenate([table.any(1) for table in _bin_efficiencies(information, types)]),
        modules=modules,
        coincident=np.ones((modules.max() + 1,) * 2, bool),
        tof_fwhm_ps=resolution_mm / TOF_MM_PER_PS or None,
        tof_bin_ps=float(np.median(np.diff(edges_mm))) / TOF_MM_PER_PS if resolution_mm else 0.0,
        window_ns=float(np.clip(np.ptp(edges_mm) / TOF_MM_PER_PS / 1000, 0.1, 100)) if len(edges_mm) > 1 else 4.5,
        energy_window_kev=(float(energies_kev[0]), float(energies_kev[-1])) if usable else (425.0, 650.0),
        energy_resolution=float(spread) if 0 < spread < 1 else 0.12,
    )
    return scanner, isocentre_mm


def _module_pairs(information: Any, types: Array) -> tuple[Array, Array] | None:
    """`ModuleFactors.groups` and `.values`, averaged over energy. An empty table counts as 1; None if all are."""
    given, counts = information.detectionEfficiencies, types[:, 2] // types[:, 1] // types[:, 3]
    lookups = {
        (a, b): lookup for a, row in enumerate(given.modulePairSGIDLUT or []) for b, lookup in enumerate(row[: a + 1])
    }
    vectors = {
        (a, b): each for a, row in enumerate(given.modulePairEfficienciesVectors or []) for b, each in enumerate(row)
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
    types = module_types(information := header.scanner)
    crystals = np.concatenate([table.sum(1) for table in _bin_efficiencies(information, types)])
    mean, live = float(crystals[crystals > 0].mean()), scanner.live
    tables = _module_pairs(information, types)
    measured = tables is not None and bool(np.ptp(tables[1][tables[1] > 0]) > 0)
    # A file may or may not count a depth layer's share in its efficiencies. The more even reading is the right one.
    per_share = crystals / np.where(live, scanner.shares, 1)
    if not measured and np.log(per_share[live]).std() < np.log(crystals[live]).std():
        crystals = per_share
    efficiency = Efficiency((crystals / crystals[live].mean()).astype(np.float32), measured=measured)
    scale = mean**2 if measured else (mean / scanner.shares[live].mean()) ** 2
    if tables is None:
        return efficiency if np.ptp(efficiency.crystals[live]) > 1e-5 else None, scale
    groups, pairs = tables
    pair_mean = float(pairs[pairs > 0].mean())
    modules = ModuleFactors(*modules_of(types), groups, pairs / np.float32(pair_mean))
    return replace(efficiency, modules=modules), scale * pair_mean


def calibrated_efficiency(header: Any, scanner: Scanner) -> float | None:
    """The scanner's counts over those of perfect detectors, by the file's calibration factor.

    The file expects, of a pair, factor · efficiencies · the line integral of annihilations in mm, where perfect
    detectors count `Scanner.central_share` of that integral. None for a factor of 0 or 1, which writers use for none,
    and for one that no scanner could have.
    """
    if (factor := getattr(header.scanner.detectionEfficiencies, "calibrationFactor", 0)) in (0, 1):
        return None
    per_mm3 = factor * efficiency_of(header, scanner)[1] / scanner.central_share
    low, high = POSSIBLE_EFFICIENCY
    return next((float(share) for share in (per_mm3, 1000 * per_mm3) if low < share < high), None)
