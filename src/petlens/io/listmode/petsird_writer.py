"""Writes events as PETSIRD, with x toward the patient's left, y posterior and z toward the head."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.scan import Events
from petlens.core.scanner import TOF_MM_PER_PS, Scanner
from petlens.core.volume import LPS_SIGNS
from petlens.io.listmode import yardl

PLATE_MM = 0.5
EVENT_BLOCK = 0  # its number among the kinds of time block


def package() -> Any:
    try:
        import petsird
    except ImportError as error:
        raise InputError("writing PETSIRD needs an extra: pip install 'petlens[petsird]'") from error
    return petsird


def _tof_edges_mm(scanner: Scanner) -> Array:
    bin_mm = max(scanner.tof_bin_ps, 10.0) * TOF_MM_PER_PS
    count = 2 * round(scanner.window_mm / bin_mm / 2 - 0.5) + 1 if scanner.tof_fwhm_ps else 1
    return np.linspace(-scanner.window_mm / 2, scanner.window_mm / 2, count + 1, dtype=np.float32)


def _header(scanner: Scanner) -> Any:
    """One module holds all detectors, in the scanner's own order.

    Each is a thin plate at its point of interaction, so that every reader puts the ends of its lines there.
    """
    petsird, turned = package(), scanner.turned(np.diag(LPS_SIGNS))
    width_mm, height_mm = np.median(scanner.sizes_mm, axis=0)
    order = [(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)]
    corners_mm = ((np.array(order) - 0.5) * (PLATE_MM, width_mm, height_mm)).astype("f4")
    box = petsird.BoxSolidVolume(shape=petsird.BoxShape(corners=[petsird.Coordinate(c=each) for each in corners_mm]))
    matrices = np.stack([turned.normals, *turned.face_axes, turned.positions_mm], -1).astype("f4")
    crystals = petsird.ReplicatedBoxSolidVolume(
        object=box, transforms=[petsird.RigidTransformation(matrix=each) for each in matrices]
    )
    modules = petsird.ReplicatedDetectorModule(
        object=petsird.DetectorModule(detecting_elements=crystals),
        transforms=[petsird.RigidTransformation(matrix=np.eye(3, 4, dtype="f4"))],
    )
    efficiencies = scanner.areas_mm2 / (width_mm * height_mm)
    information = petsird.ScannerInformation(
        model_name=f"simulated {scanner.name}",
        scanner_geometry=petsird.ScannerGeometry(replicated_modules=[modules]),
        collimator_type="NONE",
        tof_bin_edges=[[petsird.BinEdges(edges=_tof_edges_mm(scanner))]],
        tof_resolution=[[scanner.tof_fwhm_ps * TOF_MM_PER_PS if scanner.tof_fwhm_ps else scanner.window_mm]],
        event_energy_bin_edges=[petsird.BinEdges(edges=np.array(scanner.energy_window_kev, "f4"))],
        energy_resolution_at_511=[scanner.energy_resolution],
        prompt_event_policy=petsird.CoincidencePolicy.REJECT_HIGHER_MULTIPLES,
        delayed_event_policy=petsird.CoincidencePolicy.REJECT_HIGHER_MULTIPLES,
        detection_efficiencies=petsird.DetectionEfficiencies(
            calibration_factor=1.0, detection_bin_efficiencies=[efficiencies.tolist()]
        ),
    )
    isotope = petsird.DICOMBasicCodeSequence(
        code_value="77004003", coding_scheme_designator="SCT", code_meaning="^18^Fluorine"
    )
    drug = petsird.DICOMRadiopharmaceuticalInformation(radionuclide_code_sequence=isotope)
    return petsird.Header(scanner=information, exam=petsird.ExamInformation(modality="PT", radiopharmaceuticals=[drug]))


def _lists(events: Events, edges_mm: Array) -> list[Array]:
    """Per block, the integers of its nested list of events. The larger detection bin comes first."""
    swapped = events.first < events.second
    tof_mm = np.zeros(len(events)) if events.tof_mm is None else np.where(swapped, -events.tof_mm, events.tof_mm)
    timing = np.searchsorted(edges_mm[1:-1], tof_mm)
    rows = np.column_stack([np.maximum(events.first, events.second), np.minimum(events.first, events.second), timing])
    return [
        np.concatenate([[1, 1, len(block)], block.ravel()]) for block in np.split(rows, np.cumsum(events.counts)[:-1])
    ]


def write_petsird(path: Path, scanner: Scanner, batches: Iterable[tuple[Events, Events]]) -> None:
    """From (prompts, delayeds) that share consecutive blocks of 1 ms. The isotope is F-18."""
    start, edges_mm = io.BytesIO(), _tof_edges_mm(scanner)
    with package().BinaryPETSIRDWriter(start) as writer:
        writer.write_header(_header(scanner))
        writer.write_time_blocks([])
    with path.open("wb") as file:
        file.write(start.getvalue()[:-1])  # less the zero that ends the stream
        for prompts, delayeds in batches:
            parts: list[Any] = [[len(prompts.times_s)]]
            for ms, *lists in zip(
                (prompts.times_s * 1000).astype(int), _lists(prompts, edges_mm), _lists(delayeds, edges_mm)
            ):
                parts += [[EVENT_BLOCK, ms, ms + 1, 0], *lists, [0, 0]]
            file.write(yardl.encode(np.concatenate(parts).astype(np.int64)))
        file.write(b"\0")
