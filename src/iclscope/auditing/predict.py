"""Labelling new rows with what an audit shipped: read, score, test for drift, and then write."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from iclscope.auditing.answers import Answers
from iclscope.auditing.columns import TableRow, csv_text
from iclscope.auditing.features import SentenceEncoder, text_of
from iclscope.auditing.new_rows import NewRows
from iclscope.auditing.output import RowWriter, Totals
from iclscope.auditing.policy import AbstentionPolicy, Guarantee
from iclscope.auditing.predictor import Predictor, PromptRecord, ShippedPrompt
from iclscope.auditing.review import DriftSummary, Review
from iclscope.auditing.rivals import Rival, blended
from iclscope.auditing.summary import Audit
from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.files.tables import Source
from iclscope.identity import fingerprint
from iclscope.llm.interface import Advance, unheeded
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.templates import Fields
from iclscope.outputs import OutputFile
from iclscope.progress import Progress, Say, Tally
from iclscope.threads import sharing_cores


class PredictionSummary(Totals):
    """What `predict` did, and what it promises.

    Attributes:
        model: The language model, or the name of a rival that needs none.
        guarantee: Null if no bound was asked for, or if none can be given for these rows.
    """

    model: str
    kind: str
    data: str
    guarantee: Guarantee | None
    drift: DriftSummary
    notes: list[str]
    csv: str | None


@dataclass(frozen=True)
class Predictions:
    """The result of `predict`. Printing it says what was answered, and what is promised.

    Attributes:
        summary: What `iclscope predict --json` prints.
        rows: The data's rows in their order, with the predictions beside them. They are None if
            they went to a file, which may be of any size.

    Example:
        >>> audited = iclscope.audit("examples/reviews.csv", "distilgpt2", shots=2, quick=True)
        >>> result = iclscope.predict(audited, "examples/reviews.csv")
        >>> result.summary["items"], result.summary["drift"]["detected"]
        (72, False)
    """

    summary: PredictionSummary
    rows: list[TableRow] | None = field(repr=False)

    def __str__(self) -> str:
        return "\n".join([*findings(self.summary), *self.summary["notes"]])


@sharing_cores()
def predict(
    audit: Audit | str | os.PathLike[str],
    data: Source,
    *,
    max_error: float | None = None,
    per_class: bool = False,
    coverage: float | None = None,
    accept_drift: bool = False,
    out: str | os.PathLike[str] | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    model: Any = None,
    tokenizer: Any = None,
    encoder: str | os.PathLike[str] | None = None,
    server: str | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    concurrency: int = 8,
    timeout: float = 120,
    progress: Progress | None = None,
    say: Say | None = None,
) -> Predictions:
    """Label rows with the predictor that an audit shipped, and leave the unsafe ones to a person.

    If the rows have drifted from the audit's, none is answered, unless some have labels that give a
    new bound, or `accept_drift` is set.

    The arguments are the flags of `iclscope predict`, which `docs/predict.md` describes, and these:

    Args:
        audit: What `audit` returned, its folder, or its `predictor.json`.
        data: A file, dictionaries, or a pandas data frame.
        out: A CSV file, with which the same call resumes. With None, the rows are returned.
        model: The audited model, by default under the name that it had then. It may be loaded. A
            trained rival does not use it.
        tokenizer: Needed with a loaded model.
        progress: Called with the rows scored, their total, and the seconds left.
        say: Called with a line at each stage.

    Returns:
        `Predictions`, with the rows, what is promised of them, and any sign of drift.

    Raises:
        ValueError: For a mistake in the input, or another model, with the cause and the fix.

    Example:
        >>> audited = iclscope.audit("examples/reviews.csv", "distilgpt2", shots=2, quick=True)
        >>> (row,) = iclscope.predict(audited, [{"text": "A warm film."}], max_error=0.05).rows
        >>> row["prediction"], row["unanswered"]  # So few rows cannot show so low an error.
        (None, 'too risky')
    """
    say = say or (lambda _: None)
    if isinstance(audit, Audit):
        predictor = Predictor.of(audit.predictor, Path("The audit's predictor"))
    else:
        predictor = Predictor.read(Path(audit).expanduser())
    policy = AbstentionPolicy(predictor.record, max_error, coverage, per_class, accept_drift)
    spec = None
    if predictor.prompt:
        spec = ModelSpec(
            model=_model_to_open(predictor.prompt, model, server),
            tokenizer=tokenizer,
            server=server,
            device=device,
            dtype="auto" if server else predictor.prompt["model"].get("dtype", "auto"),
            batch_size=batch_size,
            trust_remote_code=trust_remote_code,
            concurrency=concurrency,
            timeout=timeout,
        )
    path = None if out is None else Path(out).expanduser()
    if path:
        _check_output(path, data)

    with ExitStack() as held:
        new = held.enter_context(
            NewRows(data, predictor.record, text_column, label_column, sheet, encoding)
        )
        for note in (*new.notes, *policy.notes):  # These are best known before the wait.
            say(note)
        cache = held.enter_context(Cache(_cache_path(path) if path else None))
        rival = predictor.load_rival(str(encoder) if encoder else None, device, trust_remote_code)
        prompt = _open_prompt(predictor, spec, cache, held)
        scorer = _PredictorScorer(predictor, prompt, rival, cache)
        if cost := scorer.cost(new):
            say(cost)
        return _label(new, scorer, policy, path, progress)


def findings(summary: PredictionSummary) -> Iterator[str]:
    """Yield sentences on what was answered and what is promised, without the notes."""
    answered = summary["answered"]
    yield f"Answered {answered:,} of {summary['items']:,} rows ({answered / summary['items']:.0%})."
    if left := [f"{count:,} {reason}" for reason, count in summary["unanswered"].items()]:
        yield f"Left unanswered: {', '.join(left)}."
    promise = summary["guarantee"]
    if promise and promise["bound"]:
        rows = "rows like the answered ones"
        if promise["per_class"]:
            rows += ", for each label that is given,"
        yield (
            f"With {promise['confidence']:.0%} confidence, the error on {rows} is at most "
            f"{100 * promise['bound']:g}%."
        )
    if summary["accuracy"] is not None:
        yield (
            f"Of the {summary['graded']:,} answered rows with a label, {summary['accuracy']:.1%} "
            "are right."
        )
    sets = summary["sets"]
    if sets and sets["coverage"] and sets["mean_size"] is not None:
        held = "" if sets["covered"] is None else f", and {sets['covered']:.1%} hold the true one"
        yield f"Sets have {sets['mean_size']:.2f} labels on average{held}."
    if summary["drift"]["tests"] and not summary["drift"]["detected"]:
        yield summary["drift"]["evidence"]


@dataclass(frozen=True)
class _PredictorScorer:
    """Gets a predictor's answers from its prompt, its rival or both."""

    predictor: Predictor
    prompt: ShippedPrompt | None
    rival: Rival | None
    cache: Cache

    @property
    def name(self) -> str:
        return self.prompt.model.name if self.prompt else self.predictor.record["rival"]["name"]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes an answer."""
        record = self.predictor.record
        stored = self.predictor.prompt
        prompt = [stored["recipe"], stored["bias"]] if stored else None
        parts = json.dumps([record["labels"], prompt, record.get("rival"), record.get("blend")])
        return fingerprint(parts, self.prompt.model.fingerprint if self.prompt else None)

    def cost(self, new: NewRows) -> str | None:
        """Say what scoring the rows would send to a server, if anything."""
        if self.prompt is None:
            return None
        rows = (row.fields for chunk in new.chunks() for row in chunk if not row.unscored)
        return self.prompt.model.cost(map(self.prompt.request, rows))

    def answers(self, rows: Sequence[Fields], advance: Advance) -> Answers:
        if self.prompt is None:
            return self._rival_answers(rows, advance)
        answers = self.prompt.answers(rows, advance)
        if self.rival is None:
            return answers
        return blended(self.predictor.record["blend"], self._rival_answers(rows, unheeded), answers)

    def _rival_answers(self, rows: Sequence[Fields], advance: Advance) -> Answers:
        """An encoder's scores are cached. N-grams take no longer to score than to look up."""
        assert self.rival
        texts = list(map(text_of, rows))
        if not isinstance(self.rival.reader, SentenceEncoder):
            advance(len(rows), False)
            return self.rival.answers(texts)
        key = ["rival", self.fingerprint, texts]
        logits = self.cache.get(key)
        is_stored = logits is not None
        if not is_stored:
            logits = self.rival.logits(texts).tolist()
            self.cache.put([(key, logits)])
        advance(len(rows), is_stored)
        return Answers.from_logits(np.array(logits))


