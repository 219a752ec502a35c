"""A task's prompts as the evaluator's cases: those of a reading, and the sweep of a probe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from iclscope.errors import UserError, suggestion
from iclscope.evaluation.evaluator import Case, Evaluator
from iclscope.evaluation.metrics import AnswerKey, Metrics
from iclscope.evaluation.skill import feature_shift
from iclscope.likelihoods import likelihood_of
from iclscope.prompts import Condition, Query, Tokens
from iclscope.seeds import stream
from iclscope.tasks.base import Task

_SHIFTED = 128  # Prompts in each of the three sets behind the shift of the features.
_LEAST_CEILING = 0.02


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

    @cached_property
    def references(self) -> dict[str, dict[str, Metrics]]:
        """The exact predictors' metrics, by split and name."""
        return {split: case.key.references() for split, case in self.splits.items() if case.key}

    def compared(
        self,
        evaluator: Evaluator,
        read: Mapping[str, Metrics],
        features: Callable[[Tokens], Tensor],
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The figures that the phase rests on, of training prompts and of held-out ones.

        `read` is the evaluator's reading of `splits`, and `features` gives the head's inputs.
        """
        task, real = self.task.description, self.task.layout.real
        seen, held_out = (
            {**read[split], "ceiling": self._ceiling(split)} for split in (task.seen, task.held_out)
        )
        if self._twins:
            reach = held_out["ceiling"] and (held_out["skill"] or 0) / held_out["ceiling"]
            seen, held_out = map(replace(evaluator, posterior=None).score, self._twins)
            held_out["reach"] = reach
        if real:
            first, new = (
                torch.cat([batch.tokens for batch in self.splits[split].batches])
                for split in (task.seen, task.held_out)
            )
            count = min(_SHIFTED, len(first) // 2)
            parts = first[:count], first[count : 2 * count], new[:count]
            held_out["shift"] = (
                feature_shift(*(features(p).flatten(0, 1) for p in parts)) if count else 0
            )
        return seen | {"regressor": real}, held_out

    def draw(self, split: str, **probed: float) -> Case:
        generator = stream(self.seed, "readings", split)
        return self._case(self.task.condition(split, self.size, generator, **probed))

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

    @cached_property
    def _twins(self) -> list[Case]:
        both = self.task.fitted_and_new(self.size, stream(self.seed, "readings", "twins"))
        return [self._case(Condition(prompts, {})) for prompts in both or ()]

    def _case(self, condition: Condition) -> Case:
        tokens, query_only = condition.prompts.tokens, condition.prompts.scored == 1
        batches = [Query(part, query_only) for part in tokens.split(self.batch_size)]
        key = AnswerKey(likelihood_of(self.task.layout), condition)
        return Case(batches, torch.arange(len(tokens)), key)

    def _ceiling(self, split: str) -> float | None:
        """The skill of the exact predictor for new tasks, if it has any and is always defined."""
        exact = self.references[split].get(self.task.bayesian or "", {})
        skill = exact.get("skill") or 0
        return skill if skill >= _LEAST_CEILING and not exact["undefined"] else None
