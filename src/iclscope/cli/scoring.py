"""The flags that the commands which call a language model share."""

from typing import Annotated, Any

import typer

DATA = "Data"
MODEL = "Model"
SERVER = "Server"


def option(panel: str, text: str, metavar: str | None = None) -> Any:
    """Return an option whose help is `text`, listed under the heading `panel`."""
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel)


Sheet = Annotated[
    str | None,
    option(DATA, "The sheet of an xlsx file to read, or the key of a JSON file.", "NAME"),
]
Encoding = Annotated[
    str | None,
    option(DATA, "The file's encoding, such as cp1252 or gbk. By default, it is detected.", "NAME"),
]
Device = Annotated[str, option(MODEL, "Where a local model runs: auto, cpu, cuda or cuda:N.")]
BatchSize = Annotated[
    int | None, option(MODEL, "The most rows in one forward pass. It changes no result.", "N")
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option(
        "--trust-remote-code", help="Run code that comes with the model.", rich_help_panel=MODEL
    ),
]
Server = Annotated[
    str | None,
    option(
        SERVER,
        "The address of an OpenAI-compatible server, ending in /v1. Its key is $OPENAI_API_KEY.",
        "URL",
    ),
]
Concurrency = Annotated[int, option(SERVER, "The most requests that are under way at once.", "N")]
Timeout = Annotated[float, option(SERVER, "The longest wait for one reply.", "SECONDS")]
Replies = Annotated[
    int | None,
    option(
        SERVER,
        "Score each prompt by N sampled replies, and not by log-probabilities. By default, only a "
        "server that gives none is sampled, 8 times.",
        "N",
    ),
]
