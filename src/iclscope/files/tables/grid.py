"""From numbered rows of cells to a table, whatever file they came from."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile, zip_longest

from iclscope.errors import UserError
from iclscope.files.tables.columns import ColumnSpec, Stream, folded
from iclscope.files.tables.header import Cells, filled, find_header, top, without_header

Grid = Callable[[], Iterable[Cells]]  # Each call starts again from the first row.


def from_grid(grid: Grid, wanted: ColumnSpec, separator: str | None = None) -> Stream:
    """The rows under the header, all of which are checked before the first is given out.

    If the cells were split at a `separator`, a row that is wider than the header was split wrongly.
    """
    stream = Stream(wanted.source)
    start, header, names = _layout(grid, wanted, stream.notes)
    named = filled(names)
    text = list(map(wanted.key, names)).index(wanted.names[0])

    def rows() -> Iterator[Cells]:
        # In one column, an empty cell is saved as a blank line.
        return (row for row in grid() if row[0] >= start and (row[1] or len(names) == 1))

    used, repeats = set(named), False
    end = count = overflowing = spilled = spilled_row = 0
    for number, cells in rows():
        places = filled(cells)
        width = places[-1] + 1 if places else 0
        if _repeats(cells, header):
            repeats = True
        elif places or cells == [""]:  # A lone "" was written on purpose, even as the last row.
            used.update(places)
            end, count = number, count + 1
        if separator and width > len(names):
            stream.reject(
                number,
                f"{wanted.source}, row {number} has {width} cells, and the header has "
                f"{len(names)}. Put double quotes around a text that holds the separator, or "
                "name the extra column in the header.",
            )
        elif width > named[-1] + 1:
            overflowing += 1
            # The words after a comma begin with a space, and a cell of its own seldom does.
            if any(cell.startswith(" ") for cell in cells[text + 1 : width]):
                spilled, spilled_row = spilled + 1, spilled_row or number

    rejoin = 0 < overflowing < count and spilled >= overflowing / 2
    if rejoin and text != named[-1]:
        raise UserError(
            f"In {wanted.source}, the text of row {spilled_row} seems to have spilled into the "
            "next cells. Put it in one cell, or if it has not, name every column in the header."
        )
    if rejoin:
        used = {place for place in used if place <= text}
        stream.notes.append(
            f"In {wanted.source}, texts that had spilled into unnamed columns were joined again, "
            f"as in row {spilled_row}. If such a column is no part of the text, name it."
        )
    elif overflowing and text == named[-1]:
        stream.notes.append(
            f"In {wanted.source}, unnamed columns were not read as part of the text."
        )
    if repeats:
        stream.notes.append(f"In {wanted.source}, rows that repeat the header were left out.")

    padding = [""] * (max(used) + 1 - len(names))
    header, keys = header + padding, wanted.keys(names + padding)
    places = sorted(used)

    def by_key(cells: list[str]) -> dict[str, str]:
        if rejoin and any(cells[text + 1 :]):
            pieces = cells[text : max(filled(cells), default=text) + 1]
            cells = [*cells[:text], (separator or ",").join(pieces)]
        return {keys[place]: cells[place] if place < len(cells) else "" for place in places}

    stream.columns = by_key(header)
    stream.rows = (
        (number, by_key(cells))
        for number, cells in takewhile(lambda row: row[0] <= end, rows())
        if not _repeats(cells, header)
    )
    return stream


def _layout(grid: Grid, wanted: ColumnSpec, notes: list[str]) -> tuple[int, list[str], list[str]]:
    """The number of the first row of data, the header, and the names to read the columns by."""
    rows = top(grid())
    if found := find_header(rows, wanted):
        if found != rows[0]:
            notes.append(f"The header of {wanted.source} is row {found[0]}, under titles.")
        header = [name.strip() for name in found[1]]
        return found[0] + 1, header, header
    start, names = without_header(grid(), wanted)
    roles = [f"column {i} is the {n}" for i, n in enumerate(names, 1) if n in ("text", "label")]
    reading = "; ".join([f"row {start} is the first of its data", *roles])
    notes.append(f"{wanted.source} was read as having no header: {reading}.")
    return start, [""] * len(names), names


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Whether a row is the header again, as in joined files. One name alone could be a text."""
    pairs = zip_longest(cells, header, fillvalue="")
    same = all(folded(cell[:1000]) == folded(name) for cell, name in pairs)
    return same and len(filled(header)) > 1
