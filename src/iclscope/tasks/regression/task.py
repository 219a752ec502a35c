"""Prompts of the regression family: y = wᵀx + noise, for a seen or a new task w."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from types import MappingProxyType

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Predictor, Prompts, Tokens
from iclscope.seeds import derive, stream
from iclscope.tasks.base import (
    LARGEST_POOL_WITH_POSTERIOR,
    Beliefs,
    Episodes,
    Exact,
    Mask,
    Probe,
    Task,
    after_each_token,
    mask_of_examples,
    over_seen_tasks,
)
from iclscope.tasks.regression.config import RegressionConfig
from iclscope.tasks.regression.densities import (
    GaussianMixture,
    dmmse_density,
    laplace_prior_density,
)
from iclscope.tasks.regression.description import describe
from iclscope.tasks.regression.estimators import (
    Tasks,
    dmmse,
    dmmse_weights,
    ridge,
    ridge_influence,
    ridge_weights,
)
from iclscope.tasks.regression.laplace_prior import laplace_prior
from iclscope.tasks.regression.layouts import CODECS, Inputs, Labels
from iclscope.uncertainty import Variance

Estimator = Callable[[Tensor, Tensor], Variance]

_CONTEXTS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_EVIDENCE_SHARE = 0.25  # The share of the earlier examples that counts as a question's evidence.


class RegressionTask(Task):
    """Linear regression, with a pool of seen tasks or a new task in every prompt."""

    phrases = MappingProxyType(
        {
            "task": "the true weight vector",
            "posterior": "ridge's weight vector",
            "ridge": "ridge's weight vector",
            "seen_posterior": "the posterior mean over the seen tasks",
            "evidence": "the examples that weigh most in ridge's answer",
        }
    )

    def __init__(self, config: RegressionConfig, seed: int) -> None:
        self.config = config
        self.seed = seed
        self.codec = CODECS[config.layout](config.dim)
        self.layout = self.codec.layout(config.examples)
        self.token_note = self.codec.note
        self.description = describe(config)
        self.probes = {
            "context": Probe.of_context(
                "Examples before the query", _CONTEXTS, config.examples - 1
            ),
            "noise": Probe("Noise variance added to the context", [0, 0.25, 1, 4], 1e6),
        }
        self._seen_on: dict[torch.device, Tensor] = {}

    @cached_property
    def seen(self) -> Tasks | None:
        """The seen tasks, or None if they are unlimited. A larger pool begins with a smaller."""
        if self.config.tasks is None:
            return None
        return self._new_tasks(self.config.tasks, stream(self.seed, "tasks"))

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        x, y = self.draw("train", size, generator)
        return Prompts(self.codec.encode(x, y), y)

    def draw(self, split: str, size: int, generator: torch.Generator) -> tuple[Inputs, Labels]:
        """Draw the inputs and the noisy answers of `size` prompts."""
        x, y, _ = self._draw(split, size, generator)
        return x, y

    def episodes(self, split: str, size: int, generator: torch.Generator) -> Episodes:
        x, y, w = self._draw(split, size, generator)
        return Episodes(self.codec.encode(x, y), y, w)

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
        references = {name: partial(self._apply, one) for name, one in estimators.items()}
        return Condition(prompts, references)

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

    def posterior(self, tokens: Tokens) -> Beliefs:
        """The posterior mean of w under a Gaussian prior, and over the seen tasks.

        Under a Laplace prior the first is not the task's own posterior, and is named `ridge`.
        """
        x, y = self.codec.decode(tokens)
        noise = self.config.noise_variance
        name = "posterior" if self.config.prior == "gaussian" else "ridge"
        means = {name: ridge_weights(x, y, noise)}
        if self.seen is not None and len(self.seen) <= LARGEST_POOL_WITH_POSTERIOR:
            means["seen_posterior"] = dmmse_weights(x, y, self.seen, noise)
        length = tokens.shape[1]
        return {name: after_each_token(mean, self.layout, length) for name, mean in means.items()}

    def evidence(self, tokens: Tokens) -> Mask:
        """The quarter of the earlier examples whose answers weigh most in ridge's prediction."""
        x, _ = self.codec.decode(tokens)
        influence = ridge_influence(x, self.config.noise_variance).abs()
        ranks = influence.argsort(-1, descending=True).argsort(-1)
        quotas = (_EVIDENCE_SHARE * torch.arange(x.shape[1])).ceil()
        return mask_of_examples(ranks < quotas[:, None], self.layout, tokens.shape[1])

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        x, y = self.codec.decode(tokens)
        return x, y[:, :-1]

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        dim = self.config.dim
        if inputs.shape[2:] != (dim,):
            raise UserError(f"An input of this task has task.dim={dim} numbers. Give so many.")
        return self.codec.encode(inputs.float(), F.pad(answers.float(), (0, 1)))

    def _draw(
        self, split: str, size: int, generator: torch.Generator
    ) -> tuple[Inputs, Labels, Float[Tensor, "batch d"]]:
        config = self.config
        device = generator.device
        shape = (size, config.examples, config.dim + 1)
        x, noise = torch.randn(shape, generator=generator, device=device).split(config.dim, -1)
        if split == "train" and self.seen is not None:
            if device not in self._seen_on:
                self._seen_on[device] = self.seen.to(device)
            chosen = torch.randint(len(self.seen), (size,), generator=generator, device=device)
            w = self._seen_on[device][chosen]
        else:
            w = self._new_tasks(size, generator)
        y = x @ w[..., None] + math.sqrt(config.noise_variance) * noise
        return x, y[..., 0], w

    def _estimators(self, noise: float) -> dict[str, Estimator]:
        """Return the exact predictors by name, for answers with noise of this variance."""
        found: dict[str, Estimator] = {}
        if self.seen is not None:
            found["memorising"] = partial(dmmse, tasks=self.seen, noise_variance=noise)
        if self.config.prior == "gaussian":
            found["generalising"] = partial(ridge, noise_variance=noise)
        else:
            seed = derive(self.seed, "sampler")
            found["generalising"] = lambda x, y: laplace_prior(x, y, noise, seed)[0]
            found["ridge"] = partial(ridge, noise_variance=noise)
        return found

    def _apply(self, estimator: Estimator, tokens: Tokens) -> Variance:
        return estimator(*self.codec.decode(tokens))

    def _new_tasks(self, count: int, generator: torch.Generator) -> Float[Tensor, "count d"]:
        """Draw from the prior by its inverse distribution function, with unit variance."""
        uniform = torch.rand(count, self.config.dim, generator=generator, device=generator.device)
        u = uniform - 0.5 + 2**-25  # It is never ±½, where the inverse is infinite.
        if self.config.prior == "gaussian":
            return math.sqrt(2) * (2 * u).erfinv()
        return -u.sign() * (-2 * u.abs()).log1p() / math.sqrt(2)
