"""A page's images, tables and charts, as the data that its scripts read."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps

from petlens.core.compute import Array, each
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import resample_labels
from petlens.report.content import Atlas, Chart, Layer, Series, Table, value_text
from petlens.report.slices import OFF_MIDLINE_MM, on_grid, view_grid

IMAGE_MM, IMAGE_VOXELS = 2.0, 1.1e6
FINE_MM, FINE_VOXELS = 1.25, 2.5e6  # of labels and a T1
SERIES_VOXELS = 8e6  # in all frames. Even if they did not compress, they would take 8 MB of the page
LEVELS, SERIES_LEVELS = 127, 63
MOST_POINTS = 3000  # of a line: several to a pixel


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


def deflated(data: bytes) -> str:
    return as_text(zlib.compress(data))


def _placed(grid: Grid) -> dict[str, Any]:
    return {"shape": grid.shape, "origin": grid.affine[:3, 3].tolist(), "voxel": grid.affine[0, 0]}


def pack_layer(layer: Layer) -> dict[str, Any]:
    """Each frame as deflated bytes: 0 is blank, and 1 to `levels` run from `low` to that frame's high."""
    frames = np.moveaxis(layer.volume.data.reshape(*layer.volume.grid.shape, -1), 3, 0)
    voxel_mm, voxels = (FINE_MM, FINE_VOXELS) if layer.colours == "gray" else (IMAGE_MM, IMAGE_VOXELS)
    grid = view_grid(layer.volume, voxel_mm, min(voxels, SERIES_VOXELS / len(frames)))
    levels = SERIES_LEVELS if len(frames) > 1 or layer.colours == "gray" else LEVELS
    highs = list(layer.highs) or [layer.high] * len(frames)

    def packed(frame: int) -> str:
        values = on_grid(layer.volume.holding(np.ascontiguousarray(frames[frame])), layer.masked, grid)
        shares = np.clip((values - layer.low) / (highs[frame] - layer.low or 1), 0, 1)
        return deflated(np.nan_to_num(np.round(1 + (levels - 1) * shares)).astype(np.uint8).tobytes())

    return _placed(grid) | {
        "unit": layer.unit,
        "percent": layer.format.endswith("%"),
        "low": layer.low,
        "highs": highs,
        "scales": list(layer.scales),
        "levels": levels,
        "colours": as_text(colormaps[layer.colours](np.linspace(0, 1, 256), bytes=True).tobytes()),
        "frames": each(packed, range(len(frames))),
    }


def start_mm(layer: Layer) -> list[float]:
    """A point to show first: near the middle of what is bright."""
    data = np.nan_to_num(layer.volume.data).reshape(*layer.volume.grid.shape, -1).mean(3)
    bright = Volume(data > (layer.low + layer.high) / 2, layer.volume.affine)
    return ((bright.centroid_mm() if bright.data.any() else bright.grid.centre_mm) + OFF_MIDLINE_MM).round().tolist()


def pack_atlas(atlas: Atlas) -> dict[str, Any]:
    """Voxels hold a region's row plus 1. Each name has its regions' rows, and a place within the largest of them."""
    regions, labels = atlas.regions, atlas.regions.labels
    grid, volumes_ml = view_grid(labels, FINE_MM, FINE_VOXELS), regions.volumes_ml
    values = resample_labels(labels, grid).data
    rows = np.where(values != 0, np.searchsorted(regions.indices, values) + 1, 0)
    inner = [voxels[((voxels - voxels.mean(0)) ** 2).sum(1).argmin()] for voxels in regions.voxels]
    members = [[row] for row in range(len(regions))]
    members += [] if atlas.members is None else [np.flatnonzero(row).tolist() for row in atlas.members[len(regions) :]]
    places_mm = labels.grid.to_mm(np.array([inner[max(own, key=volumes_ml.__getitem__)] for own in members]))
    return _placed(grid) | {
        "rows": deflated(rows.astype("<u2").tobytes()),
        "names": list(atlas.names),
        "members": members,
        "places": places_mm.round(2).tolist(),
    }


def pack_table(table: Table) -> dict[str, Any]:
    """A cell is its text, its number for sorting, and the number of the note that says why it is n/a, or 0."""
    reasons: dict[str, int] = {}

    def cells(rows: pd.DataFrame) -> list[list[tuple[str, float | None, int]]]:
        def cell(row: dict[Any, Any], column: Any) -> tuple[str, float | None, int]:
            if pd.isna(value := row[column.key]) or value in (np.inf, -np.inf):
                return "n/a", None, reasons.setdefault(table.reason(row, column) or column.missing, len(reasons) + 1)
            if isinstance(value, str):
                return value, None, 0
            return value_text(value, column.format), float(f"{value:.6g}") if column.format else None, 0

        return [[cell(row, column) for column in table.columns] for row in rows.to_dict("records")]

    rows, steps = cells(table.rows), list(map(cells, table.steps))
    return {"rows": rows, "steps": steps, "reasons": list(reasons)}


def _numbers(values: Array | None, rows: Array | slice) -> list[float | None] | None:
    if values is None:
        return None
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in np.asarray(values, float)[rows]]


def _pack_series(series: Series) -> dict[str, Any]:
    """A long line keeps the highest and the lowest point of each short stretch."""
    rows: Array | slice = slice(None)
    if (count := len(series.x)) > MOST_POINTS:
        length = -(-2 * count // MOST_POINTS)
        stretches = np.pad(np.nan_to_num(series.y), (0, -count % length), "edge").reshape(-1, length)
        rows = np.unique(length * np.arange(len(stretches)) + [stretches.argmin(1), stretches.argmax(1)]).clip(
            0, count - 1
        )
    numbers = {name: _numbers(getattr(series, name), rows) for name in ("x", "y", "error")}
    return vars(series) | numbers | {"labels": list(series.labels)}


def pack_chart(chart: Chart) -> dict[str, Any]:
    def spans(pairs: Sequence[Sequence[float]]) -> list[list[float]]:
        return np.asarray(pairs, float).tolist()

    panels = [vars(panel) | {"series": list(map(_pack_series, panel.series))} for panel in chart.panels]
    return vars(chart) | {"panels": panels, "shaded": spans(chart.shaded), "cursors": spans(chart.cursors)}
