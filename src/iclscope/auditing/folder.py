"""The folder that an audit writes, and who may write it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from functools import cached_property
from pathlib import Path

from iclscope.cache import Cache
from iclscope.errors import UserError
from iclscope.outputs import FolderKind, OutputFile, check_folder, claim_folder
from iclscope.runs.formats import read_record, write_record

PAGE = "report.html"
ITEMS = "items.csv"

_KIND = FolderKind("an audit's folder", markers=("scores/.audit",))


class AuditFolder:
    """The results of an audit, beside the scores from which it resumes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scores = path / "scores"
        self.figures = path / "figures"
        self._began = self.scores / "began.json"

    def check(self, inputs: Iterable[object]) -> None:
        """Refuse to write among somebody else's files, or over the data."""
        check_folder(self.path, _KIND)
        written = (self.path / ITEMS).resolve()
        for source in inputs:
            is_file = isinstance(source, str | os.PathLike)
            if is_file and Path(str(source)).expanduser().resolve() == written:
                raise UserError(f"This audit would write over {source}. Pass another --out.")

    @cached_property
    def began(self) -> date:
        """The day of the first audit here, for a chat template that prints the date."""
        with suppress(ValueError, TypeError):
            return date.fromisoformat(read_record(self._began, ("date",), "")["date"])
        return date.today()

    def cache(self) -> Cache:
        """Return the cache of scores. From its first use it holds the folder against others."""
        return Cache(self.scores / "replies.sqlite", claim=self._claim())

    def write(self, files: Mapping[str, str], data: str) -> list[str]:
        """Write the results of an audit of the rows whose fingerprint is `data`.

        Returns:
            A note on any files that were kept under another name.
        """
        moved = [OutputFile(self.path / name, data).write(text) for name, text in files.items()]
        kept = ", ".join(path.name for path in moved if path)
        if not kept:
            return []
        return [f"Files that were edited, or are of another audit, are kept as {kept}."]

    @contextmanager
    def _claim(self) -> Iterator[None]:
        with claim_folder(self.path, _KIND):
            write_record(self._began, {"date": self.began.isoformat()})
            yield
