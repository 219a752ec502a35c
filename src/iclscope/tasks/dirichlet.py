"""Urns and Markov chains with Dirichlet priors (Wurgaft et al. 2025; Park et al. 2025).

An urn is a chain with one row, so both families share their sampler and their exact predictors.
A prompt is a start token and then draws, and the answer at each token is the next draw. With n_c
the draws of class c from the present row, the generalising predictor is (α + n_c)/(Cα + n). The
memorising one weighs each seen task by the likelihood of the draws so far.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Layout, Prompts, Tokens
from iclscope.seeds import stream
from iclscope.settings import bounded
from iclscope.tasks.base import (
    Description,
    Probe,
    Task,
    check_symbols,
    over_seen_tasks,
    without_inputs,
)
from iclscope.uncertainty import entropy

Chains = Float[Tensor, "tasks rows classes"]
Probabilities = Float[Tensor, "batch length classes"]

_BLOCK = 2**22  # Numbers held at once.
_MAX_ENTRIES = 2**24


@dataclass(frozen=True)
class UrnConfig:
    family: Literal["urn"] = "urn"
    classes: int = bounded(2, at_least=2, at_most=32)
    """Colours, or states."""
    length: int = bounded(64, at_least=8, at_most=4096)
    """Draws in a prompt."""
    alpha: float = bounded(1.0, at_least=0.01, at_most=1000)
    """The Dirichlet prior's α for each class."""
    tasks: int | None = bounded(64, at_least=1)
    """Seen tasks, or null for a new task in every prompt."""

    def __post_init__(self) -> None:
        if (self.tasks or 0) * self.classes**2 > _MAX_ENTRIES:
            raise UserError(
                f"task.tasks={self.tasks} is over the limit of {_MAX_ENTRIES // self.classes**2:,} "
                f"for task.classes={self.classes}. Lower it, or set task.tasks=null for no limit."
            )


@dataclass(frozen=True)
class MarkovConfig(UrnConfig):
    family: Literal["markov"] = "markov"  # type: ignore[assignment]
    classes: int = bounded(3, at_least=2, at_most=32)


