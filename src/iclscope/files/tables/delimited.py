"""Text whose cells are parted by commas, semicolons, tabs or bars."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from iclscope.errors import UserError
from iclscope.files.tables.columns import ColumnSpec, Stream
from iclscope.files.tables.grid import from_grid
from iclscope.files.tables.header import HEADER_ROWS, Cells
from iclscope.files.text import TextFile

_ONE_COLUMN = "\ud800"  # A separator that no text holds, so that commas stay in their cell.
_SEPARATORS = "\t,;|"
_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NUMBER = re.compile(r" *[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?%? *|[-+]", re.ASCII)


def read(file: TextFile, wanted: ColumnSpec) -> Stream:
    """The table in a file, whose separator and use of quotation marks are worked out."""
    csv.field_size_limit(max(csv.field_size_limit(), file.limit))
    top = islice(filter(str.strip, file), HEADER_ROWS)
    lines = [line[:100_000].replace("\r", "") for line in top]
    separator, first = _separator(lines, wanted)
    # Spaces are a part of their cell, unless the file puts one after every separator.
    spaced = separator != "\t" and (
        _is_spaced(first, separator)
        or any(re.search(rf'[{separator}] +"\w', line) for line in lines)
    )
    notes: list[str] = []
    width = first.count(separator) + 1
    quoted_header = bool(wanted.matches(re.findall(r'"([^"]*)"', first)))
    quoted = separator in ",;|" or quoted_header or _is_quoted(file, separator, width, notes)
    stream = from_grid(partial(_parse, file, separator, quoted, spaced), wanted, separator)
    stream.notes += notes
    return stream


def _separator(lines: list[str], wanted: ColumnSpec) -> tuple[str, str]:
    """The separator, and the header's line or else a line that stands for the data."""

    def evenness(separator: str) -> tuple[int, bool, int]:
        """How many lines it splits alike, with what breaks a tie: being a tab, and their width."""
        widths = Counter(map(len, csv.reader(lines, delimiter=separator)))
        unsplit = widths.pop(1, 0)
        times, width = max(((times, width) for width, times in widths.items()), default=(0, 0))
        return times if times >= unsplit else 0, separator == "\t", width

    even = max(_SEPARATORS, key=evenness)
    if not evenness(even)[0]:
        even = _ONE_COLUMN
    for line in lines:
        present = [separator for separator in (even, *_SEPARATORS) if separator in line]
        for separator in (*present, _ONE_COLUMN):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            # One name between commas could be a word in a sentence, unless the lines bear it out.
            borne_out = line is lines[0] or evenness(separator)[0] > 0
            between_cells = borne_out and not _is_spaced(line, separator)
            trusted = between_cells or separator in (_ONE_COLUMN, even)
            names_needed = 1 if trusted else 2
            if wanted.matches(cells) >= names_needed:
                return separator, line
    return even, lines[-1]


def _is_spaced(line: str, separator: str) -> bool:
    later = [cell for cell in next(csv.reader([line], delimiter=separator))[1:] if cell]
    return bool(later) and all(cell.startswith(" ") for cell in later)


def _is_quoted(file: TextFile, separator: str, width: int, notes: list[str]) -> bool:
    """Whether quotation marks in a TSV or in one column wrap cells, or are a script's plain text.

    A spreadsheet wraps every cell that holds one, and wraps no other without a reason.
    """
    marks = Counter(
        _kind_of_marks(cell)
        for _, cells in _parse(file, separator, quoted=False)
        for cell in cells
        if '"' in cell
    )
    if marks.keys() <= {"inside"}:
        return False
    try:
        as_text = _row_widths(file, separator, quoted=False)
        as_wrapping = _row_widths(file, separator, quoted=True)
    except UserError:
        return False
    joins_lines = as_wrapping.total() < as_text.total()
    more_even = as_wrapping.total() - as_wrapping[width] < as_text.total() - as_text[width]
    wraps_all = marks["needed"] + marks["needless"] >= max(as_text[width] - 1, 2)
    suffix = file.path.suffix.lower() if width == 1 else ""
    if more_even or wraps_all or marks["doubled"] or suffix == ".csv":
        return True
    if marks.keys() == {"needed"} or (joins_lines and suffix == ".tsv"):
        notes.append(f"In {file.path}, quotation marks around a whole cell were taken off.")
        return True
    if joins_lines or not marks["inside"]:
        notes.append(f"In {file.path}, quotation marks were kept as text, and each line is a row.")
    return False


def _row_widths(file: TextFile, separator: str, quoted: bool) -> Counter[int]:
    return Counter(len(cells) for _, cells in _parse(file, separator, quoted) if cells)


def _kind_of_marks(cell: str) -> str:
    """How a cell uses quotation marks. Around it, they are "needed" if a writer had a reason."""
    if '""' in cell[1:] and (cell.startswith('"') or cell.endswith('"')):
        return "doubled"
    if wrapped := re.fullmatch(r'"([^"]*)"', cell):
        return "needed" if re.search(r"[,;\t]|^\s|\s$|^$", wrapped[1]) else "needless"
    return "opening" if cell.startswith('"') else "inside"


def _parse(file: TextFile, separator: str, quoted: bool, spaced: bool = False) -> Iterator[Cells]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        file, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    line = 1
    try:
        for number, cells in enumerate(reader, 1):
            blank = len(cells) == 1 and cells[0].isspace() and separator != _ONE_COLUMN
            yield number, [] if blank else cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file.path}, line {line} has a quotation mark that does not close at the end of its "
            'cell. Put double quotes around the whole cell, and write each one inside it as "".'
        ) from error


def to_csv(rows: Iterable[Sequence[Any]]) -> str:
    """CSV that a spreadsheet opens as it was meant: marked as UTF-8, and with no formula.

    Text that a spreadsheet would compute, such as `=SUM(A1)`, gets an apostrophe before it.
    A number with a sign, or a sign alone, does not.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow([f"'{cell}" if _is_formula(cell) else cell for cell in row])
    return f"\ufeff{buffer.getvalue()}"


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)
