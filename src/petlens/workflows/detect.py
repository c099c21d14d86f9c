"""What contrast a scan can show in each region."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.compute import Array, without_blas_threads
from petlens.core.errors import InputError, check_range
from petlens.core.head import Head
from petlens.core.poses import translation
from petlens.core.scanner import Scanner
from petlens.detectability.analysis import analyse
from petlens.detectability.plan import Plan
from petlens.detectability.protocol import HARDWARE_PASSES, counted
from petlens.detectability.tracers import tracer_named
from petlens.io.scanner_file import read_scanner
from petlens.io.text import PathLike
from petlens.model.system import SystemModel
from petlens.workflows.arguments.inputs import ImageLike, Inputs, LabelsLike, NamesLike
from petlens.workflows.arguments.planning import UptakeLike, planned_head, planned_protocol
from petlens.workflows.results.detect import DetectResult

ScannerLike = PathLike | Scanner


def _scanners(
    inputs: Inputs,
    given: ScannerLike | Sequence[ScannerLike],
    fwhm_mm: float | None,
    tof: bool,
    sensitivity: float | None,
) -> list[Scanner]:
    sources = [given] if isinstance(given, str | os.PathLike | Scanner) else list(given)
    scanners = [source if isinstance(source, Scanner) else read_scanner(source) for source in sources]
    if files := [
        Path(source) for source in sources if not isinstance(source, Scanner) and str(source).lower().endswith(".toml")
    ]:
        inputs.sources["scanner"] = files
    if len({scanner.name for scanner in scanners}) < max(len(scanners), 1):
        raise InputError("give one or more scanners, each with a name of its own")
    if sensitivity is not None:
        if len(scanners) > 1:
            raise InputError(
                "`sensitivity_cps_per_kbq` is for one scanner: give each of several its own in a TOML file"
            )
        scanners = [replace(scanners[0], sensitivity_cps_per_kbq=sensitivity)]
    check_range("fwhm_mm", 1 if fwhm_mm is None else fwhm_mm, 1, 30)
    return [
        replace(each, fwhm_mm=fwhm_mm or each.fwhm_mm, tof_fwhm_ps=each.tof_fwhm_ps if tof else None)
        for each in scanners
    ]


def _centred(head: Head, position_mm: Sequence[float]) -> Head:
    if len(position_mm) != 3 or not np.abs(position_mm).max() < 1000:
        raise InputError("`position_mm` must be x, y and z in mm")
    return head.moved(translation(np.array(position_mm) - head.regions.centre_mm))


def _check_in_view(head: Head, chosen: Array | None, scanner: Scanner) -> None:
    if len(outside := np.flatnonzero(~head.in_view(scanner) & (True if chosen is None else chosen))):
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
    events: float | None = None,
    names: NamesLike | None = None,
    activity: ImageLike | None = None,
    uptake: UptakeLike | None = None,
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    tracer: str | None = None,
    dose_mbq: float | None = None,
    weight_kg: float | None = None,
    start_s: float | None = None,
    duration_s: float | None = None,
    isotope: str | None = None,
    suv: float | None = None,
    sensitivity_cps_per_kbq: float | None = None,
    regions: Sequence[str] = (),
    position_mm: Sequence[float] | None = None,
    fwhm_mm: float | None = None,
    tof: bool = True,
    scatter_fraction: float | None = None,
    randoms_fraction: float | None = None,
    risk: float = Plan.risk,
    power: float = Plan.power,
    false_positives: float = Plan.false_positives,
    contrast: float = Plan.contrast,
    subregion_ml: float = Plan.subregion_ml,
    beta: float = Plan.beta,
    directions: int = Plan.directions,
    between_subject: float | None = None,
    test_retest: float | None = None,
) -> DetectResult:
    """Plan a scan: what it could show in each region, how well it measures each, and the subjects that a study needs.

    Give `events`, or a protocol. The options from `dose_mbq` to `suv` are the fields of `Protocol`, and those after
    `tof` the other fields of `Plan`. A protocol's scatter and randoms are modelled, unless their fractions are given.

    Args:
        labels: the regions, as whole numbers with 0 for the background.
        scanner: a built-in scanner's name, a TOML file, a `Scanner`, or several to compare.
        events: the expected number of prompts.
        names: the regions' names.
        activity: an image of the activity, on any grid and in any unit.
        uptake: in place of `activity`, each label's uptake. With neither, they are the tracer's, or FDG's.
        mumap: attenuation in 1/cm. Without it, the head is water.
        hardware: the attenuation of the bed and coils, which `position_mm` does not move.
        tracer: `fdg`, `amyloid`, `raclopride` or `ucb-j`, for its usual uptakes and protocol.
        sensitivity_cps_per_kbq: the NEMA sensitivity, in place of the scanner's.
        regions: report only these, by name, index or pattern. The others still add their counts.
        position_mm: move the whole head so that the labels' centre is here.
        fwhm_mm: the blur of the data, in place of the scanner's.
        tof: use time of flight where the scanner has it.
    """
    given = {"scatter_fraction": scatter_fraction, "randoms_fraction": randoms_fraction}
    fractions: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    plan = Plan(
        1 if events is None else events,
        risk=risk,
        power=power,
        false_positives=false_positives,
        contrast=contrast,
        subregion_ml=subregion_ml,
        beta=beta,
        directions=directions,
        between_subject=between_subject,
        test_retest=test_retest,
        **fractions,
    )
    if events is not None and sensitivity_cps_per_kbq is not None:
        raise InputError("`events` takes the place of a protocol, so it cannot go with `sensitivity_cps_per_kbq`")
    inputs, preset = Inputs(), None if tracer is None else tracer_named(tracer)
    scanners = _scanners(inputs, scanner, fwhm_mm, tof, sensitivity_cps_per_kbq)
    head = planned_head(inputs, inputs.regions(labels, names), activity, uptake, preset, mumap)
    stated = {"dose_mbq": dose_mbq, "weight_kg": weight_kg, "start_s": start_s, "duration_s": duration_s}
    protocol = planned_protocol(inputs, head.regions, preset, events, **stated, isotope=isotope, suv=suv)
    chosen = head.regions.choose(regions) if regions else None
    if position_mm is not None:
        head = _centred(head, position_mm)
    for each in scanners:
        _check_in_view(head, chosen, each)
    fixed = inputs.attenuation("hardware", hardware)
    models = [SystemModel.planned(each, fixed) for each in scanners]
    plans = [plan] * len(models)
    if protocol is not None:
        inputs.notes += [f"There is no hardware map, so the bed and coils are taken to pass {HARDWARE_PASSES:.0%}."] * (
            fixed is None
        )
        head = protocol.in_bq_ml(head)
        plans = [replace(plan, **counted(protocol, head, model, **fractions)) for model in models]
    settings = {
        "scanner": [each.name for each in scanners],
        "fwhm_mm": [each.fwhm_mm for each in scanners],
        "sensitivity_cps_per_kbq": protocol and [each.sensitivity_cps_per_kbq for each in scanners],
        "tracer": tracer,
        "tof": tof and any(each.tof_fwhm_ps for each in scanners),
        "position_mm": position_mm,
        "regions": regions or None,
    }
    result = DetectResult.of([analyse(head, *each) for each in zip(models, plans)], chosen, protocol)
    return replace(result, remarks=inputs.notes, settings=settings, sources=inputs.sources, has_map=mumap is not None)
