"""Progress on standard error: a live bar on a terminal, and a line a reading anywhere else."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from iclscope.report.words import duration, metric
from iclscope.runs.formats import Row
from iclscope.terminal import say
from iclscope.training.costs import Costs
from iclscope.training.trainer import Trainer

_TRUST = 3.0  # The first estimate counts as much as this many seconds of the run itself.


class LiveProgress:
    def __init__(self, path: Path) -> None:
        self._path = path
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._reading = ""
        self._first: tuple[float, float] | None = None  # The time and the estimate at that step.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def started(self, trainer: Trainer, step: int, costs: Costs) -> None:
        self._config = config = trainer.config
        self._costs = costs
        self._split, hardware = trainer.task.description.held_out, trainer.hardware
        planned = costs.remaining(config, step)
        say(
            f"{f'Resuming at step {step:,} of' if step else 'Training for'} "
            f"{config.train.steps:,} steps in {self._path}, on {hardware.name} "
            f"({hardware.device}, {hardware.precision}, {hardware.threads} threads)."
        )
        say(
            f"Estimated time: {duration(planned)}, from a measured {duration(costs.step)} "
            f"a step and {duration(costs.reading)} a reading."
        )
        if planned > 86_400 and hardware.device == "cpu":
            say("This run wants a GPU. To try it here, set train.steps. Ctrl-C keeps its progress.")
        self._task = self._bar.add_task("starting", total=config.train.steps, completed=step)
        self._bar.start()

    def advanced(self, step: int, rows: Sequence[Row]) -> None:
        for row in rows:
            if row["split"] == self._split:
                name = "loss" if row["accuracy"] is None else "accuracy"
                self._reading = (
                    f"{self._split} {name} {row[name]:.2f}  EU {metric(row['epistemic'])}  "
                )
        left = duration(self._seconds_left(step))
        line = f"{step:,}/{self._config.train.steps:,}  {self._reading}{left} left"
        self._bar.update(self._task, completed=step, description=line)
        if rows and self._bar.disable:
            say(line)

    def _seconds_left(self, step: int) -> float:
        """The estimate, corrected by how well it has predicted the time so far."""
        now, estimate = time.monotonic(), self._costs.remaining(self._config, step)
        began, planned = self._first = self._first or (now, estimate)
        return estimate * (now - began + _TRUST) / (planned - estimate + _TRUST)
