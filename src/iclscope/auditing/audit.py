"""The audit, from the user's rows to the page: plan, score, choose, test, and write it all down."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from iclscope.auditing import predictor
from iclscope.auditing.assessment import Assessment
from iclscope.auditing.choice import (
    Contest,
    Kind,
    PromptCandidate,
    TrainingRows,
    best_prompt,
    prompt_candidates,
)
from iclscope.auditing.data import Dataset, Item, read_dataset
from iclscope.auditing.design import PromptDesign, draw_design
from iclscope.auditing.features import SentenceEncoder, text_of
from iclscope.auditing.fitting import fit_to_window, usable_examples
from iclscope.auditing.folder import ITEMS, PAGE, AuditFolder
from iclscope.auditing.guarantee import check_share
from iclscope.auditing.labels import Names
from iclscope.auditing.measuring import (
    Experiment,
    FullScoring,
    QuickScoring,
    ServerSummary,
    server_summary,
)
from iclscope.auditing.questions import PromptFindings, Questions, count_labels, unasked
from iclscope.auditing.report.advice import advice
from iclscope.auditing.report.headline import headline, warning
from iclscope.auditing.report.items import item_rows
from iclscope.auditing.report.notes import cautions, row_notes
from iclscope.auditing.report.page import audit_files
from iclscope.auditing.shipping import build_predictor
from iclscope.auditing.split import FEWEST, FEWEST_TO_CHOOSE, Split, draw_split
from iclscope.auditing.summary import Audit, AuditFigures, AuditSummary
from iclscope.cache import Cache
from iclscope.errors import UserError, suggestion
from iclscope.files.extras import require
from iclscope.files.tables import Source
from iclscope.identity import fingerprint
from iclscope.llm import templates
from iclscope.llm.interface import LanguageModel, Scores
from iclscope.llm.local import LocalModel
from iclscope.llm.spec import ModelSpec, check_range, open_model
from iclscope.progress import Progress, Say, Tally
from iclscope.runs.formats import record_text
from iclscope.runs.migrations import import_score_files
from iclscope.threads import sharing_cores
from iclscope.version import __version__

SHOTS = 16

_RANGES = {"shots": (0, 1000), "sets": (1, 100), "orders": (1, 100), "limit": (1, 10**9)}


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
    quick: bool = False,
    encoder: str | os.PathLike[str] | None = None,
    ship: Kind | None = None,
    max_error: float | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    server: str | None = None,
    replies: int | None = None,
    concurrency: int = 8,
    timeout: float = 120,
    progress: Progress | None = None,
    say: Say | None = None,
) -> Audit:
    """Find the best way to label rows like these: a few-shot prompt, a trained rival, or a blend.

    The winner is tested on other rows, which also bound its error. Unless it is `quick`, the audit
    also asks whether more examples help, whether their order matters, whether the model reads their
    labels, whether it is biased to one, and which answers are unsafe.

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

    Returns:
        An `Audit`, with the findings, the scored rows, and the predictor that `predict` takes.

    Raises:
        ValueError: For a mistake in the input, with the cause and the fix.

    Example:
        >>> result = iclscope.audit("examples/reviews.csv", "distilgpt2", shots=2, quick=True)
        >>> result.summary["chosen"]["kind"] in ("prompt", "rival", "blend")
        True
        >>> low, high = result.summary["chosen"]["interval"]  # Of its accuracy on the test rows.
    """
    say = say or (lambda _: None)
    settings = _Settings(shots, sets, orders, limit, quick, ship, max_error, seed)
    spec = ModelSpec(
        model=model,
        tokenizer=tokenizer,
        server=server,
        device=device,
        dtype=dtype,
        batch_size=batch_size,
        trust_remote_code=trust_remote_code,
        concurrency=concurrency,
        timeout=timeout,
        replies=replies,
    )
    form = templates.Template(template)
    columns = {name: text_column if name == "text" else name for name in form.fields}
    dataset = read_dataset(data, examples, columns, label_column, label_names, sheet, encoding)
    for note in dataset.notes:  # A file that was misread is best known before the wait.
        say(note)
    split = settings.split(dataset)
    folder = None if out is None else AuditFolder(Path(out).expanduser())
    if folder:
        folder.check([data, examples])
    training = settings.training_rows(split, len(dataset.labels), encoder, spec)

    cache = folder.cache() if folder else Cache()
    today = folder.began if folder else None
    with cache, open_model(spec, cache, chat=chat, today=today) as opened:
        prompter = templates.Prompter(
            form, dataset.labels, instruction, separator, opened.chat, opened.literal
        )
        design, notes = settings.design(split, prompter, opened)
        if folder:
            cache.open()
            import_score_files(folder.scores, cache)
        experiment = Experiment(opened, prompter, design, split, seed)
        score = _score_quickly if quick else _score_fully
        scored = score(experiment, progress, say)
        result = _conclude(dataset, experiment, scored, training, settings, notes)
        if folder:
            _save(result, dataset, folder)
    return result


@dataclass(frozen=True)
class _Settings:
    """What an audit tries. The fields are the arguments of `audit` with the same names."""

    shots: int | None
    sets: int
    orders: int
    limit: int | None
    quick: bool
    ship: Kind | None
    max_error: float | None
    seed: int

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        check_share("--max-error", self.max_error, 0.05)
        if self.ship is not None and self.ship not in get_args(Kind):
            hint = suggestion(self.ship, get_args(Kind))
            raise UserError(f"--ship {self.ship} is not an option. {hint}")

    @property
    def most_shots(self) -> int:
        return SHOTS if self.shots is None else self.shots

    def split(self, data: Dataset) -> Split:
        """Draw the test rows, the choosing rows and the examples."""
        least = min(SHOTS, len(data.items) // 2) if self.shots is None else self.shots
        split = draw_split(data, self.sets * self.most_shots, least, self.limit, self.seed)
        self._check_enough(split.examples, split.shortage)
        return split

    def training_rows(
        self, split: Split, labels: int, encoder: str | os.PathLike[str] | None, spec: ModelSpec
    ) -> TrainingRows:
        """Gather what the rivals need, so that any lack shows before the model is paid for."""
        if self.ship == "prompt":
            if encoder is not None:
                raise UserError("--ship prompt trains no rival. Leave out either it or --encoder.")
            return TrainingRows(split, labels, None, self.seed)
        require("sklearn", "server" if spec.server else "llm")
        loaded = None
        if encoder is not None:
            loaded = SentenceEncoder(str(encoder), spec.device, spec.trust_remote_code)
        rows = TrainingRows(split, labels, loaded, self.seed)
        if self.ship and not (rows.trainings and len(split.choosing)):
            raise UserError(
                f"--ship {self.ship} needs {FEWEST} labelled items, and beside the test rows "
                f"{FEWEST_TO_CHOOSE} different texts with two labels among them. Label more rows."
            )
        if loaded and rows.trainings:
            loaded.remember(text_of(item.fields) for item in (*rows.items, *split.items))
        return rows

    def design(
        self, split: Split, prompter: templates.Prompter, model: LanguageModel
    ) -> tuple[PromptDesign, list[str]]:
        """Return the prompts to try, and notes on whatever the model made the audit give up."""

        def draw(pool: Sequence[Item], shots: int) -> PromptDesign:
            count = min(shots, len(pool))
            labels = len(prompter.labels)
            design = draw_design(pool, labels, count, self.sets, self.orders, self.seed)
            return design.quick() if self.quick else design

        wanted = self.most_shots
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


@dataclass(frozen=True)
class _PromptScores:
    """What the language model was asked.

    Attributes:
        best: The best candidate's scores on every item.
        questions: The comparisons between prompts, which a quick audit does not make.
    """

    candidates: list[PromptCandidate]
    best: Scores
    findings: PromptFindings
    server: ServerSummary | None
    questions: Questions | None = None
    laplace_inputs: int | None = None


def _score_fully(experiment: Experiment, progress: Progress | None, say: Say) -> _PromptScores:
    split = experiment.split
    scoring = FullScoring(experiment)
    _say_plan(experiment, scoring, say)
    measured = scoring.measure(Tally(scoring.total, progress))
    candidates = list(prompt_candidates(measured.offered, split.choosing))
    first = candidates[0].answers(measured.offered[0].items)
    unanswered = np.flatnonzero(first.guesses < 0).tolist()
    shots = experiment.design.shots
    questions = Questions(measured, split.truth, shots, split.distinct.tolist(), unanswered)
    return _PromptScores(
        candidates=candidates,
        best=best_prompt(candidates, split.truth[split.choosing]).scored.items,
        findings=questions.findings(),
        server=measured.server,
        questions=questions,
        laplace_inputs=None if measured.laplace is None else measured.laplace_inputs,
    )


def _score_quickly(experiment: Experiment, progress: Progress | None, say: Say) -> _PromptScores:
    split = experiment.split
    scoring = QuickScoring(experiment)
    _say_plan(experiment, scoring, say)
    tally = Tally(scoring.total, progress)
    prompts = scoring.score_candidates(tally)
    candidates = list(prompt_candidates(prompts, np.arange(len(split.choosing))))
    best = best_prompt(candidates, split.truth[split.choosing])
    scores = scoring.score_best(best.scored.prompt, tally)
    counts = count_labels(split.truth[split.distinct], len(experiment.prompter.labels))
    label_mass = float(best.answers(scores).masses[split.distinct].mean())
    server = server_summary(experiment.model, [scores], [best.scored])
    return _PromptScores(candidates, scores, unasked(counts, label_mass), server)


def _say_plan(experiment: Experiment, scoring: FullScoring | QuickScoring, say: Say) -> None:
    """Say what is about to be done, and at what cost."""
    model = experiment.model
    design = experiment.design
    about = model.describe()
    where = about.get("route") or f"{about['device']}, {about['dtype']}"
    say(
        f"Auditing {model.name} on {len(experiment.split.items):,} items, under "
        f"{len(list(design.prompts()))} prompts of up to {design.shots} examples ({where})."
    )
    if cost := model.cost(scoring.requests()):
        say(cost)
    if isinstance(model, LocalModel) and (model.encoder.seq2seq or not model.scorer.shares):
        say("This model cannot reuse the examples' cache, so every prompt is read in full.")


def _conclude(
    data: Dataset,
    experiment: Experiment,
    scored: _PromptScores,
    training: TrainingRows,
    settings: _Settings,
    design_notes: list[str],
) -> Audit:
    """Choose the predictor, test it, and put the findings in words."""
    contest = Contest(experiment.split, scored.candidates, scored.best, training, settings.ship)
    first = None
    if scored.questions:
        first = scored.candidates[0].answers(scored.candidates[0].scored.items)
    assessment = Assessment(contest, data.labels, first, settings.max_error)
    figures = _figures(data, experiment, scored, contest, assessment)
    summary: AuditSummary = {
        **figures,
        "headline": headline(figures),
        "advice": advice(figures),
        "notes": [
            *cautions(figures),
            *data.notes,
            *experiment.split.notes,
            *design_notes,
            *row_notes(experiment, contest.winner.answers),
        ],
    }
    shipped = build_predictor(
        contest, experiment, data, figures["chosen"], assessment.calibration, warning(figures)
    )
    return Audit(summary, item_rows(data.labels, contest, scored.questions), shipped)


def _figures(
    data: Dataset,
    experiment: Experiment,
    scored: _PromptScores,
    contest: Contest,
    assessment: Assessment,
) -> AuditFigures:
    model = experiment.model
    design = experiment.design
    described = model.describe()
    best = experiment.written(contest.best_prompt.scored.prompt)
    figures: AuditFigures = {
        "model": model.name,
        "server": scored.server,
        "data": data.source,
        "items": len(experiment.split.items),
        "labels": data.labels,
        "shots": design.shots,
        "sets": len(design.grid),
        "orders": len(design.grid[0]),
        "seed": experiment.seed,
        "quick": scored.questions is None,
        "chat": model.chat,
        "prompt": experiment.written(design.grid[0][0]),
        **scored.findings,
        "chosen": assessment.chosen(best if model.chat else best.rstrip(" ")),
        "best_prompt": assessment.best_prompt(),
        "rivals": assessment.rivals(),
        "worth": assessment.worth(),
        "classes": assessment.classes,
        "confusion": assessment.confusion(),
        "laplace_inputs": scored.laplace_inputs,
        "device": described.get("device"),
        "dtype": described.get("dtype"),
        "version": __version__,
    }
    if figures["quick"]:
        figures["accuracy"] = figures["chosen"]["accuracy"]
    return figures


def _save(result: Audit, data: Dataset, folder: AuditFolder) -> None:
    """Write the results, and add to the summary where they are."""
    summary = result.summary
    summary["predictor"] = str(folder.path / predictor.FILE)
    files = audit_files(summary, result.rows, folder.figures)
    files[predictor.FILE] = record_text(result.predictor)
    rows = fingerprint([(item.fields, item.label) for item in data.items])
    summary["notes"] += folder.write(files, rows)
    summary["dir"] = str(folder.path)
    summary["report"] = str(folder.path / PAGE)
    summary["csv"] = str(folder.path / ITEMS)
