"""Prompts of the regression family: y = wᵀx + noise, for a seen or a new task w."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Predictor, Prompts, Tokens
from iclscope.seeds import derive, stream
from iclscope.tasks.base import Exact, Probe, Task, over_seen_tasks
from iclscope.tasks.regression.config import RegressionConfig
from iclscope.tasks.regression.densities import (
    GaussianMixture,
    dmmse_density,
    laplace_prior_density,
)
from iclscope.tasks.regression.description import describe
from iclscope.tasks.regression.estimators import Tasks, dmmse, ridge
from iclscope.tasks.regression.laplace_prior import laplace_prior
from iclscope.tasks.regression.layouts import CODECS, Inputs, Labels
from iclscope.uncertainty import Variance


class RegressionTask(Task):
    def __init__(self, config: RegressionConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.codec = CODECS[config.layout](config.dim)
        self.layout = self.codec.layout(config.examples)
        self.description = describe(config)
        longest = config.examples - 1
        lengths = [n for n in (0, 1, 2, 4, 8, 16, 32, 64, 128, 256) if n < longest]
        self.probes = {
            "context": Probe("Examples before the query", [*lengths, longest], longest, whole=True),
            "noise": Probe("Noise variance added to the context", [0, 0.25, 1, 4], 1e6),
        }
        self._seen_on: dict[torch.device, Tensor] = {}

    @cached_property
    def seen(self) -> Tasks | None:
        """The pretraining tasks, or None if they are unlimited. A seed's first M are the same for
        any larger M."""
        count = self.config.tasks
        return None if count is None else self._new_tasks(count, stream(self.seed, "tasks"))

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        x, y = self.draw("train", size, generator)
        return Prompts(self.codec.encode(x, y), y)

    def draw(self, split: str, size: int, generator: torch.Generator) -> tuple[Inputs, Labels]:
        config, device = self.config, generator.device
        shape = (size, config.examples, config.dim + 1)
        x, noise = torch.randn(shape, generator=generator, device=device).split(config.dim, -1)
        if split == "train" and self.seen is not None:
            if device not in self._seen_on:
                self._seen_on[device] = self.seen.to(device)
            chosen = torch.randint(len(self.seen), (size,), generator=generator, device=device)
            w = self._seen_on[device][chosen]
        else:
            w = self._new_tasks(size, generator)
        return x, (x @ w[..., None] + math.sqrt(config.noise_variance) * noise)[..., 0]

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """Every answer is scored, but under the `context` probe only the one after so many
        examples. `noise` reaches the context alone, and the exact predictors are told of it."""
        x, y = self.draw(split, size, generator)
        added = probed.get("noise", 0.0)
        shown = y + math.sqrt(added) * torch.randn(y.shape, generator=generator)
        length = int(probed.get("context", self.config.examples - 1)) + 1
        tokens = self.codec.encode(x[:, :length], shown[:, :length])
        scored = 1 if "context" in probed else length
        prompts = Prompts(tokens, y[:, :length], scored=scored, unit=self.config.dim)
        estimators = self._estimators(self.config.noise_variance + added)
        return Condition(prompts, {name: partial(self._apply, f) for name, f in estimators.items()})

    @cached_property
    def exact(self) -> dict[str, Predictor]:
        """Ridge's predictive distribution is a Gaussian. The others' are mixtures of Gaussians."""
        noise = self.config.noise_variance
        densities: dict[str, Callable[[Tensor, Tensor, Tensor], GaussianMixture]] = {}
        if self.seen is not None:
            densities["memorising"] = partial(dmmse_density, tasks=self.seen, noise_variance=noise)
        if self.config.prior == "laplace":
            seed = derive(self.seed, "sampler")
            densities["generalising"] = partial(
                laplace_prior_density, noise_variance=noise, seed=seed
            )
        return {
            name: Exact(partial(self._apply, estimator), self.layout, density=densities.get(name))
            for name, estimator in self._estimators(noise).items()
        }

    @property
    def priors(self) -> dict[str, str]:
        found = {"generalising": f"under the task's {self.config.prior.capitalize()} prior"}
        if self.config.tasks:
            found["memorising"] = over_seen_tasks(self.config.tasks)
        if self.config.prior != "gaussian":
            found["ridge"] = "under a Gaussian prior"
        return found

    @property
    def seen_and_new(self) -> dict[str, str]:
        return super().seen_and_new if self.config.tasks else {"new": self.description.held_out}

    def uncertainty(self, tokens: Tokens) -> Tensor:
        exact = self._estimators(self.config.noise_variance)["generalising"]
        return self._apply(exact, tokens).epistemic[:, -1]

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        x, y = self.codec.decode(tokens)
        return x, y[:, :-1]

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        if inputs.shape[2:] != (dim := self.config.dim,):
            raise UserError(f"An input of this task has task.dim={dim} numbers. Give so many.")
        return self.codec.encode(inputs.float(), torch.nn.functional.pad(answers.float(), (0, 1)))

    def _estimators(self, noise: float) -> dict[str, Callable[[Tensor, Tensor], Variance]]:
        found: dict[str, Callable[[Tensor, Tensor], Variance]] = {}
        if self.seen is not None:
            found["memorising"] = partial(dmmse, tasks=self.seen, noise_variance=noise)
        if self.config.prior == "gaussian":
            return found | {"generalising": partial(ridge, noise_variance=noise)}
        seed = derive(self.seed, "sampler")
        found["generalising"] = lambda x, y: laplace_prior(x, y, noise, seed)[0]
        return found | {"ridge": partial(ridge, noise_variance=noise)}

    def _apply(self, estimator: Callable[[Tensor, Tensor], Variance], tokens: Tokens) -> Variance:
        return estimator(*self.codec.decode(tokens))

    def _new_tasks(self, count: int, generator: torch.Generator) -> Float[Tensor, "count d"]:
        """By the inverse distribution function. Either prior has entries of unit variance."""
        shape, device = (count, self.config.dim), generator.device
        u = torch.rand(shape, generator=generator, device=device) - 0.5 + 2**-25  # Never ±½.
        if self.config.prior == "gaussian":
            return math.sqrt(2) * (2 * u).erfinv()
        return -u.sign() * (-2 * u.abs()).log1p() / math.sqrt(2)
