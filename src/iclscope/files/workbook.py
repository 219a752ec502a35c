"""Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from iclscope.errors import UserError, suggestion
from iclscope.files.extras import require
from iclscope.files.grid import HEADER_ROWS, Cells, ColumnSpec, folded, tidy

_INFLATION = 4  # XML takes about this many times the room of the text that it holds.


def read(path: Path, wanted: ColumnSpec, sheet: str | None, limit: int) -> Iterator[Cells]:
    """The rows of the named sheet, or of the only visible one that has the wanted columns."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > _INFLATION * limit:
            raise UserError(
                f"{path} unpacks to over the limit of {_INFLATION * limit:,} bytes. "
                "Save the sheet that holds the data as CSV, or in a file of its own."
            )
        load = require("openpyxl", "llm").load_workbook
        with ExitStack() as books:
            with warnings.catch_warnings(action="ignore"):  # Of styles and other parts it skips.
                shown, typed = (
                    books.enter_context(closing(load(path, read_only=True, data_only=saved)))
                    for saved in (True, False)
                )
            grids = {
                name: tidy(enumerate(_values(shown[name], typed[name]), 1))
                for name in _sheets(shown, path, sheet)
            }
            tops = {name: list(islice(grid, HEADER_ROWS)) for name, grid in grids.items()}
            fitting = [n for n, top in tops.items() if any(wanted.matches(c) for _, c in top)]
            if len(fitting) > 1:
                raise UserError(
                    f"{path} has such a table on each of the sheets "
                    f"{', '.join(map(repr, fitting))}. "
                    "Choose one with --sheet, or save it in a file of its own."
                )
            filled = [name for name, top in tops.items() if top]
            if len(filled) > 1 and not fitting:
                raise wanted.missing(max(tops.values(), key=len)[0][1])
            for name in fitting or filled:
                yield from chain(tops[name], grids[name])
    except UserError:
        raise
    except (zipfile.BadZipFile, ParseError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not an xlsx workbook, or is damaged or has a password. "
            "Open it and save it again, as xlsx or CSV."
        ) from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def _sheets(book: Any, path: Path, sheet: str | None) -> list[str]:
    names = [
        page.title
        for page in book.worksheets
        if (folded(page.title) == folded(sheet) if sheet else page.sheet_state == "visible")
    ]
    if sheet and not names:
        raise UserError(f"{path} has no sheet {sheet!r}. {suggestion(sheet, book.sheetnames)}")
    return names


def _values(shown: Any, typed: Any) -> Iterator[list[Any]]:
    """A formula gives the value that was saved with it. With none, or an error, it is text."""
    for page in (shown, typed):
        page.reset_dimensions()  # Some writers state a size that is too small.
    rows = zip(shown.iter_rows(), typed.iter_rows(values_only=True), strict=True)
    while True:
        with warnings.catch_warnings(action="ignore"):  # Of validation rules, which it skips.
            results, entries = next(rows, (None, ()))
        if results is None:
            return
        yield [
            entry
            if cell.data_type == "e" or (cell.value, cell.data_type) == (None, "n")
            else cell.value
            for cell, entry in zip(results, entries, strict=True)
        ]
