"""The one error that users are meant to see."""

import math


class InputError(ValueError):
    """Input that petlens cannot use. The message is one line and names the cause.

    It names parameters as Python has them, between backquotes. The command line prints its own options in their place.
    """


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Refuse a parameter outside `low`..`high`, ends included."""
    if math.isnan(value) or not low <= value <= high:
        raise InputError(f"`{name}` must be between {low:g} and {high:g}, not {value:g}")
