"""Two mixtures built for the theorems. Each state has a token of its own, and state 0 delimits."""

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.tasks.hmm.ginc import letters
from iclscope.tasks.hmm.mixture import Mixture

DELIMITER = 0


def distinct_concepts() -> Mixture:
    """Four concepts that meet every assumption.

    Concept c favours a step of c around a ring of four states, and all of them enter and leave the
    delimiter alike.
    """
    ring = torch.eye(4, dtype=torch.float64)
    favours = enumerate((0.4, 0.4, 0.55, 0.7))
    moves = torch.stack([(1 - share) / 4 + share * ring.roll(step, 1) for step, share in favours])
    return _chains(moves, ring.new_tensor([0.4, 0.2, 0.2, 0.2]), ring.new_full((4,), 0.02))


def close_concepts(generator: torch.Generator) -> tuple[Mixture, int]:
    """A fine grid along a line of concepts θ, and the index of θ* = 0 in it.

    Over 48 states the transitions are softmax(A + θ·B), for standard normal A and B, and a
    delimiter has probability 0.01·e^θ. A prompt has more delimiters than a document, so its format
    alone pulls the posterior toward larger θ.
    """
    theta = torch.arange(-32, 129, dtype=torch.float64) / 64
    a, b = torch.randn(2, 48, 48, generator=generator, dtype=torch.float64)
    moves = (a + theta[:, None, None] * b).softmax(-1)
    first = torch.randn(48, generator=generator, dtype=torch.float64).softmax(0)
    return _chains(moves, first, 0.01 * theta.exp()), 32


def _chains(
    moves: Float[Tensor, "concepts n n"],
    first: Float[Tensor, " n"],
    stops: Float[Tensor, " concepts"],
) -> Mixture:
    """A uniform mixture of Markov chains, with a delimiter as one more state.

    Args:
        moves: Each concept's transitions between its ordinary states.
        first: The distribution from which an example, or the text after a delimiter, begins.
        stops: Each concept's probability of a delimiter.
    """
    concepts = len(moves)
    states = len(first) + 1
    rows = torch.cat([first.expand(concepts, 1, -1), moves], 1)
    stop = stops[:, None, None].expand(-1, states, 1)
    return Mixture(
        vocabulary=letters(states),
        prior=moves.new_full((concepts,), 1 / concepts),
        start=moves.new_full((concepts, states), 1 / states),
        factors=(torch.cat([stop, (1 - stop) * rows], 2),),
        emission=torch.eye(states, dtype=torch.float64)[None],
        prompt_starts=torch.nn.functional.pad(first, (1, 0))[None],
        delimiter=DELIMITER,
    )
