"""Whole commands from the shell, at their defaults, each with the time that STIR needs to histogram the same file."""

import os
import shutil
import sys
import tempfile
from dataclasses import replace

from bench import measured_process, petlens_process
from geometry_checks import BRIEF
from motion_checks import mr_series
from peers import stir_seconds
from stir_checks import stir_osem
from subjects import HOUR_FRAMES, scanned

import petlens

STIR_ITERATIONS = 4  # which reach the resolution of our default image


def _command(bench, *arguments):
    """Seconds, and those with the peak memory in words. The folder is new, so nothing is resumed."""
    shutil.rmtree(out := bench.work / "out", ignore_errors=True)
    seconds, memory_gb = petlens_process(*arguments, "-o", out)
    return seconds, f"{seconds:.{int(seconds < 20)}f} s, {memory_gb:.1f} GB"


def _head(bench):
    return "--mumap", bench.head() / "mumap.nii.gz", "--labels", bench.head() / "labels.nii.gz"


def _maps(folder):
    return [part for name in ("mumap", "hardware", "labels") for part in (f"--{name}", folder / f"{name}.nii.gz")]


def _beside_histogram(bench, scan, words, commands):
    theirs_s = stir_seconds(bench, scan)
    for name, options in commands.items():
        seconds, said = _command(bench, name, scan, *options)
        yield f"`{name}`, {words}", said, f"lm_to_projdata {theirs_s:.0f} s, to histogram only", theirs_s / seconds


def compiled(bench):
    """Not a measure: fills the cache of kernels."""
    _command(bench, "run", bench.scan("still100"), *_head(bench), "--stop", 30)
    _command(bench, "run", scanned(bench, "brief_other", replace(BRIEF["brief_other"], scanner="signa"))[1])
    return ()


def study(bench):
    yield from _beside_histogram(
        bench, bench.scan("40001"), "300 s and 105 M events", {"motion": (), "run": _head(bench)}
    )


def large(bench):
    yield from _beside_histogram(
        bench, bench.repeated("40073", 100_000_000, 10), "48 min and 1,000 M events", {"run": _head(bench)}
    )


def hour(bench):
    folder, scan = scanned(bench, "hour")
    yield from _beside_histogram(bench, scan, "an hour of raclopride, 46 M events", {"motion": ()})
    line = "recon", scan, "--poses", folder / "pose.tsv", *_maps(folder)
    (one_s, one), (many_s, many) = _command(bench, *line), _command(bench, *line, "--frames", HOUR_FRAMES)
    yield "`recon` of that hour, in one frame", one, "", None
    yield "The same in 28 frames", f"{many}: {many_s / one_s:.1f} times as long", "", None


def image(bench):
    scan, mumap = bench.scan("still100"), bench.head() / "mumap.nii.gz"
    seconds, said = _command(bench, "recon", scan, "--mumap", mumap)
    likelihood = petlens.system_model(scan, mumap=mumap).likelihood()
    theirs_s = stir_osem(bench, scan, likelihood, STIR_ITERATIONS, saved_every=21 * STIR_ITERATIONS)
    theirs = "lm_to_projdata {:.0f} s and OSMAPOSL {:.0f} s, given our corrections".format(*theirs_s)
    yield "`recon`, file to image, 30 M prompts", said, theirs, sum(theirs_s) / seconds


def others(bench):
    scan, head = bench.scan("still100"), bench.head()
    given = "--mumap", head / "mumap.nii.gz"
    yield "The same with 1 mm voxels", _command(bench, "recon", scan, *given, "--voxel", 1)[1], "", None
    yield "`audit` of that scan", _command(bench, "audit", scan, head / "activity.nii.gz", *given)[1], "", None
    line = "motion", bench.scan("40001"), "--mr", mr_series(bench), "--mr-start", 0, "--tr", 2
    yield "`motion --mr`, 300 s and 100 volumes", _command(bench, *line)[1], "", None
    for scanner in ("mmr", "signa", "vision", "hrrt"):
        folder, scan = scanned(bench, "brief_other", replace(BRIEF["brief_other"], scanner=scanner))
        words = f"`run --hardware`, 40 s on the {scanner}, {petlens.info(scan).prompts / 1e6:.0f} M prompts"
        yield words, _command(bench, "run", scan, *_maps(folder))[1], "", None


def demo(bench):
    with tempfile.TemporaryDirectory(dir=bench.work) as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        first_s, later_s = (
            measured_process([sys.executable, "-m", "petlens", "demo", "-o", f"{folder}/{run}"], env=environment)[0]
            for run in range(2)
        )
    yield "`demo`, on first use and later", f"{first_s:.0f} and {later_s:.0f} s", "", None
