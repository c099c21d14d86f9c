"""report.html: one file, with no request to anywhere. Its charts are drawn by plotly.js, which it holds."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from petlens.report import packing
from petlens.report.content import Section
from petlens.report.drawing import COLOURS
from petlens.report.methods import REFERENCES
from petlens.report.settings import in_words


@cache
def _plotly() -> str:
    return packing.deflated(files("plotly").joinpath("package_data/plotly.min.js").read_bytes())


def render(
    kind: str, sections: Sequence[Section], settings: Mapping[str, Any], title: str | None, stamp: Mapping[str, str]
) -> str:
    """`title` is the user's. `stamp` has hexadecimal checksums by name, which every printed page carries."""
    environment = Environment(loader=PackageLoader("petlens.report"), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        link=quote, **{name: getattr(packing, name) for name in dir(packing) if name.startswith(("pack_", "as_text"))}
    )
    methods = " ".join(section.methods for section in sections if section.methods)
    layers = [layer for section in sections for layer in section.layers]
    return environment.get_template("page.html").render(
        kind=kind,
        title=title,
        stamp=", ".join(f"{name} {checksum}" for name, checksum in stamp.items()),
        version=version("petlens"),
        sections=sections,
        atlas=next((section.atlas for section in sections if section.atlas), None),
        anatomy=next((section.anatomy for section in sections if section.anatomy), None),
        start_mm=packing.start_mm(layers[0]) if layers else [0, 0, 0],
        colours=COLOURS,
        plotly=_plotly() if any(section.charts for section in sections) else "",
        notes=list(dict.fromkeys(note for section in sections for note in section.notes)),
        facts={name: value for section in sections for name, value in section.facts.items()},
        settings=in_words(settings),
        methods=methods,
        references=[full for short, full in REFERENCES.items() if short in methods],
    )
