"""The reading to go back to, and its weights.

A model fits what its examples share before it fits their noise. In between, its held-out answers
are nearest to the baseline's and change least. A model that still generalises, or whose answers
have not moved away since, is best left as it is.
"""

import math
from collections.abc import Callable, Container
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.evaluation.phases import BEGUN, CLEAR, LAG
from iclscope.files.atomic import write_atomically
from iclscope.runs.formats import Row


class Rises(NamedTuple):
    """How many times its least a signal must reach, to show that the best is past."""

    distance: float  # From the baseline.
    churn: float  # Between readings, where a classifier has no baseline.


RISES = Rises(distance=1.5, churn=1.1)


class BestStep:
    """Follows the held-out row of each reading. With labels, it takes the most skill."""

    def __init__(self, rises: Rises = RISES) -> None:
        self.step: int | None = None
        self.candidate: int | None = None  # An earlier reading that may yet turn out the best.
        self._rises, self._least, self._past = rises, math.inf, False

    def add(self, row: Row) -> None:
        self.step, skill = row["step"], row.get("training_skill")
        if skill is None:  # An earlier release took this reading.
            return
        if row["skill"] is not None:
            self._offer(-row["skill"])
            self.step = self.candidate
            return
        baseline, real = row.get("baseline_skill"), row["regressor"]
        if baseline is None:
            # A regressor's answers can also settle and move again while it is still learning.
            if not (real or self._past) and skill >= BEGUN and row["churn"] is not None:
                self._offer(row["churn"])
                self._past = row["churn"] > self._rises.churn * self._least
        # With no skill, a baseline's numbers are still the best guess, but its classes are noise.
        # A regressor may pass one that saw little of its data by learning more.
        elif not row["baseline_partial"] if real else baseline >= CLEAR:
            self._offer(distance := row["baseline_distance"])
            self._past = distance > self._rises.distance * self._least
        lags = row["estimated_skill"] < (1 - LAG) * skill
        if self._past and (lags if baseline is None else row["label_free_phase"] != "generalising"):
            self.step = self.candidate

    def _offer(self, value: float) -> None:
        if value <= self._least:
            self.candidate, self._least = self.step, value


class KeptWeights:
    """Files of a model's trainable weights and its buffers, in whatever `folder()` is by then."""

    def __init__(self, model: nn.Module, folder: Callable[[], Path]) -> None:
        self._model, self._folder, self._trained = model, folder, set[str]()

    def keep(self, step: int, others: Container[int | None]) -> None:
        """Write the present weights, and delete those of all steps but `others`."""
        state = {name: t.detach().cpu().contiguous().clone() for name, t in self._state().items()}
        write_atomically(self._path(step), safetensors.torch.save(state))
        for path in self._folder().glob("step-*.safetensors"):
            number = path.stem.removeprefix("step-")
            if number.isdecimal() and int(number) != step and int(number) not in others:
                path.unlink()

    @torch.no_grad()
    def restore(self, step: int) -> None:
        if not (path := self._path(step)).is_file():
            raise UserError(
                f"The weights of step {step:,} were not kept here. For them to outlast a restart, "
                "pass the same out each time."
            )
        stored, state = safetensors.torch.load_file(path), self._state()
        if missing := state.keys() - stored.keys():
            raise UserError(
                f"{min(missing)} was frozen at step {step:,} and so was not kept, but has been "
                "trained since. Load that step from a checkpoint of your own."
            )
        for name, tensor in state.items():
            tensor.copy_(stored[name])

    def _state(self) -> dict[str, Tensor]:
        weights = dict(self._model.named_parameters())
        self._trained |= {name for name, weight in weights.items() if weight.requires_grad}
        return dict(chain(((n, weights[n]) for n in self._trained), self._model.named_buffers()))

    def _path(self, step: int) -> Path:
        return self._folder() / f"step-{step:08d}.safetensors"
