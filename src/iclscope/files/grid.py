"""From numbered rows of cells to a table with named columns, whatever file they came from."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iclscope.errors import UserError, suggestion

MAX_ROWS = 200_000
HEADER_ROWS = 30  # How far down the header may be, not counting blank rows.

Grid = list[tuple[int, list[str]]]  # Rows that are not blank, each with its number in the file.


@dataclass(frozen=True)
class Table:
    """Each row's cells as trimmed text, under the row's number in its file.

    A column that was asked for has the name that it was asked by.
    """

    source: str
    rows: dict[int, dict[str, str]]


@dataclass(frozen=True)
class Wanted:
    """The columns that a reader looks for, and what to say if its source lacks one."""

    source: str
    required: Sequence[str]
    optional: Sequence[str] = ()
    remedy: str = "Put a header row above the data."

    def matches(self, header: Iterable[str]) -> int:
        """How many wanted columns a row names. 0 if it lacks a required one."""
        names = set(map(folded, header))
        found = [folded(name) in names for name in (*self.required, *self.optional)]
        return sum(found) if all(found[: len(self.required)]) else 0

    def spelling(self, name: str) -> str:
        asked = (*self.required, *self.optional)
        return next((column for column in asked if folded(column) == folded(name)), name)

    def missing(self, header: Sequence[str]) -> UserError:
        names = [name[:30] for name in header if name][:12]
        absent = next(name for name in self.required if folded(name) not in map(folded, header))
        hint = f" It has {', '.join(map(repr, names))}." if names else ""
        if (nearest := suggestion(absent, names)).startswith("Did"):
            hint += f" {nearest}"
        return UserError(f"{self.source} has no column named {absent!r}.{hint} {self.remedy}")


def folded(text: str) -> str:
    """What is left to compare when letter case and spacing do not count."""
    return " ".join(text.casefold().split())


def cell_text(value: Any) -> str:
    """A value as it reads in a cell: 1.0 is `1`, and None and NaN are empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    # JSON can hold half of a surrogate pair, which no encoding can write.
    return text.encode(errors="replace").decode().replace("\r\n", "\n").strip()


def tidy(rows: Iterable[tuple[int, Iterable[Any]]], source: str) -> Grid:
    grid: Grid = []
    for number, values in rows:
        if any(cells := [cell_text(value) for value in values]):
            grid.append((number, cells))
            _check_size(len(grid) - 1, source)
    return grid


def from_grid(grid: Grid, wanted: Wanted) -> Table:
    """Titles above the header, and repeats of the header below it, are passed over."""
    top = [cells for _, cells in grid[:HEADER_ROWS]]
    header = max(top, key=lambda row: (wanted.matches(row), sum(map(bool, row))), default=[])
    if not wanted.matches(header):
        raise wanted.missing(header)
    records = []
    for number, cells in grid[top.index(header) + 1 :]:
        if any(cells[len(header) :]):
            raise UserError(
                f"{wanted.source}, row {number} has {len(cells)} cells, and the header has "
                f"{len(header)}. Put double quotes around a text that holds the separator."
            )
        if cells != header:
            records.append((number, list(zip(header, cells, strict=False))))
    return _named(records, wanted)


def from_mappings(records: Sequence[tuple[int, Mapping[Any, Any]]], wanted: Wanted) -> Table:
    _check_size(len(records), wanted.source)
    pairs = [
        (number, [(cell_text(key), cell_text(value)) for key, value in record.items()])
        for number, record in records
    ]
    header = list(dict.fromkeys(key for _, row in pairs for key, _ in row))
    if pairs and not wanted.matches(header):
        raise wanted.missing(header)
    return _named([(n, row) for n, row in pairs if any(cell for _, cell in row)], wanted)


def _named(records: Sequence[tuple[int, list[tuple[str, str]]]], wanted: Wanted) -> Table:
    if not records:
        raise UserError(f"{wanted.source} has no rows of data. Add one for each text.")
    asked = {*wanted.required, *wanted.optional}
    spelling = {name: wanted.spelling(name) for name in {n for _, row in records for n, _ in row}}
    rows: dict[int, dict[str, str]] = {}
    for number, pairs in records:
        rows[number] = row = {}
        for written, cell in pairs:
            if (name := spelling[written]) in row and name in asked:
                raise UserError(f"{wanted.source} has two columns named {name!r}. Rename one.")
            if name:
                row[name] = cell
    return Table(wanted.source, rows)


def _check_size(rows: int, source: str) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{source} is over the limit of {MAX_ROWS:,} rows. Split it.")
