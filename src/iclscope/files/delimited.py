"""Text whose cells are parted by commas, semicolons, tabs, bars or spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from iclscope.errors import UserError
from iclscope.files.grid import Cells
from iclscope.files.text import Note

_NONE = "\0"  # The delimiter of one column, whose commas belong to its text.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@]|[\t\r]")
_WRAPPED = re.compile(r'"((?:[^"]|"")*+)"')


def split(
    lines: Iterable[str],
    source: str,
    fit: Callable[[list[str]], int],
    depth: int,
    note: Note,
    delimiters: str = ",;\t|",
) -> Iterator[Cells]:
    """The rows that are not blank. `lines` is gone through more than once.

    The delimiter is the one under which one of the first `depth` rows has the highest `fit`. If
    none fits, it is the one under which most of them have the same number of cells.
    """
    top = [line[:10_000] for line in islice(filter(str.strip, lines), depth)]

    def merit(delimiter: str) -> tuple[int, int, int]:
        rows = [next(csv.reader([ln], delimiter=delimiter, skipinitialspace=True)) for ln in top]
        best, width = max(((fit(row), len(row)) for row in rows), default=(0, 0))
        if best:
            return best, 0, width
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return (0, *max(((times, width) for width, times in widths.items()), default=(0, 1)))

    (_, _, width), delimiter = max(((merit(d), d) for d in delimiters), key=lambda pair: pair[0])
    if width == 1:
        delimiter = _NONE
    quoted = delimiter not in ("\t", _NONE) or _is_quoted(lines, source, delimiter, width, note)
    return _parse(lines, source, delimiter, quoted)


def _is_quoted(lines: Iterable[str], source: str, delimiter: str, width: int, note: Note) -> bool:
    """Whether quotation marks wrap cells, as a spreadsheet writes them, or are a script's text.

    A spreadsheet wraps every cell that holds one, and wraps no other without a reason.
    """
    stray = doubled = needless = needed = begun = False
    whole, rows, wrapped = True, 0, Counter[int]()
    for _, cells in _parse(lines, source, delimiter, quoted=False):
        begun = begun or len(cells) == width
        whole &= len(cells) == width or not begun
        rows += begun
        for place, cell in enumerate(cells):
            if '"' not in cell:
                continue
            if inside := _WRAPPED.fullmatch(cell):
                wrapped[place] += 1
                doubled |= '""' in inside[1]
                reason = inside[1] != inside[1].strip() or bool(re.search("[,;]|^$", inside[1]))
                needed, needless = needed or reason, needless or not reason
            else:
                stray = True
                doubled |= '""' in cell.removeprefix('"')
    if not (stray or wrapped):
        return False
    try:
        joined = rows > sum(1 for _ in _parse(lines, source, delimiter, quoted=True))
    except UserError:
        return False
    is_csv = delimiter == _NONE and source.lower().endswith(".csv")
    if is_csv or not whole:
        return True
    if joined and width > 1:
        return False
    if doubled or max(wrapped.values(), default=0) >= max(rows - 1, 2):
        return True
    if needed and not (needless or stray):
        note(f"In {source}, quotation marks around a whole cell were taken off.")
        return True
    if joined or not stray:
        note(f"In {source}, quotation marks were kept as text, and each line is a row.")
    return False


def _parse(lines: Iterable[str], source: str, delimiter: str, quoted: bool) -> Iterator[Cells]:
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for number, row in enumerate(reader, 1):
            if any(cells := [cell.strip() for cell in row]):
                yield number, cells
            line = reader.line_num + 1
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
