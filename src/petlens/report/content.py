"""What a page is made of. Every string is plain text: the page escapes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from petlens.core.compute import Array
from petlens.core.regions import Regions
from petlens.core.volume import Volume


@dataclass(frozen=True)
class Figure:
    """A `wide` one has text too small for a phone's width, so it scrolls there."""

    name: str
    caption: str
    png: bytes
    wide: bool = False


@dataclass(frozen=True)
class Column:
    """`format` is one for `value_text`; none means text. `missing` says why a value would be n/a."""

    key: str
    title: str
    format: str = ""
    missing: str = "it could not be computed"


@dataclass(frozen=True)
class Target:
    """Where choosing a row leads: to rows of the `Atlas`, to a place and frame, or to another page."""

    regions: tuple[int, ...] = ()
    place_mm: tuple[float, ...] = ()
    frame: int | None = None
    page: str = ""


@dataclass(frozen=True, eq=False)
class Table:
    """With `steps`, those are the rows at each position of the section's control.

    `styles` are by row: `typical` for a summary that stays on top, and `aside` for one that it leaves out. `reason`
    may say why a row has no value in a column, where that is not the column's own reason.
    """

    caption: str
    rows: pd.DataFrame
    columns: Sequence[Column]
    steps: Sequence[pd.DataFrame] = ()
    targets: Sequence[Target] = ()
    styles: Sequence[str] = ()
    reason: Callable[[Mapping[Any, Any], Column], str | None] = lambda row, column: None


@dataclass(frozen=True, eq=False)
class Layer:
    """An image to page through, or one for each frame. Values outside `low`..`high` are clipped.

    With `masked`, zero is left blank. A series may have its own `highs`. With a dose control, values are multiplied by
    the `scales` of its positions.
    """

    title: str
    volume: Volume
    unit: str
    low: float
    high: float
    colours: str = "inferno"
    format: str = ".3g"
    masked: bool = False
    highs: Sequence[float] = ()
    scales: Sequence[float] = ()


@dataclass(frozen=True, eq=False)
class Series:
    """`error` is the half-width of a band about a line, or of the bars on a curve.

    A series of a `region`, which is a row of the `Atlas`, stands out while that is chosen. While none is, those that
    are `named` do. Otherwise it is drawn in grey if it is `faint`, and else not at all.
    """

    name: str
    x: Array
    y: Array
    style: Literal["line", "curve", "dots"] = "line"
    colour: int | None = None
    error: Array | None = None
    region: int | None = None
    named: bool = True
    faint: bool = False
    labels: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Panel:
    label: str
    series: Sequence[Series]
    log: bool = False
    from_zero: bool = False


@dataclass(frozen=True, eq=False)
class Chart:
    """Panels that share an x axis. `cursors` are the span of x to mark at each position of the section's control."""

    name: str
    caption: str
    x_label: str
    panels: Sequence[Panel]
    log_x: bool = False
    shaded: Sequence[Sequence[float]] = ()
    cursors: Sequence[Sequence[float]] = ()


@dataclass(frozen=True, eq=False)
class Control:
    """A slider over frames or doses. All of one kind move together. It may have a verdict for each position."""

    kind: Literal["frame", "dose"]
    labels: Sequence[str]
    start: int
    verdicts: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Atlas:
    """What can be chosen by name: the regions, then any merged ones, for which `members` is (names, regions)."""

    regions: Regions
    names: Sequence[str]
    members: Array | None = None


@dataclass(eq=False)
class Section:
    """The `verdict` goes at the top of the page; `notes`, `facts` and `methods` are gathered at the bottom.

    `anatomy` is a T1 to draw the layers and the labels' borders over.
    """

    title: str
    verdict: str = ""
    text: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    control: Control | None = None
    atlas: Atlas | None = None
    anatomy: Layer | None = None
    notes: list[str] = field(default_factory=list)
    facts: Mapping[str, str] = field(default_factory=dict)
    methods: str = ""


def percent(share: float, sign: str = "") -> str:
    """To a tenth of a percent or, if it is under one, to two digits."""
    return f"{share:{sign}.1%}" if not 1e-5 < abs(share) < 0.00995 else f"{100 * share:{sign}#.2g}%"


def count_text(count: float) -> str:
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if 1000 * size > count >= 0.9995 * size:
            return f"{count / size:.3g} {word}"
    return f"{count:,.0f}" if count < 1e6 else f"{count:.2g}"


def value_text(value: Any, how: str) -> str:
    """`format`, but with large numbers written out. `percent`, `+percent` and `count` are the functions above."""
    if how.endswith("percent") or how == "count":
        return count_text(value) if how == "count" else percent(value, how.removesuffix("percent"))
    text = format(value, how)
    return f"{float(text):,.0f}" if how.endswith("g") and "e+" in text and abs(value) < 1e12 else text


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
