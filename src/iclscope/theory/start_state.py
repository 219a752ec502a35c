"""Theorem 1's start-state condition, as published and as corrected, and why it needs correcting.

The published condition bounds the distance between two start distributions: the prompt's, and the
one after a delimiter. But the answer depends on their posteriors given the test input, and an
unlikely input can pull those far apart.
"""

from dataclasses import dataclass
from typing import TypedDict

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclscope.seeds import stream
from iclscope.tasks.hmm.filter import Filter
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.tasks.hmm.prompting import FewShot, draw_prompts

_TIE = 1e-12


@dataclass(frozen=True)
class Shift:
    """How far the start after a delimiter is from the prompt's, for each test input.

    Distances are in total variation, at the worst delimiter state.

    Attributes:
        margin: The lead Δ of the optimal answer over the next.
        prior_tv: The distance between the two start distributions.
        posterior_tv: The distance between them, given the input.
        flipped: Whether the answer after a delimiter is not the optimal one.
    """

    margin: Float[Tensor, " inputs"]
    prior_tv: float
    posterior_tv: Float[Tensor, " inputs"]
    flipped: Bool[Tensor, " inputs"]

    @property
    def published(self) -> Bool[Tensor, " inputs"]:
        """Whether the published condition is met."""
        return self.prior_tv < self.margin / 4

    @property
    def corrected(self) -> Bool[Tensor, " inputs"]:
        """Whether the corrected condition is met."""
        return self.posterior_tv < self.margin / 2


class PredictedAnswer(TypedDict):
    """A predictor's likeliest token, and the probabilities that it gives to the two answers."""

    answer: str
    probabilities: dict[str, float]


class InContextAnswer(PredictedAnswer):
    """The in-context predictor's answer after so many examples."""

    examples: int


class Counterexample(TypedDict):
    """The result of `theory start-state`: the figures of `Shift`, and both predictors' answers."""

    prior_tv: float
    posterior_tv: float
    margin: float
    published_condition: bool
    corrected_condition: bool
    flipped: bool
    optimal: PredictedAnswer
    in_context: list[InContextAnswer]


def shift(
    concept: Mixture, start: Float[Tensor, " states"], inputs: Int[Tensor, "inputs length"]
) -> Shift:
    """Compare a prompt's `start` with the start after each delimiter state, on these test inputs.

    An input that cannot follow a delimiter state is at distance 1, and counts as flipped.
    """
    exact = Filter(concept)
    likelihood = _likelihood_by_start(concept, inputs)

    def given_input(prior: Tensor) -> tuple[Tensor, Tensor]:
        joint = prior * likelihood
        answers = exact(inputs, exact.begin(len(inputs), prior)).conditionals[:, 0]
        return joint / joint.sum(-1, keepdim=True), answers

    posterior, optimal = given_input(start)
    best, second = torch.nn.functional.pad(optimal, (0, 1)).topk(2).values.T
    after = concept.transition[0, concept.delimiter_states]
    distances = []
    flips = []
    for row in after:
        shifted, answers = given_input(row)
        distances.append(((shifted - posterior).abs().sum(-1) / 2).nan_to_num(1))
        chosen = optimal.gather(1, answers.argmax(-1, keepdim=True))[:, 0]
        flips.append((chosen < best - _TIE) | (answers.sum(-1) == 0))
    return Shift(
        margin=torch.where(best - second > _TIE, best - second, 0),
        prior_tv=((after - start).abs().sum(-1) / 2).max().item(),
        posterior_tv=torch.stack(distances).amax(0),
        flipped=torch.stack(flips).any(0),
    )


def counterexample() -> Mixture:
    """A concept whose second start state is 100 times likelier to emit `x`, and leads to `b`.

    A trace of smoothing makes every transition positive, so that it meets all the assumptions.
    """
    transition = [
        [0, 0.98, 0.02, 0, 0],  # The delimiter,
        [0, 0, 0, 1, 0],  # the two start states,
        [0, 0, 0, 0, 1],
        [1, 0, 0, 0, 0],  # and their answers.
        [1, 0, 0, 0, 0],
    ]
    emission = torch.eye(5, dtype=torch.float64)
    emission[1, 1:3] = emission.new_tensor([0.99, 0.01])
    return Mixture(
        vocabulary=("/", "w", "x", "a", "b"),
        prior=emission.new_ones(1),
        start=emission.new_full((1, 5), 1 / 5),
        factors=(emission.new_tensor([transition]),),
        emission=emission[None],
        prompt_starts=emission.new_tensor([[0, 0.995, 0.005, 0, 0]]),
        delimiter=0,
    ).smoothed(1e-8)


def demonstrate() -> Counterexample:
    """The counterexample's distances, and both predictors' answers to `x` after real prompts."""
    mixture = counterexample()
    exact = Filter(mixture)
    words = mixture.vocabulary
    start = mixture.prompt_starts[0]
    test = torch.tensor([[words.index("x")]])
    optimal = exact(test, exact.begin(1, start)).conditionals[0]
    found = shift(mixture, start, test)

    def answer(p: Float[Tensor, "1 tokens"]) -> PredictedAnswer:
        chances = {word: p[0, words.index(word)].item() for word in "ab"}
        return {"answer": words[int(p.argmax())], "probabilities": chances}

    in_context: list[InContextAnswer] = []
    for n in (1, 16, 256):
        drawn = draw_prompts(mixture, 1, n, 2, stream(0, "counterexample"))
        text = FewShot(drawn.concepts, drawn.examples, test, optimal).text(words.index("/"))
        in_context.append({"examples": n, **answer(exact(text).predict().log_probs.exp())})
    best = answer(optimal)
    return {
        "prior_tv": found.prior_tv,
        "posterior_tv": found.posterior_tv.item(),
        "margin": found.margin.item(),
        "published_condition": bool(found.published),
        "corrected_condition": bool(found.corrected),
        "flipped": all(row["answer"] != best["answer"] for row in in_context),
        "optimal": best,
        "in_context": in_context,
    }


def _likelihood_by_start(
    concept: Mixture, inputs: Int[Tensor, "inputs length"]
) -> Float[Tensor, "inputs states"]:
    """p(input | first state), up to a factor for each input: the backward recursion."""
    transition = concept.transition[0]
    emitted = concept.emission[0].T
    likelihood = emitted[inputs[:, -1]]
    for token in inputs.T.flip(0)[1:]:
        likelihood = emitted[token] * (likelihood @ transition.T)
        likelihood /= likelihood.amax(-1, keepdim=True)
    return likelihood
