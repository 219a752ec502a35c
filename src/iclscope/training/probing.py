"""Probing a stored run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iclscope.errors import UserError
from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.training.examiner import Examiner
from iclscope.training.learner import Learner
from iclscope.training.opening import check_same_files, restore, stored_config


def probe_run(
    folder: RunFolder, kind: str, values: Sequence[float] | None, split: str | None
) -> dict[str, Any]:
    """Sweep the prompts at the run's latest checkpoint. Nothing in the folder changes."""
    learner, step = latest_learner(folder)
    with learner.hardware.threaded():
        return {**Examiner(learner).probe(kind, values, split), "step": step}


def latest_learner(folder: RunFolder) -> tuple[Learner, int]:
    """The learner at the run's latest checkpoint, and its step."""
    config = stored_config(folder)
    checkpoint = load_checkpoint(folder.checkpoints)
    if checkpoint is None:
        raise UserError(f"{folder.path} has no checkpoint to probe. {folder.rebuild}")
    if config.device != "cpu":  # The run's GPU may not be on this machine.
        config = replace(config, device="auto")
    learner = restore(config, checkpoint)
    check_same_files(learner.task, folder)
    return learner, checkpoint.step
