"""What the commands that call a language model share: their flags, and their progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from iclscope.terminal import say

DATA, MODEL, SERVER = "Data", "Model", "Server"


def option(panel: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel)


Sheet = Annotated[str | None, option(DATA, "DATA's sheet in xlsx, or key in JSON.", "NAME")]
Encoding = Annotated[
    str | None, option(DATA, "Such as cp1252 or gbk. By default, it is detected.", "NAME")
]
Device = Annotated[str, option(MODEL, "auto, cpu, cuda or cuda:N.")]
BatchSize = Annotated[
    int | None, option(MODEL, "The most items in a pass. It does not change results.", "N")
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option(
        "--trust-remote-code", help="Run code that comes with the model.", rich_help_panel=MODEL
    ),
]
Server = Annotated[
    str | None,
    option(SERVER, "OpenAI-compatible, ending in /v1. Its key is $OPENAI_API_KEY.", "URL"),
]
Concurrency = Annotated[int, option(SERVER, "The most requests under way.", "N")]
Timeout = Annotated[float, option(SERVER, "The longest wait for one reply.", "SECONDS")]


@contextmanager
def shown_progress() -> Iterator[Callable[[int, int, float], None]]:
    """A live bar on a terminal, and a line now and then anywhere else."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from iclscope.auditing.progress import in_lines, progress_line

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
