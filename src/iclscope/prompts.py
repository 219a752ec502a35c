"""What tasks, models and readings agree on: prompts, their layout, and predictors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jaxtyping import Bool, Float, Real
from torch import Tensor

Tokens = Real[Tensor, "batch length fields"]

# A trained model and an exact Bayesian predictor both have this shape: logits at each answer.
# A predictor that is undefined at an answer gives -inf for every class there.
Predictor = Callable[[Tokens], Float[Tensor, "batch answers classes"]]


@dataclass(frozen=True)
class Layout:
    """How a task writes its prompts, which is all that a model knows of the task.

    A token has `fields` integers below `vocabulary`, each with an embedding table of its own.
    Answers are predicted at positions `first_answer`, `first_answer + answer_stride`, …, and
    class c is written as the value c of the last field. With no classes, the fields and the
    answers are real numbers.
    """

    vocabulary: int
    classes: int
    length: int
    fields: int = 1
    first_answer: int = 0
    answer_stride: int = 1

    @staticmethod
    def of_numbers(length: int, fields: int, answer_stride: int = 1) -> "Layout":
        return Layout(0, 0, length, fields, answer_stride=answer_stride)

    @property
    def real(self) -> bool:
        return self.classes == 0

    @property
    def answers(self) -> slice:
        return slice(self.first_answer, None, self.answer_stride)


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts. The last answer of each is its query, the one that is scored.

    `subsets` names groups of prompts whose accuracy is reported apart. Of real-valued answers the
    last `scored` count, and their squared errors and variances are divided by `unit`.
    """

    tokens: Tokens
    targets: Real[Tensor, "batch answers"]
    subsets: Mapping[str, Bool[Tensor, " batch"]] = field(default_factory=dict)
    scored: int = 1
    unit: float = 1
