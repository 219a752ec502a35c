"""The run folder of a `Monitor`, which holds its readings and any weights that it keeps."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row

_RECORDS = ("config.yaml", "setup.json", "metrics.jsonl", "summary.json")
TENSORBOARD = "tensorboard"


class MonitoredFolder:
    """Readings that a write would drop, as when a script is run again, go to `earlier/N`.

    It stays where it is if the working directory changes, and follows a change of its name.
    """

    _written: Sequence[Row] | None
    _identity: tuple[int, int] | None

    def __init__(self, path: Path) -> None:
        self._open(path.absolute())

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def weights(self) -> Path:
        return self._folder.weights

    def write(
        self,
        config: Mapping[str, Any],
        setup: Mapping[str, Any],
        rows: Sequence[Row],
        summary: Mapping[str, Any],
    ) -> None:
        """`rows` is the last write's list with more at its end, or else a history of its own."""
        if self._written is not None and self._identity != _identity(self.path):
            self._follow()
        if rows is not self._written or not self._folder.config_file.exists():
            before = self._stored()
            if before is None or list(rows[: len(before)]) != list(before):
                self._set_aside()
            self._folder.write_config({"monitor": dict(config)})
            self._folder.write_setup(setup)
        self._folder.write_results(rows, summary)
        self._written, self._identity = rows, _identity(self.path)

    def _open(self, path: Path) -> None:
        if not _is_free(folder := RunFolder(path)):
            raise UserError(
                f"{path} holds something other than a Monitor's readings. Pass a new or empty "
                f"folder as out, such as {path / 'monitor'}."
            )
        self._folder, self._written, self._identity = folder, None, None

    def _follow(self) -> None:
        """The folder that was written is no longer at its path."""
        for path in self.path.parent.glob("*"):
            # The number of a deleted folder can go to a new one.
            if _identity(path) == self._identity and _is_monitors(RunFolder(path)):
                return self._open(path)
        self._open(self.path)
        warnings.warn(
            f"{self.path} was moved away or deleted. All the readings so far are written there "
            "again, and later ones will follow them.",
            stacklevel=5,
        )

    def _stored(self) -> Sequence[Row] | None:
        """None if they cannot be read."""
        if not self._folder.config_file.exists():
            return []
        try:
            return self._folder.read().rows
        except UserError:
            return None

    def _set_aside(self) -> None:
        path = self._folder.path
        target = next(p for n in count(1) if not (p := path / "earlier" / str(n)).exists())
        target.mkdir(parents=True)
        for name in _RECORDS:
            if (path / name).exists():
                shutil.copy(path / name, target)
        if self.weights.exists():  # A history that has only gone back may still need some.
            shutil.copytree(self.weights, target / self.weights.name)
        for drawn in (self._folder.report, self._folder.figures):
            if drawn.exists():
                drawn.rename(target / drawn.name)


def _is_monitors(folder: RunFolder) -> bool:
    return folder.config_file.exists() and "monitor" in folder.read_config()


def _is_free(folder: RunFolder) -> bool:
    names = {entry.name for entry in folder.path.glob("[!.]*")}
    return _is_monitors(folder) or (not folder.path.is_file() and names <= {TENSORBOARD})


def _identity(path: Path) -> tuple[int, int] | None:
    """What a folder keeps when it is renamed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
