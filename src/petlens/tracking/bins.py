"""The system model in the tracker's bins: what each counts of the trues and of the randoms, wherever the head is."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from petlens.core.compute import Array
from petlens.imaging.changes import HEAD_RADIUS_MM
from petlens.model.system import SystemModel
from petlens.operators.binning import Binning, binning_for
from petlens.operators.lines import LineGrid
from petlens.tracking.timing import distances_mm

VIEWS, BIN_MM, OFFSETS = 42, 4.17, 72  # 30 cm across, in bins about as wide as a scanner's blur
SLOPE_STEP, MOST_SLOPES = 0.12, 11  # finer steps fix no pose better by over 2%
TEMPLATE_MM, TEMPLATE_CELLS = 3.2, 86
TEMPLATE_SLACK_MM = 25.0  # the template is centred on the scanner along the axis, unless the head lies further off
ENDS_MM = 20.0  # the rings this near an end depart most from their geometric efficiency
CELL = 6  # bins along each side of a cell in which misfit is judged
SHADOW_PRIOR_COUNTS = 300  # as if the shadow of unknown hardware were known to be within 6%


@dataclass(frozen=True, eq=False)
class Counted:
    """Some prompts: the bin of each and, if time of flight is used, its `distances_mm`.

    They fall into spans of time. `ends` is where each span's prompts end, and `randoms` its number of randoms.
    """

    bins: Array
    along_mm: Array
    ends: Array
    randoms: Array


@dataclass(frozen=True, eq=False)
class Bins:
    """`gain` and `randoms` are `Detection`'s, as flattened sinograms. `lines` is the grid of the template."""

    model: SystemModel
    binning: Binning
    gain: Array
    randoms: Array
    lines: LineGrid
    timed: bool = False

    @classmethod
    def around(cls, model: SystemModel, centre_mm: Array) -> "Bins":
        scanner = model.scanner
        slopes = min(2 * round(scanner.max_slope / SLOPE_STEP - 0.5) + 1, MOST_SLOPES)
        binning = binning_for(scanner, centre_mm, BIN_MM, (VIEWS, slopes, OFFSETS))
        height_mm = centre_mm[2] + np.clip(
            sum(scanner.axial_range_mm) / 2 - centre_mm[2], -TEMPLATE_SLACK_MM, TEMPLATE_SLACK_MM
        )
        shape, middle_mm = (VIEWS, slopes + 2, TEMPLATE_CELLS, TEMPLATE_CELLS), np.array([*centre_mm[:2], height_mm])
        lines = LineGrid(shape, 2 * binning.max_slope / slopes, TEMPLATE_MM, middle_mm)
        return cls(model, binning, *model.detection.in_bins(binning), lines)

    def counted(self, spans: list[Array]) -> Counted:
        """The prompts in some spans of blocks, which follow one another."""
        scan, blocks = self.model.scan, np.concatenate(spans)
        bins, along_mm = [np.zeros(0, np.uint32)], [np.zeros(0, np.float32)]
        for events in map(scan.read, scan.batches(blocks)):
            bins.append(self.binning.bins_of(events.first, events.second))
            if self.timed:
                along_mm.append(distances_mm(scan.scanner, events, self.lines.centre_mm))
        edges = np.cumsum([0, *map(len, spans)])
        prompts, randoms = (
            np.append(0, each[blocks].cumsum(dtype=float))[edges]
            for each in (scan.prompts, self.model.randoms.per_block)
        )
        return Counted(np.concatenate(bins), np.concatenate(along_mm), prompts[1:].astype(np.int64), np.diff(randoms))

    def trues_in(self, counted: Counted) -> float:
        return float(np.count_nonzero(counted.bins < self.binning.size) - counted.randoms.sum() * self.random_share)

    @cached_property
    def random_share(self) -> float:
        """Of all randoms, those in the bins."""
        return float(self.randoms.sum(dtype=float))

    @cached_property
    def cell_of(self) -> Array:
        """For each bin, its wide cell of view, offset and height; and one more for the prompts outside."""
        levels = np.unique(self.binning.bundles.heights_mm // (CELL * BIN_MM), return_inverse=True)[1]
        view, offset, _ = np.ix_(*(np.arange(size) // CELL for size in self.binning.shape))
        cells = (view * (offset.max() + 1) + offset) * (levels.max() + 1) + levels
        return np.append(cells, cells.max() + 1).astype(np.uint16)

    @cached_property
    def within_ends(self) -> Array:
        """For each plane, a weight that falls to 0 as its lines come to end in the outermost rings."""
        bundles = self.binning.bundles
        inside_mm = [
            np.minimum(part - part[0], part[-1] - part) for part in np.split(bundles.heights_mm, bundles.starts[1:-1])
        ]
        return np.clip((np.concatenate(inside_mm) / ENDS_MM) ** 2, 0, 1)

    @cached_property
    def controls(self) -> Array:
        """(6, cells): patterns that no rigid motion makes. They are the second moments about the head's centre."""
        bundles, (x_mm, y_mm, z_mm) = self.binning.bundles, self.lines.centre_mm
        cos, sin = np.cos(bundles.angles_rad)[:, None, None], np.sin(bundles.angles_rad)[:, None, None]
        u, z = (
            (bundles.offsets_mm[..., None] + x_mm * sin - y_mm * cos) / HEAD_RADIUS_MM,
            (bundles.heights_mm - z_mm) / HEAD_RADIUS_MM,
        )
        cells, few = self.cell_of[:-1].reshape(self.binning.shape), (slice(None, None, 2),) * 3

        def by_cell(values: Array) -> Array:
            return np.bincount(cells[few].ravel(), np.broadcast_to(values, cells.shape)[few].ravel(), self.cell_of[-1])

        x, y = -u * sin, u * cos
        return np.array([by_cell(each) for each in (x * x, y * y, z * z, x * y, x * z, y * z)]) / by_cell(
            np.ones(1)
        ).clip(1)

    def with_shadow(self, residual: Array, expected: Array) -> "Bins":
        """Take the counts that stay unexplained, by (view, offset), as the shadow of hardware that the model lacks."""
        factor = np.clip(1 + residual / (np.maximum(expected, 0) + SHADOW_PRIOR_COUNTS), 0.5, 2).astype(np.float32)
        return replace(self, gain=(self.gain.reshape(self.binning.shape) * factor[..., None]).ravel())
