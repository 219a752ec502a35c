"""The training loop, with its readings and checkpoints, and what is measured when it ends."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Protocol

from torch import Tensor

from iclscope.errors import NonFiniteError, UserError
from iclscope.evaluation.history import History
from iclscope.evaluation.records import ReadingRow
from iclscope.posteriors.divergence import DivergenceError
from iclscope.runs.checkpoints import Checkpoint, CheckpointWriter, load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.runs.records import Origin
from iclscope.runs.weights import WeightKeeper
from iclscope.training.config import RunConfig
from iclscope.training.costs import Costs, measure_costs
from iclscope.training.distributed import SINGLE, ProcessGroup
from iclscope.training.optimizers import AGAINST_DIVERGENCE
from iclscope.training.preparing import warm_start, write_setup
from iclscope.training.resuming import starting_point
from iclscope.training.stored import check_same_files
from iclscope.training.trainer import Trainer

_SAVE_SECONDS = 60  # A checkpoint follows every reading, and at most this much other work.
_GPU_CHECK_STEPS = 25  # Looking at the loss makes the host wait for the GPU.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Callback(Protocol):
    """What follows a run's progress."""

    def started(self, trainer: Trainer, step: int, costs: Costs) -> None:
        """Called before the first step, with the number of steps that were taken earlier."""

    def advanced(self, step: int, rows: Sequence[ReadingRow]) -> None:
        """Called after each step, with the rows of its reading if it had one."""


def train(
    config: RunConfig,
    folder: RunFolder,
    callback: Callback | None = None,
    *,
    group: ProcessGroup = SINGLE,
    origin: Origin | None = None,
) -> Trainer | None:
    """Train, measure and probe, from wherever the folder left off. The caller holds its lock.

    Args:
        config: The run, which must be the folder's own if it holds one.
        folder: Where the run is stored.
        callback: What is told of the progress.
        group: The processes that share each batch, of which this is the first.
        origin: How the run was asked for, so that the same request can find it again.

    Returns:
        The trainer at the last step, or None for a finished run whose weights were deleted.
    """
    start = starting_point(config, folder)
    if start is None:
        return None
    trainer = Trainer.restore(config, start.checkpoint)
    if start.checkpoint is None:
        warm_start(config, [member.model for member in trainer.members])
    check_same_files(trainer.task, folder)

    is_unfinished = start.step < config.train.steps
    with trainer.in_use():
        if callback and is_unfinished:
            costs = measure_costs(config, trainer.task, trainer.hardware)
            callback.started(trainer, start.step, costs)
        if is_unfinished or not folder.setup_file.exists():
            write_setup(trainer, folder, origin, start.ended_at)
        take_steps(trainer, Recorder(trainer, folder, start.checkpoint), callback, group)
        if config.readings.probes:
            run_probes(trainer, folder)
    return trainer


