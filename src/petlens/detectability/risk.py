"""Exact error rates of the likelihood-ratio test between two Poisson scans.

With ρ(s) = exp Σ (λ₀^(1-s) λ₁^s - (1-s) λ₀ - s λ₁), the moment generating function of the log likelihood ratio,
every rate is one integral along s = ½ + it. The integrands are analytic within ½ of that line, so the trapezoid
rule with a step of 1/8 is exact to about 1e-11.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, special

from petlens.core.compute import Array, kernel

STEP = 0.125  # of t
LONGEST = 4096.0  # of t. With a few counts ρ never dies away, and the rest is averaged
MAX_CONTRAST = 1e4
FIRST_POINTS = np.arange(0, 8.0, STEP)


@kernel
def _expm1(real: float, imaginary: float) -> complex:
    return complex(
        np.expm1(real) * np.cos(imaginary) - 2 * np.sin(imaginary / 2) ** 2, np.exp(real) * np.sin(imaginary)
    )


@kernel
def _along_line(before: Array, change: Array, start: float, count: int) -> Array:
    """ρ at `count` steps from t = `start`. Each bin's (1 + change)^s - 1 is carried by a recurrence that stays exact
    for weak changes."""
    sums = np.zeros(count, np.complex128)
    for n in range(len(before)):
        log_ratio = np.log1p(max(change[n], -1 + 1e-12))
        power, turn = _expm1(log_ratio / 2, start * log_ratio), _expm1(0.0, STEP * log_ratio)
        for k in range(count):
            sums[k] += before[n] * (power - complex(0.5, start + k * STEP) * change[n])
            power += turn + power * turn
    return np.exp(sums)


def _smooth_risk(rho: Array) -> float:
    values = rho / np.cosh(np.pi * FIRST_POINTS)
    return float(STEP * (values.sum() - values[0] / 2))


@dataclass(frozen=True, eq=False)
class Test:
    """Bins with the means `before` under no change, and `before * (1 + change)` under the change.

    With few bins the likelihood ratio takes separate values, and ρ revives after dying away. Bins that are `pooled`
    stand for very many, so it does not.
    """

    __test__ = False
    before: Array
    change: Array
    pooled: bool = False

    @property
    def information(self) -> float:
        return float(self.before @ self.change**2)

    def _rho(self, start: float, stop: float) -> Array:
        return _along_line(self.before, self.change, start, round((stop - start) / STEP))

    @cached_property
    def _line(self) -> tuple[Array, Array]:
        """Points t, and ρ at them, as far as it takes to die away. With few counts it never does."""
        length, values = 8.0, self._rho(0.0, 8.0)
        while length < LONGEST and (not self.pooled or np.abs(values[len(values) // 2 :]).max() > 1e-9):
            values = np.concatenate([values, self._rho(length, 2 * length)])
            length *= 2
        return np.arange(len(values)) * STEP, values

    @cached_property
    def _weights(self) -> Array:
        """For ∫₀^∞ f / (¼ + t²) dt. The second half fades out, and its mean stands for all that is left."""
        t = self._line[0]
        phase = np.pi * np.clip(2 * t / t[-1] - 1, 0, 1)
        weights = STEP * np.cos(phase / 2) ** 2 / (0.25 + t**2)
        weights[0] /= 2
        return weights + (np.pi - weights.sum()) * np.sin(phase) ** 2 / (np.sin(phase) ** 2).sum()

    def smooth_risk(self) -> float:
        """R = E₀[f₁ / (f₀ + f₁)]."""
        return _smooth_risk(self._rho(0.0, 8.0).real)

    def bayes_risk(self) -> float:
        """R₀ = ½ ∫ min(f₀, f₁): how often the best possible reader errs."""
        return float(self._weights @ self._line[1].real / (2 * np.pi))

    def taylor_risk(self) -> float:
        """The second-order formula, ½ (1 - D/4). NaN for a strong change, where it would turn negative."""
        return 0.5 * (1 - self.information / 4) if self.information <= 4 else np.nan

    def auc(self) -> float:
        return float(1 - self._weights @ np.abs(self._line[1]) ** 2 / (2 * np.pi))

    def power(self, false_positives: float) -> float:
        """The chance of finding the change, for the best test with that rate of false alarms.

        By Neyman and Pearson it is the least, over thresholds k, of kα + 1 - ∫ min(k f₀, f₁). That integral converges
        even for a few counts, where the distribution of the likelihood ratio is a staircase.
        """
        t, rho = self._line
        weights = rho * self._weights / np.pi

        def bound(log_k: float) -> float:
            overlap = np.exp(log_k / 2) * (weights @ np.exp(-1j * t * log_k)).real
            return float(np.exp(log_k) * false_positives + 1 - overlap)

        best = optimize.minimize_scalar(bound, bounds=(-12, -np.log(false_positives)), options={"xatol": 1e-4})
        return float(np.clip(best.fun, false_positives, 1))


@dataclass(frozen=True)
class Criterion:
    """When a change counts as visible. `margin` rises through 0 there, which for weak changes is at `information`."""

    margin: Callable[[Test], float]
    information: float


def at_risk(risk: float) -> Criterion:
    def weak(information: float) -> float:
        return _smooth_risk(np.exp(-information * (0.25 + FIRST_POINTS**2) / 2))

    return Criterion(lambda test: risk - test.smooth_risk(), optimize.brentq(lambda d: weak(d) - risk, 0, 500))


def at_power(power: float, false_positives: float) -> Criterion:
    separation = special.ndtri(power) - special.ndtri(false_positives)
    return Criterion(lambda test: test.power(false_positives) - power, float(separation**2))


@dataclass(frozen=True, eq=False)
class Spectrum:
    """All that the rates need to know of a region: expected counts per prompt, by the `share` that it contributes."""

    counts: Array
    share: Array

    @classmethod
    def from_sums(cls, sums: Array) -> "Spectrum":
        """From (classes, 2) of Σ δλ and Σ δλ²/λ₀, keeping both exactly."""
        first, second = sums[sums[:, 1] > 0].T
        return cls(first**2 / second, second / first)

    @property
    def information(self) -> float:
        return float(self.counts @ self.share**2)

    def test(self, contrast: float, events: float) -> Test:
        return Test(events * self.counts, contrast * self.share, pooled=True)

    def contrast(self, criterion: Criterion, events: float, sign: int = 1) -> float:
        """The size of the relative increase, or decrease, that just meets a criterion; NaN if none does."""
        if not events * self.information > 0:
            return np.nan
        guess = np.sqrt(criterion.information / (events * self.information))
        largest = MAX_CONTRAST if sign > 0 else 1.0
        return _root(lambda size: criterion.margin(self.test(sign * size, events)), guess, largest)

    def events(self, criterion: Criterion, contrast: float) -> float:
        """The prompts at which a contrast just meets a criterion."""
        if not self.information > 0:
            return np.nan
        guess = criterion.information / (contrast**2 * self.information)
        return _root(lambda events: criterion.margin(self.test(contrast, events)), guess, 1e30)


def contrast_at(gain: Array, found: Array, information: Array, criterion: Criterion, sign: int = 1) -> Array:
    """What contrasts that were `found` exactly would be with `gain` times their `information`, without a new search.

    A weak change needs c² = w² = D / (gain · information), with D the criterion's. A stronger one adds its own noise,
    so that c² = w² (1 + κ c), and κ is fitted to the contrast found. That stays within 1% of the exact value for
    contrasts up to 50%, at gains from 0.1 to 10.
    """
    weak2 = criterion.information / np.where(information > 0, information, np.nan)
    slope = (found**2 / weak2 - 1) / found
    half = slope * weak2 / gain / 2
    contrast = half + np.sqrt(half**2 + weak2 / gain)
    return np.where(contrast <= (MAX_CONTRAST if sign > 0 else 1), contrast, np.nan)


def _root(rising: Callable[[float], float], guess: float, largest: float) -> float:
    """Where a rising function of a positive number crosses 0, bracketed outward from a guess; NaN past `largest`."""
    low, high, factor = min(guess, largest) / 1.01, min(guess * 1.01, largest), 1.05
    while rising(high) < 0:
        if high >= largest:
            return np.nan
        low, high, factor = high, min(high * factor, largest), factor**2
    while rising(low) > 0:
        low, high, factor = low / factor, low, min(factor**2, 4)
    return float(optimize.brentq(rising, low, high, rtol=1e-7, xtol=1e-14))
