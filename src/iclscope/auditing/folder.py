"""The folder that an audit writes, and who may write it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from functools import cached_property
from pathlib import Path

from iclscope.errors import UserError
from iclscope.outputs import FolderKind, OutputFile, check_folder, claim_folder
from iclscope.runs.formats import read_record, write_record

_KIND = FolderKind("an audit's folder", markers=("scores/.audit",))


class AuditFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scores = path / "scores"
        self.replies = self.scores / "replies.sqlite"
        self.figures = path / "figures"
        self._began = self.scores / "began.json"

    def check(self, inputs: Iterable[object]) -> None:
        """Refuse to write among somebody else's files, or over the data."""
        check_folder(self.path, _KIND)
        written = (self.path / "items.csv").resolve()
        for source in inputs:
            if (
                isinstance(source, str | os.PathLike)
                and Path(source).expanduser().resolve() == written
            ):
                raise UserError(f"This audit would write over {source}. Pass another --out.")

    @cached_property
    def began(self) -> date:
        """The day of the first audit here, for a chat template that prints the date."""
        with suppress(ValueError, TypeError):
            return date.fromisoformat(read_record(self._began, ("date",), "")["date"])
        return date.today()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder against other writers."""
        with claim_folder(self.path, _KIND):
            write_record(self._began, {"date": self.began.isoformat()})
            yield

    def write(self, files: Mapping[str, str], data: str) -> list[str]:
        """Write the results of an audit of the rows whose fingerprint is `data`.

        Returns:
            A note on any files that were kept under another name.
        """
        moved = (OutputFile(self.path / name, data).write(text) for name, text in files.items())
        if not (kept := [path.name for path in moved if path]):
            return []
        return [f"Files that were edited, or are of another audit, are kept as {', '.join(kept)}."]
