"""A matrix of numbers, from a NumPy file or from text with a row on each line."""

import csv
import re
from collections import Counter
from itertools import takewhile
from pathlib import Path

import numpy as np
from jaxtyping import Float

from iclscope.errors import UserError
from iclscope.files.tables.columns import folded
from iclscope.files.tables.header import SAMPLE_ROWS, Cells
from iclscope.files.text import Note, TextFile, tell

_MAX_BYTES = 2**27
_MAX_LINES = 1_100_000  # Above a spreadsheet's.
_LARGEST = 1e30
_NUMBER = re.compile(r"[+-]?(\d+\.?|\d*[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_ROW_NAMES = {"", "#", "id", "idx", "index", "level_0", "no.", "row", "rowname", "unnamed: 0"}
_TYPESET = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}\r", "-  ")


def read_matrix(
    path: Path,
    header: bool | None = None,
    row_names: bool | None = None,
    encoding: str | None = None,
    note: Note = tell,
) -> Float[np.ndarray, "rows columns"]:
    """The numbers of a file, without its titles, its header or a first column of row names.

    `header` says whether the first row that has numbers is a header, and `row_names` whether the
    first column is no feature. Where a file could be read either way, they must be given.
    """
    if path.suffix.lower() == ".npy":
        matrix = _from_npy(path)
    else:
        file = TextFile(path, _MAX_BYTES, encoding, note, _MAX_LINES)
        matrix = _from_text(file, header, row_names, note)
    out_of_range = np.argwhere(~(abs(matrix) <= _LARGEST))
    if len(out_of_range):
        row, column = out_of_range[0]
        raise UserError(
            f"{path} has {matrix[row, column]} in row {row + 1} of its numbers, column "
            f"{column + 1}. Replace it with a finite number of at most {_LARGEST:g}."
        )
    return matrix


def _from_npy(path: Path) -> np.ndarray:
    try:
        stored = np.lib.format.open_memmap(path, mode="r")  # Refuses pickled objects.
    except ValueError as error:
        raise UserError(f"{path} is not an array of numbers. Save one with numpy.save.") from error
    if (
        stored.ndim != 2
        or stored.dtype.kind not in "biuf"
        or not 0 < stored.size <= _MAX_BYTES // 8
    ):
        raise UserError(
            f"{path} holds {stored.dtype} of shape {stored.shape}. Save a matrix of real numbers, "
            f"with at most {_MAX_BYTES // 8:,} entries."
        )
    return np.array(stored, dtype=float)


def _from_text(
    file: TextFile, header: bool | None, row_names: bool | None, note: Note
) -> np.ndarray:
    path = file.path
    rows = _split(file)
    widths = Counter(filter(None, (_width(cells) for _, cells in reversed(rows))))
    width = max(widths, key=widths.__getitem__, default=0)
    titles = list(takewhile(lambda row: _is_title(row[1], width), rows))
    rows = rows[len(titles) :]
    names = titles[-1][1] if titles else []
    is_named = len(names) >= width and not _width(names)
    if rows and not is_named:
        has_header = _is_header(rows, path, note) if header is None else header
        if has_header:
            _, names = rows.pop(0)
    if not rows:
        raise UserError(f"{path} has no row of numbers. Write one example on each line.")
    kept = max(widths)
    if is_named and len(names) > kept:
        note(f"In {path}, {', '.join(map(repr, names[kept:]))} held no number and was left out.")
        names = names[:kept]
        rows = [(line, cells[:kept]) for line, cells in rows]
    if row_names is None:
        row_names = width > 1 and _has_row_names(names, rows, path, note)
    if row_names and width == 1:
        raise UserError(f"{path} has one column, so none is left. Leave --row-names out.")
    return _numbers(rows, 1 if row_names else 0, path)


def _split(file: TextFile) -> list[Cells]:
    """The lines that are neither blank nor comments, split so as to give the most numbers."""
    lines = ["" if re.match(r"\s*#\s", line) else line.translate(_TYPESET) for line in file]

    def cells(line: str, separator: str) -> list[str]:
        reader = csv.reader(
            [line.rstrip(f"{separator} \t\n")], delimiter=separator, skipinitialspace=True
        )
        return [cell.strip() for cell in next(reader)]

    def merit(separator: str) -> int:
        rows = [list(map(_is_number, cells(line, separator))) for line in lines[:SAMPLE_ROWS]]
        numbers = sum(are_numbers.count(True) for are_numbers in rows)
        rows_with_text = [are_numbers for are_numbers in rows if not all(are_numbers)]
        return numbers - len(rows_with_text)

    csv.field_size_limit(max(csv.field_size_limit(), file.limit))
    separator = max("\t;|, ", key=merit)
    rows = ((number, cells(line, separator)) for number, line in enumerate(lines, 1))
    return [(number, row) for number, row in rows if any(row)]


