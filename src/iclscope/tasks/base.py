"""What every task family has: prompts for named splits, and their exact predictors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from iclscope.errors import UserError, suggestion
from iclscope.prompts import Condition, Layout, Predictor, Prompts, Script, Tokens
from iclscope.seeds import stream
from iclscope.uncertainty import Variance

# Which reorderings of a prompt leave its probability as it is, under every task of a family:
#   examples     any order of its examples, whose inputs say nothing of the task;
#   transitions  any walk with the same first state and the same count of each transition;
#   context      any order of its examples, whose inputs are evidence of the task too.
Symmetry = Literal["examples", "transitions", "context"]

_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


class OpaquePromptsError(UserError):
    """A task does not say how its prompts are made of examples, so none can be added or moved."""


@dataclass(frozen=True)
class Probe:
    """A property of the prompt that can be swept at fixed weights, from 0 to `largest`.

    A probe with `cells` sets several properties at once, and takes no other values.
    """

    label: str
    values: Sequence[float] = ()
    largest: float = 0
    whole: bool = False
    cells: Sequence[Mapping[str, int]] = ()

    def settings(self, kind: str, values: Sequence[float] | None = None) -> list[Mapping[str, Any]]:
        """The keywords of `Task.condition` for each row of the sweep."""
        number = int if self.whole else float
        return [*self.cells] or [{kind: number(value)} for value in values or self.values]


@dataclass(frozen=True)
class Description:
    """A task in words, stored with each run so that its report needs nothing else.

    `seen` is the split that training draws from, and `held_out` the one that tests generalisation.
    `splits`, `subsets` and `references` map names to phrases, `paper` maps config keys to the
    paper's values, and `files` maps the user's files that the task read to their SHA-256.
    `titles` has the names that some exact predictors go by, and `unit` names `Prompts.unit`.
    """

    summary: str
    splits: Mapping[str, str]
    seen: str
    held_out: str
    subsets: Mapping[str, str]
    citation: str
    paper: Mapping[str, object]
    references: Mapping[str, str]
    files: Mapping[str, str] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)
    unit: str = ""


class Task(ABC):
    """Draws prompts for a named split, and names its exact predictors.

    Attributes:
        layout: How its prompts are written.
        seed: It fixes the seen tasks, and the prompts of a reading.
        reading_size: The prompts of each split in a reading.
    """

    layout: Layout
    description: Description
    probes: Mapping[str, Probe]
    seed: int
    reading_size = 1024
    # Whether each answer is the next query, as in a walk. Such a prompt has answers and no inputs.
    walks = False
    fewest = 0  # Examples that make a prompt with a query.
    exchangeable: Symmetry | None = "examples"
    untestable: Mapping[str, str] = {}  # Claims of `iclscope bayes` that do not apply, and why.
    answers_every_example = True  # If not, its models answer only after a prompt of full length.
    clean_query = False  # Whether the query's target is made otherwise than an example's answer.
    proven = True  # Whether its `priors` are Bayesian by our own derivation, and not by its word.

    @property
    def splits(self) -> Mapping[str, str]:
        """Each split's name, with what it holds."""
        return self.description.splits

    def sample(self, split: str, size: int, *, seed: int = 0) -> Prompts:
        """Prompts of a split: `tokens`, and the `targets` of their answers."""
        self.check_split(split)
        if size < 1:
            raise UserError(f"size={size} is no number of prompts. Ask for at least one.")
        return self._prompts(split, size, stream(seed, "sample", split))

    def encode(self, inputs: Any, answers: Any, query: Any) -> Tokens:
        """Examples of your own as tokens: n inputs, their n answers, and one more input.

        Each is a tensor, an array or a list, and may have a batch of prompts as its first axis.
        The tokens always do.
        """
        x, y, last = (torch.as_tensor(part) for part in (inputs, answers, query))
        if y.ndim == 1:
            x, y, last = x[None], y[None], last[None]
        if x.numel() == 0 and y.ndim == 2:
            x, y = last[:, None][:, :0], y.to(last.dtype)
        if y.ndim != 2 or x.shape != (*y.shape, *last.shape[1:]) or len(last) != len(y):
            raise UserError(
                f"Inputs of shape {tuple(x.shape)}, answers of {tuple(y.shape)} and a query of "
                f"{tuple(last.shape)} do not go together. Give an answer for each input, and a "
                "query like one input."
            )
        tokens = self._encode(torch.cat([x, last[:, None]], 1), y)
        if tokens.shape[1] > self.layout.length:
            raise UserError(
                f"{y.shape[1]} examples make {tokens.shape[1]} tokens, and the task's prompts have "
                f"at most {self.layout.length}. Give fewer."
            )
        return tokens

    @cached_property
    def exact(self) -> dict[str, Predictor]:
        """The exact predictors by name. Each maps tokens to what a model gives at every answer:
        log-probabilities, or a mean and a log-variance."""
        condition = self.condition(self.description.held_out, 2, stream(self.seed, "exact"))
        return {name: Exact(f, self.layout) for name, f in condition.references.items()}

    @property
    def bayesian(self) -> str | None:
        """The name of the exact predictor that is right for held-out prompts, if there is one."""
        return next((name for name in ("generalising", "memorising") if name in self.exact), None)

    @property
    def priors(self) -> dict[str, str]:
        """For each exact predictor that follows Bayes' rule, what it is Bayesian over or under."""
        phrases = {"memorising": "over its seen tasks", "generalising": "over all tasks"}
        return {name: phrase for name, phrase in phrases.items() if name in self.exact}

    @property
    def seen_and_new(self) -> dict[str, str]:
        """The splits whose prompts come from `seen` tasks and from `new` ones, where it has any."""
        return {"seen": self.description.seen, "new": self.description.held_out}

    def uncertainty(self, tokens: Tokens) -> Tensor | None:
        """That predictor's uncertainty about the task at each query, where it has a closed form:
        the mutual information of answer and task, or the variance of the answer's mean."""
        return None

    @abstractmethod
    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """A batch of n + 1 inputs, of which the last is the query, and of n answers."""

    def write(self, inputs: Tensor, answers: Tensor) -> Tokens:
        """The inverse of `examples`."""
        return self._encode(inputs, answers)

    def shortened(self, inputs: Tensor, answers: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The same prompts with `count` examples. These are the last, so each query stays."""
        start = answers.shape[1] - count
        return inputs[:, start:], answers[:, start:]

    def fresh_inputs(self, size: int, count: int, generator: torch.Generator) -> Tensor:
        """`count` for each of `size` prompts, drawn as in training."""
        parts = [self.examples(self.batch(size, generator).tokens)[0]]
        while len(parts) * parts[0].shape[1] < count:
            parts.append(self.examples(self.batch(size, generator).tokens)[0])
        return torch.cat(parts, 1)[:, :count]

    def script(self, tokens: Tokens, horizon: int, generator: torch.Generator) -> Script:
        """The prompts with room for `horizon` more examples."""
        inputs, answers = self.examples(tokens)
        fresh = self.fresh_inputs(len(tokens), horizon, generator)
        inputs = torch.cat([inputs[:, :-1], fresh, inputs[:, -1:]], 1)
        whole = self.write(inputs, torch.nn.functional.pad(answers, (0, horizon)))
        asked = range(whole.shape[1])[self.layout.answers][-horizon - 1 : -1]
        shared = asked[0] - self.layout.first_answer
        return Script(whole, [place + 1 for place in asked], shared, self.walks)

    def room(self, tokens: Tokens, window: int) -> int:
        """How many more examples fit in `window` tokens."""
        return (window - tokens.shape[1]) // self.layout.answer_stride

    def fitted_and_new(
        self, size: int, generator: torch.Generator
    ) -> tuple[Prompts, Prompts] | None:
        """Training prompts and new ones like them, if the seen and held-out splits are not so."""
        return None

    def spell(self, values: Tensor) -> str:
        """An input or an answer, as a reader would write it."""
        parts = [f"{v:.2f}" if isinstance(v, float) else str(v) for v in values.flatten().tolist()]
        return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"

    def check_split(self, split: str) -> None:
        if split not in self.splits:
            raise UserError(f"{split} is not a split. {suggestion(split, self.splits)}")

    def check(self) -> None:  # noqa: B027
        """Refuse, before any training, what would fail during it."""

    @abstractmethod
    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        """Training prompts, drawn on the generator's device."""

    @abstractmethod
    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """Prompts of `split` to score. A keyword sets the property that a probe sweeps."""

    @abstractmethod
    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        """From a batch of n + 1 inputs, of which the last is the query, and of n answers."""

    def _prompts(self, split: str, size: int, generator: torch.Generator) -> Prompts:
        return self.condition(split, size, generator).prompts


@runtime_checkable
class Curriculum(Protocol):
    """A task whose first `lessons` steps train on easier prompts than `batch` draws."""

    lessons: int

    def lesson(self, step: int, size: int, generator: torch.Generator) -> Prompts:
        """For step 1, 2, …: at least `size` prompts, with about as many tokens as `batch` has."""
        ...


@runtime_checkable
class Examined(Curriculum, Protocol):
    """A curriculum that stays at a lesson until the model's mean mark on it reaches `mastery`."""

    mastery: float | None

    def marks(self, lesson: Prompts, outputs: Tensor) -> Tensor:
        """Of a model's outputs at the lesson's queries. It may leave unfair queries out."""
        ...


def without_inputs(answers: Tensor) -> tuple[Tensor, Tensor]:
    """What `Task.examples` gives for a prompt that is only a sequence of answers."""
    return answers.new_zeros(len(answers), answers.shape[1] + 1, 0), answers


def over_seen_tasks(count: int | None) -> str:
    """The memorising predictor's prior in words, such as "over its four seen tasks"."""
    assert count is not None
    number = _NUMBERS[count - 1] if count <= len(_NUMBERS) else f"{count:,}"
    return f"over its {number} seen task" + ("s" if count > 1 else "")


def check_symbols(below: int, **parts: Tensor) -> None:
    for name, part in parts.items():
        if part.is_floating_point() or ((part < 0) | (part >= below)).any():
            raise UserError(f"The {name} are not all whole numbers from 0 to {below - 1}.")


@dataclass(frozen=True)
class Exact:
    """An exact predictor that takes and gives what a model does.

    Where that is not the distribution of the next answer as a prompt would show it, one of two
    others is. `noisy` adds the task's label noise. `density` maps inputs, answers and a query to
    the whole distribution of a real answer.
    """

    predictor: Any
    layout: Layout
    noisy: "Exact | None" = None
    density: Callable[[Tensor, Tensor, Tensor], Any] | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        answer = self.predictor(torch.atleast_3d(tokens))
        if isinstance(answer, Variance):
            return torch.stack([answer.mean, answer.total.log()], -1)
        return answer
