"""The shapes in which one JSON value holds a table."""

from typing import Any

from iclscope.errors import UserError, suggestion
from iclscope.files.grid import (
    HEADER_ROWS,
    ColumnSpec,
    Stream,
    folded,
    from_grid,
    from_records,
    named,
    tidy,
)


def from_json(value: Any, wanted: ColumnSpec, key: str | None) -> Stream:
    """A list of rows, alone or under a `key` of an object, or any form that pandas writes."""
    rows = _unwrapped(value, wanted, key) if isinstance(value, dict) else value
    if not isinstance(rows, list):
        rows = [rows]
    if rows and all(isinstance(row, list) for row in rows):
        return from_grid(tidy(enumerate(rows, 1)), wanted)
    return from_records(list(enumerate(rows, 1)), wanted)


def _unwrapped(tree: dict[str, Any], wanted: ColumnSpec, key: str | None) -> Any:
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
    fitting = [
        name
        for name, rows in lists.items()
        if any(isinstance(row, dict) and wanted.matches(row) for row in rows[:HEADER_ROWS])
    ]
    if len(fitting) > 1:
        raise UserError(
            f"{wanted.source} has such rows under each of {', '.join(map(repr, fitting))}. "
            "Choose one with --sheet, or save it in a file of its own."
        )
    if lists:
        return lists[fitting[0]] if fitting else max(lists.values(), key=len)
    if all(isinstance(row, dict) for row in tree.values()) and any(
        map(wanted.matches, tree.values())
    ):
        return list(tree.values())
    return tree


def _transposed(tree: dict[str, Any], wanted: ColumnSpec) -> list[dict[str, Any]]:
    """Rows from columns, each a list or an object with a key for each row. Or else one row."""
    text = next(cells for name, cells in tree.items() if folded(name) == folded(wanted.names[0]))
    if not isinstance(text, list | dict):
        return [tree]
    columns: dict[str, Any] = {n: cells for n, cells in tree.items() if type(cells) is type(text)}
    if isinstance(text, dict):
        return [{name: cells.get(row) for name, cells in columns.items()} for row in text]
    for name, cells in columns.items():
        if len(cells) != len(text) and wanted.spelling(name) in wanted.names:
            raise UserError(
                f"{wanted.source} has {len(cells):,} entries under {name!r}, for {len(text):,} "
                "texts. Give every column an entry for each row, with null for none."
            )
    columns = {name: cells for name, cells in columns.items() if len(cells) == len(text)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
