"""`iclscope audit`."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from iclscope.cli import display, scoring
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.cli.scoring import DATA, MODEL, option
from iclscope.progress import ProgressDisplay
from iclscope.terminal import printable, say

if TYPE_CHECKING:
    from iclscope.auditing.choice import Kind
    from iclscope.auditing.summary import AuditSummary

_PROMPT = "Prompt"
_STUDY = "What is tried"
_ASCII = str.maketrans("−“”", '-""')


class SaidOnce:
    """Says lines while a command works, and afterwards prints only the notes that it has not."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, line: str) -> None:
        self._said.add(line)
        say(line.translate(_ASCII))

    def print_notes(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._said:
                display.paragraph(f"Note: {note}".translate(_ASCII))


def audit(
    data: Annotated[
        Path,
        typer.Argument(metavar="DATA", help="The rows, as CSV, TSV, JSON Lines, Parquet or xlsx."),
    ],
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="The language model: on the hub, in a folder, or on --server."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write. By default, one under runs/."),
    ] = None,
    examples: Annotated[
        Path | None,
        option(DATA, "Labelled rows to draw examples from, in place of DATA.", "FILE"),
    ] = None,
    text_column: Annotated[str, option(DATA, "The column of texts.", "NAME")] = "text",
    label_column: Annotated[
        str | None, option(DATA, "The column of labels. By default, label.", "NAME")
    ] = None,
    label_names: Annotated[
        str | None,
        option(DATA, "Words for the labels: negative,positive or HUM=person,LOC=place.", "A,B,..."),
    ] = None,
    sheet: scoring.Sheet = None,
    encoding: scoring.Encoding = None,
    template: Annotated[
        str, option(_PROMPT, r"The text of one example. \n is a new line, and {NAME} any column.")
    ] = r"Text: {text}\nLabel: {label}",
    instruction: Annotated[str | None, option(_PROMPT, "Text before the examples.")] = None,
    separator: Annotated[str, option(_PROMPT, "Text between the examples.")] = r"\n\n",
    chat: Annotated[
        bool | None, option(_PROMPT, "Use the model's chat template. By default, if it has one.")
    ] = None,
    shots: Annotated[
        int | None, option(_STUDY, "The most examples. By default 16, or as many as fit.", "N")
    ] = None,
    sets: Annotated[int, option(_STUDY, "How many sets of examples to try.", "N")] = 5,
    orders: Annotated[int, option(_STUDY, "How many orders of each set to try.", "N")] = 3,
    limit: Annotated[int | None, option(_STUDY, "Score N rows, drawn at random.", "N")] = None,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick",
            help="Only choose and calibrate, for far fewer requests.",
            rich_help_panel=_STUDY,
        ),
    ] = False,
    encoder: Annotated[
        str | None, option(_STUDY, "Also train a rival on this sentence encoder.", "NAME")
    ] = None,
    ship: Annotated[
        str | None,
        option(_STUDY, "Ship the prompt, rival or blend. By default, the best of them.", "KIND"),
    ] = None,
    max_error: Annotated[
        float | None, option(_STUDY, "The bound on the error that you need, to be advised on.", "R")
    ] = None,
    seed: Annotated[int, option(_STUDY, "The seed of every random draw.", "N")] = 0,
    device: scoring.Device = "auto",
    dtype: Annotated[
        str, option(MODEL, "The precision: auto, float32, bfloat16 or float16.")
    ] = "auto",
    batch_size: scoring.BatchSize = None,
    trust_remote_code: scoring.TrustRemoteCode = False,
    server: scoring.Server = None,
    replies: scoring.Replies = None,
    concurrency: scoring.Concurrency = 8,
    timeout: scoring.Timeout = 120,
    as_json: AsJson = False,
) -> None:
    """Test a few-shot prompt against trained rivals, and ship the best. A repeat resumes."""
    from iclscope.auditing import audit as auditing
    from iclscope.hardware import keep_freed_memory

    keep_freed_memory()
    name = re.sub(r"[^\w.]+", "-", f"audit-{data.name}-{Path(model).name}")[:80]
    lines = SaidOnce()
    with resumable(), ProgressDisplay() as progress:
        result = auditing.audit(
            data,
            model,
            examples=examples,
            text_column=text_column,
            label_column=label_column,
            label_names=label_names,
            sheet=sheet,
            encoding=encoding,
            template=_unescaped(template),
            instruction=instruction and _unescaped(instruction),
            separator=_unescaped(separator),
            chat=chat,
            shots=shots,
            sets=sets,
            orders=orders,
            limit=limit,
            quick=quick,
            encoder=encoder,
            ship=cast("Kind | None", ship),
            max_error=max_error,
            seed=seed,
            out=out or Path("runs") / name,
            device=device,
            dtype=dtype,
            batch_size=batch_size,
            trust_remote_code=trust_remote_code,
            server=server,
            replies=replies,
            concurrency=concurrency,
            timeout=timeout,
            progress=progress.scored,
            say=lines.say,
        )
    emit(as_json, result.summary, partial(_print, lines=lines))


def _unescaped(text: str) -> str:
    """The text with each `\\n` as a new line, since a shell passes that on as two characters."""
    return re.sub(r"\\([nt\\])", lambda m: {"n": "\n", "t": "\t", "\\": "\\"}[m[1]], text)


def _print(summary: "AuditSummary", lines: SaidOnce) -> None:
    for part in (*summary["headline"], *summary["advice"]):
        display.paragraph(part["verdict"].translate(_ASCII), style="bold")
        display.paragraph(part["evidence"].translate(_ASCII))
        print()
    lines.print_notes(summary["notes"])
    print(printable(f"Predictor: {summary['predictor']}"))
    print(printable(f"Items: {summary['csv']}"))
    print(printable(f"Report: {summary['report']}"))
