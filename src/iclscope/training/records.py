"""What a run stores about itself: its set-up, and the summary of its readings."""

import math
import platform
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

import iclscope
from iclscope.monitor.phases import Signal, find_events, find_phase
from iclscope.monitor.reader import Reader
from iclscope.monitor.rule import thresholds_for
from iclscope.runs.formats import Row
from iclscope.settings import flatten
from iclscope.tasks.base import Description
from iclscope.training.examiner import Examiner
from iclscope.training.hardware import Hardware, cpu_name
from iclscope.training.learner import Learner


def describe_setup(learner: Learner, examiner: Examiner) -> dict[str, Any]:
    task = asdict(learner.task.description)
    ours = flatten(asdict(learner.config))
    return {
        "task": task,
        "posterior": learner.config.posterior,
        "weights": sum(weight.numel() for weight in learner.model.parameters()),
        "references": examiner.references(),
        "departures": [
            {"key": key, "here": ours[key], "paper": value}
            for key, value in task.pop("paper").items()
            if ours[key] != value
        ],
        "hardware": asdict(learner.hardware),
        "versions": _versions(),
    }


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
        "versions": _versions(),
    }


def summarise(
    rows: Sequence[Row], task: Description, steps: int, planned_steps: int, seconds: float
) -> dict[str, Any]:
    """Of the events and the phase, only `accuracy_90` reads a label."""
    seen, held_out = (
        [r for r in rows if r["split"] == split] for split in (task.seen, task.held_out)
    )
    history = _history(seen, held_out)
    accurate = next((row["step"] for row in held_out if (row["accuracy"] or 0) >= 0.9), None)
    return {
        "steps": steps,
        "planned_steps": planned_steps,
        "seconds": round(seconds, 2),
        "phase": find_phase(history),
        "events": {**asdict(find_events(history)), "accuracy_90": accurate},
        "final": _by_split(rows[-len(task.splits) :]),
    }


def summarise_monitored(rows: Sequence[Row], seconds: float) -> dict[str, Any]:
    """Its rows alternate between seen and held-out prompts, and carry their own phase."""
    events = find_events(_history(rows[::2], rows[1::2]))
    return {
        "steps": rows[-1]["step"],
        "planned_steps": rows[-1]["step"],
        "seconds": round(seconds, 2),
        "phase": rows[-1]["phase"],
        "events": {**asdict(events), "accuracy_90": None},
        "final": _by_split(rows[-2:]),
    }


def _history(seen: Sequence[Row], held_out: Sequence[Row]) -> list[Signal]:
    return [
        Signal(a["step"], a["epistemic"], a["aleatoric"], b["epistemic"], b["aleatoric"])
        for a, b in zip(seen, held_out, strict=True)
    ]


def _by_split(rows: Sequence[Row]) -> dict[str, Row]:
    return {row["split"]: {k: v for k, v in row.items() if k != "split"} for row in rows}


def _versions() -> dict[str, str]:
    return {
        "iclscope": iclscope.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
