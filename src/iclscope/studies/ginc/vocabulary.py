"""Accuracy against the size of the vocabulary. A seed keeps its concepts across the sizes."""

import numpy as np

from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.answers import accuracy, answerer
from iclscope.studies.ginc.design import Variants, finished, grid_of
from iclscope.studies.ginc.panels import CAPTION, cell_in_words, grid_panels
from iclscope.studies.training import departures, reopen_run
from iclscope.tasks.hmm.task import HMMTask

_SIZES = {f"{size} tokens": (f"task.vocabulary={size}",) for size in (50, 100, 150)}
VARIANTS: dict[str, Variants] = {"laptop": _SIZES, "paper": _SIZES}
_MORE = 8  # Times a reading's prompts, whose own noise is as large as the effect.


def run(spec: StudySpec) -> Outcome:
    folders = finished(spec, VARIANTS[spec.scale])
    variants = {name: [folder.read() for folder in own] for name, own in folders.items()}
    cell = grid_of(variants["50 tokens"][0])[-1]
    spec.say(f"Measuring each model at {cell_in_words(cell)}.")
    accuracies = [[_accuracy(spec, folder, cell) for folder in own] for own in folders.values()]
    means = ", ".join(
        f"{np.mean(a):.1%} with {n}" for n, a in zip(variants, accuracies, strict=True)
    )
    claim = effects_claim(
        "vocabulary",
        "A larger vocabulary gives higher accuracy.",
        [
            Effect.gain(
                f"At {cell_in_words(cell)}, {means}. From the smallest to the largest",
                np.subtract(accuracies[-1], accuracies[0]),
                above=0,
            )
        ],
        method=f"Each accuracy is measured on {_MORE} times as many prompts as are plotted.",
    )
    figure, rows = grid_panels(variants)
    return Outcome([claim], figure, CAPTION, rows, departures(variants["50 tokens"]))


def _accuracy(spec: StudySpec, folder: RunFolder, cell: Row) -> float:
    trainer = reopen_run(spec, folder)
    task, config = trainer.task, trainer.config
    assert isinstance(task, HMMTask)
    size, generator = _MORE * config.readings.prompts, stream(config.seed, "vocabulary")
    prompts = task.prompts("id_val", size, cell["value"], cell["length"], generator)
    return accuracy(answerer(trainer), prompts, task.delimiter)
