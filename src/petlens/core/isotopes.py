"""The positron emitters, in one table, and the check of what a file says of its own."""

import math
import re
from dataclasses import dataclass

from petlens.core.errors import InputError

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86400
BQ_PER_MBQ = 1e6
HALF_LIFE_TOLERANCE = 0.03  # vendors' tables differ by up to 2%, and no two isotopes here are this close
BRANCHING_TOLERANCE = 0.04  # some headers round a fraction of 0.967 to 1, and older tables differ by nearly as much


@dataclass(frozen=True)
class Isotope:
    """`branching` is positrons per decay, and `code` the isotope's number in SNOMED CT, as DICOM and PETSIRD use it."""

    name: str | None
    half_life_s: float
    branching: float | None
    element: str = ""
    code: str = ""


# From ICRP Publication 107. Ge-68 emits no positron itself: the figure is that of the Ga-68 in equilibrium with it.
ISOTOPES = (
    Isotope("C-11", 20.39 * MINUTE_S, 0.9977, "Carbon", "40565003"),
    Isotope("N-13", 9.965 * MINUTE_S, 0.9980, "Nitrogen", "21576001"),
    Isotope("O-15", 122.24, 0.9990, "Oxygen", "129504001"),
    Isotope("F-18", 109.77 * MINUTE_S, 0.9673, "Fluorine", "77004003"),
    Isotope("Na-22", 2.6019 * 365.25 * DAY_S, 0.8990, "Sodium", "71633006"),
    Isotope("Sc-44", 3.97 * HOUR_S, 0.9435, "Scandium", "126600"),
    Isotope("Cu-61", 3.333 * HOUR_S, 0.6144, "Copper", "71425003"),
    Isotope("Cu-64", 12.7 * HOUR_S, 0.1741, "Copper", "3932008"),
    Isotope("Ga-68", 67.71 * MINUTE_S, 0.8891, "Gallium", "35337001"),
    Isotope("Ge-68", 270.95 * DAY_S, 0.8891, "Germanium", "53315004"),
    Isotope("Br-76", 16.2 * HOUR_S, 0.5505, "Bromine", "79523006"),
    Isotope("Rb-82", 1.273 * MINUTE_S, 0.9541, "Rubidium", "79197006"),
    Isotope("Y-86", 14.74 * HOUR_S, 0.3189, "Yttrium", "10738001"),
    Isotope("Zr-89", 78.41 * HOUR_S, 0.2274, "Zirconium", "63360001"),
    Isotope("I-124", 4.176 * DAY_S, 0.2286, "Iodine", "40937006"),
)
F18 = ISOTOPES[3]


def named(text: str) -> Isotope | None:
    """By any usual spelling, such as F-18, 18F, [18F], Fluorine-18 or ^18^Fluorine, or by its code."""
    numbers, words = re.findall(r"\d+", text), set(re.findall("[a-z]+", text.lower()))
    for isotope in reversed(ISOTOPES):  # so that Ge-68/Ga-68 is the parent
        symbol, mass = str(isotope.name).lower().split("-")
        if text == isotope.code or (set(numbers) == {mass} and words & {symbol, isotope.element.lower()}):
            return isotope
    return None


def chosen(text: str) -> Isotope:
    """The isotope that a user names."""
    if (isotope := named(text)) is None:
        raise InputError(f"unknown isotope {text[:30]!r}: choose from {', '.join(str(each.name) for each in ISOTOPES)}")
    return isotope


def _with_half_life(half_life_s: float) -> Isotope | None:
    near = (each for each in ISOTOPES if math.isclose(half_life_s, each.half_life_s, rel_tol=HALF_LIFE_TOLERANCE))
    return next(near, None)


def _mistake(half_life_s: float, isotope: Isotope | None) -> str:
    """What a half-life that is not the isotope's own is likely to be; empty if it is like nothing in the table."""
    for unit, seconds in (("minutes", MINUTE_S), ("hours", HOUR_S), ("days", DAY_S)):
        if (found := _with_half_life(half_life_s * seconds)) and isotope in (None, found):
            return f"that of {found.name} in {unit}"
    return f"that of {found.name}" if (found := _with_half_life(half_life_s)) else ""


def recorded(name: str, half_life_s: float | None, branching: float | None, source: object) -> Isotope | None:
    """The isotope that a file means. One that is not in the table keeps the file's own figures."""
    isotope = named(name) or (_with_half_life(half_life_s) if half_life_s and not re.search(r"\d", name) else None)
    remedy = "say which isotope it is with `isotope`"
    if isotope is None:
        if half_life_s and not re.search(r"\d", name) and (mistake := _mistake(half_life_s, None)):
            raise InputError(f"{source} gives a half-life of {half_life_s:g} s, which is {mistake}: {remedy}")
        return Isotope(name[:20] or None, half_life_s, branching) if half_life_s else None
    if half_life_s and _with_half_life(half_life_s) != isotope:
        mistake = _mistake(half_life_s, isotope)
        raise InputError(
            f"{source} names {isotope.name}, whose half-life is {isotope.half_life_s:.6g} s, but gives "
            f"{half_life_s:g} s{mistake and f', which is {mistake}'}: {remedy}"
        )
    if branching and not math.isclose(branching, isotope.branching or 0, abs_tol=BRANCHING_TOLERANCE):
        raise InputError(
            f"{source} is of {isotope.name}, whose branching fraction is {isotope.branching}, but gives "
            f"{branching:g}: {remedy}"
        )
    return isotope
