"""Few-shot prompts from a concept, labelled by the optimal predictor."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.tasks.hmm.filter import Filter
from iclscope.tasks.hmm.mixture import Mixture


@dataclass(frozen=True)
class FewShot:
    """A batch of few-shot prompts, each with its concept, its examples and its test input.

    `optimal` is p_prompt(y | test input) under the prompt's own concept and start.
    """

    concepts: Int[Tensor, " batch"]
    examples: Int[Tensor, "batch n k"]
    test: Int[Tensor, "batch k_less_one"]
    optimal: Float[Tensor, "batch tokens"]

    @property
    def labels(self) -> Int[Tensor, " batch"]:
        """The likeliest token after each test input."""
        return self.optimal.argmax(-1)

    def text(self, delimiter: int) -> Int[Tensor, "batch length"]:
        """Return the prompts as tokens."""
        return spell(self.examples, self.test, delimiter)


def spell(
    examples: Int[Tensor, "batch n k"], test: Int[Tensor, "batch k_less_one"], delimiter: int
) -> Int[Tensor, "batch length"]:
    """Write each example and a delimiter, and then the test input."""
    closed = torch.nn.functional.pad(examples, (0, 1), value=delimiter)
    return torch.cat([closed.flatten(1), test], 1)


def draw_prompts(
    mixture: Mixture,
    size: int,
    examples: int,
    length: int,
    generator: torch.Generator,
    concepts: Int[Tensor, " size"] | None = None,
    choices: Int[Tensor, " size"] | None = None,
) -> FewShot:
    """Draw prompts of `examples` examples, each of `length` tokens.

    `choices` are rows of the mixture's `prompt_starts`. Like `concepts`, they are drawn if not
    given. The test input is drawn first, so one seed gives the same questions at any number of
    examples.
    """
    if concepts is None:
        concepts = mixture.draw_concepts(size, generator)
    if choices is None:
        choices = torch.randint(len(mixture.prompt_starts), (size,), generator=generator)
    start = mixture.prompt_starts[choices]
    test = mixture.sample(concepts, length - 1, generator, start)[0].long()
    shown = torch.empty(size, examples, length, dtype=torch.long)
    for index in range(examples):
        shown[:, index] = mixture.sample(concepts, length, generator, start)[0]
    return FewShot(concepts, shown, test, _optimal(mixture, concepts, start, test))


def draw_patternless(
    mixture: Mixture, size: int, examples: int, length: int, generator: torch.Generator
) -> FewShot:
    """Draw GINC's prompts from outside the family: one entity an example, and uniformly random
    properties. Each is labelled as if it came from one of the mixture's concepts."""
    memory = mixture.memory
    assert memory is not None

    def draw(n: int, k: int) -> Int[Tensor, "size n k"]:
        entities = torch.randint(len(memory), (n, size, 1), generator=generator)
        properties = torch.randint(1, memory.shape[1], (n, size, k), generator=generator)
        return memory[entities, properties].transpose(0, 1)

    concepts = mixture.draw_concepts(size, generator)
    test = draw(1, length - 1)[:, 0]
    start = mixture.start.new_full((size, mixture.states), 1 / mixture.states)
    # Most such inputs are impossible under the concept, so it gets a trace of smoothing.
    optimal = _optimal(mixture, concepts, start, test, smoothing=1e-9)
    return FewShot(concepts, draw(examples, length), test, optimal)


def mislabel(
    prompts: FewShot, share: float, mixture: Mixture, generator: torch.Generator
) -> FewShot:
    """Replace about this share of the examples' last tokens by any that the mixture can emit."""
    examples = prompts.examples.clone()
    tokens = mixture.emission.sum((0, 1)).nonzero()[:, 0]
    is_hit = torch.rand(examples.shape[:2], generator=generator) < share
    uniform = tokens[torch.randint(len(tokens), is_hit.shape, generator=generator)]
    examples[..., -1] = torch.where(is_hit, uniform, examples[..., -1])
    return replace(prompts, examples=examples)


def _optimal(
    mixture: Mixture,
    concepts: Int[Tensor, " batch"],
    start: Float[Tensor, "batch states"],
    test: Int[Tensor, "batch length"],
    smoothing: float = 0.0,
) -> Float[Tensor, "batch tokens"]:
    """Give the distribution of the token after each test input, under its own concept."""
    optimal = start.new_empty(len(test), len(mixture.vocabulary))
    for concept in concepts.unique().tolist():
        rows = concepts == concept
        exact = Filter(mixture.only(concept), smoothing)
        before = exact.begin(int(rows.sum()), start[rows])
        optimal[rows] = exact(test[rows], before).conditionals[:, 0]
    return optimal
