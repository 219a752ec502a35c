"""The four studies that plot accuracy against n, the number of examples, for each length k.

They are `ginc-accuracy`, `ginc-random`, `ginc-lstm` and `ginc-vocabulary`.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.evaluation.records import ProbeRow, number_of
from iclscope.report.grid import (
    by_length,
    examples_axis,
    grid_legend,
    rise_with_examples,
    rise_with_length,
    shared_examples,
)
from iclscope.report.style import PALETTE, WIDTH
from iclscope.runs.folder import RunFolder
from iclscope.runs.results import Results
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudyRow, StudySpec
from iclscope.studies.curves import BANDS, curve, reference_curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.answers import accuracy, hmm_task, model_predictor
from iclscope.studies.ginc.design import (
    NEGLIGIBLE_GAIN,
    TRANSFORMER,
    train_transformers,
    train_variants,
    unless_nothing_is_learned,
)
from iclscope.studies.training import departures, read_all, reopen_run

_CAPTION = (
    "Accuracy on prompts of n examples of k tokens from seen concepts. The exact predictor is that "
    f"of the pretraining data. A line ends where its prompts outgrow the model's window. {BANDS}"
)
_GAIN_FROM_EXAMPLES = "From no example to the most that fit, averaged over k"
_VOCABULARIES = (50, 100, 150)
# The vocabulary's effect is as small as the noise of one evaluation, so it gets more prompts.
_PROMPT_MULTIPLE = 8


class AccuracyRow(StudyRow):
    """The accuracy of a model, and of the exact predictor, as means over seeds."""

    model: str
    length: int
    examples: int
    accuracy: float
    exact: float


def more_and_longer_examples(spec: StudySpec) -> Outcome:
    """Do more and longer examples raise accuracy?"""
    runs = [folder.read() for folder in train_transformers(spec)]
    grids = [_grid(run) for run in runs]
    first = grids[0]
    lengths = f"From k = {first[0]['length']} to {first[-1]['length']}"
    from_length = [rise_with_length(grid).gain for grid in grids]
    claims = [
        effects_claim(
            "more examples",
            "Accuracy rises with the number of examples.",
            [gain_on_seen_concepts(runs)],
        ),
        effects_claim(
            "longer examples",
            "Accuracy rises with the length of the examples.",
            [Effect.gain(f"{lengths}, at n = {shared_examples(first)}", from_length, above=0)],
        ),
    ]
    figure, rows = _draw({"transformer": runs})
    return Outcome(claims, figure, _CAPTION, rows, departures(runs))


def gain_on_seen_concepts(runs: Sequence[Results]) -> Effect:
    """What examples add to each run's accuracy, which is claimed to be above zero."""
    gains = [rise_with_examples(_grid(run)).gain for run in runs]
    return Effect.gain(_GAIN_FROM_EXAMPLES, gains, above=0)


def random_transitions(spec: StudySpec) -> Outcome:
    """Does pretraining on random tokens, which have every transition and no concept, teach?"""
    variants = {
        "pretrained on concepts": [],
        "pretrained on random tokens": ["task.pretraining=random"],
    }
    runs = read_all(train_variants(spec, variants))
    on_concepts, on_random_tokens = runs.values()
    gains = [rise_with_examples(_grid(run)).gain for run in on_random_tokens]
    claim = effects_claim(
        "random transitions",
        "Pretraining on random transitions gives flat curves.",
        [Effect.gain(_GAIN_FROM_EXAMPLES, gains, below=NEGLIGIBLE_GAIN)],
    )
    claim = unless_nothing_is_learned(claim, [gain_on_seen_concepts(on_concepts)])
    figure, rows = _draw(runs)
    return Outcome([claim], figure, _CAPTION, rows, departures(on_concepts))


def lstm(spec: StudySpec) -> Outcome:
    """Does an LSTM beat a transformer, on the same documents and prompts?"""
    depth = ["model.layers=12"] if spec.scale == "paper" else []
    variants = {"transformer": [TRANSFORMER, *depth], "LSTM": ["model.kind=lstm"]}
    runs = read_all(train_variants(spec, variants))
    cell = _in_words(_grid(runs["transformer"][0])[-1])
    of_transformer = [number_of(_grid(run)[-1], "accuracy") for run in runs["transformer"]]
    of_lstm = [number_of(_grid(run)[-1], "accuracy") for run in runs["LSTM"]]
    means = f"At {cell}, {np.mean(of_lstm):.1%} against {np.mean(of_transformer):.1%}"
    claim = effects_claim(
        "lstm",
        "An LSTM does better than a transformer with more weights.",
        [Effect.gain(means, np.subtract(of_lstm, of_transformer), above=0)],
    )
    titled = {f"{name}, {own[0].setup['weights']:,} weights": own for name, own in runs.items()}
    figure, rows = _draw(titled)
    return Outcome([claim], figure, _CAPTION, rows, departures(runs["transformer"]))


