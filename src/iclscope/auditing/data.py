"""The user's rows, with their labels read."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch

from iclscope.auditing.labels import Names, TypedLabel, resolve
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
    """One of the user's rows.

    Attributes:
        row: Its number in the file.
        fields: The texts that go in the template.
        label: The place of its label among the labels, if it has one.
        others: The rest of its cells, which the CSV gives back.
    """

    row: int
    fields: dict[str, str]
    label: int | None
    others: dict[str, str]

    @cached_property
    def key(self) -> tuple[str, ...]:
        """What copies of a text have in common. None of them may be an example for another."""
        return tuple(map(folded, self.fields.values()))


@dataclass(frozen=True)
class Dataset:
    """The rows to audit.

    Attributes:
        items: All the rows of the data.
        examples: The rows of a file of examples, if there is one.
        notes: What the user should know of how the rows were read.
        label_cells: The name of each label, by the way that it was typed.
        columns: The column for each field of the template.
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
    """Return the values in the order that the named random stream gives."""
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
    """Read the data, and any file of examples. `columns` gives each template field's column.

    The data may lack the label column, unless it was asked for by name and no examples have it.
    """
    label = label_column or "label"
    texts = list(columns.values())
    if folded(label) in map(folded, texts):
        raise UserError(f"The column {label!r} is both the text and the label. Name another.")
    unlabelled = examples is not None or (names is not None and label_column is None)
    spec = column_spec(data, "data", texts, label, unlabelled)
    if list(columns) != ["text"]:
        spec = replace(spec, remedy=f"Each {{name}} in the template is a column. {_REMEDY}")
    tables = [read_table(data, spec, sheet, encoding)]
    if examples is not None:
        spec = column_spec(examples, "examples", texts, label, False)
        tables.append(read_table(examples, spec, encoding=encoding))
    notes = _reading_notes(tables, columns, label)

    typed = [_typed_labels(table, columns, label) for table in tables]
    labels = resolve(typed[0], names, *typed[1:])
    parts = [_items(table, columns, label, labels.index) for table in tables]
    counts = Counter(item.label for items in parts for item in items)
    if lone := [name for index, name in enumerate(labels.names) if counts[index] == 1]:
        notes.append(f"Only one row has the label {' or '.join(map(repr, lone))}. Is it a slip?")
    return Dataset(
        source=tables[0].source,
        labels=labels.names,
        items=parts[0],
        examples=None if examples is None else parts[1],
        notes=labels.notes + notes,
        label_cells={folded(cell): labels.names[index] for cell, index in labels.index.items()},
        columns=dict(columns),
        label_column=label,
    )


def prompt_fields(row: Mapping[str, str], columns: Mapping[str, str]) -> dict[str, str]:
    """Return a row's texts as they go in the template. `columns` gives each field's column."""
    cells = {field: row.get(column, "") for field, column in columns.items()}
    return {field: cell.replace("\r\n", "\n").strip() for field, cell in cells.items()}


def column_spec(
    source: Source, name: str, texts: list[str], label: str, unlabelled: bool
) -> ColumnSpec:
    """Return the columns to look for. `name` stands for a source that is not a file."""
    if isinstance(source, str | os.PathLike):
        name = str(Path(source).expanduser())
    if unlabelled:
        return ColumnSpec(name, texts, [label], _REMEDY)
    return ColumnSpec(name, [*texts, label], [], _REMEDY)


def listed(words: Sequence[str], most: int = 8) -> str:
    """Return the first few of the words, parted by commas, with a mark if there are more."""
    return ", ".join([*words[:most], "…"] if len(words) > most else words)


def _has_text(row: Mapping[str, str], columns: Mapping[str, str]) -> bool:
    return any(prompt_fields(row, columns).values())


def _typed_labels(table: Table, columns: Mapping[str, str], label: str) -> list[TypedLabel]:
    """The label cell of each row that has a text and a label."""
    return [
        TypedLabel(row[label].strip(), f"{table.source}, row {number}")
        for number, row in table.rows.items()
        if row.get(label, "").strip() and _has_text(row, columns)
    ]


def _items(
    table: Table, columns: Mapping[str, str], label: str, index: Mapping[str, int]
) -> list[Item]:
    """The rows that have a text. `index` gives the label that each typed cell stands for."""
    used = {*columns.values(), label}
    items = []
    for number, row in table.rows.items():
        if _has_text(row, columns):
            others = {name: cell for name, cell in row.items() if name not in used}
            typed = row.get(label, "").strip()
            items.append(Item(number, prompt_fields(row, columns), index.get(typed), others))
    return items


def _reading_notes(tables: Sequence[Table], columns: Mapping[str, str], label: str) -> list[str]:
    notes = [note for table in tables for note in table.notes + _blank_rows(table, columns)]
    rows = [row for table in tables for row in table.rows.values()]
    if any("\xa0" in row.get(column, "") for row in rows for column in columns.values()):
        notes.append("Some texts hold no-break spaces, which a model does not read as spaces.")
    if not any(label in row for row in tables[0].rows.values()):
        notes.append(f"{tables[0].source} has no column {label!r}, so its rows have no label.")
    return notes


def _blank_rows(table: Table, columns: Mapping[str, str]) -> list[str]:
    """A note on the rows that have something in them, but no text."""
    textless = {number: row for number, row in table.rows.items() if not _has_text(row, columns)}
    if len(textless) == len(table.rows):
        column = next(iter(columns.values()))
        raise UserError(f"{table.source} has no text under {column!r}. Check --text-column.")
    blank = [str(number) for number, row in textless.items() if any(map(str.strip, row.values()))]
    if not blank:
        return []
    return [f"Rows of {table.source} left out for having no text: {listed(blank, 5)}."]
