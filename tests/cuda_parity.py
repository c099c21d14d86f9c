"""Each CUDA kernel against its CPU twin, on a GPU or under NUMBA_ENABLE_CUDASIM=1."""

import numpy as np

import petlens
from petlens.core.poses import to_matrices
from petlens.core.volume import Grid
from petlens.detectability import cuda, sums
from petlens.operators.binning import Bundles
from petlens.operators.joseph import Projector
from petlens.operators.lines import LineGrid
from petlens.operators.moving import add_moved, read_moved


def results():
    random = np.random.default_rng(0)
    projector, (through, along) = (
        Projector(Grid.centred((9, 8, 7), 4.0, np.zeros(3)), 12.0),
        random.normal(0, 6, (2, 3, 40)),
    )
    lines = (
        (through - 20 * along).astype("f4"),
        (through + 20 * along).astype("f4"),
        random.normal(0, 5, 40).astype("f4"),
    )
    image, rays, ratios = random.random((9, 8, 7)), projector.rays(*lines), projector.padded()
    projector.add_ratios(rays, projector.padded(image), np.ones(len(rays.order), "f4"), ratios)
    grid, pose = LineGrid((3, 3, 6, 6), 0.2, 4.0, np.ones(3)), to_matrices([1, -1, 2, 0.05, 0, 0.6])
    tables = random.random((2, *grid.shape), "f4")
    read, added = read_moved(grid, tables, Bundles.of(grid), pose), np.zeros_like(tables)
    add_moved(grid, added, Bundles.of(grid), pose, read)
    return projector.forward(image, *lines), projector.back(np.arange(40.0), *lines), ratios, read, added


def products(add):
    random, fisher = np.random.default_rng(1), np.zeros((3, 3), "f4")
    boxes = np.array([[0, 0, 0, 1, 2, 4, 3], [24, 1, 2, 2, 2, 3, 4], [48, 0, 1, 0, 2, 2, 4]])
    add(random.random(64, "f4"), boxes, random.random((3, 6, 6), "f4"), 1, fisher)
    return fisher


if __name__ == "__main__":
    on_cpu = *results(), products(sums.add_products)
    petlens.set_device("cuda")
    for expected, found in zip(on_cpu, (*results(), products(cuda.add_products)), strict=True):
        assert expected.any()
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * expected.max())
    print("equal")
