"""What a sweep will cost, from timings of a few of its runs on this machine."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from iclscope.sweeps.jobs import Job, step_size
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task
from iclscope.training.costs import Costs, measure_costs
from iclscope.training.memory import check_memory
from iclscope.training.trainer import hardware_for

_MAX_TIMED_SHAPES = 12  # Each of the others is scaled from the timed one that is nearest in size.


def seconds_left(jobs: Sequence[Job], threads: int) -> dict[Path, float]:
    """The seconds that each job has left, by the job's path.

    With no GPU here, all is timed on the CPU.
    """
    shape_of = {}
    examples: dict[Hashable, tuple[RunConfig, Task]] = {}
    for job in jobs:
        task = build_task(job.config)
        shape_of[job.path] = _shape(job.config, task)
        examples.setdefault(shape_of[job.path], (job.config, task))
    sizes = {shape: step_size(config, task) for shape, (config, task) in examples.items()}
    by_size = sorted(sizes, key=lambda shape: sizes[shape])
    stride = max(1, math.ceil(len(by_size) / _MAX_TIMED_SHAPES))
    timed = {shape: _time(*examples[shape], threads) for shape in by_size[::stride]}

    def nearest_timed(shape: Hashable) -> Hashable:
        if shape in timed:
            return shape
        return min(timed, key=lambda other: abs(math.log(sizes[other] / sizes[shape])))

    seconds = {}
    for job in jobs:
        shape = shape_of[job.path]
        nearest = nearest_timed(shape)
        at_timed_size = timed[nearest].remaining(job.config, job.saved_step(), job.report)
        seconds[job.path] = at_timed_size * sizes[shape] / sizes[nearest]
    return seconds


def _shape(config: RunConfig, task: Task) -> Hashable:
    """All that the time of a step or of an evaluation depends on."""
    train = config.train
    method = config.method
    step = (train.batch_size, train.pass_size, train.optimizer, train.precision, config.device)
    evaluation = (
        config.readings.prompts,
        config.posterior,
        method.passes,
        method.prompts,
        method.samples,
    )
    return task.layout, replace(config.model, init_std=None), step, evaluation


def _time(config: RunConfig, task: Task, threads: int) -> Costs:
    here = replace(config, device="cpu" if config.device == "cpu" else "auto")
    hardware = replace(hardware_for(here), threads=threads)
    check_memory(config, task, hardware)
    with hardware.in_use(strict=False):
        return measure_costs(config, task, hardware)
