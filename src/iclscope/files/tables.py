"""Tables as people keep them: CSV, TSV, JSON Lines, xlsx, or a label and a text on each line."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files import delimited, workbook
from iclscope.files.grid import Table, Wanted, from_grid, from_mappings
from iclscope.files.json_file import json_records
from iclscope.files.text import read_lined_text

MAX_BYTES = 50_000_000
_MAX_LINES = 2_500_000  # Cells can span lines, and a spreadsheet can save a million blank rows.

_WORKBOOKS = (".xlsx", ".xlsm")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".arrow", ".pkl", ".zip", ".gz")
_FENCED = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)  # As pasted from Markdown.
# The forms of SST-2, TREC and fastText. A plain word could as well be the start of the text.
_LABELLED_LINES = [
    re.compile(rf"\s*{label}\s+(?P<text>\S.*)")
    for label in (
        r"(?P<label>-?\d{1,3})",
        r"(?P<label>[A-Z]+):(?P<fine>[a-z]+)",
        r"__label__(?P<label>\S+)",
    )
]


def read_table(path: Path, wanted: Wanted, sheet: str | None = None) -> Table:
    """The rows under the header that names the wanted columns, in any case or spacing."""
    suffix = path.suffix.lower()
    if suffix in _UNREAD:
        raise UserError(f"{path}: {suffix} files are not read. Save it as CSV or xlsx.")
    if suffix in _WORKBOOKS:
        return workbook.read(path, wanted, sheet, MAX_BYTES)
    text = re.sub(r"\r+\n?", "\n", read_lined_text(path, MAX_BYTES, _MAX_LINES))
    if fenced := _FENCED.fullmatch(text):
        text = "".join(fenced.groups())
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise UserError(f"{path} is empty. Check that it was saved.")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\[?\s*\{\s*"', text):
        return _from_records(list(json_records(text, path, lower_keys=False)), wanted)
    for form in _LABELLED_LINES if suffix != ".csv" else ():
        if all(form.fullmatch(line) for _, line in lines):
            matches = ((number, form.fullmatch(line)) for number, line in lines)
            return _from_records([(n, match.groupdict()) for n, match in matches if match], wanted)
    return from_grid(delimited.split(text, wanted), wanted)


def table_of(records: Iterable[Mapping[str, Any]], wanted: Wanted) -> Table:
    """The same for dictionaries, or a pandas data frame. Rows are numbered from 1."""
    frame: Any = records
    if "pandas" in sys.modules and isinstance(frame, sys.modules["pandas"].DataFrame):
        records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return _from_records(list(enumerate(records, 1)), wanted)


def _from_records(records: Sequence[tuple[int, Any]], wanted: Wanted) -> Table:
    for number, record in records:
        if not isinstance(record, Mapping):
            raise UserError(
                f"{wanted.source}, row {number} is a {type(record).__name__}, with no named "
                'fields. Give each row as an object, such as {"text": "Fine.", "label": "good"}.'
            )
    return from_mappings(records, wanted)
