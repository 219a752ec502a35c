"""The audit of a few-shot prompt, from the user's rows to the page."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from iclscope.auditing import predictor
from iclscope.auditing.choice import Choice, candidates
from iclscope.auditing.data import Dataset, read_dataset, set_aside
from iclscope.auditing.design import Design, draw_design
from iclscope.auditing.folder import AuditFolder
from iclscope.auditing.labels import Names
from iclscope.auditing.measuring import fit_to_window, measure, requests_of
from iclscope.auditing.progress import Progress
from iclscope.auditing.questions import Questions
from iclscope.auditing.rows import audit_rows
from iclscope.errors import UserError
from iclscope.files.tables import Source
from iclscope.llm import templates
from iclscope.llm.access import Access, check_range
from iclscope.llm.interface import LanguageModel
from iclscope.llm.local import LocalModel
from iclscope.llm.served import ServedModel
from iclscope.llm.store import Store
from iclscope.report.audit.advice import advice, cautions
from iclscope.report.audit.headline import headline
from iclscope.report.audit.page import write_audit
from iclscope.version import __version__

SHOTS = 16

_RANGES = {"shots": (0, 1000), "sets": (1, 100), "orders": (1, 100), "limit": (1, 10**9)}


@dataclass(frozen=True)
class Audit:
    """`summary` is what `iclscope audit --json` prints. `rows` are the items, riskiest first.

    `predictor` is what `predictor.json` holds.
    """

    summary: dict[str, Any]
    rows: list[dict[str, Any]] = field(repr=False)
    predictor: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def accuracy(self) -> float | None:
        """Of the first prompt, on the items that have a label."""
        return self.summary["accuracy"]

    def __str__(self) -> str:
        parts = [*self.summary.get("headline", ()), *self.summary["advice"]]
        return "\n".join(f"{part['verdict']} {part['evidence']}" for part in parts)


def audit(
    data: Source,
    model: Any,
    *,
    tokenizer: Any = None,
    examples: Source | None = None,
    text_column: str = "text",
    label_column: str | None = None,
    label_names: Names | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    template: str = templates.DEFAULT,
    instruction: str | None = None,
    separator: str = "\n\n",
    chat: bool | None = None,
    shots: int | None = None,
    sets: int = 5,
    orders: int = 3,
    limit: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    server: str | None = None,
    concurrency: int = 8,
    timeout: float = 120,
    progress: Progress | None = None,
    say: Callable[[str], None] | None = None,
) -> Audit:
    """Choose a few-shot prompt and test it. Also ask whether more examples help, whether their
    order matters, whether the model reads their labels, whether it is biased to one, and which
    answers are unsafe.

    The arguments are the flags of `iclscope audit`, which `docs/audit.md` describes, and these:

    Args:
        data: A file, dictionaries, or a pandas data frame. So is `examples`.
        model: A name on the hub, a folder, or a loaded model, which stays where it is. With
            `server`, the name that the server knows.
        tokenizer: Needed with a loaded model.
        out: A folder for the page and the CSV, from which the same call resumes. With None,
            nothing is written.
        progress: Called with the prompts scored, their total, and the seconds left.
        say: Called with a line at each stage.

    Raises:
        ValueError: For a mistake in the input, with the cause and the fix.
    """
    say = say or (lambda _: None)
    for (name, (low, high)), value in zip(
        _RANGES.items(), (shots, sets, orders, limit), strict=True
    ):
        check_range(name, value, low, high)
    access = Access(
        model, tokenizer, server, device, dtype, batch_size, trust_remote_code, concurrency, timeout
    )
    form = templates.Template(template)
    columns = {name: text_column if name == "text" else name for name in form.fields}
    dataset = read_dataset(data, examples, columns, label_column, label_names, sheet, encoding)
    for note in dataset.notes:  # A file that was misread is best known before the wait.
        say(note)
    least = min(SHOTS, len(dataset.items) // 2) if shots is None else shots
    dataset = set_aside(dataset, sets * (SHOTS if shots is None else shots), least, limit, seed)
    pool, notes = dataset.examples or [], list(dataset.notes)
    if shots is not None and shots > len(pool):
        raise UserError(
            f"--shots {shots} is more than the {len(pool):,} labelled texts that are not items to "
            "score. Lower --shots, or pass more labelled rows as --examples."
        )
    folder = None if out is None else AuditFolder(Path(out).expanduser())
    if folder:
        folder.check([data, examples])

    with ExitStack() as held:
        scorer: LanguageModel
        if server is None:
            scorer = access.local(chat, *(folder.scores, folder.began) if folder else (None, None))
        else:  # Its first reply is kept already, so the folder is taken at once.
            if folder:
                held.enter_context(folder.lock())
            store = held.enter_context(closing(Store(folder.replies if folder else None)))
            scorer = held.enter_context(access.served(chat, store))
        prompter = templates.Prompter(
            form, dataset.labels, instruction, separator, scorer.chat, scorer.literal
        )
        design, overflow = fit_to_window(
            lambda count: draw_design(pool, len(dataset.labels), count, sets, orders, seed),
            min(SHOTS, len(pool)) if shots is None else shots,
            dataset,
            prompter,
            scorer,
        )
        if overflow and shots is not None:
            raise UserError(
                f"{overflow} Use --shots {design.shots}, or a model with a longer window."
            )
        if overflow:
            notes.append(f"{overflow} The audit uses that many, and no text was cut.")
        if folder and server is None:
            held.enter_context(folder.lock())
        for line in _plan(scorer, design, dataset, prompter):
            say(line)

        measured = measure(design, dataset, prompter, scorer, seed, progress)
        truth, (counted, copies) = [item.label for item in dataset.items], _counted(dataset)
        questions = Questions(measured, truth, design.shots, counted)
        choice = Choice(
            list(candidates(measured.tried)),
            np.array([-1 if label is None else label for label in truth]),
            np.array([index for index in counted if truth[index] is not None], int),
            seed,
        )
        slots, described = {name: f"{{{name}}}" for name in form.fields}, scorer.describe()
        summary = {
            "model": scorer.name,
            "server": measured.served and {"url": described["server"], **measured.served},
            "data": dataset.source,
            "items": len(dataset.items),
            "labels": dataset.labels,
            "shots": design.shots,
            "sets": len(design.grid),
            "orders": len(design.grid[0]),
            "seed": seed,
            "chat": scorer.chat,
            "prompt": scorer.text(prompter.request(design.grid[0][0], slots)),
            **questions.summary(),
            "chosen": choice.summary(),
            "laplace_inputs": None if measured.laplace is None else measured.laplace_inputs,
            "device": described.get("device"),
            "dtype": described.get("dtype"),
            "version": __version__,
        }
        chosen = prompter.request(choice.best.tried.prompt, slots)
        summary["chosen"]["prompt"] = scorer.text(chosen).rstrip("" if scorer.chat else " ")
        notes = cautions(summary) + notes + copies + _design_notes(design, dataset.labels)
        summary |= {"headline": headline(summary), "advice": advice(summary), "notes": notes}
        rows = audit_rows(dataset, questions, choice, measured.tried[0].items if server else None)
        noise = measured.served["noise"] if measured.served else 0
        made = predictor.build(
            choice, scorer, prompter, dataset, columns, label_column or "label", noise
        )
        if folder:
            summary["predictor"] = str(predictor.save(made, folder.path))
            summary |= write_audit(summary, rows, folder.path)
    return Audit(summary, rows, made)


def _plan(
    model: LanguageModel, design: Design, data: Dataset, prompter: templates.Prompter
) -> list[str]:
    """What is about to be done, and at what cost."""
    about = model.describe()
    where = about.get("route") or f"{about['device']}, {about['dtype']}"
    lines = [
        f"Auditing {model.name} on {len(data.items):,} items, under "
        f"{sum(1 for _ in design.prompts())} prompts of up to {design.shots} examples ({where})."
    ]
    if isinstance(model, ServedModel):
        lines.append(model.cost(requests_of(design, data, prompter)))
    if isinstance(model, LocalModel) and (model.encoder.seq2seq or not model.scorer.shares):
        lines.append(
            "This model cannot reuse the examples' cache, so every prompt is read in full."
        )
    return lines


def _counted(data: Dataset) -> tuple[list[int], list[str]]:
    """Copies of a text are one piece of evidence: the first that has a label. And notes on them."""
    first: dict[tuple[str, ...], int] = {}
    for index, item in sorted(enumerate(data.items), key=lambda pair: pair[1].label is None):
        first.setdefault(item.key, index)
    notes = []
    if len(first) < len(data.items):
        notes.append(
            f"The {len(data.items):,} items hold {len(first):,} different texts, and each counts "
            "once in every figure."
        )
    pairs = {(item.key, item.label) for item in data.items if item.label is not None}
    if split := sum(count > 1 for count in Counter(key for key, _ in pairs).values()):
        notes.append(f"Texts whose copies have different labels: {split:,}. The first counts.")
    return sorted(first.values()), notes


def _design_notes(design: Design, labels: Sequence[str]) -> list[str]:
    if design.shots == 0:
        return []
    notes = []
    if len(design.grid) == 1:
        notes.append("One set of examples was tried, so the intervals hold for that set alone.")
    shown = [tuple(fields.values()) for orders in design.grid for fields, _ in orders[0]]
    if len(set(shown)) < len(shown):
        notes.append(
            f"The {len(design.grid)} sets share examples, for lack of enough with each label. "
            "New examples would vary the results more than the intervals say."
        )
    present = {label for _, label in design.grid[0][0]}
    if absent := [name for index, name in enumerate(labels) if index not in present]:
        some = ", ".join(map(repr, absent[:8])) + ", …" * (len(absent) > 8)
        notes.append(f"The first prompt has no example of {some}.")
    return notes
