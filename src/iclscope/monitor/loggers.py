"""Where a `Monitor` sends its readings."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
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
        return _writer_in(out) if leads() else None
    if log is None or callable(log):
        return log
    if not hasattr(log, "add_scalar"):
        raise UserError(
            f"log={log!r} cannot take readings. Pass a callable, a SummaryWriter, or "
            "'tensorboard' together with a folder as out."
        )
    return partial(_write, log)


def _writer_in(out: MonitoredFolder) -> Callable[[Reading], None]:
    """A writer opens its file by name each time, so a folder that has moved needs a new one."""
    make = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
    path, writer = out.path, make(out.path / TENSORBOARD)

    def write(reading: Reading) -> None:
        nonlocal path, writer
        if out.path != path or not (path / TENSORBOARD).exists():
            with suppress(Exception):
                writer.close()
            path, writer = out.path, make(out.path / TENSORBOARD)
        _write(writer, reading)

    return write


def _write(writer: Any, reading: Reading) -> None:
    for name, value in reading.scalars().items():
        writer.add_scalar(name, value, reading.step)
    writer.flush()
