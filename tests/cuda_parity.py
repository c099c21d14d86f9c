"""The CUDA back end against the CPU's, on a GPU or under NUMBA_ENABLE_CUDASIM=1, and the bytes that it moves."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import petlens
from petlens.core.poses import to_matrices
from petlens.core.scanner import ring_scanner
from petlens.detectability import cuda as fisher_cuda
from petlens.detectability import sums
from petlens.model.binned import Binned
from petlens.model.em import Schedule, osem
from petlens.operators import cuda
from petlens.operators.backend import backend
from petlens.operators.binning import Bundles
from petlens.operators.crossings import Crossings
from petlens.operators.joseph import Projector
from petlens.operators.lines import LineGrid
from petlens.operators.sweep import Background, Fan

GRID = petlens.Grid.centred((4, 3, 2), 8.0, np.array([1.0, 2, 0]))


def likelihoods(folder):
    """Of a few hundred events from a small scanner: in list mode with a resolution model, and binned."""
    scanner = ring_scanner("small", rings=4, crystals_per_ring=48, radius_mm=90, ring_pitch_mm=6, fwhm_mm=30)
    activity = petlens.Volume(np.ones(GRID.shape, "f4"), GRID.affine)
    given = {"activity": activity, "scatter_fraction": 0}
    petlens.simulate(scanner=scanner, **given, duration_s=0.1, prompts_per_s=2e3, still=True).save(folder)
    scan = petlens.read_scan(Path(folder, "scan.petsird"))
    model = replace(petlens.SystemModel.of(scan), window_s=(0, 0.1))
    (binned,) = Binned(model, scan.blocks(), GRID).likelihoods([(GRID, 0)])
    return petlens.Likelihood(model, scan.blocks(), GRID, psf_mm=9), binned


def timed_kernels():
    """Both kinds of ratios with time of flight, which the scanner above lacks."""
    random, device = np.random.default_rng(0), backend()
    put, (through, along) = device.put, random.normal(0, 6, (2, 40, 3))
    projector = Projector(GRID, 12.0)
    ends = (np.ascontiguousarray((through + side * along).T, "f4") for side in (-20, 20))
    rows, image = (
        projector.rays(*ends, random.normal(0, 5, 40).astype("f4")).rows,
        put(projector.padded(random.random(GRID.shape))),
    )
    fan = Fan(
        *map(put, (np.array([1, 0]), np.array([0.4, 1.9]), np.array([-0.3, 0.3]), np.array([-1.0, 1]))), 3.0, 8.0, 0.2
    )
    tables = (random.random(shape, "f4") for shape in ((2, 2, 5, 5), (2, 2, 5, 5), (2, 1, 4, 2)))
    cells = (
        put(random.random((2, 2, 4, 2, 3), "f4")),
        Background(*map(put, tables), 0.5),
        fan,
        put(random.random((8, 7)) < 0.8),
    )
    for add, data in (
        (device.add_event_ratios, ([(put(rows), put(np.ones(len(rows), "f4")))], None)),
        (device.add_cell_ratios, cells),
    ):
        add(*data, image, added := device.sums_like(image))
        device.collect(added, total := device.zeros(image.shape))
        yield device.get(total)


def stacks():
    device, lines = backend(), LineGrid((3, 3, 6, 6), 0.2, 4.0, np.ones(3))
    crossings = Crossings.of(lines, bundles := Bundles.of(lines), to_matrices([[1, -1, 2, 0.05, 0, 0.6]]))
    tables, read = (
        device.put(np.random.default_rng(0).random((*lines.shape, 8), "f4")),
        np.empty((*bundles.shape, 8), "f4"),
    )
    device.read_planes(tables, crossings, read)
    device.add_planes(added := device.zeros((*lines.shape, 2)), crossings, read[..., :2].copy())
    return read, device.get(added)


def products(add):
    random, fisher = np.random.default_rng(1), np.zeros((3, 3), "f4")
    boxes = np.array([[0, 0, 0, 1, 2, 4, 3], [24, 1, 2, 2, 2, 3, 4], [48, 0, 1, 0, 2, 2, 4]])
    add(random.random(64, "f4"), boxes, random.random((3, 6, 6), "f4"), 1, fisher)
    return fisher


def counting(moved):
    """Note the size of all that is copied to the device, and back."""
    to_device, get = cuda.cuda.to_device, cuda.get
    cuda.cuda.to_device = lambda array: (moved.append(array.nbytes), to_device(array))[1]
    cuda.get = lambda array: (moved.append(array.size * 4), get(array))[1]


if __name__ == "__main__":
    petlens.set_threads(1)  # the simulator cannot take more
    with tempfile.TemporaryDirectory() as folder:
        both, moved = likelihoods(folder), []
        images = [osem(each, Schedule(2, 2)).data for each in both]
        on_cpu = *timed_kernels(), *stacks(), products(sums.add_products)
        petlens.set_device("cuda")
        pairs = list(zip(on_cpu, (*timed_kernels(), *stacks(), products(fisher_cuda.add_products)), strict=True))
        counting(moved)
        for likelihood, image in zip(both, images):
            moved.clear()
            pairs.append((image, osem(likelihood, Schedule(2, 2)).data))
            in_two = sum(moved)
            osem(likelihood, Schedule(2, 3))
            print(f"{in_two} bytes in a stage, and {sum(moved) - 2 * in_two} more for a further pass")
    for expected, found in pairs:
        assert expected.any()
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5 * expected.max())
    print("equal")
