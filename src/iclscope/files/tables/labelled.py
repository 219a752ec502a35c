"""Lines that each hold a label and a text, as the classic data sets keep them."""

import re
from collections.abc import Iterator
from itertools import islice

from iclscope.errors import UserError
from iclscope.files.tables.columns import ColumnSpec, Stream, folded
from iclscope.files.tables.records import from_records
from iclscope.files.text import TextFile

_THEN_TEXT = r"(?!\t[^\t]+\t\S)\s+(?P<text>\S.*)"  # Three cells are a TSV.
# A plain word is no label, since it could as well be the start of the text.
_FORMS = [
    re.compile(rf"\s*(?P<label>-?\d{{1,3}}){_THEN_TEXT}"),  # SST-2
    re.compile(rf"\s*(?P<label>[A-Z]+):(?P<fine>[a-z]+){_THEN_TEXT}"),  # TREC
    re.compile(rf"\s*__label__(?P<label>\S+){_THEN_TEXT}"),  # fastText
    re.compile(r"(?P<text>[^\t]*\S)@(?P<label>\w+) *"),  # Financial PhraseBank
]


def read(file: TextFile, wanted: ColumnSpec) -> Stream | None:
    """The table, if every line has one of these forms, under a header `label text` or none."""
    first = next(filter(str.strip, file))
    has_header = folded(first) in ("label text", "text@label") and "\t" not in first

    def lines() -> Iterator[tuple[int, str]]:
        filled = ((n, line.rstrip("\r\n")) for n, line in enumerate(file, 1) if line.strip())
        return islice(filled, has_header, None)

    def records(form: re.Pattern[str]) -> Iterator[tuple[int, dict[str, str]]]:
        for number, line in lines():
            if line.count("__label__") > 1:
                raise UserError(
                    f"{file.path}, line {number} has more than one label, and a prompt chooses "
                    "one. Keep one on each line, or audit each label by itself as yes or no."
                )
            if match := form.fullmatch(line):
                yield number, match.groupdict()

    form = next((f for f in _FORMS if all(f.fullmatch(line) for _, line in lines())), None)
    return from_records(lambda: records(form), wanted) if form else None
