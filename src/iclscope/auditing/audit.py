"""The audit of a few-shot prompt, from the user's rows to the page."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from iclscope.auditing.data import Dataset, read_dataset, set_aside
from iclscope.auditing.design import Design, draw_design
from iclscope.auditing.folder import AuditFolder
from iclscope.auditing.jobs import Progress
from iclscope.auditing.labels import Names
from iclscope.auditing.measuring import fit_to_window, measure
from iclscope.auditing.questions import Questions
from iclscope.errors import UserError
from iclscope.files.grid import unused
from iclscope.files.tables import Source
from iclscope.llm import models, templates
from iclscope.llm.scorer import Scorer
from iclscope.llm.tokens import Encoder
from iclscope.report.audit.advice import advice, cautions
from iclscope.report.audit.page import write_audit
from iclscope.version import __version__

SHOTS = 16

_RANGES = {
    "shots": (0, 1000),
    "sets": (1, 100),
    "orders": (1, 100),
    "limit": (1, 10**9),
    "batch-size": (1, 10**9),
}


@dataclass(frozen=True)
class Audit:
    """`summary` is what `iclscope audit --json` prints. `rows` are the items, riskiest first."""

    summary: dict[str, Any]
    rows: list[dict[str, Any]] = field(repr=False)

    @property
    def accuracy(self) -> float | None:
        """Of the reported prompt, on the items that have a label."""
        return self.summary["accuracy"]

    def __str__(self) -> str:
        return "\n".join(f"{part['verdict']} {part['evidence']}" for part in self.summary["advice"])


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
    progress: Progress | None = None,
    say: Callable[[str], None] | None = None,
) -> Audit:
    """Ask of a few-shot prompt whether more examples help, whether their order matters, whether
    the model reads their labels, whether it is biased to one, and which answers are unsafe.

    The arguments are the flags of `iclscope audit`, which `docs/audit.md` describes, and these:

    Args:
        data: A file, dictionaries, or a pandas data frame. So is `examples`.
        model: A name on the hub, a folder, or a loaded causal model, which stays where it is.
        tokenizer: Needed with a loaded model.
        out: A folder for the page and the CSV, from which the same call resumes. With None,
            nothing is written.
        progress: Called with the prompts scored, their total, and the seconds left.
        say: Called with a line at each stage.

    Raises:
        ValueError: For a mistake in the input, with the cause and the fix.
    """
    say = say or (lambda _: None)
    _check_ranges(shots, sets, orders, limit, batch_size)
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

    name, model, tokenizer = models.obtain(model, tokenizer, device, dtype, trust_remote_code)
    scorer = Scorer(model, batch_size)
    prompter = templates.Prompter(
        Encoder(tokenizer), form, dataset.labels, instruction, separator, chat
    )
    design, overflow = fit_to_window(
        lambda count: draw_design(pool, len(dataset.labels), count, sets, orders, seed),
        min(SHOTS, len(pool)) if shots is None else shots,
        dataset,
        prompter,
        scorer.window,
    )
    if overflow and shots is not None:
        raise UserError(f"{overflow} Use --shots {design.shots}, or a model with a longer window.")
    if overflow:
        notes.append(f"{overflow} The audit uses that many, and no text was cut.")
    notes += _design_notes(design, dataset.labels)
    say(
        f"Auditing {name} on {len(dataset.items):,} items, under "
        f"{sum(1 for _ in design.prompts())} prompts of up to {design.shots} examples "
        f"({model.device}, {str(model.dtype).removeprefix('torch.')})."
    )
    if not scorer.shares:
        say("This model cannot reuse the examples' cache, so every prompt is read in full.")

    with folder.lock() if folder else nullcontext():
        scores = folder.scores if folder else None
        measured = measure(
            design, dataset, prompter, scorer, seed, scores, progress or (lambda *_: None)
        )
        questions = Questions(measured, [item.label for item in dataset.items], design.shots)
        summary = {
            "model": name,
            "data": dataset.source,
            "items": len(dataset.items),
            "labels": dataset.labels,
            "shots": design.shots,
            "sets": len(design.grid),
            "orders": len(design.grid[0]),
            "seed": seed,
            "chat": prompter.chat,
            "prompt": prompter.text(design.grid[0][0], {n: f"{{{n}}}" for n in form.fields}),
            **questions.summary(),
            "laplace_inputs": measured.laplace_inputs,
            "device": str(model.device),
            "dtype": str(model.dtype).removeprefix("torch."),
            "version": __version__,
        }
        summary |= {"advice": advice(summary), "notes": cautions(summary) + notes}
        rows = _rows(dataset, questions)
        summary |= write_audit(summary, rows, folder.path) if folder else {}
    return Audit(summary, rows)


def _check_ranges(*values: int | None) -> None:
    for (flag, (low, high)), value in zip(_RANGES.items(), values, strict=True):
        if value is not None and not low <= value <= high:
            raise UserError(f"--{flag} {value} is out of range. Use {low} to {high:,}.")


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
        notes.append(f"The reported prompt has no example of {some}.")
    return notes


def _rows(dataset: Dataset, questions: Questions) -> list[dict[str, Any]]:
    names, rows = dataset.labels, []
    for index, item in enumerate(dataset.items):
        answers = {kind: names[chosen[index]] for kind, chosen in questions.answers.items()}
        label = None if item.label is None else names[item.label]
        ours = {
            "label": label,
            "prediction": answers["prediction"],
            "correct": None if label is None else label == answers["prediction"],
            **{name: float(scores[index]) for name, scores in questions.risks.items()},
            **answers,
            **{
                f"p({name})": float(p)
                for name, p in zip(names, questions.probs[index], strict=True)
            },
        }
        row = {"row": item.row} | _renamed(item.fields, ["row", *ours]) | ours
        rows.append(row | _renamed(item.others, row))
    return sorted(rows, key=lambda row: -row["risk"])


def _renamed(cells: Mapping[str, str], taken: Collection[str]) -> dict[str, Any]:
    """The user's own columns keep their names, unless one of ours has it."""
    return {
        unused(f"input_{name}", {*taken, *cells}) if name in taken else name: cell
        for name, cell in cells.items()
    }
