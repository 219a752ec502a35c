"""What a run stores about itself: its set-up."""

from dataclasses import asdict
from typing import Any

from iclscope.hardware import versions
from iclscope.settings import flatten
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
        "versions": versions(),
    }