class UrnTask(Task):
    def __init__(self, config: UrnConfig, seed: int) -> None:
        self.config, self.seed, self._classes = config, seed, config.classes
        self._rows = config.classes if self.walks else 1
        self.layout = Layout(config.classes + 1, config.classes, config.length)
        self.description = self._describe()
        longest = config.length - 1
        lengths = [n for n in (0, *(2**power for power in range(12))) if n < longest]
        self.probes = {
            "context": Probe("Draws before the query", [*lengths, longest], longest, whole=True)
        }

    @cached_property
    def seen(self) -> Chains | None:
        """None if they are unlimited. A seed's first M are the same for any larger M."""
        count = self.config.tasks
        return None if count is None else self._new(count, _numpy(stream(self.seed, "tasks")))

    @property
    def priors(self) -> dict[str, str]:
        """The unigram memorising predictor is left out, since its weights are no posterior."""
        found = {"generalising": "under the task's Dirichlet prior"}
        if self.config.tasks:
            found["memorising"] = over_seen_tasks(self.config.tasks)
        if self.walks:
            found["unigram_generalising"] = "over chains whose rows are all alike"
        return found

    @property
    def seen_and_new(self) -> dict[str, str]:
        return super().seen_and_new if self.config.tasks else {"new": self.description.held_out}

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        draws = self._draw("train", size, generator).to(generator.device)
        return Prompts(self._tokens(draws[:, :-1]), draws)

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        count = int(probed.get("context", self.config.length - 1))
        draws = self._draw(split, size, generator)[:, : count + 1]
        exact = {name: partial(self._exact, name) for name in self.description.references}
        return Condition(Prompts(self._tokens(draws[:, :-1]), draws), exact, compare_early=True)

    def encode(self, inputs: Any, answers: Any, query: Any = None) -> Tokens:
        """The answers are the draws. There are no inputs, so pass None for those and the query."""
        draws = torch.atleast_2d(torch.as_tensor(answers))
        return self._encode(draws, draws if draws.numel() else draws.long())

    def uncertainty(self, tokens: Tokens) -> Tensor:
        """H(E θ) − E H(θ) for θ ~ Dir(a), where E H(θ) = ψ(a₀ + 1) − Σ (a_c/a₀)·ψ(a_c + 1)."""
        row, counts = self._counts(tokens)
        a = (row[:, -1, :, None] * counts[:, -1]).sum(1) + self.config.alpha
        mean = a / a.sum(-1, keepdim=True)
        return entropy(mean.log()) - (a.sum(-1) + 1).digamma() + (mean * (a + 1).digamma()).sum(-1)

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return without_inputs(tokens[:, 1:, 0])

    def fresh_inputs(self, size: int, count: int, generator: torch.Generator) -> Tensor:
        return torch.zeros(size, count, 0, dtype=torch.long)

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        check_symbols(self._classes, draws=answers)
        return self._tokens(answers.long())

    def _tokens(self, draws: Int[Tensor, "batch n"]) -> Tokens:
        return F.pad(draws, (1, 0), value=self._classes)[..., None]

    def _new(self, count: int, random: np.random.Generator) -> Chains:
        drawn = random.dirichlet([self.config.alpha] * self._classes, (count, self._rows))
        return torch.from_numpy(drawn).clamp(min=1e-300)

    def _draw(
        self, split: str, size: int, generator: torch.Generator
    ) -> Int[Tensor, "size length"]:
        """A walk starts from a uniform state."""
        random = _numpy(generator)
        if split == "train" and self.seen is not None:
            chains = self.seen[random.integers(len(self.seen), size=size)]
        else:
            chains = self._new(size, random)
        edges, chance = (
            chains.cumsum(-1)[..., :-1].numpy(),
            random.random((size, self.config.length)),
        )
        if not self.walks:
            return torch.from_numpy((chance[..., None] > edges).sum(-1))
        walk = (chance * self._classes).astype(np.int64)
        for step in range(1, self.config.length):
            walk[:, step] = (chance[:, step, None] > edges[np.arange(size), walk[:, step - 1]]).sum(
                -1
            )
        return torch.from_numpy(walk)

    def _counts(
        self, tokens: Tokens
    ) -> tuple[Float[Tensor, "batch length rows"], Float[Tensor, "batch length rows classes"]]:
        """At each token: the row of the next draw, one-hot, and each row's draws so far. A walk's
        start token has no row."""
        drawn = F.one_hot(tokens[..., 0].long(), self._classes + 1)[..., :-1].double()
        row = drawn if self.walks else torch.ones_like(drawn[..., :1])
        return row, (F.pad(row, (0, 0, 1, -1))[..., None] * drawn[:, :, None]).cumsum(1)

    def _exact(self, name: str, tokens: Tokens) -> Probabilities:
        """Log-probabilities. Where there is no row, they are uniform."""
        predictor: Callable[..., Tensor] = getattr(self, f"_{name}")
        width = self._rows * self._classes + (self.config.tasks or 0) * ("memorising" in name)
        blocks = tokens.split(max(1, _BLOCK // (tokens.shape[1] * width)))
        mass = torch.cat([predictor(*self._counts(block)) for block in blocks]) + 1e-300
        return (mass / mass.sum(-1, keepdim=True)).log()

    def _generalising(self, row: Tensor, counts: Tensor) -> Probabilities:
        return (row[..., None] * counts).sum(2) + self.config.alpha

    def _memorising(self, row: Tensor, counts: Tensor) -> Probabilities:
        assert self.seen is not None
        return self._mixed(row, counts.flatten(2) @ self.seen.log().flatten(1).T)

    def _mixed(self, row: Tensor, evidence: Float[Tensor, "batch length tasks"]) -> Probabilities:
        assert self.seen is not None
        mean = (evidence.softmax(-1) @ self.seen.flatten(1)).unflatten(-1, self.seen.shape[1:])
        return (row[..., None] * mean).sum(2)

    def _describe(self) -> Description:
        config = self.config
        references = {"memorising": "Bayesian over the seen tasks"} if config.tasks else {}
        references["generalising"] = "Bayesian under the Dirichlet prior"
        kind = f"an urn of {config.classes} colours, whose shares"
        if self.walks:
            kind = f"a Markov chain on {config.classes} states, whose rows"
            references |= {
                f"unigram_{name}": f"the {name} one, from the states' frequencies alone"
                for name in references
            }
        seen = f"{config.tasks:,} such tasks" if config.tasks else "a new task in every prompt"
        return Description(
            summary=(
                f"A task is {kind} are drawn from a Dirichlet prior with α = {config.alpha:g}. A "
                f"prompt has {config.length} draws from one task. Training saw {seen}."
            ),
            splits={
                "train": "seen tasks" if config.tasks else "training's tasks",
                "ood_val": "new tasks",
            },
            seen="train",
            held_out="ood_val",
            subsets={},
            citation="",
            paper={},
            references=references,
        )


class MarkovTask(UrnTask):
    walks = True
    fewest = 1
    exchangeable = "transitions"

    def _unigram_generalising(self, row: Tensor, counts: Tensor) -> Probabilities:
        return row.cumsum(1) + self.config.alpha

    def _unigram_memorising(self, row: Tensor, counts: Tensor) -> Probabilities:
        """Each seen chain is weighed by its stationary distribution, and then gives its row."""
        return self._mixed(row, row.cumsum(1) @ self._stationary.log().T)

    @cached_property
    def _stationary(self) -> Float[Tensor, "tasks classes"]:
        """By squaring, which unlike a linear solve stays positive for a nearly reducible chain."""
        assert self.seen is not None
        power = (self.seen + torch.eye(self._classes)) / 2
        for _ in range(40):
            power = F.normalize(power @ power, 1, -1)
        return power.mean(1).clamp(min=1e-300)


def _numpy(generator: torch.Generator) -> np.random.Generator:
    """PyTorch's Dirichlet takes no generator."""
    seed = torch.randint(2**62, (), generator=generator, device=generator.device)
    return np.random.default_rng(int(seed))
