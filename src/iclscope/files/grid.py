"""From numbered rows of cells to a table with named columns, whatever file they came from."""

import json
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, dropwhile, islice, zip_longest
from typing import Any

from iclscope.errors import UserError, suggestion

HEADER_ROWS = 30  # How far down the header may be, not counting blank rows.
SAMPLE_ROWS = 1000  # How many rows show what a column holds.

Cells = tuple[int, list[str]]  # A row that is not blank, with its number in the file.
Row = tuple[int, dict[str, str]]

_NUMBERED = re.compile(r"column\d+")  # What a column with no name is called, from 1.
_LISTS = (list, tuple, set, frozenset)


@dataclass(frozen=True)
class Stream:
    """A table whose `rows` are read as they are asked for, once.

    A row is its number in the file, and its cells as trimmed text under the keys of `columns`.
    Those are in the file's order, and each has as its value the name that the file gives it. The
    key of a wanted column is the name that it was asked by, and no two columns share a key.
    """

    source: str
    columns: dict[str, str]
    rows: Iterator[Row]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that a reader looks for, and what to say if its source lacks one."""

    source: str
    required: Sequence[str]
    optional: Sequence[str] = ()
    remedy: str = "Put a header row above the data."

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)

    def matches(self, header: Iterable[str]) -> int:
        """How many wanted columns a row names. 0 if it lacks a required one."""
        names = set(map(folded, header))
        found = [folded(name) in names for name in self.names]
        return sum(found) if all(found[: len(self.required)]) else 0

    def spelling(self, name: str) -> str:
        return next((column for column in self.names if folded(column) == folded(name)), name)

    def missing(self, header: Sequence[str]) -> UserError:
        names = [name[:30] for name in header if name][:12]
        absent = next(name for name in self.required if folded(name) not in map(folded, header))
        hint = f" It has {', '.join(map(repr, names))}." if names else ""
        if (nearest := suggestion(absent, names)).startswith("Did"):
            hint += f" {nearest}"
        return UserError(f"{self.source} has no column named {absent!r}.{hint} {self.remedy}")

    def twice(self, name: str) -> UserError:
        return UserError(f"{self.source} has two columns named {name!r}. Rename one.")


def folded(text: str) -> str:
    """What is left to compare when letter case and spacing do not count."""
    return " ".join(text.casefold().split())


def unused(name: str, taken: Container[str]) -> str:
    """`name`, or if that is taken the first free one of `name_2`, `name_3`, …"""
    return next(new for new in chain([name], (f"{name}_{n}" for n in count(2))) if new not in taken)


def cell_text(value: Any) -> str:
    """A value as it reads in a cell: 1.0 is `1`, None and NaN are empty, and a list is JSON."""
    value = _plain(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool | list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    # JSON can hold half of a surrogate pair, which no encoding can write.
    return str(value).encode(errors="replace").decode().replace("\r\n", "\n").strip()


def tidy(rows: Iterable[tuple[int, Iterable[Any]]]) -> Iterator[Cells]:
    for number, values in rows:
        if any(cells := [cell_text(value) for value in values]):
            yield number, cells


def from_grid(grid: Iterable[Cells], wanted: ColumnSpec, ragged: bool = False) -> Stream:
    """Titles above the header, and repeats of the header below it, are passed over.

    A row that is longer than the header has been split wrongly, unless the source is `ragged`.
    """
    grid = iter(grid)
    sample = list(islice(grid, SAMPLE_ROWS))
    top = [cells for _, cells in sample[:HEADER_ROWS]]
    header = max(top, key=lambda row: (wanted.matches(row), sum(map(bool, row))), default=[])
    notes = []
    if wanted.matches(header):
        sample = sample[top.index(header) + 1 :]
        if ragged:
            header = header + [""] * (max((len(c) for _, c in sample), default=0) - len(header))
        names = header
    elif names := _headerless([cells for _, cells in _untitled(sample)], wanted):
        sample, header = _untitled(sample), [""] * len(names)
        roles = (f"column {i} is the {n}" for i, n in enumerate(names, 1) if n in ("text", "label"))
        read = "; ".join([f"row {sample[0][0]} is the first of its data", *roles])
        notes.append(f"{wanted.source} was read as having no header: {read}.")
    else:
        raise wanted.missing(header)
    keys = _keys(names, [cells for _, cells in sample], wanted)
    again = list(map(folded, header))

    def rows() -> Iterator[Row]:
        for number, cells in chain(sample, grid):
            if any(cells[len(header) :]) and not ragged:
                raise UserError(
                    f"{wanted.source}, row {number} has {len(cells)} cells, and the header has "
                    f"{len(header)}. Put double quotes around a text that holds the separator."
                )
            if any(folded(c) != name for c, name in zip_longest(cells, again, fillvalue="")):
                yield number, {key: cell for key, cell in zip(keys, cells, strict=False) if key}

    columns = {key: name for key, name in zip(keys, header, strict=True) if key}
    return Stream(wanted.source, columns, rows(), notes)


def from_records(records: Iterable[tuple[int, Any]], wanted: ColumnSpec) -> Stream:
    """`records` is gone through twice: any of them may bring a column that the others lack."""
    written: dict[Any, str] = {}
    for number, record in records:
        if not isinstance(record, Mapping):
            raise UserError(
                f"{wanted.source}, row {number} is a {type(record).__name__}, with no named "
                'fields. Give each row as an object, such as {"text": "Fine.", "label": "good"}.'
            )
        written |= {name: cell_text(name) for name in record if name not in written}
    if written and not wanted.matches(written.values()):
        raise wanted.missing(list(written.values()))
    keys: dict[Any, str] = {}
    columns: dict[str, str] = {}
    for place, (name, text) in enumerate(written.items(), 1):
        key = wanted.spelling(text or f"column{place}")
        keys[name] = key if key in wanted.names else unused(key, columns)
        columns.setdefault(keys[name], text)

    def rows() -> Iterator[Row]:
        for number, record in records:
            row: dict[str, str] = {}
            for name, value in record.items():
                if (key := keys[name]) in row:
                    raise wanted.twice(key)
                if key in wanted.names:
                    value = _single(value, f"{wanted.source}, row {number}", key)
                row[key] = cell_text(value)
            if any(row.values()):
                yield number, row

    return Stream(wanted.source, columns, rows())


def named(
    names: Iterable[Any], rows: Iterable[Iterable[Any]], wanted: ColumnSpec
) -> Iterator[dict[str, Any]]:
    """Records from a data frame's column names and rows. Two columns of one name are both kept."""
    keys = _keys([cell_text(name) for name in names], [], wanted)
    keys = [key or f"column{place}" for place, key in enumerate(keys, 1)]
    return (dict(zip(keys, row, strict=False)) for row in rows)


