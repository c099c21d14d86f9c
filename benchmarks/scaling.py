"""Two threads against one: in each main kernel, and in whole steps with their serial set-up."""

import numpy as np
from bench import timed

import petlens
from petlens.core.compute import each, threads
from petlens.core.head import Head
from petlens.core.volume import Grid
from petlens.detectability.analysis import analyse
from petlens.detectability.counts import CountModel
from petlens.detectability.fisher import information
from petlens.io.images.nifti import read_nifti
from petlens.operators.joseph import Projector
from petlens.operators.lines import LineGrid
from petlens.tracking.sinograms import short_frames


def _gains(jobs, repeats):
    """The counts alternate, so that a busy spell of the machine falls on both."""
    most, found = threads(), []
    for name, job in jobs.items():
        seconds = {1: [], 2: []}
        for count in (2, 1) * repeats:
            petlens.set_threads(count)
            seconds[count].append(timed(job)[0])
        found.append(f"{name} {min(seconds[1]) / min(seconds[2]):.2f}")
    petlens.set_threads(most)
    return ", ".join(found)


def scaling(bench):
    scan, head = petlens.read_scan(bench.scan("40001")), bench.head()
    images = {name: head / f"{name}.nii.gz" for name in ("labels", "activity", "mumap")}

    def detect():
        return petlens.detect(**images, scanner="mmr", events=1e7)

    still, frames, plan = petlens.SystemModel.of(scan), short_frames(scan, 1.0), petlens.Plan(1e7)
    volumes = [read_nifti(images[name]) for name in ("activity", "mumap")]
    analysis = analyse(Head(bench.regions(), *volumes), still, plan)
    model = CountModel.of(still, *volumes, analysis.head.regions.labels.bounds_mm(10.0), plan)
    events, grid = scan.read(scan.blocks(0, 5)), Grid.centred((110, 120, 120), 2.0, np.zeros(3))
    lines = [np.ascontiguousarray(scan.scanner.positions_mm[ends].T) for ends in (events.first, events.second)]
    cells = LineGrid((163, 17, 120, 140), 0.045, 2.0, np.zeros(3))
    kernels = {
        "histogram": lambda: each(lambda blocks: frames.binning.histogram(scan, blocks), scan.batches(scan.blocks())),
        "projector": lambda: Projector(grid).back(Projector(grid).forward(np.ones(grid.shape), *lines), *lines),
        "cells of lines": lambda: cells.backproject(cells.project(np.ones(cells.cube.shape))),
        "Fisher pass": lambda: information(model, analysis.patterns, np.empty((0, 3)), 2.0),
    }
    yield "Two threads over one, in kernels", _gains(kernels, 3), "", None
    steps = {
        "index and histogram": lambda: short_frames(petlens.read_scan(bench.scan("40001")), 1.0),
        "`motion`": lambda: petlens.motion(scan),
        "`detect`": detect,
    }
    yield "Two threads over one, in whole steps", _gains(steps, 2), "", None
