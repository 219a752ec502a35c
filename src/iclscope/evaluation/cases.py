"""A task's prompts as the evaluator's cases: those of a reading, and the sweep of a probe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor

from iclscope.errors import UserError, suggestion
from iclscope.evaluation.evaluator import Case, Evaluator
from iclscope.evaluation.metrics import AnswerKey
from iclscope.evaluation.records import Metrics, PhaseInputs, ProbeRow, ProbeSweep
from iclscope.evaluation.skill import feature_shift
from iclscope.likelihoods import likelihood_of
from iclscope.prompts import Condition, Predictor, Query, Tokens
from iclscope.seeds import stream
from iclscope.settings import spelling
from iclscope.tasks.base import Probe, Task

_SHIFTED = 128  # Prompts in each of the three sets behind the shift of the features.


@dataclass
class TaskCases:
    """A task's prompts to score: `size` of each split, in batches of `batch_size`.

    They are drawn on the CPU from `seed` alone, so every reading, device and predictor meets the
    same ones. With `every_answer`, all of a prompt's answers are scored, and not only its query.
    `rivals` are compared with too, beside the task's own references.
    """

    task: Task
    size: int
    seed: int
    batch_size: int
    every_answer: bool = False
    rivals: Mapping[str, Callable[[Tokens], Any]] = field(default_factory=dict)

    @cached_property
    def splits(self) -> dict[str, Case]:
        """The case of each split."""
        return {split: self.draw(split) for split in self.task.splits}

    @cached_property
    def references(self) -> dict[str, dict[str, Metrics]]:
        """The reference predictors' metrics, by split and name."""
        return {split: case.key.references() for split, case in self.splits.items() if case.key}

    def phase_inputs(
        self,
        evaluator: Evaluator,
        reading: Mapping[str, Metrics],
        features: Callable[[Tokens], Tensor],
    ) -> tuple[PhaseInputs, PhaseInputs]:
        """Return the figures that the phase rests on, of training prompts and of held-out ones.

        `reading` is the evaluator's reading of `splits`, and `features` gives the head's inputs.
        """
        description = self.task.description
        seen = self._with_ceiling(reading, description.seen)
        held_out = self._with_ceiling(reading, description.held_out)
        if self._twins:
            ceiling = held_out["ceiling"]
            reach = (held_out["skill"] or 0) / ceiling if ceiling else None
            score = replace(evaluator, posterior=None).score
            seen, held_out = (cast(PhaseInputs, score(twin)) for twin in self._twins)
            held_out["reach"] = reach
        seen["regressor"] = self.task.layout.real
        if self.task.layout.real:
            held_out["shift"] = self._feature_shift(features)
        return seen, held_out

    def draw(self, split: str, **probed: float) -> Case:
        """Return a split's case. A keyword sets the property that a probe sweeps."""
        generator = stream(self.seed, "readings", split)
        condition = self.task.condition(split, self.size, generator, **probed)
        if self.every_answer and not probed:
            condition = self._at_every_answer(condition)
        condition = replace(condition, references={**condition.references, **self.rivals})
        return self._case(condition, self.task.exact_for.get(split))

    def probe(
        self,
        evaluator: Evaluator,
        kind: str,
        values: Sequence[float] | None = None,
        split: str | None = None,
    ) -> ProbeSweep:
        """Sweep one property of the prompts, by default on the held-out split."""
        probes = self.task.probes
        kind = spelling(kind, probes)
        if kind not in probes:
            raise UserError(f"{kind} is not a probe of this task. {suggestion(kind, probes)}")
        split = split or self.task.description.held_out
        self.task.check_split(split)
        probe = probes[kind]
        _check_values(probe, kind, values or ())
        rows = []
        for setting in probe.settings(kind, values):
            case = self.draw(split, **setting)
            (_, value), *others = setting.items()
            exact = case.key.references() if case.key else {}
            row = {"value": value, **dict(others), **evaluator.score(case), "references": exact}
            rows.append(cast(ProbeRow, row))
        return {"probe": kind, "label": probe.label, "split": split, "rows": rows}

    @cached_property
    def _twins(self) -> list[Case]:
        """Training prompts and new ones like them, where the seen and held-out splits are not."""
        both = self.task.fitted_and_new(self.size, stream(self.seed, "readings", "twins"))
        return [self._case(Condition(prompts, {})) for prompts in both or ()]

    def _at_every_answer(self, condition: Condition) -> Condition:
        """A condition's own references may answer only its queries, so the task's replace them."""
        likelihood = likelihood_of(self.task.layout)
        answers = condition.prompts.targets.shape[1]
        if condition.prompts.scored == answers:
            return condition

        def draw(predictor: Predictor, tokens: Tokens) -> Any:
            return likelihood.draw(predictor(tokens))

        predictors = self.task.references
        references = {name: partial(draw, predictors[name]) for name in condition.references}
        return Condition(replace(condition.prompts, scored=answers), references)

    def _case(self, condition: Condition, optimal: str | None = None) -> Case:
        tokens = condition.prompts.tokens
        query_only = condition.prompts.scored == 1
        batches = [Query(part, query_only) for part in tokens.split(self.batch_size)]
        key = AnswerKey(likelihood_of(self.task.layout), condition, optimal, self.task.bayesian)
        return Case(batches, torch.arange(len(tokens)), key)

    def _with_ceiling(self, reading: Mapping[str, Metrics], split: str) -> PhaseInputs:
        """A copy of a split's metrics, with the skill of the exact predictor for new tasks."""
        key = self.splits[split].key
        return cast(PhaseInputs, {**reading[split], "ceiling": key.ceiling if key else None})

    def _feature_shift(self, features: Callable[[Tokens], Tensor]) -> float:
        seen = self._tokens(self.task.description.seen)
        held_out = self._tokens(self.task.description.held_out)
        count = min(_SHIFTED, len(seen) // 2)
        if not count:
            return 0
        sets = seen[:count], seen[count : 2 * count], held_out[:count]
        return feature_shift(*(features(tokens).flatten(0, 1) for tokens in sets))

    def _tokens(self, split: str) -> Tokens:
        return torch.cat([batch.tokens for batch in self.splits[split].batches])


def _check_values(probe: Probe, kind: str, values: Sequence[float]) -> None:
    if values and probe.cells:
        raise UserError(f"The {kind} probe has fixed cells. Leave --values out.")
    for value in values:
        if not 0 <= value <= probe.largest or (probe.whole and value != int(value)):
            raise UserError(
                f"The {kind} probe cannot take {value:g}. Choose "
                f"{'whole numbers' if probe.whole else 'values'} from 0 to {probe.largest}."
            )