def vocabulary(spec: StudySpec) -> Outcome:
    """Is a larger vocabulary easier? A seed keeps its concepts across the sizes."""
    variants = {f"{size} tokens": [f"task.vocabulary={size}"] for size in _VOCABULARIES}
    folders = train_variants(spec, variants)
    runs = read_all(folders)
    smallest, *_, largest = variants
    cell = _grid(runs[smallest][0])[-1]
    spec.say(f"Measuring each model at {_in_words(cell)}.")
    accuracies = {}
    for name, own in folders.items():
        accuracies[name] = [_remeasured_accuracy(spec, folder, cell) for folder in own]
    means = ", ".join(f"{np.mean(own):.1%} with {name}" for name, own in accuracies.items())
    effect = Effect.gain(
        f"At {_in_words(cell)}, {means}. From the smallest to the largest",
        np.subtract(accuracies[largest], accuracies[smallest]),
        above=0,
    )
    claim = effects_claim(
        "vocabulary",
        "A larger vocabulary gives higher accuracy.",
        [effect],
        method=f"Each accuracy is measured on {_PROMPT_MULTIPLE} times as many prompts as are "
        "plotted.",
    )
    figure, rows = _draw(runs)
    return Outcome([claim], figure, _CAPTION, rows, departures(runs[smallest]))


def _grid(run: Results) -> list[ProbeRow]:
    """A row for each k and n. The last has the longest examples, and the most of them."""
    return run.probes["grid"]["rows"]


def _in_words(cell: ProbeRow) -> str:
    return f"k = {cell['length']} and n = {cell['value']}"


def _remeasured_accuracy(spec: StudySpec, folder: RunFolder, cell: ProbeRow) -> float:
    """A run's accuracy at one cell of the grid, on more prompts than its probe had."""
    trainer = reopen_run(spec, folder)
    task = hmm_task(trainer)
    count = _PROMPT_MULTIPLE * trainer.config.readings.prompts
    generator = stream(trainer.config.seed, "vocabulary")
    prompts = task.prompts("id_val", count, int(cell["value"]), cell["length"], generator)
    return accuracy(model_predictor(trainer), prompts, task.delimiter)


def _draw(variants: Mapping[str, Sequence[Results]]) -> tuple[Figure, list[AccuracyRow]]:
    """A panel for each variant, and the numbers drawn."""
    figure = Figure(figsize=(WIDTH, 3.4))
    panels = figure.subplots(1, len(variants), sharey=True, squeeze=False)[0]
    rows = []
    for panel, (name, runs) in zip(panels, variants.items(), strict=True):
        grids = [by_length(_grid(run)) for run in runs]
        for length, colour in zip(grids[0], PALETTE, strict=False):
            rows += _draw_length(panel, name, [grid[length] for grid in grids], colour)
        examples_axis(panel, [row["value"] for row in _grid(runs[0])])
        panel.set(title=name, ylim=(-0.03, 1.04))
    panels[0].set_ylabel("Accuracy")
    grid_legend(figure, grids[0])
    return figure, rows


def _draw_length(
    panel: Axes, name: str, seeds: Sequence[Sequence[ProbeRow]], colour: str
) -> list[AccuracyRow]:
    """Draw each seed's rows for one length of example, and return the numbers drawn."""
    length = seeds[0][0]["length"]
    examples = [int(row["value"]) for row in seeds[0]]
    of_model = []
    of_exact = []
    for rows in seeds:
        of_model.append([number_of(row, "accuracy") for row in rows])
        of_exact.append([number_of(row["references"]["memorising"], "accuracy") for row in rows])
    model_means = curve(panel, examples, of_model, colour)
    exact_means = reference_curve(panel, examples, of_exact, colour)
    return [
        AccuracyRow(model=name, length=length, examples=count, accuracy=mean, exact=exact)
        for count, mean, exact in zip(examples, model_means, exact_means, strict=True)
    ]
