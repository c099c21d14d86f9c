"""Interfile headers: lines of `key := value`."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from petlens.core import limits
from petlens.core.errors import InputError


def is_interfile(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(rb"(?i)(^|[\r\n])\W*interfile\s*(:=|[\r\n])", file.read(512)) is not None


def _plain(key: str) -> str:
    return re.sub(r"[\s!%_\ufeff]", "", key.lower())


@dataclass(frozen=True)
class Header:
    """Keys match whatever their case, spacing and `!` or `%` marks. `path` is where the text came from."""

    path: Path
    values: dict[str, str]

    @classmethod
    def parse(cls, path: Path, content: bytes) -> "Header":
        if len(content) > limits.HEADER_BYTES:
            raise InputError(f"the header in {path} is larger than the {limits.HEADER_BYTES >> 20} MB allowed")
        pairs = (os.fsdecode(line).partition(":=") for line in content.splitlines() if not line.startswith(b";"))
        return cls(path, {_plain(key): value.strip(" \t\0") for key, mark, value in pairs if mark})

    @classmethod
    def read(cls, path: Path) -> "Header":
        with path.open("rb") as file:
            return cls.parse(path, file.read(limits.HEADER_BYTES + 1))

    def saying(self, key: str, value: object) -> "Header":
        """The same header, with one value set."""
        return Header(self.path, self.values | {_plain(key): str(value)})

    def find(self, key: str) -> tuple[str, str]:
        """The unit in brackets after a key, and the key's value; both empty if it is absent."""
        wanted = _plain(key)
        for name, value in self.values.items():
            if value and (name == wanted or name.startswith(wanted + "(")):
                return name[len(wanted) :], value
        return "", ""

    def text(self, key: str) -> str:
        return self.find(key)[1]

    def number(self, key: str) -> float | None:
        text = self.text(key)
        if not text:
            return None
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{self.path}: '{key}' should be a number, not {text[:40]!r}")
        return value

    def data_file(self) -> Path:
        """The file beside the header: the header's own name less `.hdr`, or else the one that it names.

        The header's own name comes first because a copied or renamed pair still names the original's data.
        """
        named = PureWindowsPath(self.text("name of data file"))
        candidates = [self.path.with_suffix("")] if self.path.suffix.lower() == ".hdr" else []
        if named.name and "\0" not in str(named) and len(os.fsencode(named.name)) < 256:
            candidates += [self.path.parent / named.as_posix(), self.path.parent / named.name]
        for candidate in candidates:
            if candidate.is_file() and candidate != self.path:
                return candidate
        looked_for = " and ".join(dict.fromkeys(candidate.name for candidate in candidates)) or "a name in the header"
        raise InputError(f"the data file of {self.path} is missing: looked for {looked_for} beside it")

    def data_offset(self) -> int:
        offset = self.number("data offset in bytes") or self.number("data offset in bytes[1]") or 0
        if offset < 0:
            raise InputError(f"{self.path}: the data offset is negative")
        return int(offset)


def header_of(data: Path) -> Header | None:
    """The header beside a data file: `NAME.hdr`, or else the only one that names the file."""
    beside = [path for path in sorted(data.parent.iterdir()) if ".hdr" in path.name.lower() and path.is_file()]
    headers = [Header.read(path) for path in beside if is_interfile(path)]
    for header in headers:
        if header.path.name.lower() == data.name.lower() + ".hdr":
            return header
    naming = [header for header in headers if PureWindowsPath(header.text("name of data file")).name == data.name]
    if len(naming) > 1:
        raise InputError(f"{naming[0].path.name} and {naming[1].path.name} both describe {data}: give one of them")
    return naming[0] if naming else None
