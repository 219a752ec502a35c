"""The user's rows, parted into the items that are scored and the examples that may be shown."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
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

    @property
    def key(self) -> tuple[str, ...]:
        """Rows with one key are the same text, so one cannot be an example for another."""
        return tuple(map(folded, self.fields.values()))


@dataclass(frozen=True)
class Dataset:
    """`examples` is None until some are set aside, unless they came in a file of their own.

    `label_cells` gives the name of each label as it was typed.
    """

    source: str
    labels: list[str]
    items: list[Item]
    examples: list[Item] | None
    notes: list[str]
    label_cells: dict[str, str]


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
    tables = [read_table(data, wanted_of(data, "data", texts, label, unlabelled), sheet, encoding)]
    if examples is not None:
        wanted = wanted_of(examples, "examples", texts, label, False)
        tables.append(read_table(examples, wanted, encoding=encoding))
    notes = [note for table in tables for note in table.notes + _blank_rows(table, texts)]
    cells = (row.get(name, "") for table in tables for row in table.rows.values() for name in texts)
    if any("\xa0" in cell for cell in cells):
        notes.append("Some texts hold no-break spaces, which a model does not read as spaces.")
    if not any(label in row for row in tables[0].rows.values()):
        notes.append(f"{tables[0].source} has no column {label!r}, so its rows have no label.")
    kept = [{n: row for n, row in t.rows.items() if any(map(row.get, texts))} for t in tables]
    typed, *shown = (
        [(row[label], f"{table.source}, row {n}") for n, row in rows.items() if row.get(label)]
        for table, rows in zip(tables, kept, strict=True)
    )
    labels = resolve(typed, names, *shown)

    def item(number: int, row: dict[str, str]) -> Item:
        fields = {field: row.get(column, "") for field, column in columns.items()}
        others = {name: cell for name, cell in row.items() if name not in (*texts, label)}
        return Item(number, fields, labels.index.get(row.get(label, "")), others)

    items, *given = ([item(*numbered) for numbered in rows.items()] for rows in kept)
    counts = Counter(row.label for row in chain(items, *given))
    if lone := [name for index, name in enumerate(labels.names) if counts[index] == 1]:
        notes.append(f"Only one row has the label {' or '.join(map(repr, lone))}. Is it a slip?")
    pool = given[0] if given else None
    typed_as = {folded(cell): labels.names[index] for cell, index in labels.index.items()}
    return Dataset(tables[0].source, labels.names, items, pool, labels.notes + notes, typed_as)


def set_aside(data: Dataset, most: int, least: int, limit: int | None, seed: int) -> Dataset:
    """Draw `limit` items at random, and leave as examples only texts that no item has.

    With no file of examples, a third of the labelled texts are set aside first, evenly over the
    labels, but no fewer than `least` and no more than `most`. A label gives up over half of its
    texts only to reach `least`, and its last only if rows with no label are left to score.
    """
    rows, notes = shuffled(data.items, seed, "items"), list(data.notes)
    reserved = set()
    if data.examples is None:
        wanted = {row.key for row in rows if row.label is None}
        free = _distinct(row for row in reversed(rows) if row.key not in wanted)
        groups = [[r for r in free if r.label == label] for label in range(len(data.labels))]
        spare = interleaved(group[: len(group) // 2] for group in groups)
        count = min(most, max(least, min(len(free) // 3, len(spare))))
        spare += interleaved(group[len(group) // 2 : None if wanted else -1] for group in groups)
        reserved = {row.key for row in spare[:count]}
    items = _every_label([row for row in rows if row.key not in reserved], limit)
    scored = {item.key for item in items}
    offered = [row for row in data.examples or data.items if row.label is not None]
    examples = _distinct(row for row in offered if row.key not in scored)
    if data.examples and (shared := sum(row.key in scored for row in offered)):
        notes.append(f"Examples left out because their text is also an item's: {shared:,}.")
    if len(items) < len(rows):
        rest = " The examples come from the rest." if reserved else ""
        notes.append(f"{len(items):,} of the {len(rows):,} rows were drawn to be scored.{rest}")
    return replace(data, items=items, examples=examples, notes=notes)


def interleaved(groups: Iterable[Sequence[Item]]) -> list[Item]:
    """One from each group in turn, so that every beginning is as even as it can be."""
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]


def _every_label(rows: list[Item], limit: int | None) -> list[Item]:
    """The first `limit` rows, but for those that make way for a label that would have none."""
    firsts = {row.label: row.row for row in reversed(rows) if row.label is not None}
    needed = set(firsts.values())
    return sorted(sorted(rows, key=lambda r: r.row not in needed)[:limit], key=lambda r: r.row)


def _distinct(rows: Iterable[Item]) -> list[Item]:
    return list({row.key: row for row in rows}.values())


def wanted_of(
    source: Source, name: str, texts: list[str], label: str, unlabelled: bool
) -> ColumnSpec:
    """The columns to look for. `name` stands for a source that is not a file."""
    required, optional = (texts, [label]) if unlabelled else ([*texts, label], [])
    if isinstance(source, str | os.PathLike):
        name = str(Path(source).expanduser())
    return ColumnSpec(name, required, optional, _REMEDY)


def _blank_rows(table: Table, texts: Sequence[str]) -> list[str]:
    blank = [number for number, row in table.rows.items() if not any(map(row.get, texts))]
    if len(blank) == len(table.rows):
        raise UserError(f"{table.source} has no text under {texts[0]!r}. Check --text-column.")
    first = ", ".join(map(str, blank[:5])) + ", …" * (len(blank) > 5)
    return [f"Rows of {table.source} left out for having no text: {first}."] if blank else []
