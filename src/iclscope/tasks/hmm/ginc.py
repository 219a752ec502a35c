"""GINC (Xie et al. 2022): concepts whose states pair an entity with a property."""

import itertools
import string
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.seeds import stream
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.mixture import Mixture

_DELIMITER = 0


def generate(config: HMMConfig, seed: int) -> Mixture:
    """Draw a mixture. Each part has a stream of its own, so that one setting changes one thing."""
    shape = (config.entities, config.properties)
    memory = torch.randint(1, config.vocabulary, shape, generator=stream(seed, "memory"))
    memory[:, 0] = _DELIMITER
    drift = _permutation_mixture(config.entities, config, stream(seed, "entities"))
    entity = torch.lerp(drift, torch.eye(config.entities).double(), config.persistence)
    start, properties = _draw_concepts(shape, config, config.concepts, seed, "seen")
    vocabulary = letters(config.vocabulary)
    return factorial(vocabulary, memory, start, entity[None], properties, _DELIMITER)


def relatives(mixture: Mixture, config: HMMConfig, count: int, seed: int, name: str) -> Mixture:
    """Draw new concepts of the same family, with the mixture's memory and first entity matrix."""
    entity, properties = mixture.factors
    shape = (entity.shape[1], properties.shape[1])
    start, properties = _draw_concepts(shape, config, count, seed, name)
    return replace(mixture, prior=_uniform(count), start=start, factors=(entity[:1], properties))


def factorial(
    vocabulary: tuple[str, ...],
    memory: Int[Tensor, "entities properties"],
    start: Float[Tensor, "concepts states"],
    entity: Float[Tensor, "#concepts entities entities"],
    properties: Float[Tensor, "concepts properties properties"],
    delimiter: int | None,
) -> Mixture:
    """Make a mixture whose state is an entity and a property, and emits their entry of `memory`.

    A prompt fixes a start property other than the first, and draws the entity uniformly.
    """
    entities, count = memory.shape
    starts = torch.eye(count, dtype=torch.float64)[min(1, count - 1) :].repeat(1, entities)
    emission = F.one_hot(memory.flatten(), len(vocabulary)).double()[None]
    prior = _uniform(len(start))
    factors = (entity, properties)
    return Mixture(vocabulary, prior, start, factors, emission, starts / entities, delimiter)


def noise(vocabulary: tuple[str, ...], delimiter: int | None) -> Mixture:
    """Make the mixture of uniformly random tokens, in which every transition occurs."""
    one = torch.ones(1, 1, dtype=torch.float64)
    emission = _uniform(len(vocabulary))[None, None]
    return Mixture(vocabulary, one[0], one, (one[None],), emission, one, delimiter)


def letters(size: int) -> tuple[str, ...]:
    """Name the tokens: the delimiter `/`, then a … z, ab, ac, …: words with no letter twice."""
    words = (
        "".join(word)
        for length in itertools.count(1)
        for word in itertools.permutations(string.ascii_lowercase, length)
    )
    return ("/", *itertools.islice(words, size - 1))


def _draw_concepts(
    shape: tuple[int, int], config: HMMConfig, count: int, seed: int, name: str
) -> tuple[Float[Tensor, "count states"], Float[Tensor, "count properties properties"]]:
    """Draw each concept's start distribution, and its transitions between properties."""
    entities, properties = shape
    starts = []
    matrices = []
    for index in range(count):
        generator = stream(seed, "concept", name, index)
        matrices.append(_permutation_mixture(properties, config, generator))
        starts.append(_weights(entities * properties, config.start_temperature, generator))
    return torch.stack(starts), torch.stack(matrices)


def _permutation_mixture(
    size: int, config: HMMConfig, generator: torch.Generator
) -> Float[Tensor, "size size"]:
    weights = _weights(config.permutations, config.temperature, generator)
    orders = torch.rand(config.permutations, size, generator=generator).argsort()
    return (weights[:, None, None] * F.one_hot(orders, size)).sum(0)


def _weights(count: int, temperature: float, generator: torch.Generator) -> Float[Tensor, " count"]:
    u = torch.rand(count, generator=generator, dtype=torch.float64)
    return ((u - 0.5) / temperature).softmax(0)


def _uniform(count: int) -> Float[Tensor, " count"]:
    return torch.full((count,), 1 / count, dtype=torch.float64)
