"""What the delayed coincidences say of each crystal: its singles rate, and from that its efficiency."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, stream
from petlens.core.scan import Scan
from petlens.core.scanner import Scanner
from petlens.physics.binning import ColumnPairs, ring_pairs_recorded

SMOOTH_MM = 30.0


@dataclass(frozen=True, eq=False)
class Singles:
    """Both tables are (column, ring).

    The product of two `rates` is the share of all randoms that falls on that pair. `efficiency` is the part of the
    rates that varies from crystal to crystal, with a mean near 1 and 0 in the gaps.
    """

    rates: Array
    efficiency: Array


def estimate_singles(scan: Scan, blocks: Array, most_prompts: float = np.inf) -> Singles:
    scanner = scan.scanner

    def fan_sums(batch: Array) -> Array:
        events = scan.read(batch, delayed=True)
        return np.bincount(np.concatenate([events.first, events.second]), minlength=len(scanner.live))

    fans = sum(stream(fan_sums, scan.batches(scan.sample(blocks, most_prompts))), np.zeros(len(scanner.live)))
    return singles_from_fans(scanner, scanner.cylinder.arrange(fans * scanner.live).astype(float))


def singles_from_fans(scanner: Scanner, fans: Array) -> Singles:
    """Solve fanᵢ = sᵢ Σⱼ sⱼ for a smooth part, then keep as much of the finer detail as stands above the noise."""
    cylinder, pairs = scanner.cylinder, ColumnPairs.of(scanner)
    live = cylinder.arrange(scanner.live).astype(float)
    columns = np.zeros((len(live), len(live)))
    columns[pairs.first, pairs.second] = columns[pairs.second, pairs.first] = 1
    rings = ring_pairs_recorded(scanner).astype(float)
    order = np.argsort(cylinder.angles_rad)
    widths = (SMOOTH_MM / cylinder.column_pitch_mm, SMOOTH_MM / cylinder.ring_pitch_mm)

    def blurred(table: Array) -> Array:
        return ndimage.gaussian_filter(table[order], widths, mode=("wrap", "constant"))[np.argsort(order)]

    def expected(rates: Array) -> Array:
        return rates * (columns @ rates @ rings)

    smooth, efficiency = live.copy(), live.copy()
    if fans.sum() > 1000:
        for _ in range(8):
            smooth *= np.sqrt((blurred(fans) + 1e-3) / (blurred(expected(smooth)) + 1e-9))
        for axis in ((0,), (1,), ()):
            efficiency *= _shrunk_ratio(*(t.sum(axis, keepdims=True) for t in (fans, expected(smooth * efficiency))))
    rates = smooth * efficiency
    return Singles((rates / np.sqrt(expected(rates).sum() / 2)).astype(np.float32), efficiency.astype(np.float32))


def _shrunk_ratio(counts: Array, expected: Array) -> Array:
    """The posterior mean of counts / expected, under a gamma prior whose spread is the scatter beyond Poisson's."""
    spread = (((counts - expected) ** 2).sum() - expected.sum()) / (expected**2).sum()
    return np.ones_like(counts) if spread <= 0 else (counts + 1 / spread) / (expected + 1 / spread)
