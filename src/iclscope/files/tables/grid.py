"""From numbered rows of cells to a table, whatever file they came from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile, zip_longest

from iclscope.errors import UserError
from iclscope.files.tables.columns import ColumnSpec, Stream, folded
from iclscope.files.tables.header import Cells, filled, find_header, top, without_header

Grid = Callable[[], Iterable[Cells]]  # Each call starts again from the first row.


@dataclass(frozen=True)
class _Header:
    """Where a grid's data begins, and what its columns are called.

    Attributes:
        first_row: The number of the first row of data.
        cells: The header as the file has it, or blanks if it has none.
        names: The names to read the columns by.
        text: The place of the first wanted column.
    """

    first_row: int
    cells: list[str]
    names: list[str]
    text: int

    @property
    def last_named(self) -> int:
        """The place of the last column that has a name."""
        return filled(self.names)[-1]

    def rows_below(self, grid: Grid) -> Iterator[Cells]:
        """The rows of data. A blank line is one only in a file of one column."""
        for number, cells in grid():
            if number >= self.first_row and (cells or len(self.names) == 1):
                yield number, cells


@dataclass
class _Survey:
    """What one pass over the rows of data has found.

    Attributes:
        used: The places of the columns that have a name or a cell.
        rows: How many rows are not empty.
        last_row: The number of the last of those.
        overflowing: How many have cells beyond the last named column.
        spilled: How many of those have a text that seems to go on in those cells.
        first_spilled: The number of the first such row.
        repeats_header: Whether the header comes again among them.
    """

    used: set[int]
    rows: int = 0
    last_row: int = 0
    overflowing: int = 0
    spilled: int = 0
    first_spilled: int = 0
    repeats_header: bool = False

    @property
    def texts_have_spilled(self) -> bool:
        """Whether the unnamed columns hold pieces of the text, and not something of their own."""
        return 0 < self.overflowing < self.rows and self.spilled >= self.overflowing / 2


def from_grid(grid: Grid, wanted: ColumnSpec, separator: str | None = None) -> Stream:
    """The rows under the header, all of which are checked before the first is given out.

    If the cells were split at a `separator`, a row that is wider than the header was split wrongly.
    """
    stream = Stream(wanted.source)
    header = _header_of(grid, wanted, stream.notes)
    survey = _survey(grid, header, stream, is_split=bool(separator))
    stream.notes += _notes(survey, header, wanted.source)
    rejoin = survey.texts_have_spilled
    text = header.text
    places = sorted(place for place in survey.used if place <= text or not rejoin)
    padding = [""] * (places[-1] + 1 - len(header.names))
    keys = wanted.keys(header.names + padding)
    header_cells = header.cells + padding

    def by_key(cells: list[str]) -> dict[str, str]:
        if rejoin and any(cells[text + 1 :]):
            pieces = cells[text : max(filled(cells), default=text) + 1]
            cells = [*cells[:text], (separator or ",").join(pieces)]
        return {keys[place]: cells[place] if place < len(cells) else "" for place in places}

    rows = takewhile(lambda row: row[0] <= survey.last_row, header.rows_below(grid))
    stream.columns = by_key(header_cells)
    stream.rows = (
        (number, by_key(cells)) for number, cells in rows if not _repeats(cells, header_cells)
    )
    return stream


def _header_of(grid: Grid, wanted: ColumnSpec, notes: list[str]) -> _Header:
    rows = top(grid())
    if found := find_header(rows, wanted):
        number, cells = found
        if found != rows[0]:
            notes.append(f"The header of {wanted.source} is row {number}, under titles.")
        first_row = number + 1
        names = cells = [name.strip() for name in cells]
    else:
        first_row, names = without_header(grid(), wanted)
        cells = [""] * len(names)
        roles = [f"column {i} is the {n}" for i, n in enumerate(names, 1) if n in ("text", "label")]
        reading = "; ".join([f"row {first_row} is the first of its data", *roles])
        notes.append(f"{wanted.source} was read as having no header: {reading}.")
    return _Header(first_row, cells, names, list(map(wanted.key, names)).index(wanted.names[0]))


def _survey(grid: Grid, header: _Header, stream: Stream, is_split: bool) -> _Survey:
    """Go through the rows of data, and reject those that were split into too many cells."""
    survey = _Survey(used=set(filled(header.names)))
    named_width = header.last_named + 1
    for number, cells in header.rows_below(grid):
        places = filled(cells)
        width = places[-1] + 1 if places else 0
        if _repeats(cells, header.cells):
            survey.repeats_header = True
        elif places or cells == [""]:  # A lone "" was written on purpose, even as the last row.
            survey.used.update(places)
            survey.rows += 1
            survey.last_row = number
        if is_split and width > len(header.names):
            stream.reject(
                number,
                f"{stream.source}, row {number} has {width} cells, and the header has "
                f"{len(header.names)}. Put double quotes around a text that holds the separator, "
                "or name the extra column in the header.",
            )
        elif width > named_width:
            survey.overflowing += 1
            # The words after a comma begin with a space, and a cell of its own seldom does.
            if any(cell.startswith(" ") for cell in cells[header.text + 1 : width]):
                survey.spilled += 1
                survey.first_spilled = survey.first_spilled or number
    return survey


def _notes(survey: _Survey, header: _Header, source: str) -> list[str]:
    """What the user should know of the survey. Spilled texts that cannot be joined are refused."""
    notes = []
    text_is_last = header.text == header.last_named
    if survey.texts_have_spilled and not text_is_last:
        raise UserError(
            f"In {source}, the text of row {survey.first_spilled} seems to have spilled into the "
            "next cells. Put it in one cell, or if it has not, name every column in the header."
        )
    if survey.texts_have_spilled:
        notes.append(
            f"In {source}, texts that had spilled into unnamed columns were joined again, as in "
            f"row {survey.first_spilled}. If such a column is no part of the text, name it."
        )
    elif survey.overflowing and text_is_last:
        notes.append(f"In {source}, unnamed columns were not read as part of the text.")
    if survey.repeats_header:
        notes.append(f"In {source}, rows that repeat the header were left out.")
    return notes


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Whether a row is the header again, as in joined files. One name alone could be a text."""
    pairs = zip_longest(cells, header, fillvalue="")
    same = all(folded(cell[:1000]) == folded(name) for cell, name in pairs)
    return same and len(filled(header)) > 1
