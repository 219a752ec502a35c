"""What every command shares: the `--json` flag, and how a result is printed."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer

from iclscope.terminal import say

Record = TypeVar("Record")

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as seed=1 or posterior=ivon."),
]


def emit(as_json: bool, record: Record, printer: Callable[[Record], None]) -> None:
    """Print a command's result as one strict JSON object, or else for a reader by `printer`."""
    if as_json:
        print(json.dumps(record, allow_nan=False))
    else:
        printer(record)


@contextmanager
def resumable() -> Iterator[None]:
    """Say how to resume, if the work inside is interrupted."""
    try:
        yield
    except KeyboardInterrupt:
        say("Interrupted. Repeat the command to resume.")
        raise
