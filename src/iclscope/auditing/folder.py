"""The folder that an audit writes, and who may write it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import cached_property
from pathlib import Path

from iclscope.errors import UserError
from iclscope.files.folders import is_foreign
from iclscope.files.locking import sole_writer
from iclscope.runs.formats import read_record, write_record


class AuditFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scores = path / "scores"
        self.replies = self.scores / "replies.sqlite"
        self._marker, self._began = self.scores / ".audit", self.scores / "began.json"

    def check(self, inputs: Iterable[object]) -> None:
        """Refuse to write among somebody else's files, or over the data."""
        if is_foreign(self.path, self._marker):
            raise UserError(
                f"{self.path} is not an audit's folder. Pass a new or empty one as --out."
            )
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
    def lock(self) -> Iterator[None]:
        """Hold the folder against other writers."""
        self.scores.mkdir(parents=True, exist_ok=True)
        self._marker.touch()
        with sole_writer(self.path, "audit"):
            write_record(self._began, {"date": self.began.isoformat()})
            yield
