"""The columns that a caller asks for, and the stream of rows that it gets."""

import json
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

from iclscope.errors import UserError, suggestion

_MAX_REJECTED = 100


@dataclass
class Stream:
    """A table whose `rows` are read once, as they are asked for. All else is known beforehand.

    Attributes:
        source: What messages call the table.
        columns: From each column's key to its name in the file, in the file's order. The key of a
            wanted column is the name that it was asked by.
        rows: Each row's number in the file, and its cells by key, untrimmed.
        notes: Sentences for the user on how the file was read.
        rejected: By row number, why a row's text cannot be trusted. It is still among `rows`.
    """

    source: str
    columns: dict[str, str] = field(default_factory=dict)
    rows: Iterator[tuple[int, dict[str, str]]] = field(default_factory=lambda: iter(()))
    notes: list[str] = field(default_factory=list)
    rejected: dict[int, str] = field(default_factory=dict)

    def reject(self, number: int, reason: str) -> None:
        """Mark one row as unreadable. With many such rows, the fault is the whole file's."""
        self.rejected.setdefault(number, reason)
        if len(self.rejected) > _MAX_REJECTED:
            self.require_all()

    def require_all(self) -> None:
        """Raise the reason for the first rejected row, if there is one."""
        if self.rejected:
            raise UserError(self.rejected[min(self.rejected)])


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that a reader looks for, and what to say if its source lacks one."""

    source: str
    required: Sequence[str]
    optional: Sequence[str] = ()
    remedy: str = "Put a header row above the data."

    @property
    def names(self) -> tuple[str, ...]:
        """All the wanted columns, the required ones first."""
        return (*self.required, *self.optional)

    def matches(self, header: Iterable[str]) -> int:
        """How many wanted columns a row names, or 0 if it lacks a required one."""
        keys = set(map(self.key, header))
        return len(keys.intersection(self.names)) if keys.issuperset(self.required) else 0

    def key(self, name: str) -> str:
        """The wanted column that `name` spells in any case or spacing, or else `name` itself."""
        spellings = {folded(wanted): wanted for wanted in self.names}
        return spellings.get(folded(name), name.strip())

    def keys(self, header: Iterable[Any]) -> list[str]:
        """A different key for each column. One with no name is `column1`, `column2` and so on."""
        given = [self.key(cell_text(name)) for name in header]
        taken = set(given)
        keys: dict[str, None] = {}
        for place, key in enumerate(given, 1):
            if key in keys and key in self.names:
                raise self.twice(key)
            if key in keys or not key:
                key = self.key(unused(key or f"column{place}", taken))
            keys[key] = None
            taken.add(key)
        return list(keys)

    def missing(self, header: Sequence[str]) -> UserError:
        """The error for a header that lacks a required column."""
        absent = next(name for name in self.required if name not in map(self.key, header))
        names = [name.strip()[:30] for name in header if name.strip()][:12]
        hint = f" It has {', '.join(map(repr, names))}." if names else ""
        nearest = suggestion(absent, names)
        if nearest.startswith("Did"):
            hint += f" {nearest}"
        return UserError(f"{self.source} has no column named {absent!r}.{hint} {self.remedy}")

    def twice(self, name: str) -> UserError:
        """The error for a header that names a wanted column twice."""
        return UserError(f"{self.source} has two columns named {name!r}. Rename one.")

    def several(self, tables: Iterable[str]) -> UserError:
        """The error for a file in which several tables have the wanted columns."""
        return UserError(
            f"{self.source} has such a table under each of {', '.join(map(repr, tables))}. "
            "Choose one with --sheet, or save it in a file of its own."
        )


def folded(text: str) -> str:
    """What is left to compare when letter case and spacing do not count."""
    return " ".join(text.casefold().split())


def unused(name: str, taken: Container[str]) -> str:
    """`name`, or if that is taken the first free one of `name_2`, `name_3`, …"""
    candidates = chain([name], (f"{name}_{n}" for n in count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def plain(value: Any) -> Any:
    """Python's own value for one of NumPy or PyTorch."""
    return value.tolist() if hasattr(value, "tolist") else value


def cell_text(value: Any) -> str:
    """A value as it reads in a cell: 1.0 is `1`, None and NaN are empty, and a list is JSON."""
    value = plain(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=cell_text, skipkeys=True)
    # JSON can hold half of a surrogate pair, which no encoding can write.
    return str(value).encode(errors="replace").decode()
