"""Rows that name their own cells: dictionaries, JSON, data frames and Parquet."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from iclscope.errors import UserError, suggestion
from iclscope.files.tables.columns import ColumnSpec, Stream, cell_text, folded, plain
from iclscope.files.tables.grid import from_grid
from iclscope.files.tables.header import HEADER_ROWS

_LISTS = (list, tuple, set, frozenset)


def from_records(records: Callable[[], Iterable[tuple[int, Any]]], wanted: ColumnSpec) -> Stream:
    """A table of numbered records. Any may bring a new column, so `records` is called twice.

    In the place of a record there may be the `UserError` that says why it could not be parsed.
    """
    stream = Stream(wanted.source)
    keys_of = lru_cache(wanted.keys)

    def row(number: int, record: Any) -> dict[str, Any]:
        if isinstance(record, UserError):
            stream.reject(number, str(record))
            return {}
        if not isinstance(record, Mapping):
            raise UserError(
                f"{wanted.source}, row {number} is a {type(record).__name__}, with no named "
                'fields. Give each row as an object, such as {"text": "Fine.", "label": "good"}.'
            )
        keys = keys_of(tuple(record))
        for key, name in zip(keys, record, strict=True):
            if key not in stream.columns:
                stream.columns[key] = cell_text(name).strip()
        values = dict(zip(keys, record.values(), strict=True))
        if "text" in wanted.names and "text" not in values:
            for key, turns in _chat(values.get("messages")).items():
                stream.columns.setdefault(key, key)
                values.setdefault(key, turns)
        for key in values.keys() & wanted.names:
            values[key] = _single(values[key])
            if isinstance(values[key], (*_LISTS, Mapping, bytes)):
                stream.reject(
                    number,
                    f"{wanted.source}, row {number} has {cell_text(values[key])[:60]} under "
                    f"{key!r}, which is not one text or number. Give each row one label, and its "
                    "text as one string.",
                )
        return values

    for number, record in records():
        row(number, record)
    if stream.columns and not wanted.matches(stream.columns):
        raise wanted.missing(list(stream.columns))
    stream.rows = (
        (number, {key: cell_text(value) for key, value in row(number, record).items()})
        for number, record in records()
    )
    return stream


def named(
    names: Iterable[Any], rows: Iterable[Iterable[Any]], wanted: ColumnSpec
) -> Iterator[dict[str, Any]]:
    """Records from column names and rows of values. Two columns of one name are both kept."""
    keys = wanted.keys(names)
    return (dict(zip(keys, row, strict=False)) for row in rows)


def from_json(value: Any, wanted: ColumnSpec, key: str | None) -> Stream:
    """A list of rows, alone or under a `key` of an object, or any form that pandas writes."""
    rows = _rows_of(value, wanted, key) if isinstance(value, dict) else value
    if not isinstance(rows, list):
        rows = [rows]
    if rows and all(isinstance(row, list) for row in rows):
        grid = [(number, list(map(cell_text, row))) for number, row in enumerate(rows, 1)]
        return from_grid(lambda: grid, wanted)
    return from_records(lambda: enumerate(rows, 1), wanted)


def _single(value: Any) -> Any:
    """A list of one value is that value."""
    value = plain(value)
    if isinstance(value, _LISTS) and len(value) <= 1:
        return plain(next(iter(value), None))
    return value


def _chat(messages: Any) -> dict[str, list[Any]]:
    """In a chat for fine-tuning, the user's turn is the text and the assistant's is the label."""
    cells: dict[str, list[Any]] = {}
    turns = plain(messages)
    for turn in turns if isinstance(turns, list) else ():
        match turn:
            case {"role": "user", "content": content}:
                cells.setdefault("text", []).append(content)
            case {"role": "assistant", "content": content}:
                cells.setdefault("label", []).append(content)
    return cells


def _rows_of(tree: dict[str, Any], wanted: ColumnSpec, key: str | None) -> Any:
    """The rows in a JSON object, or the object itself if it is the only row."""
    lists = {
        name: rows
        for name, rows in tree.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    if key is not None:
        if chosen := [rows for name, rows in lists.items() if folded(name) == folded(key)]:
            return chosen[0]
        fix = suggestion(key, lists) if lists else "Leave --sheet out."
        raise UserError(f"{wanted.source} has no list of rows under {key!r}. {fix}")
    if wanted.matches(tree):
        return _transposed(tree, wanted)
    match tree:
        case {"columns": list(names), "data": list(data)} if all(type(r) is list for r in data):
            return list(named(names, data, wanted))
        case {"messages": [{"role": _}, *_]}:
            return tree

    def fits(rows: Iterable[Any]) -> bool:
        return any(isinstance(row, dict) and wanted.matches(row) for row in rows)

    fitting = [name for name, rows in lists.items() if fits(rows[:HEADER_ROWS])]
    if len(fitting) > 1:
        raise wanted.several(fitting)
    if lists:
        return lists[fitting[0]] if fitting else max(lists.values(), key=len)
    return list(tree.values()) if fits(tree.values()) else tree


def _transposed(tree: dict[str, Any], wanted: ColumnSpec) -> list[Any]:
    """Rows from columns, each a list or an object with a key for each row. Or else one row."""
    texts = next(cells for name, cells in tree.items() if wanted.key(name) == wanted.names[0])
    columns = {name: cells for name, cells in tree.items() if type(cells) is type(texts)}
    if isinstance(texts, dict):
        return [{name: cells.get(row) for name, cells in columns.items()} for row in texts]
    if not isinstance(texts, list):
        return [tree]
    for name, cells in columns.items():
        if len(cells) != len(texts) and wanted.key(name) in wanted.names:
            raise UserError(
                f"{wanted.source} has {len(cells):,} entries under {name!r}, for {len(texts):,} "
                "texts. Give every column an entry for each row, with null for none."
            )
    columns = {name: cells for name, cells in columns.items() if len(cells) == len(texts)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
