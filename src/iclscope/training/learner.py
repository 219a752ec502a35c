"""A model with its optimisers: one training step, and the state that a checkpoint holds."""

from contextlib import nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.hardware import Hardware
from iclscope.models import MODELS
from iclscope.posteriors.ivon import IVON
from iclscope.prompts import Predictor, Prompts
from iclscope.seeds import stream
from iclscope.tasks.base import Curriculum, Task
from iclscope.training.compiling import CompiledModel, install_attention
from iclscope.training.config import RunConfig
from iclscope.training.losses import cross_entropy, squared_error
from iclscope.training.optimizers import build_optimizers, rate_factor
from iclscope.training.team import ALONE, Team


class Learner:
    def __init__(self, config: RunConfig, task: Task, hardware: Hardware) -> None:
        self.config, self.task = config, task
        build = MODELS[config.model.kind]
        self.model = build(config.model, task.layout, stream(config.seed, "weights"))
        self.model.to(hardware.device)
        self.hardware = install_attention(self.model, hardware)
        self._forward: Predictor = self.model
        if config.train.compile == "model":
            self._forward = CompiledModel(self.model, config.train, hardware)
        self.optimizers = build_optimizers(config, self.model, hardware.dtype)
        self._loss = squared_error if task.layout.real else cross_entropy
        self._weights = list(self.model.parameters())
        self._names = {weight: name for name, weight in self.model.named_parameters()}

    def step(self, step: int, team: Team = ALONE) -> Float[Tensor, ""]:
        """Take step number `step`, counted from 1, and return its loss without waiting for it."""
        generator = stream(self.config.seed, "batch", step, device=self.hardware.device)
        size, task = self.config.train.batch_size, self.task
        if isinstance(task, Curriculum) and step <= task.lessons:
            loss = self.backward(task.lesson(step, size, generator), team)
        else:
            loss = self.backward(task.batch(size, generator), team)
        self.update(step)
        return loss

    def backward(self, batch: Prompts, team: Team = ALONE) -> Float[Tensor, ""]:
        """Accumulate the gradient of the mean loss on the answers, a micro-batch at a time."""
        ivon, train = self.optimizers.get("ivon"), self.config.train
        # A curriculum's batch has more prompts, and shorter ones, in as many micro-batches.
        size = max(train.at_once, -(-train.at_once * len(batch.tokens) // train.batch_size))
        losses = []
        with ivon.sampled_params(train=True) if isinstance(ivon, IVON) else nullcontext():
            for tokens, targets in zip(*(t.split(size) for t in team.share(batch)), strict=True):
                with self.hardware.autocast():
                    outputs = self._forward(tokens)
                loss = self._loss(outputs.float(), targets) * (len(tokens) / len(batch.tokens))
                loss.backward()
                losses.append(loss.detach())
        return team.total(torch.stack(losses).sum(), self._weights)

    def update(self, step: int) -> None:
        if self.config.train.clip is not None:
            torch.nn.utils.clip_grad_norm_(self._weights, self.config.train.clip, foreach=True)
        factor = rate_factor(self.config.train, step)
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = factor * optimizer.defaults["lr"]
            optimizer.step()
            optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        """Weights and optimiser state by parameter name. The settings are the config's."""
        state: dict[str, Any] = {"model": {n: w.detach() for w, n in self._names.items()}}
        for kind, optimizer in self.optimizers.items():
            names, own = self._order(optimizer), optimizer.state_dict()
            del own["param_groups"]
            state[kind] = own | {"state": {names[i]: entry for i, entry in own["state"].items()}}
        return state

    def load(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for weight, name in self._names.items():
                weight.copy_(state["model"][name])
        for kind, optimizer in self.optimizers.items():
            names = self._order(optimizer)
            entries = {names.index(name): entry for name, entry in state[kind]["state"].items()}
            optimizer.load_state_dict(optimizer.state_dict() | state[kind] | {"state": entries})

    def _order(self, optimizer: torch.optim.Optimizer) -> list[str]:
        return [self._names[w] for group in optimizer.param_groups for w in group["params"]]