class Recorder:
    """Takes a run's readings, and stores them with its checkpoints and its kept weights.

    Attributes:
        first_step: The step that comes next. Step 0 only reads the initial weights.
        schedule: The steps that have a reading.
    """

    def __init__(self, trainer: Trainer, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        config = trainer.config
        task = trainer.task.description
        self.first_step = checkpoint.step + 1 if checkpoint else 0
        self.schedule = frozenset(config.reading_steps)
        self._trainer = trainer
        self._folder = folder
        self._history = History(task.seen, task.held_out, checkpoint.rows if checkpoint else ())
        self._checkpoints = CheckpointWriter(folder.checkpoints)

        to_come = [step for step in self.schedule if step >= self.first_step]
        planned = len(self._history.steps) + len(to_come)
        self._weights = WeightKeeper(folder.weights, 1e6 * config.readings.keep_mb, planned)
        self._saved_at = time.monotonic()
        self._began_at = self._saved_at - (checkpoint.seconds if checkpoint else 0)

        # The last process may have died between a checkpoint and the results that go with it.
        rows = self._history.rows
        if checkpoint and not folder.has_results(rows, checkpoint.step, config.train.steps):
            self._write_results(checkpoint.step, checkpoint.seconds)

    @property
    def is_overdue(self) -> bool:
        """Whether too much work would be lost to a kill."""
        return time.monotonic() - self._saved_at > _SAVE_SECONDS

    def evaluate(self, step: int) -> list[ReadingRow]:
        """Take a reading of the present weights, and return its rows."""
        rows = self._trainer.evaluate(step, self._history)
        self._history.add(rows)
        return rows

    def save(self, step: int) -> None:
        """Write a checkpoint and the results so far, and at a reading offer its weights."""
        trainer = self._trainer
        seconds = time.monotonic() - self._began_at
        state = trainer.state_dict()
        checkpoint = Checkpoint(step, seconds, trainer.hardware_record, self._history.rows, state)
        peak = self._history.timeline.highest
        last = trainer.config.train.steps
        wanted = {last} if peak is None else {last, peak}

        self._folder.check_in_place()
        if step in self.schedule:
            self._weights.offer(
                self._history.steps,
                wanted=step in wanted,
                weights=lambda: replace(checkpoint, state=trainer.weights()),
            )
        self._checkpoints.save(checkpoint)
        self._weights.thin(wanted)
        self._write_results(step, seconds)
        self._saved_at = time.monotonic()

    def _write_results(self, step: int, seconds: float) -> None:
        summary = self._history.summary(seconds, step, self._trainer.config.train.steps)
        self._folder.write_results(self._history.rows, summary)


def take_steps(
    trainer: Trainer, recorder: Recorder, callback: Callback | None, group: ProcessGroup
) -> None:
    """Train to the last step. Ctrl-C and SIGTERM stop it after a checkpoint."""
    config = trainer.config
    with _deferred_interrupts() as interrupted:
        for step in range(recorder.first_step, config.train.steps + 1):
            try:
                loss = trainer.step(group.next_step(step), group) if step else None
                is_stopping = interrupted.is_set()
                is_reading = step in recorder.schedule
                is_saving = is_reading or is_stopping or recorder.is_overdue
                _check_finite(trainer, step, loss, is_saving)
                rows = recorder.evaluate(step) if is_reading else []
            except DivergenceError as error:
                raise _diverged(config, step, "the weights had run away") from error
            except NonFiniteError as error:
                raise _diverged(config, step) from error
            if is_saving:
                recorder.save(step)
            if callback:
                callback.advanced(step, rows)
            if is_stopping:
                break
    if interrupted.is_set():
        raise KeyboardInterrupt


def run_probes(trainer: Trainer, folder: RunFolder) -> None:
    """Store each of the task's probes at the last step, unless it is there already."""
    step = trainer.config.train.steps
    for kind in trainer.task.probes:
        if not folder.has_probe(kind, step):
            folder.write_probe({**trainer.probe(kind), "step": step})


def measure_for_report(trainer: Trainer, folder: RunFolder) -> None:
    """Store what only a report shows: the task uncertainty, and one prompt with its answers."""
    step = trainer.config.train.steps
    if not folder.read_task_uncertainty(step):
        folder.write_task_uncertainty(trainer.task_uncertainty(step))
    if not folder.read_example(step):
        folder.write_example(trainer.example(step))


def follow(config: RunConfig, folder: RunFolder, group: ProcessGroup) -> None:
    """Take the steps that rank 0 calls out, from the checkpoint that it is at. Write nothing."""
    with _deferred_interrupts():  # Rank 0 gets the signal too, and says when to stop.
        step = group.next_step()
        if not step:
            return
        checkpoint = load_checkpoint(folder.checkpoints)
        if checkpoint is None or checkpoint.step != step - 1:
            raise UserError(
                f"Rank {group.rank} does not see rank 0's checkpoint in {folder.path}. Pass a "
                "folder that all the machines share as --out."
            )
        trainer = Trainer.restore(config, checkpoint)
        with trainer.in_use():
            while step:
                trainer.step(step, group)
                step = group.next_step()


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Inside, the first Ctrl-C or SIGTERM only sets the event. A second one stops at once."""
    asked = threading.Event()

    def handle(_number: int, _frame: FrameType | None) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in _SIGNALS if is_main_thread}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _check_finite(trainer: Trainer, step: int, loss: Tensor | None, is_saving: bool) -> None:
    """Look at the loss as often as that is cheap, and at every weight before a checkpoint."""
    is_cheap = trainer.hardware.device == "cpu" or step % _GPU_CHECK_STEPS == 0
    if loss is not None and (is_cheap or is_saving) and not math.isfinite(loss):
        raise NonFiniteError("The loss is not finite.")
    if is_saving:
        for member in trainer.members:
            if not all(weight.isfinite().all() for weight in member.model.parameters()):
                raise NonFiniteError("A weight is not finite.")


def _diverged(
    config: RunConfig, step: int, sign: str = "the loss or the weights were NaN or infinite"
) -> UserError:
    return UserError(
        f"Training diverged: {sign} at step {step:,}. "
        f"{AGAINST_DIVERGENCE[config.train.optimizer]}, and run into a new folder. The readings "
        "before that step are kept."
    )
