"""Text whose cells are parted by commas, semicolons, tabs or bars."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from iclscope.errors import UserError
from iclscope.files.grid import HEADER_ROWS, Grid, Wanted, tidy

_DELIMITERS = ",;\t|"
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@]|[\t\r]")


def split(text: str, wanted: Wanted) -> Grid:
    """The delimiter is the one under which some row names the wanted columns."""
    top = [line[:10_000] for line in islice(filter(str.strip, io.StringIO(text)), HEADER_ROWS)]

    def header(delimiter: str) -> tuple[int, int]:
        rows = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in top
        )
        widths = [(wanted.matches(row), len(row)) for row in rows]
        return max(widths) if any(matches for matches, _ in widths) else widths[0]

    delimiter = max(_DELIMITERS, key=header)
    matches, width = header(delimiter)
    if not matches:  # Enough for the message that says which columns there are.
        return tidy(enumerate((line.split(delimiter) for line in top[:1]), 1), wanted.source)
    if width == 1:  # One column needs no delimiter, so its commas belong to the text.
        delimiter = "\0"
    if delimiter not in "\t\0":
        return _parse(text, delimiter, csv.QUOTE_MINIMAL, wanted.source)
    # Spreadsheets quote such files and scripts do not, so a quotation mark may be plain text.
    bare = _parse(text, delimiter, csv.QUOTE_NONE, wanted.source)
    try:
        quoted = _parse(text, delimiter, csv.QUOTE_MINIMAL, wanted.source)
    except UserError:
        return bare
    start = next(number for number, cells in quoted if wanted.matches(cells))
    whole = width > 1 and all(len(cells) == width for number, cells in bare if number >= start)
    return bare if whole and len(quoted) < len(bare) else quoted


def _parse(text: str, delimiter: str, quoting: Any, source: str) -> Grid:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = 1

    def rows() -> Iterator[tuple[int, list[str]]]:
        nonlocal line
        for row in enumerate(reader, 1):
            yield row
            line = reader.line_num + 1

    try:
        return tidy(rows(), source)
    except csv.Error as error:
        raise UserError(
            f"{source}, line {line} has a quotation mark that does not close at the end of its "
            f"cell, or a cell of over {csv.field_size_limit():,} characters. Put double quotes "
            'around the whole cell, and write each one inside it as "".'
        ) from error


def to_csv(rows: Iterable[Sequence[Any]]) -> str:
    """CSV that a spreadsheet opens as it was meant: marked as UTF-8, and with no formula.

    Text that a spreadsheet would compute, such as `=SUM(A1)`, gets an apostrophe before it.
    """
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return f"\ufeff{buffer.getvalue()}"
