"""A finite mixture of hidden Markov models, and documents drawn from it."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclscope.errors import UserError


@dataclass(frozen=True, eq=False)
class Mixture:
    """Concepts over one set of states and one vocabulary, in float64.

    A concept's transition matrix is the Kronecker product of its `factors`: entity ⊗ property in
    GINC, and the matrix itself in general. A leading dimension of 1 is shared by all concepts.
    A prompt picks one row of `prompt_starts`, and starts each of its examples from it.
    """

    vocabulary: tuple[str, ...]
    prior: Float[Tensor, " concepts"]
    start: Float[Tensor, "concepts states"]
    factors: tuple[Float[Tensor, "#concepts _n _n"], ...]
    emission: Float[Tensor, "#concepts states tokens"]
    prompt_starts: Float[Tensor, "choices states"]
    delimiter: int | None = None

    @property
    def concepts(self) -> int:
        return len(self.prior)

    @property
    def states(self) -> int:
        return self.start.shape[1]

    @cached_property
    def transition(self) -> Float[Tensor, "concepts states states"]:
        """Each concept's whole transition matrix."""

        def kronecker(a: Tensor, b: Tensor) -> Tensor:
            return (a[:, :, None, :, None] * b[:, None, :, None, :]).flatten(3).flatten(1, 2)

        return reduce(kronecker, self.factors).expand(self.concepts, -1, -1)

    @property
    def delimiter_states(self) -> Bool[Tensor, " states"]:
        """Whether each state can emit the delimiter, under any concept."""
        if self.delimiter is None:
            return torch.zeros(self.states, dtype=torch.bool)
        return (self.emission[..., self.delimiter] > 0).any(0)

    @property
    def memory(self) -> Int[Tensor, "entities properties"] | None:
        """The token of each entity and property, if the mixture has GINC's form."""
        if len(self.factors) != 2:
            return None
        return self.emission[0].argmax(-1).view(self.factors[0].shape[1], -1)

    def only(self, concept: int) -> "Mixture":
        """Return the mixture of that concept alone."""

        def own(parts: Tensor) -> Tensor:
            return parts[concept % len(parts), None]

        return replace(
            self,
            prior=self.prior.new_ones(1),
            start=own(self.start),
            factors=tuple(map(own, self.factors)),
            emission=own(self.emission),
        )

    def smoothed(self, smoothing: float) -> "Mixture":
        """Return the mixture with every transition matrix T replaced by (1 − s)·T + s/states."""
        check_smoothing(smoothing)
        if smoothing == 0:
            return self
        transition = (1 - smoothing) * self.transition + smoothing / self.states
        return replace(self, factors=(transition,))

    def draw_concepts(self, count: int, generator: torch.Generator) -> Int[Tensor, " count"]:
        """Draw concepts from the prior."""
        return torch.multinomial(self.prior, count, replacement=True, generator=generator)

    def sample(
        self,
        concepts: Int[Tensor, " batch"],
        length: int,
        generator: torch.Generator,
        start: Float[Tensor, "batch states"] | None = None,
    ) -> tuple[Int[Tensor, "batch length"], Int[Tensor, "batch length"]]:
        """Draw tokens and their hidden states, from `start` or else each concept's own start."""
        transitions, emissions = self._cumulative
        emitters = concepts if len(emissions) > 1 else torch.zeros_like(concepts)
        tokens, states = torch.empty(2, length, len(concepts), dtype=torch.int32)
        row = _cumulate(self.start[concepts] if start is None else start)
        for t in range(length):
            u = torch.rand(2, len(concepts), 1, generator=generator, dtype=torch.float64)
            state = torch.searchsorted(row, u[0], right=True)[:, 0]
            states[t] = state
            tokens[t] = torch.searchsorted(emissions[emitters, state], u[1], right=True)[:, 0]
            row = transitions[concepts, state]
        return tokens.T, states.T

    @cached_property
    def _cumulative(self) -> tuple[Tensor, Tensor]:
        return _cumulate(self.transition), _cumulate(self.emission)


def check_smoothing(smoothing: float) -> None:
    """Refuse a smoothing that is not a share."""
    if not 0 <= smoothing <= 1:
        raise UserError(f"A smoothing of {smoothing} is out of range. Choose one from 0 to 1.")


def _cumulate(rows: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch n"]:
    """Sum each row up to exactly 1, so that rounding never picks an outcome of probability zero."""
    sums = rows.cumsum(-1)
    return sums / sums[..., -1:]
