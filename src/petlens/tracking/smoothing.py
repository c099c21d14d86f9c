"""From a noisy pose in every tick to the head's path: the posterior mean and covariance, with no frame to choose.

    measured = stretches + rhythms + courses · offsets + noise

The stretches are those of `knots`: rest, drift and quick moves. Which kinds are common, how long they last and in which
directions the head tends to go are learned from the scan. The offsets are the unknown sizes of errors whose courses in
time are known, such as a phase's misalignment. They are integrated out too, so where drift and uptake look alike, the
prior decides and the errors widen.

All is done in mm, in the coordinates in which both the noise and the steps are uncorrelated.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse, special

from petlens.core.compute import Array, each
from petlens.core.poses import LEVERS_MM, Poses
from petlens.tracking.knots import ANYWHERE, KINDS, OCTAVES, RATES, SHORTEST_S, Odds, Ticks, redrawn
from petlens.tracking.rhythms import Rhythm, find_rhythms, refitted, tridiagonal_covariance

CHAINS, ROUNDS = 2, 48  # half of the rounds learn the model, and half are averaged
QUICK_ROUNDS = 2  # are averaged if none are asked for: a rough path, with nothing learned
RHYTHM_ROUNDS = 4  # between fits of the rhythms, which change little with the stretches
SWEEPS = (4, 24)  # in a round: as many as visit `VISITS` knots
VISITS = 1500
FIRST_TICKS, FIRST_KIND, PRUNING_SWEEPS = 3, 14, 30  # a chain starts with knots everywhere, since they die more easily
# Before the scan has been seen: a stretch lasts about as long as its rate needs for this distance, within these limits.
TYPICAL_MM_ROOT_S, TYPICAL_S, LENGTH_OCTAVES = 0.3, (0.6, 30.0), 1.3
EASED_OCTAVES = 5  # up to 1.6 s. Nobody takes longer over one deliberate move of the head
PRIOR_STRETCHES = 4.0  # the weight of those beliefs at each rate
SHAPE_PRIOR_STRETCHES = 6.0  # and of the belief that all directions are alike


@dataclass(frozen=True, eq=False)
class Offsets:
    """The errors that ticks share: `courses` (ticks, n) times n unknown poses, of mean 0 and (6n, 6n) `covariance`."""

    courses: Array
    covariance: Array

    @property
    def variances(self) -> Array:
        """(ticks, 6)."""
        blocks = self.covariance.reshape((self.courses.shape[1], 6) * 2)
        return np.einsum("ti,idjd,tj->td", self.courses, blocks, self.courses)


def positive_mean(estimate: float, error: float) -> float:
    """The posterior mean of what cannot be negative, from a Gaussian estimate and a flat prior."""
    return float(estimate + error * np.sqrt(2 / np.pi) / special.erfcx(-estimate / error / np.sqrt(2)))


def _odds(stretches: Array, edges_s: Array) -> Odds:
    """The prior's posterior mean, given some stretches."""
    ladder, octaves, kinds = np.arange(len(RATES)), np.arange(OCTAVES), stretches[:-1, 1]
    follows = 0.05 + 0.5 * 0.5 ** np.abs(ladder[:, None] - ladder)
    np.add.at(follows, (kinds[:-1] // 2, kinds[1:] // 2), 1)
    typical = np.log2(np.clip(TYPICAL_MM_ROOT_S / RATES, *TYPICAL_S) / SHORTEST_S)
    lasts = np.exp(-(((octaves + 0.5 - typical[:, None]) / LENGTH_OCTAVES) ** 2) / 2) + 1e-3
    lasts = np.stack([lasts * np.where(octaves < EASED_OCTAVES, 0.3, 1), lasts * 0.7 * (octaves < EASED_OCTAVES)], 1)
    lasts *= PRIOR_STRETCHES / lasts.sum((1, 2), keepdims=True)
    seen = np.log2(np.diff(edges_s[stretches[:, 0]]) / SHORTEST_S).clip(0, OCTAVES - 1).astype(int)
    np.add.at(lasts, (kinds[:-1] // 2, kinds[:-1] % 2, seen[:-1]), 1)
    lasts = (lasts / lasts.sum((1, 2), keepdims=True)).reshape(KINDS, OCTAVES) + 1e-100
    longer = np.cumsum(lasts[:, ::-1], 1)[:, ::-1] - lasts / 2
    return Odds(
        np.log(follows / follows.sum(1, keepdims=True)), np.log(lasts / SHORTEST_S / 2.0**octaves), np.log(longer)
    )


class _Chain:
    """One Markov chain. `basis` takes mm to its coordinates, from the right."""

    def __init__(self, measured: Poses, offsets: Offsets | None, seed: int) -> None:
        assert measured.covariance is not None and measured.tracked is not None
        self.edges_s = measured.edges_s - measured.onset_s[0]
        self.known, self.offsets = measured.tracked[:, None], offsets
        self.measured_mm = measured.parameters * LEVERS_MM * self.known
        self.noise = (measured.covariance * np.outer(LEVERS_MM, LEVERS_MM)).reshape(-1, 36)
        self.typical = np.average(self.noise, 0, self.known[:, 0] / self.noise[:, ::7].prod(1) ** (1 / 6)).reshape(6, 6)
        self.random, self.shared_mm = np.random.default_rng(seed), np.zeros((len(measured), 6))
        self.rhythms: list[Rhythm] = []
        firsts = np.append(np.arange(0, len(measured), FIRST_TICKS), len(measured))
        self.stretches = np.column_stack([firsts, np.full(len(firsts), FIRST_KIND)])
        self.odds = _odds(self.stretches[:1], self.edges_s)
        self.back: Array = np.eye(6)
        self.set_shape(np.eye(6))

    def set_shape(self, shape: Array) -> None:
        """The covariance of a step, for a rate of 1 and one second."""
        self.spreads, basis = linalg.eigh(shape, self.typical)
        self.rhythms = [replace(fit, direction=fit.direction @ self.back @ basis) for fit in self.rhythms]
        self.basis, self.back = basis, np.linalg.inv(basis)
        self.weights = self.known / (self.noise @ np.einsum("id,jd->ijd", basis, basis).reshape(36, 6))

    @property
    def left(self) -> Array:
        """What the stretches are to explain."""
        return (self.measured_mm - self.shared_mm) @ self.basis - sum(fit.values for fit in self.rhythms)

    def advance(self, sweeps: int | None = None) -> None:
        """Redraw the stretches and the offsets, and find the Gaussian posterior of the path between them."""
        left, sweeps = self.left, sweeps or int(np.clip(VISITS / len(self.stretches), *SWEEPS))
        ticks = Ticks.of(self.edges_s, self.weights, left, self.spreads)
        self.stretches = redrawn(ticks, self.odds, self.stretches, sweeps, self.random)
        (knots, kinds), count = self.stretches.T, len(left)
        self.within, lengths_s = np.repeat(np.arange(len(knots) - 1), np.diff(knots)), np.diff(self.edges_s[knots])
        way = ((self.edges_s[1:] + self.edges_s[:-1]) / 2 - self.edges_s[knots[self.within]]) / lengths_s[self.within]
        self.way = way = np.where(kinds[self.within] % 2, way * way * (3 - 2 * way), way)
        self.scales = RATES[kinds[:-1] // 2] ** 2 * lengths_s
        layout = (self.within[:, None] + (0, 1)).ravel(), np.arange(0, 2 * count + 1, 2)
        self.design = sparse.csr_array((np.column_stack([1 - way, way]).ravel(), *layout), (count, len(knots)))
        ties = np.pad(1 / np.outer(self.scales, self.spreads), ((0, 1), (0, 0)))
        diagonal = self.design.power(2).T @ self.weights + ties + np.roll(ties, 1, axis=0)
        diagonal[0] += ANYWHERE
        below = np.pad(np.add.reduceat(self.weights * (way * (1 - way))[:, None], knots[:-1]), ((0, 1), (0, 0))) - ties
        bands = np.array([diagonal.T.ravel(), below.T.ravel()])
        self.poses = self._solved(bands, (self.weights * left)[..., None])[..., 0]
        self.variances, self.links = (each.reshape(6, -1).T for each in tridiagonal_covariance(bands))
        if self.offsets is not None:
            self._redraw_offsets(self.offsets, bands, left + self.shared_mm @ self.basis)

    def _solved(self, bands: Array, scores: Array) -> Array:
        """From (ticks, 6, n) informations times measurements, to the (knots, 6, n) poses that they give."""
        pulls = (self.design.T @ scores.reshape(len(scores), -1)).reshape(-1, *scores.shape[1:])
        poses = linalg.solveh_banded(bands, pulls.swapaxes(0, 1).reshape(bands.shape[1], -1), lower=True)
        return poses.reshape(6, len(pulls), -1).swapaxes(0, 1)

    def _redraw_offsets(self, offsets: Offsets, bands: Array, measured: Array) -> None:
        """With the path integrated out: only what the path cannot take up of an offset's course tells of its size."""
        courses, count = offsets.courses, offsets.courses.shape[1]
        columns = np.concatenate([np.broadcast_to(courses[:, None], (len(courses), 6, count)), measured[..., None]], 2)
        taken = self._solved(bands, self.weights[..., None] * columns)
        left = columns - (self.design @ taken.reshape(len(taken), -1)).reshape(columns.shape)
        products = (courses.T @ (self.weights[..., None] * left).reshape(len(left), -1)).reshape(count, 6, count + 1)
        information = np.einsum("idj,de->idje", products[..., :-1], np.eye(6)).reshape(6 * count, -1)
        to_own = np.kron(np.eye(count), self.basis * LEVERS_MM[:, None])
        root = linalg.cholesky(information + linalg.inv(to_own.T @ offsets.covariance @ to_own))
        pulled = linalg.solve_triangular(root, products[..., -1].ravel(), "T") + self.random.standard_normal(6 * count)
        drawn = linalg.solve_triangular(root, pulled).reshape(count, 6)
        self.poses = taken[..., -1] - np.einsum("kdi,id->kd", taken[..., :-1], drawn)
        self.shared_mm = courses @ drawn @ self.back

    def fit_rhythms(self, search: bool) -> None:
        residuals = self.left - self.design @ self.poses
        if search:
            residuals += sum(fit.values for fit in self.rhythms)
            self.rhythms = find_rhythms(self.edges_s, self.weights, residuals)
            residuals -= sum(fit.values for fit in self.rhythms)
        for number, old in enumerate(self.rhythms):
            self.rhythms[number] = refitted(old, self.edges_s, self.weights, residuals + old.values, self.spreads)
            residuals += old.values - self.rhythms[number].values

    def learn(self) -> None:
        """A step of expectation maximisation for the shape, in which each stretch counts as far as it was measured."""
        self.odds = _odds(self.stretches, self.edges_s)
        steps = np.diff(self.poses, axis=0) / np.sqrt(self.scales[:, None] * self.spreads)
        unknown = (self.variances[1:] + self.variances[:-1] - 2 * self.links[:-1]) / np.outer(self.scales, self.spreads)
        to_mm = np.sqrt(self.spreads)[:, None] * self.back
        round_ = SHAPE_PRIOR_STRETCHES * linalg.inv(to_mm @ to_mm.T)
        measured = 1 / np.sqrt((1 - unknown).sum(0).clip(0) + SHAPE_PRIOR_STRETCHES)
        shape = to_mm.T @ ((steps.T @ steps + round_) * np.outer(measured, measured)) @ to_mm
        self.set_shape(shape * 6 / np.trace(shape))

    def moments(self) -> tuple[Array, Array]:
        """The path's mean and covariance given the present state, in the chain's coordinates."""
        mean, way = self.design @ self.poses + sum(fit.values for fit in self.rhythms), self.way[:, None]
        return mean, self.design.power(2) @ self.variances + 2 * way * (1 - way) * self.links[self.within]

    def unresolved(self) -> float:
        """The variance, over `spreads`, of motion from one second to the next that is too slight for a knot.

        It is the posterior mean under a flat prior, from the χ² of the residuals' means in each second.
        """
        (mean, variance), firsts = self.moments(), np.unique(self.edges_s[:-1].astype(int), return_index=True)[1]
        residuals = (self.measured_mm - self.shared_mm) @ self.basis - mean
        information, pulls, unsure = (np.add.reduceat(self.weights * each, firsts) for each in (1, residuals, variance))
        shows = information * self.spreads
        excess = np.vdot(shows, pulls**2 / (information + 1e-12) + unsure - 1)
        error = np.sqrt(2 * np.vdot(shows, shows))
        return positive_mean(2 * excess / error**2, 2 / error)


def _run(measured: Poses, offsets: Offsets | None, seed: int, rounds: int) -> tuple[Array, Array]:
    """One chain's first and second moments, in mm."""
    chain, learning = _Chain(measured, offsets, seed), rounds // 2
    chain.advance(PRUNING_SWEEPS)
    for number in range(learning):
        if number % RHYTHM_ROUNDS == 0:
            chain.fit_rhythms(search=number in (0, learning // 2))
        chain.learn()
        chain.advance()
    chain.fit_rhythms(search=False)
    (first, variances), second = np.zeros((2, len(measured), 6)), np.zeros((len(measured), 6, 6))
    for _ in range(kept := max(learning, QUICK_ROUNDS)):
        chain.odds = _odds(chain.stretches, chain.edges_s)
        chain.advance()
        mean, variance = chain.moments()
        first, variances = first + mean / kept, variances + variance / kept
        second += (mean / kept)[:, :, None] * mean[:, None]
    second += variances[:, None] * np.eye(6) + sum(fit.covariance for fit in chain.rhythms)
    second += np.diag(chain.spreads) * chain.unresolved()
    return first @ chain.back, chain.back.T @ second @ chain.back


def smooth(measured: Poses, offsets: Offsets | None = None, rounds: int = ROUNDS) -> Poses:
    """From adjoining ticks with their covariance, about the head's centre. Those not `tracked` are filled in."""
    moments = each(lambda seed: _run(measured, offsets, seed, rounds), range(CHAINS))
    first, second = (np.mean(each, axis=0) for each in zip(*moments))
    covariance = (second - first[:, :, None] * first[:, None]) / np.outer(LEVERS_MM, LEVERS_MM)
    return replace(measured, parameters=first / LEVERS_MM, covariance=covariance)
