"""Still slices through images, with left and right marked."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.ticker import FuncFormatter, MaxNLocator

from petlens.core.compute import Array
from petlens.core.volume import Grid, Volume
from petlens.imaging.levels import activity_quantile
from petlens.imaging.resampling import resample, resample_labels
from petlens.report.content import Figure, Layer, value_text
from petlens.report.drawing import COLOURS, drawing

OFF_MIDLINE_MM = np.array([12, 0, 0])  # a slice through the fissure shows little
PLANES = ((2, "L", "R"), (1, "L", "R"), (0, "P", "A"))  # the axis cut, and the sides at the left and right
TITLE_LETTERS = 48


def activity_layer(title: str, volume: Volume, unit: str, like: Layer | None = None) -> Layer:
    return Layer(title, volume, unit, 0.0, like.high if like else activity_quantile(volume.data.clip(0), 0.99) or 1.0)


def view_grid(volume: Volume, voxel_mm: float, most_voxels: float = np.inf) -> Grid:
    """Cubes along RAS that cover what an image or a series holds."""
    filled = (np.nan_to_num(volume.data) != 0).reshape(*volume.grid.shape, -1).any(3)
    low_mm, high_mm = volume.holding(filled if filled.any() else ~filled).bounds_mm(4)
    return Grid.covering(low_mm, high_mm, max(voxel_mm, float(np.prod(high_mm - low_mm) / most_voxels) ** (1 / 3)))


def on_grid(volume: Volume, masked: bool, grid: Grid) -> Array:
    """NaN where a `masked` image is blank."""
    volume = volume.holding(np.nan_to_num(volume.data))
    if not masked:
        return resample(volume, grid).data
    data = resample_labels(volume, grid).data
    return np.where(data == 0, np.nan, data)


def _borders(labels: Array) -> Any:
    """The lines between neighbouring pixels of a plane that differ."""
    upright, level = (np.argwhere(np.diff(labels, axis=axis))[:, None, ::-1] for axis in (1, 0))
    ends = np.array([[0.5, -0.5], [0.5, 0.5]])
    return LineCollection(list(np.concatenate([upright + ends, level + ends[:, ::-1]])), colors=COLOURS[5], lw=0.35)


def slices(
    figures: list[Figure],
    name: str,
    caption: str,
    layers: Sequence[Layer],
    at_mm: Sequence[Array],
    outline: tuple[Volume, Sequence[float]] | None = None,
    labels: Volume | None = None,
) -> None:
    """A row of three planes for each layer, through its point in `at_mm`, with any contours or labels' borders."""
    grid = view_grid(layers[0].volume, 1.5, 4e6)
    contours = None if outline is None else resample(outline[0], grid).data
    regions = None if labels is None else resample_labels(labels, grid).data
    widths = [grid.shape[0], grid.shape[0], grid.shape[1]]
    with drawing(figures, name, caption, 3.1 * len(layers), len(layers), 3, False, width_ratios=widths) as rows:
        for axes, layer, point_mm in zip(rows, layers, at_mm):
            data = on_grid(layer.volume, layer.masked, grid)
            cut = np.clip(np.round(grid.to_indices(point_mm[None])[0]).astype(int), 0, np.array(grid.shape) - 1)
            for panel, (axis, left, right) in zip(axes, PLANES):
                plane = data.take(cut[axis], axis).T
                shown = panel.imshow(plane, layer.colours, vmin=layer.low, vmax=layer.high, origin="lower")
                if outline is not None and contours is not None:
                    edges = contours.take(cut[axis], axis).T
                    if levels := [level for level in outline[1] if edges.min() < level < edges.max()]:
                        panel.contour(edges, levels, colors=COLOURS[5], linewidths=0.6)
                if regions is not None:
                    panel.add_collection(_borders(regions.take(cut[axis], axis).T), autolim=False)
                for x, side, letter in ((0.01, "left", left), (0.99, "right", right)):
                    panel.text(x, 0.98, letter, transform=panel.transAxes, ha=side, va="top", color="white")
                panel.set(facecolor="black", xticks=[], yticks=[], anchor="N")
            # The title runs over all three planes, so a blank one holds its height and its width moves nothing.
            title = textwrap.fill(layer.title, TITLE_LETTERS)
            axes[0].set_title(" " + "\n" * title.count("\n"))
            axes[0].text(0, 1.02, title, transform=axes[0].transAxes, va="bottom", in_layout=False)
            ticks = FuncFormatter(lambda value, _, how=layer.format: value_text(value, how))
            axes[0].figure.colorbar(
                shown,
                ax=axes,
                location="bottom",
                shrink=0.6,
                panchor=False,
                format=ticks,
                ticks=MaxNLocator(3),
                label=layer.unit,
            )
