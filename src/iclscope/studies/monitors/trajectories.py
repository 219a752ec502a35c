"""Training a trial, with its weights kept at every reading so that signals can be read later."""

import time
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.runs import formats
from iclscope.seeds import derive
from iclscope.studies.monitors.design import Trial
from iclscope.training.learner import Learner
from iclscope.training.opening import restore

REMEDY = "Delete it, and repeat the command."


def learners(trial: Trial) -> tuple[Learner, Learner]:
    """The model, and a twin with the same task but other initial weights and batches."""
    first = restore(trial.config, None)
    other = replace(trial.config, seed=derive(trial.config.seed, "twin") % 2**53)
    return first, Learner(other, first.task, first.hardware)


def trajectory(learner: Learner, folder: Path) -> float:
    """Train unless `folder` holds a finished run, and return the CPU seconds that it took."""
    record, config = folder / "training.json", learner.config
    if not record.exists():
        began = time.process_time()
        for step in range(config.train.steps + 1):
            if step and not learner.step(step).isfinite():
                raise UserError(f"{folder} diverged at step {step:,}. Lower the learning rates.")
            if step % config.readings.every == 0:
                weights = {name: w.cpu().clone() for name, w in learner.model.state_dict().items()}
                path = folder / f"step-{step:08d}.safetensors"
                write_atomically(path, safetensors.torch.save(weights))
        formats.write_record(record, {"seconds": time.process_time() - began})
    return formats.read_record(record, ("seconds",), REMEDY)["seconds"]
