"""The prompts that every step is measured on, with all that the task says about them."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Layout, Tokens
from iclscope.seeds import stream
from iclscope.tasks.base import Episodes, Task

_DECODED_TOKENS = 24_576
_FEWEST_PROMPTS = 24
_MOST_PROMPTS = 65_536
_PLACES_OF_A_KIND = 4  # The positions of each kind that are decoded in one prompt.
_PROMPTS_AT_ONCE = 128  # For the task's posterior.


@dataclass(frozen=True)
class PromptCounts:
    """How many prompts each measurement takes.

    Attributes:
        decoded: For the linear probes, two thirds to fit them and the rest to score them.
        decoded_last: The same at the last step, where all the added prompts score the probes.
        attended: For the heads' scores.
        attended_last: The same at the last step.
        ablated: For the ablation of each site and head, at each step before the last.
        ablated_last: The same at the last step.
        circuit: For the ablation of the heads that stand out, at the last step.
        patched: Prompts with no examples, into which task vectors are put.
        swapped: Prompts of another task, into which task vectors are put at the last step.
        heads: The most heads that are ablated one by one.
    """

    decoded: int
    decoded_last: int
    attended: int
    attended_last: int
    ablated: int
    ablated_last: int
    circuit: int
    patched: int
    swapped: int
    heads: int

    @staticmethod
    def for_run(length: int) -> "PromptCounts":
        """Return counts that cost about the same for prompts of any length."""
        decoded = min(max(_DECODED_TOKENS // length, 320), 1536)
        return PromptCounts(
            decoded=decoded,
            decoded_last=2 * decoded,
            attended=decoded // 16,
            attended_last=decoded // 3,
            ablated=decoded // 32,
            ablated_last=decoded // 4,
            circuit=decoded // 2,
            patched=decoded // 4,
            swapped=decoded // 4,
            heads=32,
        )

    @property
    def fitted(self) -> int:
        """The number of decoded prompts, counted from the first, that a probe is fitted on."""
        return 2 * self.decoded // 3

    def scaled_to(self, decoded: int | None) -> "PromptCounts":
        """Return the counts in the same proportions, with this many prompts to decode."""
        if decoded is None:
            return self
        check_prompts(decoded)

        def scaled(count: int) -> int:
            return max(count * decoded // self.decoded, min(count, 8))

        counts = {name: scaled(count) for name, count in vars(self).items() if name != "heads"}
        return replace(self, **counts)


LANGUAGE_MODEL_COUNTS = PromptCounts(
    decoded=192,
    decoded_last=192,
    attended=16,
    attended_last=16,
    ablated=16,
    ablated_last=16,
    circuit=64,
    patched=48,
    swapped=0,
    heads=8,
)


def check_prompts(count: int | None) -> None:
    """Refuse a number of prompts that is out of range."""
    if count is not None and not _FEWEST_PROMPTS <= count <= _MOST_PROMPTS:
        raise UserError(
            f"{count} is out of range for prompts. Use {_FEWEST_PROMPTS} to {_MOST_PROMPTS:,}."
        )


class Sample:
    """Three independent sets of prompts, so that nothing is tested on the prompts that chose it.

    Attributes:
        decoded: The prompts of the linear probes. They also give each site's mean, and the task
            vectors.
        attended: The prompts of the heads' scores.
        edited: The prompts on which sites are ablated and patched.
    """

    def __init__(self, task: Task, split: str, counts: PromptCounts, seed: int) -> None:
        task.check_split(split)
        self.task = task
        self.counts = counts
        self.split = split
        self.seed = seed

        def draw(name: str, size: int) -> Episodes:
            return task.episodes(split, size, stream(seed, "explain", split, name))

        self.decoded = draw("decoded", counts.decoded_last)
        self.attended = draw("attended", counts.attended_last).tokens
        self.edited = draw("edited", max(counts.circuit, counts.patched))

    @property
    def layout(self) -> Layout:
        return self.task.layout

    @cached_property
    def places(self) -> dict[str, Int[Tensor, "prompts places"]]:
        """For each kind of position, a few that are chosen at random in each decoded prompt."""
        prompts, length, _ = self.decoded.tokens.shape
        chosen = {}
        for kind, positions in self.task.positions(length).items():
            if positions:
                generator = stream(self.seed, "explain", "places", kind)
                order = torch.rand(prompts, len(positions), generator=generator).argsort(1)
                chosen[kind] = torch.tensor(positions)[order[:, :_PLACES_OF_A_KIND]]
        return chosen

    @cached_property
    def targets(self) -> dict[str, dict[str, Float[Tensor, "prompts places values"]]]:
        """What is to be decoded at those places, by kind of position and then by name."""
        parts: dict[tuple[str, str], list[Tensor]] = {}
        for rows in torch.arange(len(self.decoded.tokens)).split(_PROMPTS_AT_ONCE):
            for name, values in self._at_every_token(self.decoded.tokens[rows], rows).items():
                for kind, places in self.places.items():
                    parts.setdefault((kind, name), []).append(take(values, places[rows]))
        targets: dict[str, dict[str, Tensor]] = {}
        for (kind, name), pieces in parts.items():
            values = torch.cat(pieces).double()
            if values.flatten(0, 1).var(0).sum() > 1e-12:  # A constant has nothing to decode.
                targets.setdefault(kind, {})[name] = values
        return targets

    @cached_property
    def scored_answers(self) -> Int[Tensor, " answers"]:
        """The answers that the loss is taken over: the later half, the query's included."""
        kinds = self.task.positions(self.edited.tokens.shape[1])
        questions = kinds["question"] + kinds["query"]
        return self.answer_at(torch.tensor(questions[len(questions) // 2 :]))

    def answer_at(self, positions: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """Return the number of the model's latest answer at each position, or else its first."""
        return ((positions - self.layout.first_answer) // self.layout.answer_stride).clamp(min=0)

    def _at_every_token(self, tokens: Tokens, rows: Tensor) -> dict[str, Tensor]:
        values = dict(self.task.posterior(tokens))
        if self.decoded.tasks is not None:
            values["task"] = self.decoded.tasks[rows, None].expand(-1, tokens.shape[1], -1)
        return values


def take(
    values: Float[Tensor, "batch length width"], places: Int[Tensor, "batch places"]
) -> Float[Tensor, "batch places width"]:
    """Return each prompt's values at its own places."""
    return values[torch.arange(len(values))[:, None], places]
