"""The study `ginc-order`: four examples in each of their 24 orders, before the same test inputs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.errors import UserError
from iclscope.report.style import BLUE, RED, WIDTH, key
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudyRow, StudySpec
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.answers import (
    NextTokenScores,
    accuracy,
    exact_predictor,
    hmm_task,
    model_predictor,
)
from iclscope.studies.ginc.design import train_transformers
from iclscope.studies.training import departures, reopen_run
from iclscope.tasks.hmm.config import prompt_length
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.tasks.hmm.prompting import FewShot, draw_prompts
from iclscope.tasks.hmm.task import HMMTask
from iclscope.training.trainer import Trainer

_SETS = 30  # The paper has ten sets of examples, whose median is noisier.
_PLOTTED_SETS = 10
_EXAMPLES = 4
_EXAMPLE_LENGTH = 10
LEAST_SPREAD = 0.10  # The low end of the paper's range.


class OrderRow(StudyRow):
    """One seed's spreads. A set's spread is its best order's accuracy less its worst's."""

    seed: int
    median_spread: float
    largest_spread: float
    exact_largest_spread: float


@dataclass(frozen=True)
class _Reordered:
    """One run's accuracies, as sets × orders. The exact predictor's are for the plotted sets."""

    seed: int
    model: np.ndarray
    exact: np.ndarray

    def row(self) -> OrderRow:
        return OrderRow(
            seed=self.seed,
            median_spread=_median_spread(self.model),
            largest_spread=float(np.ptp(self.model, axis=1).max()),
            exact_largest_spread=float(np.ptp(self.exact, axis=1).max()),
        )


def run(spec: StudySpec) -> Outcome:
    """How much does the order of the examples matter?"""
    folders = train_transformers(spec)
    measured = []
    for folder in folders:
        spec.say(f"Reordering the examples for {folder.path.name}.")
        measured.append(_measure(reopen_run(spec, folder)))
    rows = [own.row() for own in measured]
    largest = max(row["largest_spread"] for row in rows)
    exact_largest = max(row["exact_largest_spread"] for row in rows)
    medians = [row["median_spread"] for row in rows]
    claim = effects_claim(
        "order",
        "Reordering the same examples moves accuracy by 10 to 40 points.",
        [Effect.gain("The median spread", medians, above=LEAST_SPREAD)],
        method="A set's spread is its best order's accuracy less its worst's.",
        lead=f"The largest spread is {100 * largest:.1f} points, and the exact predictor's "
        f"{100 * exact_largest:.1f} on the sets drawn.",
    )
    caption = (
        f"Each mark is the accuracy of one order of {_EXAMPLES} examples of {_EXAMPLE_LENGTH} "
        "tokens. A set has one concept and one start property, and all its orders meet the same "
        f"test inputs. These are the first {_PLOTTED_SETS} of {_SETS} sets."
    )
    return Outcome([claim], _draw(measured), caption, rows, departures([folders[0].read()]))


def accuracy_by_order(predict: NextTokenScores, prompts: FewShot, delimiter: int) -> list[float]:
    """The accuracy when all prompts have the first one's examples, for each order of them."""
    accuracies = []
    for order in itertools.permutations(range(prompts.examples.shape[1])):
        examples = prompts.examples[:1, order].expand_as(prompts.examples)
        accuracies.append(accuracy(predict, replace(prompts, examples=examples), delimiter))
    return accuracies


def median_spread(trainer: Trainer, sets: int, tests: int) -> float:
    """The median over sets of examples of a model's best order's accuracy less its worst's."""
    task = hmm_task(trainer)
    drawn = _draw_sets(task, sets, tests)
    return _median_spread(_accuracies(model_predictor(trainer), task, drawn))


def _median_spread(accuracies: Float[np.ndarray, "sets orders"]) -> float:
    return float(np.median(np.ptp(accuracies, axis=1)))


def _measure(trainer: Trainer) -> _Reordered:
    task = hmm_task(trainer)
    sets = _draw_sets(task, _SETS, tests=max(1, trainer.config.readings.prompts // 2))
    of_model = _accuracies(model_predictor(trainer), task, sets)
    of_exact = _accuracies(exact_predictor(task), task, sets[:_PLOTTED_SETS])
    return _Reordered(task.seed, of_model, of_exact)


def _accuracies(predict: NextTokenScores, task: HMMTask, sets: Sequence[FewShot]) -> np.ndarray:
    """The accuracy as sets × orders."""
    return np.array([accuracy_by_order(predict, own, task.delimiter) for own in sets])


def _draw_sets(task: HMMTask, sets: int, tests: int) -> list[FewShot]:
    needed = prompt_length(_EXAMPLES, _EXAMPLE_LENGTH)
    if needed > task.config.window:
        raise UserError(f"This study's prompts have {needed} tokens. Raise task.window to that.")
    generators = [stream(task.seed, "order", index) for index in range(sets)]
    return [_draw_set(task.mixture, tests, generator) for generator in generators]


def _draw_set(mixture: Mixture, tests: int, generator: torch.Generator) -> FewShot:
    """Prompts that share one concept and one start property."""
    concept = mixture.draw_concepts(1, generator).expand(tests)
    start = torch.randint(len(mixture.prompt_starts), (1,), generator=generator).expand(tests)
    return draw_prompts(mixture, tests, _EXAMPLES, _EXAMPLE_LENGTH, generator, concept, start)


def _draw(measured: Sequence[_Reordered]) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.0))
    panels = figure.subplots(1, len(measured), sharey=True, squeeze=False)[0]
    for panel, own in zip(panels, measured, strict=True):
        _mark_orders(panel, own.model[:_PLOTTED_SETS], -0.17, BLUE)
        _mark_orders(panel, own.exact, 0.17, RED)
        panel.set(title=f"Seed {own.seed}", xticks=[1, 5, 10])
    figure.supxlabel("Set of examples", fontsize="medium")
    panels[0].set(ylabel="Accuracy", ylim=(-0.03, 1.04))
    keys = [key("model", color=BLUE), key("exact predictor", color=RED)]
    figure.legend(handles=keys, loc="outside upper center", ncols=2)
    return figure


def _mark_orders(panel: Axes, accuracies: np.ndarray, shift: float, colour: str) -> None:
    x = np.arange(1, len(accuracies) + 1) + shift
    panel.vlines(x, accuracies.min(1), accuracies.max(1), color=colour, linewidth=0.8)
    panel.plot(x, accuracies, "_", color=colour, markersize=3.5)
