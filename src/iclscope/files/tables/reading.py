"""Opening a table of any format: whole and within limits, or as a stream of any length."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files.json_file import is_json_lines, parse_json
from iclscope.files.tables import delimited, workbook
from iclscope.files.tables.columns import ColumnSpec, Stream, folded
from iclscope.files.tables.header import by_number
from iclscope.files.tables.records import from_json, from_records, named
from iclscope.files.text import TextFile, unreadable

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

MAX_BYTES = 50_000_000
MAX_ROWS = 200_000
_MAX_LINES = 2_500_000  # Cells can span lines, and a spreadsheet can save a million blank rows.
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".pkl", ".zip", ".gz")

_THEN_TEXT = r"(?!\t[^\t]+\t\S)\s+(?P<text>\S.*)"  # Three cells are a TSV.
# A plain word is no label, since it could as well be the start of the text.
_LABELLED_LINES = [
    re.compile(rf"\s*(?P<label>-?\d{{1,3}}){_THEN_TEXT}"),  # SST-2
    re.compile(rf"\s*(?P<label>[A-Z]+):(?P<fine>[a-z]+){_THEN_TEXT}"),  # TREC
    re.compile(rf"\s*__label__(?P<label>\S+){_THEN_TEXT}"),  # fastText
    re.compile(r"(?P<text>[^\t]*\S)@(?P<label>\w+) *"),  # Financial PhraseBank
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
    workbook or of a JSON object.
    """
    stream = _open(source, wanted, sheet, encoding, streamed=False)
    stream.require_all()
    rows = dict(_within_limit(stream.rows, wanted))
    return Table(stream.source, stream.columns, rows, stream.notes)


def stream_table(
    source: Source, wanted: ColumnSpec, sheet: str | None = None, encoding: str | None = None
) -> Stream:
    """The same rows one at a time, with no limit on their number. A few may be `rejected`.

    Parquet and files of lines are read in bounded memory. A workbook, one JSON value and a pipe
    keep their limits in bytes.
    """
    return _open(source, wanted, sheet, encoding, streamed=True)


def _open(
    source: Source, wanted: ColumnSpec, sheet: str | None, encoding: str | None, streamed: bool
) -> Stream:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        try:
            stream = _from_file(path, wanted, sheet, encoding, streamed)
        except OSError as error:
            raise unreadable(path, error) from error
    else:
        given = _records(source, wanted)
        records = list(given) if streamed else _within_limit(given, wanted)
        stream = from_records(lambda: enumerate(records, 1), wanted)
    # So many rows show whether there are any, and whether more than half of them are rejected.
    first = list(islice(stream.rows, max(1, 2 * len(stream.rejected))))
    if not first:
        raise UserError(f"{wanted.source} has no rows of data. Add one for each text.")
    if len(first) < 2 * len(stream.rejected):
        stream.require_all()
    stream.rows = chain(first, stream.rows)
    return stream


def _within_limit(rows: Iterable[Any], wanted: ColumnSpec) -> list[Any]:
    held = list(islice(rows, MAX_ROWS + 1))
    if len(held) > MAX_ROWS:
        raise UserError(f"{wanted.source} is over the limit of {MAX_ROWS:,} rows. Split it.")
    return held


def _records(source: Any, wanted: ColumnSpec) -> Iterable[Any]:
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        values = source.astype(object).where(source.notna(), None)
        return named(source.columns, values.itertuples(index=False, name=None), wanted)
    return source


def _from_file(
    path: Path, wanted: ColumnSpec, sheet: str | None, encoding: str | None, streamed: bool
) -> Stream:
    suffix = path.suffix.lower()
    if suffix in _UNREAD:
        raise UserError(f"{path}: {suffix} files are not read. Save it as CSV, xlsx or Parquet.")
    if suffix in (".xlsx", ".xlsm"):
        return workbook.read(path, wanted, sheet, MAX_BYTES)
    if suffix in (".parquet", ".pq"):
        if streamed:
            return from_records(lambda: enumerate(_parquet(path, wanted), 1), wanted)
        records = _within_limit(_parquet(path, wanted, MAX_BYTES), wanted)
        return from_records(lambda: enumerate(records, 1), wanted)
    notes: list[str] = []
    file = TextFile(path, MAX_BYTES, encoding, notes.append, _MAX_LINES, streamed)
    stream = _from_text(file, wanted, sheet)
    stream.notes[:0] = notes
    return stream


def _from_text(file: TextFile, wanted: ColumnSpec, key: str | None) -> Stream:
    suffix = file.path.suffix.lower()
    start = "".join(line[:100] for line in islice(filter(str.strip, file), 3))
    if not start:
        raise UserError(f"{file.path} is empty. Check that it was saved.")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\[?\s*\{\s*"', start):
        if is_json_lines(file):
            return from_records(lambda: _json_lines(file), wanted)
        return from_json(parse_json(file.read(), file.path), wanted, key)
    may_be_labelled = suffix != ".csv" and not by_number(wanted)
    stream = _from_labelled_lines(file, wanted) if may_be_labelled else None
    return stream or delimited.read(file, wanted)


def _from_labelled_lines(file: TextFile, wanted: ColumnSpec) -> Stream | None:
    """The table, if every line holds a label and a text in the way of one classic data set."""
    first = next(filter(str.strip, file))
    has_header = folded(first) in ("label text", "text@label") and "\t" not in first

    def lines() -> Iterator[tuple[int, str]]:
        filled = ((n, line.rstrip("\r\n")) for n, line in enumerate(file, 1) if line.strip())
        return islice(filled, 1 if has_header else 0, None)

    def records(form: re.Pattern[str]) -> Iterator[tuple[int, dict[str, str]]]:
        for number, line in lines():
            if line.count("__label__") > 1:
                raise UserError(
                    f"{file.path}, line {number} has more than one label, and a prompt chooses "
                    "one. Keep one on each line, or audit each label by itself as yes or no."
                )
            if match := form.fullmatch(line):
                yield number, match.groupdict()

    for form in _LABELLED_LINES:
        if all(form.fullmatch(line) for _, line in lines()):
            return from_records(partial(records, form), wanted)
    return None


def _json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each line's number and value, or the error of a row that cannot be parsed."""
    for before, line in enumerate(map(str.rstrip, file)):
        try:
            if line:
                yield before + 1, parse_json(line, file.path, lines_before=before)
        except UserError as error:
            if not line.lstrip().startswith("{"):  # It is no row, but something between them.
                raise
            yield before + 1, error


def _parquet(path: Path, wanted: ColumnSpec, limit: int | None = None) -> Iterator[dict[str, Any]]:
    """Each row's record. `limit` is for the bytes that they take once unpacked."""
    import pyarrow.parquet

    size = 0
    with path.open("rb") as raw:
        try:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            names = file.schema_arrow.names
            if not (wanted.matches(names) or "messages" in names):
                raise wanted.missing(names)
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                size += batch.nbytes
                if limit and size > limit:
                    raise UserError(f"{path} unpacks to over {limit:,} bytes, the limit. Split it.")
                columns = [column.to_pylist() for column in batch.columns]
                yield from named(names, zip(*columns, strict=True), wanted)
        except UserError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UserError(
                f"{path} is not Parquet, or is damaged ({error}). Download or save it again."
            ) from error
