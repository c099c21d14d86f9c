"""Speed and memory, each beside a peer in the same run. Installs the peers, and rewrites its rows in
docs/performance.md."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import registration
from bench import ROOT, Bench, measured_process, petlens_process, timed
from threadpoolctl import threadpool_limits

import petlens
from petlens.core.compute import threads
from petlens.core.volume import Grid
from petlens.io import petlink
from petlens.io.nifti import write_nifti
from petlens.io.scans import read_norm
from petlens.physics.joseph import Projector
from petlens.reconstruction.osem import SUBSETS, Likelihood, osem
from petlens.reconstruction.preview import image_grid, with_scatter
from petlens.reconstruction.sensitivity import sensitivity
from petlens.tracking.sinograms import short_frames
from petlens.workflows.corrections import Corrections

SPAN_11_LINES = 344 * 252 * 837
HISTOGRAM = (
    "import sys, petlens; from petlens.tracking.sinograms import short_frames; "
    "short_frames(petlens.read_scan(sys.argv[1]), float(sys.argv[2]))"
)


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
    environment = os.environ | {
        "STIR_CONFIG_DIR": str(bench.peers / "share/STIR-6.3/config"),
        "OMP_NUM_THREADS": str(threads()),
    }
    return measured_process([bench.peers / "bin/lm_to_projdata", "job.par"], cwd=folder, env=environment)[0]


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
    return [
        timed(lambda call=call: call(*arguments), 2)[0] / count
        for call in (library.joseph3d_fwd, library.joseph3d_back)
    ]


def histogram(bench):
    short, long = (bench.repeated("40001", 20_000_000, copies) for copies in (1, 10))
    ours_s, theirs_s = timed(lambda: short_frames(petlens.read_scan(short), 1.0), 3)[0], stir_seconds(bench, short)
    yield (
        "Index and histogram 20 M events into 1 s frames",
        f"{ours_s:.2f} s",
        f"lm_to_projdata {theirs_s:.1f} s",
        theirs_s / ours_s,
    )
    one, ten = (measured_process([sys.executable, "-c", HISTOGRAM, *given])[1] for given in ((short, 1), (long, 10)))
    yield "Its peak memory, at 20 M and 200 M events", f"{one:.2f} and {ten:.2f} GB", "", None


def tracker(bench):
    petlens.motion(bench.scan("hot"), frame_s=5)
    ours_s, theirs_s = (
        petlens_process("motion", bench.scan("40001"), "-o", bench.work / "out")[0],
        stir_seconds(bench, bench.scan("40001")),
    )
    yield (
        "`motion`, file to report, 300 s and 105 M events",
        f"{ours_s:.0f} s",
        f"lm_to_projdata {theirs_s:.0f} s, to histogram only",
        theirs_s / ours_s,
    )


def detect(bench):
    head, scanner = bench.head(), petlens.read_scan(bench.scan("hot")).scanner
    options = {"activity": head / "activity.nii.gz", "mumap": head / "mumap.nii.gz", "scanner": "mmr", "events": 1e7}

    def whole():
        result = petlens.detect(head / "labels.nii.gz", **options)
        return result.table, result.hidden_contrast

    pairs = petlink.decode(
        np.random.default_rng(0).integers(petlink.ADDRESSES, size=1_000_000).astype("u4"), delayed=True
    )
    theirs_s = (
        SPAN_11_LINES
        * peer_projector(bench, bench.regions().labels.grid, *(scanner.positions_mm[ends].T for ends in pairs))[0]
    )
    ours_s, words = timed(whole, 2)[0], [word for key, value in options.items() for word in (f"--{key}", value)]
    yield (
        "`detect`, 136 regions, subregions and map",
        f"{ours_s:.1f} s",
        f"libparallelproj {theirs_s:.0f} s, one span-11 forward projection",
        theirs_s / ours_s,
    )
    from scipy.spatial import KDTree

    atlas = petlens.io.nifti.read_nifti(bench.shared / "data/atlas/aparc+aseg_mni152.nii.gz")
    voxels, parcels = np.argwhere(atlas.data), np.zeros(atlas.data.shape, "i2")
    parcels[atlas.data > 0] = 1 + KDTree(np.random.default_rng(0).permutation(voxels)[:1000]).query(voxels)[1]
    write_nifti(bench.work / "parcels.nii", atlas.holding(parcels))
    few = petlens_process("detect", "--labels", head / "labels.nii.gz", *words, "-o", bench.work / "out")[1]
    many = petlens_process(
        "detect",
        "--labels",
        bench.work / "parcels.nii",
        "--activity",
        bench.shared / "data/pet/fdg_template.nii.gz",
        *words[4:],
        "-o",
        bench.work / "out",
    )[1]
    yield "Its peak memory, and with 1,000 regions at 1 mm", f"{few:.1f} and {many:.1f} GB", "", None


def projector(bench):
    real, grid = (
        petlens.read_scan(bench.shared / "data/mmr/small_listmode_file.l"),
        Grid.centred((128, 128, 96), 2.0, np.zeros(3)),
    )
    events = real.read(real.blocks())
    lines, image = (
        [np.ascontiguousarray(real.scanner.positions_mm[ends].T) for ends in (events.first, events.second)],
        np.ones(grid.shape, "f4"),
    )
    ours = timed(lambda: Projector(grid).back(Projector(grid).forward(image, *lines), *lines), 5)[0] / len(events)
    theirs = sum(peer_projector(bench, grid, *lines))
    yield (
        "Forward plus back projection of real lines",
        f"{1e-6 / ours:.1f} M lines/s",
        f"libparallelproj {1e-6 / theirs:.2f} M/s",
        theirs / ours,
    )
    scan, mumap = petlens.read_scan(bench.scan("still100")), petlens.io.nifti.read_nifti(bench.head() / "mumap.nii.gz")
    corrections, blocks = Corrections(scan, None, None, None, mumap, False), scan.blocks()
    model = with_scatter(corrections.model, blocks, corrections.head)[0]
    likelihood = Likelihood(model, sensitivity(model, blocks, image_grid(model, corrections.head, 2.0)))
    ours_s, terms = timed(lambda: osem(likelihood, blocks, SUBSETS))[0], model.terms(scan.read(blocks[:2000]))
    theirs_s = scan.prompts.sum() * sum(
        peer_projector(bench, Grid.centred((128, 128, 128), 2.0, np.zeros(3)), terms.starts_mm, terms.ends_mm)
    )
    yield (
        "One OSEM iteration, 30 M prompts, from the file",
        f"{ours_s:.1f} s",
        f"libparallelproj {theirs_s:.0f} s, projections only",
        theirs_s / ours_s,
    )


def petsird(bench):
    import petsird as package

    path = (
        petlens.simulate(scanner="signa", duration_s=8, prompts_per_s=250e3).save(bench.work / "petsird")
        / "scan.petsird"
    )

    def ours():
        scan = petlens.read_scan(path)
        return [scan.read(scan.blocks(), delayed) for delayed in (False, True)]

    def theirs():
        with package.BinaryPETSIRDReader(str(path)) as reader:
            reader.read_header()
            return sum(1 for _ in reader.read_time_blocks())

    ours_s, theirs_s = timed(ours, 3)[0], timed(theirs)[0]
    yield "Read 2.4 M PETSIRD events", f"{ours_s:.2f} s", f"petsird {theirs_s:.1f} s", theirs_s / ours_s


def scaling(bench):
    scan, head, most = petlens.read_scan(bench.scan("hot")), bench.head(), threads()
    events, grid = scan.read(scan.blocks(0, 5)), Grid.centred((110, 120, 120), 2.0, np.zeros(3))
    lines, long = (
        [np.ascontiguousarray(scan.scanner.positions_mm[ends].T) for ends in (events.first, events.second)],
        petlens.read_scan(bench.scan("still100")),
    )
    jobs = {
        "histogram": lambda: short_frames(long, 1.0),
        "projector": lambda: Projector(grid).back(np.ones(len(events)), *lines),
        "tracker": lambda: petlens.motion(long),
        "detect": lambda: petlens.detect(
            head / "labels.nii.gz",
            activity=head / "activity.nii.gz",
            mumap=head / "mumap.nii.gz",
            scanner="mmr",
            events=1e7,
        ),
    }
    gains = []
    for name, job in jobs.items():
        seconds = []
        for count in (2, 1):
            petlens.set_threads(count)
            seconds.append(timed(job, 1 if name == "tracker" else 2)[0])
        gains.append(f"{name} {seconds[1] / seconds[0]:.1f}")
    petlens.set_threads(most)
    yield "Two threads over one", ", ".join(gains), "", None


def large(bench):
    options = [
        "--mumap",
        bench.head() / "mumap.nii.gz",
        "--labels",
        bench.head() / "labels.nii.gz",
        "-o",
        bench.work / "out",
    ]
    for copies in (1, 10):
        shutil.rmtree(bench.work / "out", ignore_errors=True)
        seconds, memory = petlens_process(
            "run", bench.repeated("40073", 100_000_000, copies), "--iterations", 1, *options
        )
        yield f"`run --iterations 1` on {100 * copies:,} M events", f"{seconds:.0f} s, {memory:.1f} GB", "", None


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
        f"normalisation filename := {bench.shared}/data/mmr/norm.n.hdr\nEnd Bin Normalisation From ECAT8 :=\n"
    )
    (folder / "norm.par").write_text(f"correct_projdata Parameters :=\n{keys}END :=\n")
    subprocess.run(
        [bench.peers / "bin/correct_projdata", "norm.par"],
        cwd=folder,
        check=True,
        capture_output=True,
        env=os.environ | {"STIR_CONFIG_DIR": str(bench.peers / "share/STIR-6.3/config")},
    )
    theirs = np.fromfile(folder / "efficiency.s", "<f4")
    bins = np.arange(petlink.PLANE_BINS).reshape(252, 1, 344)  # STIR stores each segment by view, plane and radial bin
    segments = [bins + np.arange(*planes)[:, None] * petlink.PLANE_BINS for planes in ((64, 127), (0, 64), (127, 190))]
    addresses = np.concatenate(segments, axis=None).astype("u4")
    ours = petlens.physics.pairs.pair_efficiency(
        scanner,
        read_norm(bench.shared / "data/mmr/norm.n").efficiency(scanner),
        *petlink.decode(addresses, delayed=True),
    )
    yield (
        "Norm efficiencies of 16 M bins, largest difference",
        f"{np.abs(ours - theirs.ravel()).max():.0e}",
        "correct_projdata",
        None,
    )


MEASURES = {
    measure.__name__: measure for measure in (histogram, tracker, detect, projector, petsird, scaling, large, norm)
} | {"registration": registration.measure}


def publish(what, ours, theirs, ratio):
    path, row = (
        ROOT / "docs/performance.md",
        f"| {what} | {ours} | {theirs} | {'' if ratio is None else f'{ratio:.1f}'} |",
    )
    lines = path.read_text().splitlines()
    same = [number for number, line in enumerate(lines) if line.startswith(f"| {what} |")]
    place = same[0] if same else max(number for number, line in enumerate(lines) if line.startswith("|")) + 1
    lines[place : place + len(same)] = [row]
    path.write_text("\n".join(lines) + "\n")
    print(row)


if __name__ == "__main__":
    bench, names = Bench.from_arguments(__doc__, MEASURES)
    with threadpool_limits(1, "blas"):
        for name in names:
            for measured in MEASURES[name](bench):
                publish(*measured)
