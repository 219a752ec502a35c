"""Probing a stored run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.training.examiner import Examiner
from iclscope.training.learner import Learner
from iclscope.training.opening import (
    build_task,
    check_same_files,
    latest_checkpoint,
    restore,
    stored_config,
)


def probe_run(
    folder: RunFolder,
    kind: str,
    values: Sequence[float] | None,
    split: str | None,
    task: str | None = None,
) -> dict[str, Any]:
    """Sweep the prompts at the run's latest checkpoint. Nothing in the folder changes."""
    with examined(folder, task) as (examiner, step):
        return {**examiner.probe(kind, values, split), "step": step}


@contextmanager
def examined(folder: RunFolder, task: str | None = None) -> Iterator[tuple[Examiner, int]]:
    """An examiner at the run's latest checkpoint, for any number of probes, and that step."""
    learner, step = latest_learner(folder, task)
    with learner.hardware.threaded():
        yield Examiner(learner), step


def latest_learner(folder: RunFolder, task: str | None = None) -> tuple[Learner, int]:
    """The learner at the run's latest checkpoint, and its step.

    `task` names the user's class for a run of one. Its file may have changed, as to add a probe.
    """
    config, checkpoint = stored_config(folder, task), latest_checkpoint(folder)
    if task and asdict(layout := build_task(config).layout) != folder.read_setup().get("layout"):
        raise UserError(
            f"{task} has {layout}, which the model in {folder.path} was not built for. Name the "
            "version of the class that it was trained on."
        )
    if config.device != "cpu":  # The run's GPU may not be on this machine.
        config = replace(config, device="auto")
    learner = restore(config, checkpoint)
    check_same_files(learner.task, folder)
    return learner, checkpoint.step
