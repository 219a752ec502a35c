"""Opening a run folder: a new one, one to resume, or one to probe."""

import shlex
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from iclscope.errors import UserError
from iclscope.hardware import Hardware, choose_hardware
from iclscope.runs.checkpoints import Checkpoint, load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.settings import flatten, spelled
from iclscope.tasks import find_family
from iclscope.tasks.base import Task
from iclscope.tasks.custom.source import class_name, find_source, is_custom
from iclscope.tasks.custom.task import CustomTask
from iclscope.training.config import RunConfig, parse
from iclscope.training.learner import Learner
from iclscope.training.memory import check_memory


def stored_keys(folder: RunFolder) -> dict[str, Any]:
    tree = folder.read_config()
    if "monitor" in tree:
        raise UserError(
            f"{folder.path} holds a Monitor's readings and no model, so it cannot be trained or "
            "probed. Use `iclscope show` on it, or pass another folder."
        )
    return flatten(tree)


def stored_config(folder: RunFolder, task: str | None = None) -> RunConfig:
    """The code that a folder names is never imported. `task`, which the user gave, stands in."""
    keys = stored_keys(folder)
    named = str(keys.get("task.family", "modular"))
    if is_custom(named) and not is_custom(task):
        raise UserError(
            f"{folder.path} was trained on the code {named}, which a folder may not run. If you "
            f"trust that code, add --task {shlex.quote(named)}, or the path of your own copy."
        )
    if task and not _same_family(named, task):
        raise UserError(
            f"{folder.path} was trained on {named}, not {task}. "
            + ("Name a copy of that class." if is_custom(named) else "Leave --task out.")
        )
    return parse(keys | {"task.family": task or named})


def latest_checkpoint(folder: RunFolder) -> Checkpoint:
    if (checkpoint := load_checkpoint(folder.checkpoints)) is None:
        raise UserError(f"{folder.path} has no checkpoint to probe or load. {folder.rebuild}")
    return checkpoint


def describe_task(task: Task) -> dict[str, Any]:
    """For `setup.json`: what a model needs of its task, and which version of a user's code ran."""
    code = {"task_sha256": task.source.sha256} if isinstance(task, CustomTask) else {}
    return {"layout": asdict(task.layout), **code}


def check_same_run(config: RunConfig, folder: RunFolder) -> None:
    """Refuse a folder that holds another config. Only the device may differ, and the place
    of a user's code."""
    family, named = config.task.family, str(stored_keys(folder).get("task.family", "modular"))
    stored, wanted = {"task.family": named}, {"task.family": family}
    if _same_family(named, family):
        _check_same_code(family, folder)
        stored, wanted = (flatten(asdict(c)) for c in (stored_config(folder, family), config))
    changes = [
        f"{key}={spelled(stored.get(key))}, not {spelled(value)}"
        for key, value in wanted.items()
        if key != "device" and stored.get(key) != value
    ]
    if changes:
        more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
        raise UserError(
            f"{folder.path} holds a different run ({'; '.join(changes[:4])}{more}). "
            "Pass another --out, or repeat that run's settings to resume it."
        )


def _same_family(one: str, other: str) -> bool:
    if is_custom(one) and is_custom(other):
        return class_name(one) == class_name(other)
    return one.lower() == other.lower()


def _check_same_code(family: str, folder: RunFolder) -> None:
    if is_custom(family) and folder.has_setup():
        source = find_source(family)
        if folder.read_setup().get("task_sha256") != source.sha256:
            raise UserError(
                f"{source.path} has changed since the run in {folder.path} began. Put the "
                "earlier file back, or run into another --out."
            )


def check_same_files(task: Task, folder: RunFolder) -> None:
    """Refuse to go on if a file that the task reads has changed since the run began."""
    if not (task.description.files and folder.has_setup()):
        return
    before = folder.read_setup()["task"]["files"]
    for name, digest in task.description.files.items():
        if before.get(name, digest) != digest:
            raise UserError(
                f"{name} has changed since the run in {folder.path} read it. Put the earlier "
                "file back, or run into another --out."
            )


def build_task(config: RunConfig) -> Task:
    task = find_family(config.task.family).build(config.task, config.seed)
    if task.layout.real:
        config.model.check_real()
    return task


def check_runnable(config: RunConfig) -> Task:
    """Refuse a device or a size that this machine lacks, or a user's task that does not work,
    before a folder is made for the run. Returns the task that it built."""
    task = build_task(config)
    check_memory(config, task, choose_hardware(config.device, "float32"))
    if isinstance(task, CustomTask):
        task.rehearse()
    return task


def check_same_model(model: nn.Module, checkpoint: Checkpoint) -> None:
    stored = {name: weight.shape for name, weight in checkpoint.state["model"].items()}
    if stored != {name: weight.shape for name, weight in model.named_parameters()}:
        raise UserError(
            "The run's checkpoint does not fit the model that its config.yaml describes. Undo any "
            "edit to that file. To try other settings, run into another --out."
        )


def restore(config: RunConfig, checkpoint: Checkpoint | None) -> Learner:
    """A learner at `checkpoint`, with the hardware's settings that led there, or a new one.

    Use it inside `hardware.threaded()`.
    """
    hardware = choose_hardware(config.device, config.train.precision)
    hardware = replace(hardware, own_attention=config.train.compile == "attention")
    if checkpoint and (before := Hardware(**checkpoint.hardware)).device == hardware.device:
        hardware = replace(before, name=hardware.name)
    learner = Learner(config, build_task(config), hardware)
    if checkpoint:
        check_same_model(learner.model, checkpoint)
        learner.load(checkpoint.state)
    return learner
