"""site.toml: what a site has measured of its own scanner."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from petlens.core.axes import Axes
from petlens.core.errors import InputError
from petlens.io.text import PathLike, read_text

NAME = "site.toml"
FORMAT_VERSION = 2  # the first has no axes
TYPES = {"scanner": (str,), "detectors": (int,), "norm": (bool,), "calibration": (int, float)}
NUMBERS = (int, float)


@dataclass(frozen=True)
class Site:
    """A scanner's calibration.

    Attributes:
        scanner: its name, as `info` gives it.
        detectors: how many it has.
        norm: whether a norm file was used. The scale differs without one.
        calibration: Bq/mL per cps/mL, for any isotope.
        axes: how it lies against the patient, if an image has shown that.
    """

    scanner: str
    detectors: int
    norm: bool
    calibration: float
    axes: Axes | None = None


def site_path(source: PathLike) -> Path:
    """The file itself, or the one in a folder from `calibrate`."""
    return Path(source, NAME) if Path(source).is_dir() else Path(source)


def write_site(path: Path, site: Site) -> None:
    keys = {"format_version": FORMAT_VERSION, **{name: getattr(site, name) for name in TYPES}}
    if site.axes is not None:
        keys |= {"axes": site.axes.letters, "turn_deg": site.axes.turn_deg, "offset_mm": site.axes.offset_mm}
    path.write_text(tomli_w.dumps(keys), encoding="utf-8")


def _axes(keys: dict[str, Any], path: Path) -> Axes | None:
    if not keys.keys() & {"axes", "turn_deg", "offset_mm"}:
        return None
    match keys.get("axes"), keys.get("turn_deg", 0), keys.get("offset_mm", [0, 0, 0]):
        case str(letters), turn_deg, [x, y, z] if all(type(each) in NUMBERS for each in (turn_deg, x, y, z)):
            try:
                return Axes(letters, turn_deg, (x, y, z))
            except InputError as error:
                raise InputError(f"{path}: {str(error).replace('`', '')}") from None
    raise InputError(f'{path}: axes must be letters such as "LPS", turn_deg a number, and offset_mm three numbers')


def read_site(path: Path) -> Site:
    try:
        keys = {key.lower(): value for key, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    if str(keys.get("format_version", FORMAT_VERSION)) not in ("1", "2"):
        raise InputError(f"{path} was written by a newer petlens: upgrade, or calibrate again")
    for name, types in TYPES.items():
        if type(keys.get(name)) not in types:
            raise InputError(f"{path} is not a site file from `petlens calibrate`: {name} is missing or wrong")
    if unknown := keys.keys() - {*TYPES, "format_version", "axes", "turn_deg", "offset_mm"}:
        raise InputError(f"{path} has the unknown key {min(unknown)[:40]!r}")
    if not 0 < keys["calibration"] < 1e12:
        raise InputError(f"{path}: the calibration must be a positive number, not {keys['calibration']}")
    return Site(keys["scanner"], keys["detectors"], keys["norm"], keys["calibration"], _axes(keys, path))
