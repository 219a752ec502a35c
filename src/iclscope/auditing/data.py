"""The user's rows, with their labels read."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch

from iclscope.auditing.labels import Names, resolve
from iclscope.errors import UserError
from iclscope.files.tables import ColumnSpec, Source, Table, folded, read_table
from iclscope.seeds import stream

T = TypeVar("T")

_REMEDY = (
    "Put a header row above the data, or name the columns with --text-column and --label-column: "
    "with no header, they are column1, column2 and so on. "
    "Data with no labels needs --examples or --label-names."
)


@dataclass(frozen=True)
class Item:
    """`fields` go in the template. `others` are the rest of its row, which the CSV gives back."""

    row: int
    fields: dict[str, str]
    label: int | None
    others: dict[str, str]

    @cached_property
    def key(self) -> tuple[str, ...]:
        """Rows with one key are the same text, so one cannot be an example for another."""
        return tuple(map(folded, self.fields.values()))


@dataclass(frozen=True)
class Dataset:
    """`items` are all the rows of the data. `examples` are those of a file of examples, if any.

    `label_cells` gives the name of each label as it was typed, and `columns` the column for each
    field of the template.
    """

    source: str
    labels: list[str]
    items: list[Item]
    examples: list[Item] | None
    notes: list[str]
    label_cells: dict[str, str]
    columns: dict[str, str]
    label_column: str


def shuffled(values: Sequence[T], seed: int, *name: str | int) -> list[T]:
    order = torch.randperm(len(values), generator=stream(seed, *name))
    return [values[index] for index in order.tolist()]


def read_dataset(
    data: Source,
    examples: Source | None,
    columns: Mapping[str, str],
    label_column: str | None,
    names: Names | None,
    sheet: str | None,
    encoding: str | None = None,
) -> Dataset:
    """`columns` gives the column for each field of the template.

    The data may lack the label column, unless it was asked for by name and no examples have it.
    """
    label, texts = label_column or "label", list(columns.values())
    if folded(label) in map(folded, texts):
        raise UserError(f"The column {label!r} is both the text and the label. Name another.")
    unlabelled = examples is not None or (names is not None and label_column is None)
    wanted = wanted_of(data, "data", texts, label, unlabelled)
    if list(columns) != ["text"]:
        wanted = replace(wanted, remedy=f"Each {{name}} in the template is a column. {_REMEDY}")
    tables = [read_table(data, wanted, sheet, encoding)]
    if examples is not None:
        wanted = wanted_of(examples, "examples", texts, label, False)
        tables.append(read_table(examples, wanted, encoding=encoding))
    notes = [note for table in tables for note in table.notes + _blank_rows(table, columns)]
    cells = (row.get(name, "") for table in tables for row in table.rows.values() for name in texts)
    if any("\xa0" in cell for cell in cells):
        notes.append("Some texts hold no-break spaces, which a model does not read as spaces.")
    if not any(label in row for row in tables[0].rows.values()):
        notes.append(f"{tables[0].source} has no column {label!r}, so its rows have no label.")
    kept = [{n: row for n, row in t.rows.items() if _has_text(row, columns)} for t in tables]

    def typed_label(row: Mapping[str, str]) -> str:
        return row.get(label, "").strip()

    typed, *shown = (
        [(typed_label(r), f"{table.source}, row {n}") for n, r in rows.items() if typed_label(r)]
        for table, rows in zip(tables, kept, strict=True)
    )
    labels = resolve(typed, names, *shown)

    def item(number: int, row: dict[str, str]) -> Item:
        others = {name: cell for name, cell in row.items() if name not in (*texts, label)}
        return Item(number, prompt_fields(row, columns), labels.index.get(typed_label(row)), others)

    items, *given = ([item(*numbered) for numbered in rows.items()] for rows in kept)
    counts = Counter(row.label for row in chain(items, *given))
    if lone := [name for index, name in enumerate(labels.names) if counts[index] == 1]:
        notes.append(f"Only one row has the label {' or '.join(map(repr, lone))}. Is it a slip?")
    pool = given[0] if given else None
    typed_as = {folded(cell): labels.names[index] for cell, index in labels.index.items()}
    return Dataset(
        source=tables[0].source,
        labels=labels.names,
        items=items,
        examples=pool,
        notes=labels.notes + notes,
        label_cells=typed_as,
        columns=dict(columns),
        label_column=label,
    )


def prompt_fields(row: Mapping[str, str], columns: Mapping[str, str]) -> dict[str, str]:
    """A row's texts as they go in the template. `columns` gives the column for each field."""
    cells = {field: row.get(column, "") for field, column in columns.items()}
    return {field: cell.replace("\r\n", "\n").strip() for field, cell in cells.items()}


def wanted_of(
    source: Source, name: str, texts: list[str], label: str, unlabelled: bool
) -> ColumnSpec:
    """The columns to look for. `name` stands for a source that is not a file."""
    required, optional = (texts, [label]) if unlabelled else ([*texts, label], [])
    if isinstance(source, str | os.PathLike):
        name = str(Path(source).expanduser())
    return ColumnSpec(name, required, optional, _REMEDY)


def _has_text(row: Mapping[str, str], columns: Mapping[str, str]) -> bool:
    return any(prompt_fields(row, columns).values())


def _blank_rows(table: Table, columns: Mapping[str, str]) -> list[str]:
    """A note on the rows that have something in them, but no text."""
    textless = {n: row for n, row in table.rows.items() if not _has_text(row, columns)}
    if len(textless) == len(table.rows):
        column = next(iter(columns.values()))
        raise UserError(f"{table.source} has no text under {column!r}. Check --text-column.")
    blank = [number for number, row in textless.items() if any(map(str.strip, row.values()))]
    first = ", ".join(map(str, blank[:5])) + ", …" * (len(blank) > 5)
    return [f"Rows of {table.source} left out for having no text: {first}."] if blank else []
