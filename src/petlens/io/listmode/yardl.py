"""Yardl, the binary encoding under PETSIRD. A file begins with a JSON schema of all the types in it.

Integers wider than a byte are varints: seven bits to a byte, lowest first, with the top bit set on all but the last.
Signed ones are first folded as 0, −1, 1, −2 …. A list or text follows its length, and a union the number of its case.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np

from petlens.core.compute import Array, inlined, kernel

FIXED = {"bool": "?", "int8": "i1", "uint8": "u1", "float32": "<f4", "float64": "<f8"}
FIXED |= {"complexfloat32": "<c8", "complexfloat64": "<c16"}
UNSIGNED = ("uint16", "uint32", "uint64", "size")
SIGNED = ("int16", "int32", "int64", "date", "time", "datetime")  # the last two count ns
ANY_RANK = -1
MOST_TYPES, MOST_ITEMS, MOST_RANK = 20_000, 2_000_000, 16  # in a schema; in a list of records; of an array
MOST_BYTES = 1 << 28  # of one text or array, so that a damaged length cannot fill the memory
BYTES, VARINTS, SEQUENCE, UNION, REPEAT, COUNTED = range(6)  # the steps of `skip`


@dataclass(frozen=True, eq=False)
class Type:
    """`kind` is a primitive's name, or null, record, union, enum or array.

    `parts` are a record's fields, a union's cases, an enum's integer or an array's item, and `names` go with the first
    two. An array has a fixed `shape`, or else begins with its `rank` lengths. A list is an array of rank 1.
    """

    kind: str
    parts: tuple["Type", ...] = ()
    names: tuple[str, ...] = ()
    shape: tuple[int, ...] | None = None
    rank: int = 1
    symbols: tuple[tuple[int, str], ...] = ()

    @cached_property
    def dtype(self) -> np.dtype | None:
        """If every value has the same size in bytes."""
        inner = [part.dtype for part in self.parts]
        if self.kind in FIXED:
            return np.dtype(FIXED[self.kind])
        if not inner or any(each is None for each in inner):
            return None
        if self.kind == "record":
            return np.dtype(list(zip(self.names, inner)))
        return np.dtype((inner[0], self.shape)) if self.kind == "array" and self.shape is not None else None

    @cached_property
    def varints(self) -> int:
        """How many there are in every value, if it holds nothing else; or 0."""
        if self.kind in UNSIGNED + SIGNED:
            return 1
        inner = [part.varints for part in self.parts]
        if not all(inner) or self.kind == "union" or (self.kind == "array" and self.shape is None):
            return 0
        return sum(inner) * math.prod(self.shape or ())

    @property
    def present(self) -> "Type":
        """Of an optional type, that of its value."""
        optional = self.kind == "union" and len(self.parts) == 2 and self.parts[0].kind == "null"
        return self.parts[1] if optional else self

    def field(self, name: str) -> "Type | None":
        return dict(zip(self.names, self.parts)).get(name)


def steps_in(schema: dict[str, Any]) -> dict[str, Type]:
    """The types of a protocol's steps, in order, with all names resolved. A stream is given as its item."""
    named, made = {each["name"]: each for each in schema["types"]}, count()

    def resolved(given: Any, arguments: dict[str, Type]) -> Type:
        def inner(part: Any) -> Type:
            return resolved(part, arguments)

        if next(made) > MOST_TYPES:
            raise ValueError("the schema has too many types")
        match given:
            case None:
                return Type("null")
            case str() if given in arguments:
                return arguments[given]
            case str() if given in (*FIXED, *UNSIGNED, *SIGNED, "string"):
                return Type(given)
            case str():
                return inner({"name": given})
            case list():
                cases = [each if isinstance(each, dict) and "tag" in each else {"type": each} for each in given]
                tags = tuple(str(each.get("tag")) for each in cases)
                return Type("union", tuple(inner(each["type"]) for each in cases), tags)
            case {"stream": {"items": items}}:
                return inner(items)
            case {"vector": {"items": items, **more}}:
                return _array(inner(items), [more])
            case {"array": {"items": items, **more}}:
                return _array(inner(items), more.get("dimensions"))
            case {"map": {"keys": keys, "values": values}}:
                return Type("array", (Type("record", (inner(keys), inner(values)), ("key", "value")),))
        definition = named[given["name"].rpartition(".")[2]]
        own = dict(zip(definition.get("typeParameters", []), map(inner, given.get("typeArguments", []))))
        if "fields" in definition:
            fields = {str(each["name"]): resolved(each["type"], own) for each in definition["fields"]}
            return Type("record", tuple(fields.values()), tuple(fields))
        if "values" in definition:
            symbols = tuple((each["value"], each["symbol"]) for each in definition["values"])
            return Type("enum", (inner(definition.get("base", "int32")),), symbols=symbols)
        return resolved(definition["type"], own)

    return {step["name"]: resolved(step["type"], {}) for step in schema["protocol"]["sequence"]}


