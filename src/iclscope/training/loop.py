"""A run from start to end: set-up, the training loop with its readings, and the probes."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

from iclscope.errors import NonFiniteError, UserError
from iclscope.evaluation.history import History
from iclscope.evaluation.rollouts import capacity
from iclscope.hardware import choose_hardware, versions
from iclscope.likelihoods import likelihood_of
from iclscope.models import build_model
from iclscope.models.backbone import check_backbone
from iclscope.posteriors.divergence import DivergenceError
from iclscope.runs.checkpoints import Checkpoint, CheckpointWriter, load_checkpoint, saved_steps
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row
from iclscope.runs.weights import WeightKeeper, stored_weights
from iclscope.seeds import stream
from iclscope.tasks.base import OpaquePromptsError, Task
from iclscope.training.config import RunConfig, build_task
from iclscope.training.costs import Costs, measure_costs
from iclscope.training.distributed import SINGLE, ProcessGroup
from iclscope.training.interrupts import deferred_interrupts
from iclscope.training.member import load_into
from iclscope.training.memory import check_memory
from iclscope.training.optimizers import AGAINST_DIVERGENCE
from iclscope.training.resuming import check_same_files, check_same_run
from iclscope.training.trainer import Trainer
from iclscope.user_code import source_of

_SAVE_SECONDS = 60  # A checkpoint follows every reading, and at most this much other work.
_GPU_CHECK_STEPS = 25  # Looking at the loss makes the host wait for the GPU.


class Callback(Protocol):
    def started(self, trainer: Trainer, step: int, costs: Costs) -> None: ...

    def advanced(self, step: int, rows: Sequence[Row]) -> None:
        """After each step, with the rows of its reading if it had one."""


def check_runnable(config: RunConfig, folder: RunFolder | None = None) -> Task:
    """Refuse a device or a size that this machine lacks, or a user's class that does not work,
    before a folder is made for the run. Returns the task that it built."""
    task, hardware = build_task(config), choose_hardware(config.device, "float32")
    check_memory(config, task, hardware)
    task.check()
    if config.readings.task_uncertainty:
        capacity(task)  # It refuses prompts that cannot be rolled out.
    if source_of(config.model):
        with hardware.in_use(strict=False):
            check_backbone(config.model, task.layout.length, hardware.device)
    model = build_model(config.model, task.layout, stream(0, "trial"))
    if config.train.start_from and not (folder and folder.config_file.exists()):
        _warm_start(config, [model])
    return task


def train(
    config: RunConfig,
    folder: RunFolder,
    callback: Callback | None = None,
    group: ProcessGroup = SINGLE,
    origin: Mapping[str, Any] | None = None,
    reported: bool = False,
) -> None:
    """Train, measure and probe, from wherever the folder left off. The caller holds its lock.

    `origin` says how the run was asked for, so that the same request can find it again. A run that
    is to be `reported` also measures its uncertainty about the task, and answers one prompt.
    """
    steps, begun = config.train.steps, folder.config_file.exists()
    extended = check_same_run(config, folder, may_extend=True) if begun else None
    checkpoint = _last_state(config, folder, extended) if begun else None
    if checkpoint is None and begun and folder.finished_steps() == steps:
        return  # Its weights were deleted, and its results stand.
    done = checkpoint.step if checkpoint else 0
    trainer = Trainer.restore(config, checkpoint)
    if checkpoint is None and config.train.start_from:
        _warm_start(config, [member.model for member in trainer.members])
    check_same_files(trainer.task, folder)

    with trainer.in_use():
        if callback and done < steps:
            callback.started(trainer, done, measure_costs(config, trainer.task, trainer.hardware))
        if not begun:
            folder.write_config(asdict(config))
        if done < steps or not folder.has_setup():
            before = folder.setup_so_far()
            ends = sorted({*before.get("extended_from", ()), *filter(None, [extended])})
            asked = {"origin": before.get("origin") or origin, "extended_from": ends}
            folder.write_setup(_describe(trainer) | asked)
        if extended:
            folder.write_config(asdict(config))
        _take_steps(trainer, folder, checkpoint, callback, group)
        for kind in trainer.task.probes if config.readings.probes else ():
            if not folder.has_probe(kind, steps):
                folder.write_probe({**trainer.probe(kind), "step": steps})
        if reported and not folder.task_uncertainty(steps):
            try:
                table = trainer.task_uncertainty()
            except OpaquePromptsError as error:
                table = {"rows": [], "reason": str(error)}
            folder.write_task_uncertainty({**table, "step": steps})
        if reported and not folder.example(steps):
            folder.write_example({**trainer.example(), "step": steps})


def _take_steps(
    trainer: Trainer,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    callback: Callback | None,
    group: ProcessGroup,
) -> None:
    config, hardware, task = trainer.config, trainer.hardware, trainer.task.description
    steps, every = config.train.steps, config.readings.every
    first = checkpoint.step + 1 if checkpoint else 0  # Step 0 only reads the initial weights.
    history = History(task.seen, task.held_out, checkpoint.rows if checkpoint else ())
    readings = len(history.steps) + len(range(-(-first // every) * every, steps, every)) + 1
    checkpoints = CheckpointWriter(folder.checkpoints)
    keeper = WeightKeeper(folder.weights, 1e6 * config.readings.keep_mb, readings)
    saved_at = time.monotonic()
    began_at = saved_at - (checkpoint.seconds if checkpoint else 0)

    def write_results(seconds: float, step: int) -> None:
        summary = history.summary(seconds, step, steps)
        if summary["phase"] is None:  # An earlier release took the last reading.
            rows = trainer.evaluate(step + 1, history)
            summary["phase"] = next(row["phase"] for row in rows if "phase" in row)
        folder.write_results(history.rows, summary)

    if checkpoint and not folder.has_results(history.rows, checkpoint.step, steps):
        write_results(checkpoint.seconds, checkpoint.step)  # The last process died just after it.

    def save(step: int, read: bool) -> None:
        seconds, wanted = time.monotonic() - began_at, {history.timeline.highest, steps}

        def stored(state: dict[str, Any]) -> Checkpoint:
            return Checkpoint(step, seconds, asdict(hardware), history.rows, state)

        folder.check_in_place()
        if read:
            keeper.offer(history.steps, step in wanted, lambda: stored(trainer.weights()))
        checkpoints.save(stored(trainer.state_dict()))
        keeper.thin(wanted)
        write_results(seconds, step)

    with deferred_interrupts() as interrupted:
        for step in range(first, steps + 1):
            try:
                loss = trainer.step(group.next_step(step), group) if step else None
            except DivergenceError as error:
                raise _diverged(config, step, "the weights had run away") from error
            stop, read = interrupted.is_set(), step % every == 0 or step == steps
            due = read or stop or time.monotonic() - saved_at > _SAVE_SECONDS
            check = due or hardware.device == "cpu" or step % _GPU_CHECK_STEPS == 0
            if check and loss is not None and not loss.isfinite():
                raise _diverged(config, step)
            weights = (weight for member in trainer.members for weight in member.model.parameters())
            if due and not all(weight.isfinite().all() for weight in weights):
                raise _diverged(config, step)
            try:
                rows = trainer.evaluate(step, history) if read else []
            except NonFiniteError as error:
                raise _diverged(config, step) from error
            if read:
                history.add(rows)
            if due:
                save(step, read)
                saved_at = time.monotonic()
            if callback:
                callback.advanced(step, rows)
            if stop:
                break
    if interrupted.is_set():
        raise KeyboardInterrupt


def follow(config: RunConfig, folder: RunFolder, group: ProcessGroup) -> None:
    """Take the steps that rank 0 calls out, from the checkpoint that it is at. Write nothing."""
    with deferred_interrupts():  # Rank 0 gets the signal too, and says when to stop.
        if not (step := group.next_step()):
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


def _last_state(config: RunConfig, folder: RunFolder, extended: int | None) -> Checkpoint | None:
    folder.refuse_newer()
    checkpoint = load_checkpoint(folder.checkpoints)
    if checkpoint is None and extended:
        raise UserError(
            f"{folder.path} has no checkpoint to train on from. To begin from its kept weights, "
            f"set train.start_from={folder.path} and pass another --out."
        )
    steps = config.train.steps
    if (
        checkpoint is None
        and folder.finished_steps() == steps
        and steps in saved_steps(folder.weights)
    ):
        return replace(stored_weights(folder, steps), rows=folder.read_readings()[1])
    return checkpoint


def _warm_start(config: RunConfig, models: Sequence[Any]) -> None:
    source = RunFolder(Path(config.train.start_from or ""))
    stored = stored_weights(source, config.train.start_step)
    remedy = f"Give this run the model and the task's layout of train.start_from={source.path}."
    for model in models:
        load_into(model, stored.state["model"], remedy)


def _describe(trainer: Trainer) -> dict[str, Any]:
    """`setup.json`: all that a report needs beside the readings."""
    config, task = trainer.config, asdict(trainer.task.description)
    ours, sources = config.flat(), filter(None, map(source_of, (config.task, config.model)))
    return {
        "task": task,
        "layout": asdict(trainer.task.layout),
        "likelihood": likelihood_of(trainer.task.layout).name,
        "posterior": config.posterior,
        "posterior_phrase": config.method.phrase,
        "weights": sum(weight.numel() for weight in trainer.model.parameters()),
        "references": trainer.cases.references,
        "departures": [
            {"key": key, "here": ours[key], "paper": value}
            for key, value in task.pop("paper").items()
            if ours.get(key, value) != value
        ],
        "hardware": asdict(trainer.hardware),
        "versions": versions(),
        **{name: digest for source in sources for name, digest in source.digests.items()},
    }


def _diverged(
    config: RunConfig, step: int, sign: str = "the loss or the weights were NaN or infinite"
) -> UserError:
    return UserError(
        f"Training diverged: {sign} at step {step:,}. "
        f"{AGAINST_DIVERGENCE[config.train.optimizer]}, and run into a new folder. The readings "
        "before that step are kept."
    )
