"""A run's models with their optimisers: a training step, a reading, and a checkpoint's state."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.calls.isolation import evaluating
from iclscope.errors import UserError
from iclscope.evaluation import rollouts
from iclscope.evaluation.cases import TaskCases
from iclscope.evaluation.evaluator import Evaluator
from iclscope.evaluation.example import worked_example
from iclscope.evaluation.history import History
from iclscope.evaluation.metrics import Prediction, mean
from iclscope.hardware import Hardware, choose_hardware
from iclscope.likelihoods import likelihood_of
from iclscope.models import build_model
from iclscope.models.narrow import threads_for_kernels_alone
from iclscope.posteriors.base import Posterior, Training
from iclscope.prompts import Predictor, Prompts, Query, Tokens
from iclscope.runs.checkpoints import Checkpoint
from iclscope.runs.formats import Row
from iclscope.seeds import derive, seeded_globals, stream
from iclscope.tasks.base import Task
from iclscope.training.compiling import CompiledModel, install_kernels, trains_in_kernels
from iclscope.training.config import RunConfig, build_task
from iclscope.training.distributed import SINGLE, ProcessGroup
from iclscope.training.optimizers import build_optimizers, schedule
from iclscope.training.pace import Pace
from iclscope.user_code import source_of

_ROLLED_PROMPTS = 64
_BFLOAT16_WIDTH = 256  # On a CPU with units for it, bfloat16 is reliably quicker from here up.


class Member:
    """One model in training. `seed` fixes its initial weights, its batches and its dropout."""

    def __init__(self, config: RunConfig, task: Task, hardware: Hardware, seed: int) -> None:
        self._config, self._seed = config, seed
        self.model = build_model(config.model, task.layout, stream(seed, "weights"))
        self.model.to(hardware.device).variance_share = config.train.variance_gradient
        self.hardware = install_kernels(self.model, config.train, hardware)
        self._in_kernels = trains_in_kernels(self.model, self.hardware)
        self._forward: Predictor = self.model
        if config.train.compile == "model":
            self._forward = CompiledModel(self.model, config.train, hardware)
        self.optimizers = build_optimizers(config, self.model, hardware.dtype, seed)
        self.pace = Pace(task, self.model)
        self._loss = likelihood_of(task.layout).training_loss
        self._names = {weight: name for name, weight in self.model.named_parameters()}

    def step(self, step: int, group: ProcessGroup = SINGLE) -> Float[Tensor, ""]:
        """Take step number `step`, counted from 1, and return its loss without waiting for it."""
        size, device = self._config.train.batch_size, self.hardware.device
        # Only a backbone of the user's can draw random numbers.
        noise = seeded_globals(derive(self._seed, "dropout", step, group.rank), device)
        with self.threads_for_training():
            batch = self.pace.batch(step, size, stream(self._seed, "batch", step, device=device))
            with noise if source_of(self._config.model) else nullcontext():
                loss = self.backward(batch, group)
            self.update(step)
        return loss

    def threads_for_training(self) -> AbstractContextManager[None]:
        """Where the C kernels do most of a step, the rest is many small operations. Those gain
        little from threads and lose much on a busy machine, so they get one. The weights are then
        the same on any number of threads."""
        return threads_for_kernels_alone() if self._in_kernels else nullcontext()

    def backward(self, batch: Prompts, group: ProcessGroup = SINGLE) -> Float[Tensor, ""]:
        """Accumulate the gradient of the mean loss on the answers, a micro-batch at a time."""
        train, losses = self._config.train, []
        # A curriculum's batch has more prompts, and shorter ones, in as many micro-batches.
        size = max(train.pass_size, -(-train.pass_size * len(batch.tokens) // train.batch_size))
        # A variational optimiser wants the gradient at a draw of the weights.
        sampled = getattr(self.optimizers.get(train.optimizer), "sampled_params", None)
        with sampled(train=True) if sampled else nullcontext():
            for tokens, targets in zip(*(t.split(size) for t in group.share(batch)), strict=True):
                with self.hardware.autocast():
                    outputs = self._forward(tokens)
                loss = self._loss(outputs.float(), targets) * (len(tokens) / len(batch.tokens))
                loss.backward()
                losses.append(loss.detach())
        return group.total(torch.stack(losses).sum(), list(self._names))

    def update(self, step: int) -> None:
        if self._config.train.clip is not None:
            nn.utils.clip_grad_norm_(list(self._names), self._config.train.clip)
        for optimizer in self.optimizers.values():
            schedule(optimizer, self._config.train, step, self.pace.waited)
            optimizer.step()
        for weight in self._names:  # `zero_grad` takes a twentieth of a small model's step.
            weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Weights and optimiser state by parameter name. The settings are the config's."""
        state: dict[str, Any] = {"model": weights_of(self.model)}
        for kind, optimizer in self.optimizers.items():
            names, own = self._order(optimizer), optimizer.state_dict()
            del own["param_groups"]
            state[kind] = own | {"state": {names[i]: entry for i, entry in own["state"].items()}}
        return state | ({"waited": self.pace.waited} if self.pace.waited else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Kept weights come without the optimisers' state."""
        load_into(self.model, state["model"])
        self.pace.waited = state.get("waited", 0)
        for kind in self.optimizers.keys() & state.keys():
            optimizer = self.optimizers[kind]
            names = self._order(optimizer)
            entries = {names.index(name): entry for name, entry in state[kind]["state"].items()}
            optimizer.load_state_dict(optimizer.state_dict() | state[kind] | {"state": entries})

    def _order(self, optimizer: torch.optim.Optimizer) -> list[str]:
        return [self._names[w] for group in optimizer.param_groups for w in group["params"]]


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

    def read(self, step: int, history: History) -> list[Row]:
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


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and its buffers, by name. Tied ones come once."""
    return {name: t.detach() for name, t in chain(model.named_parameters(), model.named_buffers())}


@torch.no_grad()
def load_into(model: nn.Module, stored: Mapping[str, Tensor], remedy: str | None = None) -> None:
    """A buffer may have been made or resized since the model was built, as a cache is."""
    weights = dict(model.named_parameters())
    buffers = {
        f"{prefix}.{name}".lstrip("."): (module, name)
        for prefix, module in model.named_modules()
        for name in module._buffers
    }
    wrong = [n for n, w in weights.items() if n not in stored or stored[n].shape != w.shape]
    if wrong := wrong or sorted(stored.keys() - weights.keys() - buffers.keys()):
        raise UserError(
            f"The stored run does not fit the model: they differ in {wrong[0]}. "
            + (remedy or "Undo any edit to its config.yaml or to the model's class.")
        )
    device = next(model.parameters()).device
    for name, tensor in stored.items():
        if name in weights:
            weights[name].copy_(tensor)
        else:
            setattr(*buffers[name], tensor.to(device, copy=True))