def _array(item: Type, dimensions: Any) -> Type:
    if not isinstance(dimensions, list):
        return Type("array", (item,), rank=ANY_RANK if dimensions is None else int(dimensions))
    shape = tuple(int(each["length"]) for each in dimensions if "length" in each)
    if min(shape, default=0) < 0 or math.prod(shape) > MOST_ITEMS:
        raise ValueError("an array has an impossible size")
    return Type("array", (item,), shape=shape if len(shape) == len(dimensions) else None, rank=len(dimensions))


class Reader:
    """Values from some bytes. Records become namespaces, lists of numbers arrays, and enums their symbols.

    A list of records that hold only numbers of fixed size is one record array, so that each field is an array.
    """

    def __init__(self, data: Array, place: int = 0) -> None:
        self.data, self.place = data, place

    def _take(self, size: int) -> Array:
        if size > len(self.data) - self.place:
            raise ValueError("the data end too soon")
        self.place += size
        return self.data[self.place - size : self.place]

    def unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = int(self._take(1)[0])
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("an integer has no end")

    def read(self, type: Type) -> Any:
        match type.kind:
            case "null":
                return None
            case "string":
                if (size := self.unsigned()) > MOST_BYTES:
                    raise ValueError("a text is too long")
                return self._take(size).tobytes().decode(errors="replace")
            case "record":
                return SimpleNamespace(**{name: self.read(part) for name, part in zip(type.names, type.parts)})
            case "union":
                return self.read(type.parts[self.unsigned()])
            case "enum":
                return dict(type.symbols).get(self.read(type.parts[0]))
            case "array":
                return self._items(type.parts[0], type.shape or self._lengths(type.rank))
        if type.kind in FIXED:
            return self._items(type, (1,)).item()
        value = self.unsigned()
        return value >> 1 ^ -(value & 1) if type.kind in SIGNED else value

    def _lengths(self, rank: int) -> tuple[int, ...]:
        if (rank := self.unsigned() if rank == ANY_RANK else rank) > MOST_RANK:
            raise ValueError("an array has too many axes")
        return tuple(self.unsigned() for _ in range(rank))

    def _items(self, item: Type, shape: tuple[int, ...]) -> Any:
        """Items that are not numbers come as a flat list, whatever the shape."""
        if (size := math.prod(shape)) > len(self.data) - self.place:
            raise ValueError("the data end too soon")
        if size * (8 if item.dtype is None else item.dtype.itemsize) > MOST_BYTES:
            raise ValueError("an array is too large")
        if item.dtype is not None:
            values = np.frombuffer(self._take(size * item.dtype.itemsize).copy(), item.dtype)
            values = values.reshape(*shape, *values.shape[1:])
            return values.view(np.recarray) if values.dtype.names else values
        if item.kind in UNSIGNED + SIGNED:
            values = np.empty(size, np.int64)
            if (place := fill(self.data, self.place, values, size)) < 0:
                raise ValueError("the data end too soon")
            self.place = place
            return (values >> 1 ^ -(values & 1) if item.kind in SIGNED else values).reshape(shape)
        if size > MOST_ITEMS:
            raise ValueError("a list is too long")
        return [self.read(item) for _ in range(size)]


