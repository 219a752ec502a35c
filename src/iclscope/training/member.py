"""One model in training, with its optimisers: a step, and the state that a checkpoint keeps."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.hardware import Hardware
from iclscope.likelihoods import likelihood_of
from iclscope.models import build_model
from iclscope.models.lstm import LSTM
from iclscope.models.quick.kernels import threads_for_kernels_alone
from iclscope.models.quick.transformer import QuickTransformer
from iclscope.prompts import Predictor, Prompts
from iclscope.seeds import derive, seeded_globals, stream
from iclscope.tasks.base import Task
from iclscope.training.compiling import CompiledModel, install_kernels, trains_in_kernels
from iclscope.training.config import RunConfig
from iclscope.training.curriculum import CurriculumSchedule
from iclscope.training.distributed import SINGLE, ProcessGroup
from iclscope.training.optimizers import build_optimizers, schedule


class Member:
    """One model in training. `seed` fixes its initial weights, its batches and its dropout."""

    def __init__(self, config: RunConfig, task: Task, hardware: Hardware, seed: int) -> None:
        self._config, self._seed = config, seed
        self.model = build_model(config.model, task.layout, stream(seed, "weights"))
        self.model.to(hardware.device).variance_share = config.train.variance_gradient
        self.hardware = install_kernels(self.model, config.train, hardware)
        self._in_kernels = trains_in_kernels(self.model, self.hardware)
        # A user's model, or an edited one, may draw random numbers, as for dropout.
        self._may_draw = not isinstance(self.model, QuickTransformer | LSTM)
        self._forward: Predictor = self.model
        if config.train.compile == "model":
            self._forward = CompiledModel(self.model, config.train, hardware)
        self.optimizers = build_optimizers(config, self.model, hardware.dtype, seed)
        self.pace = CurriculumSchedule(task, self.model)
        self._loss = likelihood_of(task.layout).training_loss
        self._names = {weight: name for name, weight in self.model.named_parameters()}

    def step(self, step: int, group: ProcessGroup = SINGLE) -> Float[Tensor, ""]:
        """Take step number `step`, counted from 1, and return its loss without waiting for it."""
        size, device = self._config.train.batch_size, self.hardware.device
        noise = seeded_globals(derive(self._seed, "dropout", step, group.rank), device)
        with self.threads_for_training():
            batch = self.pace.batch(step, size, stream(self._seed, "batch", step, device=device))
            with noise if self._may_draw else nullcontext():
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
