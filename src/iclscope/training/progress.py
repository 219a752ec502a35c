"""What a run says of itself as it trains: where it stands, and how long is left."""

import time
from collections.abc import Sequence
from pathlib import Path

from iclscope.evaluation.records import Metric, ReadingRow, number_of
from iclscope.progress import ProgressDisplay, duration
from iclscope.report.words import metric
from iclscope.terminal import say
from iclscope.training.costs import Costs
from iclscope.training.trainer import Trainer

_TRUST = 3.0  # The first estimate counts as much as this many seconds of the run itself.
_DAY = 86_400


class LiveProgress:
    """The callback of `train` that shows the step, the last evaluation and the time left."""

    def __init__(self, path: Path, display: ProgressDisplay) -> None:
        self._path = path
        self._display = display
        self._scores = ""

    def started(self, trainer: Trainer, step: int, costs: Costs) -> None:
        config, hardware = trainer.config, trainer.hardware
        self._config = config
        self._costs = costs
        self._split = trainer.task.description.held_out
        self._began_at = time.monotonic()
        self._planned = costs.remaining(config, step)
        opening = f"Resuming at step {step:,} of" if step else "Training for"
        say(
            f"{opening} {config.train.steps:,} steps in {self._path}, on {hardware.name} "
            f"({hardware.device}, {hardware.precision}, {hardware.threads} threads)."
        )
        say(
            f"Estimated time: {duration(self._planned)}, from a measured {duration(costs.step)} "
            f"a step and {duration(costs.reading)} an evaluation."
        )
        if self._planned > _DAY and hardware.device == "cpu":
            say("This run wants a GPU. To try it here, set train.steps. Ctrl-C keeps its progress.")

    def advanced(self, step: int, rows: Sequence[ReadingRow]) -> None:
        for row in rows:
            if row["split"] == self._split:
                name: Metric = "loss" if row["accuracy"] is None else "accuracy"
                score = f"{self._split} {name} {number_of(row, name):.2f}"
                self._scores = f"{score}  EU {metric(row['epistemic'])}  "
        steps = self._config.train.steps
        line = f"{step:,}/{steps:,}  {self._scores}{duration(self._seconds_left(step))} left"
        self._display.update(step, steps, line, is_milestone=bool(rows))

    def _seconds_left(self, step: int) -> float:
        """The estimate, corrected by how well it has predicted the time so far."""
        left = self._costs.remaining(self._config, step)
        spent = time.monotonic() - self._began_at
        return left * (spent + _TRUST) / (self._planned - left + _TRUST)
