"""Tables as people save them, and as BIDS wants them written."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.io.text import PathLike, existing_file, read_text

SEPARATORS = ("\t", ";", ",", "|", " ")
TITLE_LINES = 50
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def content_lines(path: PathLike) -> list[tuple[int, str]]:
    """The lines that hold more than separators, with their numbers."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, line) for number, line in lines if line.strip('\t;,| "\xa0\x1a')]


def _split(path: Path, line: str, separator: str) -> list[str]:
    try:
        row = next(csv.reader([line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from error
    return [" ".join(cell.split()) for cell in row]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower().lstrip("# "))


@dataclass(frozen=True)
class Table:
    """Cells as text, by lower-case column name. `lines` holds each row's line number in the file."""

    path: Path
    separator: str
    lines: list[int]
    cells: dict[str, list[str]]

    def numbers(self, *columns: str) -> Array:
        """(rows, columns) of finite numbers. Decimal commas are read unless they could be thousands marks."""
        cells = [cell for column in columns for cell in self.cells[column]]
        commas = [cell for cell in cells if "," in cell]
        if commas and any("." in cell for cell in cells):
            raise InputError(f"{self.path} mixes commas and points in its numbers, as in {commas[0]!r}")
        if commas and self.separator != ";" and all(GROUPED.fullmatch(cell) for cell in commas):
            raise InputError(f"{self.path}: the comma in {commas[0]!r} could mark decimals or thousands; use points")
        values = np.empty((len(self.lines), len(columns)))
        for place, column in enumerate(columns):
            for row, cell in enumerate(self.cells[column]):
                plain = cell.replace(",", ".").replace("−", "-")
                values[row, place] = float(plain) if NUMBER.fullmatch(plain) else np.nan
                if not np.isfinite(values[row, place]):
                    found = repr(cell[:30]) if cell else "empty"
                    raise InputError(f"{self.path}, line {self.lines[row]}: {column} is {found}, not a number")
        return values


def find_table(path: PathLike, columns: Sequence[str]) -> Table | None:
    """The table under the first line that names all `columns`, or None if no line does."""
    path = Path(path)
    lines = content_lines(path)
    for position, (_, line) in enumerate(lines[:TITLE_LINES]):
        for separator in SEPARATORS:
            names = [_column_name(cell) for cell in _split(path, line, separator)]
            if set(columns) <= set(names) and (separator != " " or _fits(path, names, lines[position + 1 :])):
                if twice := [column for column in columns if names.count(column) > 1]:
                    raise InputError(f"{path} has two columns called {twice[0]}")
                return _table(path, separator, names, lines[position + 1 :])
    return None


def _fits(path: Path, names: list[str], lines: list[tuple[int, str]]) -> bool:
    """Tells a header separated by spaces from a title that happens to hold the same words."""
    return bool(lines) and any(
        NUMBER.fullmatch(cell.replace(",", ".")) for cell in _split(path, lines[0][1], " ")[: len(names)]
    )


def _table(path: Path, separator: str, names: list[str], lines: list[tuple[int, str]]) -> Table:
    lines = [(number, line) for number, line in lines if not line.lstrip().startswith("#")]
    if not lines:
        raise InputError(f"{path} has a header but no rows")
    while not names[-1]:
        names = names[:-1]
    rows = []
    for number, line in lines:
        row = _split(path, line, separator)
        if any(row[len(names) :]):
            raise InputError(f"{path}, line {number}: {len(row)} values under {len(names)} column names")
        rows.append(row[: len(names)] + [""] * (len(names) - len(row)))
    return Table(path, separator, [number for number, _ in lines], dict(zip(names, map(list, zip(*rows)))))


def read_table(path: PathLike, columns: Sequence[str]) -> Table:
    table = find_table(path, columns)
    if table is None:
        raise InputError(f"{path} needs a header line with the columns {', '.join(columns)}")
    return table


def read_numbers(path: PathLike) -> Array:
    """A file of bare numbers in columns. Comments and title lines above the numbers are skipped."""
    rows: list[list[str]] = []
    lines = []
    for number, line in content_lines(path):
        text = line.partition("#")[0].replace('"', "").strip().rstrip(",;")
        by_commas = re.search(r",\s|\.\d*,", text) or not re.search(r"[\s;]", text)
        cells = re.split(r"\s*,\s*" if by_commas else r"[\s;]+", text)
        if not text or (not rows and not re.match(r"(?i)[-+−]?(\.?\d|nan\b|inf\b|n/a)", text)):
            continue
        if rows and len(cells) != len(rows[0]):
            raise InputError(f"{path}, line {number}: {len(cells)} values, where the rows above have {len(rows[0])}")
        rows.append(cells)
        lines.append(number)
    if not rows:
        raise InputError(f"{path} holds no rows of numbers")
    columns = {f"column {place}": list(cells) for place, cells in enumerate(zip(*rows), 1)}
    return Table(Path(path), " ", lines, columns).numbers(*columns)


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(cell, str):
        return cell
    text = " ".join(cell.split())
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text


def write_table(path: Path, table: pd.DataFrame) -> None:
    table = table.rename(columns=_inert).replace([np.inf, -np.inf], np.nan)
    for column in table.select_dtypes(exclude="number"):
        table[column] = table[column].map(_inert)
    table.to_csv(path, sep="\t", index=False, na_rep="n/a", float_format="%.9g", lineterminator="\n")


def read_own_table(path: Path) -> pd.DataFrame:
    """The inverse of `write_table`."""

    def restored(cell: object) -> object:
        return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _inert(cell[1:]) == cell else cell

    names = dict.fromkeys(("name", "scanner", "scan", "left", "right"), str)  # never missing, even if one is "n/a"
    missing = {column: ["n/a"] for column in pd.read_csv(existing_file(path), sep="\t", nrows=0) if column not in names}
    table = pd.read_csv(path, sep="\t", na_values=missing, keep_default_na=False, dtype=names | {"region": str})
    for column in table.select_dtypes(exclude="number"):
        table[column] = table[column].map(restored)
    return table.rename(columns=restored)
