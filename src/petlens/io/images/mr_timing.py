"""When each volume of an MR series was acquired, from its BIDS sidecar or its NIfTI header."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.io.images.sidecars import times_in

CLOCK = re.compile(r"(\d\d?):(\d\d?):(\d\d?(?:\.\d*)?)")
DICOM_CLOCK = re.compile(r"(\d\d)(\d\d)(\d\d(?:\.\d*)?)")
SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3}
SEQUENCE_KEYS = ("ImageType", "SequenceName", "PulseSequenceType", "PulseSequenceDetails")
VOLUME_S = (0.05, 120.0)


def clock_s(sidecar: dict[str, Any], path: Path) -> float | None:
    """The local time of day at which the series began."""
    text = str(sidecar.get("AcquisitionTime") or sidecar.get("AcquisitionDateTime") or "").rpartition("T")[2]
    if not text:
        return None
    match = CLOCK.fullmatch(text) or DICOM_CLOCK.fullmatch(text)
    if not match:
        raise InputError(f"{path}: the acquisition time {text[:30]!r} is not a local time such as 14:05:09.5")
    return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])


def segmented(path: Path) -> InputError:
    return InputError(
        f"{path} is of a 3-D sequence, whose repetition time may be that of one shot among several in a volume: "
        "give the time per volume in seconds with `tr_s`"
    )


def _intervals_s(image: Any, sidecar: dict[str, Any], count: int, path: Path) -> Array:
    """From each volume's start to the next one's. A scanner's repetition time is that of one shot."""

    def each(key: str, default: float = math.nan) -> Array:
        return times_in(sidecar, key, count, path, each=True) if key in sidecar else np.full(count, default)

    repeats_s, prepared_s = each("RepetitionTime"), each("RepetitionTimePreparation")
    sequence = " ".join(str(sidecar.get(key, "")) for key in SEQUENCE_KEYS).upper()
    # ASL prepares each shot anew, so its excitations say nothing of how many shots a volume takes.
    is_asl = "ASL" in sequence or "ArterialSpinLabelingType" in sidecar
    of_volume = (
        repeats_s > 1.5 * (prepared_s if is_asl else np.fmax(prepared_s, each("RepetitionTimeExcitation")))
    ).all()
    if re.search("3D|GRASE", str(sidecar.get("MRAcquisitionType") or sequence).upper()) and not (
        of_volume or "NumberShots" in sidecar
    ):
        raise segmented(path)
    if of_volume or ("RepetitionTime" in sidecar and "NumberShots" not in sidecar and not np.ptp(prepared_s) > 0):
        return repeats_s
    if "RepetitionTimePreparation" in sidecar:
        return each("NumberShots", 1) * prepared_s
    if "RepetitionTime" in sidecar:
        if each("NumberShots").max() > 1:
            raise segmented(path)
        return repeats_s
    unit = image.header.get_xyzt_units()[1] if hasattr(image.header, "get_xyzt_units") else None
    step = image.header.get_zooms()[3] if len(image.shape) > 3 else math.nan
    return np.full(count, step * SECONDS_PER_UNIT.get(str(unit), math.nan), float)


def volume_times(
    image: Any, sidecar: dict[str, Any], count: int, tr_s: float | None, path: Path
) -> tuple[Array, Array]:
    """Each volume's onset from the start of the series, and the time over which it was acquired, in s."""

    def number(key: str) -> float:
        return float(times_in({key: 0} | sidecar, key, 1, path, each=True)[0])

    if tr_s is None and "VolumeTiming" in sidecar:
        onset_s = times_in(sidecar, "VolumeTiming", count, path)
        if count < 2 or (shortest_s := np.diff(onset_s).min()) <= 0:
            raise InputError(f"{path}: VolumeTiming must rise from volume to volume")
        stated_s = number("FrameAcquisitionDuration") or number("AcquisitionDuration")
        return onset_s - onset_s[0], np.full(count, stated_s if 0 < stated_s < shortest_s else shortest_s)
    lengths_s = _intervals_s(image, sidecar, count, path) if tr_s is None else np.full(count, tr_s)
    if not ((lengths_s >= VOLUME_S[0]) & (lengths_s <= VOLUME_S[1])).all():
        found = "is not recorded" if np.isnan(lengths_s[0]) else f"reads as {lengths_s[0]:g} s"
        raise InputError(f"the time per volume of {path} {found}: give it in seconds with `tr_s`")
    dropped_s = number("NumberOfVolumesDiscardedByUser") * lengths_s[0]
    return dropped_s + np.cumsum(lengths_s) - lengths_s, np.maximum(lengths_s - number("DelayTime"), VOLUME_S[0])
