"""The rows that `predict` labels, and its answers to them, kept on disk so that any number fit."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from iclscope.auditing.answers import Answers
from iclscope.auditing.data import column_spec, prompt_fields
from iclscope.auditing.features import text_of
from iclscope.auditing.labels import TypedLabel, resolve
from iclscope.auditing.predictor import PredictorRecord
from iclscope.errors import UserError
from iclscope.files.tables import Source, Stream, stream_table
from iclscope.identity import fingerprint
from iclscope.llm.interface import UNREADABLE
from iclscope.llm.templates import Fields

NO_TEXT = "no text"

NO_LABEL = -1
UNKNOWN_LABEL = -2  # In the place of a label that the audit did not have.

_CHUNK = 200  # Rows in memory, and so the most work that an interruption loses.
_SAMPLE = 5000  # Rows that stand for a larger file in the tests of a promise.
_REMEDY = "Put a header row above the data, or name it with --text-column or --label-column."


class NewRow(NamedTuple):
    """One row of the data.

    Attributes:
        cells: All of them, in the order of `NewRows.columns`.
        fields: Its texts for the template.
        truth: The place of its label among the labels, or `NO_LABEL` or `UNKNOWN_LABEL`.
        unscored: Any reason not to score it.
    """

    cells: list[str]
    fields: dict[str, str]
    truth: int
    unscored: str | None


@dataclass(frozen=True)
class RowSample:
    """Some of the new rows, in a random order, with the predictor's answers to them."""

    answers: Answers
    texts: list[str]
    truth: Int[np.ndarray, " rows"]

    def subset(self, rows: Int[np.ndarray, " rows"]) -> "RowSample":
        texts = [self.texts[row] for row in rows]
        return RowSample(self.answers.subset(rows), texts, self.truth[rows])


