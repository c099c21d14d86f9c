"""The time windows that a user asks for."""

import re

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.scan import Scan


def parse_frames(spec: str, start_s: float, stop_s: float) -> Array:
    """(frames, 2) from a list such as `6x10,120,300:600`: repeats of a length, a length, or a start and stop."""
    windows: list[tuple[float, float]] = []
    number = r"(\d{1,9}(?:\.\d*)?|\.\d+)s?"
    for item in re.split(r"[,;\s]+", re.sub(r"\s*([x×*:-])\s*", r"\1", spec.strip().lower())):
        now_s = windows[-1][1] if windows else start_s
        if match := re.fullmatch(f"{number}[:-]{number}", item):
            windows.append((float(match[1]), float(match[2])))
        elif match := re.fullmatch(rf"(?:(\d{{1,9}})[x×*])?{number}", item):
            count, length_s = min(int(match[1] or 1), limits.IMAGE_FRAMES + 1), float(match[2])
            windows += [(now_s + n * length_s, now_s + (n + 1) * length_s) for n in range(count)]
        else:
            raise InputError(f"`frames`: {item!r} is not like 6x10, 120 or 300:600")
        if len(windows) > limits.IMAGE_FRAMES:
            raise InputError(f"`frames` gives more than the {limits.IMAGE_FRAMES} frames allowed")
    result = np.array(windows).reshape(-1, 2)
    if len(result) == 0 or (result[:, 1] <= result[:, 0]).any() or (result[1:, 0] < result[:-1, 1] - 1e-9).any():
        raise InputError("`frames` must each last some time, and follow one another without overlap")
    if result[0, 0] < start_s or result[-1, 0] >= stop_s:
        raise InputError(f"`frames`: one starts outside {start_s:g} to {stop_s:g} s, where the data lie")
    return np.minimum(result, stop_s)


def windows_of(
    scan: Scan, start_s: float | None = None, stop_s: float | None = None, frames: str | None = None
) -> Array:
    """(frames, 2): the start and stop of each in s, cut to the data."""
    start_s, stop_s = scan.window_s(start_s, stop_s)
    windows = np.array([[start_s, stop_s]]) if frames is None else parse_frames(frames, start_s, stop_s)
    if not any(scan.prompts[scan.blocks(*window)].any() for window in windows):
        raise InputError(f"the scan holds no prompts between {windows[0, 0]:g} and {windows[-1, 1]:g} s")
    return windows


def mean_position(start_s: float, stop_s: float) -> str:
    """A reference position in words."""
    return f"the mean from {start_s:g} to {stop_s:g} s"
