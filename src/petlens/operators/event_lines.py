"""From events to lines in the head's frame."""

import numpy as np

from petlens.core.compute import Array, inlined, kernel
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Events

POSE_STEP_S = 0.01  # events this close in time share a pose. A quick move covers 0.2 mm in it


def event_lines(positions_mm: Array, sides_mm: Array, events: Events, poses: Poses) -> tuple[Array, Array]:
    """The two ends, each (3, n) in mm, of the lines between some detectors, with the motion undone.

    Lines between detectors lie on a lattice, which beats with that of the voxels. So each is first dithered within a
    box of `sides_mm`, by a hash of its event, so that batches and threads change nothing.
    """
    steps = np.floor(events.times_s / POSE_STEP_S)
    new = np.diff(steps, prepend=-1) != 0
    matrices = to_matrices(poses.at((steps[new] + 0.5) * POSE_STEP_S)).astype(np.float32)
    moments = events.counts.astype(np.int64), (events.times_s * 1000).astype(np.uint32), np.cumsum(new) - 1
    return _lines(events.first, events.second, *moments, matrices, positions_mm, sides_mm.astype(np.float32))


@kernel
def _lines(
    first: Array,
    second: Array,
    counts: Array,
    ticks: Array,
    rows: Array,
    matrices: Array,
    positions: Array,
    sides: Array,
) -> tuple[Array, Array]:
    """The detectors are looked up one by one. The rest is done in runs of one pose, which vectorise."""
    starts, ends = np.empty((3, len(first)), np.float32), np.empty((3, len(first)), np.float32)
    hashes, f, word = np.empty(len(first), np.uint32), np.float32, np.uint32
    per_x, per_y, per_z, middle = sides[0] / f(1024), sides[1] / f(1024), sides[2] / f(1024), f(511.5)
    moved = stop = np.uint64(0)
    for block in range(len(counts)):
        start, stop = stop, min(stop + np.uint64(counts[block]), np.uint64(len(first)))
        for n in range(start, stop):
            a, b = first[n], second[n]
            hashes[n] = (a + b) * word(0x9E3779B1) + ticks[block] * word(0xC2B2AE35) + (a ^ b)
            for axis in range(3):
                starts[axis, n], ends[axis, n] = positions[a, axis], positions[b, axis]
        if block + 1 < len(counts) and rows[block + 1] == rows[block]:
            continue
        m = matrices[rows[block]]
        (xx, xy, xz, tx), (yx, yy, yz, ty), (zx, zy, zz, tz) = _row(m, 0), _row(m, 1), _row(m, 2)
        for end in range(2):
            xs, ys, zs = (ends[0], ends[1], ends[2]) if end else (starts[0], starts[1], starts[2])
            for n in range(moved, stop):
                bits = word(word(hashes[n] ^ (hashes[n] >> word(15))) * word(0x85EBCA6B))  # ten bits for each axis
                x = xs[n] + (f(np.int32(bits >> word(22))) - middle) * per_x - tx
                y = ys[n] + (f(np.int32(bits >> word(12) & word(1023))) - middle) * per_y - ty
                z = zs[n] + (f(np.int32(bits >> word(2) & word(1023))) - middle) * per_z - tz
                xs[n], ys[n], zs[n] = xx * x + yx * y + zx * z, xy * x + yy * y + zy * z, xz * x + yz * y + zz * z
        moved = stop
    return starts, ends


@inlined
def _row(matrix: Array, row: int) -> tuple[float, float, float, float]:
    return matrix[row, 0], matrix[row, 1], matrix[row, 2], matrix[row, 3]
