"""The mMR's 32-bit PETLINK words.

The top bits say what a word is: 01 a prompt, 00 a delayed, 100 a time tag in ms, 101 a singles rate. An event's
other 30 bits are its bin in a span-1 sinogram of 4084 planes, 252 views and 344 radial bins.
"""

from functools import cache

import numpy as np

from petlens.core.compute import Array, kernel

RINGS, CRYSTALS, VIEWS, RADIAL_BINS, MAX_RING_DIFFERENCE = 64, 504, 252, 344, 60
PLANE_BINS = VIEWS * RADIAL_BINS
ADDRESSES = 4084 * PLANE_BINS
SINGLES_BUCKETS, BUCKET_CRYSTALS = 224, 128  # a bucket is two blocks of 8 × 8, side by side
PROMPT, TIME_TAG = 1 << 30, 1 << 31


@cache
def crystal_pairs() -> Array:
    """The two crystals of each bin in a plane, (86688, 2)."""
    view, radial = np.indices((VIEWS, RADIAL_BINS)).reshape(2, -1)
    offset = radial - RADIAL_BINS // 2
    return (np.column_stack([view + offset // 2, view + VIEWS - (offset + 1) // 2]) % CRYSTALS).astype(np.uint16)


@cache
def ring_pairs() -> Array:
    """The two rings of each plane, (4084, 2). Ring differences run 0, -1, +1, -2 and so on."""
    differences = [0] + [sign * size for size in range(1, MAX_RING_DIFFERENCE + 1) for sign in (-1, 1)]
    pairs = [(ring, ring + step) for step in differences for ring in range(RINGS) if 0 <= ring + step < RINGS]
    return np.array(pairs, np.uint16)


@cache
def buckets() -> Array:
    """The singles bucket of each detector. The vendor counts crystals from 1, and 18 of them span two blocks."""
    ring, crystal = np.divmod(np.arange(RINGS * CRYSTALS), CRYSTALS)
    return (crystal - 1) % CRYSTALS // 18 + 28 * (ring // 8)


@kernel
def survey(words: Array) -> tuple[Array, Array, int]:
    """Index a run of words.

    Returns a row per time tag (position, ms, prompts and delayeds that follow it), led by a row with -1 ms for the
    words before the first tag; a row per singles tag (row of its time tag, bucket, rate); and how many events have
    an address beyond the last sinogram.
    """
    tags = 0
    for position in range(len(words)):
        tags += words[position] >> 31
    rows = np.zeros((tags + 1, 4), np.int64)
    singles = np.zeros((tags, 3), np.int64)
    rows[0, 1] = -1
    row = polled = prompts = events = beyond = 0
    for position in range(len(words)):
        word = int(np.int64(words[position]))
        if word < TIME_TAG:
            if word & (PROMPT - 1) < ADDRESSES:
                prompts += word >> 30
                events += 1
            else:
                beyond += 1
        elif word >> 29 == 0b100:
            rows[row, 2], rows[row, 3] = prompts, events - prompts
            row += 1
            rows[row, 0], rows[row, 1] = position, word & 0x1FFFFFFF
            prompts = events = 0
        elif word >> 29 == 0b101 and (word >> 19) & 0x3FF < SINGLES_BUCKETS:
            singles[polled, 0], singles[polled, 1], singles[polled, 2] = row, (word >> 19) & 0x3FF, word & 0x7FFFF
            polled += 1
    rows[row, 2], rows[row, 3] = prompts, events - prompts
    return rows[: row + 1].copy(), singles[:polled].copy(), beyond


@kernel
def _decode(words: Array, base: int, crystals: Array, rings: Array) -> tuple[Array, Array]:
    kept = np.empty(len(words) + 1, np.uint32)
    count = np.uint64(0)
    for position in range(len(words)):  # no branch, because prompts and delayeds alternate at random
        address = np.uint32(words[position] - np.uint32(base))
        kept[count] = address
        count += np.uint64(address < ADDRESSES)
    second = np.empty(count, np.uint32)
    for event in range(len(second)):
        plane = kept[event] // np.uint32(PLANE_BINS)
        pair = rings[plane] + crystals[np.uint32(kept[event] - plane * np.uint32(PLANE_BINS))]
        kept[event], second[event] = pair & 0xFFFF, pair >> 16
    return kept[:count], second


@cache
def _decoding_tables() -> tuple[Array, Array]:
    """Both ends are in one word, so that one sum gives both detectors."""
    return crystal_pairs().view("<u4").ravel(), (ring_pairs() * np.uint16(CRYSTALS)).view("<u4").ravel()


def decode(words: Array, delayed: bool) -> tuple[Array, Array]:
    """The detector pairs of the prompts, or of the delayeds, among `words`."""
    return _decode(words, 0 if delayed else PROMPT, *_decoding_tables())


@cache
def _address_tables() -> tuple[Array, Array]:
    bins, planes = np.full((CRYSTALS, CRYSTALS), -1, np.int32), np.full((RINGS, RINGS), -1, np.int32)
    bins[tuple(crystal_pairs().T)] = np.arange(PLANE_BINS)
    planes[tuple(ring_pairs().T)] = np.arange(len(ring_pairs()))
    return bins, planes


def encode(first: Array, second: Array) -> Array:
    """The address of each detector pair, in either order; -1 for a pair that the sinogram does not hold."""
    bins, planes = _address_tables()
    (ring1, crystal1), (ring2, crystal2) = np.divmod(first, CRYSTALS), np.divmod(second, CRYSTALS)
    forward = bins[crystal1, crystal2]
    within = np.where(forward >= 0, forward, bins[crystal2, crystal1])
    plane = np.where(forward >= 0, planes[ring1, ring2], planes[ring2, ring1])
    return np.where((within >= 0) & (plane >= 0), plane * PLANE_BINS + within, -1)
