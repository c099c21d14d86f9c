"""Time-activity curves in the forms that kinetic tools read: BIDS derivatives, kinfitr and PMOD."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.volume import MM3_PER_ML
from petlens.io.outputs.folder import Writer, write_json
from petlens.io.tables.delimited import write_table

TIMES = ["frame_start", "frame_end"]
PMOD_UNITS = {"Bq/mL": ("kBq/cc", 1e-3)}
MEANINGS = {"mean": "The image's mean over each region", "activity": "Each region's activity, free of partial volume"}
COPIED = ("InjectedRadioactivity", "InjectedRadioactivityUnits", "TracerRadionuclide", "ImageDecayCorrected")


def kinetic_files(
    curves_of: Callable[[str], pd.DataFrame],
    regions: pd.DataFrame,
    reference: pd.DataFrame | None,
    sidecar: Mapping[str, Any],
) -> dict[str, Writer]:
    """`curves_of` gives a column of regional.tsv by frame and region. The reference becomes the last of the curves."""
    morph = regions[["index", "name"]].assign(**{"volume-mm3": regions["volume_ml"] * MM3_PER_ML})
    files: dict[str, Writer] = {}
    heading = "reference_region" if regions["name"].eq("reference").any() else "reference"
    for column, meaning in MEANINGS.items():
        curves = curves_of(column)
        if reference is not None:
            curves[heading] = reference[column]
        curves = _from_injection(curves, sidecar)
        files[f"{column}_tacs.tsv"] = partial(write_table, table=curves)
        files[f"{column}_tacs.json"] = partial(write_json, content=_described(meaning, sidecar))
        files[f"{column}.tac"] = partial(_write_pmod, curves=curves, unit=sidecar["Units"])
    if reference is not None:
        morph.loc[len(morph)] = np.nan, heading, reference["volume_ml"][0] * MM3_PER_ML
    weights = _weights(_from_injection(curves_of("mean_se"), sidecar), np.array(sidecar["Prompts"]))
    return files | {"morph.tsv": partial(write_table, table=morph), "weights.tsv": partial(write_table, table=weights)}


def _from_injection(curves: pd.DataFrame, sidecar: Mapping[str, Any]) -> pd.DataFrame:
    """Timed from the injection and decay-corrected to it, if it is known.

    Frames before it, or in a pause, are left out. One that it falls in begins with it, and keeps its integral.
    """
    injection_s = sidecar.get("InjectionStart", 0)
    times_s = curves[TIMES] - injection_s
    curves = curves[(times_s["frame_end"] > 0) & (np.array(sidecar["LiveTime"]) > 0)]
    (starts_s, stops_s), half_life_s = (
        times_s.loc[curves.index].to_numpy().T,
        sidecar.get("RadionuclideHalfLife", np.inf),
    )
    scales = 2 ** (-injection_s / half_life_s) * (stops_s - starts_s) / (stops_s - starts_s.clip(0))
    return pd.concat([times_s.loc[curves.index].clip(0), curves.drop(columns=TIMES).mul(scales, axis=0)], axis=1)


def _described(meaning: str, sidecar: Mapping[str, Any]) -> dict[str, Any]:
    zero = "the injection" if "InjectionStart" in sidecar else "the start of the scan, since the injection is not known"
    return {
        "Description": f"{meaning}. Times and the correction for decay count from {zero}.",
        **{name: {"Units": "s"} for name in TIMES},
        "radioactivity": {"Units": sidecar["Units"]},
        **{key: sidecar[key] for key in COPIED if key in sidecar},
        **({"body_weight": sidecar["BodyWeight"]} if "BodyWeight" in sidecar else {}),
        **({"InjectionStart": 0} if "InjectionStart" in sidecar else {}),
    }


def _weights(errors: pd.DataFrame, prompts: Array) -> pd.DataFrame:
    """One over the typical region's variance, relative to the fullest frame's and at most 1.

    Without that cap, the nearly empty frames before the tracer arrives would outweigh all others.
    """
    weights = (errors.drop(columns=TIMES).median(axis=1) ** -2).fillna(0)
    starts_s, stops_s = (errors[name] for name in TIMES)
    weights = (weights / (weights.iloc[prompts[errors.index].argmax()] if len(weights) else 1)).clip(upper=1)
    return errors[TIMES].assign(frame_dur=stops_s - starts_s, frame_mid=(starts_s + stops_s) / 2, weights=weights)


def _write_pmod(path: Path, curves: pd.DataFrame, unit: str) -> None:
    """PMOD takes the unit of the values from the second heading. It has no mark for a missing value."""
    name, scale = PMOD_UNITS.get(unit, ("1/1", 1.0))
    values = (curves.drop(columns=TIMES).dropna(axis=1) * scale).rename(columns=lambda name: "_".join(name.split()))
    write_table(path, pd.concat([curves[TIMES].set_axis(["start[seconds]", f"end[{name}]"], axis=1), values], axis=1))
