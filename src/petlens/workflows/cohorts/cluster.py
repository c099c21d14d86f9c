"""Runs a cohort's scans on Dask, each in a process of its own, or else one by one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import compute
from petlens.core.errors import InputError
from petlens.io.bids import BidsScan
from petlens.workflows.cohorts import derivatives

WORKER_BYTES = 4e9


def _attempt(scan: BidsScan, out: Path, options: Mapping[str, Any], threads: int, gpu: bool) -> str | None:
    """None, or why the scan failed. No fault in one scan may stop the others."""
    try:
        compute.set_threads(threads)
        compute.set_device("cuda" if gpu else "cpu")
        derivatives.process(scan, out, options)
    except Exception as error:
        return str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
    return None


def local_cluster(workers: int) -> Any:
    """Processes that take one scan each, and listen on the loopback interface alone."""
    from distributed import LocalCluster

    loopback = "127.0.0.1:0"
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=loopback,
        worker_dashboard_address=loopback,
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
        silence_logs=50,
    )


def run_scans(
    scans: list[BidsScan], out: Path, options: Mapping[str, Any], scheduler: str | None, workers: int | None
) -> Iterator[tuple[BidsScan, str | None]]:
    """Each scan as it ends, with None or the cause of its failure."""
    if not scans:
        return
    if scheduler is None and workers is None:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else np.inf
        workers = max(int(min(compute.threads() // 2, memory // WORKER_BYTES)), 1)
    workers = min(workers or 1, len(scans))
    if scheduler is None and workers <= 1:
        yield from ((scan, _attempt(scan, out, options, compute.threads(), compute.on_gpu())) for scan in scans)
        return
    from distributed import Client, KilledWorker, as_completed

    with ExitStack() as stack:
        client = stack.enter_context(Client(scheduler or stack.enter_context(local_cluster(workers)), timeout=20))
        # A scheduler's workers were given their cores as task slots, so each scan there takes one.
        threads = 1 if scheduler else max(compute.threads() // workers, 1)
        futures = {
            client.submit(_attempt, scan, out, options, threads, compute.on_gpu(), pure=False): scan for scan in scans
        }
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except KilledWorker:
                yield futures[future], "every worker that took it was killed, perhaps for lack of memory"
