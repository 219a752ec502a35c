"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from iclscope.errors import UserError, suggestion
from iclscope.files.extras import require
from iclscope.files.tables.columns import ColumnSpec, Stream, cell_text, folded
from iclscope.files.tables.grid import from_grid
from iclscope.files.tables.header import Cells, find_header, top

_INFLATION = 4  # XML takes about this many times the room of the text that it holds.
_CELL_NAME = re.compile(r"(?<![\w.])\$?[A-Z]{1,3}\$?(\d+)(?![\w(])")


def read(path: Path, wanted: ColumnSpec, sheet: str | None, limit: int) -> Stream:
    """The named sheet, or the only visible one that has the wanted columns."""
    load = require("openpyxl", "llm").load_workbook
    uncomputed: set[tuple[int, str]] = set()
    try:
        _check_size(path, _INFLATION * limit)
        with (
            warnings.catch_warnings(action="ignore"),  # Of styles and other parts that it skips.
            closing(load(path, read_only=True, data_only=True)) as values,
            closing(load(path, read_only=True)) as formulas,
        ):
            name = _choose_sheet(values, formulas, path, wanted, sheet)
            grid = list(_rows(values[name], formulas[name], uncomputed))
    except UserError:
        raise
    except (zipfile.BadZipFile, ParseError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not an xlsx workbook, or is damaged or has a password. "
            "Open it and save it again, as xlsx or CSV."
        ) from error
    stream = from_grid(lambda: grid, wanted)
    if uncomputed:
        _reject_formulas(stream, wanted, uncomputed)
    return stream


def _check_size(path: Path, limit: int) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limit:
            raise UserError(
                f"{path} unpacks to over the limit of {limit:,} bytes. "
                "Save the sheet that holds the data as CSV, or in a file of its own."
            )


def _choose_sheet(
    values: Any, formulas: Any, path: Path, wanted: ColumnSpec, sheet: str | None
) -> str:
    if sheet:
        names = [page.title for page in values.worksheets if folded(page.title) == folded(sheet)]
    else:
        names = [page.title for page in values.worksheets if page.sheet_state == "visible"]
    if not names:
        hint = suggestion(sheet or "", values.sheetnames)
        raise UserError(f"{path} has no sheet {sheet!r}. {hint}")
    tops = {name: top(_rows(values[name], formulas[name], set())) for name in names}
    fitting = [name for name, rows in tops.items() if find_header(rows, wanted)]
    if len(fitting) > 1:
        raise wanted.several(fitting)
    if fitting:
        return fitting[0]
    fullest = max(tops, key=lambda name: len(tops[name]))
    if len([rows for rows in tops.values() if rows]) > 1:
        _, first_cells = tops[fullest][0]
        raise wanted.missing(first_cells)
    return fullest


def _rows(values: Any, formulas: Any, uncomputed: set[tuple[int, str]]) -> Iterator[Cells]:
    """The rows of one sheet, in which a formula gives the value that was saved with it.

    A cell with no such value, or with an error, gives what was typed, since writers take any text
    that begins with = for a formula. If it draws on its own row it really is one, and its row and
    text are added to `uncomputed`.
    """
    unescape = require("openpyxl.utils.escape", "llm").unescape  # Such as _x000D_ for a return.
    for page in (values, formulas):
        page.reset_dimensions()  # Some writers state a size that is too small.
    last = 0
    rows = zip(values.iter_rows(), formulas.iter_rows(values_only=True), strict=True)
    for number, (results, entries) in enumerate(rows, 1):
        cells = []
        for result, entry in zip(results, entries, strict=True):
            is_error = result.data_type == "e"
            has_value = not is_error and (result.value, result.data_type) != (None, "n")
            typed = getattr(entry, "text", entry)  # An array formula is an object.
            text = unescape(cell_text(result.value if has_value else typed))
            if not has_value and _is_formula_of_row(text, number):
                uncomputed.add((number, text))
            cells.append(text)
        if any(cells):
            yield from ((blank, [""]) for blank in range(last + 1, number))
            yield number, cells
            last = number


def _is_formula_of_row(text: str, number: int) -> bool:
    """Whether the text is an expression that names a cell of that row, and not words after a =."""
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'", "", text)
    has_words = re.search(r"\w\s+\w", unquoted)
    return text.startswith("=") and not has_words and str(number) in _CELL_NAME.findall(unquoted)


def _reject_formulas(stream: Stream, wanted: ColumnSpec, uncomputed: set[tuple[int, str]]) -> None:
    """Reject each row that has such a formula in a wanted column. Other columns may have them."""
    rows = list(stream.rows)
    stream.rows = iter(rows)
    for number, cells in rows:
        for key in wanted.names:
            if (number, cells.get(key)) in uncomputed:
                stream.reject(
                    number,
                    f"{wanted.source}, row {number} has the formula {cells[key][:60]} under "
                    f"{key!r}, and the file holds no value for it. Open the file in a spreadsheet "
                    "program, mend any error that the cell shows, and save it again.",
                )
