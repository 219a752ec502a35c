"""All that a run folder says of its run, as a report or a study reads it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from iclscope.evaluation.records import (
    FinalRow,
    Metric,
    MetricFor,
    Metrics,
    ProbeRecord,
    ProbeRow,
    ReadingRow,
    RolloutTable,
    Summary,
    WorkedExample,
    value_of,
)
from iclscope.runs import formats
from iclscope.runs.records import Measure, Setup, StoredConfig
from iclscope.settings import Setting, flatten

Value = TypeVar("Value", bound=Setting)


@dataclass(frozen=True)
class Results:
    """All that was measured of a run, which is all that its report may read."""

    name: str
    config: StoredConfig
    setup: Setup
    summary: Summary
    rows: list[ReadingRow]
    probes: dict[str, ProbeRecord]
    task_uncertainty: RolloutTable | None = None
    example: WorkedExample | None = None
    measures: list[Measure] = field(default_factory=list)
    config_file: Path = Path("config.yaml")

    @property
    def is_monitored(self) -> bool:
        """Whether a Monitor watched the model in a user's own training loop."""
        return self.setup["kind"] == "monitored"

    @property
    def is_real(self) -> bool:
        """Whether the answers are real numbers, and not classes."""
        return self.setup["likelihood"] == "gaussian"

    @property
    def family(self) -> str | None:
        """The task's family, "custom" for a user's class, or None under a Monitor."""
        return self.setup["family"]

    @property
    def seen(self) -> str:
        """The name of the split that training draws from."""
        return self.setup["task"]["seen"]

    @property
    def held_out(self) -> str:
        """The name of the split that tests generalisation."""
        return self.setup["task"]["held_out"]

    @property
    def score(self) -> Metric:
        """The metric that a trained run is judged by: its accuracy, or for numbers its loss."""
        return "loss" if self.is_real else "accuracy"

    @property
    def steps(self) -> list[int]:
        """The step of each reading, in rising order."""
        return list(dict.fromkeys(row["step"] for row in self.rows))

    @property
    def last(self) -> FinalRow:
        """The latest reading of the held-out split."""
        return self.final(self.held_out)

    @property
    def is_judged_by_skill(self) -> bool:
        """Whether the latest phase rests on a measured skill."""
        return self.last.get("training_skill") is not None

    @property
    def grid(self) -> list[ProbeRow]:
        """The rows of an HMM run's probe of the number and length of examples, if it has them."""
        has_grid = self.family == "hmm" and "grid" in self.probes
        return self.probes["grid"]["rows"] if has_grid else []

    @property
    def started_from(self) -> str | None:
        """The run folder whose weights this run began from, if any."""
        named = self.config.get("train", {}).get("start_from")
        return str(named) if named else None

    @property
    def settings(self) -> dict[str, Setting]:
        """Every value of the config, by its dotted key."""
        return flatten(self.config)

    def setting(self, key: str, kind: type[Value]) -> Value:
        """Return the value of a dotted key, such as `setting("task.p", int)`."""
        try:
            return msgspec.convert(self.settings.get(key), kind)
        except msgspec.ValidationError as error:
            raise formats.edited(
                self.config_file, f"{error} for {key}", "Undo any edit to it."
            ) from error

    def final(self, split: str) -> FinalRow:
        """Return the latest reading of a split."""
        return self.summary["final"][split]

    def phrase(self, split: str) -> str:
        """Return what a split holds, in words."""
        return self.setup["task"]["splits"][split]

    def exact(self, split: str, name: str) -> Metrics:
        """Return an exact predictor's metrics on a split. They are empty if there is no such."""
        return self.setup["references"].get(split, {}).get(name, {})

    def has(self, metric: Metric | MetricFor) -> bool:
        """Return whether any split's latest reading has a value of the metric."""
        return any(value_of(row, metric) is not None for row in self.summary["final"].values())

    def rows_of(self, split: str) -> list[ReadingRow]:
        """Return a split's row of each reading."""
        return [row for row in self.rows if row["split"] == split]

    def series(self, split: str, metric: Metric | MetricFor) -> list[float]:
        """Return a split's value of the metric at each of `steps`, with NaN where it has none."""
        values = (row.get(str(metric)) for row in self.rows_of(split))
        return [value if isinstance(value, int | float) else math.nan for value in values]
