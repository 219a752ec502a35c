"""The training loop."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Protocol

from iclscope.errors import NonFiniteError, UserError
from iclscope.evaluation.history import History
from iclscope.runs.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row
from iclscope.training.config import RunConfig
from iclscope.training.costs import Costs, measure_costs
from iclscope.training.examiner import Examiner
from iclscope.training.interrupts import deferred_interrupts
from iclscope.training.learner import Learner
from iclscope.training.opening import check_same_files, check_same_run, describe_task, restore
from iclscope.training.records import describe_setup
from iclscope.training.team import ALONE, Team

_SAVE_SECONDS = 60  # A checkpoint follows every reading, and at most this much other work.
_CUDA_CHECK_STEPS = 25  # Looking at the loss makes the host wait for the GPU.


class Observer(Protocol):
    def started(self, learner: Learner, step: int, costs: Costs) -> None: ...

    def advanced(self, step: int, rows: Sequence[Row]) -> None:
        """After each step, with the rows of its reading if it had one."""


def train(
    config: RunConfig, folder: RunFolder, observer: Observer | None = None, team: Team = ALONE
) -> None:
    """Train, measure and probe, from wherever the folder left off. The caller holds its lock."""
    begun = folder.config_file.exists()
    if begun:
        check_same_run(config, folder)
        folder.refuse_newer()
    checkpoint = load_checkpoint(folder.checkpoints) if begun else None
    done = checkpoint.step if checkpoint else 0
    learner = restore(config, checkpoint)
    check_same_files(learner.task, folder)
    with learner.hardware.threaded():
        examiner = Examiner(learner)
        if observer and done < config.train.steps:
            observer.started(learner, done, measure_costs(config, learner.task, learner.hardware))
        if not begun:
            folder.write_config(asdict(config))
        if done < config.train.steps or not folder.has_setup():
            folder.write_setup(describe_setup(learner, examiner) | describe_task(learner.task))
        if checkpoint:
            _publish(learner, folder, checkpoint)  # In case the last process died just before this.
        _run_steps(learner, examiner, folder, checkpoint, observer, team)
        for kind in learner.task.probes:
            if not folder.has_probe(kind):
                folder.write_probe({**examiner.probe(kind), "step": config.train.steps})


def follow(config: RunConfig, folder: RunFolder, team: Team) -> None:
    """Take the steps that rank 0 calls out, from the checkpoint that it is at. Write nothing."""
    with deferred_interrupts():  # Rank 0 gets the signal too, and says when to stop.
        if not (step := team.next_step()):
            return
        checkpoint = load_checkpoint(folder.checkpoints)
        if checkpoint is None or checkpoint.step != step - 1:
            raise UserError(
                f"Rank {team.rank} does not see rank 0's checkpoint in {folder.path}. Pass a "
                "folder that all the machines share as --out."
            )
        learner = restore(config, checkpoint)
        with learner.hardware.threaded():
            while step:
                learner.step(step, team)
                step = team.next_step()


def _run_steps(
    learner: Learner,
    examiner: Examiner,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    observer: Observer | None,
    team: Team,
) -> None:
    config, hardware = learner.config, learner.hardware
    rows = list(checkpoint.rows) if checkpoint else []
    saved_at = time.monotonic()
    began_at = saved_at - (checkpoint.seconds if checkpoint else 0)
    with deferred_interrupts() as interrupted:
        # Step 0 trains nothing: it is the reading of the initial weights.
        for step in range(checkpoint.step + 1 if checkpoint else 0, config.train.steps + 1):
            loss = learner.step(team.next_step(step), team) if step else None
            stop = interrupted.is_set()
            read = step % config.readings.every == 0 or step == config.train.steps
            save = read or stop or time.monotonic() - saved_at > _SAVE_SECONDS
            check = save or hardware.device == "cpu" or step % _CUDA_CHECK_STEPS == 0
            if check and loss is not None and not loss.isfinite():
                raise _diverged(config, step)
            if save and not all(weight.isfinite().all() for weight in learner.model.parameters()):
                raise _diverged(config, step)
            try:
                reading = examiner.read(step) if read else []
            except NonFiniteError as error:
                raise _diverged(config, step) from error
            rows += reading
            if save:
                seconds = time.monotonic() - began_at
                latest = Checkpoint(step, seconds, asdict(hardware), rows, learner.state())
                save_checkpoint(folder.checkpoints, latest)
                _publish(learner, folder, latest)
                saved_at = time.monotonic()
            if observer:
                observer.advanced(step, reading)
            if stop:
                break
    if interrupted.is_set():
        raise KeyboardInterrupt


def _publish(learner: Learner, folder: RunFolder, checkpoint: Checkpoint) -> None:
    task, planned = learner.task.description, learner.config.train.steps
    history = History(task.seen, task.held_out, checkpoint.rows)
    summary = history.summary(checkpoint.seconds, checkpoint.step, planned)
    folder.write_results(checkpoint.rows, summary)


def _diverged(config: RunConfig, step: int) -> UserError:
    fix = {
        "muon": "Lower muon.lr and adamw.lr",
        "adamw": "Lower adamw.lr",
        "ivon": "Lower ivon.lr or raise ivon.ess",
    }[config.train.optimizer]
    return UserError(
        f"Training diverged: the loss or the weights were NaN or infinite at step {step:,}. "
        f"{fix}, and run into a new folder. The readings before that step are kept."
    )