def _numbers(rows: list[Cells], skipped: int, path: Path) -> np.ndarray:
    """The matrix in all but the first `skipped` columns."""
    first, first_cells = rows[0]
    width = len(first_cells)
    for line, cells in rows:
        if len(cells) != width:
            raise UserError(
                f"{path}, line {line} has {len(cells)} values, and line {first} has {width}. "
                "Give every row the same number, and remove any other lines."
            )
        for column, cell in enumerate(cells[skipped:], skipped + 1):
            if not _is_number(cell):
                fix = ", or pass --row-names if that column names the rows" if column == 1 else ""
                raise UserError(
                    f"{path}, line {line}, column {column} is {cell[:40]!r}. "
                    f"Write a plain number{fix}."
                )
    commas = [cell for _, cells in rows for cell in cells[skipped:] if "," in cell]
    if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise UserError(
            f"In {path}, the comma of {commas[0]} could mark decimals or thousands. Save the "
            "numbers with a decimal point and no other marks."
        )
    return np.loadtxt((" ".join(cells[skipped:]).replace(",", ".") for _, cells in rows), ndmin=2)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _width(cells: list[str]) -> int:
    """How many cells there are up to the last number."""
    return next((n for n in range(len(cells), 0, -1) if _is_number(cells[n - 1])), 0)


def _is_title(cells: list[str], width: int) -> bool:
    """Whether a line is a title. One may hold a number, but not be like a row of the data."""
    if not _width(cells):
        return True
    has_remarks = _width(cells) == width and all(map(_is_number, cells[1:width]))
    return not (len(cells) == width or has_remarks or all(map(_is_number, cells)))


def _counts(cells: list[str], start: int) -> bool:
    """Whether the cells count up by one from `start`."""
    return len(cells) > 1 and all(cell == str(n) for n, cell in enumerate(cells, start))


def _is_header(rows: list[Cells], path: Path, note: Note) -> bool:
    """Whether the first row is the 0, 1, 2, … that pandas writes for columns with no names."""
    (line, cells), *below = rows
    if not _is_number(cells[0]):
        return cells == ["", "0"] or _counts(cells[1:], 0)
    if not (below and _counts(cells, 0)):
        return False
    values = {cell for _, row in below for cell in row}
    whole = all(value.lstrip("+-").isdigit() for value in values)
    if whole and values >= set(cells) and len(cells) == len(below[0][1]):
        raise UserError(
            f"{path}, line {line} counts up from 0, so it could be data or the header that pandas "
            "writes. Pass --header to leave it out, or --no-header to keep it."
        )
    note(f"{path}, line {line} was left out as a header. Pass --no-header if it is data.")
    return True


def _has_row_names(names: list[str], rows: list[Cells], path: Path, note: Note) -> bool:
    """Whether the first column only names the rows.

    R and pandas give such a column no name, or one such as `id`, and as a rule count in it.
    """
    column = [cells[0] for _, cells in rows]
    counted = _counts(column, 0) or _counts(column, 1)
    unnamed = len(rows[0][1]) - len(names)
    if unnamed == 0:
        found = folded(names[0]) in _ROW_NAMES or _counts(names[1:], 0)
    else:  # A header with a name too few, unless it is a title that happens to have that length.
        labels = len(set(column)) == len(column) and not _width(column)
        found = unnamed == 1 and len(names) > 1 and (counted or labels or _counts(names, 0))
        if counted and not found and len(column) > 2:
            raise UserError(
                f"The first column of {path} counts up from {column[0]}, so it could number the "
                "rows or be a feature. Pass --row-names to leave it out, or --no-row-names to "
                "keep it."
            )
    if found:
        note(f"The first column of {path} was left out. Pass --no-row-names if it is a feature.")
    elif counted and not unnamed:
        note(f"The first column of {path} is a feature. Pass --row-names if it numbers the rows.")
    return found
