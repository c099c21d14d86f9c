"""What petlens needs of the schema that a PETSIRD file carries. Any version that has those fields is read."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.io.listmode import petsird_kernels as kernels
from petlens.io.listmode import yardl

MAGIC, ENCODING = b"yardl", b"\x01\0\0\0"
# A file does not say its version, so the releases are known by their schemas' checksums.
VERSIONS = {
    "385891bc": "0.2",
    "73f3dbe2": "0.3",
    "28d35047": "0.4",
    "46717d28": "0.5",
    "3147f162": "0.6 or 0.7.0",
    "1a0d24bd": "0.7",
    "a4f20775": "0.8 or 0.9",
    "9783b302": "0.10",
    "5a76b764": "0.11",
    "d154c83d": "0.12",
}
EVENTS, SINGLES, DEAD_TIME = "EventTimeBlock", "SinglesHistogramTimeBlock", "DeadTimeTimeBlock"
MOVEMENTS = "BedMovementTimeBlock", "GantryMovementTimeBlock"
INTERVAL, EVENT = "{start: unsigned, stop: unsigned}", "{detectionBins: [2]unsigned, tofIdx: unsigned}"
MODULES = "header.scanner.scannerGeometry.replicatedModules"
NEEDED = {  # each field's layout, with the axes of the lists that lead to it
    f"timeBlocks.{EVENTS}.promptEvents": f"[][][]{EVENT}",
    f"timeBlocks.{EVENTS}.delayedEvents": f"[][][]{EVENT}",
    f"timeBlocks.{EVENTS}.timeInterval": INTERVAL,
    f"{MODULES}.transforms": "[][]{matrix: [3][4]real}",
    f"{MODULES}.object.detectingElements.transforms": "[][]{matrix: [3][4]real}",
    f"{MODULES}.object.detectingElements.object.shape.corners": "[][8]{c: [3]real}",
    "header.scanner.modelName": "string",
    "header.scanner.tofBinEdges.edges": "[][][]real",
    "header.scanner.tofResolution": "[][]real",
    "header.scanner.eventEnergyBinEdges.edges": "[][]real",
    "header.scanner.energyResolutionAt511": "[]real",
    "header.scanner.detectionEfficiencies.detectionBinEfficiencies": "[][]real",
    "header.scanner.detectionEfficiencies.modulePairSGIDLUT": "[][][][]signed",
    "header.scanner.detectionEfficiencies.modulePairEfficienciesVectors.values": "[][][][][]real",
}


def _axes(type: yardl.Type) -> tuple[str, yardl.Type]:
    """The axes of some nested lists or arrays, and their item. Being optional makes no difference."""
    axes, type = "", type.present
    while type.kind == "array":
        axes += "".join(f"[{length}]" for length in type.shape or [""] * max(type.rank, 1))
        type = type.parts[0].present
    return axes, type


def _layout(type: yardl.Type) -> str:
    axes, item = _axes(type)
    if item.kind == "record":
        return axes + "{" + ", ".join(f"{name}: {_layout(part)}" for name, part in zip(item.names, item.parts)) + "}"
    kinds = {"unsigned": yardl.UNSIGNED, "signed": yardl.SIGNED, "real": ("float32", "float64")}
    return axes + next((word for word, members in kinds.items() if item.kind in members), item.kind)


def _difference(root: yardl.Type, path: str, wanted: str) -> str | None:
    axes, type, names = "", root, path.split(".")
    for depth, name in enumerate(names):
        more, record = _axes(type)
        if (found := record.field(name)) is None:
            return f"it has no field {'.'.join(names[: depth + 1])}"
        axes, type = axes + more, found
    layout = axes + _layout(type)
    return None if layout == wanted else f"its field {path} is {layout[:150]}, and not {wanted}"


@dataclass(frozen=True, eq=False)
class Schema:
    """`cases` are the kinds of time block, and `steps`, `firsts` and `roles` are what `kernels.survey` takes."""

    version: str
    header: yardl.Type
    cases: dict[str, yardl.Type]
    steps: Array
    firsts: Array
    roles: Array

    def blocks_of(self, blocks: Array, *names: str) -> Array:
        return blocks[np.isin(blocks["case"], [case for case, name in enumerate(self.cases) if name in names])]

    def read_block(self, path: Path, block: Any) -> Any:
        data = np.fromfile(path, np.uint8, block["stop"] - block["start"], offset=block["start"])
        return yardl.Reader(data).read(list(self.cases.values())[block["case"]])


def _role(case: str, name: str, type: yardl.Type) -> int:
    if name == "timeInterval" and _layout(type) == INTERVAL:
        return kernels.INTERVAL
    delayeds = kernels.DELAYEDS if type.present is type else kernels.OPTIONAL_DELAYEDS
    return {(EVENTS, "promptEvents"): kernels.PROMPTS, (EVENTS, "delayedEvents"): delayeds}.get(
        (case, name), kernels.OTHER
    )


def _checked(text: str, path: Path) -> Schema:
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    version, steps = VERSIONS.get(digest, f"of the unknown schema {digest}"), yardl.steps_in(json.loads(text))
    root = yardl.Type("record", tuple(steps.values()), tuple(steps))
    differences = [_difference(root, *needed) for needed in NEEDED.items()]
    if list(steps) != ["header", "timeBlocks"]:
        differences.append("it holds more than a header and time blocks")
    if difference := next(filter(None, differences), None):
        raise InputError(f"{path} is PETSIRD {version}, which petlens cannot read: {difference}")
    cases = dict(zip(steps["timeBlocks"].names, steps["timeBlocks"].parts))
    fields = [list(zip(type.names, type.parts)) if type.kind == "record" else [("", type)] for type in cases.values()]
    roles = [_role(case, *field) for case, own in zip(cases, fields) for field in own]
    program = yardl.program([type for own in fields for _, type in own])
    return Schema(version, steps["header"], cases, program, np.cumsum([0, *map(len, fields)]), np.array(roles))


def read_start(path: Path) -> tuple[Schema, Any, int]:
    """The schema, the header, and the place after them."""
    reader = yardl.Reader(np.asarray(np.memmap(path, np.uint8, "r")), len(MAGIC + ENCODING))
    if reader.data[: reader.place].tobytes() != MAGIC + ENCODING:
        raise InputError(f"{path} is cut short, or in a newer encoding of Yardl than the first")
    try:
        size = min(reader.unsigned(), limits.HEADER_BYTES)
        schema = _checked(reader.data[reader.place : reader.place + size].tobytes().decode(), path)
        reader.place += size
        return schema, reader.read(schema.header), reader.place
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"the header of {path} is damaged or cut short") from None
