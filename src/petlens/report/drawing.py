"""Shared parts of all figures: the palette, the canvas, and slices with left and right marked."""

import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from petlens.core.compute import Array
from petlens.core.volume import Grid, Volume
from petlens.imaging.levels import activity_quantile
from petlens.imaging.resampling import resample, resample_labels
from petlens.report.content import Figure, Layer, value_text

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    "text.parse_math": False,
}
_DRAWING = threading.Lock()  # matplotlib's settings are global
OFF_MIDLINE_MM = np.array([12, 0, 0])  # a slice through the fissure shows little
PLANES = ((2, "L", "R"), (1, "L", "R"), (0, "P", "A"))  # the axis cut, and the sides at the left and right


@contextmanager
def drawing(
    figures: list[Figure], name: str, caption: str, height: float, rows: int = 1, columns: int = 1, **shared: Any
) -> Iterator[Any]:
    """Yields (rows, columns) of axes, and adds the finished figure to `figures`."""
    with _DRAWING, rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        canvas = Canvas((8, height), layout="constrained")
        FigureCanvasAgg(canvas)
        yield canvas.subplots(rows, columns, squeeze=False, **shared)
        canvas.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    figures.append(Figure(name, caption, buffer.getvalue()))


def log_axis(axis: Any, format: str = "g", dense: bool = False) -> None:
    (axis.axes.set_xscale if axis.axis_name == "x" else axis.axes.set_yscale)("log")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if dense else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:{format}}"))
    axis.set_minor_formatter(NullFormatter())


def view_grid(layers: Sequence[Layer], voxel_mm: float, most_voxels: float = np.inf) -> Grid:
    first = layers[0].volume
    shown = first.holding(np.nan_to_num(first.data))
    low_mm, high_mm = (shown if shown.data.any() else first.holding(np.ones_like(first.data))).bounds_mm(4)
    return Grid.covering(low_mm, high_mm, max(voxel_mm, float(np.prod(high_mm - low_mm) / most_voxels) ** (1 / 3)))


def on_grid(layer: Layer, grid: Grid) -> Array:
    """NaN where the layer is blank."""
    volume = layer.volume.holding(np.nan_to_num(layer.volume.data))
    if not layer.masked:
        return resample(volume, grid).data
    data = resample_labels(volume, grid).data
    return np.where(data == 0, np.nan, data)


def slices(
    figures: list[Figure],
    name: str,
    caption: str,
    layers: Sequence[Layer],
    at_mm: Sequence[Array],
    outline: tuple[Volume, Sequence[float]] | None = None,
) -> None:
    """A row of three planes for each layer, through its point in `at_mm`, with an image's contours if one is given."""
    grid = view_grid(layers, 1.5, 4e6)
    contours = None if outline is None else resample(outline[0], grid).data
    widths = [grid.shape[0], grid.shape[0], grid.shape[1]]
    with drawing(figures, name, caption, 2.6 * len(layers), len(layers), 3, width_ratios=widths) as rows:
        for axes, layer, point_mm in zip(rows, layers, at_mm):
            data = on_grid(layer, grid)
            cut = np.clip(np.round(grid.to_indices(point_mm[None])[0]).astype(int), 0, np.array(grid.shape) - 1)
            for panel, (axis, left, right) in zip(axes, PLANES):
                plane = data.take(cut[axis], axis).T
                shown = panel.imshow(plane, layer.colours, vmin=layer.low, vmax=layer.high, origin="lower")
                if outline is not None and contours is not None:
                    edges = contours.take(cut[axis], axis).T
                    if levels := [level for level in outline[1] if edges.min() < level < edges.max()]:
                        panel.contour(edges, levels, colors=COLOURS[5], linewidths=0.7)
                for x, side, letter in ((0.01, "left", left), (0.99, "right", right)):
                    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
                    panel.text(x, 0.98, letter, transform=panel.transAxes, ha=side, va="top", bbox=box)
                panel.set_axis_off()
            axes[1].set_title(layer.title)
            ticks = FuncFormatter(lambda value, _, how=layer.format: value_text(value, how))
            axes[0].figure.colorbar(shown, ax=axes, shrink=0.8, format=ticks)


def activity_layer(title: str, volume: Volume, like: Layer | None = None) -> Layer:
    return Layer(title, volume, 0.0, like.high if like else activity_quantile(volume.data.clip(0), 0.99) or 1.0)
