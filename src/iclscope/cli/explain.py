"""`iclscope explain`."""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iclscope.cli import display, scoring
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.cli.scoring import MODEL, option
from iclscope.errors import UserError
from iclscope.terminal import printable

if TYPE_CHECKING:
    from iclscope.mechanisms.records import ExplainSummary

_PROMPTS = "Prompts"


def explain(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="RUN|FAMILY", help="A run's folder, or for a language model urn or markov."
        ),
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[task.KEY=VALUE]...", help="The keys of a family's task."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A language model, or for a run of your backbone FILE.py:Class."
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="MODULE:CLASS", help="The code of a run's task, if it is your own."),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(metavar="N", help="The one kept step to measure. By default, all are."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write. By default, one under runs/."),
    ] = None,
    split: Annotated[
        str | None,
        option(_PROMPTS, "The split to draw prompts from. By default, the held-out one.", "NAME"),
    ] = None,
    prompts: Annotated[
        int | None,
        option(
            _PROMPTS,
            "The number of prompts to decode, from 24 to 65,536. More give better linear probes "
            "and narrower intervals. A run takes 320 to 1,536, and a language model 192.",
            "N",
        ),
    ] = None,
    seed: Annotated[int, option(_PROMPTS, "The seed that fixes the prompts.", "N")] = 0,
    template: Annotated[
        str | None, option(MODEL, "A language model's text, which ends in {draws}.", "TEXT")
    ] = None,
    names: Annotated[
        str | None, option(MODEL, "What that text calls the classes, one token each.", "A,B,...")
    ] = None,
    separator: Annotated[str, option(MODEL, "The text between two draws.", "TEXT")] = " ",
    device: scoring.Device = "auto",
    dtype: Annotated[
        str, option(MODEL, "A language model's precision: auto, float32, bfloat16 or float16.")
    ] = "auto",
    trust_remote_code: scoring.TrustRemoteCode = False,
    as_json: AsJson = False,
) -> None:
    """Find how a model does it: its heads, what it holds, and what it needs. Repeat to resume."""
    from iclscope.hardware import keep_freed_memory
    from iclscope.mechanisms import explain as api
    from iclscope.training.recipes import parse_overrides

    keep_freed_memory()
    keys = parse_overrides(settings or ())
    for key in keys:
        if key.removeprefix("task.") not in api.FAMILY_KEYS or not key.startswith("task."):
            choices = ", ".join(f"task.{name}" for name in api.FAMILY_KEYS)
            raise UserError(f"{key} is not a key of an urn or a chain. Choose from {choices}.")
    if api.is_family(subject, model):
        words = [subject, *(settings or ()), Path(model or "").name]
    else:
        words = [Path(subject).resolve().name]
    words += [str(part) for part in (step, split) if part is not None]
    name = re.sub(r"[^\w.=]+", "-", "-".join(["explain", *words]))[:100]
    with resumable(), redirect_stdout(sys.stderr):  # A user's class may print.
        explanation = api.explain(
            subject,
            model=model,
            task=task,
            step=step,
            split=split,
            prompts=prompts,
            seed=seed,
            out=out or Path("runs", name),
            template=template and template.replace("\\n", "\n"),
            names=names,
            separator=separator.replace("\\n", "\n"),
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            progress=True,
            **{key.removeprefix("task."): value for key, value in keys.items()},
        )
    emit(as_json, explanation.summary, _print)


def _print(summary: "ExplainSummary") -> None:
    display.paragraph(summary["finding"], style="bold")
    lines = [[claim["name"], claim["verdict"], claim["evidence"]] for claim in summary["claims"]]
    lines += [[part["name"], "left out", part["reason"]] for part in summary["left_out"]]
    display.print_table(("claim", "verdict", "evidence"), lines, "left")
    if summary["heads"]:
        print("L0H5 is head 5 of layer 0, each counted from 0.")
    print(printable(f"Report: {summary['report']}"))
