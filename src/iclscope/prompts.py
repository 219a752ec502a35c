"""What tasks, models and readings agree on: prompts, their layout, and predictors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jaxtyping import Bool, Float, Int
from torch import Tensor

Tokens = Int[Tensor, "batch length fields"]

# A trained model and an exact Bayesian predictor both have this shape: logits at each answer.
# A predictor that is undefined at an answer gives -inf for every class there.
Predictor = Callable[[Tokens], Float[Tensor, "batch answers classes"]]


@dataclass(frozen=True)
class Layout:
    """How a task writes its prompts, which is all that a model knows of the task.

    A token has `fields` integers below `vocabulary`, each with an embedding table of its own.
    Answers are predicted at positions `first_answer`, `first_answer + answer_stride`, …, and
    class c is written as the value c of the last field.
    """

    vocabulary: int
    classes: int
    length: int
    fields: int = 1
    first_answer: int = 0
    answer_stride: int = 1

    @property
    def answers(self) -> slice:
        return slice(self.first_answer, None, self.answer_stride)


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts. The last answer of each is its query, the one that is scored.

    `subsets` names groups of prompts whose accuracy is reported apart.
    """

    tokens: Tokens
    targets: Int[Tensor, "batch answers"]
    subsets: Mapping[str, Bool[Tensor, " batch"]] = field(default_factory=dict)
