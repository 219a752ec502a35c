"""What a run will cost on this machine, worked out before it starts."""

from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from iclscope.hardware import Hardware, typical_seconds
from iclscope.models import build_model
from iclscope.models.quick.products import multiply
from iclscope.seeds import seeded_globals, stream
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig
from iclscope.training.member import Member

_FEW = 8  # Prompts drawn to see what shape a condition has.
_SQUARES = {"cpu": 1024}  # The side of the product that shows a peak. On a GPU it is 8,192.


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
        with spare.threads_for_training():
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
        if config.readings.probes
    )
    return Costs(whole * method.members, fit + sum(map(scoring, task.description.splits)), probes)


def step_flops(config: RunConfig, task: Task) -> float:
    """Of the linear layers in a step's forward and backward pass. Attention, the optimiser and
    what the model skips are not counted. An LSTM's gates count as linear layers."""
    model = build_model(config.model, task.layout, stream(0, "flops"))
    with FlopCounterMode(display=False) as counter:
        model(task.batch(1, stream(0, "flops")).tokens).sum().backward()
    counts = counter.get_flop_counts()["Global"]
    flops = sum(count for operator, count in counts.items() if "mm" in str(operator))
    if config.model.kind == "lstm" and not any("addmm" in str(operator) for operator in counts):
        flops += 6 * config.model.block_weights * task.layout.length
    return flops * config.train.batch_size


def peak_flops(hardware: Hardware) -> float:
    """A second's worth of large square products, by the quicker library."""
    side = _SQUARES.get(hardware.device, 8192)
    x, weight = torch.randn(2, side, side, device=hardware.device, dtype=hardware.dtype)
    return 2 * side**3 / typical_seconds(lambda: multiply(x, weight), hardware.device)
