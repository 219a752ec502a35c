"""A run's weights through time: those that it keeps at its readings, and opening one step."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from iclscope.errors import UserError
from iclscope.runs.checkpoints import Checkpoint, read_step, remove_step, saved_steps, write_step
from iclscope.runs.folder import RunFolder

_RESERVED = 2  # Places for the EU peak and the last step, which are kept whatever the budget.


class WeightKeeper:
    """Keeps the weights of every reading, or of every 2nd, 4th, … so as to stay within a budget.

    Args:
        directory: Where the files go.
        budget: The bytes that they may take.
        readings: How many readings the whole run has.
    """

    def __init__(self, directory: Path, budget: float, readings: int) -> None:
        self._directory = directory
        self._budget = budget
        self._readings = readings
        self._regular: range | None = None  # The indices of the readings that the budget allows.
        self._spare: set[int] = set()  # Other steps that may be on disk.

    def offer(self, steps: Sequence[int], wanted: bool, weights: Callable[[], Checkpoint]) -> None:
        """Keep the weights of the last of `steps`, if it is their turn or they are `wanted`."""
        if self._regular is None:
            self._regular = self._within_budget(weights().nbytes)
            regular_steps = {step for index, step in enumerate(steps) if index in self._regular}
            self._spare = set(saved_steps(self._directory)) - regular_steps
        is_regular = len(steps) - 1 in self._regular
        if is_regular or wanted:
            write_step(self._directory, weights())
        if not is_regular:
            self._spare.add(steps[-1])

    def thin(self, wanted: set[int]) -> None:
        """Delete the spare steps that are not `wanted`, once a checkpoint has made that final."""
        for step in self._spare - wanted:
            remove_step(self._directory, step)
        self._spare &= wanted

    def _within_budget(self, size: int) -> range:
        room = self._budget // size - _RESERVED
        if room < 1:
            return range(0)
        stride = 1
        while math.ceil(self._readings / stride) > room:
            stride *= 2
        return range(0, self._readings, stride)


def kept_steps(folder: RunFolder) -> list[int]:
    """Return the readings whose weights are stored, and the step of an unfinished run."""
    summary, rows = folder.read_readings()
    stored = {*saved_steps(folder.weights), *saved_steps(folder.checkpoints)}
    return sorted(stored & {summary["steps"], *(row["step"] for row in rows)})


def stored_weights(folder: RunFolder, step: int | None = None) -> Checkpoint:
    """Return the weights of `step`, or the latest, with a posterior or an optimiser's state."""
    places = dict.fromkeys(saved_steps(folder.checkpoints), folder.checkpoints)
    places |= dict.fromkeys(saved_steps(folder.weights), folder.weights)
    if not places:
        folder.read_config()  # It explains a folder that is no run at all.
        raise no_weights(folder)
    if step is None:
        step = max(places)
    if step not in places:
        nearest = sorted(places, key=lambda kept: abs(kept - step))[:3]
        raise UserError(
            f"{folder.path} keeps no weights of step {step:,}. Choose a step that it keeps, such "
            f"as {', '.join(map(str, sorted(nearest)))}. A run keeps as many as fit in "
            "readings.keep_mb."
        )
    return read_step(places[step], step, "Restore it from a copy, or choose another step.")


def no_weights(folder: RunFolder) -> UserError:
    """Return the error for a run that has no weights of any step."""
    return UserError(
        f"{folder.path} holds no weights. If they were deleted, train them again with: "
        f"iclscope run {folder.config_file} --out ANOTHER_FOLDER"
    )
