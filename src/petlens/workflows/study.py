"""The experiments of the two papers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import progress, without_blas_threads
from petlens.core.errors import InputError, check_range
from petlens.core.poses import Poses, brain_points_mm
from petlens.core.scan import Scan
from petlens.io.outputs.folder import Sources, Stage, Writer
from petlens.io.scans import read_scan
from petlens.io.tables.delimited import write_table
from petlens.report.content import Section
from petlens.tracking import experiment
from petlens.tracking.regression import during
from petlens.tracking.sinograms import short_frames
from petlens.workflows.arguments.inputs import Inputs, LabelsLike, PosesLike, ScanLike
from petlens.workflows.detect import detect
from petlens.workflows.results.base import Result
from petlens.workflows.results.detect import DetectResult
from petlens.workflows.simulate import simulate


@dataclass(eq=False)
class MotionStudy(Result):
    """`trials` has each method's MMD in mm, by series and d."""

    command = "study motion"
    title = "Head pose by PCA regression: the published comparison"
    trials: pd.DataFrame
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def summary(self) -> pd.DataFrame:
        """The paper's table."""
        return experiment.summary(self.trials)

    def _stages(self) -> list[Stage]:
        tables = {
            "mmd.tsv": self.trials,
            "summary.tsv": self.summary,
            "wilcoxon.tsv": experiment.wilcoxon_tests(self.trials),
        }
        files: dict[str, Writer] = {name: partial(write_table, table=table) for name, table in tables.items()}
        return [Stage("study", self.sources, self.settings, files)]

    def _describe(self) -> list[Section]:
        from petlens.report.studies import motion_study_section

        section = motion_study_section(self.trials, self.summary, experiment.wilcoxon_tests(self.trials))
        section.notes = self.remarks
        return [section]


@dataclass(eq=False)
class DetectabilityStudy(Result):
    """`table` is regions.tsv, with the information under each of the paper's norms.

    `limits` is the result of `detect` that it comes from, unless the study was loaded.
    """

    command = "study detectability"
    title = "The local geometry of PET reconstruction: the published figures"
    table: pd.DataFrame
    limits: DetectResult | None = None

    @property
    def slopes(self) -> list[float]:
        """Of log information against log volume, under each norm."""
        seen = self.table.query("information_beta_0 > 0")
        if seen["volume_ml"].nunique() < 2:
            return [np.nan] * 3
        return [
            float(np.polyfit(np.log(seen["volume_ml"]), np.log(seen[f"information_beta_{beta}"]), 1)[0])
            for beta in range(3)
        ]

    def _stages(self) -> list[Stage]:
        assert self.limits is not None
        settings = self.limits.all_settings
        files: dict[str, Writer] = {"norms.tsv": partial(write_table, table=self.table)}
        return [Stage("study", self.limits.sources, settings, files, {"slopes": self.slopes})]

    def _describe(self) -> list[Section]:
        from petlens.report.studies import detectability_study_section

        assert self.limits is not None
        section = detectability_study_section(self.table, self.limits.dose, self.slopes)
        section.notes = self.limits.remarks
        return [section]


