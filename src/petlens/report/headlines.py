"""The limits of a scan in a few sentences: a study's needs, a measurement's error, the bound, and the motion's cost."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from petlens.core.isotopes import MINUTE_S
from petlens.core.tissues import GREY
from petlens.detectability.plan import Plan
from petlens.detectability.protocol import Protocol
from petlens.detectability.summary import summarised, typical
from petlens.report.content import count_text, percent, value_text


def _worst(table: pd.DataFrame, column: str, plan: Plan) -> pd.Series | None:
    """A speck would always be the worst, so it counts only if there is nothing else. None if there is no choice."""
    known = summarised(table).dropna(subset=column)
    known = large if len(large := known[known["volume_ml"] >= plan.subregion_ml]) else known
    return known.loc[known[column].abs().idxmax()] if len(known) > 1 else None


def _at_worst(table: pd.DataFrame, column: str, plan: Plan, text: Callable[[float], str] = percent) -> str:
    worst = _worst(table, column, plan)
    if worst is None or not abs(worst[column]) > typical(table, column):
        return ""
    return f" ({text(worst[column])} in {worst['name']})"


def _mbq(dose_mbq: float) -> str:
    return f"{value_text(dose_mbq, '.2g')} MBq"


def _prompts(events: float) -> str:
    return f"{count_text(events)} prompts"


def _scan(table: pd.DataFrame, protocol: Protocol | None, factor: float) -> str:
    if protocol is None:
        return f"With {count_text(table['events'].iloc[0])} prompts on {table['scanner'].iloc[0]},"
    first_min, last_min = protocol.start_s / MINUTE_S, (protocol.start_s + protocol.duration_s) / MINUTE_S
    return (
        f"{factor * protocol.dose_mbq:.4g} MBq of {protocol.isotope} in {protocol.weight_kg:g} kg, scanned from "
        f"{first_min:.4g} to {last_min:.4g} minutes, gives {count_text(table['events'].iloc[0])} prompts on "
        f"{table['scanner'].iloc[0]}. With those,"
    )


def _study(table: pd.DataFrame, plan: Plan, region: str, change: str) -> str:
    if np.isnan(subjects := typical(table, "subjects_needed")):
        return f"A study would need over a million subjects to find {change} in {region}."
    design = "in each of two groups" if plan.test_retest is None else "scanned twice"
    column, text = ("enough_dose_mbq", _mbq) if "enough_dose_mbq" in table else ("enough_events", _prompts)
    enough = text(typical(table, column)) + _at_worst(table, column, plan, text)
    return (
        f"A study finds {change} in {region} with {plan.power:.0%} power from {subjects:,.0f} subjects "
        f"{design}{_at_worst(table, 'subjects_needed', plan, count_text)}, given a spread of "
        f"{100 * (plan.spread or 0):.3g}%. More than {enough} would cut the subjects by under 10%."
    )


def _bound(table: pd.DataFrame, plan: Plan, region: str) -> str:
    """The contrast to plan by comes first: one that is merely hidden is found less than half of the time."""
    column, where = "detectable_contrast", f"{plan.subregion_ml:g} ml of {region}"
    if np.isnan(typical(table, column)):
        column, where = "region_detectable_contrast", region
    if np.isnan(typical(table, column)):
        return f"Even an ideal reader would find no increase, however large, in {region}."
    found = (
        f"Even an ideal reader needs an increase of {percent(typical(table, column))} in {where}"
        f"{_at_worst(table, column, plan)} to find it with {plan.power:.0%} power."
    )
    hidden = typical(table, "hidden_contrast")
    return found + f" An increase of {percent(hidden)} could go unseen by any reader or reconstruction." * (hidden > 0)


def _motion(table: pd.DataFrame, plan: Plan, region: str) -> str:
    bias, kept = typical(table, "bias_uncorrected"), typical(table, "dose_kept")
    worst = _at_worst(table, "bias_uncorrected", plan, partial(percent, sign="+"))
    if np.isnan(bias):
        return ""
    if summarised(table)["bias_uncorrected"].abs().max() < 0.0005:  # it would print as 0.0%
        return "Left uncorrected, the motion would change none of these regions' means."
    cost = f"Left uncorrected, the motion would bias the mean of {region} by {percent(bias)}{worst}."
    if np.isnan(kept):
        return cost
    if kept >= 0.995:
        return f"{cost} It would lose hardly any information, but no dose makes up for a bias."
    return f"{cost} It would also lose {1 - kept:.0%} of the information. More dose makes up for that, not for bias."


def _scope(table: pd.DataFrame, plan: Plan, asked: bool) -> str:
    shown = summarised(table)
    kind = " that you chose" if asked else " of grey matter" if shown["tissue"].isin(GREY).all() else " that are active"
    kind *= asked or len(shown) < len(table)
    others = "" if len(shown) == len(table) else f", and leave out the {len(table) - len(shown)} others"
    specks = 0 < (shown["volume_ml"] < plan.subregion_ml).sum() < len(shown)
    worst = f" The worst is named among those of {plan.subregion_ml:g} ml or more." * bool(specks)
    regions = f"These figures are medians of the {len(shown)} regions{kind}{others}.{worst} " * (len(table) > 1)
    spread = ", nor for differences between subjects" if plan.spread is None else ""
    return f"{regions}There is no allowance for errors of labels, poses or calibration{spread}."


def headline(table: pd.DataFrame, plan: Plan, protocol: Protocol | None, factor: float, asked: bool) -> str:
    """`table` is for `factor` times the planned dose. `asked` says whether the user chose the regions."""
    if np.isnan(error := typical(table, "standard_error")):
        return "None of these regions holds activity that the scanner sees, so no relative change can be found in them."
    region = "a typical region" if len(summarised(table)) > 1 else summarised(table)["name"].iloc[0]
    change = f"{'an increase' if plan.contrast > 0 else 'a decrease'} of {100 * abs(plan.contrast):,.5g}%"
    sentences = [
        f"{_scan(table, protocol, factor)} {region} can be measured with a standard error from counting of "
        f"{percent(error)}{_at_worst(table, 'standard_error', plan)}.",
        "" if plan.spread is None else _study(table, plan, region, change),
        _bound(table, plan, region),
        _motion(table, plan, region) if "dose_kept" in table else "",
        _scope(table, plan, asked),
    ]
    return " ".join(filter(None, sentences))
