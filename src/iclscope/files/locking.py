"""One writer to a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from iclscope.errors import UserError

LOCK = ".lock"


class BusyError(UserError):
    """Another process holds the folder."""


@contextmanager
def sole_writer(folder: Path, rival: str) -> Iterator[None]:
    """Hold `folder`, or say that another `rival` does. The system lets go if this process dies."""
    try:
        held = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise BusyError(
            f"Another {rival} is writing {folder}. Wait for it, or pass another --out."
        ) from error
    with held:
        yield
