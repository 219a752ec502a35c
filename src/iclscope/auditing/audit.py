"""The audit of a few-shot prompt, from the user's rows to the page."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from iclscope.auditing import predictor
from iclscope.auditing.answers import Answers
from iclscope.auditing.choice import Choice, candidates
from iclscope.auditing.data import Dataset, Item, read_dataset
from iclscope.auditing.design import Design, Prompt, draw_design
from iclscope.auditing.fitting import fit_to_window, usable_examples
from iclscope.auditing.folder import AuditFolder
from iclscope.auditing.labels import Names
from iclscope.auditing.measuring import Measurements, measure, requests_of
from iclscope.auditing.questions import Questions
from iclscope.auditing.report.advice import advice, cautions
from iclscope.auditing.report.headline import headline
from iclscope.auditing.report.page import ITEMS, PAGE, audit_files
from iclscope.auditing.rows import audit_rows
from iclscope.auditing.split import Split, draw_split
from iclscope.errors import UserError
from iclscope.files.tables import Source
from iclscope.identity import fingerprint
from iclscope.llm import templates
from iclscope.llm.interface import LanguageModel
from iclscope.llm.local import LocalModel
from iclscope.llm.served import ServedModel
from iclscope.llm.spec import ModelSpec, check_range
from iclscope.llm.store import Store
from iclscope.progress import Progress
from iclscope.runs.formats import record_text
from iclscope.threads import sharing_cores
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


@sharing_cores()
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
    trial = _Trial(shots, sets, orders, limit, seed)
    access = ModelSpec(
        model, tokenizer, server, device, dtype, batch_size, trust_remote_code, concurrency, timeout
    )
    form = templates.Template(template)
    columns = {name: text_column if name == "text" else name for name in form.fields}
    dataset = read_dataset(data, examples, columns, label_column, label_names, sheet, encoding)
    for note in dataset.notes:  # A file that was misread is best known before the wait.
        say(note)
    split = trial.split(dataset)
    folder = None if out is None else AuditFolder(Path(out).expanduser())
    if folder:
        folder.check([data, examples])

    with ExitStack() as held:
        scorer: LanguageModel
        if server is None:
            scorer = access.local(chat, *(folder.scores, folder.began) if folder else (None, None))
        else:  # Its first reply is kept already, so the folder is taken at once.
            if folder:
                held.enter_context(folder.claim())
            store = held.enter_context(closing(Store(folder.replies if folder else None)))
            scorer = held.enter_context(access.served(chat, store))
        prompter = templates.Prompter(
            form, dataset.labels, instruction, separator, scorer.chat, scorer.literal
        )
        design, notes = trial.design(split, prompter, scorer)
        if folder and server is None:
            held.enter_context(folder.claim())
        for line in _plan(scorer, design, split, prompter):
            say(line)
        measured = measure(design, split, prompter, scorer, seed, progress)
        result = _conclude(dataset, split, design, measured, prompter, scorer, seed, notes)
        if folder:
            _save(result, dataset, folder)
    return result


@dataclass(frozen=True)
class _Trial:
    """How much an audit tries. The fields are the arguments of `audit` with the same names."""

    shots: int | None
    sets: int
    orders: int
    limit: int | None
    seed: int

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)

    def split(self, data: Dataset) -> Split:
        most = self.sets * (SHOTS if self.shots is None else self.shots)
        least = min(SHOTS, len(data.items) // 2) if self.shots is None else self.shots
        split = draw_split(data, most, least, self.limit, self.seed)
        self._check_enough(split.examples, split.shortage)
        return split

    def design(
        self, split: Split, prompter: templates.Prompter, model: LanguageModel
    ) -> tuple[Design, list[str]]:
        """The prompts to try, and notes on whatever the model made the audit give up."""

        def draw(pool: Sequence[Item], shots: int) -> Design:
            count = min(shots, len(pool))
            return draw_design(pool, len(prompter.labels), count, self.sets, self.orders, self.seed)

        wanted = SHOTS if self.shots is None else self.shots
        pool = usable_examples(split.examples, partial(draw, shots=wanted), prompter, model)
        design, overflow = fit_to_window(
            partial(draw, pool), min(wanted, len(pool)), split.items, prompter, model
        )
        self._check_enough(pool, "The model would not take the others.")
        if overflow and self.shots is not None:
            raise UserError(
                f"{overflow} Use --shots {design.shots}, or a model with a longer window."
            )
        notes = [f"{overflow} The audit uses that many, and no text was cut."] if overflow else []
        if dropped := len(split.examples) - len(pool):
            notes.append(f"Examples left out because the model would not take them: {dropped:,}.")
        return design, notes

    def _check_enough(self, examples: Sequence[Item], cause: str | None) -> None:
        if self.shots is not None and self.shots > len(examples):
            fault = (
                f"--shots {self.shots} is more than the {len(examples):,} labelled texts that are "
                "not items to score."
            )
            fix = "Lower --shots, or pass more labelled rows as --examples."
            raise UserError(" ".join(filter(None, (fault, cause, fix))))


def _conclude(
    data: Dataset,
    split: Split,
    design: Design,
    measured: Measurements,
    prompter: templates.Prompter,
    model: LanguageModel,
    seed: int,
    design_notes: list[str],
) -> Audit:
    """Choose the prompt, answer the five questions, and put the findings in words."""
    offered = list(candidates(measured.offered, split))
    choice, first = Choice(offered, split), offered[0].answers
    truth = [item.label for item in split.items]
    unanswered = np.flatnonzero(first.labels < 0).tolist()
    questions = Questions(measured, truth, design.shots, split.distinct.tolist(), unanswered)

    def written(prompt: Prompt) -> str:
        slots = {name: f"{{{name}}}" for name in prompter.template.fields}
        return model.text(prompter.request(prompt, slots))

    described = model.describe()
    chosen_prompt = written(choice.best.scored.prompt).rstrip("" if model.chat else " ")
    summary = {
        "model": model.name,
        "server": measured.served and {"url": described["server"], **measured.served},
        "data": data.source,
        "items": len(split.items),
        "labels": data.labels,
        "shots": design.shots,
        "sets": len(design.grid),
        "orders": len(design.grid[0]),
        "seed": seed,
        "chat": model.chat,
        "prompt": written(design.grid[0][0]),
        **questions.summary(),
        "chosen": choice.summary(data.labels) | {"prompt": chosen_prompt},
        "laplace_inputs": None if measured.laplace is None else measured.laplace_inputs,
        "device": described.get("device"),
        "dtype": described.get("dtype"),
        "version": __version__,
    }
    notes = [
        *cautions(summary),
        *data.notes,
        *split.notes,
        *design_notes,
        *_copy_notes(split),
        *_unanswered_notes(choice.best.answers),
        *_design_notes(design, data.labels),
    ]
    summary |= {"headline": headline(summary), "advice": advice(summary), "notes": notes}
    return Audit(
        summary,
        audit_rows(data.labels, split, questions, choice, first.scores),
        predictor.build(choice, model, prompter, data, split, summary),
    )


def _save(result: Audit, data: Dataset, folder: AuditFolder) -> None:
    """Write the results, and add to the summary where they are."""
    summary, path = result.summary, folder.path
    summary["predictor"] = str(path / predictor.FILE)
    files = audit_files(summary, result.rows, folder.figures)
    files[predictor.FILE] = record_text(result.predictor or {})
    summary["notes"] += folder.write(files, fingerprint([(i.fields, i.label) for i in data.items]))
    summary |= {"dir": str(path), "report": str(path / PAGE), "csv": str(path / ITEMS)}


def _plan(
    model: LanguageModel, design: Design, split: Split, prompter: templates.Prompter
) -> list[str]:
    """What is about to be done, and at what cost."""
    about = model.describe()
    where = about.get("route") or f"{about['device']}, {about['dtype']}"
    lines = [
        f"Auditing {model.name} on {len(split.items):,} items, under "
        f"{sum(1 for _ in design.prompts())} prompts of up to {design.shots} examples ({where})."
    ]
    if isinstance(model, ServedModel):
        lines.append(model.cost(requests_of(design, split.items, prompter)))
    if isinstance(model, LocalModel) and (model.encoder.seq2seq or not model.scorer.shares):
        lines.append(
            "This model cannot reuse the examples' cache, so every prompt is read in full."
        )
    return lines


def _copy_notes(split: Split) -> list[str]:
    notes, texts = [], len(split.distinct)
    if texts < len(split.items):
        notes.append(
            f"The {len(split.items):,} items hold {texts:,} different texts. Accuracies count "
            "every row, and their intervals and the error bounds also hold with each text counted "
            "once. Prompts are compared with each text counted once."
        )
    pairs = {(item.key, item.label) for item in split.items if item.label is not None}
    if disputed := sum(count > 1 for count in Counter(key for key, _ in pairs).values()):
        notes.append(f"Texts whose copies have different labels: {disputed:,}.")
    return notes


def _unanswered_notes(answers: Answers) -> list[str]:
    if not (reasons := Counter(filter(None, answers.unanswered))):
        return []
    counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common(5))
    return [
        f"Items with no answer: {counts}. They count as wrong in a prompt's accuracy, and are left "
        "out of the bounds and of the comparisons between prompts."
    ]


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
