"""The `task.*` keys of the modular family."""

from dataclasses import dataclass
from typing import Literal

from iclscope.errors import UserError
from iclscope.settings import bounded


def fibonacci_inputs(p: int) -> list[tuple[int, int]]:
    """Return (1, 0), (0, 1), (1, 1), (1, 2), (2, 3) and so on, modulo p.

    Each is the sum of the two before it. They end before the first that is a multiple of (1, 0),
    so each lies on a line of its own through the origin.
    """
    inputs = [(1, 0)]
    x, y = 0, 1
    while y:
        inputs.append((x, y))
        x, y = y, (x + y) % p
    return inputs


@dataclass(frozen=True)
class ModularConfig:
    """The `task.*` keys of the modular family."""

    family: Literal["modular"] = "modular"
    p: int = bounded(11, at_least=2, at_most=257)
    """The modulus: the answer to (x, y) is (a·x + b·y) mod p."""
    tasks: int = bounded(96, at_least=1)
    """The number of tasks (a, b) seen in training, out of p²."""
    inputs: Literal["random", "fibonacci"] = "random"
    """The inputs (x, y) seen in training: a random share, or a few pairs of Fibonacci numbers of
    which none is a multiple of another."""
    input_fraction: float = bounded(0.8, above=0, below=1)
    """The share of the p² inputs that is seen in training, if `task.inputs` is `random`."""
    examples: int = bounded(32, at_least=2, at_most=1024)
    """The number of examples in a prompt, the query included."""
    layout: Literal["packed", "tokens"] = "packed"
    """`packed` writes an example as one token. `tokens`, the paper's, has one for each number."""
    parallelograms: bool = False
    """Whether to draw the seen tasks in fours: (a, b), (a, v), (u, b) and (u, v)."""
    balanced: bool = False
    """Whether a batch holds every task equally often, with the same inputs for each."""
    context: Literal["seen", "held_out"] = "seen"
    """Whether the examples before a held-out query have seen inputs, or held-out ones."""
    repeats: bool = False
    """Whether a scored query may repeat an input of its context."""
    noise: float = bounded(0.0, at_least=0, at_most=1)
    """The chance that an answer is replaced at random. Scored queries stay clean."""
    curriculum: int = bounded(0, at_least=0, at_most=10**9)
    """The number of steps at the start that train on easier prompts. It needs a prime p."""
    lessons: Literal["ratio", "axes", "pairs"] = "ratio"
    """What the curriculum teaches: to scale one example's answer, to combine an example from each
    axis, or to solve from a pair of which only one need lie on an axis."""
    mastery: float | None = bounded(None, above=0, below=1)
    """The accuracy that the model must reach on a lesson to go on. With null, it never waits."""

    @property
    def seen_inputs(self) -> int:
        """The number of inputs that are seen in training."""
        if self.inputs == "fibonacci":
            return len(fibonacci_inputs(self.p))
        return round(self.input_fraction * self.p**2)

    def __post_init__(self) -> None:
        pairs = self.p**2
        if self.tasks >= pairs:
            relation = "is more than" if self.tasks > pairs else "holds out none of"
            raise UserError(
                f"task.tasks={self.tasks} {relation} the {pairs} tasks that exist for "
                f"task.p={self.p}. Lower task.tasks or raise task.p."
            )
        if self.inputs == "fibonacci" and self.p == 2:
            raise UserError(
                "task.inputs=fibonacci takes 3 of the 4 inputs of task.p=2, and two must be held "
                "out. Raise task.p, or set task.inputs=random."
            )
        if self.inputs == "fibonacci" and self.curriculum:
            raise UserError(
                "task.curriculum needs several inputs on a line through the origin, and "
                "task.inputs=fibonacci has only one. Set task.inputs=random, or task.curriculum=0."
            )
        if not 2 <= self.seen_inputs <= pairs - 2:
            raise UserError(
                f"task.input_fraction={self.input_fraction} splits the {pairs} inputs of "
                f"task.p={self.p} into {self.seen_inputs} seen and {pairs - self.seen_inputs} held "
                "out, and each side needs two. Move task.input_fraction toward 0.5 or raise task.p."
            )
        if self.curriculum and any(self.p % n == 0 for n in range(2, self.p)):
            raise UserError(
                f"task.curriculum draws inputs from lines through the origin, which overlap since "
                f"task.p={self.p} is not prime. Choose a prime, or set task.curriculum=0."
            )
        if self.parallelograms and self.tasks % 4:
            raise UserError(
                f"task.tasks={self.tasks} is not a multiple of 4, and each parallelogram has four "
                "corners. Choose a multiple of 4, or set task.parallelograms=false."
            )
        # Parallelograms take tasks two at a time from each row, so an odd p strands one a row.
        capacity = (self.p - self.p % 2) ** 2
        if self.parallelograms and self.tasks > capacity:
            raise UserError(
                f"task.tasks={self.tasks} is more than the {capacity} tasks that can be laid out "
                f"as separate parallelograms for task.p={self.p}. Lower task.tasks, raise task.p, "
                "or set task.parallelograms=false."
            )
