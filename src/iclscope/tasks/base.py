"""What the training loop asks of a task family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch

from iclscope.prompts import Condition, Layout, Prompts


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


class Task(Protocol):
    """Draws prompts for a named split, and names its exact predictors."""

    @property
    def layout(self) -> Layout: ...

    @property
    def description(self) -> Description: ...

    @property
    def probes(self) -> Mapping[str, Probe]: ...

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        """Training prompts, drawn on the generator's device."""
        ...

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """Prompts of `split` to score. A keyword sets the property that a probe sweeps."""
        ...


@runtime_checkable
class Curriculum(Protocol):
    """A task whose first `lessons` steps train on easier prompts than `batch` draws."""

    lessons: int

    def lesson(self, step: int, size: int, generator: torch.Generator) -> Prompts:
        """For step 1, 2, …: at least `size` prompts, with about as many tokens as `batch` has."""
        ...
