"""The run folder of a `Monitor`, which holds readings and no weights."""

import shutil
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
    """Readings that a write would drop, as when a script is run again, go to `earlier/N`."""

    def __init__(self, path: Path) -> None:
        self._folder = folder = RunFolder(path)
        self._written: Sequence[Row] | None = None
        if folder.config_file.exists():
            free = "monitor" in folder.read_config()
        else:
            names = {entry.name for entry in path.glob("[!.]*")}
            free = not path.is_file() and names <= {TENSORBOARD}
        if not free:
            raise UserError(
                f"{path} holds something other than a Monitor's readings. Pass a new or empty "
                f"folder as out, such as {path / 'monitor'}."
            )

    def write(
        self,
        config: Mapping[str, Any],
        setup: Mapping[str, Any],
        rows: Sequence[Row],
        summary: Mapping[str, Any],
    ) -> None:
        """`rows` is the last write's list with more at its end, or else a history of its own."""
        if rows is not self._written or not self._folder.config_file.exists():
            before = self._stored()
            if before is None or list(rows[: len(before)]) != list(before):
                self._set_aside()
            self._folder.write_config({"monitor": dict(config)})
            self._folder.write_setup(setup)
        self._folder.write_results(rows, summary)
        self._written = rows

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
        for drawn in (self._folder.report, self._folder.figures):
            if drawn.exists():
                drawn.rename(target / drawn.name)
