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
from iclscope.files.grid import HEADER_ROWS, Grid, Table, Wanted, folded, from_grid, tidy

_INFLATION = 4  # XML takes about this many times the room of the text that it holds.


def read(path: Path, wanted: Wanted, sheet: str | None, limit: int) -> Table:
    """The table on the named sheet, or on the only visible one that has the wanted columns."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > _INFLATION * limit:
            raise UserError(
                f"{path} unpacks to over the limit of {_INFLATION * limit:,} bytes. "
                "Save the sheet that holds the data in a file of its own."
            )
        with warnings.catch_warnings(action="ignore"):  # Of styles and other parts it skips.
            grids = _grids(path, sheet)
    except UserError:
        raise
    except (zipfile.BadZipFile, ParseError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not an xlsx workbook, or is damaged or has a password. "
            "Open it and save it again, as xlsx or CSV."
        ) from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    fitting = [
        name
        for name, grid in grids.items()
        if any(wanted.matches(cells) for _, cells in grid[:HEADER_ROWS])
    ]
    if len(fitting) > 1:
        raise UserError(
            f"{path} has such a table on each of the sheets {', '.join(map(repr, fitting))}. "
            "Choose one with --sheet, or save it in a file of its own."
        )
    grid = grids[fitting[0]] if fitting else max(grids.values(), key=len, default=[])
    width = max((len(cells) for _, cells in grid), default=0)
    return from_grid([(n, cells + [""] * (width - len(cells))) for n, cells in grid], wanted)


def _grids(path: Path, sheet: str | None) -> dict[str, Grid]:
    load = require("openpyxl", "llm").load_workbook
    with (
        closing(load(path, read_only=True, data_only=True)) as shown,
        closing(load(path, read_only=True)) as typed,
    ):
        names = [
            page.title
            for page in shown.worksheets
            if (folded(page.title) == folded(sheet) if sheet else page.sheet_state == "visible")
        ]
        if sheet and not names:
            raise UserError(f"{path} has no sheet {sheet!r}. {suggestion(sheet, shown.sheetnames)}")
        return {
            name: tidy(enumerate(_values(shown[name], typed[name]), 1), str(path)) for name in names
        }


def _values(shown: Any, typed: Any) -> Iterator[list[Any]]:
    """A formula gives the value that was saved with it. With none, or an error, it is text."""
    for page in (shown, typed):
        page.reset_dimensions()  # Some writers state a size that is too small.
    for results, entries in zip(shown.iter_rows(), typed.iter_rows(values_only=True), strict=True):
        yield [
            entry
            if cell.data_type == "e" or (cell.value, cell.data_type) == (None, "n")
            else cell.value
            for cell, entry in zip(results, entries, strict=True)
        ]
