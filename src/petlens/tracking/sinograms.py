"""Short, coarse sinograms, and the few numbers per frame that follow the head: its surrogate signals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from petlens.core.compute import Array, stream
from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.operators.binning import Binning, binning_for

SHAPE, STEP_MM = (8, 1, 28), 12.0  # views, slopes and offsets: coarse, as in Thielemans et al. 2013
COMPONENTS = 5  # as in Gillman et al. 2020
MIN_COUNTS = 50  # a frame with fewer is taken as empty


@dataclass(frozen=True, eq=False)
class ShortFrames:
    """A coarse sinogram of the prompts for each interval between `edges_s`: `counts` is (frames, bins)."""

    edges_s: Array
    counts: Array
    live_s: Array
    binning: Binning
    centre_mm: Array

    @property
    def middle_s(self) -> Array:
        return (self.edges_s[1:] + self.edges_s[:-1]) / 2

    @cached_property
    def totals(self) -> Array:
        return self.counts.sum(1, dtype=float)

    @property
    def filled(self) -> Array:
        return self.totals >= MIN_COUNTS

    def stabilised(self) -> Array:
        """The filled frames, with their variance made even."""
        if not self.filled.any():
            raise InputError(f"no frame holds {MIN_COUNTS} prompts: use a longer `frame_s`")
        return stabilised(self.counts[self.filled])

    def spread(self, values: Array) -> Array:
        """Rows for the filled frames to rows for all; an empty frame takes its neighbours' values."""
        return np.column_stack([np.interp(self.middle_s, self.middle_s[self.filled], column) for column in values.T])

    def principal_components(self, count: int = COMPONENTS) -> Array:
        """The weights of the first components, (frames, count). Noise alone gives each a variance near 1."""
        return self.spread(principal_scores(self.stabilised(), count))

    def count_rate(self) -> Array:
        """Prompts per second over their exponential trend, (frames, 1)."""
        times_s, rate = self.middle_s[self.filled], np.log(self.totals[self.filled] / self.live_s[self.filled])
        trend = np.column_stack([np.ones(len(rate)), times_s])
        return self.spread((rate - trend @ np.linalg.lstsq(trend, rate)[0])[:, None])

    def moments(self) -> Array:
        """The centre of the counts in x, y and z, and their three mixed second moments, each standardised."""
        bundles = self.binning.bundles
        angle, offset_mm = bundles.angles_rad[:, None, None], bundles.offsets_mm[:, :, None]
        x, y, z = np.broadcast_arrays(-offset_mm * np.sin(angle), offset_mm * np.cos(angle), bundles.heights_mm)
        products = np.stack([x, y, z, y * z, x * z, x * y], -1).reshape(-1, 6).astype(np.float32)
        means = self.counts[self.filled] @ products / self.totals[self.filled, None]
        return self.spread((means - means.mean(0)) / (means.std(0) + 1e-12))


SURROGATES = {"pca": ShortFrames.principal_components, "rate": ShortFrames.count_rate, "moments": ShortFrames.moments}


def stabilised(counts: Array) -> Array:
    """Sinograms by row, at equal totals, with the Poisson variance made even (Freeman and Tukey)."""
    totals = counts.sum(1, dtype=float).clip(1)
    scaled = counts * (totals.mean() / totals).astype(np.float32)[:, None]
    return np.sqrt(scaled) + np.sqrt(scaled + 1)


def principal_scores(rows: Array, count: int) -> Array:
    """(rows, count): U S of the centred rows' singular value decomposition, strongest first, by the smaller Gram."""
    rows = rows - rows.mean(0)
    tall = len(rows) > rows.shape[1]
    gram = (rows.T @ rows if tall else rows @ rows.T).astype(float)
    values, vectors = linalg.eigh(gram, subset_by_index=(max(len(gram) - count, 0), len(gram) - 1))
    return (rows @ vectors.astype(np.float32) if tall else vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1]


def coarse_binning(scan: Scan, centre_mm: Array) -> Binning:
    return binning_for(scan.scanner, centre_mm, STEP_MM, SHAPE)


def short_frames(scan: Scan, frame_s: float) -> ShortFrames:
    edges_s = scan.frame_edges_s(frame_s)
    centre_mm = centre_of_counts(scan, scan.blocks())
    binning = coarse_binning(scan, centre_mm)
    counts, live_s = np.empty((len(edges_s) - 1, binning.size), np.float32), np.empty(len(edges_s) - 1)

    def fill(frame: int) -> None:
        blocks = scan.blocks(edges_s[frame], edges_s[frame + 1])
        counts[frame], live_s[frame] = binning.histogram(scan, blocks), scan.live_s(*edges_s[frame : frame + 2])

    for _ in stream(fill, range(len(counts)), "Short frames"):
        pass
    return ShortFrames(edges_s, counts, live_s, binning, centre_mm)


def centre_of_counts(scan: Scan, blocks: Array, prompts: float = 200_000) -> Array:
    """The point nearest to the lines of the prompts, less those of the delayeds: about the middle of the head.

    For lines through points p along unit vectors d, it solves Σ (1 − ddᵀ) x = Σ (1 − ddᵀ) p, in mm.
    """
    normal, target = 1e-6 * np.eye(3), np.zeros(3)
    for batch in scan.batches(scan.sample(blocks, prompts)):
        for sign, delayed in ((1, False), (-1, True)):
            events = scan.read(batch, delayed)
            starts_mm = scan.scanner.positions_mm[events.first].astype(float)
            along = scan.scanner.positions_mm[events.second] - starts_mm
            along /= np.linalg.norm(along, axis=1, keepdims=True) + 1e-9
            normal += sign * (len(events) * np.eye(3) - along.T @ along)
            target += sign * (starts_mm.sum(0) - along.T @ np.einsum("ni,ni->n", along, starts_mm))
    return np.clip(np.linalg.lstsq(normal, target)[0], -150, 150)
