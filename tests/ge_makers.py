"""Made-up GE lists and norm files, with the datasets that STIR needs to open them."""

import numpy as np

from petlens.core.scanner import TOF_MM_PER_PS

FIRST_MS, STEP_NS, WINDOW_STEPS = 4255, 0.01302, 175
RINGS, CRYSTALS, RADIAL_BINS, PLANES = 45, 448, 357, 1981
WHOLE = {
    "RDFConfiguration": {"fileVersion/majorVersion": 9, "isListFile": 1},
    "ListHeader": {"isListCompressed": 0, "firstTmAbsTimeStamp": FIRST_MS, "lastTmAbsTimeStamp": FIRST_MS},
    "AcqStats": {"scanStartTime": 1_700_000_000, "frameStartTime": 1_700_000_000, "frameDuration": 1000}
    | {"frameStartCoincTStamp": FIRST_MS},
    "AcqParameters/EDCATParameters": {"coinOutputMode": 802, "lower_energy_limit": 425, "upper_energy_limit": 650}
    | {"posCoincidenceWindow": WINDOW_STEPS, "negCoincidenceWindow": WINDOW_STEPS, "coincTimingPrecision": STEP_NS},
    "AcqParameters/LandmarkParameters": dict.fromkeys(
        ("patientEntry", "patientPosition", "absTableLongitude", "tableElevation"), 0
    ),
    "ExamData": {"manufacturer": b"GE MEDICAL SYSTEMS", "scannerDesc": b"SIGNA PET/MR", "radionuclideName": b"18F"}
    | {"halfLife": 6586.2, "positronFraction": 0.967, "patientName": b"Zyxwell^Quentina", "patientID": b"ID77310419"},
    "SystemGeometry": {"axialCrystalsPerBlock": 9, "axialBlocksPerUnit": 1, "axialBlocksPerModule": 5}
    | {"axialUnitsPerModule": 5, "axialModulesPerSystem": 1, "radialCrystalsPerBlock": 4, "radialBlocksPerUnit": 4}
    | {"radialBlocksPerModule": 4, "radialUnitsPerModule": 1, "radialModulesPerSystem": 28}
    | {"effectiveRingDiameter": 640.6, "detectorAxialSize": 250.4, "transaxial_crystal_0_offset": -5.23}
    | {"timingResolutionInPico": 0.0},
    "Sorter": {"dimension1Size": RADIAL_BINS, "numTOF_bins": 1, "Segment4/dimension3Size": 16},
    "SinglesHeader": {"numValidSamples": 0},
}


def _new(path, changes):
    """`changes` replace datasets of the header, by the last part of their names."""
    import h5py

    file = h5py.File(path, "w")
    for group, values in WHOLE.items():
        for name, value in values.items():
            value = changes.get(name.rpartition("/")[2], value)
            file[f"HeaderData/{group}/{name}"] = np.array([value], {int: "u4", float: "f4"}.get(type(value)))
    return file


def write_list(path, times_ms, low, high, steps, singles, **changes):
    """Events in time order. `low` and `high` are (ring, crystal), and `singles` is (seconds, rings, crystals)."""
    tags = np.arange(FIRST_MS, FIRST_MS + times_ms.max() + 2)
    words = [(np.asarray(steps, int) << 7 | 5) & 0xFFFF, *(crystal * 64 + ring for ring, crystal in (high, low))]
    places = np.searchsorted(times_ms, tags - FIRST_MS)
    clock = np.column_stack([1 + 0 * tags, tags & 0xFFFF, tags >> 16])
    records = np.insert(np.column_stack(words).astype("<u2"), places, clock, axis=0)
    stated = {"lastTmAbsTimeStamp": int(tags[-1]), "frameDuration": len(tags) - 1, "numValidSamples": len(singles)}
    with _new(path, stated | changes) as file:
        file["ListData/listData"] = records.view("u1").ravel()
        for second, counts in enumerate(singles, 1):
            file[f"Singles/CrystalSingles/sample{second}"] = counts.astype("u4")
    return path


def write_norm(path, corrections=None, geometry=None):
    """`corrections` is (rings, crystals), and `geometry` (16, planes, radial bins) or (16, radial bins)."""
    flat = geometry is not None and geometry.ndim == 2
    with _new(path, {"isListFile": 0, "dimension3Size": 1 if flat else 16}) as file:
        if corrections is not None:
            file["3DCrystalEfficiency/crystalEfficiency"] = np.hstack([corrections, 0 * corrections]).astype("f4")
        for number, table in enumerate([] if geometry is None else [geometry] if flat else geometry, 1):
            file[f"SegmentData/Segment4/3D_Norm_Correction/slice{number}"] = table.astype("u4")
    return path


def as_rdf9(path, scan, axes="RAI", tof_sign=1, **changes):
    """A scan of 45 rings of 448 detectors as a SIGNA's list, with singles that would give its delayeds.

    Each detector becomes the crystal of the same rank along and around the bore, where GE's x, y and z point to `axes`.
    """
    x, y, z = (scan.scanner.positions_mm * [1 if letter in "RAS" else -1 for letter in axes]).T
    ring = np.unique(z.round(1), return_inverse=True)[1]
    turns = (np.arctan2(x, y) / (2 * np.pi) + 7.75 / CRYSTALS) % 1
    crystal = np.empty_like(ring)
    crystal[np.lexsort([turns, ring])] = np.arange(len(ring)) % CRYSTALS
    prompts, delayeds = scan.read(scan.blocks()), scan.read(scan.blocks(), delayed=True)
    swapped = crystal[prompts.first] > crystal[prompts.second]
    low, high = np.where(swapped, [prompts.second, prompts.first], [prompts.first, prompts.second])
    steps = np.round(tof_sign * np.where(swapped, -1, 1) * prompts.tof_mm / (1000 * STEP_NS * TOF_MM_PER_PS))
    kept = np.abs(crystal[high] - crystal[low] - CRYSTALS // 2) <= RADIAL_BINS // 2

    # Lines through the middle of the field are recorded by any scanner, so their delayeds set the singles' level.
    fans = np.zeros((RINGS, CRYSTALS))
    ends = np.array([delayeds.first, delayeds.second])
    ends = ends[:, np.abs(np.abs(np.diff(crystal[ends], axis=0)[0]) - CRYSTALS // 2) <= 100]
    np.add.at(fans, (ring[ends], crystal[ends]), 1)
    pairs_s = (2 * WINDOW_STEPS + 1) * STEP_NS * 1e-9 * fans.size * 201 * RINGS / 2
    per_s = np.bincount(scan.start_ms // 1000, scan.delayeds) * ends.shape[1] / len(delayeds)
    singles = np.random.default_rng(0).poisson(np.sqrt(per_s / pairs_s)[:, None, None] * fans / fans.mean())
    times_ms = np.repeat(scan.start_ms, prompts.counts)[kept]
    ends = [(ring[end[kept]], crystal[end[kept]]) for end in (low, high)]
    return write_list(path, times_ms, *ends, steps[kept], singles, **changes)
