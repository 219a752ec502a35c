"""What a sweep will cost, from timings of a few of its runs on this machine."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from iclscope.sweeps.jobs import Job, step_size
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task
from iclscope.training.costs import Costs, measure_costs
from iclscope.training.memory import check_memory
from iclscope.training.trainer import hardware_for

_MEASURED = 12  # Shapes that are timed. Each of the others is scaled from the nearest in size.


def estimate(jobs: Sequence[Job], threads: int) -> list[float]:
    """The seconds that each job has left, less its report. With no GPU here, all is timed on
    the CPU."""
    shapes: dict[Hashable, tuple[RunConfig, Task]] = {}
    own = []
    for job in jobs:
        task = build_task(job.config)
        own.append(shape := _shape(job.config, task))
        shapes.setdefault(shape, (job.config, task))
    sizes = {shape: step_size(*entry) for shape, entry in shapes.items()}
    ranked = sorted(shapes, key=sizes.__getitem__)
    timed = {s: _measure(*shapes[s], threads) for s in ranked[:: -(-len(ranked) // _MEASURED) or 1]}

    def seconds(job: Job, shape: Hashable) -> float:
        like = min(timed, key=lambda s: (s != shape, abs(math.log(sizes[s] / sizes[shape]))))
        return timed[like].remaining(job.config, job.saved_step()) * sizes[shape] / sizes[like]

    return list(map(seconds, jobs, own))


def _shape(config: RunConfig, task: Task) -> Hashable:
    """All that the time of a step or a reading depends on."""
    train, method = config.train, config.method
    step = (train.batch_size, train.pass_size, train.optimizer, train.precision, config.device)
    reading = (
        config.readings.prompts,
        config.posterior,
        method.passes,
        method.prompts,
        method.samples,
    )
    return task.layout, replace(config.model, init_std=None), step, reading


def _measure(config: RunConfig, task: Task, threads: int) -> Costs:
    here = replace(config, device="cpu" if config.device == "cpu" else "auto")
    hardware = replace(hardware_for(here), threads=threads)
    check_memory(config, task, hardware)
    with hardware.in_use(strict=False):
        return measure_costs(config, task, hardware)
