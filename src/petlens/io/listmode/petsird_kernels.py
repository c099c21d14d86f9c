"""Kernels for the time blocks of a PETSIRD file."""

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.io.listmode.yardl import fill, skip, varint

MORE, ENDED, DAMAGED = range(3)
OTHER, INTERVAL, PROMPTS, DELAYEDS, OPTIONAL_DELAYEDS = range(5)  # what a block's field is to petlens
BLOCK = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("case", "start_ms", "stop_ms"),
            *("start", "content", "stop"),  # the places of its first field, of the one after its interval, and its end
            *("prompts_at", "prompts", "delayeds_at", "delayeds"),
        )
    ]
)
EVENT_VARINTS = 3  # two detection bins and a TOF bin
EVENTS_AT_ONCE = 1024  # stay in the fastest cache


@kernel
def survey(data: Array, waiting: int, steps: Array, firsts: Array, roles: Array, blocks: Array) -> tuple[int, ...]:
    """Enter in `blocks` the whole ones in `data`. Blocks come in batches, and `waiting` are due from the last.

    The fields of a block of case k are the rows from `firsts[k]` up to `firsts[k + 1]` of `steps` and `roles`.
    Returns the blocks entered, the bytes used, the blocks still due and the state.
    """
    stack, count, used = np.empty((len(steps) + 1, 3), np.int64), 0, 0
    while count < len(blocks):
        due, place = (waiting, used) if waiting else varint(data, used)
        if place >= 0 and due == 0:
            return count, place, 0, ENDED
        case, place = varint(data, place)
        if case >= len(firsts) - 1:
            return count, used, waiting, DAMAGED
        block = blocks[count]
        block.case, block.start = case, place
        for row in range(firsts[case], firsts[case + 1]):
            before, role = place, roles[row]
            place, varints = skip(data, place, steps, row, stack)
            if role == INTERVAL:
                block.start_ms, middle = varint(data, before)
                block.stop_ms, block.content = varint(data, middle)
            elif role == PROMPTS:
                block.prompts_at, block.prompts = before, varints // EVENT_VARINTS
            elif role != OTHER:  # a list that is absent is one byte of 0, as an empty one is
                present = role == OPTIONAL_DELAYEDS and place > before + 1
                block.delayeds_at, block.delayeds = before + present, varints // EVENT_VARINTS
        if place < 0:
            break
        block.stop, count, used, waiting = place, count + 1, place, due - 1
    return count, used, waiting, MORE


@kernel
def decode(data: Array, starts: Array, types: Array, tof_mm: Array, first: Array, second: Array, along: Array) -> int:
    """Fill the event arrays from the lists at `starts`, and return how many there were, or -1 at an invalid one.

    A row of `types` is a module type's first detector, energy bins and detection bins. `tof_mm[a, b]` holds the bin
    centres for two types.
    """
    event, values, word = 0, np.empty(EVENT_VARINTS * EVENTS_AT_ONCE, np.int64), np.uint64
    for place in starts:
        rows, place = varint(data, place)
        for a in range(min(rows, len(data))):
            columns, place = varint(data, place)
            for b in range(min(columns, len(data))):
                left, place = varint(data, place)
                if place < 0 or (left and (max(a, b) >= len(types) or event + left > len(first))):
                    return -1
                while left:
                    count = min(left, EVENTS_AT_ONCE)
                    place = fill(data, place, values, EVENT_VARINTS * count)
                    if place < 0:
                        return -1
                    (from_a, per_a, bins_a), (from_b, per_b, bins_b) = types[a, :3], types[b, :3]
                    centres_mm, summed = tof_mm[a, b], per_a * per_b > 1
                    for n in range(count):
                        one, other, timing = values[word(3 * n)], values[word(3 * n + 1)], values[word(3 * n + 2)]
                        if word(one) >= word(bins_a) or word(other) >= word(bins_b):
                            return -1
                        if word(timing) >= word(len(centres_mm)):
                            return -1
                        if summed:
                            one, other = np.uint32(one) // np.uint32(per_a), np.uint32(other) // np.uint32(per_b)
                        at = word(event + n)
                        first[at], second[at], along[at] = from_a + one, from_b + other, centres_mm[word(timing)]
                    event, left = event + count, left - count
    return event
