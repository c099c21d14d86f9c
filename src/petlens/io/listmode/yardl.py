"""Kernels for the time blocks of a PETSIRD file, whose integers are varints. A read past the end gives the place -1."""

import numpy as np

from petlens.core.compute import Array, kernel

EVENTS, SIGNAL, BED, GANTRY, DEAD_TIME, SINGLES = range(6)
MORE, ENDED, DAMAGED = range(3)
TRANSFORM_BYTES = 48


@kernel
def varint(data: Array, place: int) -> tuple[int, int]:
    value = shift = 0
    while 0 <= place < len(data):
        byte = int(np.int64(data[np.uint64(place)]))
        value |= (byte & 127) << shift
        place, shift = place + 1, min(shift + 7, 49)
        if byte < 128:
            return value, place
    return 0, -1


@kernel
def _skip(data: Array, place: int, depth: int, varints: int, width: int) -> tuple[int, int]:
    """Pass vectors nested `depth` deep, of items of `varints` integers or `width` bytes.

    Returns the items and place.
    """
    left, level, items = np.zeros(depth, np.int64), 0, 0
    left[0] = 1
    while level >= 0 and place >= 0:
        if left[level] == 0:
            level -= 1
            continue
        left[level] -= 1
        count, place = varint(data, place)
        if count > len(data) or place < 0:
            return items, -1
        if level < depth - 1:
            level += 1
            left[level] = count
            continue
        items, place, ends = items + count, place + count * width, count * varints
        while ends > 0 and place + ends <= len(data):  # at least `ends` bytes remain, so take them without looking
            stop = place + ends
            for index in range(np.uint64(place), np.uint64(stop)):
                ends -= data[index] < 128
            place = stop
        if ends > 0 or place > len(data):
            return items, -1
    return items, place


@kernel
def _skip_dead_time(data: Array, place: int) -> int:
    types, place = varint(data, _skip(data, place, 2, 0, 4)[1])
    for _ in range(min(types, len(data))):
        partners, place = varint(data, place)
        for _ in range(min(partners, len(data))):
            dimensions, place = varint(data, place)
            size = 1
            for _ in range(min(dimensions, 16)):
                length, place = varint(data, place)
                size = min(size * min(length, len(data)), len(data))
            for _ in range(size if place >= 0 else 0):
                place = _skip(data, place, 2, 0, 4)[1]
            if place < 0:
                return -1
    return place


@kernel
def survey(data: Array, waiting: int) -> tuple[Array, int, int, int]:
    """Index the whole blocks in `data`, of which `waiting` are still due from the last batch.

    Returns a row per block (kind, start ms, stop ms, three places, prompts, delayeds), the bytes used, the blocks
    still due and the state. The places bound an event block's prompts and delayeds, or the two parts of a singles
    histogram; the first two bound any other block's content.
    """
    rows, row, used = np.zeros((1 << 14, 8), np.int64), 0, 0
    while row < len(rows):
        due, place = (waiting, used) if waiting else varint(data, used)
        if place >= 0 and due == 0:
            return rows[:row], place, 0, ENDED
        kind, place = varint(data, place)
        start, place = varint(data, place)
        stop, place = varint(data, place)
        first, second, prompts, delayeds = place, place, 0, 0
        if kind == EVENTS:
            first = _skip(data, place, 2, 2, 0)[1]
            prompts, second = _skip(data, first, 3, 3, 0)
            delayeds, third = _skip(data, second, 3, 3, 0)
            place = _skip(data, _skip(data, third, 4, 5, 0)[1], 5, 5, 0)[1]
            rows[row, 5] = third
        elif kind == SIGNAL:
            place = _skip(data, varint(data, place)[1], 1, 0, 4)[1]
        elif kind == BED:
            second = place = place + TRANSFORM_BYTES if 0 <= place <= len(data) - TRANSFORM_BYTES else -1
        elif kind == GANTRY:
            second = place = _skip(data, place, 1, 0, TRANSFORM_BYTES)[1]
        elif kind == DEAD_TIME:
            place = _skip_dead_time(data, place)
        elif kind == SINGLES:
            second = _skip(data, place, 2, 1, 0)[1]
            rows[row, 5] = place = _skip(data, second, 2, 1, 0)[1]
        else:
            return rows[:row], used, waiting, DAMAGED
        if place < 0:
            break
        rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3], rows[row, 4] = kind, start, stop, first, second
        rows[row, 6], rows[row, 7] = prompts, delayeds
        row, used, waiting = row + 1, place, due - 1
    return rows[:row], used, waiting, MORE


@kernel
def decode(data: Array, starts: Array, types: Array, tof_mm: Array, first: Array, second: Array, along: Array) -> int:
    """Fill the event arrays from the lists at `starts`, and return how many there were, or -1 at an invalid one.

    A row of `types` is a module type's first detector, energy bins and detection bins. `tof_mm[a, b]` holds the bin
    centres for two types.
    """
    event = 0
    for place in starts:
        rows, place = varint(data, place)
        for a in range(min(rows, len(data))):
            columns, place = varint(data, place)
            for b in range(min(columns, len(data))):
                count, place = varint(data, place)
                if place < 0 or (count and (max(a, b) >= len(types) or event + count > len(first))):
                    return -1
                for n in range(event, event + count):
                    one, place = varint(data, place)
                    other, place = varint(data, place)
                    timing, place = varint(data, place)
                    if one >= types[a, 2] or other >= types[b, 2] or timing >= tof_mm.shape[2]:
                        return -1
                    first[n] = types[a, 0] + np.uint32(one) // np.uint32(types[a, 1])
                    second[n] = types[b, 0] + np.uint32(other) // np.uint32(types[b, 1])
                    along[n] = tof_mm[a, b, timing]
                event += count
    return event


@kernel
def histogram(data: Array, place: int) -> Array:
    """A vector of vectors of counts, which `survey` has found whole, end to end."""
    rows, place = varint(data, place)
    counts, filled = np.empty(len(data)), 0
    for _ in range(min(rows, len(data))):
        size, place = varint(data, place)
        for _ in range(min(size, len(counts) - filled)):
            counts[filled], place = varint(data, place)
            filled += 1
    return counts[:filled]


@kernel
def encode(values: Array) -> Array:
    data, place = np.empty(5 * len(values), np.uint8), 0
    for value in values:
        while value > 127:
            data[place], value, place = value & 127 | 128, value >> 7, place + 1
        data[place], place = value, place + 1
    return data[:place]
