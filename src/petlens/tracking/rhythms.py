"""Breathing and tremor: motion to and fro along one direction, at about one frequency.

A rhythm is  direction · Re(a(t) e^(2πi f t)).  Its complex amplitude a is a stationary Gaussian process that forgets
itself over a *coherence* time. So a steady rhythm is fitted to the whole scan, and a wandering one to its last cycles.
Coordinates are those of the smoother, in which the noise is white.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import fft, linalg

from petlens.core.compute import Array

LOWEST_HZ, HIGHEST_HZ = 0.1, 9.0  # slow breathing, and the fastest tremor that ticks of 50 ms can show
LATTICE_S = 0.025  # the middles of all ticks lie on it
FEWEST_CYCLES = 3  # in a coherence time. Anything less regular is left to the path
KNOTS_PER_COHERENCE = 8
# A rhythm's log likelihood ratio must beat the log of the number of frequencies searched, by this for its direction.
EVIDENCE = 8.0
MOST_RHYTHMS = 3  # breathing, the pulse and a tremor


@dataclass(frozen=True, eq=False)
class Rhythm:
    """`mean` and `variance` are the posterior's by tick, along the `direction`. `doubt` is the variance of that."""

    frequency_hz: float
    coherence_s: float
    direction: Array
    mean: Array
    variance: Array
    evidence: float
    doubt: Array = field(default_factory=lambda: np.zeros(6))

    @property
    def values(self) -> Array:
        return np.outer(self.mean, self.direction)

    @property
    def covariance(self) -> Array:
        """(ticks, 6, 6)."""
        along = self.variance[:, None, None] * np.outer(self.direction, self.direction)
        return along + self.mean[:, None, None] ** 2 * np.diag(self.doubt)


def tridiagonal_covariance(bands: Array) -> tuple[Array, Array]:
    """The diagonal of a matrix's inverse, and the entries just below it, from LAPACK's lower banded form."""
    forward = linalg.cholesky_banded(bands, lower=True)[0] ** 2
    backward = linalg.cholesky_banded([bands[0, ::-1], np.roll(bands[1, ::-1], -1)], lower=True)[0, ::-1] ** 2
    variances = 1 / (forward + backward - bands[0])
    return variances, -bands[1] / forward * np.roll(variances, -1)


def _best_fit(
    edges_s: Array, weights: Array, residuals: Array, frequency_hz: float, coherence_s: float, direction: Array
) -> Rhythm:
    """With the variance of most evidence. Terms at twice the frequency average out, so a is a tridiagonal problem."""
    times_s, blur = (edges_s[1:] + edges_s[:-1]) / 2, np.sinc(frequency_hz * np.diff(edges_s))
    carrier = blur * np.exp(2j * np.pi * frequency_hz * times_s)
    knot = (times_s * KNOTS_PER_COHERENCE / coherence_s).astype(int)
    scores = (weights * residuals) @ direction * carrier.conj()
    pulls = np.column_stack([np.bincount(knot, part, knot[-1] + 2) for part in (scores.real, scores.imag)])
    information = np.bincount(knot, weights @ direction**2 * blur**2 / 2, len(pulls))
    kept = np.exp(-1 / KNOTS_PER_COHERENCE)
    prior = np.array([[1 + kept**2], [-kept]]) * np.ones(len(pulls)) / (1 - kept**2)
    prior[0, [0, -1]], prior[1, -1] = 1 / (1 - kept**2), 0

    def solved(variance: float) -> tuple[float, Array, Array]:
        bands = prior / variance + [information, 0 * information]
        root = linalg.cholesky_banded(bands, lower=True)
        amplitude = linalg.cho_solve_banded((root, True), pulls)
        volume = 2 * np.log(root[0]).sum() + len(pulls) * np.log(variance) + (len(pulls) - 1) * np.log(1 - kept**2)
        return float(np.vdot(amplitude, pulls) / 2 - volume), amplitude, bands

    least = 1 / (information.sum() + 1e-9)
    evidence, amplitude, bands = max(map(solved, least * 2.0 ** np.arange(24)), key=lambda each: each[0])
    middles_s = (np.arange(len(pulls)) + 0.5) * coherence_s / KNOTS_PER_COHERENCE
    mean = (np.interp(times_s, middles_s, amplitude @ (1, 1j)) * carrier).real
    variances = tridiagonal_covariance(bands)[0][knot] * blur**2
    return Rhythm(frequency_hz, coherence_s, direction, mean, variances, evidence)


def refitted(old: Rhythm, edges_s: Array, weights: Array, residuals: Array, spreads: Array) -> Rhythm:
    """The same rhythm in other (ticks, 6) residuals. Its direction is drawn toward those of the head's other steps."""
    prior = spreads * np.mean(old.direction**2 / spreads)
    doubt = 1 / ((old.mean**2 + old.variance) @ weights + 1 / prior)
    direction = old.mean @ (weights * residuals) * doubt
    size = np.linalg.norm(direction) + 1e-12
    found = _best_fit(edges_s, weights, residuals, old.frequency_hz, old.coherence_s, direction / size)
    return replace(found, doubt=doubt / size**2)


def _strongest(edges_s: Array, weights: Array, residuals: Array) -> Rhythm | None:
    """For each coherence, the peak of Bartlett's periodogram of the scores; and of those, the one of most evidence."""
    places, lengths_s = np.rint((edges_s[1:] + edges_s[:-1]) / 2 / LATTICE_S).astype(int), np.diff(edges_s)
    scores, fits = np.zeros((6, places[-1] + 1), np.float32), []
    scores[:, places] = (weights * residuals).T
    highest_hz = min(HIGHEST_HZ, 0.45 / np.average(lengths_s, weights=weights.sum(1) + 1e-12))
    windows = 1
    while (window_s := edges_s[-1] / windows) * highest_hz > FEWEST_CYCLES and window_s > 2:
        size = -(-scores.shape[1] // windows)
        padded = np.pad(scores, ((0, 0), (0, size * windows - scores.shape[1]))).reshape(6, windows, size)
        spectra = fft.rfft(padded, length := fft.next_fast_len(size * (4 if windows == 1 else 2), True))
        frequencies_hz = fft.rfftfreq(length, LATTICE_S)
        allowed = (frequencies_hz >= max(LOWEST_HZ, FEWEST_CYCLES / window_s)) & (frequencies_hz <= highest_hz)
        peak = ((spectra.real**2 + spectra.imag**2).sum((0, 1)) * allowed).argmax()
        if allowed.any():
            direction = np.linalg.eigh((spectra[..., peak] @ spectra[..., peak].conj().T).real)[1][:, -1].astype(float)
            coherence_s = window_s * (4 if windows == 1 else 1)
            fits.append(_best_fit(edges_s, weights, residuals, frequencies_hz[peak], coherence_s, direction))
        windows *= 4
    return max(fits, key=lambda fit: fit.evidence, default=None)


def find_rhythms(edges_s: Array, weights: Array, residuals: Array) -> list[Rhythm]:
    """Those in (ticks, 6) residuals of the given informations, strongest first."""
    found: list[Rhythm] = []
    least = EVIDENCE + np.log(len(weights) / 2)
    while len(found) < MOST_RHYTHMS and (fit := _strongest(edges_s, weights, residuals)) and fit.evidence > least:
        found.append(fit)
        residuals = residuals - fit.values
    return found
