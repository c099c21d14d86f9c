"""Mutates and cuts every kind of input. A reader must return, or raise InputError.

    NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=/tmp/bounds python tests/fuzz.py 10000

runs that many under a cap of 2 GB and 10 s each. The test suite runs a few hundred.
"""

import json
import sys
import tempfile
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from ge_makers import write_list, write_norm
from makers import write_container, write_slices
from test_petsird import MODULES, block_scanner, write_with_package

import petlens
from petlens.core.scan import Acquisition
from petlens.core.volume import Grid, Volume
from petlens.io import injection, scanner_file, site_file
from petlens.io.images import mr, volumes
from petlens.io.images.nifti import write_nifti
from petlens.io.poses.realignments import read_realignment, write_itk
from petlens.io.poses.transforms import lta_text, read_rigid
from petlens.io.scans import read_norm
from petlens.io.tables import region_tables
from petlens.operators.binning import binning_for

TOKENS = [b"nan", b"-1", b"1e999", b"99999999999", b"0", b"\0", b'"', b"\n", b",", b"\xff\xff\xff\x7f", b"\xff" * 9]


def scan(path):
    found = petlens.read_scan(path)
    found.efficiency()
    found.live_fractions(found.blocks())
    if found.singles is not None:
        found.singles.mean_cps(0, 1)
    found.frame_edges_s(1.0)
    events = [found.read(found.blocks(), delayed) for delayed in (False, True)]
    assert all(each.first.max(initial=0) < len(found.scanner.live) for each in events)
    if found.scanner.name == "mmr":
        BINNING.histogram(found, found.blocks())


def image(path):
    found = volumes.read_image(path)
    volumes.as_activity(found)
    volumes.as_labels(found)


BINNING = binning_for(scanner_file.read_scanner("mmr"), np.zeros(3), 20, (4, 3, 16))


