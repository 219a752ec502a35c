"""`iclscope bayes`."""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from iclscope.cli import display, scoring
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.cli.scoring import MODEL, option
from iclscope.errors import UserError
from iclscope.report.words import metric
from iclscope.terminal import printable, say

_EFFORT = "Effort"
_COLUMNS = {
    "horizon": "horizon",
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
            metavar="RUN|SWEEP|FAMILY", help="A run's or a sweep's folder, or a family such as urn."
        ),
    ],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[task.KEY=VALUE]...", help="For a family.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A language model. For a run of your own model, its code."
        ),
    ] = None,
    learner: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="A function or an estimator.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="A run's kept step. By default, the last.")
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
        Path | None, typer.Option(metavar="DIR", help="By default, a folder under runs/.")
    ] = None,
    prompts: Annotated[int | None, option(_EFFORT, "Prompts behind each verdict.", "N")] = None,
    rollouts: Annotated[int | None, option(_EFFORT, "For each prompt. 0 skips them.", "N")] = None,
    horizon: Annotated[int | None, option(_EFFORT, "Examples that a rollout adds.", "N")] = None,
    seed: Annotated[int, option(_EFFORT, "Fixes the prompts and the rollouts.", "N")] = 0,
    template: Annotated[str | None, option(MODEL, "Text that ends in {draws}.", "TEXT")] = None,
    names: Annotated[str | None, option(MODEL, "Of the classes.", "A,B,...")] = None,
    separator: Annotated[str, option(MODEL, "Between two draws.", "TEXT")] = " ",
    chat: Annotated[bool | None, option(MODEL, "Ask in a chat, or as text to go on with.")] = None,
    device: scoring.Device = "auto",
    dtype: Annotated[str, option(MODEL, "auto, float32, bfloat16 or float16.")] = "auto",
    trust_remote_code: scoring.TrustRemoteCode = False,
    server: scoring.Server = None,
    concurrency: scoring.Concurrency = 8,
    timeout: scoring.Timeout = 120,
    as_json: AsJson = False,
) -> None:
    """Test whether a learner is Bayesian, and whether its prior suits. Repeat it to resume."""
    from iclscope.bayes_test import bayes as api
    from iclscope.hardware import keep_freed_memory
    from iclscope.tasks import FAMILIES
    from iclscope.training.recipes import parse_overrides
    from iclscope.training.run import Run

    keep_freed_memory()
    keys = parse_overrides(settings or ())
    if others := [key for key in keys if not key.startswith("task.") or key == "task.family"]:
        raise UserError(f"{others[0]} is not a key of the task. Write one like task.classes=3.")
    is_family = subject.lower() in FAMILIES and bool(model or learner or not Path(subject).is_dir())
    if learner and not is_family and Path(subject).is_dir():
        raise UserError(f"{subject} is a folder with a model of its own. Leave --learner out.")
    tested: Any
    if is_family or learner:
        if bool(model) == bool(learner):
            raise UserError(f"To test a learner on {subject}, pass one of --model and --learner.")
        tested, words = (
            model or learner,
            [subject, *(settings or ()), Path(model or learner or "").name],
        )
    else:
        tested = Run(subject, model=model, task=task)
        words = [Path(subject).resolve().name, *[str(step)] * (step is not None)]
    name = re.sub(r"[^\w.=]+", "-", "-".join(["bayes", *words, *filter(None, [split])]))[:100]
    own_keys = {key.removeprefix("task."): value for key, value in keys.items()}
    if own_keys and not (is_family or learner):
        raise UserError(f"A run has a task of its own, so leave {min(keys)} out.")
    with resumable(), redirect_stdout(sys.stderr):  # A learner may print.
        result = api.bayes(
            _from_file(learner) if learner else tested,
            api.family_task(subject, seed, own_keys) if is_family or learner else None,
            step=step,
            split=split,
            prompts=prompts,
            rollouts=rollouts,
            horizon=horizon,
            seed=seed,
            out=out or Path("runs", name),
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
    emit(as_json, result.summary, _print)


def _from_file(learner: str) -> str:
    if ".py:" not in learner:
        raise UserError(f"--learner {learner} names no function. Write it like my_file.py:predict.")
    return learner


def _print(summary: dict[str, Any]) -> None:
    display.paragraph(summary["headline"], style="bold")
    (_print_sweep if "runs" in summary else _print_learner)(summary)
    for note in summary["notes"]:
        display.paragraph(f"Note: {note}")
    print(printable(f"Report: {summary['report']}"))


def _print_sweep(summary: dict[str, Any]) -> None:
    from iclscope.bayes_test import sweep

    display.print_table(sweep.TITLES, map(sweep.in_words, summary["table"]), "left")


def _print_learner(summary: dict[str, Any]) -> None:
    display.paragraph(summary["finding"].removeprefix(summary["headline"]).strip())
    if remedy := summary["bayesian"]["remedy"]:
        print(*map(printable, f"To settle it: {remedy}".splitlines()), sep="\n")
    lines = [
        ("bayesian", summary["bayesian"]["verdict"], "Asks if any prior gives its predictions."),
        ("suited", summary["suited"]["verdict"], "Asks for both of the next two claims."),
    ]
    lines += [(claim["name"], claim["verdict"], claim["evidence"]) for claim in summary["claims"]]
    lines += [(claim["name"], "left out", claim["reason"]) for claim in summary["left_out"]]
    display.print_table(("claim", "verdict", "evidence"), lines, "left")
    if rows := summary["task_uncertainty"]["rows"]:
        display.paragraph("Uncertainty about the task:")
        shown = [key for key in _COLUMNS if any(row[key] is not None for row in rows)]
        display.print_table(
            ("examples", *map(_COLUMNS.__getitem__, shown)),
            (
                [str(r["examples"]), str(r["horizon"]), *(metric(r[k]) for k in shown[1:])]
                for r in rows
            ),
        )
