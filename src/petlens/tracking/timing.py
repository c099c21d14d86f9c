"""What time of flight adds to the tracker: in each bin, where along the lines the counts lie on average.

A turn of the head moves the near and far ends of a line in opposite ways. That cancels in the count, but not in this
first moment. What the template gets wrong about it stays the same in the head's frame, so it only shifts the reference.
"""

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import translation
from petlens.operators.moving import read_moved
from petlens.tracking.bins import Bins
from petlens.tracking.template import Template

GATE_MM = 170.0  # further along a line from the head's centre, there are only randoms
HEAD_SPREAD_MM = 48.0  # the standard deviation of the trues along a line through a head


def moment_tables(template: Template) -> Array:
    """As `Template.tables`, with each point of a line weighted by its distance along it."""
    x, y, _ = template.places_mm
    angles = template.lines.angles_rad.astype(np.float32)[:, None, None, None]
    images = [template.image, *template.motion_images]
    return np.array(
        [np.cos(angles) * template.project(x * each) + np.sin(angles) * template.project(y * each) for each in images]
    )


def moments(bins: Bins, blocks: Array) -> Array:
    """For each bin, the sum of its events' distances along the line from the template's centre."""
    scan, binning = bins.model.scan, bins.binning
    places_mm = (scan.scanner.positions_mm - bins.lines.centre_mm).T.astype(np.float32)
    sums = np.zeros(binning.size + 1)
    for events in map(scan.read, scan.batches(blocks)):
        assert events.tof_mm is not None
        one, other = places_mm.take(events.first, 1), places_mm.take(events.second, 1)
        along = other - one
        at_mm = (one + other)[:2] / 2 + along[:2] * (events.tof_mm / (np.linalg.norm(along, axis=0) + 1e-6))
        upward = np.where(along[1] + 1e-5 * along[0] < 0, -1, 1)  # the sense in which `ColumnPairs` runs
        distance_mm = upward * (at_mm * along[:2]).sum(0) / (np.hypot(along[0], along[1]) + 1e-6)
        sums += np.bincount(
            binning.bins_of(events.first, events.second), distance_mm * (np.abs(distance_mm) < GATE_MM), len(sums)
        )
    return sums[:-1].astype(np.float32)


def _pivots_mm(bins: Bins, pose: Array) -> Array:
    """For each bin, the distance at which its lines pass the moved head's own axis."""
    bundles, turn = bins.binning.bundles, pose[:3, :3]
    angle, slope = np.meshgrid(bundles.angles_rad, bundles.plane_slopes, indexing="ij")
    cos, sin = np.cos(angle), np.sin(angle)
    along = np.stack([cos, sin, slope], -1)
    flat = along @ turn[:, :2] @ turn[:, :2].T
    flat /= (flat * along).sum(-1, keepdims=True)
    level = flat @ pose[:3, 3] - flat[..., 2] * bundles.heights_mm - along[..., :2] @ bins.lines.centre_mm[:2]
    per_offset = flat[..., 0] * sin - flat[..., 1] * cos
    return (level[:, None] + per_offset[:, None] * bundles.offsets_mm[..., None]).astype(np.float32).ravel()


class Timing:
    """The moments' model, made linear at one pose. `counts` is the anchor's seven rows, before `efficiency`.

    A bin's moment, less its trues times their expected mean place, is linear in the six motions. Its variance is the
    trues times (head's spread² + TOF σ²), plus the gated randoms times gate²/3.
    """

    def __init__(
        self,
        bins: Bins,
        tables: Array,
        pose: Array,
        counts: Array,
        efficiency: Array,
        gain: float,
        randoms: float,
    ) -> None:
        scanner, to_head = bins.model.scan.scanner, translation(bins.lines.centre_mm) @ np.linalg.inv(pose)
        rows = read_moved(bins.lines, tables, bins.binning.bundles, to_head, odd=True).reshape(7, -1)
        mean_mm = rows[0] / (counts[0] + np.float32(1e-12))
        self._mean_mm = mean_mm + _pivots_mm(bins, pose)
        per_true = np.float32(gain * (HEAD_SPREAD_MM**2 + (scanner.tof_sigma_mm or 0) ** 2))
        per_random = np.float32(randoms * min(2 * GATE_MM / scanner.window_mm, 1) * GATE_MM**2 / 3)
        self._root = 1 / np.sqrt(
            per_true * efficiency * (counts[0] + np.float32(0.1)) + per_random * bins.randoms + np.float32(1e-6)
        )
        self._basis = (rows[1:] - mean_mm * counts[1:]) * (efficiency * self._root)
        self.gram = np.pad(np.dot(self._basis, self._basis.T).astype(float), (1, 0))

    def scores(self, trues: Array, found: Array) -> Array:
        """Nothing on the gain, then the six motions."""
        return np.append(0, np.dot(self._basis, (found - self._mean_mm * trues) * self._root))
