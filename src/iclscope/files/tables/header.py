"""Which row of a grid is its header, and what its columns are called if it has none."""

import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile, islice

from iclscope.errors import UserError
from iclscope.files.tables.columns import ColumnSpec, folded

HEADER_ROWS = 30  # How far down the header may be, not counting blank rows.
SAMPLE_ROWS = 1000  # How many rows show what a column holds.

Cells = tuple[int, list[str]]  # A row with its number in the file. A blank line has no cells.


def filled(cells: Sequence[str]) -> list[int]:
    """The places of the cells that hold more than spaces."""
    return [place for place, cell in enumerate(cells) if cell.strip()]


def top(rows: Iterable[Cells], count: int = HEADER_ROWS) -> list[Cells]:
    """The first rows that are not blank."""
    return list(islice((row for row in rows if filled(row[1])), count))


def by_number(wanted: ColumnSpec) -> bool:
    """Whether the columns are asked for as `column1`, `column2` and so on."""
    return all(re.fullmatch(r"column\d+", folded(name)) for name in wanted.required)


def find_header(rows: list[Cells], wanted: ColumnSpec) -> Cells | None:
    """The first of the `top` rows to name the wanted columns.

    Two such names make a header. One could be a cell of data, so the rows around it are checked.
    """
    matches = [wanted.matches(cells) for _, cells in rows]
    first = next((index for index, count in enumerate(matches) if count), None)
    sure = next((index for index, count in enumerate(matches) if count > 1), None)
    if first is None or first == sure or not _under_titles(rows[: first + 1]):
        return None if sure is None else rows[sure]
    if sure is not None and _under_titles(rows[: sure + 1]):
        raise UserError(
            f"Rows {rows[first][0]} and {rows[sure][0]} of {wanted.source} could each be its "
            "header. Remove the rows above the header, or put every column's name in it."
        )
    if _is_label(rows[first:], wanted):
        raise _doubtful(rows[first][0], wanted)
    return rows[first]


def _under_titles(rows: list[Cells]) -> bool:
    """Whether each row above the last is narrower than it, a comment, or set off by a blank row."""
    *above, (last, header) = rows
    return all(
        _width(cells) < _width(header)
        or cells[0].startswith(("# ", "sep="))
        or last - number > len(above) - index
        for index, (number, cells) in enumerate(above)
    )


def _is_label(rows: list[Cells], wanted: ColumnSpec) -> bool:
    """Whether the first row's wanted name is one of a column's few words, beside one of prose."""
    first = rows[0][1]
    whole = [cells for _, cells in rows if len(cells) == len(first)]
    labels, texts = _labels_and_texts(whole)
    place = list(map(wanted.key, first)).index(wanted.names[0])
    words = {folded(cells[place]) for cells in whole}
    prose = any(sum(" " in cells[text] for cells in whole) > 0.7 * len(whole) for text in texts)
    return prose and place in labels and len(words) > 1 and all(map(str.isalpha, words))


def _doubtful(number: int, wanted: ColumnSpec) -> UserError:
    return UserError(
        f"Row {number} of {wanted.source} says {wanted.names[0]!r}, but could be data as well as "
        "a header. If it is the header, remove any rows above it, or else rename that column. "
        f"{wanted.remedy}"
    )


def without_header(rows: Iterable[Cells], wanted: ColumnSpec) -> tuple[int, list[str]]:
    """The number of the first row of data, and a name for each of its columns."""
    sample = top(rows, SAMPLE_ROWS)
    data = sample
    if sum(len(filled(cells)) > 1 for _, cells in sample) > len(sample) / 2:
        data = list(dropwhile(lambda row: len(row[1]) == 1 or row[1][0] == "sep=", sample))
    names = [f"column{place + 1}" for place in range(len(data[0][1]) if data else 0)]
    if by_number(wanted):
        if not wanted.matches(names):
            raise wanted.missing(names)
        return data[0][0], names
    if data and set(wanted.names) == {"text", "label"}:
        labels, texts = _labels_and_texts([cells for _, cells in data])
        if len(labels) == len(texts) == 1:
            names[labels[0]] = "label"
            names[texts[0]] = "text"
            return data[0][0], names
        if labels and texts:
            longest = max(texts, key=lambda place: len(data[0][1][place]))
            raise UserError(
                f"{wanted.source} seems to have no header, and more than one column could be the "
                "text or the label. Add a header row, or choose by number, as in "
                f"--text-column {names[longest]} --label-column {names[labels[0]]}."
            )
    for number, cells in sample[:HEADER_ROWS]:
        if wanted.matches(cells):
            raise _doubtful(number, wanted)
    raise wanted.missing(max((cells for _, cells in sample[:HEADER_ROWS]), key=_width, default=[]))


def _width(cells: list[str]) -> int:
    return len(filled(cells))


def _labels_and_texts(rows: list[list[str]]) -> tuple[list[int], list[int]]:
    """The columns in which the first row has one of a few labels, and those where it has a text."""
    first = rows[0]
    rest = [cells for cells in rows if cells != first and len(cells) == len(first)]
    labels = []
    texts = []
    for place, own in enumerate(map(str.strip, first)):
        others = {folded(cells[place]) for cells in rest}
        if own and folded(own) in others and len(others) <= (len(rest) + 1) / 2:
            labels.append(place)
        elif " " in own or len(own) > 20 or not own.isascii():
            texts.append(place)
    return labels, texts
