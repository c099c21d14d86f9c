"""From events to lines in the head's frame."""

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.scan import Events
from petlens.core.scanner import Scanner


def event_lines(scanner: Scanner, events: Events, matrices: Array, dithered: bool) -> tuple[Array, Array]:
    """The two ends, each (3, n) in mm, through a 4 × 4 matrix for each of the events' times.

    Lines between detectors lie on a lattice, which beats with that of the voxels. A `dithered` line is first shifted
    within its cell of that lattice, by a hash of its event, so that batches and threads change nothing.
    """
    sides_mm = (scanner.lattice_mm * dithered).astype(np.float32)
    ticks, matrices = (events.times_s * 1000).astype(np.uint32), matrices.astype(np.float32)
    return _lines(events.first, events.second, events.counts, ticks, matrices, scanner.positions_mm, sides_mm)


@kernel
def _lines(
    first: Array, second: Array, counts: Array, ticks: Array, matrices: Array, positions: Array, sides: Array
) -> tuple[Array, Array]:
    starts, ends = np.empty((3, len(first)), np.float32), np.empty((3, len(first)), np.float32)
    stop, word, middle = np.uint64(0), np.uint32, np.float32(511.5)
    per_x, per_y, per_z = sides / np.float32(1024)
    for block in range(len(counts)):
        m, start = matrices[block], stop
        stop = min(start + np.uint64(counts[block]), np.uint64(len(first)))
        for n in range(start, stop):
            a, b = first[n], second[n]
            mixed = word((a + b) * word(0x9E3779B1) + ticks[block] * word(0xC2B2AE35) + (a ^ b))
            bits = np.int64(word(word(mixed ^ (mixed >> word(15))) * word(0x85EBCA6B)))  # ten bits for each axis
            dx, dy = (np.float32(bits >> 22) - middle) * per_x, (np.float32(bits >> 12 & 1023) - middle) * per_y
            dz = (np.float32(bits >> 2 & 1023) - middle) * per_z
            x1, y1, z1 = positions[a, 0] + dx, positions[a, 1] + dy, positions[a, 2] + dz
            x2, y2, z2 = positions[b, 0] + dx, positions[b, 1] + dy, positions[b, 2] + dz
            for axis in range(3):
                starts[axis, n] = m[axis, 0] * x1 + m[axis, 1] * y1 + m[axis, 2] * z1 + m[axis, 3]
                ends[axis, n] = m[axis, 0] * x2 + m[axis, 1] * y2 + m[axis, 2] * z2 + m[axis, 3]
    return starts, ends
