"""The run folder of a `Monitor`, which holds its readings and any weights that it keeps."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.outputs import FolderKind, check_folder, claim_folder
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row

TENSORBOARD = "tensorboard"

_RECORDS = ("config.yaml", "setup.json", "metrics.jsonl", "summary.json")
_EARLIER = "earlier"
# Other runs have a config too, so it marks a Monitor's folder only once it has been read.
_UNUSED = FolderKind("a Monitor's folder", tolerated=frozenset({TENSORBOARD, "weights"}))
_USED = FolderKind(_UNUSED.name, markers=("config.yaml",))


class MonitoredFolder:
    """Readings that a write would drop, as when a script is run again, go to `earlier/N`.

    The folder belongs to the monitor that began writing last, and an older one is refused. It stays
    where it is if the working directory changes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._folder = RunFolder(self.path)
        self.weights = self._folder.weights
        self._written: Sequence[Row] | None = None
        self._summary: str | None = None  # The fingerprint of the summary that was written last.
        check_folder(self.path, self._kind(), "out")

    def write(
        self,
        config: Mapping[str, Any],
        setup: Mapping[str, Any],
        rows: Sequence[Row],
        summary: Mapping[str, Any],
    ) -> None:
        """`rows` is the last write's list with more at its end, or else a history of its own."""
        untouched = self._summary is not None and self._summary == self._stored_summary()
        kind = _USED if untouched and self._folder.config_file.exists() else self._kind()
        with claim_folder(self.path, kind, "out"):
            if rows is not self._written or not untouched or kind is _UNUSED:
                self._make_room(rows, untouched)
                self._folder.write_config({"monitor": dict(config)})
                self._folder.write_setup(setup)
            self._folder.write_results(rows, summary)
            self._written, self._summary = rows, self._stored_summary()

    def weights_named_by_step(self, row: Row) -> Path | None:
        """The weights of a reading, if a release that named them by their step alone kept them.

        Such a name says nothing of the model, so the readings beside the file must include `row`.
        """
        name = f"step-{row['step']:08d}.safetensors"
        for folder in map(RunFolder, [*self.path.glob(f"{_EARLIER}/*"), self.path]):
            if row in (_stored_rows(folder) or ()):
                return (folder.weights if folder.weights.exists() else self.weights) / name
        return None

    def _kind(self) -> FolderKind:
        used = self._folder.config_file.exists() and "monitor" in self._folder.read_config()
        return _USED if used else _UNUSED

    def _stored_summary(self) -> str | None:
        path = self.path / "summary.json"
        return fingerprint(path) if path.is_file() else None

    def _make_room(self, rows: Sequence[Row], untouched: bool) -> None:
        """Set the stored readings aside, unless `rows` goes on from them."""
        stored, has_written = _stored_rows(self._folder), self._written is not None
        if has_written and stored == []:
            warnings.warn(
                f"{self.path} was moved away or deleted. All the readings so far are written there "
                "again, and later ones will follow them.",
                stacklevel=6,
            )
        if stored and untouched and stored[-1]["step"] == rows[-1]["step"]:
            stored = [row for row in stored if row["step"] < rows[-1]["step"]]  # It is read again.
        if stored is not None and list(rows[: len(stored)]) == stored:
            return
        if has_written and stored and not untouched:
            raise UserError(
                f"Another Monitor has since begun to write {self.path}. Give each its own out."
            )
        self._set_aside()

    def _set_aside(self) -> None:
        """Kept weights stay where they are, since their names tell one run's from another's."""
        target = next(p for n in count(1) if not (p := self.path / _EARLIER / str(n)).exists())
        target.mkdir(parents=True)
        for name in _RECORDS:
            if (self.path / name).exists():
                shutil.copy(self.path / name, target)
        for drawn in (self._folder.report, self._folder.figures):
            if drawn.exists():
                drawn.rename(target / drawn.name)


def _stored_rows(folder: RunFolder) -> list[Row] | None:
    """None if they cannot be read."""
    if not folder.config_file.exists():
        return []
    try:
        return folder.read_readings()[1]
    except UserError:
        return None
