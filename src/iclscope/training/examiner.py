"""Readings and probes of a learner, on prompts that stay the same through a run."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from iclscope.errors import UserError, suggestion
from iclscope.evaluation.scores import Metrics
from iclscope.prompts import Tokens
from iclscope.runs.formats import Row
from iclscope.seeds import stream
from iclscope.training.exams import ClassExam, RealExam
from iclscope.training.learner import Learner
from iclscope.training.posteriors import Posterior, make_posterior
from iclscope.uncertainty import concatenate

Exam = ClassExam | RealExam


class Examiner:
    """Measures in float32 whatever the precision of training, and changes nothing that it uses."""

    def __init__(self, learner: Learner) -> None:
        self._config, self._task = learner.config, learner.task
        self._device = torch.device(learner.hardware.device)
        self._learner = learner
        # With no gradients to keep, a pass has room for more prompts than in training.
        self.at_once = 4 * learner.config.train.at_once

    @torch.no_grad()
    def read(self, step: int) -> list[Row]:
        """A row for each split, at the learner's present weights."""
        fit = self.posterior.refresh()
        return [
            {"step": step, "split": split, **self._score(exam), **fit}
            for split, exam in self._exams.items()
        ]

    def references(self) -> dict[str, dict[str, Metrics]]:
        """The exact predictors' metrics on the prompts of the readings, by split and name."""
        return {split: exam.references() for split, exam in self._exams.items()}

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
        if values and probe.cells:
            raise UserError(f"The {kind} probe has fixed cells. Leave --values out.")
        for value in values or ():
            if not 0 <= value <= probe.largest or (probe.whole and value != int(value)):
                raise UserError(
                    f"The {kind} probe cannot take {value:g}. Choose "
                    f"{'whole numbers' if probe.whole else 'values'} from 0 to {probe.largest}."
                )
        self.posterior.refresh()
        rows = []
        for setting in probe.settings(kind, values):
            exam = self._draw(split, **setting)
            (_, value), *others = setting.items()
            rows.append(
                {
                    "value": value,
                    **dict(others),
                    **self._score(exam),
                    "references": exam.references(),
                }
            )
        return {"probe": kind, "label": probe.label, "split": split, "rows": rows}

    @cached_property
    def posterior(self) -> Posterior:
        """Made on use: it can draw on the training data, which a finished run has no need of."""
        return make_posterior(self._learner)

    @cached_property
    def _exams(self) -> dict[str, Exam]:
        return {split: self._draw(split) for split in self._task.description.splits}

    def _draw(self, split: str, **probed: float) -> Exam:
        """On the CPU, so that every device scores the same prompts."""
        generator = stream(self._config.seed, "readings", split)
        condition = self._task.condition(split, self._config.readings.prompts, generator, **probed)
        return RealExam(condition) if self._task.layout.real else ClassExam(condition)

    def _score(self, exam: Exam) -> Metrics:
        parts = exam.prompts.tokens.to(self._device).split(self.at_once)
        predictions, splits = zip(
            *(self.posterior.predict(tokens, part) for part, tokens in enumerate(parts)),
            strict=True,
        )
        return exam.grade(torch.cat(predictions).cpu(), concatenate(splits), self._every_answer)

    def _every_answer(self, tokens: Tokens) -> Tensor:
        parts = tokens.to(self._device).split(self.at_once)
        return torch.cat([self._learner.model(part) for part in parts]).cpu()
