"""Runs STIR and libparallelproj."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
from functools import partial

import numpy as np
from bench import measured_process, timed

import petlens
from petlens.core.compute import threads
from petlens.io.listmode import petlink
from petlens.io.scans import read_norm


def stir_environment(bench):
    return os.environ | {
        "STIR_CONFIG_DIR": str(bench.peers / "share/STIR-6.3/config"),
        "OMP_NUM_THREADS": str(threads()),
    }


def stir_seconds(bench, header):
    folder = bench.work / "stir"
    folder.mkdir(exist_ok=True)
    for template in (bench.peers / "share/doc/STIR-6.3/examples/Siemens-mMR").glob("template_span11.*"):
        shutil.copy(template, folder)
    (folder / "all.fdef").write_text("1 100000\n")
    keys = {
        "input file": header,
        "output filename prefix": "all",
        "template_projdata": "template_span11.hs",
        "frame_definition file": "all.fdef",
        "store prompts": 1,
        "store delayeds": 0,
    }
    (folder / "job.par").write_text(
        "lm_to_projdata Parameters:=\n" + "".join(f"{key} := {value}\n" for key, value in keys.items()) + "End :=\n"
    )
    return measured_process([bench.peers / "bin/lm_to_projdata", "job.par"], cwd=folder, env=stir_environment(bench))[0]


def peer_projector(bench, grid, starts_mm, ends_mm):
    """Seconds per line for libparallelproj, forward and back."""
    os.environ["OMP_NUM_THREADS"] = str(threads())
    library, count = ctypes.CDLL(bench.peers / "lib/libparallelproj_c.so"), starts_mm.shape[1]
    arrays = [
        np.ascontiguousarray(each, "f4")
        for each in (starts_mm.T, ends_mm.T, np.ones(grid.shape), grid.affine[:3, 3], grid.voxel_mm, np.zeros(count))
    ]
    shape = np.array(grid.shape, "i4")
    arguments = [
        *(ctypes.c_void_p(each.ctypes.data) for each in arrays),
        ctypes.c_int64(count),
        ctypes.c_void_p(shape.ctypes.data),
    ]
    seconds = []
    for call in (library.joseph3d_fwd, library.joseph3d_back):
        started_s = time.process_time()
        runs_s = [timed(partial(call, *arguments))[0] for _ in range(2)]
        cores = (time.process_time() - started_s) / sum(runs_s)
        if cores < 0.7 * threads():
            sys.exit(f"libparallelproj got {cores:.1f} of {threads()} cores, so the comparison would be unfair")
        seconds.append(min(runs_s) / count)
    return seconds


def norm(bench):
    """Not speed: our efficiencies against STIR's, over a sinogram of the direct and the first oblique planes."""
    folder, scanner = bench.work / "stir", petlens.read_scan(bench.scan("hot")).scanner
    folder.mkdir(exist_ok=True)
    text = (bench.peers / "share/doc/STIR-6.3/examples/Siemens-mMR/template_span11.hs").read_text()
    for key, value in {
        r"matrix size \[4\]": "3",
        r"matrix size \[2\]": "{63,64,63}",
        r"(minimum|maximum) ring difference per segment": "{-1,0,1}",
    }.items():
        text = re.sub(rf"({key} *:=).*", rf"\g<1> {value}", text)
    (folder / "span1.hs").write_text(text)
    (folder / "template_span11.s").touch()
    keys = (
        "input file := span1.hs\noutput filename := efficiency\nuse data (1) or set to one (0) := 0\napply (1) or "
        "undo (0) correction := 0\nBin Normalisation type := from ECAT8\nBin Normalisation From ECAT8 :=\n"
        f"normalisation filename := {bench.data('mmr/norm.n.hdr')}\nEnd Bin Normalisation From ECAT8 :=\n"
    )
    (folder / "norm.par").write_text(f"correct_projdata Parameters :=\n{keys}END :=\n")
    subprocess.run(
        [bench.peers / "bin/correct_projdata", "norm.par"],
        cwd=folder,
        check=True,
        capture_output=True,
        env=stir_environment(bench),
    )
    theirs = np.fromfile(folder / "efficiency.s", "<f4")
    bins = np.arange(petlink.PLANE_BINS).reshape(252, 1, 344)  # STIR stores each segment by view, plane and radial bin
    segments = [bins + np.arange(*planes)[:, None] * petlink.PLANE_BINS for planes in ((64, 127), (0, 64), (127, 190))]
    addresses = np.concatenate(segments, axis=None).astype("u4")
    efficiency = read_norm(bench.data("mmr/norm.n")).efficiency(scanner)
    ours = efficiency.of_pairs(*petlink.decode(addresses, delayed=True))
    yield (
        "Norm efficiencies of 16 M bins, largest difference",
        f"{np.abs(ours - theirs.ravel()).max():.0e}",
        "correct_projdata",
        None,
    )
