"""Opening a run folder: a new one, one to resume, or one to probe."""

from dataclasses import asdict, replace

from iclscope.errors import UserError
from iclscope.runs.checkpoints import Checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.settings import flatten
from iclscope.tasks import FAMILIES
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, parse
from iclscope.training.costs import check_memory
from iclscope.training.hardware import Hardware, choose_hardware
from iclscope.training.learner import Learner


def stored_config(folder: RunFolder) -> RunConfig:
    tree = folder.read_config()
    if "monitor" in tree:
        raise UserError(
            f"{folder.path} holds a Monitor's readings and no model, so it cannot be trained or "
            "probed. Use `iclscope show` on it, or pass another folder."
        )
    return parse(flatten(tree))


def check_same_run(config: RunConfig, folder: RunFolder) -> None:
    """Refuse a folder that holds another config. Only the device may differ."""
    stored, wanted = (flatten(asdict(c)) for c in (stored_config(folder), config))
    changes = [
        f"{key}={stored.get(key)}, not {value}"
        for key, value in wanted.items()
        if key != "device" and stored.get(key) != value
    ]
    if changes:
        more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
        raise UserError(
            f"{folder.path} holds a different run ({'; '.join(changes[:4])}{more}). "
            "Pass another --out, or repeat that run's settings to resume it."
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
    return FAMILIES[config.task.family].build(config.task, config.seed)


def check_runnable(config: RunConfig) -> None:
    """Refuse a device or a size that this machine lacks, before a folder is made for the run."""
    check_memory(config, build_task(config).layout, choose_hardware(config.device, "float32"))


def restore(config: RunConfig, checkpoint: Checkpoint | None) -> Learner:
    """A learner at `checkpoint`, with the precision and threads that led there, or a new one.

    Use it inside `hardware.threaded()`.
    """
    hardware = choose_hardware(config.device, config.train.precision)
    if checkpoint and (before := Hardware(**checkpoint.hardware)).device == hardware.device:
        hardware = replace(hardware, precision=before.precision, threads=before.threads)
    learner = Learner(config, build_task(config), hardware)
    if checkpoint:
        learner.load(checkpoint.state)
    return learner
