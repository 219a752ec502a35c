"""One run of a sweep: what a worker is sent, what it does, and what it answers.

Both messages are JSON, so every backend carries them as plain text.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from iclscope.errors import UserError
from iclscope.hardware import keep_freed_memory
from iclscope.models import block_weights
from iclscope.outputs import BusyError
from iclscope.progress import duration
from iclscope.runs.checkpoints import saved_steps
from iclscope.runs.folder import Results, RunFolder
from iclscope.runs.formats import Row
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task, parse
from iclscope.training.costs import Costs
from iclscope.training.loop import check_runnable, train
from iclscope.training.resuming import check_same_files, check_same_run
from iclscope.training.trainer import Trainer

Say = Callable[[str], None]

_QUIET_SECONDS = 60
_PATIENCE_SECONDS = 1
_LONG = 1e11  # Weights × tokens: about a minute on a core. Timing a shorter run would slow it.


@dataclass(frozen=True)
class Job:
    config: RunConfig
    path: Path
    report: bool = True
    name: str = "The run"  # For messages.
    origin: dict[str, Any] | None = None  # How it was asked for.

    def ticket(self, threads: int) -> str:
        plain = {"config": self.config.flat(), "path": str(self.path.absolute())}
        return json.dumps(vars(self) | plain | {"threads": threads})

    def saved_step(self) -> int:
        return max(saved_steps(RunFolder(self.path).checkpoints), default=0)

    def stored_run(self) -> Results | None:
        """What has been measured so far. None if the folder is another run's, or cannot be read:
        what is wrong with it is for a worker to name."""
        folder = RunFolder(self.path)
        try:
            check_same_run(self.config, folder)
            return folder.read()
        except (UserError, OSError):
            return None

    def finished_run(self) -> Results | None:
        """The stored run, if nothing is left to do."""
        folder = RunFolder(self.path)
        run = None if self.report and not folder.report.exists() else self.stored_run()
        if run is None or run.summary["steps"] != self.config.train.steps:
            return None
        try:
            check_same_files(task := build_task(self.config), folder)
        except UserError:
            return None
        probed = run.probes.keys() >= task.probes.keys()
        return run if probed or not self.config.readings.probes else None


@dataclass(frozen=True)
class Result:
    status: Literal["finished", "failed", "planned"]
    error: str | None = None

    @staticmethod
    def parse(answer: str) -> "Result":
        return Result(**json.loads(answer))


Report = tuple[Job, Result | None]  # There is no result if the worker died.


def step_size(config: RunConfig, task: Task) -> int:
    """Weights × tokens, to which the time of a step is roughly proportional."""
    return (
        block_weights(config.model)
        * config.method.members
        * task.layout.length
        * config.train.batch_size
    )


def serve(ticket: str, say: Say = lambda _: None) -> str:
    """`work`, for a process that exists only to do it."""
    keep_freed_memory()
    torch.set_num_threads(json.loads(ticket)["threads"])
    return work(ticket, say)


def work(ticket: str, say: Say) -> str:
    """Finish a run. Its failure is an answer, so that the sweep goes on."""
    asked = json.loads(ticket)
    try:
        job = Job(
            parse(asked["config"]),
            Path(asked["path"]),
            asked["report"],
            asked["name"],
            asked.get("origin"),
        )
        _finish(job, say)
        result = Result("finished")
    except Exception as error:
        plain = isinstance(error, UserError | OSError)
        result = Result("failed", str(error) if plain else f"{type(error).__name__}: {error}")
    return json.dumps(asdict(result))


def _finish(job: Job, say: Say) -> None:
    """A worker of an earlier, killed sweep may still hold the folder, so this waits its turn."""
    folder, waited = RunFolder(job.path), False
    task = check_runnable(job.config, folder)
    long = job.config.train.steps * step_size(job.config, task) > _LONG
    while True:
        try:
            with folder.lock():
                if not job.finished_run():
                    folder.report.unlink(missing_ok=True)  # `show` may have drawn it mid-run.
                    progress = _Progress(job, say) if long else None
                    train(job.config, folder, progress, origin=job.origin, reported=job.report)
                    _draw(job, folder)
            return
        except BusyError:
            if not waited:
                say(f"Waiting for another process to let go of {job.path}.")
            waited = True
            time.sleep(_PATIENCE_SECONDS)


def _draw(job: Job, folder: RunFolder) -> None:
    if job.report:
        from iclscope.report.page import write_report

        write_report(folder.read(), folder)


class _Progress:
    def __init__(self, job: Job, say: Say) -> None:
        self._job, self._say, self._said_at = job, say, time.monotonic()

    def started(self, trainer: Trainer, step: int, costs: Costs) -> None:
        if (seconds := costs.remaining(self._job.config, step)) > _QUIET_SECONDS:
            self._say(f"{self._job.name}: about {duration(seconds)}.")

    def advanced(self, step: int, rows: Sequence[Row]) -> None:
        if time.monotonic() - self._said_at > _QUIET_SECONDS:
            self._said_at = time.monotonic()
            self._say(f"{self._job.name}: step {step:,} of {self._job.config.train.steps:,}.")
