"""A run's models with their optimisers: a training step, a reading, and a checkpoint's state."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.calls.isolation import evaluating
from iclscope.evaluation import rollouts
from iclscope.evaluation.cases import TaskCases
from iclscope.evaluation.evaluator import Evaluator
from iclscope.evaluation.example import worked_example
from iclscope.evaluation.history import History
from iclscope.evaluation.metrics import Prediction, mean
from iclscope.hardware import Hardware, choose_hardware
from iclscope.likelihoods import likelihood_of
from iclscope.posteriors.base import Posterior, Training
from iclscope.prompts import Query, Tokens
from iclscope.runs.checkpoints import Checkpoint
from iclscope.runs.formats import Row
from iclscope.seeds import derive, seeded_globals, stream
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task
from iclscope.training.distributed import SINGLE, ProcessGroup
from iclscope.training.member import Member, weights_of
from iclscope.user_code import source_of

_ROLLED_PROMPTS = 64
_BFLOAT16_WIDTH = 256  # On a CPU with units for it, bfloat16 is reliably quicker from here up.


class Trainer:
    """The members that a run's posterior needs, which is one but for an ensemble, and the readings
    of them. Those are in float32 whatever the precision of training, and change nothing.

    Use it inside `in_use()`.
    """

    def __init__(self, config: RunConfig, task: Task, hardware: Hardware) -> None:
        self.config, self.task, self._likelihood = config, task, likelihood_of(task.layout)
        others = (derive(config.seed, "member", i) for i in range(1, config.method.members))
        self.members = [Member(config, task, hardware, seed) for seed in (config.seed, *others)]
        self.model, self.hardware = self.members[0].model, self.members[0].hardware
        # With no gradients to keep, a pass has room for more prompts than in training.
        self.cases = TaskCases(
            task, config.readings.prompts, config.seed, 4 * config.train.pass_size
        )

    @staticmethod
    def restore(config: RunConfig, stored: Checkpoint | None = None) -> "Trainer":
        """At a stored step, with the hardware's settings that led there, or else a new one."""
        task, here = build_task(config), choose_hardware(config.device, "float32")
        if stored and (before := Hardware(**stored.hardware)).device == here.device:
            hardware = replace(before, name=here.name)
        else:
            hardware = hardware_for(config)
        trainer = Trainer(config, task, hardware)
        if stored:
            trainer.load_state_dict(stored.state)
        return trainer

    def in_use(self) -> AbstractContextManager[None]:
        """A layer of a user's backbone may lack a deterministic kernel, which only warns."""
        return self.hardware.in_use(strict=not source_of(self.config.model))

    def step(self, step: int, group: ProcessGroup = SINGLE) -> Float[Tensor, ""]:
        """The members' mean loss."""
        return torch.stack([member.step(step, group) for member in self.members]).mean()

    def evaluate(self, step: int, history: History) -> list[Row]:
        """A row for each split, at the present weights. The held-out one has the phase."""
        with seeded_globals(self.config.seed, self.hardware.device):
            splits = self.evaluator.read(self.cases.splits, self._training_prompts)
            held_out: Row = splits[self.task.description.held_out]
            compared = self.cases.compared(self.evaluator, splits, self._features)
            held_out |= history.judged(step, *compared)
            if self.config.readings.task_uncertainty:
                held_out["task_epistemic"] = self._rolled_out(rollouts.capacity(self.task) // 2)
        return [{"step": step, "split": split, **metrics} for split, metrics in splits.items()]

    def probe(self, kind: str, values: Any = None, split: str | None = None) -> dict[str, Any]:
        with seeded_globals(self.config.seed, self.hardware.device):
            self.fit()
            return self.cases.probe(self.evaluator, kind, values, split)

    def task_uncertainty(self) -> dict[str, Any]:
        """By rollouts from a few examples, beside the exact value and the weights' EU."""
        task, count, rows = self.task, self.config.readings.rollouts, []
        with seeded_globals(self.config.seed, self.hardware.device):
            posterior = self.fit()
            for examples in rollouts.sizes_for(task):
                tokens, horizon = self._contexts(examples)
                found = rollouts.compared(
                    self.model, task, tokens, horizon, count, self.config.seed, posterior
                )
                rows.append({"examples": examples, **found})
        return {"prompts": self._rolled_prompts, "rollouts": count, "rows": rows}

    def example(self) -> dict[str, Any]:
        with seeded_globals(self.config.seed, self.hardware.device):
            return worked_example(self.task, self.model)

    def fit(self) -> Posterior:
        """The posterior at the present weights."""
        self.evaluator.fit(self._training_prompts)
        return self.posterior

    @cached_property
    def posterior(self) -> Posterior:
        models, optimizers = [member.model for member in self.members], self.members[0].optimizers
        return self.config.method.build(Training(models, optimizers, self._draw, self._likelihood))

    @cached_property
    def evaluator(self) -> Evaluator:
        samples, seed = self.config.method.samples, self.config.seed
        return Evaluator(self._likelihood, self._predict, self.posterior, samples, seed)

    def state_dict(self) -> dict[str, Any]:
        """All that training needs to go on."""
        first, *others = (member.state_dict() for member in self.members)
        return first | ({"members": {str(i): s for i, s in enumerate(others, 1)}} if others else {})

    def weights(self) -> dict[str, Any]:
        """All that the model and the posterior need, just after a reading."""
        return {"model": weights_of(self.model), "posterior": self.posterior.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """From `state_dict` or `weights`."""
        self.members[0].load_state_dict(state)
        for index, own in state.get("members", {}).items():
            self.members[int(index)].load_state_dict(own)
        if "posterior" in state:
            self.posterior.load_state_dict(state["posterior"])

    @cached_property
    def _training_prompts(self) -> list[Tensor]:
        """Those that the posterior is fitted on. Drawing them can mean making a whole corpus."""
        if not (count := self.config.method.prompts):
            return []
        generator = stream(self.config.seed, f"{self.config.posterior} fit")
        return list(self.task.batch(count, generator).tokens.split(self.config.train.pass_size))

    @property
    def _rolled_prompts(self) -> int:
        return min(_ROLLED_PROMPTS, self.config.readings.prompts)

    def _contexts(self, examples: int) -> tuple[Tokens, int]:
        """Held-out prompts, and the horizon of their rollouts."""
        task, size = self.task, self._rolled_prompts
        tokens = rollouts.contexts(task, task.description.held_out, size, examples, task.seed)
        return tokens, rollouts.horizon_for(self.model, task, tokens)

    def _rolled_out(self, examples: int) -> float | None:
        settings = *self._contexts(examples), self.config.readings.rollouts, self.config.seed
        return mean(rollouts.resample(self.model, self.task, *settings).epistemic)

    def _draw(self, model: nn.Module, batch: Tokens | Query) -> Any:
        tokens, query_only = batch if isinstance(batch, Query) else (batch, False)
        return self._likelihood.draw(model(tokens.to(self.hardware.device), query_only))

    def _features(self, tokens: Tokens) -> Tensor:
        parts = tokens.to(self.hardware.device).split(self.cases.batch_size)
        with evaluating(self.model):
            return torch.cat([self.model.features(part).cpu() for part in parts])

    def _predict(self, query: Query) -> Prediction:
        with evaluating(self.model):
            return Prediction.of(self._likelihood, self._draw(self.model, query))


def hardware_for(config: RunConfig) -> Hardware:
    """The hardware of a new run. It follows from the config and the device alone.

    `auto` keeps float32 for a user's backbone, since many layers lack bfloat16 kernels.
    """
    hardware = choose_hardware(config.device, config.train.precision)
    hardware = replace(hardware, own_attention=config.train.compile == "attention")
    small_on_cpu = hardware.device == "cpu" and config.model.width < _BFLOAT16_WIDTH
    if config.train.precision == "auto" and (small_on_cpu or source_of(config.model)):
        return replace(hardware, precision="float32")
    return hardware
