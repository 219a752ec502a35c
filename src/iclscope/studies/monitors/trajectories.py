"""Training a trial, with its weights kept at every reading so that signals can be read later."""

import time
from pathlib import Path

import safetensors.torch

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.runs import formats
from iclscope.seeds import derive
from iclscope.studies.monitors.design import Trial
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task
from iclscope.training.trainer import Member, hardware_for

REMEDY = "Delete it, and repeat the command."


def members(trial: Trial) -> tuple[Task, Member, Member]:
    """The task, the model, and a twin with other initial weights and batches."""
    config, seed = trial.config, trial.config.seed
    task, hardware = build_task(config), hardware_for(config)
    first, twin = (Member(config, task, hardware, s) for s in (seed, derive(seed, "twin") % 2**53))
    return task, first, twin


def trajectory(member: Member, config: RunConfig, folder: Path) -> float:
    """Train unless `folder` holds a finished run, and return the CPU seconds that it took."""
    record = folder / "training.json"
    if not record.exists():
        began = time.process_time()
        for step in range(config.train.steps + 1):
            if step and not member.step(step).isfinite():
                raise UserError(f"{folder} diverged at step {step:,}. Lower the learning rates.")
            if step % config.readings.every == 0:
                weights = {name: w.cpu().clone() for name, w in member.model.state_dict().items()}
                path = folder / f"step-{step:08d}.safetensors"
                write_atomically(path, safetensors.torch.save(weights))
        formats.write_record(record, {"seconds": time.process_time() - began})
    return formats.read_record(record, ("seconds",), REMEDY)["seconds"]
