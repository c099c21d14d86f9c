"""What time of flight adds to the tracker: in each bin, where along the lines the counts lie on average.

A turn of the head moves the near and far ends of a line in opposite ways. That cancels in the count, but not in this
first moment. What the template gets wrong about it stays the same in the head's frame, so it only shifts the reference.
"""

from functools import partial

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.scan import Events
from petlens.core.scanner import Scanner
from petlens.operators.binning import Bundles
from petlens.tracking.template import Template, stacked

GATE_MM = 170.0  # further along a line from the head's centre, there are only randoms
HEAD_SPREAD_MM = 48.0  # the standard deviation of the trues along a line through a head


def moment_table(template: Template, image: Array) -> Array:
    """As `Template.project`, with each point of a line weighted by its distance along it."""
    (x, y, _), angles = template.places_mm, template.lines.angles_rad.astype(np.float32)[:, None, None, None]
    return np.cos(angles) * template.project(x * image) + np.sin(angles) * template.project(y * image)


def moment_tables(template: Template) -> Array:
    """The same for `Template.tables`."""
    images = template.image, *template.motion_images
    return stacked([partial(moment_table, template, image) for image in images], template.lines)


def distances_mm(scanner: Scanner, events: Events, centre_mm: Array) -> Array:
    """Of each event along its line from a centre, across the axis; 0 for those beyond the gate."""
    return _distances(events.first, events.second, events.tof_mm, scanner.positions_mm, *centre_mm[:2])


@kernel
def _distances(first: Array, second: Array, tof_mm: Array, positions: Array, cx: float, cy: float) -> Array:
    distances, f = np.empty(len(first), np.float32), np.float32
    for n in range(len(first)):
        a, b = first[n], second[n]
        dx, dy, dz = (
            positions[b, 0] - positions[a, 0],
            positions[b, 1] - positions[a, 1],
            positions[b, 2] - positions[a, 2],
        )
        flat = dx * dx + dy * dy + f(1e-6)
        part = f(0.5) + tof_mm[n] / np.sqrt(flat + dz * dz)
        ahead = ((positions[a, 0] - f(cx)) * dx + (positions[a, 1] - f(cy)) * dy + part * flat) / np.sqrt(flat)
        ahead *= f(abs(ahead) < f(GATE_MM))
        distances[n] = -ahead if dy + f(1e-5) * dx < 0 else ahead  # the sense in which `ColumnPairs` runs
    return distances


def pivots_mm(bundles: Bundles, centre_mm: Array, pose: Array) -> Array:
    """For each bin, the distance at which its lines pass the moved head's own axis."""
    turn = pose[:3, :3]
    angle, slope = np.meshgrid(bundles.angles_rad, bundles.plane_slopes, indexing="ij")
    cos, sin = np.cos(angle), np.sin(angle)
    along = np.stack([cos, sin, slope], -1)
    flat = along @ turn[:, :2] @ turn[:, :2].T
    flat /= (flat * along).sum(-1, keepdims=True)
    level = flat @ pose[:3, 3] - flat[..., 2] * bundles.heights_mm - along[..., :2] @ centre_mm[:2]
    level, per_offset = level.astype("f4"), (flat[..., 0] * sin - flat[..., 1] * cos).astype("f4")
    return (level[:, None] + per_offset[:, None] * bundles.offsets_mm.astype("f4")[..., None]).ravel()


def variances_mm2(scanner: Scanner) -> tuple[float, float]:
    """What a true and a random add to the variance of a bin's moment."""
    return HEAD_SPREAD_MM**2 + (scanner.tof_sigma_mm or 0) ** 2, min(
        2 * GATE_MM / scanner.window_mm, 1
    ) * GATE_MM**2 / 3
