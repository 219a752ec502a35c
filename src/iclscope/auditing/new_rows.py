"""The rows that `predict` labels: read once, from a file of any size or a pipe, and kept aside."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from iclscope.auditing.data import prompt_fields, wanted_of
from iclscope.auditing.labels import resolve
from iclscope.auditing.predictor import Predictor
from iclscope.errors import UserError
from iclscope.files.tables import Source, stream_table
from iclscope.identity import fingerprint
from iclscope.llm.interface import UNREADABLE

NO_TEXT = "no text"

_UNKNOWN = ""  # In the place of a label that the audit did not have.
_REMEDY = "Put a header row above the data, or name it with --text-column or --label-column."


class Spool:
    """A list of JSON values in a temporary file. It is filled first, and then read in order."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115

    def append(self, value: Any) -> None:
        self._file.write(json.dumps(value) + "\n")

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return map(json.loads, self._file)

    def close(self) -> None:
        self._file.close()


class NewRow(NamedTuple):
    """A row's cells, its texts for the template, any true label, and any reason not to score it."""

    cells: dict[str, str]
    fields: dict[str, str]
    label: str | None
    unscored: str | None


class NewRows:
    """All the rows of `data`. Any fault in it shows at once, before a row is paid for.

    Attributes:
        source: The data's name.
        columns: The name of each column in the data, by its key in `NewRow.cells`.
        readable: How many rows have a text to score.
        fingerprint: Of all the cells.
        notes: What the user should know of how the rows were read.
    """

    def __init__(
        self,
        data: Source,
        predictor: Predictor,
        text_column: str | None,
        label_column: str | None,
        sheet: str | None,
        encoding: str | None,
    ) -> None:
        columns = dict(predictor.record["columns"])
        if text_column is not None and "text" in columns:
            columns["text"] = text_column
        label = label_column or predictor.record["label_column"]
        wanted = wanted_of(data, "data", list(columns.values()), label, label_column is None)
        stream = stream_table(data, replace(wanted, remedy=_REMEDY), sheet, encoding)
        self.source, self.columns = stream.source, stream.columns
        self.readable, self.fingerprint = 0, fingerprint(stream.columns)

        self._rows = Spool()
        meaning = lru_cache(1000)(partial(_label_meant, predictor))
        unknown, first_unknown = 0, ""
        for number, cells in stream.rows:
            fields = prompt_fields(cells, columns)
            if number in stream.rejected:
                row = NewRow(cells, fields, None, UNREADABLE)
            else:
                truth = meaning(cells.get(label, "").strip())
                row = NewRow(cells, fields, truth, None if any(fields.values()) else NO_TEXT)
            if row.label == _UNKNOWN:
                unknown += 1
                first_unknown = first_unknown or f"{cells[label][:60]!r} in row {number}"
            self._rows.append(row)
            self.readable += not row.unscored
            self.fingerprint = fingerprint(self.fingerprint, *cells.values())

        self.notes = list(stream.notes)
        if stream.rejected:
            why = next(iter(stream.rejected.values()))
            self.notes.append(f"Rows left unanswered as unreadable: {len(stream.rejected)}. {why}")
        if unknown:
            self.notes.append(
                "Rows with a label that the audit did not have count as wrong: "
                f"{unknown:,}, such as {first_unknown}."
            )

    def __iter__(self) -> Iterator[NewRow]:
        return (NewRow(*values) for values in self._rows)

    def chunks(self, size: int) -> Iterator[list[NewRow]]:
        rows = iter(self)
        while chunk := list(islice(rows, size)):
            yield chunk

    def close(self) -> None:
        self._rows.close()


def _label_meant(predictor: Predictor, cell: str) -> str | None:
    """The name of the label in a cell, read as the audit read its own. None if there is none."""
    if not cell:
        return None
    typed = predictor.record["label_cells"]
    names = {name: name for name in predictor.labels if name not in typed.values()} | typed
    try:
        labels = resolve([(cell, "")], names)
    except UserError:
        return _UNKNOWN
    return labels.names[labels.index[cell]] if cell in labels.index else None
