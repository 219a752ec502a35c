"""`iclscope audit`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from iclscope.cli import display
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.terminal import say

_DATA, _PROMPT, _STUDY, _MODEL = "Data", "Prompt", "What is tried", "Model"
_ASCII = str.maketrans("−“”", '-""')


def _option(panel: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel)


def audit(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="CSV, TSV, JSON Lines or xlsx: a text a row.")
    ],
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A causal model on the hub, or in a folder.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, a folder under runs/.")
    ] = None,
    examples: Annotated[
        Path | None,
        _option(_DATA, "Labelled rows to draw examples from, in place of DATA.", "FILE"),
    ] = None,
    text_column: Annotated[str, _option(_DATA, "The column of texts.", "NAME")] = "text",
    label_column: Annotated[
        str | None, _option(_DATA, "The column of labels. By default, label.", "NAME")
    ] = None,
    label_names: Annotated[
        str | None, _option(_DATA, "Such as negative,positive or 0=negative,1=positive.", "A,B,...")
    ] = None,
    sheet: Annotated[
        str | None, _option(_DATA, "DATA's sheet in xlsx, or key in JSON.", "NAME")
    ] = None,
    encoding: Annotated[
        str | None, _option(_DATA, "Such as cp1252 or gbk. By default, it is detected.", "NAME")
    ] = None,
    template: Annotated[
        str, _option(_PROMPT, r"One example. \n is a new line, and {NAME} any column.")
    ] = r"Text: {text}\nLabel: {label}",
    instruction: Annotated[str | None, _option(_PROMPT, "Text before the examples.")] = None,
    separator: Annotated[str, _option(_PROMPT, "Text between the examples.")] = r"\n\n",
    chat: Annotated[
        bool | None, _option(_PROMPT, "Use the model's chat template. By default, if it has one.")
    ] = None,
    shots: Annotated[
        int | None, _option(_STUDY, "The most examples. By default 16, or as many as fit.", "N")
    ] = None,
    sets: Annotated[int, _option(_STUDY, "Sets of examples.", "N")] = 5,
    orders: Annotated[int, _option(_STUDY, "Orders of each set.", "N")] = 3,
    limit: Annotated[int | None, _option(_STUDY, "Score N rows, drawn at random.", "N")] = None,
    seed: Annotated[int, _option(_STUDY, "Decides every draw.", "N")] = 0,
    device: Annotated[str, _option(_MODEL, "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, _option(_MODEL, "auto, float32, bfloat16 or float16.")] = "auto",
    batch_size: Annotated[
        int | None, _option(_MODEL, "The most items in a pass. It does not change results.", "N")
    ] = None,
    trust_remote_code: Annotated[
        bool,
        typer.Option(
            "--trust-remote-code",
            help="Run code that comes with the model.",
            rich_help_panel=_MODEL,
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Audit a language model's few-shot prompt on your data. The same command again resumes."""
    from iclscope.auditing import audit as auditing
    from iclscope.hardware import keep_freed_memory

    keep_freed_memory()
    name = re.sub(r"[^\w.]+", "-", f"audit-{data.name}-{Path(model).name}")[:80]
    with resumable(), _progress() as progress:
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
            progress=progress,
            say=say,
        )
    emit(as_json, result.summary, _print)


def _unescaped(text: str) -> str:
    """A shell passes `\\n` on as two characters."""
    return re.sub(r"\\([nt\\])", lambda m: {"n": "\n", "t": "\t", "\\": "\\"}[m[1]], text)


@contextmanager
def _progress() -> Iterator[Callable[[int, int, float], None]]:
    """A live bar on a terminal, and a line now and then anywhere else."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from iclscope.auditing.jobs import in_lines, progress_line

    console = Console(stderr=True)
    columns = (BarColumn(bar_width=None), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("")

    def show(done: int, total: int, left: float) -> None:
        bar.update(task, completed=done, total=total, description=progress_line(done, total, left))
        bar.start()

    try:
        yield show if console.is_terminal else in_lines(say)
    finally:
        if bar.live.is_started:
            bar.stop()


def _print(summary: dict[str, Any]) -> None:
    from iclscope.report.audit.advice import written

    for part in summary["advice"]:
        display.paragraph(part["verdict"].translate(_ASCII), style="bold")
        display.paragraph(part["evidence"].translate(_ASCII))
        print()
    for note in summary["notes"]:
        display.paragraph(f"Note: {note}")
    if accuracies := summary["accuracies"]:
        print(f"Accuracy on {summary['labelled']:,} items: {written(accuracies['prediction'])}")
    print(display.printable(f"Items: {summary['csv']}"))
    print(display.printable(f"Report: {summary['report']}"))
