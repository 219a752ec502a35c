"""The user's rows with our columns beside them, as `audit` and `predict` both write them."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from iclscope.files.tables import to_csv, unused

CellValue = str | int | float | bool | list[str] | None
TableRow = dict[str, CellValue]  # The columns depend on the user's own, and on the labels.

_AT_ONCE = 200


def probability_columns(labels: Sequence[str]) -> list[str]:
    return [f"p({label})" for label in labels]


def unlisted(labels: Sequence[str], exact: Sequence[bool]) -> list[str] | None:
    """Return the labels whose probability rests on an upper bound, or None if there are none."""
    if all(exact):
        return None
    return [label for label, is_exact in zip(labels, exact, strict=True) if not is_exact]


def renamed(cells: Mapping[str, str], taken: Collection[str]) -> dict[str, str]:
    """Return the user's own cells, each under its own name unless one of our columns has that."""
    return {
        unused(f"input_{name}", {*taken, *cells}) if name in taken else name: cell
        for name, cell in cells.items()
    }


def csv_text(rows: Iterable[TableRow]) -> Iterator[str]:
    """Yield the header and then a few lines at a time, of rows that all have the same keys."""
    remaining = iter(rows)
    has_header = False
    while batch := list(islice(remaining, _AT_ONCE)):
        if not has_header:
            yield to_csv([list(batch[0])])
            has_header = True
        yield to_csv(list(map(_written, row.values())) for row in batch).removeprefix("\ufeff")


def _written(value: CellValue) -> CellValue:
    """A number to six figures, which is all that a model's arithmetic has, and a list as JSON."""
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
