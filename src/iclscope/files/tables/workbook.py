"""Excel workbooks."""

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


def read(path: Path, wanted: ColumnSpec, sheet: str | None, limit: int) -> Stream:
    """The named sheet, or the only visible one that has the wanted columns."""
    load = require("openpyxl", "llm").load_workbook
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _INFLATION * limit:
                raise UserError(
                    f"{path} unpacks to over the limit of {_INFLATION * limit:,} bytes. "
                    "Save the sheet that holds the data as CSV, or in a file of its own."
                )
        with (
            warnings.catch_warnings(action="ignore"),  # Of styles and other parts that it skips.
            closing(load(path, read_only=True, data_only=True)) as shown,
            closing(load(path, read_only=True)) as typed,
        ):
            tops = {name: top(_rows(shown[name], typed[name])) for name in _sheets(shown, sheet)}
            if not tops:
                hint = suggestion(sheet or "", shown.sheetnames)
                raise UserError(f"{path} has no sheet {sheet!r}. {hint}")
            fitting = [name for name, rows in tops.items() if find_header(rows, wanted)]
            if len(fitting) > 1:
                raise wanted.several(fitting)
            fullest = max(tops, key=lambda name: len(tops[name]))
            if not fitting and sum(map(bool, tops.values())) > 1:
                raise wanted.missing(tops[fullest][0][1])
            name = fitting[0] if fitting else fullest
            grid = list(_rows(shown[name], typed[name]))
    except UserError:
        raise
    except (zipfile.BadZipFile, ParseError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not an xlsx workbook, or is damaged or has a password. "
            "Open it and save it again, as xlsx or CSV."
        ) from error
    return from_grid(lambda: grid, wanted)


def _sheets(book: Any, sheet: str | None) -> list[str]:
    if sheet:
        return [page.title for page in book.worksheets if folded(page.title) == folded(sheet)]
    return [page.title for page in book.worksheets if page.sheet_state == "visible"]


def _rows(shown: Any, typed: Any) -> Iterator[Cells]:
    """A formula gives the value that was saved with it. With none, or an error, it is text."""
    unescape = require("openpyxl.utils.escape", "llm").unescape  # Such as _x000D_ for a return.
    for page in (shown, typed):
        page.reset_dimensions()  # Some writers state a size that is too small.
    last = 0
    rows = zip(shown.iter_rows(), typed.iter_rows(values_only=True), strict=True)
    for number, (results, entries) in enumerate(rows, 1):
        cells = []
        for result, entry in zip(results, entries, strict=True):
            no_value = result.data_type == "e" or (result.value, result.data_type) == (None, "n")
            cells.append(unescape(cell_text(entry if no_value else result.value)))
        if any(cells):
            yield from ((blank, [""]) for blank in range(last + 1, number))
            yield number, cells
            last = number
