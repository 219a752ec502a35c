"""Readings and probes of a learner, on prompts that stay the same through a run."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from iclscope.errors import UserError, suggestion
from iclscope.monitor.scores import Exact, Metrics, compare, score_exact, score_model
from iclscope.runs.formats import Row
from iclscope.seeds import stream
from iclscope.tasks.base import Condition
from iclscope.training.learner import Learner
from iclscope.training.posteriors import POSTERIORS
from iclscope.uncertainty import Uncertainty, concatenate

_SEQUENCES = 128  # Prompts behind a loss over every answer.


class Examiner:
    """Measures in float32 whatever the precision of training, and changes nothing that it uses."""

    def __init__(self, learner: Learner) -> None:
        self._config, self._task, self._model = learner.config, learner.task, learner.model
        self._device = torch.device(learner.hardware.device)
        self.posterior = POSTERIORS[learner.config.posterior](learner)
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
        return {split: exam.scores() for split, exam in self._exams.items()}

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
                {"value": value, **dict(others), **self._score(exam), "references": exam.scores()}
            )
        return {"probe": kind, "label": probe.label, "split": split, "rows": rows}

    @cached_property
    def _exams(self) -> dict[str, "_Exam"]:
        return {split: self._draw(split) for split in self._task.description.splits}

    def _draw(self, split: str, **probed: float) -> "_Exam":
        """On the CPU, so that every device scores the same prompts."""
        generator, size = (
            stream(self._config.seed, "readings", split),
            self._config.readings.prompts,
        )
        return _Exam(self._task.condition(split, size, generator, **probed))

    def _score(self, exam: "_Exam") -> Metrics:
        prompts = exam.condition.prompts
        parts = prompts.tokens.to(self._device).split(self.at_once)
        answers = [self.posterior.predict(tokens, part) for part, tokens in enumerate(parts)]
        logits = torch.cat([logits for logits, _ in answers]).cpu()
        split = concatenate(split for _, split in answers)
        metrics = score_model(logits, split, prompts)
        for name, exact in exam.answers.items():
            metrics |= compare(logits, split, exact, name)
        if exam.condition.sequence_loss:
            tokens, targets = prompts.tokens[:_SEQUENCES], prompts.targets[:_SEQUENCES]
            every = torch.cat([self._model(t.to(self._device)) for t in tokens.split(self.at_once)])
            metrics["sequence_loss"] = F.cross_entropy(every.cpu().mT, targets).item()
        return metrics


class _Exam:
    """A condition, with its exact predictors' answers to the queries."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition
        self.answers: dict[str, Exact] = {}
        for name, predictor in condition.references.items():
            answer = predictor(condition.prompts.tokens)
            self.answers[name] = (
                answer if isinstance(answer, Uncertainty) else answer[:, -1].clone()
            )

    def scores(self) -> dict[str, Metrics]:
        prompts, sequence_loss = self.condition.prompts, self.condition.sequence_loss
        whole = {"sequence_loss": sequence_loss(_SEQUENCES)} if sequence_loss else {}
        return {name: score_exact(exact, prompts) | whole for name, exact in self.answers.items()}
