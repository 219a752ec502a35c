"""What a run says of itself as it trains: where it stands, and how long is left."""

import time
from collections.abc import Sequence
from pathlib import Path

from iclscope.progress import ProgressDisplay, duration
from iclscope.report.words import metric
from iclscope.runs.formats import Row
from iclscope.terminal import say
from iclscope.training.costs import Costs
from iclscope.training.trainer import Trainer

_TRUST = 3.0  # The first estimate counts as much as this many seconds of the run itself.


class LiveProgress:
    def __init__(self, path: Path, display: ProgressDisplay) -> None:
        self._path = path
        self._display = display
        self._reading = ""
        self._first: tuple[float, float] | None = None  # The time and the estimate at that step.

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

    def advanced(self, step: int, rows: Sequence[Row]) -> None:
        for row in rows:
            if row["split"] == self._split:
                name = "loss" if row["accuracy"] is None else "accuracy"
                self._reading = (
                    f"{self._split} {name} {row[name]:.2f}  EU {metric(row['epistemic'])}  "
                )
        left = duration(self._seconds_left(step))
        line = f"{step:,}/{self._config.train.steps:,}  {self._reading}{left} left"
        self._display.update(step, self._config.train.steps, line, is_milestone=bool(rows))

    def _seconds_left(self, step: int) -> float:
        """The estimate, corrected by how well it has predicted the time so far."""
        now, estimate = time.monotonic(), self._costs.remaining(self._config, step)
        began, planned = self._first = self._first or (now, estimate)
        return estimate * (now - began + _TRUST) / (planned - estimate + _TRUST)
