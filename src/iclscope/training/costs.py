"""What a run will cost on this machine, worked out before it starts."""

from dataclasses import dataclass

import torch

from iclscope.hardware import Hardware, typical_seconds
from iclscope.seeds import stream
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig
from iclscope.training.learner import Learner
from iclscope.training.posteriors import make_posterior

_FEW = 8  # Prompts drawn to see what shape a condition has.


@dataclass(frozen=True)
class Costs:
    """Seconds for one step, for one reading, and for the probes at the end."""

    step: float
    reading: float
    probes: float

    def remaining(self, config: RunConfig, done: int) -> float:
        steps, every = config.train.steps, config.readings.every
        readings = -(-steps // every) - done // every if done < steps else 0
        return (steps - done) * self.step + (readings + (done == 0)) * self.reading + self.probes


def measure_costs(config: RunConfig, task: Task, hardware: Hardware) -> Costs:
    """Time one micro-batch, one update and one pass on a spare model, and scale them up."""
    learner = Learner(config, task, hardware)
    size, device = config.train.at_once, hardware.device
    generator = stream(config.seed, "timing", device=device)
    tokens = task.batch(size, generator).tokens
    with torch.no_grad():
        query = typical_seconds(lambda: learner.model(tokens, query_only=True), device) / size

    def micro_step() -> None:
        learner.backward(task.batch(size, generator))
        learner.update(1)

    whole = typical_seconds(micro_step, device)
    extra = config.train.batch_size / size - 1
    if extra:
        whole += extra * typical_seconds(
            lambda: learner.backward(task.batch(size, generator)), device
        )
    posterior = make_posterior(learner)
    fit, small = query * posterior.fitted_prompts, stream(config.seed, "timing")

    def scoring(split: str, **probed: float) -> float:
        """The cost of a prompt is close to linear in its length."""
        count, length, _ = task.condition(split, _FEW, small, **probed).prompts.tokens.shape
        prompts = config.readings.prompts * count / _FEW
        return query * posterior.passes * prompts * length / task.layout.length

    probes = sum(
        fit + sum(scoring(task.description.held_out, **cell) for cell in probe.settings(kind))
        for kind, probe in task.probes.items()
    )
    return Costs(whole, fit + sum(map(scoring, task.description.splits)), probes)
