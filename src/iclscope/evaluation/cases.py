"""A task's prompts as the evaluator's cases: those of a reading, and the sweep of a probe."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from iclscope.errors import UserError, suggestion
from iclscope.evaluation.evaluator import Case, Evaluator
from iclscope.evaluation.metrics import AnswerKey, Metrics
from iclscope.likelihoods import likelihood_of
from iclscope.prompts import Query
from iclscope.seeds import stream
from iclscope.tasks.base import Task


@dataclass
class TaskCases:
    """`size` prompts a split, in batches of `batch_size`. They are drawn on the CPU from `seed`
    alone, so every reading, device and predictor meets the same ones."""

    task: Task
    size: int
    seed: int
    batch_size: int

    @cached_property
    def splits(self) -> dict[str, Case]:
        return {split: self.draw(split) for split in self.task.splits}

    def references(self) -> dict[str, dict[str, Metrics]]:
        """The exact predictors' metrics, by split and name."""
        return {split: case.key.references() for split, case in self.splits.items() if case.key}

    def draw(self, split: str, **probed: float) -> Case:
        generator = stream(self.seed, "readings", split)
        condition = self.task.condition(split, self.size, generator, **probed)
        tokens, query_only = condition.prompts.tokens, condition.prompts.scored == 1
        batches = [Query(part, query_only) for part in tokens.split(self.batch_size)]
        key = AnswerKey(likelihood_of(self.task.layout), condition)
        return Case(batches, torch.arange(len(tokens)), key)

    def probe(
        self,
        evaluator: Evaluator,
        kind: str,
        values: Sequence[float] | None = None,
        split: str | None = None,
    ) -> dict[str, Any]:
        """Sweep one property of the prompts, by default on the held-out split."""
        probes, split = self.task.probes, split or self.task.description.held_out
        if kind not in probes:
            raise UserError(f"{kind} is not a probe of this task. {suggestion(kind, probes)}")
        self.task.check_split(split)
        probe, rows = probes[kind], []
        if values and probe.cells:
            raise UserError(f"The {kind} probe has fixed cells. Leave --values out.")
        for value in values or ():
            if not 0 <= value <= probe.largest or (probe.whole and value != int(value)):
                raise UserError(
                    f"The {kind} probe cannot take {value:g}. Choose "
                    f"{'whole numbers' if probe.whole else 'values'} from 0 to {probe.largest}."
                )
        for setting in probe.settings(kind, values):
            case, ((_, value), *others) = self.draw(split, **setting), setting.items()
            exact = case.key.references() if case.key else {}
            scores = evaluator.score(case)
            rows.append({"value": value, **dict(others), **scores, "references": exact})
        return {"probe": kind, "label": probe.label, "split": split, "rows": rows}
