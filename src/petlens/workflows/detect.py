"""What contrast a scan can show in each region."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from petlens.core.compute import Array, without_blas_threads
from petlens.core.errors import InputError, check_range
from petlens.core.head import Head
from petlens.core.poses import translation
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner
from petlens.core.volume import Volume
from petlens.detectability.analysis import analyse
from petlens.detectability.head import check_overlap, fdg_uptake, painted_activity, water_around
from petlens.detectability.plan import Plan
from petlens.io.scanner_file import read_scanner
from petlens.io.tables.region_tables import read_uptake
from petlens.io.text import PathLike
from petlens.model.system import SystemModel
from petlens.workflows.arguments.inputs import ImageLike, Inputs, LabelsLike, NamesLike
from petlens.workflows.results.detect import DetectResult

ScannerLike = PathLike | Scanner
WATER_NOTE = (
    "There is no attenuation map, so the head is modelled as water around the labels and the activity, with no skull."
)


def _activity(
    inputs: Inputs, regions: Regions, activity: ImageLike | None, uptake: PathLike | Mapping[int, float] | None
) -> tuple[Regions, Volume]:
    """The regions, with any names from the uptake table, and their activity."""
    if activity is not None and uptake is not None:
        raise InputError("give `activity` or `uptake`, not both")
    if activity is not None:
        return regions, inputs.activity("activity", activity)
    inputs.notes.append("Activity is even within each region, and there is none outside the labels.")
    if uptake is None:
        values = fdg_uptake(regions)
        inputs.notes.append("No uptake was given, so typical FDG values for FreeSurfer's regions are used.")
    elif isinstance(uptake, Mapping):
        values, inputs.sources["uptake"] = dict(uptake), []
    else:
        (values, names), inputs.sources["uptake"] = read_uptake(uptake), [Path(uptake)]
        regions = inputs.checked(Regions(regions.labels, {**names, **regions.known_names}))
    return regions, painted_activity(regions, values)


def _scanners(
    inputs: Inputs, given: ScannerLike | Sequence[ScannerLike], fwhm_mm: float | None, tof: bool
) -> list[Scanner]:
    sources = [given] if isinstance(given, str | os.PathLike | Scanner) else list(given)
    scanners = [source if isinstance(source, Scanner) else read_scanner(source) for source in sources]
    if files := [
        Path(source) for source in sources if not isinstance(source, Scanner) and str(source).lower().endswith(".toml")
    ]:
        inputs.sources["scanner"] = files
    if len({scanner.name for scanner in scanners}) < max(len(scanners), 1):
        raise InputError("give one or more scanners, each with a name of its own")
    check_range("fwhm_mm", 1 if fwhm_mm is None else fwhm_mm, 1, 30)
    return [
        replace(each, fwhm_mm=fwhm_mm or each.fwhm_mm, tof_fwhm_ps=each.tof_fwhm_ps if tof else None)
        for each in scanners
    ]


def _centred(head: Head, position_mm: Sequence[float]) -> Head:
    if len(position_mm) != 3 or not np.abs(position_mm).max() < 1000:
        raise InputError("`position_mm` must be x, y and z in mm")
    centre_mm = np.average(head.regions.centroids_mm, axis=0, weights=head.regions.volumes_ml)
    return head.moved(translation(np.array(position_mm) - centre_mm))


def _check_in_view(head: Head, chosen: Array, scanner: Scanner) -> None:
    if len(outside := np.flatnonzero(chosen & ~head.in_view(scanner))):
        low_mm, high_mm = scanner.axial_range_mm
        raise InputError(
            f"{len(outside)} of the regions, such as {head.regions.names[outside[0]]}, lie outside the field of view "
            f"of {scanner.name} (z from {low_mm:.0f} to {high_mm:.0f} mm): centre the head with "
            "`position_mm=(0, 0, 0)`, or choose `regions`"
        )


@without_blas_threads
def detect(
    labels: LabelsLike,
    *,
    scanner: ScannerLike | Sequence[ScannerLike],
    events: float,
    names: NamesLike | None = None,
    activity: ImageLike | None = None,
    uptake: PathLike | Mapping[int, float] | None = None,
    mumap: ImageLike | None = None,
    regions: Sequence[str] = (),
    position_mm: Sequence[float] | None = None,
    fwhm_mm: float | None = None,
    tof: bool = True,
    scatter_fraction: float = Plan.scatter_fraction,
    randoms_fraction: float = Plan.randoms_fraction,
    risk: float = Plan.risk,
    power: float = Plan.power,
    false_positives: float = Plan.false_positives,
    contrast: float = Plan.contrast,
    subregion_ml: float = Plan.subregion_ml,
    beta: float = Plan.beta,
    directions: int = Plan.directions,
) -> DetectResult:
    """Compute the contrast that each region can hide, and the dose that would reveal a given one.

    The options after `tof` are the other fields of `Plan`.

    Args:
        labels: the regions, as whole numbers with 0 for the background.
        scanner: a built-in scanner's name, a TOML file, a `Scanner`, or several to compare.
        events: the expected number of prompts.
        names: the regions' names.
        activity: an image of the activity, on any grid.
        uptake: in place of `activity`, each label's uptake. With neither, FreeSurfer labels get typical FDG values.
        mumap: attenuation in 1/cm. Without it, the head is water.
        regions: report only these, by name, index or pattern. The others still add their counts.
        position_mm: move the whole head so that the labels' centre is here.
        fwhm_mm: the blur of the data, in place of the scanner's.
        tof: use time of flight where the scanner has it.
    """
    question = risk, power, false_positives, contrast, subregion_ml, beta, directions
    plan, inputs = Plan(events, scatter_fraction, randoms_fraction, *question), Inputs()
    scanners = _scanners(inputs, scanner, fwhm_mm, tof)
    labelled, volume = _activity(inputs, inputs.regions(labels, names), activity, uptake)
    chosen = labelled.choose(regions) if regions else np.ones(len(labelled), bool)
    mumap = inputs.attenuation("mumap", mumap)
    check_overlap(labelled, volume, mumap)
    if mumap is None:
        mumap = water_around(labelled, volume)
        inputs.notes.append(WATER_NOTE)
    head = Head(labelled, volume, mumap)
    if position_mm is not None:
        head = _centred(head, position_mm)
    for each in scanners:
        _check_in_view(head, chosen, each)
    settings = {
        "scanner": [each.name for each in scanners],
        "fwhm_mm": [each.fwhm_mm for each in scanners],
        "tof": tof,
        "position_mm": position_mm,
        "regions": regions or None,
    }
    result = DetectResult.of([analyse(head, SystemModel.planned(each), plan) for each in scanners], chosen)
    return replace(result, remarks=inputs.notes, settings=settings, sources=inputs.sources)
