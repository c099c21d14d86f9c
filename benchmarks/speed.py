"""Speed and memory, beside peers in the same run. Installs the peers. With no names, rewrites the table in
docs/performance.md."""

import re
import sys
from functools import partial
from itertools import chain

import numpy as np
import registration
from bench import ROOT, Bench, measured_process, petlens_process, timed
from bench import atlas as named_atlas
from peers import norm, peer_projector, stir_seconds
from scaling import scaling
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits
from whole_jobs import compiled, demo, hour, image, large, others, study

import petlens
from petlens.core.volume import Grid
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.io.listmode import petlink
from petlens.model.binned import Binned
from petlens.model.em import SUBSETS, Schedule, osem
from petlens.operators.joseph import Projector
from petlens.tracking.sinograms import short_frames

SPAN_11_LINES = 344 * 252 * 837
HISTOGRAM = (
    "import sys, petlens; from petlens.tracking.sinograms import short_frames; "
    "short_frames(petlens.read_scan(sys.argv[1]), float(sys.argv[2]))"
)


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


def detect(bench):
    head, scanner = bench.head(), petlens.read_scan(bench.scan("hot")).scanner
    options = {"activity": head / "activity.nii.gz", "mumap": head / "mumap.nii.gz", "scanner": "mmr", "events": 1e7}

    def whole():
        result = petlens.detect(head / "labels.nii.gz", **options)
        return result.table, result.hidden_contrast

    addresses = np.random.default_rng(0).integers(petlink.ADDRESSES, size=1_000_000).astype("u4")
    lines = [scanner.positions_mm[ends].T for ends in petlink.decode(addresses, delayed=True)]
    theirs_s = SPAN_11_LINES * peer_projector(bench, bench.regions().labels.grid, *lines)[0]
    ours_s = timed(whole, 2)[0]
    yield (
        "`detect`, 136 regions, subregions and map",
        f"{ours_s:.1f} s",
        f"libparallelproj {theirs_s:.0f} s, one span-11 forward projection",
        theirs_s / ours_s,
    )
    atlas = read_nifti(named_atlas("desikan_killiany")[0])
    voxels, parcels = np.argwhere(atlas.data), np.zeros(atlas.data.shape, "i2")
    parcels[atlas.data > 0] = 1 + KDTree(np.random.default_rng(0).permutation(voxels)[:1000]).query(voxels)[1]
    write_nifti(bench.work / "parcels.nii", atlas.holding(parcels))
    line = ["detect", "--scanner", "mmr", "--events", 1e7, "-o", bench.work / "out", "--labels"]
    few = petlens_process(
        *line, head / "labels.nii.gz", "--activity", options["activity"], "--mumap", options["mumap"]
    )[1]
    template = bench.data("pet/fdg_template.nii.gz")
    many = petlens_process(*line, bench.work / "parcels.nii", "--activity", template)[1]
    yield "Its peak memory, and with 1,000 regions at 1 mm", f"{few:.1f} and {many:.1f} GB", "", None


def projector(bench):
    """Both get the same lines and grid. Our iteration, unlike the peer, leaves out the grid's corners."""
    real = petlens.read_scan(bench.data("mmr/small_listmode_file.l"))
    grid, events = Grid.centred((128, 128, 96), 2.0, np.zeros(3)), real.read(real.blocks())
    lines = [np.ascontiguousarray(real.scanner.positions_mm[ends].T) for ends in (events.first, events.second)]
    image = np.ones(grid.shape, "f4")
    ours = timed(lambda: Projector(grid).back(Projector(grid).forward(image, *lines), *lines), 5)[0] / len(events)
    theirs = sum(peer_projector(bench, grid, *lines))
    yield (
        "Forward plus back projection of real lines",
        f"{1e-6 / ours:.1f} M lines/s",
        f"libparallelproj {1e-6 / theirs:.2f} M/s",
        theirs / ours,
    )
    scan, mumap = petlens.read_scan(bench.scan("still100")), read_nifti(bench.head() / "mumap.nii.gz")
    likelihood = petlens.system_model(scan, mumap=mumap).likelihood()
    assert likelihood.sensitivity.any()  # made before the clock starts, since the peer's figure holds none
    terms = likelihood.model.terms(scan.read(scan.blocks()[:2000]))
    theirs_s = scan.prompts.sum() * sum(peer_projector(bench, likelihood.grid, terms.starts_mm, terms.ends_mm))
    theirs = f"libparallelproj {theirs_s:.0f} s, to project only"
    ours_s = timed(lambda: osem(likelihood, Schedule(SUBSETS, 1)))[0]
    yield "One list-mode iteration from the file, 30 M prompts", f"{ours_s:.1f} s", theirs, theirs_s / ours_s
    (cells,) = Binned(likelihood.model, likelihood.blocks, likelihood.grid).likelihoods([(likelihood.grid, 0)])
    first_s, one_s, six_s = (timed(partial(osem, cells, Schedule(SUBSETS, passes)))[0] for passes in (1, 1, 6))
    ours = f"{(six_s - one_s) / 5:.2f} s, after {first_s - one_s:.1f} s to bin"
    yield "One binned iteration of the same", ours, "", None


WHOLE = compiled, study, large, hour, image, others, demo
MEASURES = {each.__name__: each for each in (*WHOLE, histogram, projector, detect, scaling, norm)} | {
    "registration": registration.measure
}
HEADER = ["| Task | petlens | Peer | Ratio |", "|---|---|---|---|"]


def publish(rows):
    """Replace the page's whole table, so that no row outlives its run."""
    path = ROOT / "docs/performance.md"
    path.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: "\n".join([*HEADER, *rows, ""]), path.read_text(), count=1))


if __name__ == "__main__":
    (bench, names), rows = Bench.from_arguments(__doc__, MEASURES), []
    with threadpool_limits(1, "blas"):
        for what, ours, theirs, ratio in chain.from_iterable(MEASURES[name](bench) for name in names):
            rows.append(f"| {what} | {ours} | {theirs} | {'' if ratio is None else f'{ratio:.1f}'} |")
            print(rows[-1], flush=True)
    if names == list(MEASURES):
        publish(rows)
