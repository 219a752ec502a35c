"""What a run will cost on this machine, worked out before it starts."""

from dataclasses import dataclass

import torch

from iclscope.hardware import Hardware, typical_seconds
from iclscope.seeds import seeded_globals, stream
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig
from iclscope.training.trainer import Member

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
    spare = Member(config, task, hardware, config.seed)
    size, device, method = config.train.pass_size, hardware.device, config.method
    generator = stream(config.seed, "timing", device=device)
    tokens = task.batch(size, generator).tokens

    def micro_step() -> None:
        spare.backward(task.batch(size, generator))
        spare.update(1)

    with seeded_globals(0, device):
        with torch.no_grad():
            query = typical_seconds(lambda: spare.model(tokens, query_only=True), device) / size
        whole = typical_seconds(micro_step, device)
        if extra := config.train.batch_size / size - 1:
            whole += extra * typical_seconds(
                lambda: spare.backward(task.batch(size, generator)), device
            )
    fit, small = query * method.prompts, stream(config.seed, "timing")

    def scoring(split: str, **probed: float) -> float:
        """The cost of a prompt is close to linear in its length."""
        count, length, _ = task.condition(split, _FEW, small, **probed).prompts.tokens.shape
        prompts = config.readings.prompts * count / _FEW
        return query * method.passes * prompts * length / task.layout.length

    probes = sum(
        fit + sum(scoring(task.description.held_out, **cell) for cell in probe.settings(kind))
        for kind, probe in task.probes.items()
    )
    return Costs(whole * method.members, fit + sum(map(scoring, task.description.splits)), probes)
