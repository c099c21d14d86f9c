"""A BIDS cohort, scan by scan on a Dask cluster, and its summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from petlens.core import compute
from petlens.core.errors import InputError, check_range
from petlens.core.volume import SIGMA_PER_MAD
from petlens.io.bids import find_scans
from petlens.io.outputs.folder import Stage
from petlens.io.site_file import Site, read_site, site_path
from petlens.io.tables.delimited import write_table
from petlens.io.text import PathLike
from petlens.report.content import Section
from petlens.workflows.arguments.inputs import Inputs
from petlens.workflows.cohorts import derivatives
from petlens.workflows.cohorts.cluster import run_scans
from petlens.workflows.results.base import Result

OUTLIER_Z, OUTLIER_SHARE = 3.5, 0.2  # the second keeps a very even cohort from having outliers
MEASURES = {
    "mean_displacement_mm": "motion",
    "max_displacement_mm": "a large movement",
    "hidden_contrast": "hidden contrast",
}


@dataclass(eq=False)
class CohortResult(Result):
    """The state of a cohort's derivatives.

    Attributes:
        table: a row per scan, failures and outliers first.
        processed: the scans that this call worked on and completed.
        failed: the cause for each scan that failed in this call.
    """

    command = "bids"
    title = "Cohort"
    table: pd.DataFrame
    processed: list[str]
    failed: dict[str, str]

    def _stages(self) -> list[Stage]:
        return [Stage("group", {}, {}, {"group.tsv": partial(write_table, table=self.table)})]

    def _describe(self) -> list[Section]:
        from petlens.report.cohort import cohort_section

        return [cohort_section(self.table)]


def cohort_table(names: list[str], out: Path) -> pd.DataFrame:
    """An outlier is `OUTLIER_Z` robust standard deviations, and at least `OUTLIER_SHARE`, above the median."""
    records = [derivatives.read_record(out, name) for name in names]
    rows = [
        {"scan": name, "status": record.get("status", "not processed"), **record.get("summary", {})}
        for name, record in zip(names, records)
    ]
    table = pd.DataFrame(rows).reindex(
        columns=["scan", "status", *MEASURES, "needs_correction", "prompts", "dose_kept", "bias_uncorrected"]
    )
    values = table[list(MEASURES)].astype(float)
    excess = values - values.median()
    scores = (
        excess / np.maximum(SIGMA_PER_MAD * excess.abs().median(), OUTLIER_SHARE / OUTLIER_Z * values.median())
    ).fillna(0)
    reasons = scores.idxmax(axis=1).map(MEASURES).where(scores.max(axis=1) > OUTLIER_Z)
    done = table["status"] == "done"
    table.insert(2, "outlier", reasons.where(done, table["status"]))
    urgency = scores.max(axis=1).where(done, np.inf)
    return table.loc[urgency.sort_values(ascending=False, kind="stable").index].reset_index(drop=True)


def bids(
    bids_dir: PathLike,
    out_dir: PathLike,
    level: str,
    *,
    participants: Sequence[str] = (),
    sessions: Sequence[str] = (),
    runs: Sequence[str] = (),
    freesurfer: PathLike | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    use_pet_json: bool = True,
    **options: Any,
) -> CohortResult:
    """Process the scans of a BIDS dataset, or summarise them. Unlike the other commands, this one writes as it goes.

    Args:
        bids_dir: a dataset with list mode in sourcedata/sub-*/[ses-*/]pet/.
        out_dir: the folder of derivatives.
        level: `participant` runs every scan that is not up to date; `group` writes group.tsv and report.html.
        participants: only these subjects.
        sessions: only these sessions.
        runs: only these runs.
        freesurfer: FreeSurfer's subjects folder, if it is not under derivatives/.
        scheduler: the address of a running Dask scheduler, in place of a local cluster.
        workers: processes in the local cluster; with 1, scans run here, one by one.
        use_pet_json: take each scan's frames, injection, dose and weight from its sidecar.
        **options: options of `run`; `axes`, `orientation`, `isotope` and `injection_s`, as in `read_scan`; and
            `use_mr=False` to take no poses from MR series.
    """
    root, out = Path(bids_dir).resolve(), Path(out_dir).resolve()
    if level not in ("participant", "group"):
        raise InputError(f"unknown level {level!r}: choose participant or group")
    if root == out:
        raise InputError("OUT_DIR must not be the dataset itself")
    if freesurfer is not None and not Path(freesurfer).is_dir():
        raise InputError(f"{freesurfer} is not a folder")
    check_range("workers", 1 if workers is None else workers, 1, 1024)
    freesurfer = None if freesurfer is None else Path(freesurfer).resolve()
    scans = find_scans(root, participants, sessions, runs, freesurfer, use_pet_json)
    names = [scan.name for scan in scans]
    if level == "group":
        result = CohortResult(cohort_table(names, out), [], {})
        if (result.table["status"] == "not processed").all():
            raise InputError(f"{out} holds no results: run the participant level first")
        result.save(out)
        return result
    derivatives.describe_dataset(out)
    if "names" in options:
        options["names"] = Path(options["names"]).resolve()
    if not isinstance(site := options.get("site"), Site | None):
        options["site"] = read_site(site_path(site))
    if "merge" in options:
        options["merge"] = Inputs().groups(options["merge"])
    due = [scan for scan in scans if not derivatives.is_current(scan, out, options)]
    outcomes = run_scans(due, out, options, scheduler, workers)
    processed, failed = [], {}
    for scan, cause in compute.progress(outcomes, len(due), "Scans"):
        if cause is None:
            processed.append(scan.name)
        else:
            failed[scan.name] = cause
            derivatives.record_failure(scan, out)
    return CohortResult(cohort_table(names, out), sorted(processed), dict(sorted(failed.items())))