def targets(folder):
    """(the file to mutate, how to read it)."""
    grid = Grid.centred((6, 6, 3), 4.0, np.zeros(3))
    volume, poses = (
        Volume(np.arange(108, dtype="f4").reshape(grid.shape), grid.affine),
        petlens.Poses(np.arange(2.0), np.ones(2), np.full((2, 6), 0.01)),
    )
    petlens.simulate(activity=volume, duration_s=0.02, prompts_per_s=2e4).save(folder)
    header, payload = (folder / "scan.l.hdr").read_bytes(), (folder / "scan.l").read_bytes()
    for name in ("a.nii", "a.nii.gz"):
        write_nifti(folder / name, volume)
    write_nifti(folder / "mr.nii", volume.holding(np.stack([volume.data] * 2, -1)))
    write_itk(folder / "a.tfm", poses)
    volume.data.tofile(folder / "a.v")
    sizes = "".join(
        f"matrix size [{n}] := {size}\nscaling factor (mm/pixel) [{n}] := 4\n" for n, size in enumerate(grid.shape, 1)
    )
    texts = {
        "a.hv": (
            "!INTERFILE :=\nname of data file := a.v\npatient orientation := head_in\npatient rotation := supine\n"
            "number format := float\nnumber of bytes per pixel := 4\nimagedata byte order := LITTLEENDIAN\n"
        )
        + sizes,
        "mr.json": json.dumps({"AcquisitionTime": "12:00:01.5", "RepetitionTimePreparation": [2, 3], "NumberShots": 1}),
        "names.csv": "index,name,uptake,group\n1,one,1.5,a\n2,two,3,a\n",
        "a.lta": lta_text(poses.matrices[0], grid, grid),
        "site.toml": 'format_version = 1\nscanner = "mmr"\ndetectors = 32256\nnorm = false\ncalibration = 3.1\n'
        + 'axes = "LPS"\nturn_deg = 11.4\noffset_mm = [0.0, 1.5, -2]\n',
        "yrt.csv": "0,1,0,0,0,0,1,0,0,0,0,1,0,0\n10,1,0,0,0.5,0,1,0,1.5,0,0,1,-2,0\n",
        "pet.json": (
            '{"ScanStart": 5, "InjectionStart": 0, "FrameTimesStart": [5, 7], "FrameDuration": [2, 4], '
            '"InjectedRadioactivity": 185, "InjectedRadioactivityUnits": "MBq", "BodyWeight": 70}'
        ),
        "lut.txt": "# colours\n1 one 1 2 3 0\n2 two 4 5 6 0\n",
        "gtm.stats.dat": "1 17 Left-Hippocampus subcort_gm 473 174.083 1.406 0.1216\n",
        "a.stats": "# ColHeaders Index SegId NVoxels Volume_mm3 StructName Mean\n1 17 473 473.0 Left-Hippocampus 1.4\n",
        "confounds.tsv": "trans_x trans_y trans_z rot_x rot_y rot_z max_tot\n0.1 0.2 0.3 0.001 0.002 0.003 0.5\n",
        "rp_a.txt": "0 0 0 0 0 0\n0.1 0.2 0.3 0.001 0.002 0.003\n",
        "a.par": "0 0 0 0 0 0\n0.001 0.002 0.003 0.1 0.2 0.3\n",
        "a.1D": "1 0 0 1 0 1 0 2 0 0 1 3\n",
        "a.toml": (
            "rings = 8\ncrystals_per_ring = 64\nradius_mm = 80\nring_pitch_mm = 4.0\nfwhm_mm = 4\n"
            "energy_window_kev = [400, 600]\n"
        ),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    norms = []
    scanner = block_scanner()
    scanner.module_singles_unit_idx_lu_ts = [[0] * MODULES]
    scanner.singles_histogram_energy_bin_edges = scanner.event_energy_bin_edges
    scans = [folder / "scan.l", folder / "scan.l.hdr", write_with_package(folder / "a.petsird", 300, 20, scanner)]
    if find_spec("h5py"):
        events = np.arange(400)
        ends = (events % 45, events % 200), (events % 44, events % 200 + 224)
        scans.append(write_list(folder / "a.BLF", events // 20, *ends, events % 90 - 45, np.ones((1, 45, 448))))
        norms.append(write_norm(folder / "norm.h5", np.ones((45, 448)), np.full((16, 357), 4500)))
    scans += [write_container(kind, folder / kind / "list", header, payload) for kind in ("dcm", "inside", "ptd")]
    return [
        *((path, scan) for path in scans),
        *((path, read_norm) for path in norms),
        (folder / "yrt.csv", lambda path: petlens.PoseFile(path).read(petlens.read_scan(folder / "scan.l"))),
        *(
            (path, image)
            for path in (
                folder / "a.nii",
                folder / "a.nii.gz",
                folder / "a.hv",
                min(write_slices(folder / "slices", [volume]).iterdir()),
            )
        ),
        *(
            (folder / name, lambda path: read_realignment(path, image=folder / "a.nii"))
            for name in ("a.tfm", "rp_a.txt", "a.par", "a.1D", "confounds.tsv")
        ),
        *((folder / name, region_tables.read_uptake) for name in ("names.csv", "gtm.stats.dat", "a.stats")),
        (folder / "lut.txt", region_tables.read_names),
        (folder / "names.csv", region_tables.read_groups),
        (folder / "a.lta", read_rigid),
        (folder / "site.toml", site_file.read_site),
        (folder / "pet.json", lambda path: injection.described_by(Acquisition(), path, None, False)),
        (folder / "true_pose.tsv", lambda path: petlens.PoseFile(path).read()),
        (folder / "mr.json", lambda path: mr.read_mr([folder / "mr.nii"])),
        (folder / "a.toml", scanner_file.read_scanner),
    ]


def mutated(content, random):
    content = bytearray(content)
    for _ in range(random.integers(1, 4)):
        place, token = int(random.integers(len(content) + 1)), TOKENS[random.integers(len(TOKENS))]
        match random.integers(6):
            case 0:
                del content[place:]
            case 1:
                del content[place : place + int(random.integers(1, 20))]
            case 2:
                content[place:place] = token
            case 3:
                content[place : place + len(token)] = token
            case _:
                content[place : place + 1] = random.bytes(1)
    return bytes(content)


def fuzz(folder, count, before_each=lambda: None):
    cases, outcomes = targets(folder), Counter()
    for path, read in cases:
        read(path)
    for number in range(count):
        path, read = cases[number % len(cases)]
        clean = path.read_bytes()
        path.write_bytes(mutated(clean, np.random.default_rng(number)))
        before_each()
        try:
            with warnings.catch_warnings(action="ignore"):
                read(path)
            outcomes["read"] += 1
        except petlens.InputError:
            outcomes["refused"] += 1
        except Exception as error:
            outcomes[
                f"{path.name}: {error!r:.150}, such as case {number}"
                if count < 1000
                else f"{path.name}: {error!r:.150}"
            ] += 1
        path.write_bytes(clean)
    return outcomes


if __name__ == "__main__":
    import resource
    import signal

    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    with tempfile.TemporaryDirectory() as scratch:
        found = fuzz(Path(scratch), int(sys.argv[1]), lambda: signal.alarm(10))
    print(*found.items(), sep="\n")
    sys.exit(found.keys() != {"read", "refused"})
