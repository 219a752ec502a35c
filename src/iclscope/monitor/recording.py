"""Where a `Monitor` records its readings: in a run folder, and with the user's logger."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.hardware import Hardware, cpu_name, versions
from iclscope.monitor.cases import Cases
from iclscope.monitor.measuring import Sampling
from iclscope.monitor.reading import Reading
from iclscope.posteriors.processes import leads
from iclscope.runs.monitored import TENSORBOARD, MonitoredFolder, monitored_setup
from iclscope.runs.records import MonitorConfig, Setup

Logger = Callable[[Reading], object]


def describe(cases: Cases, sampling: Sampling, every: int | None) -> tuple[MonitorConfig, Setup]:
    """The config and the set-up of a monitor's folder."""
    likelihood = cases.likelihood
    config: MonitorConfig = {
        "model": type(cases.model).__name__,
        "head": cases.head.name,
        "likelihood": likelihood.name,
        "posterior": "ivon" if sampling.ivon else "laplace",
        "samples": sampling.samples,
        "every": every,
    }
    weight = cases.head.weight
    hardware = Hardware(
        device=str(weight.device),
        precision=str(weight.dtype).removeprefix("torch."),
        threads=torch.get_num_threads(),
        name=torch.cuda.get_device_name(weight.device) if weight.is_cuda else cpu_name(),
    )
    classes = 2 if likelihood.independent else cases.head.link.outputs
    return config, monitored_setup(
        config,
        classes=None if likelihood.real else classes,
        weights=sum(part.numel() for part in cases.model.parameters()),
        hardware=hardware,
        versions=versions(),
    )


def make_logger(log: Any, folder: MonitoredFolder | None) -> Logger | None:
    """The function that takes each reading, from a `Monitor`'s argument `log`."""
    if log == TENSORBOARD and folder:
        require("tensorboard", "tensorboard")
        return _tensorboard_in(folder.path / TENSORBOARD) if leads() else None
    if log is None or callable(log):
        return log
    if not hasattr(log, "add_scalar"):
        raise UserError(
            f"log={log!r} cannot take readings. Pass a callable, a SummaryWriter, or "
            "'tensorboard' together with a folder as out."
        )
    return partial(_write_scalars, log)


def _tensorboard_in(folder: Path) -> Logger:
    make_writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
    writer = make_writer(folder)

    def write(reading: Reading) -> None:
        nonlocal writer
        if not folder.exists():  # A writer opens its file by name each time, so it needs replacing.
            with suppress(Exception):
                writer.close()
            writer = make_writer(folder)
        _write_scalars(writer, reading)

    return write


def _write_scalars(writer: Any, reading: Reading) -> None:
    for name, value in reading.scalars().items():
        writer.add_scalar(name, value, reading.step)
    writer.flush()
