"""`iclscope bayes`."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from iclscope.cli import display, scoring
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.cli.scoring import MODEL, option
from iclscope.errors import UserError
from iclscope.report.words import metric
from iclscope.terminal import printable, say

if TYPE_CHECKING:
    from iclscope.bayes_test.records import LearnerSummary, SweepSummary
    from iclscope.evaluation.records import RolloutRow
    from iclscope.tasks.base import Task
    from iclscope.training.run import Run

_EFFORT = "Effort"
_LONGEST_NAME = 100  # Of a folder that the command names itself.
_Column = Literal[
    "estimate", "exact_rollouts", "exact", "rank_correlation", "weight_rank_correlation"
]
_COLUMNS: dict[_Column, str] = {
    "estimate": "estimate",
    "exact_rollouts": "exact\nrollouts",
    "exact": "exact",
    "rank_correlation": "rank\ncorrelation",
    "weight_rank_correlation": "that of the\nweights' EU",
}


def bayes(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="RUN|SWEEP|FAMILY",
            help="The folder of a run or a sweep, or a task family such as urn.",
        ),
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[task.KEY=VALUE]...", help="Settings of the family, such as task.classes=3."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The language model to test on a family. For a run of your own model, its code.",
        ),
    ] = None,
    learner: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME", help="A function or an estimator to test on a family."
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(metavar="N", help="The kept step of the run to test. By default, the last."),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Test only this split, or only seen or new tasks."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="MODULE:CLASS", help="For a run of your own task, its code."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder for the page. By default, one under runs/."),
    ] = None,
    prompts: Annotated[
        int | None, option(_EFFORT, "The number of prompts behind each verdict.", "N")
    ] = None,
    rollouts: Annotated[
        int | None, option(_EFFORT, "The number of rollouts of each prompt. 0 skips them.", "N")
    ] = None,
    horizon: Annotated[
        int | None, option(_EFFORT, "The number of examples that a rollout adds.", "N")
    ] = None,
    seed: Annotated[int, option(_EFFORT, "The seed of the prompts and the rollouts.", "N")] = 0,
    template: Annotated[
        str | None, option(MODEL, "A language model's prompt, which ends in {draws}.", "TEXT")
    ] = None,
    names: Annotated[
        str | None, option(MODEL, "The classes' names. By default, 0, 1 and so on.", "A,B,...")
    ] = None,
    separator: Annotated[str, option(MODEL, "The text between two draws.", "TEXT")] = " ",
    chat: Annotated[bool | None, option(MODEL, "Ask in a chat, or as text to go on with.")] = None,
    device: scoring.Device = "auto",
    dtype: Annotated[
        str, option(MODEL, "What a local model computes in: auto, float32, bfloat16 or float16.")
    ] = "auto",
    trust_remote_code: scoring.TrustRemoteCode = False,
    server: scoring.Server = None,
    concurrency: scoring.Concurrency = 8,
    timeout: scoring.Timeout = 120,
    as_json: AsJson = False,
) -> None:
    """Test whether a learner is Bayesian, and whether its prior suits. Repeat it to resume."""
    from iclscope.bayes_test import bayes as api
    from iclscope.hardware import keep_freed_memory

    keep_freed_memory()
    settings = settings or []
    with resumable(), redirect_stdout(sys.stderr):  # A user's code may print.
        tested, own_task = _learner_and_task(subject, settings, model, learner, task, seed)
        words: list[object]
        if isinstance(tested, str):
            words = [subject, *settings, Path(tested).name, split]
        else:
            words = [Path(subject).resolve().name, step, split]
        diagnosis = api.bayes(
            tested,
            own_task,
            step=step,
            split=split,
            prompts=prompts,
            rollouts=rollouts,
            horizon=horizon,
            seed=seed,
            out=out or _default_folder(words),
            template=template and template.replace("\\n", "\n"),
            names=names,
            separator=separator.replace("\\n", "\n"),
            chat=chat,
            server=server,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            concurrency=concurrency,
            timeout=timeout,
            say=say,
        )
    emit(as_json, diagnosis.summary, _print)


def _learner_and_task(
    subject: str,
    settings: Sequence[str],
    model: str | None,
    learner: str | None,
    task: str | None,
    seed: int,
) -> "tuple[Run, None] | tuple[str, Task]":
    """Return the run that the arguments name, or else the learner's name and its family's task."""
    from iclscope.tasks import FAMILIES, task_for_learner
    from iclscope.training.recipes import parse_overrides
    from iclscope.training.run import Run

    keys = parse_overrides(settings)
    for key in keys:
        if not key.startswith("task.") or key == "task.family":
            raise UserError(f"{key} is not a key of the task. Write one like task.classes=3.")
    is_folder = Path(subject).is_dir()
    is_family = subject.lower() in FAMILIES and bool(model or learner or not is_folder)
    if not (is_family or learner):
        run = Run(subject, model=model, task=task)
        if keys:
            raise UserError(f"A run has a task of its own, so leave {min(keys)} out.")
        return run, None
    if is_folder and not is_family:
        raise UserError(f"{subject} is a folder with a model of its own. Leave --learner out.")
    tested = model or learner
    if not tested or (model and learner):
        raise UserError(f"To test a learner on {subject}, pass one of --model and --learner.")
    if learner and ".py:" not in learner:
        raise UserError(f"--learner {learner} names no function. Write it like my_file.py:predict.")
    own_keys = {key.removeprefix("task."): value for key, value in keys.items()}
    return tested, task_for_learner(subject, own_keys, seed)


def _default_folder(words: Sequence[object]) -> Path:
    given = [str(word) for word in words if word not in (None, "")]
    name = re.sub(r"[^\w.=]+", "-", "-".join(["bayes", *given]))
    return Path("runs", name[:_LONGEST_NAME])


def _print(summary: "LearnerSummary | SweepSummary") -> None:
    from iclscope.bayes_test import sweep

    display.paragraph(summary["headline"], style="bold")
    if "runs" in summary:
        display.print_table(sweep.TITLES, map(sweep.in_words, summary["table"]), "left")
    else:
        _print_verdicts(summary)
        _print_task_uncertainty(summary["task_uncertainty"]["rows"])
    for note in summary["notes"]:
        display.paragraph(f"Note: {note}")
    print(printable(f"Report: {summary['report']}"))


def _print_verdicts(summary: "LearnerSummary") -> None:
    display.paragraph(summary["finding"].removeprefix(summary["headline"]).strip())
    if remedy := summary["bayesian"]["remedy"]:
        print(*map(printable, f"To settle it: {remedy}".splitlines()), sep="\n")
    lines: list[tuple[str, str, str]] = [
        ("bayesian", summary["bayesian"]["verdict"], "Asks if any prior gives its predictions."),
        ("suited", summary["suited"]["verdict"], "Asks for both of the next two claims."),
    ]
    lines += [(claim["name"], claim["verdict"], claim["evidence"]) for claim in summary["claims"]]
    lines += [(claim["name"], "left out", claim["reason"]) for claim in summary["left_out"]]
    display.print_table(("claim", "verdict", "evidence"), lines, "left")


def _print_task_uncertainty(rows: "Sequence[RolloutRow]") -> None:
    if not rows:
        return
    shown = [column for column in _COLUMNS if any(row[column] is not None for row in rows)]
    lines = []
    for row in rows:
        values = [metric(row[column]) for column in shown]
        lines.append([str(row["examples"]), str(row["horizon"]), *values])
    display.paragraph("Task uncertainty:")
    display.print_table(("examples", "horizon", *(_COLUMNS[column] for column in shown)), lines)
