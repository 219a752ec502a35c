"""Labelling new rows with an audit's chosen prompt, a few at a time."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

import torch

from iclscope.auditing.answering import Counts, Rule
from iclscope.auditing.audit import Audit
from iclscope.auditing.data import wanted_of
from iclscope.auditing.predictor import Predictor
from iclscope.auditing.progress import Progress, Tally
from iclscope.auditing.rows import Row, renamed
from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.files.tables import Source, Stream, stream_table, unused
from iclscope.llm.access import Access
from iclscope.llm.interface import Advance, LanguageModel, Scores, TooLongError
from iclscope.llm.served import ServedModel
from iclscope.llm.store import Store
from iclscope.llm.templates import Fields
from iclscope.report.audit.page import csv_lines

_CHUNK = 200  # Rows in memory, and so the most work that an interruption loses.
_REMEDY = "Put a header row above the data, or name the column with --text-column."


@dataclass(frozen=True)
class Predictions:
    """`summary` is what `iclscope predict --json` prints.

    `rows` are in the data's order. They are None if they went to a file, which may be of any size.
    """

    summary: dict[str, Any]
    rows: list[Row] | None = field(repr=False)


def predict(
    audit: Audit | str | os.PathLike[str],
    data: Source,
    *,
    max_error: float | None = None,
    coverage: float | None = None,
    out: str | os.PathLike[str] | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    model: Any = None,
    tokenizer: Any = None,
    server: str | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    concurrency: int = 8,
    timeout: float = 120,
    progress: Progress | None = None,
    say: Callable[[str], None] | None = None,
) -> Predictions:
    """Label rows with the prompt that an audit chose, and leave the unsafe ones to a person.

    The arguments are the flags of `iclscope predict`, which `docs/predict.md` describes, and these:

    Args:
        audit: What `audit` returned, its folder, or its `predictor.json`.
        data: A file, dictionaries, or a pandas data frame.
        out: A CSV file, with which the same call resumes. With None, the rows are returned.
        model: The audited model, by default under the name that it had then. It may be loaded.
        tokenizer: Needed with a loaded model.
        progress: Called with the rows scored, their total, and the seconds left.
        say: Called with a line at each stage.

    Raises:
        ValueError: For a mistake in the input, or another model, with the cause and the fix.
    """
    say = say or (lambda _: None)
    if isinstance(audit, Audit):
        predictor = Predictor.of(audit.predictor or {}, "The audit's predictor")
    else:
        predictor = Predictor.read(Path(audit).expanduser())
    rule = Rule(predictor, max_error, coverage)
    audited = predictor.record["model"]
    if audited["server"] and server is None and model is None:
        raise UserError(
            f"{audited['name']} was audited through a server, and one that only a file names is "
            "never called. To send it your rows and your key, pass --server "
            + shlex.quote(audited["server"])
        )
    access = Access(
        audited["name"] if model is None else model,
        tokenizer,
        server,
        device,
        "auto" if server else str(audited.get("dtype", "auto")),
        batch_size,
        trust_remote_code,
        concurrency,
        timeout,
    )
    columns = dict(predictor.record["columns"])
    if text_column is not None and "text" in columns:
        columns["text"] = text_column
    label = label_column or predictor.record["label_column"]
    wanted = wanted_of(data, "data", list(columns.values()), label, label_column is None)
    if isinstance(data, Iterator):
        data = list(data)
    opened = partial(stream_table, data, replace(wanted, remedy=_REMEDY), sheet, encoding)
    stream = opened()
    path = None if out is None else Path(out).expanduser()
    kept = _store_beside(path, data) if path else None

    def inputs(rows: Iterable[tuple[int, Mapping[str, str]]]) -> Iterator[Fields]:
        return ({name: row.get(key, "") for name, key in columns.items()} for _, row in rows)

    # A pipe can be read only once. Any other fault in the data shows now, before a row is paid for.
    piped = isinstance(data, str | os.PathLike) and not Path(data).expanduser().is_file()
    total = 0 if piped else sum(any(fields.values()) for fields in inputs(opened().rows))
    for note in (*stream.notes, *rule.notes):
        say(note)

    with ExitStack() as held:
        chat = predictor.record["recipe"]["chat"]
        local = None if server else access.local(chat, None, predictor.today)
        store = held.enter_context(closing(Store(kept)))
        scored = _Scored(predictor, local or held.enter_context(access.served(chat, store)), store)
        if isinstance(scored.model, ServedModel) and not piped:
            texts = (fields for fields in inputs(opened().rows) if any(fields.values()))
            say(scored.model.cost(map(scored.request, texts)))
        tally, counts = Tally(total, progress if total else None), Counts(predictor)

        def labelled() -> Iterator[Row]:
            names = _names(stream, rule.columns)
            while chunk := list(islice(stream.rows, _CHUNK)):
                found = scored.rows(list(inputs(chunk)), tally)
                for (number, cells), ours in zip(chunk, map(rule.apply, found), strict=True):
                    counts.add(ours, cells.get(label, ""), number)
                    yield {name: cells.get(key, "") for key, name in names.items()} | ours

        rows = None
        if path:
            write_atomically(path, csv_lines(labelled()))
        else:
            rows = list(labelled())
    summary = {
        "model": scored.model.name,
        "data": stream.source,
        **counts.summary(),
        "guarantee": rule.guarantee,
        "sets": counts.sets(coverage),
        "notes": [*stream.notes, *rule.notes, *counts.notes()],
        "csv": path and str(path),
    }
    return Predictions(summary, rows)


class _Scored:
    """Each text's scores, which are kept in `store` so that none is scored twice."""

    def __init__(self, predictor: Predictor, model: LanguageModel, store: Store) -> None:
        self.model, self._store = model, store
        self._pair = predictor.verify(model)
        self.request = partial(predictor.prompter(model).request, predictor.shots)

    def rows(self, inputs: Sequence[Fields], advance: Advance) -> list[Scores | str]:
        """In the place of a row that has no scores, the reason."""
        requests = [self.request(fields) if any(fields.values()) else None for fields in inputs]
        keys = {r: [self._pair, fields] for r, fields in zip(requests, inputs, strict=True) if r}
        known = {request: self._store.get(key) for request, key in keys.items()}
        new = [request for request in keys if known[request] is None]
        advance(sum(map(bool, requests)) - len(new), True)
        while new:
            try:
                scores = self.model.score(new, advance)
                pairs = zip(scores.log_probs.tolist(), scores.exact.tolist(), strict=True)
                known |= zip(new, pairs, strict=True)
                self._store.put((keys[request], known[request]) for request in new)
                new = []
            except TooLongError:
                # A server's tokens go only roughly by size, so this may have to be done again.
                longest = sorted(new, key=self.model.size, reverse=True)
                rest = dropwhile(lambda request: not self.model.overflow(request), longest)
                if not (long := set(takewhile(self.model.overflow, rest))):
                    raise
                new = [request for request in new if request not in long]
        return [_scores(known[request]) if request else "no text" for request in requests]


def _scores(stored: Any) -> Scores | str:
    if stored is None:
        return "too long"
    log_probs, exact = (torch.tensor([values]) for values in stored)
    return Scores(log_probs, exact, exact[:0], torch.empty(0, 0))


def _names(stream: Stream, ours: Sequence[str]) -> dict[str, str]:
    """For each of the data's columns, its own name unless another has it."""
    keys: dict[str, str] = {}
    for key, name in stream.columns.items():
        keys[unused(name or key, keys)] = key
    return {key: name for name, key in renamed(keys, ours).items()}


def _store_beside(path: Path, data: Source) -> Path:
    """Where the scores for `path` are kept. Their being there shows that `path` is ours."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UserError(f"--out {path} is not a CSV file. Pass a name that ends in .csv.")
    store = path.with_name(f".{path.name}.scores")
    read = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path.exists() and (not store.exists() or (read and path.samefile(read))):
        raise UserError(f"This would write over {path}. Pass another --out, or move that file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return store
