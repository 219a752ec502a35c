"""Tables as people keep them: CSV, TSV, JSON, xlsx, or a label and a text on each line.

`read_table` holds a whole table, within limits. `stream_table` goes through one of any size.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files import delimited, workbook
from iclscope.files.delimited import to_csv
from iclscope.files.grid import (
    HEADER_ROWS,
    ColumnSpec,
    Row,
    Stream,
    cell_text,
    folded,
    from_grid,
    from_records,
    named,
    unused,
)
from iclscope.files.json_file import JsonLines, is_json_lines, parse_json
from iclscope.files.json_table import from_json
from iclscope.files.text import Note, TextFile

__all__ = [
    "ColumnSpec",
    "Source",
    "Stream",
    "Table",
    "cell_text",
    "folded",
    "read_table",
    "stream_table",
    "to_csv",
    "unused",
]

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

MAX_BYTES = 50_000_000
MAX_ROWS = 200_000
_MAX_LINES = 2_500_000  # Cells can span lines, and a spreadsheet can save a million blank rows.

_WORKBOOKS = (".xlsx", ".xlsm")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".arrow", ".pkl", ".zip", ".gz")
# The forms of SST-2, TREC and fastText. A plain word could as well be the start of the text.
_LABELLED_LINES = [
    re.compile(rf"\s*{label}(?!\t[^\t]+\t\S)\s+(?P<text>\S.*)\n")  # Three cells are a TSV.
    for label in (
        r"(?P<label>-?\d{1,3})",
        r"(?P<label>[A-Z]+):(?P<fine>[a-z]+)",
        r"__label__(?P<label>\S+)",
    )
]


@dataclass(frozen=True)
class Table:
    """All of a `Stream`, with each row under its number in the file."""

    source: str
    columns: dict[str, str]
    rows: dict[int, dict[str, str]]
    notes: list[str]


def read_table(
    source: Source, wanted: ColumnSpec, sheet: str | None = None, encoding: str | None = None
) -> Table:
    """The rows under the header that names the wanted columns, in any case or spacing.

    `source` is a file, dictionaries or a pandas data frame. `sheet` chooses among the tables of a
    workbook or of a JSON object. `notes` say what was guessed, and are for the user to see.
    """
    stream = _open(source, wanted, sheet, encoding, streamed=False)
    rows = dict(islice(stream.rows, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise _too_long(wanted)
    return Table(stream.source, stream.columns, rows, stream.notes)


def stream_table(
    source: Source, wanted: ColumnSpec, sheet: str | None = None, encoding: str | None = None
) -> Stream:
    """The same rows one at a time, with no limit on their number.

    A file with a row on each line is read in bounded memory. A workbook, one JSON value and a pipe
    keep their limits in bytes. A fault in a later row is raised when that row is reached.
    """
    return _open(source, wanted, sheet, encoding, streamed=True)


def _open(
    source: Source, wanted: ColumnSpec, sheet: str | None, encoding: str | None, streamed: bool
) -> Stream:
    notes: list[str] = []
    if not isinstance(source, str | os.PathLike):
        records = list(
            islice(enumerate(_records(source, wanted), 1), None if streamed else MAX_ROWS + 1)
        )
        if len(records) > MAX_ROWS and not streamed:
            raise _too_long(wanted)
        stream = from_records(records, wanted)
    elif (suffix := (path := Path(source).expanduser()).suffix.lower()) in _UNREAD:
        raise UserError(f"{path}: {suffix} files are not read. Save it as CSV or xlsx.")
    elif suffix in _WORKBOOKS:
        stream = from_grid(workbook.read(path, wanted, sheet, MAX_BYTES), wanted, ragged=True)
    else:
        file = TextFile(path, MAX_BYTES, encoding, notes.append, _MAX_LINES, streamed)
        stream = _from_text(file, wanted, sheet, notes.append)
    if (first := next(stream.rows, None)) is None:
        raise UserError(f"{wanted.source} has no rows of data. Add one for each text.")
    return replace(stream, rows=chain([first], stream.rows), notes=notes + stream.notes)


def _records(source: Any, wanted: ColumnSpec) -> Iterable[Any]:
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        values = source.astype(object).where(source.notna(), None).itertuples(False, None)
        return named(source.columns, values, wanted)
    return source


def _from_text(file: TextFile, wanted: ColumnSpec, key: str | None, note: Note) -> Stream:
    path, suffix = file.path, file.path.suffix.lower()
    top = "".join(line[:100] for line in islice(filter(str.strip, file), 3))
    if not top:
        raise UserError(f"{path} is empty. Check that it was saved.")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\[?\s*\{\s*"', top):
        if is_json_lines(file):
            return from_records(JsonLines(file, path), wanted)
        return from_json(parse_json(file.read(), path), wanted, key)
    for form in _LABELLED_LINES if suffix != ".csv" else ():
        if all(map(form.fullmatch, filter(str.strip, file))):
            if not wanted.matches(form.groupindex):
                raise wanted.missing(list(form.groupindex))
            columns = {wanted.spelling(name): name for name in form.groupindex}
            return Stream(wanted.source, columns, _labelled(file, form, list(columns)))
    return from_grid(delimited.split(file, str(path), wanted.matches, HEADER_ROWS, note), wanted)


def _labelled(file: TextFile, form: re.Pattern[str], keys: list[str]) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if match := form.fullmatch(line):
            if "__label__" in match["text"]:
                raise UserError(
                    f"{file.path}, line {number} has more than one label, and a prompt chooses "
                    "one. Keep one on each line, or audit each label by itself as yes or no."
                )
            yield number, dict(zip(keys, map(str.strip, match.groups()), strict=True))


def _too_long(wanted: ColumnSpec) -> UserError:
    return UserError(f"{wanted.source} is over the limit of {MAX_ROWS:,} rows. Split it.")
