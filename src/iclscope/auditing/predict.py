"""Labelling new rows with an audit's chosen prompt, a few at a time."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from iclscope.auditing.audit import Audit
from iclscope.auditing.new_rows import NewRow, NewRows, Spool
from iclscope.auditing.policy import AbstentionPolicy
from iclscope.auditing.predictor import Predictor
from iclscope.auditing.report.page import csv_lines
from iclscope.auditing.rows import Row, renamed
from iclscope.auditing.totals import Totals
from iclscope.errors import UserError
from iclscope.files.tables import Source, unused
from iclscope.identity import fingerprint
from iclscope.llm.interface import Advance, LanguageModel, Scores
from iclscope.llm.served import ServedModel
from iclscope.llm.spec import ModelSpec
from iclscope.llm.store import Store
from iclscope.outputs import OutputFile
from iclscope.progress import Progress, Tally
from iclscope.threads import sharing_cores

_CHUNK = 200  # Rows in memory, and so the most work that an interruption loses.


@dataclass(frozen=True)
class Predictions:
    """`summary` is what `iclscope predict --json` prints.

    `rows` are in the data's order. They are None if they went to a file, which may be of any size.
    """

    summary: dict[str, Any]
    rows: list[Row] | None = field(repr=False)


@sharing_cores()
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
    policy = AbstentionPolicy(predictor, max_error, coverage)
    audited = predictor.record["model"]
    if audited["server"] and server is None and model is None:
        raise UserError(
            f"{audited['name']} was audited through a server, and one that only a file names is "
            "never called. To send it your rows and your key, pass --server "
            + shlex.quote(audited["server"])
        )
    access = ModelSpec(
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
    path = None if out is None else Path(out).expanduser()
    if path:
        _check_output(path, data)

    with ExitStack() as held:
        new = held.enter_context(
            closing(NewRows(data, predictor, text_column, label_column, sheet, encoding))
        )
        for note in (*new.notes, *policy.notes):
            say(note)
        chat = predictor.record["recipe"]["chat"]
        local = None if server else access.local(chat, None, predictor.today)
        store = held.enter_context(closing(_store_beside(path)))
        scorer = _Scorer(predictor, local or held.enter_context(access.served(chat, store)), store)
        if isinstance(scorer.model, ServedModel):
            say(scorer.model.cost(scorer.request(row.fields) for row in new if not row.unscored))

        # A promise can be withdrawn only once every row is seen, so none is written until then.
        decided = held.enter_context(closing(Spool()))
        tally, found = Tally(new.readable, progress), Totals()
        for chunk in new.chunks(_CHUNK):
            for row, ours in zip(chunk, policy.apply(scorer.score(chunk, tally)), strict=True):
                found.add(ours, row.label)
                decided.append(ours)
        policy.review(found)

        totals, names = Totals(), _names(new.columns, policy.columns)

        def labelled() -> Iterator[Row]:
            for row, ours in zip(new, map(policy.revised, decided), strict=True):
                totals.add(ours, row.label)
                yield {name: row.cells.get(key, "") for key, name in names.items()} | ours

        rows, notes = None, [*new.notes, *policy.notes]
        if path is None:
            rows = list(labelled())
        else:
            output = OutputFile(path, fingerprint(new.fingerprint, scorer.fingerprint))
            if kept := output.write(csv_lines(labelled())):
                notes.append(f"{path} held other results, which are kept as {kept.name}.")
    summary = {
        "model": scorer.model.name,
        "data": new.source,
        **totals.summary(),
        "guarantee": policy.guarantee,
        "sets": {"coverage": policy.coverage, **totals.set_summary()} if coverage else None,
        "notes": notes,
        "csv": path and str(path),
    }
    return Predictions(summary, rows)


class _Scorer:
    """Scores new rows under the predictor's prompt. `store` sees that none is scored twice."""

    def __init__(self, predictor: Predictor, model: LanguageModel, store: Store) -> None:
        self.model, self._store, self._labels = model, store, len(predictor.labels)
        self.fingerprint = predictor.verify(model)
        self.request = partial(predictor.prompter(model).request, predictor.shots)

    def score(self, rows: Sequence[NewRow], advance: Advance) -> Scores:
        questions = [[self.fingerprint, row.fields] for row in rows]
        stored = [self._store.get(question) for question in questions]
        unscored = [row.unscored for row in rows]
        new = [n for n, found in enumerate(stored) if found is None and not unscored[n]]
        advance(unscored.count(None) - len(new), True)
        if new:
            scores = self.model.score([self.request(rows[n].fields) for n in new], advance)
            pairs = zip(scores.log_probs.tolist(), scores.exact.tolist(), strict=True)
            for n, pair, reason in zip(new, pairs, scores.unscored, strict=True):
                stored[n], unscored[n] = pair, reason
            # A server keeps its own replies, and knows which of them may be asked for again.
            if not isinstance(self.model, ServedModel):
                self._store.put((questions[n], stored[n]) for n in new if not unscored[n])
        unknown = [0.0] * self._labels, [False] * self._labels
        known = (unknown if why else pair for pair, why in zip(stored, unscored, strict=True))
        log_probs, exact = map(torch.tensor, zip(*known, strict=True))
        return Scores(log_probs, exact, exact[:0], torch.empty(0, 0), tuple(unscored))


def _names(columns: Mapping[str, str], ours: Sequence[str]) -> dict[str, str]:
    """For each of the data's columns, its own name unless another has it."""
    keys: dict[str, str] = {}
    for key, name in columns.items():
        keys[unused(name or key, keys)] = key
    return {key: name for name, key in renamed(keys, ours).items()}


def _check_output(path: Path, data: Source) -> None:
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UserError(f"--out {path} is not a CSV file. Pass a name that ends in .csv.")
    read = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if read and read.resolve() == path.resolve():
        raise UserError(f"This would write over the data, {path}. Pass another --out.")
    OutputFile(path).check(ours=_store_path(path).exists())


def _store_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.scores")


def _store_beside(path: Path | None) -> Store:
    """The scores behind the output, or with no output a temporary store."""
    if path is None:
        return Store(None)
    path.parent.mkdir(parents=True, exist_ok=True)
    return Store(_store_path(path))
