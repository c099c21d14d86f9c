"""What an mMR header says: the kind of file, the patient's orientation and the clocks."""

import re
from datetime import date

import numpy as np

from petlens.core import isotopes
from petlens.core.errors import InputError
from petlens.core.isotopes import DAY_S, HOUR_S, MINUTE_S, Isotope
from petlens.core.scan import Acquisition
from petlens.core.scanner import ORIENTATIONS, Scanner
from petlens.core.volume import LPS_SIGNS
from petlens.io.interfile import Header
from petlens.io.listmode import petlink
from petlens.io.listmode.other_formats import refuse_model
from petlens.io.scanner_file import read_scanner

LAYOUT = {
    "LM event and tag words format": 32,
    "axial compression": 1,
    "maximum ring difference": petlink.MAX_RING_DIFFERENCE,
    "number of projections": petlink.RADIAL_BINS,
    "number of views": petlink.VIEWS,
    "number of rings": petlink.RINGS,
    "number of TOF time bins": 1,
}
SECONDS = {
    "": 1.0,
    "s": 1.0,
    "sec": 1.0,
    "seconds": 1.0,
    "min": MINUTE_S,
    "minutes": MINUTE_S,
    "h": HOUR_S,
    "hours": HOUR_S,
    "d": DAY_S,
    "days": DAY_S,
}
BECQUERELS = {"": 1.0, "bq": 1.0, "kbq": 1e3, "mbq": 1e6, "gbq": 1e9, "uci": 3.7e4, "mci": 3.7e7}


def kind_of(header: Header) -> str:
    """One of `list-mode`, `norm`, `sinogram` and `image`."""
    words = " ".join(header.text(key) for key in ("SMS-MI header name space", "data format", "PET data type")).lower()
    if "norm" in words or header.text("number of normalization components"):
        return "norm"
    if "coincidence" in words or "petlink" in words or header.text("LM event and tag words format"):
        return "list-mode"
    return "sinogram" if "sinogram" in words or "emission" in words else "image"


def check_model(header: Header) -> None:
    system = header.text("originating system")
    if system != "2008" and "mmr" not in system.lower():
        refuse_model(header)
        found = f"comes from scanner model {system[:40]!r}" if system else "does not name its 'originating system'"
        raise InputError(f"{header.path} {found}; petlens reads this format for the Siemens mMR (2008) only")


def check_list_mode(header: Header) -> None:
    """Refuse by name whatever would be misread as 32-bit, span-1 mMR events."""
    refuse_model(header)
    if (kind := kind_of(header)) != "list-mode":
        raise InputError(f"{header.path} is {'an' if kind == 'image' else 'a'} {kind} file, not a list-mode scan")
    check_model(header)
    for key, expected in LAYOUT.items():
        if (value := header.number(key)) not in (None, expected):
            raise InputError(f"{header.path} has '{key}' {value:g}; petlens reads mMR list mode with {expected} only")


def orientation_signs(header: Header) -> tuple[int, int, int]:
    orientation = header.text("patient orientation").upper()
    if orientation not in ORIENTATIONS:
        found = f"has the patient orientation {orientation[:20]!r}" if orientation else "gives no patient orientation"
        raise InputError(f"{header.path} {found}; left and right need `orientation`, one of {', '.join(ORIENTATIONS)}")
    return ORIENTATIONS[orientation]


def scanner_of(header: Header) -> Scanner:
    """The mMR, with its detectors placed in the patient's axes."""
    return read_scanner("mmr").turned(np.diag(orientation_signs(header)))


def _zone_s(unit: str) -> int | None:
    zone = re.search(r"gmt([+-])(\d\d?):(\d\d)", unit)
    return int(zone[1] + "1") * (int(zone[2]) * 3600 + int(zone[3]) * 60) if zone else None


def _gmt_s(header: Header, event: str) -> float | None:
    """Seconds from GMT midnight of the event's date. The key itself names the zone."""
    unit, text = header.find(f"{event} time")
    clock = re.fullmatch(r"(\d\d?):(\d\d):(\d\d(?:\.\d+)?)", text)
    offset_s = _zone_s(unit)
    if not clock or offset_s is None:
        return None
    return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3]) - offset_s


def _day(header: Header, event: str) -> int | None:
    match = re.fullmatch(r"(\d{4})\D(\d\d?)\D(\d\d?)", header.text(f"{event} date"))
    try:
        return date(*map(int, match.groups())).toordinal() if match else None
    except ValueError:
        return None


def _injection_s(header: Header) -> float | None:
    start_s, injected_s = _gmt_s(header, "study"), _gmt_s(header, "tracer injection")
    start_day, injected_day = _day(header, "study"), _day(header, "tracer injection")
    if start_s is None or injected_s is None or start_day is None or injected_day is None:
        return None
    return (injected_day - start_day) * DAY_S + injected_s - start_s


def _local_start_s(header: Header, gmt_s: float | None) -> float | None:
    """`time_sync` counts 2.5 ms from local midnight. It is trusted only a whole time zone away from the study time."""
    if gmt_s is None:
        return None
    sync_s = (header.number("time_sync") or 0) * 0.0025
    if sync_s and abs((sync_s - gmt_s + 450) % 900 - 450) < 5:
        return sync_s % DAY_S
    zone_s = _zone_s(header.find("study time")[0])
    return (gmt_s + zone_s) % DAY_S if zone_s else None


def _gantry_offset_mm(header: Header) -> tuple[float, float, float]:
    """The header gives it in the gantry's axes, which are LPS for a patient lying head first and supine."""
    number = r"\s*=\s*([-+]?\d+(?:\.\d+)?)\s*mm\W*"
    match = re.search(f"gantry offset.*?x{number}y{number}z{number}", header.text("comment").lower())
    if not match:
        return 0.0, 0.0, 0.0
    x, y, z = np.array(match.groups(), float) * LPS_SIGNS * orientation_signs(header) + 0.0
    return float(x), float(y), float(z)


def _positive(header: Header, key: str) -> float | None:
    value = header.number(key)
    return value if value is not None and value > 0 else None


def _in_unit(header: Header, key: str, units: dict[str, float]) -> float | None:
    """A positive number, converted from the unit that its key names in brackets."""
    value, unit = _positive(header, key), header.find(key)[0].strip("()")
    if value is not None and unit not in units:
        raise InputError(f"{header.path} gives '{key}' in {unit[:20]!r}, a unit that petlens does not know")
    return value and value * units[unit]


def acquisition_of(header: Header, isotope: Isotope | None) -> Acquisition:
    """`isotope` is the user's, in place of the header's."""
    if isotope is None:
        half_life_s = _in_unit(header, "isotope gamma halflife", SECONDS)
        branching = _positive(header, "isotope branching factor")
        isotope = isotopes.recorded(header.text("isotope name"), half_life_s, branching, header.path)
    gmt_s = _gmt_s(header, "study")
    injected_bq = _in_unit(header, "tracer activity at time of injection", BECQUERELS)
    return Acquisition(
        isotope=isotope,
        tracer=header.text("radiopharmaceutical") or None,
        injected_bq=injected_bq,
        injection_s=_injection_s(header) if injected_bq else None,  # with no activity, the time is a placeholder
        start_gmt_s=None if gmt_s is None else gmt_s % DAY_S,
        start_local_s=_local_start_s(header, gmt_s),
        gantry_offset_mm=_gantry_offset_mm(header),
        bed_mm=header.number("start horizontal bed position") or 0.0,
        orientation=header.text("patient orientation").upper(),
        weight_kg=_positive(header, "patient weight (kg)"),
    )
