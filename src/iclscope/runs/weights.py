"""A run's weights through time: those that it keeps at its readings, and opening one step."""

from collections.abc import Callable, Sequence
from pathlib import Path

from iclscope.errors import UserError
from iclscope.runs.checkpoints import Checkpoint, read_step, remove_step, saved_steps, write_step
from iclscope.runs.folder import RunFolder


class WeightKeeper:
    """Keeps the weights of every reading, or of every 2nd, 4th, … so as to stay within `budget`
    bytes. Two of the places are always for the EU peak and the last step, whatever the budget."""

    def __init__(self, directory: Path, budget: float, readings: int) -> None:
        self._directory, self._budget, self._readings = directory, budget, readings
        self._stride = 0
        self._spare: set[int] = set()  # Steps that are on disk, and off the stride.

    def offer(self, steps: Sequence[int], wanted: bool, weights: Callable[[], Checkpoint]) -> None:
        """At a reading, the last of `steps`. The peak so far and the end are `wanted`."""
        if not self._stride:
            room = self._budget // weights().nbytes - 2
            strides = (2**power for power in range(32))
            self._stride = next((s for s in strides if -(-self._readings // s) <= room), -1)
            regular = steps[:: self._stride] if self._stride > 0 else ()
            self._spare = set(saved_steps(self._directory)) - set(regular)
        on_stride = self._stride > 0 and (len(steps) - 1) % self._stride == 0
        if on_stride or wanted:
            write_step(self._directory, weights())
        if not on_stride:
            self._spare.add(steps[-1])

    def thin(self, wanted: set[int | None]) -> None:
        """Once a checkpoint has made the reading final, drop what it has outdated."""
        for step in self._spare - wanted:
            remove_step(self._directory, step)
        self._spare &= wanted


def kept_steps(folder: RunFolder) -> list[int]:
    """The readings whose weights are stored, and the step that an unfinished run has reached."""
    summary, rows = folder.read_readings()
    stored = {*saved_steps(folder.weights), *saved_steps(folder.checkpoints)}
    return sorted(stored & {summary["steps"], *(row["step"] for row in rows)})


def stored_weights(folder: RunFolder, step: int | None = None) -> Checkpoint:
    """Those of `step`, or the latest. They come with a posterior, or else an optimiser's state."""
    folder.read_config()
    places = {
        s: place for place in (folder.checkpoints, folder.weights) for s in saved_steps(place)
    }
    if not places:
        raise UserError(
            f"{folder.path} holds no weights. If they were deleted, train them again with: "
            f"iclscope run {folder.config_file} --out ANOTHER_FOLDER"
        )
    step = max(places) if step is None else step
    if step not in places:
        near = sorted(sorted(places, key=lambda kept: abs(kept - step))[:3])
        raise UserError(
            f"{folder.path} keeps no weights of step {step:,}. Choose a step that it keeps, such "
            f"as {', '.join(map(str, near))}. A run keeps as many as fit in readings.keep_mb."
        )
    record = read_step(places[step], step, "Restore it from a copy, or choose another step.")
    return Checkpoint(step, record["seconds"], record["hardware"], [], record["state"])
