"""The one way to claim an output, so that nothing of a user's is overwritten or deleted.

A command writes either into a folder of its own, which `claim_folder` holds, or to a single
`OutputFile`, which may stand among other files and may be edited afterwards.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.identity import file_digest

_LOCK = ".lock"


class BusyError(UserError):
    """Another process holds the folder."""


@dataclass(frozen=True)
class FolderKind:
    """What a command's folder is called, and how to know one again.

    Attributes:
        name: What messages call it, as in "runs/a is not a sweep".
        markers: Paths in the folder, any of which shows it to be of this kind. A hidden one is an
            empty file that `claim_folder` makes. The command writes any other before all else.
        tolerated: Names that a folder may hold and still count as empty.
    """

    name: str
    markers: tuple[str, ...] = ()
    tolerated: frozenset[str] = frozenset()


def check_folder(folder: Path, kind: FolderKind, argument: str = "--out") -> None:
    """Refuse a folder that holds anything but this kind's own files. Nothing is written."""
    if any((folder / marker).exists() for marker in kind.markers):
        return
    visible = {entry.name for entry in folder.glob("[!.]*")}
    if folder.is_file() or visible - kind.tolerated:
        raise UserError(
            f"{folder} exists and is not {kind.name}. Pass a new or empty folder as {argument}."
        )


@contextmanager
def claim_folder(folder: Path, kind: FolderKind, argument: str = "--out") -> Iterator[None]:
    """Check the folder, make it, and hold it against other writers.

    The system lets go of the folder if this process dies.
    """
    check_folder(folder, kind, argument)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise BusyError(
            f"Another process is writing {folder}. Wait for it, or pass another {argument}."
        ) from error
    with held, _removed_afterwards(folder / _LOCK):
        for marker in (folder / name for name in kind.markers):
            if marker.name.startswith("."):
                marker.parent.mkdir(exist_ok=True)
                marker.touch()
        yield


@contextmanager
def _removed_afterwards(lock: Path) -> Iterator[None]:
    """Delete a lock's file while it is still held. `filelock` makes any waiter open a new one."""
    ours = lock.stat()
    try:
        yield
    finally:
        with suppress(OSError):
            # If the folder was moved meanwhile, the file at this path is another writer's.
            if os.path.samestat(ours, lock.stat()):
                lock.unlink()


class _Receipt(NamedTuple):
    """What was written to a file, and why. `sha256` is None while the file is being replaced."""

    cause: str
    sha256: str | None


class OutputFile:
    """A file that is replaced only if we wrote it, for the same cause, and nobody has edited it.

    A hidden receipt beside the file says what was written.

    Args:
        path: Where the file goes.
        cause: A `fingerprint` of what the file is the result of. The result of another cause is
            kept under another name.
    """

    def __init__(self, path: Path, cause: str = "") -> None:
        self.path = path
        self._cause = cause
        self._receipt_path = path.with_name(f".{path.name}.receipt")

    def check(self, argument: str = "--out", *, ours: bool = False) -> None:
        """Refuse somebody else's file, or one that was edited. Call it before any long work.

        Args:
            argument: The flag or argument that names the file, for the message.
            ours: Whether something else shows that we wrote the file, should it have no receipt.
        """
        if not self.path.exists():
            return
        receipt = self._receipt()
        remedy = f"Pass another {argument}, or move that file."
        if self.path.is_dir() or (receipt is None and not ours):
            raise UserError(f"This would write over {self.path}. {remedy}")
        if receipt and receipt.sha256 not in (None, file_digest(self.path)):
            raise UserError(f"{self.path} was edited, and this would write over it. {remedy}")

    def is_current(self) -> bool:
        """Whether the file holds just what was written for this cause."""
        return self.path.is_file() and self._receipt() == (self._cause, file_digest(self.path))

    def write(self, content: bytes | str | Iterator[str]) -> Path | None:
        """Write the file whole or not at all.

        Returns:
            The new name of the file that was there, if it had to be kept.
        """
        staged = self.path.with_name(f".{self.path.name}.new")
        write_atomically(staged, content)
        digest = file_digest(staged)
        kept = None
        if self.path.exists():
            present = file_digest(self.path)
            if present != digest and self._receipt() != (self._cause, present):
                kept = self.path.rename(self._free_name())
        self._write_receipt(None)
        staged.replace(self.path)
        self._write_receipt(digest)
        return kept

    def remove(self) -> None:
        """Delete the file if it is current. Any other stays."""
        if self.is_current():
            self.path.unlink()
            self._receipt_path.unlink()

    def _free_name(self) -> Path:
        names = (self.path.with_stem(f"{self.path.stem}.earlier-{n}") for n in count(1))
        return next(path for path in names if not path.exists())

    def _receipt(self) -> _Receipt | None:
        try:
            return _Receipt(**json.loads(self._receipt_path.read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            return None

    def _write_receipt(self, sha256: str | None) -> None:
        write_atomically(self._receipt_path, json.dumps(_Receipt(self._cause, sha256)._asdict()))
