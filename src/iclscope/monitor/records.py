"""What a `Monitor`'s folder says of its model."""

import math
from dataclasses import asdict
from typing import Any

import torch

from iclscope.hardware import Hardware, cpu_name, versions
from iclscope.monitor.reader import Reader
from iclscope.monitor.rule import thresholds_for


def describe_monitored(reader: Reader, every: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the set-up of a `Monitor`'s folder."""
    model, weight = reader.model, reader.tap.head.weight
    posterior = "laplace" if reader.posterior is None else "ivon"
    config = {
        "model": type(model).__name__,
        "head": next(name for name, part in model.named_modules() if part is reader.tap.head),
        "likelihood": reader.likelihood,
        "posterior": posterior,
        "samples": int(reader.samples),
        "every": every and int(every),
    }
    name = torch.cuda.get_device_name(weight.device) if weight.is_cuda else cpu_name()
    precision = str(weight.dtype).removeprefix("torch.")
    bounds = thresholds_for(reader.likelihood, reader.tap.varies)
    splits = {"seen": "training prompts", "held_out": "held-out prompts"}
    return config, {
        "task": {"splits": splits, "seen": "seen", "held_out": "held_out"},
        "posterior": posterior,
        "weights": sum(part.numel() for part in model.parameters()),
        "thresholds": {k: v if math.isfinite(v) else None for k, v in bounds._asdict().items()},
        "references": {},
        "departures": [],
        "hardware": asdict(Hardware(str(weight.device), precision, torch.get_num_threads(), name)),
        "versions": versions(),
    }
