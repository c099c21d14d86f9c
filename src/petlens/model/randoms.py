"""Random coincidences, from the delayeds or from singles, and what either says of each crystal's efficiency.

A pair counts randoms at window · s₁ · s₂, for singles rates s. So one number per detector gives their pattern, and one
per block of time their number.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, stream
from petlens.core.efficiency import Efficiency
from petlens.core.rings import rings_of
from petlens.core.scan import LEAST_PAUSE_MS, Scan
from petlens.core.scanner import Scanner

SMOOTH_MM = 30.0  # singles that vary more slowly than this show where the activity is, and not the crystals
BOX_MM = 10.0  # detectors are pooled this finely for that smoothing
FEWEST_COUNTS = 1000  # with fewer, the pattern is taken as even
MOST_PROMPTS = 3e8  # the delayeds among this many fix a crystal to about 2%, which averages away in any voxel
PARTNERS = 1000  # without rings, this many detectors stand for all that one may be in coincidence with


@dataclass(frozen=True, eq=False)
class Randoms:
    """`pattern` gives each pair's share of the randoms, and `per_block` their number in each of the scan's blocks.

    `crystals` is the part of the singles that varies from detector to detector, with a mean near 1. `source` is
    "delayeds", "singles" or None.
    """

    pattern: Efficiency
    per_block: Array
    crystals: Array
    source: str | None


def _partners(scanner: Scanner) -> Callable[[Array], Array]:
    """A function that gives each detector the sum of some values over all those that it is in coincidence with."""
    if (rings := rings_of(scanner)) is not None:
        columns = rings.recorded_columns.astype(float)
        return lambda values: (columns @ rings.arrange(values) @ rings.recorded)[rings.column_of, rings.ring_of]
    live, everyone = np.flatnonzero(scanner.live), np.arange(len(scanner), dtype=np.uint32)
    groups = np.array_split(live, min(PARTNERS, len(live)))
    chosen = map(np.random.default_rng(0).choice, groups)
    recorded = [scanner.records(everyone, np.full_like(everyone, other)) for other in chosen]
    return lambda values: sum(
        (row * values[group].sum() for row, group in zip(recorded, groups)), np.zeros(len(values))
    )


def estimate_randoms(scan: Scan) -> Randoms:
    """From the delayeds' fan sums; if there are none, from the singles, as window · Σ s₁ s₂ per second."""
    scanner, partners = scan.scanner, _partners(scan.scanner)
    singles = None if scan.delayeds.any() else scan.singles
    if singles is not None and (rates := singles.mean_cps(0, scan.duration_s) * scanner.live).any():
        crystals = split_singles(scanner, rates * scan.duration_s, lambda rates: rates)[1]
        steps_ms = np.diff(scan.start_ms, append=scan.start_ms[-1] + scan.block_ms)
        seconds = np.where(steps_ms > max(LEAST_PAUSE_MS, 2 * scan.block_ms), scan.block_ms, steps_ms) / 1000
        pair_share = rates @ partners(rates) / 2 / rates.sum() ** 2
        per_s = 1e-9 * scanner.window_ns * singles.total_cps(scan.times_s(scan.blocks())) ** 2 * pair_share
        return Randoms(_pattern(rates + 1e-9 * scanner.live, partners), per_s * seconds, crystals, "singles")

    def fan_sums(batch: Array) -> Array:
        events = scan.read(batch, delayed=True)
        ends = np.array([events.first, events.second])[:, scanner.records(events.first, events.second)]
        return np.bincount(ends.ravel(), minlength=len(scanner))

    blocks = scan.sample(scan.blocks(), MOST_PROMPTS)
    fans = sum(stream(fan_sums, scan.batches(blocks)), np.zeros(len(scanner)))
    smooth, crystals = split_singles(scanner, fans, lambda rates: rates * partners(rates))
    per_block = scan.delayeds * np.float32(fans.sum() / 2 / max(scan.delayeds_in(blocks), 1))
    return Randoms(_pattern(smooth * crystals, partners), per_block, crystals, "delayeds" if fans.any() else None)


def even_randoms(scanner: Scanner, per_block: Array) -> Randoms:
    """As many on one pair as on any other, for its area."""
    return Randoms(
        _pattern(scanner.areas_mm2.astype(float), _partners(scanner)), per_block, np.ones(len(scanner)), None
    )


def _pattern(rates: Array, partners: Callable[[Array], Array]) -> Efficiency:
    return Efficiency((rates / np.sqrt(rates @ partners(rates) / 2)).astype(np.float32), measured=True)


def split_singles(scanner: Scanner, counts: Array, expected: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Each detector's singles rate, on any scale, as a smooth part times a fine one.

    `expected` turns rates into the mean of `counts`: for the fan sums of delayeds, sᵢ Σⱼ sⱼ. The smooth part is fitted
    first. Then as much detail is kept as stands above the noise: by column, by ring or module, and by detector.
    """
    smooth, fine = scanner.areas_mm2.astype(float), np.ones(len(scanner))
    if counts.sum() < FEWEST_COUNTS:
        return smooth, fine
    boxes = ((scanner.positions_mm - scanner.positions_mm.min(0)) / BOX_MM).T
    shape, layer = tuple(boxes.max(1).astype(int) + 2), np.unique(scanner.shares.round(2), return_inverse=True)[1]
    nearest = np.ravel_multi_index(tuple(np.rint(boxes).astype(int)), shape)

    def blurred(values: Array) -> Array:
        pooled = np.bincount(nearest, values, np.prod(shape)).reshape(shape).astype(np.float32)
        return ndimage.map_coordinates(ndimage.gaussian_filter(pooled, SMOOTH_MM / BOX_MM, truncate=3), boxes, order=1)

    smooth *= np.sqrt(counts.sum() / expected(smooth).sum())
    target = blurred(counts) + 1e-3
    for _ in range(8):
        smooth *= np.sqrt(target / (blurred(expected(smooth)) + 1e-9))
        smooth *= np.sqrt((np.bincount(layer, counts) + 1) / (np.bincount(layer, expected(smooth)) + 1))[layer]
    rings = rings_of(scanner)
    for group in (
        *((scanner.modules,) if rings is None else (rings.column_of, rings.ring_of)),
        np.arange(len(scanner)),
    ):
        fine *= _shrunk_ratio(np.bincount(group, counts), np.bincount(group, expected(smooth * fine)))[group]
    return smooth, fine


def _shrunk_ratio(counts: Array, expected: Array) -> Array:
    """The posterior mean of counts / expected, under a gamma prior whose variance is the excess over Poisson's."""
    spread = (((counts - expected) ** 2).sum() - expected.sum()) / (expected**2).sum()
    return np.ones_like(expected) if spread <= 0 else (counts + 1 / spread) / (expected + 1 / spread)
