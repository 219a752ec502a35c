"""What a run stores about itself: its set-up, and the summary of its readings."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

import iclscope
from iclscope.monitor.phases import Signal, find_events, find_phase
from iclscope.runs.formats import Row
from iclscope.settings import flatten
from iclscope.tasks.base import Description
from iclscope.training.examiner import Examiner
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
        "versions": {
            "iclscope": iclscope.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
    }


def summarise(
    rows: Sequence[Row], task: Description, steps: int, planned_steps: int, seconds: float
) -> dict[str, Any]:
    """Of the events and the phase, only `accuracy_90` reads a label."""
    seen, held_out = (
        [r for r in rows if r["split"] == split] for split in (task.seen, task.held_out)
    )
    history = [
        Signal(a["step"], a["epistemic"], a["aleatoric"], b["epistemic"], b["aleatoric"])
        for a, b in zip(seen, held_out, strict=True)
    ]
    accurate = next((row["step"] for row in held_out if (row["accuracy"] or 0) >= 0.9), None)
    return {
        "steps": steps,
        "planned_steps": planned_steps,
        "seconds": round(seconds, 2),
        "phase": find_phase(history),
        "events": {**asdict(find_events(history)), "accuracy_90": accurate},
        "final": {
            row["split"]: {key: value for key, value in row.items() if key != "split"}
            for row in rows[-len(task.splits) :]
        },
    }