@contextmanager
def _scan_for(source: ScanLike | None, trace: Poses, inputs: Inputs, **options: Any) -> Iterator[Scan]:
    if source is not None:
        yield inputs.scan(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        simulation = simulate(poses=trace, duration_s=float(trace.onset_s[-1] + trace.duration_s[-1]), **options)
        simulation.write_scan(Path(folder, "scan.l"))
        inputs.sources |= simulation.sources
        yield read_scan(Path(folder, "scan.l"))


def _volumes(trace: Poses, duration_s: float, tr_s: float | None) -> Poses:
    """The dense series within the scan: the trace's own rows, or its mean over each TR."""
    if tr_s is not None:
        check_range("tr_s", tr_s, 0.05, 120)
        onset_s = np.arange(
            max(trace.onset_s[0], 0), min(trace.onset_s[-1] + trace.duration_s[-1], duration_s) - tr_s + 1e-6, tr_s
        )
        edges_s = np.arange(0, duration_s + tr_s / 8, tr_s / 8)
        slots = Poses(onset_s, np.full(len(onset_s), tr_s), np.zeros((len(onset_s), 6)))
        trace = Poses(slots.onset_s, slots.duration_s, during(edges_s, trace.at(edges_s[1:] - tr_s / 16), slots))
    trace = trace[(trace.middle_s >= 0) & (trace.middle_s <= duration_s)]
    if len(trace) <= max(experiment.DECIMATIONS):
        raise InputError(
            f"too few poses: a trace has {len(trace)} within its scan, and the study needs over "
            f"{max(experiment.DECIMATIONS)}"
        )
    return trace.composed(np.eye(4), np.linalg.inv(trace.matrices[0]))


def _motion(
    traces: Sequence[PosesLike],
    scans: Sequence[ScanLike] = (),
    labels: LabelsLike | None = None,
    tr_s: float | None = None,
    seed: int = 0,
    **simulation: Any,
) -> MotionStudy:
    if not traces or (scans and len(scans) != len(traces)):
        raise InputError(f"there are {len(scans)} scans for {len(traces)} traces: give a trace for each scan")
    if scans and simulation:
        raise InputError("`activity`, `mumap` and `prompts_per_s` are for simulated scans, and scans were given")
    inputs, tables = Inputs(), []
    sources: Sources = {}
    centroids_mm = None if labels is None else inputs.regions(labels).centroids_mm
    for series, given in enumerate(progress(traces, len(traces), "Series"), 1):
        trace = inputs.poses(None, given)
        _volumes(trace, float(trace.onset_s[-1] + trace.duration_s[-1]), tr_s)
        with _scan_for(scans[series - 1] if scans else None, trace, inputs, seed=seed + series, **simulation) as scan:
            truth = _volumes(trace, scan.duration_s, tr_s)
            frames = short_frames(scan, float(np.median(np.diff(truth.middle_s))))
        points_mm = brain_points_mm(frames.centre_mm) if centroids_mm is None else centroids_mm
        tables.append(experiment.trials(frames, truth, points_mm).assign(series=series))
        sources |= {
            f"{role} {series}" if role in ("scan", "poses") else role: paths for role, paths in inputs.sources.items()
        }
    trials = pd.concat(tables, ignore_index=True)[["series", "group", "furthest_mm", "d", *experiment.METHODS]]
    settings = {"tr_s": tr_s, "seed": seed, "prompts_per_s": simulation.get("prompts_per_s")}
    remarks = [] if scans else ["The scans are simulated, each driven by one of the traces."]
    return MotionStudy(trials, settings, remarks=remarks, sources=sources)


@without_blas_threads
def study(kind: str, **options: Any) -> MotionStudy | DetectabilityStudy:
    """Repeat one of the two published experiments.

    Args:
        kind: `motion` or `detectability`.
        **options: for `motion`: `traces`, dense poses; `scans`, one per trace, or none to have them simulated with the
            options of `simulate`; `labels`; and `tr_s`, to average the traces over volumes of that length.
            For `detectability`: those of `detect`, with the paper's TruePoint scanner and 3 million events by default.
    """
    if kind == "motion":
        return _motion(**options)
    if kind != "detectability":
        raise InputError(f"unknown study {kind!r}: choose motion or detectability")
    if isinstance(options.get("scanner"), list | tuple) and len(options["scanner"]) > 1:
        raise InputError("the study takes one `scanner`")
    limits = detect(**{"scanner": "truepoint", "events": 3e6, **options})
    plain = limits.table["information_beta"] * limits.table["volume_ml"] ** limits.plan.beta
    norms = {f"information_beta_{beta}": plain / limits.table["volume_ml"] ** beta for beta in range(3)}
    return DetectabilityStudy(limits.table.assign(**norms), limits)
