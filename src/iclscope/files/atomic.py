"""Writes that a reader, or a restart after a crash, sees whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes | str | Iterator[str]) -> None:
    """Replace `path` with `content` or its pieces. On any failure it keeps what it held."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # Left by a killed writer.
        with partial.open("xb") as file:
            for piece in [content] if isinstance(content, bytes | str) else content:
                file.write(piece.encode() if isinstance(piece, str) else piece)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def append_durably(path: Path, content: bytes, start: int) -> None:
    """Write `content` from byte `start` on, in place of whatever a killed writer left there.

    A reader needs some other file to tell it how much of this one counts.
    """
    try:
        with path.open("r+b" if start else "wb") as file:
            file.seek(start)
            file.write(content)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
