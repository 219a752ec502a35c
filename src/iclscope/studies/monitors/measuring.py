"""Training one run under a `Monitor`, and the stored readings that every rule is scored on."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from iclscope.calls.batches import size, take
from iclscope.calls.isolation import isolated_eval
from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.monitor.monitor import Monitor
from iclscope.outputs import OutputFile
from iclscope.runs import formats
from iclscope.runs.formats import Row
from iclscope.seeds import derive, seeded_globals
from iclscope.studies.monitors.data import TEXTS
from iclscope.studies.monitors.kinds import KINDS
from iclscope.studies.monitors.trials import IGNORED, Setting, Trial
from iclscope.training.recipes import default_folder

VALIDATION_ROWS = 50


@dataclass(frozen=True)
class Run:
    """The `Monitor`'s two rows at each reading. The held-out one also has the weights' `norm`, and
    `validation`, the score on 50 more prompts with clean labels."""

    kind: str
    seed: int
    seen: Sequence[Row]
    held_out: Sequence[Row]

    @property
    def real(self) -> bool:
        return self.seen[0]["regressor"]

    @property
    def scores(self) -> list[float]:
        """Held-out accuracy, or for a regressor R², which follows its loss."""
        return [row["skill" if self.real else "accuracy"] for row in self.held_out]


def measured(kind: str, setting: Setting, folder: Path) -> Run:
    """It trains unless `folder` holds readings of the same run, data and code."""
    own = KINDS[kind]
    keys = [*setting.overrides] if own.takes_keys else []
    stem = "-".join(kind.lower().replace(",", "").replace("%", "").split())
    path = folder / f"{default_folder(stem, [*keys, f'seed={setting.seed}']).name}.json"
    text = setting.texts / TEXTS[own.data] if own.data in TEXTS else None
    cause = fingerprint(_code(), own.steps, own.every, own.make.keywords, keys, setting.seed, text)
    if not (stored := OutputFile(path, cause)).is_current():
        with seeded_globals(derive(setting.seed, "trial")):
            record = {"rows": _train(kind, own.make(setting))}
        stored.write(json.dumps({"format_version": formats.FORMAT_VERSION, **record}))
    rows = formats.read_record(path, ("rows",), "Delete it, and repeat the command.")["rows"]
    return Run(kind, setting.seed, rows[::2], rows[1::2])


@cache
def _code() -> str:
    """A fingerprint of this module, and of all ours that it imports."""
    return fingerprint(sys.modules[__name__])


def _train(kind: str, trial: Trial) -> list[Row]:
    rows = torch.arange(size(trial.held_out)).tensor_split([VALIDATION_ROWS])
    validation, test = (take(trial.held_out, part) for part in rows)
    monitor = Monitor(trial.model, seen=trial.seen, held_out=test, labels=True, **trial.options)
    extras = []
    for step in range(KINDS[kind].steps + 1):
        if step:
            trial.step(step)
        if step % KINDS[kind].every == 0:
            if error := monitor.observe(step).error:
                raise UserError(f"The run '{kind}' failed at step {step:,}. {error}")
            with isolated_eval(trial.model):
                score = _score(trial.predict(validation).cpu(), validation["labels"])
                norm = nn.utils.get_total_norm(trial.model.parameters()).item()
            extras += [{}, {"validation": score, "norm": norm}]
    return [row | extra for row, extra in zip(monitor.state_dict()["rows"], extras, strict=True)]


def _score(outputs: Tensor, answers: Tensor) -> float:
    if answers.is_floating_point():
        return -(outputs - answers).square().mean().item()
    return (outputs.argmax(-1) == answers)[answers != IGNORED].double().mean().item()
