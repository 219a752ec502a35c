"""Readings and probes of a learner, on prompts that stay the same through a run."""

from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch

from iclscope.errors import UserError, suggestion
from iclscope.monitor.scores import Metrics, score_exact, score_model
from iclscope.prompts import Prompts
from iclscope.runs.formats import Row
from iclscope.seeds import stream
from iclscope.tasks.base import Condition
from iclscope.training.learner import Learner
from iclscope.training.posteriors import POSTERIORS
from iclscope.uncertainty import Uncertainty


class Examiner:
    """Measures in float32 whatever the precision of training, and changes nothing that it uses."""

    def __init__(self, learner: Learner) -> None:
        self._config, self._task = learner.config, learner.task
        self._device = torch.device(learner.hardware.device)
        self.posterior = POSTERIORS[learner.config.posterior](learner)
        # With no gradients to keep, a pass has room for more prompts than in training.
        self.at_once = 4 * learner.config.train.at_once

    @torch.no_grad()
    def read(self, step: int) -> list[Row]:
        """A row for each split, at the learner's present weights."""
        fit = self.posterior.refresh()
        return [
            {"step": step, "split": split, **self._score(condition.prompts), **fit}
            for split, condition in self._conditions.items()
        ]

    def references(self) -> dict[str, dict[str, Metrics]]:
        """The exact predictors' metrics on the prompts of the readings, by split and name."""
        return {split: _exact(condition) for split, condition in self._conditions.items()}

    @torch.no_grad()
    def probe(
        self, kind: str, values: Sequence[float] | None = None, split: str | None = None
    ) -> dict[str, Any]:
        """Sweep one property of the prompts, by default on the held-out split."""
        probes, description = self._task.probes, self._task.description
        split = split or description.held_out
        if kind not in probes:
            raise UserError(f"{kind} is not a probe of this task. {suggestion(kind, probes)}")
        if split not in description.splits:
            raise UserError(f"{split} is not a split. {suggestion(split, description.splits)}")
        probe = probes[kind]
        for value in values or ():
            if not 0 <= value <= probe.largest or (probe.whole and value != int(value)):
                raise UserError(
                    f"The {kind} probe cannot take {value:g}. Choose "
                    f"{'whole numbers' if probe.whole else 'values'} from 0 to {probe.largest}."
                )
        self.posterior.refresh()
        rows = []
        for value in map(int if probe.whole else float, values or probe.values):
            condition = self._draw(split, **{kind: value})
            scores = self._score(condition.prompts)
            rows.append({"value": value, **scores, "references": _exact(condition)})
        return {"probe": kind, "label": probe.label, "split": split, "rows": rows}

    @cached_property
    def _conditions(self) -> dict[str, Condition]:
        return {split: self._draw(split) for split in self._task.description.splits}

    def _draw(self, split: str, **probed: float) -> Condition:
        """On the CPU, so that every device scores the same prompts."""
        generator = stream(self._config.seed, "readings", split)
        return self._task.condition(split, self._config.readings.prompts, generator, **probed)

    def _score(self, prompts: Prompts) -> Metrics:
        parts = prompts.tokens.to(self._device).split(self.at_once)
        logits, splits = zip(
            *(self.posterior.predict(tokens, part) for part, tokens in enumerate(parts)),
            strict=True,
        )
        joined = (
            torch.cat([getattr(split, field.name) for split in splits]).cpu()
            for field in fields(Uncertainty)
        )
        return score_model(torch.cat(logits).cpu(), Uncertainty(*joined), prompts)


def _exact(condition: Condition) -> dict[str, Metrics]:
    prompts = condition.prompts
    return {
        name: score_exact(predictor(prompts.tokens)[:, -1], prompts)
        for name, predictor in condition.references.items()
    }
