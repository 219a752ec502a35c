"""The same four examples in each of their 24 orders, before the same test inputs."""

import itertools
from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from iclscope.errors import UserError
from iclscope.report.style import BLUE, RED, WIDTH, key
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.answers import Answerer, accuracy, answerer
from iclscope.studies.ginc.design import finished
from iclscope.studies.training import departures, reopen_run
from iclscope.tasks.hmm.config import prompt_length
from iclscope.tasks.hmm.prompting import FewShot, draw_prompts
from iclscope.tasks.hmm.task import HMMTask
from iclscope.training.trainer import Trainer

_SETS, _DRAWN, _EXAMPLES, _LENGTH = 30, 10, 4, 10  # The paper has ten sets, too few for a median.
_QUERIES = 2  # A set has `readings.prompts` over this many test inputs.
_LEAST = 0.10  # The low end of the paper's range.


def accuracy_by_order(answer: Answerer, prompts: FewShot, delimiter: int) -> list[float]:
    """Every prompt is given the first prompt's examples, in one order after another."""
    accuracies = []
    for order in itertools.permutations(range(prompts.examples.shape[1])):
        examples = prompts.examples[:1, order].expand_as(prompts.examples)
        accuracies.append(accuracy(answer, replace(prompts, examples=examples), delimiter))
    return accuracies


def run(spec: StudySpec) -> Outcome:
    (folders,) = finished(spec).values()
    runs = [folder.read() for folder in folders]
    figure, rows = Figure(figsize=(WIDTH, 3.0)), []
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, folder, run in zip(panels, folders, runs, strict=True):
        spec.say(f"Reordering the examples for {run.name}.")
        model, exact = _measure(reopen_run(spec, folder))
        for values, shift, colour in ((model[:_DRAWN], -0.17, BLUE), (exact, 0.17, RED)):
            sets = np.arange(1, len(values) + 1) + shift
            panel.vlines(sets, values.min(1), values.max(1), color=colour, linewidth=0.8)
            panel.plot(sets, values, "_", color=colour, markersize=3.5)
        panel.set(title=f"Seed {run.config['seed']}", xticks=[1, 5, 10])
        spreads = np.ptp(model, axis=1), np.ptp(exact, axis=1)
        rows.append(
            {
                "seed": int(run.config["seed"]),
                "median_spread": float(np.median(spreads[0])),
                "largest_spread": float(spreads[0].max()),
                "exact_largest_spread": float(spreads[1].max()),
            }
        )
    figure.supxlabel("Set of examples", fontsize="medium")
    panels[0].set(ylabel="Accuracy", ylim=(-0.03, 1.04))
    keys = [key("model", color=BLUE), key("exact predictor", color=RED)]
    figure.legend(handles=keys, loc="outside upper center", ncols=2)

    largest, unmoved = (max(row[f"{own}largest_spread"] for row in rows) for own in ("", "exact_"))
    claim = effects_claim(
        "order",
        "Reordering the same examples moves accuracy by 10 to 40 points.",
        [Effect.gain("The median spread", [row["median_spread"] for row in rows], above=_LEAST)],
        method="A set's spread is its best order's accuracy less its worst's.",
        lead=f"The largest spread is {100 * largest:.1f} points, and the exact predictor's "
        f"{100 * unmoved:.1f} on the sets drawn.",
    )
    caption = (
        f"Each mark is the accuracy of one order of {_EXAMPLES} examples of {_LENGTH} tokens. A "
        "set has one concept and one start property, and all its orders meet the same test inputs. "
        f"These are the first {_DRAWN} of {_SETS} sets."
    )
    return Outcome([claim], figure, caption, rows, departures(runs))


def _measure(trainer: Trainer) -> tuple[np.ndarray, np.ndarray]:
    """Sets × orders, for the model, and on the drawn sets for the exact predictor."""
    task, config = trainer.task, trainer.config
    assert isinstance(task, HMMTask)
    if (needed := prompt_length(_EXAMPLES, _LENGTH)) > task.config.window:
        raise UserError(f"This study's prompts have {needed} tokens. Raise task.window to that.")

    def exact(text: Tensor) -> Tensor:
        return task.filter(text).predict().log_probs

    size, sets = max(1, config.readings.prompts // _QUERIES), []
    for generator in (stream(config.seed, "order", index) for index in range(_SETS)):
        concept = task.mixture.draw_concepts(1, generator).expand(size)
        start = torch.randint(len(task.mixture.prompt_starts), (1,), generator=generator)
        sets.append(
            draw_prompts(
                task.mixture, size, _EXAMPLES, _LENGTH, generator, concept, start.expand(size)
            )
        )
    ours = [accuracy_by_order(answerer(trainer), own, task.delimiter) for own in sets]
    theirs = [accuracy_by_order(exact, own, task.delimiter) for own in sets[:_DRAWN]]
    return np.array(ours), np.array(theirs)