class NewRows:
    """All the rows of a file or a pipe, read once. Any fault shows before a row is paid for.

    Attributes:
        source: The data's name.
        columns: The name of each column in the data, by its key.
        readable: How many rows have a text to score.
        fingerprint: Changes with any cell.
        notes: What the user should know of how the rows were read.
    """

    def __init__(
        self,
        data: Source,
        predictor: PredictorRecord,
        text_column: str | None,
        label_column: str | None,
        sheet: str | None,
        encoding: str | None,
    ) -> None:
        self._text_columns = dict(predictor["columns"])
        if text_column is not None and "text" in self._text_columns:
            self._text_columns["text"] = text_column
        self._label_column = label_column or predictor["label_column"]
        self._label_meant = lru_cache(1000)(partial(_label_meant, predictor))
        self._labels = len(predictor["labels"])
        texts = list(self._text_columns.values())
        spec = column_spec(data, "data", texts, self._label_column, label_column is None)
        stream = stream_table(data, replace(spec, remedy=_REMEDY), sheet, encoding)

        self.source = stream.source
        self.columns = stream.columns
        self.readable = 0
        self.fingerprint = fingerprint(stream.columns)
        self._labelled = 0
        self._unknown = 0
        self._first_unknown = ""
        self._rows = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115
        self._answers = tempfile.TemporaryFile()  # noqa: SIM115
        rows = self._read(stream)
        while chunk := list(islice(rows, _CHUNK)):
            self._rows.write(json.dumps(chunk) + "\n")
            cells = json.dumps([row.cells for row in chunk])
            self.fingerprint = fingerprint(self.fingerprint, cells)
        self.notes = self._notes(stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rows.close()
        self._answers.close()

    def chunks(self) -> Iterator[list[NewRow]]:
        """Yield the rows in their order, a few at a time."""
        self._rows.seek(0)
        for line in self._rows:
            yield list(map(NewRow._make, json.loads(line)))

    def score(self, answer: Callable[[list[Fields]], Answers]) -> tuple[RowSample, RowSample]:
        """Have `answer` score each chunk's readable rows, and keep what it gives.

        Returns:
            A random sample of the readable rows, and one of those that have a label.
        """
        any_row = _Reservoir(self.readable)
        labelled = _Reservoir(self._labelled)
        for chunk in self.chunks():
            reasons = [row.unscored or "" for row in chunk]
            whole = Answers.from_logits(np.zeros((len(chunk), self._labels)), reasons)
            readable = np.flatnonzero(whole.scored)
            if len(readable):
                whole = whole.replaced(readable, answer([chunk[row].fields for row in readable]))
            for array in whole.arrays():
                np.save(self._answers, array)
            any_row.offer(chunk, whole, readable)
            labelled.offer(chunk, whole, readable[truth_of(chunk)[readable] != NO_LABEL])
        return any_row.sample(self._labels), labelled.sample(self._labels)

    def answered_chunks(self) -> Iterator[tuple[list[NewRow], Answers]]:
        """Yield each chunk of rows with the answers that were kept for it."""
        self._answers.seek(0)
        for chunk in self.chunks():
            yield chunk, Answers(*(np.load(self._answers) for _ in fields(Answers)))

    def _read(self, stream: Stream) -> Iterator[NewRow]:
        for number, cells in stream.rows:
            texts = prompt_fields(cells, self._text_columns)
            typed = cells.get(self._label_column, "").strip()
            truth = self._label_meant(typed)
            unscored = None if any(texts.values()) else NO_TEXT
            if number in stream.rejected:
                truth = NO_LABEL
                unscored = UNREADABLE
            if truth == UNKNOWN_LABEL:
                self._unknown += 1
                self._first_unknown = self._first_unknown or f"{typed[:60]!r} in row {number}"
            if not unscored:
                self.readable += 1
                if truth != NO_LABEL:
                    self._labelled += 1
            yield NewRow([cells.get(key, "") for key in self.columns], texts, truth, unscored)

    def _notes(self, stream: Stream) -> list[str]:
        notes = list(stream.notes)
        if stream.rejected:
            reason = next(iter(stream.rejected.values()))
            notes.append(f"Rows left unanswered as unreadable: {len(stream.rejected)}. {reason}")
        if self._unknown:
            notes.append(
                "Rows with a label that the audit did not have count as wrong: "
                f"{self._unknown:,}, such as {self._first_unknown}."
            )
        return notes


class _Reservoir:
    """Draws a random sample of `total` rows, which it is offered a few at a time."""

    def __init__(self, total: int) -> None:
        # A fixed seed, so that the same file gets the same verdict.
        self._drawn = np.random.default_rng(0).choice(total, min(total, _SAMPLE), replace=False)
        self._sorted = np.sort(self._drawn)
        self._offered = 0
        self._rows: list[tuple[str, int]] = []
        self._answers: list[Answers] = []

    def offer(self, chunk: list[NewRow], answers: Answers, places: np.ndarray) -> None:
        """Offer the rows at these places of a chunk."""
        start, end = np.searchsorted(self._sorted, [self._offered, self._offered + len(places)])
        taken = places[self._sorted[start:end] - self._offered]
        self._offered += len(places)
        if len(taken):
            self._rows += [(text_of(chunk[place].fields), chunk[place].truth) for place in taken]
            self._answers.append(answers.subset(taken))

    def sample(self, labels: int) -> RowSample:
        answers = Answers.from_logits(np.zeros((0, labels))).joined(*self._answers)
        texts = [text for text, _ in self._rows]
        truth = np.array([label for _, label in self._rows], int)
        return RowSample(answers, texts, truth).subset(np.searchsorted(self._sorted, self._drawn))


def truth_of(chunk: Iterable[NewRow]) -> Int[np.ndarray, " rows"]:
    return np.array([row.truth for row in chunk], int)


def _label_meant(predictor: PredictorRecord, cell: str) -> int:
    """The label in a cell, read as the audit read its own."""
    if not cell:
        return NO_LABEL
    typed = predictor["label_cells"]
    names = {name: name for name in predictor["labels"] if name not in typed.values()} | typed
    try:
        labels = resolve([TypedLabel(cell, "")], names)
    except UserError:
        return UNKNOWN_LABEL
    if cell not in labels.index:
        return NO_LABEL
    return predictor["labels"].index(labels.names[labels.index[cell]])
