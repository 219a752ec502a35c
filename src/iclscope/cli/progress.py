"""Progress on standard error: a live bar on a terminal, and a line a reading anywhere else."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from iclscope.cli.display import say
from iclscope.report.words import duration, metric
from iclscope.runs.formats import Row
from iclscope.training.costs import Costs
from iclscope.training.learner import Learner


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
        self._reading = "first reading"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if kind is KeyboardInterrupt:
            say("Interrupted. Repeat the command to resume.")

    def started(self, learner: Learner, step: int, costs: Costs) -> None:
        self._config, self._costs = config, _ = learner.config, costs
        self._split, hardware = learner.task.description.held_out, learner.hardware
        self._planned = costs.remaining(config, step)
        say(
            f"{f'Resuming at step {step:,} of' if step else 'Training for'} "
            f"{config.train.steps:,} steps in {self._path}, on {hardware.name} "
            f"({hardware.device}, {hardware.precision}, {hardware.threads} threads)."
        )
        say(
            f"Estimated time: {duration(self._planned)}, from a measured {duration(costs.step)} "
            f"a step and {duration(costs.reading)} a reading."
        )
        if self._planned > 86_400 and hardware.device == "cpu":
            say("This run wants a GPU. To try it here, set train.steps. Ctrl-C keeps its progress.")
        self._began = time.monotonic()
        self._task = self._bar.add_task(self._reading, total=config.train.steps, completed=step)
        self._bar.start()

    def advanced(self, step: int, rows: Sequence[Row]) -> None:
        for row in rows:
            if row["split"] == self._split:
                self._reading = (
                    f"{self._split} accuracy {row['accuracy']:.2f}  EU {metric(row['epistemic'])}"
                )
        # The estimate of what is left, corrected by how well it has predicted the time so far.
        left = self._costs.remaining(self._config, step)
        cushion = 5 * self._costs.step + self._costs.reading
        left *= (time.monotonic() - self._began + cushion) / (self._planned - left + cushion)
        line = f"{step:,}/{self._config.train.steps:,}  {self._reading}  {duration(left)} left"
        self._bar.update(self._task, completed=step, description=line)
        if rows and self._bar.disable:
            say(line)
