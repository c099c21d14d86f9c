"""Writes and reads a file with some release of the `petsird` package. Run with that release first on the path:

    python petsird_versions.py FILE BLOCKS EVENTS

Beside FILE it leaves FILE.npz: the events and efficiencies that the release itself reads, and the seconds that took.
"""

import inspect
import os
import subprocess
import sys
import time

import numpy as np

VERSIONS = "0.7.2", "0.9.1", "0.10.0", "0.11.1", "0.12.0"
MODULES, ELEMENTS, TOF_BINS, BLOCK_MS = 28, 16 * 12, 351, 10
SINGLES_PER_MODULE, LIVE, PAIR_LIVE = 5000, (0.9, 0.8), 0.95  # the singles' live fraction changes halfway


def written_by(version, folder, blocks, events):
    """Installs the release into `folder`, and runs this script with it."""
    own, path = folder / version, folder / f"{version}-{blocks}x{events}.petsird"
    if not own.exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", own, f"petsird=={version}"]
        subprocess.run(install, check=True, capture_output=True)
    line = [sys.executable, __file__, path, str(blocks), str(events)]
    subprocess.run(line, check=True, env=os.environ | {"PYTHONPATH": str(own)})
    return path, np.load(f"{path}.npz")


def made(kind, **fields):
    """With those fields that this release has."""
    return kind(**{name: value for name, value in fields.items() if name in inspect.signature(kind).parameters})


def scanner_of(p, lists, random):
    """`lists` says whether this release keeps its tables as nested lists, and only their lower triangles."""

    def placed(turn, shift):
        cos, sin = np.cos(turn), np.sin(turn)
        return p.RigidTransformation(
            matrix=np.column_stack([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1], shift]).astype("f4")
        )

    def table(values):
        return values.tolist() if lists else values

    box = p.BoxShape(
        corners=[p.Coordinate(c=np.multiply(corner, (20, 4, 4), dtype="f4")) for corner in np.ndindex(2, 2, 2)]
    )
    crystals = p.ReplicatedBoxSolidVolume(
        object=p.BoxSolidVolume(shape=box),
        transforms=[placed(0, (310, 4 * i - 32, 4 * j - 24)) for i, j in np.ndindex(16, 12)],
    )
    modules = p.ReplicatedDetectorModule(
        object=p.DetectorModule(detecting_elements=crystals),
        transforms=[placed(2 * np.pi * n / MODULES, (0, 0, 0)) for n in range(MODULES)],
    )
    groups = np.subtract.outer(*[np.arange(MODULES, dtype="i4")] * 2) % 3 - np.eye(MODULES, dtype="i4")
    pairs = [random.uniform(0.5, 1.5, (ELEMENTS, ELEMENTS)).astype("f4") for _ in range(3)]
    efficiencies = made(
        p.DetectionEfficiencies,
        calibration_factor=1.0,
        detection_bin_efficiencies=[table(random.uniform(0.5, 1, MODULES * ELEMENTS).astype("f4"))],
        module_pair_sgidlut=[[[row[: n + 1] for n, row in enumerate(groups.tolist())] if lists else groups]],
        module_pair_efficiencies_vectors=[
            [[p.ModulePairEfficiencies(values=table(each), sgid=n) for n, each in enumerate(pairs)]]
        ],
    )
    energies = [p.BinEdges(edges=np.array([430, 650], "f4"))]
    return made(
        p.ScannerInformation,
        model_name="made up",
        scanner_geometry=p.ScannerGeometry(replicated_modules=[modules]),
        tof_bin_edges=[[p.BinEdges(edges=np.arange(-TOF_BINS, TOF_BINS + 1, 2, dtype="f4"))]],
        tof_resolution=[[58.0]],
        event_energy_bin_edges=energies,
        energy_resolution_at_511=[0.11],
        singles_histogram_level=p.SinglesHistogramLevelType.MODULE,
        singles_histogram_energy_bin_edges=energies,
        module_singles_unit_idx_lu_ts=[list(range(MODULES))],
        detection_efficiencies=efficiencies,
    )


def blocks_of(p, lists, random, blocks, events):
    def drawn(count):
        bins = -np.sort(-random.integers(MODULES * ELEMENTS, size=(count, 2)))
        rows = zip(bins.tolist(), random.integers(TOF_BINS, size=count).tolist())
        return [[[p.CoincidenceEvent(detection_bins=pair, tof_idx=timing) for pair, timing in rows]]]

    for half, live in enumerate(LIVE):
        start_ms, stop_ms = (700 + BLOCK_MS * (blocks * n // 2) for n in (half, half + 1))
        when, matrix = p.TimeInterval(start=start_ms, stop=stop_ms), np.empty(1, object)
        matrix[0] = [[PAIR_LIVE] * (row + 1) for row in range(MODULES)]
        alive = made(
            p.AliveTimeFractions,
            singles_alive_time_fractions=[np.full(MODULES * ELEMENTS, live, "f4")],
            module_coincidence_alive_time_fractions=[[np.full((1, 1), PAIR_LIVE, "f4")]],
            module_pair_alive_time_fractions=[[matrix]],
        )
        yield p.TimeBlock.DeadTimeTimeBlock(p.DeadTimeTimeBlock(time_interval=when, alive_time_fractions=alive))
        counts = SINGLES_PER_MODULE + np.arange(MODULES, dtype="u8")
        singles = {"singles_histograms": [counts], "singles_per_singles_unit_histogram": counts[:, None].tolist()}
        yield p.TimeBlock.SinglesHistogramTimeBlock(made(p.SinglesHistogramTimeBlock, time_interval=when, **singles))
        for ms in range(start_ms, stop_ms, BLOCK_MS):
            delayeds = {"delayed_events": drawn(events // 5)} if ms > 700 else {}  # the first block has no such list
            when = p.TimeInterval(start=ms, stop=ms + BLOCK_MS)
            yield p.TimeBlock.EventTimeBlock(
                p.EventTimeBlock(time_interval=when, prompt_events=drawn(events), **delayeds)
            )


def main(path, blocks, events):
    import petsird as p
    from petsird.helpers import get_detection_efficiency

    lists, random = hasattr(p, "DICOMPatientInformation"), np.random.default_rng(0)
    scanner = scanner_of(p, lists, random)
    with p.BinaryPETSIRDWriter(path) as writer:
        writer.write_header(p.Header(scanner=scanner, exam=p.ExamInformation()))
        writer.write_time_blocks(blocks_of(p, lists, random, int(blocks), int(events)))
    found, seconds, started = {"prompt_events": [], "delayed_events": []}, 0, time.perf_counter()
    with p.BinaryPETSIRDReader(path) as reader:
        reader.read_header()
        for block in reader.read_time_blocks():
            seconds += time.perf_counter() - started
            for name, parts in found.items():
                for row in getattr(block.value, name, None) or []:
                    parts.append(np.array([(*event.detection_bins, event.tof_idx) for event in row[0]], "u2"))
            started = time.perf_counter()
    found = {name: np.concatenate(parts) for name, parts in found.items()}
    some = [p.CoincidenceEvent(detection_bins=pair) for pair in found["prompt_events"][:200, :2].tolist()]
    efficiencies = [get_detection_efficiency(scanner, (0, 0), event) for event in some]
    np.savez(f"{path}.npz", **found, efficiencies=efficiencies, seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
