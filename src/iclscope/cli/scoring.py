"""What the commands that call a language model share: their flags."""

from typing import Annotated, Any

import typer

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
