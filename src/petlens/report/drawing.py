"""Figures as PNG: the palette, the canvas, and charts. The page draws those itself, from the same description."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from petlens.report.content import Chart, Figure, Panel, value_text

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
BLACK = len(COLOURS) - 1
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "text.parse_math": False,
}
# Inches and points. A narrow figure's text is still 11 px high when it is 370 px wide.
WIDE, NARROW, WIDTH_PX = (8.0, 10), (5.5, 12), 1040
_DRAWING = threading.Lock()  # matplotlib's settings are global


@contextmanager
def drawing(
    figures: list[Figure],
    name: str,
    caption: str,
    height: float,
    rows: int = 1,
    columns: int = 1,
    wide: bool = True,
    **shared: Any,
) -> Iterator[Any]:
    """Yields (rows, columns) of axes, and adds the finished figure to `figures`."""
    width, points = WIDE if wide else NARROW
    with _DRAWING, rc_context(STYLE | {"font.size": points}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        canvas = Canvas((width, height), layout="constrained")
        FigureCanvasAgg(canvas)
        yield canvas.subplots(rows, columns, squeeze=False, **shared)
        canvas.savefig(buffer := io.BytesIO(), format="png", dpi=WIDTH_PX / width)
    figures.append(Figure(name, caption, buffer.getvalue(), wide))


def log_axis(axis: Any, dense: bool = False) -> None:
    (axis.axes.set_xscale if axis.axis_name == "x" else axis.axes.set_yscale)("log")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if dense else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: value_text(value, "g")))
    axis.set_minor_formatter(NullFormatter())


def _draw(axes: Any, panel: Panel) -> None:
    if crowd := [series for series in panel.series if series.faint and not series.named]:
        x, y = (np.concatenate([np.append(getattr(each, axis), np.nan) for each in crowd]) for axis in "xy")
        axes.plot(x, y, color="0.82", linewidth=0.6)
    for number, series in enumerate(named := [series for series in panel.series if series.named]):
        colour = COLOURS[number % len(COLOURS) if series.colour is None else series.colour]
        style = {"color": colour, "label": f" {series.name[:40]}" if series.name else None}
        if series.style == "curve":
            axes.errorbar(series.x, series.y, series.error, marker=".", linewidth=1, **style)
            continue
        axes.plot(series.x, series.y, "." if series.style == "dots" or len(series.x) < 3 else "-", lw=1.2, **style)
        if series.error is not None:
            axes.fill_between(series.x, series.y - series.error, series.y + series.error, color=colour, alpha=0.2, lw=0)
        for text, *place in zip(series.labels if series.colour else (), series.x, series.y):
            axes.annotate(text, place, (-4, 4), textcoords="offset points", ha="right")
    axes.set(ylabel=panel.label, ylim=(0 if panel.from_zero else None, None))
    if panel.log and any(np.any(series.y > 0) for series in panel.series):
        axes.autoscale(axis="y")
        log_axis(axes.yaxis, dense=True)
    if any(series.name for series in named):
        axes.legend(ncols=3 if max(len(series.name) for series in named) < 20 else 1, fontsize="small")


def drawn(chart: Chart) -> Figure:
    figures: list[Figure] = []
    with drawing(
        figures, chart.name, chart.caption, 2 + 1.6 * len(chart.panels), len(chart.panels), sharex=True
    ) as rows:
        for (axes,), panel in zip(rows, chart.panels):
            _draw(axes, panel)
            for span in chart.shaded:
                axes.axvspan(*span, color="0.9", zorder=0)
        if chart.log_x:
            log_axis(axes.xaxis)
        axes.set(xlabel=chart.x_label)
        rows[0, 0].set_title(chart.caption.partition(". ")[0].rstrip("."), wrap=True)
    return figures[0]
