"""A matrix of numbers, from a NumPy file or from text with a row on each line."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from jaxtyping import Float

from iclscope.errors import UserError
from iclscope.files import delimited
from iclscope.files.grid import SAMPLE_ROWS, Cells, folded
from iclscope.files.text import Note, TextFile, tell

_MAX_BYTES = 2**27
_MAX_LINES = 1_100_000  # Above a spreadsheet's.
_LARGEST = 1e30
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"[+-]?\d+", re.ASCII)
_ROW_NAMES = {"", "#", "id", "idx", "index", "level_0", "no.", "row", "rowname", "unnamed: 0"}
_TYPESET = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}", "- ")


def read_matrix(
    path: Path,
    header: bool | None = None,
    row_names: bool | None = None,
    encoding: str | None = None,
    note: Note = tell,
) -> Float[np.ndarray, "rows columns"]:
    """Titles, a header and a first column that names the rows are left out.

    `header` says whether the first row that has numbers is a header, and `row_names` whether the
    first column is no feature. Where a file could be read either way, they must be given.
    """
    if path.suffix.lower() == ".npy":
        matrix = _from_npy(path)
    else:
        file = TextFile(path, _MAX_BYTES, encoding, note, _MAX_LINES)
        matrix = _from_text(file, header, row_names, note)
    if len(bad := np.argwhere(~(abs(matrix) <= _LARGEST))):
        row, column = bad[0]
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
    lines = ["" if re.match(r"\s*#\s", line) else line.translate(_TYPESET) for line in file]
    rows = list(delimited.split(lines, str(path), _is_numbers, SAMPLE_ROWS, note, ",;\t| "))
    for _, cells in rows:
        while not cells[-1]:
            cells.pop()
    names, rows = _under_header(rows, header, path, note)
    rows = _without_words(names, rows, path, note)
    names = names[: len(rows[0][1])]
    width = len(rows[0][1])
    if row_names is None:
        row_names = width > 1 and _has_row_names(names, rows, path, note)
    if row_names and width == 1:
        raise UserError(f"{path} has one column, so none is left. Leave --row-names out.")
    for n, cells in rows:
        if len(cells) != width:
            raise UserError(
                f"{path}, line {n} has {len(cells)} values, and line {rows[0][0]} has "
                f"{width}. Give every row the same number, and remove any other lines."
            )
        for column, cell in enumerate(cells[row_names:], 1 + row_names):
            if not _NUMBER.fullmatch(cell):
                fix = ", or pass --row-names if that column names the rows" * (column == 1)
                raise UserError(
                    f"{path}, line {n}, column {column} is {cell[:40]!r}. "
                    f"Write a plain number{fix}."
                )
    numbers = [cells[row_names:] for _, cells in rows]
    commas = [cell for cells in numbers for cell in cells if "," in cell]
    if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise UserError(
            f"In {path}, the comma of {commas[0]} could mark decimals or thousands. Save the "
            "numbers with a decimal point and no other marks."
        )
    return np.array([[float(cell.replace(",", ".")) for cell in cells] for cells in numbers])


def _is_numbers(cells: list[str]) -> bool:
    filled = [text for cell in cells if (text := cell.strip())]
    return bool(filled) and all(map(_NUMBER.fullmatch, filled))


def _counts(cells: list[str], start: int) -> bool:
    return len(cells) > 1 and all(cell == str(n) for n, cell in enumerate(cells, start))


def _under_header(
    rows: list[Cells], header: bool | None, path: Path, note: Note
) -> tuple[list[str], list[Cells]]:
    """The columns' names, if they have any, and the rows of data.

    A header is told by its words, or by being the 0, 1, 2, … that pandas writes.
    """
    numeric = [i for i, (_, cells) in enumerate(rows) if any(map(_NUMBER.fullmatch, cells))]
    width = max(
        widths := Counter(len(rows[i][1]) for i in numeric), key=widths.__getitem__, default=0
    )
    # A title may hold a number too, but is neither all numbers nor as wide as the data.
    first = next((i for i in numeric if len(rows[i][1]) == width or _is_numbers(rows[i][1])), None)
    if first is not None:
        line, cells = rows[first]
        above = rows[first - 1][1] if first else []
        named = len(above) >= width and not any(map(_NUMBER.fullmatch, above))
        if header is None and not named:
            header = _is_header(line, cells, [c for _, c in rows[first + 1 :]], path, note)
        if header and not named:
            above, first = cells, first + 1
        if rows[first:]:
            return above if named or len(above) in (width, width - 1) else [], rows[first:]
    raise UserError(f"{path} has no row of numbers. Write one example on each line.")


def _is_header(line: int, cells: list[str], below: list[list[str]], path: Path, note: Note) -> bool:
    if not _NUMBER.fullmatch(cells[0]):
        places = [float(cell.replace(",", ".")) for cell in cells if _NUMBER.fullmatch(cell)]
        return places == list(range(len(cells) - 1)) and (len(places) > 1 or not cells[0])
    if not (_counts(cells, 0) and below):
        return False
    if len(cells) == len(below[0]) - 1:
        return True
    values = {cell for row in below for cell in row}
    if all(map(_WHOLE.fullmatch, values)) and values >= set(cells):
        raise UserError(
            f"{path}, line {line} counts up from 0, so it could be data or the header that pandas "
            "writes. Pass --header to leave it out, or --no-header to keep it."
        )
    note(f"{path}, line {line} was left out as a header. Pass --no-header if it is data.")
    return True


def _without_words(names: list[str], rows: list[Cells], path: Path, note: Note) -> list[Cells]:
    """Named columns at the right that hold remarks, and no number, are no features."""
    kept = max(
        max((place for place, cell in enumerate(cells, 1) if _NUMBER.fullmatch(cell)), default=1)
        for _, cells in rows
    )
    if len(names) <= kept:
        return rows
    note(f"In {path}, {', '.join(map(repr, names[kept:]))} held no number and was left out.")
    return [(line, cells[:kept]) for line, cells in rows]


def _has_row_names(names: list[str], rows: list[Cells], path: Path, note: Note) -> bool:
    """R and pandas give their column no name, or one such as `id`, and as a rule count in it."""
    column = [cells[0] for _, cells in rows]
    counted = _counts(column, 0) or _counts(column, 1)
    if len(names) == len(rows[0][1]):
        if not names[0]:
            return True
        named = folded(names[0]) in _ROW_NAMES or _counts(names[1:], 0)
    else:  # A header with a name too few, unless it is a title that happens to have that length.
        labels = len(set(column)) == len(column) and not any(map(_NUMBER.fullmatch, column))
        named = bool(names) and (_counts(names, 0) or (len(names) > 1 and (counted or labels)))
        if counted and not named and len(column) > 2:
            raise UserError(
                f"The first column of {path} counts up from {column[0]}, so it could number the "
                "rows or be a feature. Pass --row-names to leave it out, or --no-row-names to "
                "keep it."
            )
    if named:
        note(f"The first column of {path} was left out. Pass --no-row-names if it is a feature.")
    elif counted and names:
        note(f"The first column of {path} is a feature. Pass --row-names if it numbers the rows.")
    return named
