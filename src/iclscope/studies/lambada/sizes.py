"""The study `lambada-size`: ladders for the two claims that new examples beat repeated ones.

A seed draws its own examples and test passages, and every model gets the same. The paper's gaps in
accuracy are a point or two, so each is also measured in the log-probability of the last word.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from iclscope.errors import UserError
from iclscope.llm.models import check_models
from iclscope.progress import ProgressDisplay, Tally
from iclscope.report.style import WIDTH
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect
from iclscope.studies.ladder import FEWEST_RUNGS, LADDER_MARKS, Ladder
from iclscope.studies.lambada.answers import Answers, ask_draws, opened
from iclscope.studies.lambada.design import (
    COMPARISONS,
    FIVE_TWICE,
    GPT3_ACCURACY,
    TESTS_PER_DRAW,
    Comparison,
    ExampleDraw,
    draw_by_seed,
    read_passages,
)
from iclscope.studies.seeds import chosen_seeds

_MODELS = "distilgpt2,gpt2,gpt2-medium"
_COMPARISONS = [own for own in COMPARISONS if own.worse == FIVE_TWICE]
_CONDITIONS = [FIVE_TWICE, *(own.better for own in _COMPARISONS)]
_CAPTION = (
    "What new examples gain over five short ones that are shown twice, in accuracy on a passage's "
    f"last word and in its log-probability. {LADDER_MARKS}"
)


class Scored(NamedTuple):
    """A model's size, and for each condition its answers on each seed."""

    name: str
    weights: int
    answers: Mapping[str, Sequence[Answers]]

    def gaps(self, comparison: Comparison, column: str) -> list[float]:
        """On each seed, the mean of a column in the better condition less that in the worse."""
        pairs = zip(self.answers[comparison.better], self.answers[comparison.worse], strict=True)
        return [getattr(a, column).mean() - getattr(b, column).mean() for a, b in pairs]


def run(spec: StudySpec) -> Outcome:
    """In a larger language model, do new examples come to beat repeated ones?"""
    names = spec.flags.models(_MODELS)
    if len(names) < FEWEST_RUNGS:
        raise UserError(
            f"A ladder needs {FEWEST_RUNGS} different models. Name them like --model {_MODELS}."
        )
    tests = TESTS_PER_DRAW if spec.flags.limit is None else spec.flags.limit
    if tests < 1:
        raise UserError(f"--limit {tests} leaves a seed no passage. Use at least 1.")
    passages = read_passages(spec.flags.data)
    draws = draw_by_seed(passages, chosen_seeds(spec), tests)
    check_models(names)
    models = sorted(
        (_score(spec, name, passages, draws) for name in names), key=lambda m: m.weights
    )

    grid = [ladders_of(comparison, models) for comparison in _COMPARISONS]
    ladders = [ladder for pair in grid for ladder in pair]
    differences = [
        f"{', '.join(model.name for model in models)} in place of GPT-3",
        f"{len(draws[0].tests):,} test passages a seed",
        "examples set aside from the test file",
        *filter(None, map(_shortened, models)),
    ]
    rows = [row for ladder in ladders for row in ladder.rows()]
    return Outcome([ladder.claim() for ladder in ladders], _draw(grid), _CAPTION, rows, differences)


def ladders_of(comparison: Comparison, models: Sequence[Scored]) -> tuple[Ladder, Ladder]:
    """One claim's ladder in accuracy, and its ladder in log-probability."""
    sizes = {model.name: model.weights for model in models}
    gain = f"The gain of {comparison.better} examples over 5 short ones shown twice"
    in_accuracy = [Effect.gain(gain, own.gaps(comparison, "right"), above=0) for own in models]
    in_nats = [
        Effect(f"{gain}, in nats,", own.gaps(comparison, "log_probs"), above=0) for own in models
    ]
    of_gpt3 = GPT3_ACCURACY[comparison.better] - GPT3_ACCURACY[comparison.worse]
    return (
        Ladder.of(f"{comparison.name}, in accuracy", sizes, in_accuracy, paper=of_gpt3),
        Ladder.of(f"{comparison.name}, in log-probability", sizes, in_nats),
    )


def _score(
    spec: StudySpec, name: str, passages: Sequence[str], draws: Sequence[ExampleDraw]
) -> Scored:
    with opened(spec, name) as model, ProgressDisplay(spec.say) as display:
        spec.say(f"Scoring {name} on {len(draws):,} draws of examples.")
        tally = Tally(len(_CONDITIONS) * sum(len(draw.tests) for draw in draws), display.scored)
        answers = ask_draws(model, passages, draws, _CONDITIONS, tally)
        return Scored(name, model.network.num_parameters(), answers)


def _shortened(model: Scored) -> str | None:
    count = sum(np.count_nonzero(own.dropped) for draws in model.answers.values() for own in draws)
    if not count:
        return None
    return f"{count:,} prompts lost their first examples to the window of {model.name}"


def _draw(grid: Sequence[tuple[Ladder, Ladder]]) -> Figure:
    figure = Figure(figsize=(WIDTH, 5.6))
    columns = figure.subplots(2, len(grid), sharey="row").T
    for panels, ladders, comparison in zip(columns, grid, _COMPARISONS, strict=True):
        for panel, ladder in zip(panels, ladders, strict=True):
            ladder.draw(panel)
        panels[0].set(title=f"{comparison.better} examples", xlabel="")
    columns[0][0].set_ylabel("Gain in accuracy (points)")
    columns[0][1].set_ylabel("Gain in log-probability (nats)")
    return figure
