"""What the training loop asks of a task family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from iclscope.prompts import Layout, Predictor, Prompts


@dataclass(frozen=True)
class Probe:
    """A property of the prompt that can be swept at fixed weights, from 0 to `largest`."""

    label: str
    values: Sequence[float]
    largest: float
    whole: bool = False


@dataclass(frozen=True)
class Condition:
    """Prompts to score, with the exact predictors that are right for how they were drawn."""

    prompts: Prompts
    references: Mapping[str, Predictor]


@dataclass(frozen=True)
class Description:
    """A task in words, stored with each run so that its report needs nothing else.

    `seen` is the split that training draws from, and `held_out` the one that tests generalisation.
    `splits` and `subsets` map names to phrases, and `paper` maps config keys to the paper's values.
    """

    summary: str
    splits: Mapping[str, str]
    seen: str
    held_out: str
    subsets: Mapping[str, str]
    citation: str
    paper: Mapping[str, object]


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