def program(types: list[Type]) -> Array:
    """Steps for `skip`, a row each, with those of `types` first.

    A row is a kind of step and two numbers: the bytes or varints to pass; or the row of the first part, and how many
    parts, repeats or stored lengths there are.
    """
    rows, waiting = [], list(types)
    for type in waiting:
        if len(waiting) > MOST_TYPES:
            raise ValueError("the schema has too many types")
        if type.kind == "null" or type.dtype is not None or type.varints:
            size = 0 if type.dtype is None else type.dtype.itemsize
            rows.append((VARINTS, type.varints, 0) if type.varints else (BYTES, size, 0))
            continue
        if type.kind == "array":
            step, number = (COUNTED, type.rank) if type.shape is None else (REPEAT, math.prod(type.shape))
        else:
            step, number = {"string": (COUNTED, 1), "union": (UNION, len(type.parts))}.get(
                type.kind, (SEQUENCE, len(type.parts))
            )
        rows.append((step, len(waiting), number))
        waiting += [Type("uint8")] if type.kind == "string" else type.parts
    return np.array(rows, np.int64)


@inlined
def varint(data: Array, place: int) -> tuple[int, int]:
    """The value, and the place after it. In all kernels here, a read past the end gives the place −1."""
    value = shift = 0
    while 0 <= place < len(data):
        byte = int(np.int64(data[np.uint64(place)]))
        value |= (byte & 127) << shift
        place, shift = place + 1, min(shift + 7, 49)
        if byte < 128:
            return value, place
    return 0, -1


@kernel
def fill(data: Array, place: int, values: Array, size: int) -> int:
    """Read `size` varints into `values`. Their lengths cannot be foreseen, so no branch depends on them."""
    word = np.uint64
    at, done, value, shift = word(place), word(0), word(0), word(0)
    while done < word(size):
        stop = at + (word(size) - done)  # each that remains takes a byte at least
        if stop > word(len(data)):
            return -1
        for index in range(at, stop):
            byte = word(data[index])
            values[done] = value = value | (byte & word(127)) << (shift & word(63))
            more = word(0) - (byte >> word(7))
            done, value, shift = done + word(1) + more, value & more, (shift + word(7)) & more
        at = stop
    return int(np.int64(at))


@inlined
def _pass_varints(data: Array, place: int, ends: int) -> int:
    while ends > 0 and place + ends <= len(data):  # each that remains takes a byte at least
        stop = place + ends
        for index in range(np.uint64(place), np.uint64(stop)):
            ends -= data[index] < 128
        place = stop
    return -1 if ends > 0 else place


@kernel
def skip(data: Array, place: int, steps: Array, row: int, stack: Array) -> tuple[int, int]:
    """Pass one value of the type in a `row` of a `program`. Returns the place after it, and the varints in its items.

    `stack` is scratch space as large as `steps`. Each level holds the next row, how many are left, and their stride.
    """
    level = varints = 0
    stack[0, 0], stack[0, 1], stack[0, 2] = row, 1, 0
    while level >= 0 and 0 <= place <= len(data):
        if stack[level, 1] == 0:
            level -= 1
            continue
        row, times, stride = stack[level, 0], stack[level, 1], stack[level, 2]
        step, first, number = steps[row, 0], steps[row, 1], steps[row, 2]
        times = times if stride == 0 and step in (BYTES, VARINTS) else 1
        stack[level, 0], stack[level, 1] = row + stride, stack[level, 1] - times
        if step == BYTES:
            place += times * first
            continue
        if step == VARINTS:
            place, varints = _pass_varints(data, place, times * first), varints + times * first
            continue
        if step == UNION:
            case, place = varint(data, place)
            first, number, place = first + case, 1, place if case < number else -1
        elif step == COUNTED:
            rank, place = varint(data, place) if number == ANY_RANK else (number, place)
            number = 1
            for _ in range(min(rank, MOST_RANK)):
                length, place = varint(data, place)
                number = min(number * min(length, len(data) + 1), len(data) + 1)
        level += 1
        stack[level, 0], stack[level, 1], stack[level, 2] = first, number, step == SEQUENCE
    return place if place <= len(data) else -1, varints


@kernel
def encode(values: Array) -> Array:
    """Unsigned integers as varints."""
    data, place = np.empty(5 * len(values), np.uint8), 0
    for value in values:
        while value > 127:
            data[place], value, place = value & 127 | 128, value >> 7, place + 1
        data[place], place = value, place + 1
    return data[:place]
