"""Where a `Monitor` sends its readings."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.monitor.reading import Reading
from iclscope.posteriors.processes import leads
from iclscope.runs.monitored import TENSORBOARD, MonitoredFolder


def make_logger(log: Any, out: MonitoredFolder | None) -> Callable[[Reading], object] | None:
    """From the `log` and `out` arguments of a `Monitor`."""
    if log == TENSORBOARD and out:
        require("tensorboard", "tensorboard")
        return _writer_in(out.path / TENSORBOARD) if leads() else None
    if log is None or callable(log):
        return log
    if not hasattr(log, "add_scalar"):
        raise UserError(
            f"log={log!r} cannot take readings. Pass a callable, a SummaryWriter, or "
            "'tensorboard' together with a folder as out."
        )
    return partial(_write, log)


def _writer_in(folder: Path) -> Callable[[Reading], None]:
    """A writer opens its file by name each time, so a folder that has gone needs a new one."""
    make = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
    writer = make(folder)

    def write(reading: Reading) -> None:
        nonlocal writer
        if not folder.exists():
            with suppress(Exception):
                writer.close()
            writer = make(folder)
        _write(writer, reading)

    return write


def _write(writer: Any, reading: Reading) -> None:
    for name, value in reading.scalars().items():
        writer.add_scalar(name, value, reading.step)
    writer.flush()
