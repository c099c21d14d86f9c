"""A synthetic head, built from ellipsoids and folds. It is no one's anatomy."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.head import Head
from petlens.core.poses import Poses
from petlens.core.regions import Regions
from petlens.core.volume import WATER_PER_CM, Grid, Volume

BONE_PER_CM = 0.145
# Name, centre of the right-hand one and semi-axes in mm, FDG uptake relative to white matter.
NUCLEI = (
    ("lateral ventricle", (11, 0, 20), (6, 30, 8), 0.1),
    ("caudate", (15, 20, 11), (6, 13, 9), 4.2),
    ("putamen", (27, 9, 2), (6, 16, 11), 4.6),
    ("thalamus", (11, -13, 4), (9, 15, 9), 4.0),
    ("hippocampus", (27, -14, -17), (7, 19, 6), 2.5),
)
LOBES = (("frontal", 4.0), ("parietal", 3.9), ("temporal", 3.4), ("occipital", 4.3))


def synthetic_head() -> Head:
    grid = Grid.centred((88, 112, 116), 2.0, np.array([0.0, 0.0, -14.0]))
    x, y, z = places = grid.coordinates_mm()

    def blob(centre: tuple[float, ...], semi_axes: tuple[float, ...]) -> Array:
        squares = [((axis - middle) / half) ** 2 for axis, middle, half in zip(places, centre, semi_axes)]
        return np.sum(squares, axis=0) <= 1

    def both(centre: tuple[float, ...], semi_axes: tuple[float, ...]) -> Array:
        return blob(centre, semi_axes) | blob((-centre[0], *centre[1:]), semi_axes)

    cerebrum = blob((0, 0, 18), (64, 84, 58)) & (z > -14 + 0.12 * np.maximum(y, 0)) | both((40, 2, -14), (22, 44, 22))
    cerebrum = ndimage.gaussian_filter(cerebrum.astype("f4"), 2) > 0.5
    cerebellum = both((22, -50, -34), (28, 27, 18)) & ~ndimage.binary_dilation(cerebrum)
    stem = blob((0, -18, -34), (11, 12, 32)) & ~cerebrum
    depth_mm = ndimage.distance_transform_edt(cerebrum & ((np.abs(x) > 1.5) | (z < 28) & (np.abs(y) < 38)), sampling=2)
    folds = ndimage.gaussian_filter(np.random.default_rng(7).normal(size=grid.shape), 3.5)
    sulci = (np.abs(folds) < 0.42 * folds.std()) & (depth_mm < 17)
    cortex = (depth_mm > 0) & ((depth_mm < 5) | sulci)
    lobe = np.select([(z < 0) & (np.abs(x) > 22) & (np.abs(y) < 46), y < -52, y < -4 - 0.2 * z], [2, 3, 1], 0)

    parts = [(f"{name} cortex", cortex & (lobe == number), uptake) for number, (name, uptake) in enumerate(LOBES)]
    parts = [("white matter", depth_mm > 0, 1.0), *parts, ("cerebellum", cerebellum, 3.1)]
    parts += [(name, both(centre, semi_axes), uptake) for name, centre, semi_axes, uptake in NUCLEI]
    parts = [
        (f"{side} {name}", mask & half, level)
        for name, mask, level in parts
        for side, half in (("left", x < 0), ("right", x > 0))
    ]
    parts += [("vermis", cerebellum & (np.abs(x) < 6), 2.8), ("brain stem", stem, 2.2)]

    outside_mm = ndimage.distance_transform_edt(
        ~ndimage.binary_closing(cerebrum | cerebellum | stem, iterations=5), sampling=2
    )
    neck = ((x / 52) ** 2 + ((y + 18) / 56) ** 2 < 1) & (z < -20)
    body = (outside_mm < 14) | neck | blob((0, 42, -48), (54, 48, 58)) | blob((0, 90, -36), (11, 15, 22))
    skull = (outside_mm > 2) & (outside_mm < 8)
    activity, labels = np.where(skull | (outside_mm <= 2), 0.15, 0.45) * body, np.zeros(grid.shape, np.int32)
    for index, (_, mask, level) in enumerate(parts, 1):
        activity[mask], labels[mask] = level, index
    mumap = np.where(skull, BONE_PER_CM, WATER_PER_CM) * body
    names = {index: name for index, (name, _, _) in enumerate(parts, 1)}
    regions = Regions(Volume(labels, grid.affine), names)
    return Head(regions, Volume(activity.astype("f4"), grid.affine), Volume(mumap.astype("f4"), grid.affine))


def restless_poses(duration_s: float) -> Poses:
    """A made-up trace: at rest, then a nod, a turn of the head, a slow slide and a cough."""
    keys = np.array(  # share of the scan, mm, degrees
        [
            [0.00, 0, 0, 0, 0, 0, 0],
            [0.28, 0, 0, 0, 0, 0, 0],
            [0.29, 0.5, 3, -4, -4, 0, 0.5],
            [0.50, 0.5, 3, -4.5, -4.5, 0, 0.5],
            [0.52, 7, 2, -4, -3, 2, -6],
            [0.78, 6, 2, -7, -3, 2, -5],
            [0.79, 5, 6, -2, 2, 1, -4],
            [0.82, 3, 1, -8, -1, 1, -2],
            [1.00, 3, 1, -9, -1, 1, -2],
        ]
    )
    keys[:, 4:] = np.radians(keys[:, 4:])
    rows = int(np.clip(duration_s * 10, 2, 20_000))
    middles = (np.arange(rows) + 0.5) / rows
    parameters = np.column_stack([np.interp(middles, keys[:, 0], column) for column in keys.T[1:]])
    return Poses(np.arange(rows) * duration_s / rows, np.full(rows, duration_s / rows), parameters)
