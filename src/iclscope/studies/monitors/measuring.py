"""Training one run under a `Monitor`, and the stored evaluations that every rule is scored on."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn

from iclscope.calls.batches import size, take
from iclscope.calls.isolation import isolated_eval
from iclscope.errors import UserError
from iclscope.evaluation.records import ReadingRow, number_of
from iclscope.identity import fingerprint
from iclscope.monitor.monitor import Monitor
from iclscope.outputs import OutputFile
from iclscope.runs.formats import read_checked, record_text
from iclscope.seeds import derive, seeded_globals
from iclscope.studies.monitors.data import TEXTS
from iclscope.studies.monitors.kinds import KINDS
from iclscope.studies.monitors.scenarios import IGNORED, InContext, ScenarioInputs
from iclscope.training.recipes import default_folder

VALIDATION_ROWS = 50


class WatchedRow(ReadingRow):
    """A row of a `Monitor`. That of the held-out split has two more entries.

    Attributes:
        validation: The score on a small validation set with clean labels, where higher is better.
        norm: The norm of the weights.
    """

    validation: NotRequired[float]
    norm: NotRequired[float]


class _StoredRun(TypedDict):
    """A file in the study's `readings/`. The rows of the two splits alternate, seen first."""

    rows: list[WatchedRow]


@dataclass(frozen=True)
class WatchedRun:
    """A run of one of the `KINDS`, with the `Monitor`'s two rows at each evaluation."""

    kind: str
    seed: int
    seen: Sequence[WatchedRow]
    held_out: Sequence[WatchedRow]

    @property
    def is_regressor(self) -> bool:
        """Whether its answers are real numbers."""
        return self.seen[0]["regressor"]

    @property
    def skills(self) -> list[float]:
        """The skill by the held-out labels, at each evaluation."""
        return [number_of(row, "skill") for row in self.held_out]

    @property
    def scores(self) -> list[float]:
        """The held-out accuracy at each evaluation, or for a regressor its skill, which is R²."""
        if self.is_regressor:
            return self.skills
        return [number_of(row, "accuracy") for row in self.held_out]


def watched_run(kind: str, inputs: ScenarioInputs, folder: Path) -> WatchedRun:
    """Train a run, unless `folder` holds the evaluations of the same run, data and code."""
    scenario = KINDS[kind]
    overrides = list(inputs.overrides) if isinstance(scenario, InContext) else []
    stem = "-".join(kind.lower().replace(",", "").replace("%", "").split())
    name = default_folder(stem, [*overrides, f"seed={inputs.seed}"]).name
    texts = inputs.texts / TEXTS[scenario.data] if scenario.data in TEXTS else None
    cause = fingerprint(_code(), asdict(scenario), overrides, inputs.seed, texts)
    output = OutputFile(folder / f"{name}.json", cause)
    if not output.is_current():
        with seeded_globals(derive(inputs.seed, "trial")):
            output.write(record_text(_StoredRun(rows=_train(kind, inputs))))
    rows = read_checked(output.path, _StoredRun, "Delete it, and repeat the command.")["rows"]
    return WatchedRun(kind, inputs.seed, seen=rows[::2], held_out=rows[1::2])


@cache
def _code() -> str:
    """A fingerprint of this module, and of all ours that it imports."""
    return fingerprint(sys.modules[__name__])


def _train(kind: str, inputs: ScenarioInputs) -> list[WatchedRow]:
    scenario = KINDS[kind]
    training = scenario.set_up(inputs)
    held_out = torch.arange(size(training.held_out))
    validation = take(training.held_out, held_out[:VALIDATION_ROWS])
    monitor = Monitor(
        training.model,
        seen=training.seen,
        held_out=take(training.held_out, held_out[VALIDATION_ROWS:]),
        labels=True,
        forward=training.forward,
        limit=training.limit,
    )
    scores = []
    norms = []
    for step in range(scenario.steps + 1):
        if step:
            training.step(step)
        if step % scenario.every:
            continue
        error = monitor.observe(step).error
        if error:
            raise UserError(f"The run '{kind}' failed at step {step:,}. {error}")
        with isolated_eval(training.model):
            scores.append(_score(training.predict(validation).cpu(), validation["labels"]))
            norms.append(nn.utils.get_total_norm(training.model.parameters()).item())
    rows: list[WatchedRow] = [{**row} for row in monitor.state_dict()["rows"]]
    for row, score, norm in zip(rows[1::2], scores, norms, strict=True):
        row["validation"] = score
        row["norm"] = norm
    return rows


def _score(outputs: Tensor, answers: Tensor) -> float:
    """The accuracy, or for real answers the negative mean squared error."""
    if answers.is_floating_point():
        return -(outputs - answers).square().mean().item()
    return (outputs.argmax(-1) == answers)[answers != IGNORED].double().mean().item()
