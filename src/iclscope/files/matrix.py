"""A matrix of numbers, from a NumPy file or from text with a row on each line."""

import csv
import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from iclscope.errors import UserError
from iclscope.files.text import read_lined_text

_MAX_BYTES = 2**27
_MAX_LINES = 1_100_000  # Above a spreadsheet's.
_LARGEST = 1e30
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


def read_matrix(path: Path) -> Float[np.ndarray, "rows columns"]:
    """Titles and headers above the numbers are skipped, as is the index that pandas writes."""
    matrix = _from_npy(path) if path.suffix.lower() == ".npy" else _from_text(path)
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


def _from_text(path: Path) -> np.ndarray:
    text = read_lined_text(path, _MAX_BYTES, _MAX_LINES)
    lines = text.replace("\N{MINUS SIGN}", "-").splitlines()
    filled = [(n, line) for n, line in enumerate(lines, 1) if line.strip().strip(',;"\t ')]
    sample = filled[len(filled) // 2][1] if filled else ""
    delimiter = next((mark for mark in ";\t," if mark in sample), None)
    rows = [(n, _cells(line, delimiter)) for n, line in filled]
    # A header is told by its words, or by being the 0, 1, 2, … that pandas writes.
    first = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if first is None:
        raise UserError(f"{path} has no row of numbers. Write one example on each line.")
    header, rows = rows[first - 1][1] if first else ["?"], rows[first:]
    for n, cells in rows:
        if len(cells) != len(rows[0][1]):
            raise UserError(
                f"{path}, line {n} has {len(cells)} values, and line {rows[0][0]} has "
                f"{len(rows[0][1])}. Give every row the same number, and remove any other lines."
            )
        for column, cell in enumerate(cells, 1):
            if not _NUMBER.fullmatch(cell):
                raise UserError(
                    f"{path}, line {n}, column {column} is {cell[:40]!r}. Write a plain number."
                )
    commas = [cell for _, cells in rows for cell in cells if "," in cell]
    if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise UserError(
            f"In {path}, the comma of {commas[0]} could mark decimals or thousands. Save the "
            "numbers with a decimal point and no other marks."
        )
    matrix = np.array([[float(cell.replace(",", ".")) for cell in cells] for _, cells in rows])
    return matrix[:, 1:] if header[0] == "" and matrix.shape[1] > 1 else matrix


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [cell.strip('"') for cell in line.split()]
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
    except csv.Error:  # A field past the module's limit, which is no number.
        return [line]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells


def _is_data(cells: list[str]) -> bool:
    named = cells[1:] if cells[0] == "" else cells
    if len(named) > 1 and named == [str(index) for index in range(len(named))]:
        return False
    return any(_NUMBER.fullmatch(cell) for cell in cells)
