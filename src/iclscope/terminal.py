"""Lines on standard error, which leaves standard output to a command's result."""

import os
import sys


def say(message: str) -> None:
    """Progress that nobody reads any more, as after `| head`, must not end the work."""
    try:
        print(printable(message), file=sys.stderr, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def printable(text: str) -> str:
    """Text from a file or a path must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
