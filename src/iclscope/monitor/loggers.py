"""Where a `Monitor` sends its readings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.monitor.reading import Reading
from iclscope.posteriors.processes import leads
from iclscope.runs.monitored import TENSORBOARD


def make_logger(log: Any, out: Path | None) -> Callable[[Reading], object] | None:
    """From the `log` and `out` arguments of a `Monitor`."""
    if log == TENSORBOARD and out:
        require("tensorboard", "tensorboard")
        if not leads():
            return None
        log = require("torch.utils.tensorboard", "tensorboard").SummaryWriter(out / TENSORBOARD)
    if log is None or callable(log):
        return log
    if not hasattr(log, "add_scalar"):
        raise UserError(
            f"log={log!r} cannot take readings. Pass a callable, a SummaryWriter, or "
            "'tensorboard' together with a folder as out."
        )

    def write(reading: Reading) -> None:
        for name, value in reading.scalars().items():
            log.add_scalar(name, value, reading.step)
        log.flush()

    return write
