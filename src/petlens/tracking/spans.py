"""How the tracker cuts time: into ticks, each of which gets one noisy pose, and into bursts, which each fix one."""

import math
from itertools import pairwise

import numpy as np

from petlens.core.compute import Array
from petlens.core.scan import Scan
from petlens.model.system import SystemModel

PER_SECOND = np.array([1, 2, 4, 5, 10, 20])  # ticks. 50 ms is short beside any move, and shows a tremor
TICK_TRUES = 3000  # fix a pose to about 3 mm. Shorter ticks would show nothing more of a move
LEAST_TICK_TRUES = 300  # with fewer, their number is too uncertain to divide by
FINE_BLOCK_MS = 10  # a tick need not be a whole number of blocks as short as this
MOST_TICKS = 100_000  # 83 minutes at 50 ms. Longer scans get longer ticks, so that memory stays bounded
BURST_TRUES, FEWEST_TRUES = 6e4, 5e3  # fix a pose to about 0.7 mm, and to 2.5 mm
ENOUGH_BURSTS, FEWEST_BURSTS = 100, 6
MOST_BURSTS = 1500  # bounds the time spent on them


def edges_in_seconds(parts: Array, duration_s: float) -> Array:
    """The edges that cut each second into its number of `parts`. The last ends with the scan."""
    second = np.repeat(np.arange(len(parts)), parts)
    starts_s = second + (np.arange(len(second)) - (np.cumsum(parts) - parts)[second]) / parts[second]
    return np.append(starts_s[(starts_s + 0.5 / parts[second] <= duration_s) | (starts_s == 0)], duration_s)


def first_blocks(model: SystemModel, edges_s: Array) -> Array:
    """The first block from each edge on. The last edge is the scan's end."""
    return np.append(model.scan.first_blocks(edges_s[:-1]), len(model.scan.prompts))


def trues_between(model: SystemModel, firsts: Array) -> Array:
    """Prompts less randoms, from each of some blocks to the next."""
    running = np.cumsum(model.scan.prompts - model.randoms.per_block, dtype=float)
    return np.diff(np.append(0, running)[firsts])


def tick_edges_s(model: SystemModel) -> Array:
    """Parts of seconds, as its counts allow each. Only a very slow scan, or one in long blocks, has longer ticks."""
    scan = model.scan
    trues = trues_between(model, first_blocks(model, np.arange(np.ceil(scan.duration_s) + 1)))
    trues[-1] /= scan.duration_s - len(trues) + 1
    usual = np.median(trues[trues > 0]) if (trues > 0).any() else TICK_TRUES
    blocks = math.ceil(1000 * max(math.ceil(LEAST_TICK_TRUES / usual), 1) / scan.block_ms)
    if blocks * scan.block_ms > 1000 + FINE_BLOCK_MS:
        return scan.frame_edges_s(blocks * scan.block_ms / 1000)
    whole = PER_SECOND[(1000 // PER_SECOND % scan.block_ms == 0) | (scan.block_ms <= FINE_BLOCK_MS) | (PER_SECOND == 1)]
    most = np.minimum(trues / TICK_TRUES, MOST_TICKS / len(trues))
    return edges_in_seconds(whole[np.searchsorted(whole, most.clip(1), "right") - 1], scan.duration_s)


def burst_edges_s(model: SystemModel, ticks_s: Array) -> Array:
    """Those of the ticks' edges that bound the bursts. These last a second or more, unless the scan is very short."""
    trues = trues_between(model, first_blocks(model, ticks_s))
    total = trues.sum()
    wanted = min(np.clip(total / ENOUGH_BURSTS, FEWEST_TRUES, BURST_TRUES), total / FEWEST_BURSTS)
    wanted, least_s = max(wanted, total / MOST_BURSTS), min(0.999, ticks_s[-1] / FEWEST_BURSTS)
    edges_s, held = [0.0], 0.0
    for edge_s, count in zip(ticks_s[1:].tolist(), trues.tolist()):
        if (held := held + count) >= wanted and edge_s - edges_s[-1] >= least_s:
            edges_s, held = [*edges_s, edge_s], 0.0
    return np.array([*(edges_s[:-1] if held < wanted / 2 and len(edges_s) > 1 else edges_s), ticks_s[-1]])


def blocks_between(model: SystemModel, edges_s: Array) -> list[Array]:
    return [np.arange(*ends, dtype=np.int32) for ends in pairwise(first_blocks(model, edges_s))]


def middle_of(scan: Scan, blocks: Array, share: float) -> Array:
    """The blocks that hold about that share of the prompts in some, or all of them."""
    if share >= 1 or not len(blocks):
        return blocks
    running = np.cumsum(scan.prompts[blocks], dtype=float)
    first, last = np.searchsorted(running, running[-1] * (1 + np.array([-share, share])) / 2)
    return blocks[first : last + 1]