def _plain(value: Any) -> Any:
    """Python's own value for that of NumPy or PyTorch."""
    return value.tolist() if hasattr(value, "tolist") else value


def _single(value: Any, place: str, column: str) -> Any:
    """A list of one value is that value. A model could make nothing of any other structure."""
    value = _plain(value)
    if isinstance(value, _LISTS) and len(value) <= 1:
        value = _plain(next(iter(value), None))
    if isinstance(value, (*_LISTS, Mapping, bytes)):
        raise UserError(
            f"{place} has {cell_text(value)[:60]} under {column!r}, which is not one text or "
            "number. Give each row one label, and its text as one string."
        )
    return value


def _keys(names: Sequence[str], sample: Sequence[list[str]], wanted: ColumnSpec) -> list[str]:
    """A key for each column, which is empty for one that has neither a name nor a cell."""
    keys: list[str] = []
    taken = set(names)
    for place, name in enumerate(names):
        if not name and any(any(cells[place : place + 1]) for cells in sample):
            name = unused(f"column{place + 1}", taken)
        if (key := wanted.spelling(name)) and key in keys:
            if key in wanted.names:
                raise wanted.twice(key)
            key = unused(key, taken)
        keys.append(key)
        taken.add(key)
    return keys


def _untitled(sample: list[Cells]) -> list[Cells]:
    """Without the rows on top that have one cell, where most have more."""
    if sum(len(cells) > 1 for _, cells in sample) <= len(sample) / 2:
        return sample
    return list(dropwhile(lambda row: len(row[1]) == 1 or row[1][0] == "sep=", sample))


def _headerless(sample: Sequence[list[str]], wanted: ColumnSpec) -> list[str]:
    """Names for the columns, if they are asked for by number or the first row is plainly data.

    It is if one column holds a few labels, among them the first row's, and one holds texts.
    """
    if not sample:
        return []
    first, *rest = sample
    names = [f"column{place}" for place in range(1, len(first) + 1)]
    if all(_NUMBERED.fullmatch(folded(name)) for name in wanted.required):
        if not wanted.matches(names):
            raise wanted.missing(names)
        return names
    rest = [cells for cells in rest if cells != first and len(cells) == len(first)]
    labels, texts = [], []
    for place, (own, *others) in enumerate(zip(first, *rest, strict=True)):
        if own and folded(own) in map(folded, others) and len(set(others)) <= (len(rest) + 1) / 2:
            labels.append(place)
        elif " " in own or len(own) > 20 or not own.isascii():
            texts.append(place)
    if not (labels and texts and set(wanted.names) == {"text", "label"}):
        return []
    if len(labels) > 1 or len(texts) > 1:
        text = max(texts, key=lambda place: len(first[place]))
        raise UserError(
            f"{wanted.source} seems to have no header, and more than one column could be the text "
            f"or the label. Add a header row, or choose by number, as in --text-column "
            f"{names[text]} --label-column {names[labels[0]]}."
        )
    names[labels[0]], names[texts[0]] = "label", "text"
    return names
