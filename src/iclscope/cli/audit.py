"""`iclscope audit`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from iclscope.cli import display, scoring
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.cli.scoring import DATA, MODEL, option
from iclscope.progress import ProgressDisplay
from iclscope.terminal import printable, say

_PROMPT, _STUDY = "Prompt", "What is tried"
_ASCII = str.maketrans("−“”", '-""')


def audit(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="CSV, TSV, JSON Lines, Parquet or xlsx.")
    ],
    model: Annotated[
        str, typer.Option(metavar="NAME", help="On the hub, in a folder, or on --server.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, a folder under runs/.")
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
        str, option(_PROMPT, r"One example. \n is a new line, and {NAME} any column.")
    ] = r"Text: {text}\nLabel: {label}",
    instruction: Annotated[str | None, option(_PROMPT, "Text before the examples.")] = None,
    separator: Annotated[str, option(_PROMPT, "Text between the examples.")] = r"\n\n",
    chat: Annotated[
        bool | None, option(_PROMPT, "Use the model's chat template. By default, if it has one.")
    ] = None,
    shots: Annotated[
        int | None, option(_STUDY, "The most examples. By default 16, or as many as fit.", "N")
    ] = None,
    sets: Annotated[int, option(_STUDY, "Sets of examples.", "N")] = 5,
    orders: Annotated[int, option(_STUDY, "Orders of each set.", "N")] = 3,
    limit: Annotated[int | None, option(_STUDY, "Score N rows, drawn at random.", "N")] = None,
    seed: Annotated[int, option(_STUDY, "Decides every draw.", "N")] = 0,
    device: scoring.Device = "auto",
    dtype: Annotated[str, option(MODEL, "auto, float32, bfloat16 or float16.")] = "auto",
    batch_size: scoring.BatchSize = None,
    trust_remote_code: scoring.TrustRemoteCode = False,
    server: scoring.Server = None,
    concurrency: scoring.Concurrency = 8,
    timeout: scoring.Timeout = 120,
    as_json: AsJson = False,
) -> None:
    """Choose and test a few-shot prompt on your data. The same command again resumes."""
    from iclscope.auditing import audit as auditing
    from iclscope.hardware import keep_freed_memory

    keep_freed_memory()
    name = re.sub(r"[^\w.]+", "-", f"audit-{data.name}-{Path(model).name}")[:80]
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
            seed=seed,
            out=out or Path("runs") / name,
            device=device,
            dtype=dtype,
            batch_size=batch_size,
            trust_remote_code=trust_remote_code,
            server=server,
            concurrency=concurrency,
            timeout=timeout,
            progress=progress.scored,
            say=say,
        )
    emit(as_json, result.summary, _print)


def _unescaped(text: str) -> str:
    """A shell passes `\\n` on as two characters."""
    return re.sub(r"\\([nt\\])", lambda m: {"n": "\n", "t": "\t", "\\": "\\"}[m[1]], text)


def _print(summary: dict[str, Any]) -> None:
    for part in (*summary["headline"], *summary["advice"]):
        display.paragraph(part["verdict"].translate(_ASCII), style="bold")
        display.paragraph(part["evidence"].translate(_ASCII))
        print()
    for note in summary["notes"]:
        display.paragraph(f"Note: {note}")
    for name, key in (("Predictor", "predictor"), ("Items", "csv"), ("Report", "report")):
        print(printable(f"{name}: {summary[key]}"))
