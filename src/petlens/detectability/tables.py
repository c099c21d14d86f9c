"""An analysis as columns, in three groups: the ideal reader's bound, a measurement, and a study."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array, progress
from petlens.detectability.analysis import Analysis
from petlens.detectability.answers import DoseResponse, enough_factor, subjects_needed
from petlens.detectability.plan import Plan
from petlens.detectability.protocol import Protocol
from petlens.detectability.risk import Spectrum, contrast_at

DOSE_FACTORS = 10 ** np.linspace(-2, 2, 9)
# The doses of the report's control.
STEP_FACTORS = np.array([0.1, 0.2, 0.35, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10])
RISKS = ("smooth_risk", "bayes_risk", "taylor_risk", "auc", "power")
CONTRASTS = (
    "hidden_contrast",
    "hidden_contrast_taylor",
    "detectable_contrast",
    "hidden_decrease",
    "detectable_decrease",
    "hidden_contrast_others_unknown",
    "events_needed",
)


def _risks(spectrum: Spectrum, plan: Plan, events: float) -> list[float]:
    """The columns in `RISKS`. With nothing to see, a reader can only guess."""
    if not spectrum.information > 0:
        return [0.5, 0.5, 0.5, 0.5, plan.false_positives]
    test = spectrum.test(plan.contrast, events)
    return [test.smooth_risk(), test.bayes_risk(), test.taylor_risk(), test.auc(), test.power(plan.false_positives)]


def _contrasts(spectrum: Spectrum, plan: Plan, kept: float) -> list[float]:
    """The columns in `CONTRASTS`, for a subregion that keeps the share `kept` of its information among unknown others.

    To second order, the risk of a relative change c with N events and the information I of each is ½ − c² N I / 8.
    """
    if not spectrum.information > 0:
        return [np.nan] * len(CONTRASTS)
    return [
        spectrum.contrast(plan.hidden, plan.events),
        np.sqrt(4 * (1 - 2 * plan.risk) / (plan.events * spectrum.information)),
        spectrum.contrast(plan.detectable, plan.events),
        spectrum.contrast(plan.hidden, plan.events, -1),
        spectrum.contrast(plan.detectable, plan.events, -1),
        spectrum.contrast(plan.hidden, plan.events * kept),
        spectrum.events(plan.detectable, plan.contrast),
    ]


@dataclass(frozen=True, eq=False)
class Tables:
    """With a `protocol`, more dose means more activity, and so a larger share of randoms. Without, a longer scan."""

    analysis: Analysis
    protocol: Protocol | None

    @cached_property
    def _information(self) -> tuple[Array, Array]:
        """Of each pattern, for a change of 100%; and the share left when the other regions are unknown."""
        analysis = self.analysis
        total = np.diag(analysis.sums.fisher) * analysis.patterns.uptakes**2 * analysis.plan.events
        return total, analysis.kept_with_others_unknown()

    @cached_property
    def _errors(self) -> Array:
        return self.analysis.relative_errors()

    @cached_property
    def _responses(self) -> tuple[DoseResponse, DoseResponse]:
        """Of the regions, and of their subregions."""
        analysis = self.analysis
        whole, parts = np.split(analysis.sums.randoms * (self.protocol is not None), [analysis.patterns.regions])
        return DoseResponse(whole), DoseResponse(analysis.by_parent(parts))

    def _events_at(self, factors: Array) -> Array:
        plan = self.analysis.plan
        return plan.events * factors * (1 + (factors - 1) * plan.randoms_fraction * (self.protocol is not None))

    def _needs(self, prefix: str, events: Array, response: DoseResponse) -> dict[str, Array]:
        """Prompts with the planned shares of scatter and randoms, and the dose that gives as much information."""
        columns = {f"{prefix}events_needed": events}
        if self.protocol is not None:
            factors = response.factor(events / self.analysis.plan.events)
            columns[f"{prefix}dose_needed_mbq"] = self.protocol.dose_mbq * factors
        return columns

    def _bound(self) -> dict[str, Array]:
        analysis, plan, count = self.analysis, self.analysis.plan, self.analysis.patterns.regions
        work = progress(zip(analysis.spectra[count:], self._information[1][count:]), len(analysis.parents), "Contrasts")
        rows = [_contrasts(spectrum, plan, share) + _risks(spectrum, plan, plan.events) for spectrum, share in work]
        parts = pd.DataFrame(rows, columns=[*CONTRASTS, *RISKS], dtype=float)
        columns, whole = {name: analysis.by_parent(parts[name].to_numpy()) for name in parts}, analysis.spectra[:count]
        for name, criterion in {"hidden": plan.hidden, "detectable": plan.detectable}.items():
            columns[f"region_{name}_contrast"] = np.array([each.contrast(criterion, plan.events) for each in whole])
        needed = np.array([each.events(plan.detectable, plan.contrast) for each in whole])
        columns |= self._needs("", columns["events_needed"], self._responses[1])
        return columns | self._needs("region_", needed, self._responses[0])

    def _measurement(self) -> dict[str, Array]:
        plan = self.analysis.plan
        measurable = self._errors * np.sqrt(plan.detectable.information)
        needs = self._needs("measure_", plan.events * (measurable / plan.contrast) ** 2, self._responses[0])
        return {"standard_error": self._errors, "measurable_contrast": measurable} | needs

    def _study(self) -> dict[str, Array]:
        if (plan := self.analysis.plan).spread is None:
            return {}
        factors = enough_factor(plan, self._errors, self._responses[0])
        columns = {"subjects_needed": subjects_needed(plan, self._errors), "enough_events": self._events_at(factors)}
        return columns | ({} if self.protocol is None else {"enough_dose_mbq": self.protocol.dose_mbq * factors})

    def _effects(self, total: Array) -> dict[str, Array]:
        """Three factors whose product is a region's information over the geometric mean of all regions'."""
        shadow, counted = self.analysis.sums.shadow[: len(total)], self.analysis.sums.counted[: len(total)]
        seen = total > 0
        effects = {}
        for name, above, below in (("shape", shadow, 1.0), ("position", counted, shadow), ("activity", total, counted)):
            factor = np.where(seen, above, np.nan) / np.where(seen, below, 1.0)
            effects[f"effect_{name}"] = factor / np.exp(np.log(factor[seen]).mean())
        return effects

    def regions(self) -> pd.DataFrame:
        """A row per region."""
        analysis, regions, (total, kept) = self.analysis, self.analysis.head.regions, self._information
        count = len(regions)
        described = {
            "index": regions.indices,
            "name": regions.names,
            "volume_ml": regions.volumes_ml,
            "uptake": analysis.uptakes,
            "information": total[:count],
            "sub_information": analysis.by_parent(total[count:]),
        }
        more = {
            "information_others_unknown": (total * kept)[:count],
            "information_beta": np.diag(analysis.fisher) / regions.volumes_ml**analysis.plan.beta,
        }
        answers = self._bound() | self._measurement() | self._study()
        return pd.DataFrame(described | answers | more | self._effects(total[:count]))

    def at_dose(self, planned: pd.DataFrame, factor: float) -> pd.DataFrame:
        """Some rows of `regions`, by their numbers in the index, with all that the report shows at another dose."""
        if factor == 1:
            return planned
        analysis, plan, rows = self.analysis, self.analysis.plan, planned.index.to_numpy()
        whole, part = (response.gain(np.array(factor))[rows] for response in self._responses)
        columns: dict[str, Any] = {"events": self._events_at(np.array(factor))}
        columns |= {name: planned[name] / np.sqrt(whole) for name in ("standard_error", "measurable_contrast")}
        kept = analysis.by_parent(self._information[1][analysis.patterns.regions :])[rows]
        for name, gain, information, criterion, sign in (
            ("hidden_contrast", part, planned["sub_information"], plan.hidden, 1),
            ("hidden_contrast_others_unknown", part, planned["sub_information"] * kept, plan.hidden, 1),
            (
                "hidden_contrast_uncorrected",
                part,
                planned["sub_information"] * planned.get("dose_kept", 1),
                plan.hidden,
                1,
            ),
            ("detectable_contrast", part, planned["sub_information"], plan.detectable, 1),
            ("detectable_decrease", part, planned["sub_information"], plan.detectable, -1),
            ("region_detectable_contrast", whole, planned["information"], plan.detectable, 1),
        ):
            if name in planned:
                columns[name] = contrast_at(gain, planned[name].to_numpy(), information.to_numpy(), criterion, sign)
        spectra = dict(zip(analysis.parents, analysis.spectra[analysis.patterns.regions :]))
        risks = [
            _risks(spectra[row], plan, plan.events * gain) if row in spectra else [np.nan] * len(RISKS)
            for row, gain in zip(rows, part)
        ]
        columns |= dict(zip(RISKS, np.transpose(risks)))
        if plan.spread is not None:
            columns["subjects_needed"] = subjects_needed(plan, columns["standard_error"].to_numpy())
        return planned.assign(**columns)

    def against_dose(self, chosen: Array) -> pd.DataFrame:
        """A row per chosen region and each of `DOSE_FACTORS`."""
        analysis, plan, (whole, parts) = self.analysis, self.analysis.plan, self._responses
        regions, factors = analysis.head.regions, DOSE_FACTORS[:, None]
        columns: dict[str, Any] = {
            "index": regions.indices,
            "name": np.array(regions.names, object),
            "events": self._events_at(factors),
            "hidden_contrast": [analysis.hidden_contrast(plan.events * gain * chosen) for gain in parts.gain(factors)],
            "standard_error": (errors := self._errors / np.sqrt(whole.gain(factors))),
        }
        if self.protocol is not None:
            columns["dose_mbq"] = self.protocol.dose_mbq * factors
        if plan.spread is not None:
            columns["subjects_needed"] = subjects_needed(plan, errors)
        return pd.DataFrame(
            {key: np.broadcast_to(each, errors.shape).T[chosen].ravel() for key, each in columns.items()}
        )