def _label(
    new: NewRows,
    scorer: _PredictorScorer,
    policy: AbstentionPolicy,
    path: Path | None,
    progress: Progress | None,
) -> Predictions:
    """Score the rows, settle the promises, and only then write: any row can withdraw a promise."""
    record = scorer.predictor.record
    samples = new.score(partial(scorer.answers, advance=Tally(new.readable, progress)))
    drift = policy.review(Review(record, *samples))
    writer = RowWriter(new, policy, record["labels"])
    notes = [*new.notes, *policy.notes]
    rows = None
    if path is None:
        rows = list(writer.rows())
    else:
        output = OutputFile(path, fingerprint(new.fingerprint, scorer.fingerprint))
        if kept := output.write(csv_text(writer.rows())):
            notes.append(f"{path} held other results, which are kept as {kept.name}.")
    summary: PredictionSummary = {
        "model": scorer.name,
        "kind": record["kind"],
        "data": new.source,
        **writer.totals(),
        "guarantee": policy.guarantee,
        "drift": drift,
        "notes": notes,
        "csv": str(path) if path else None,
    }
    return Predictions(summary, rows)


def _model_to_open(prompt: PromptRecord, model: object, server: str | None) -> object:
    """The model that the caller named, or else the audited one, unless that is on a server."""
    audited = prompt["model"]
    if model is not None:
        return model
    if audited["server"] and server is None:
        raise UserError(
            f"{audited['name']} was audited through a server, and one that only a file names is "
            "never called. To send it your rows and your key, pass --server "
            + shlex.quote(audited["server"])
        )
    return audited["name"]


def _open_prompt(
    predictor: Predictor, spec: ModelSpec | None, cache: Cache, held: ExitStack
) -> ShippedPrompt | None:
    """The predictor's prompt on its model, which `held` closes. A rival opens no model."""
    stored = predictor.prompt
    if stored is None or spec is None:
        return None
    opening = open_model(spec, cache, chat=stored["recipe"]["chat"], like=stored["model"])
    return ShippedPrompt(predictor, stored, held.enter_context(opening))


def _check_output(path: Path, data: Source) -> None:
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UserError(f"--out {path} is not a CSV file. Pass a name that ends in .csv.")
    read = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if read and read.resolve() == path.resolve():
        raise UserError(f"This would write over the data, {path}. Pass another --out.")
    OutputFile(path).check(ours=_cache_path(path).exists())


def _cache_path(path: Path) -> Path:
    """Where the scores behind an output are kept."""
    return path.with_name(f".{path.name}.scores")
