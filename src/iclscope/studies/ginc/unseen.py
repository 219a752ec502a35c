"""The study `ginc-unseen`: prompts from concepts that pretraining never saw, and from none."""

from collections.abc import Sequence
from typing import NotRequired

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.evaluation.records import ProbeRow, number_of
from iclscope.report.grid import examples_axis
from iclscope.report.style import BLUE, GREEN, RED, WIDTH
from iclscope.runs.results import Results
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudyRow, StudySpec
from iclscope.studies.curves import BANDS, curve, reference_curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.accuracy import gain_on_seen_concepts
from iclscope.studies.ginc.answers import gain_from_examples, hmm_task, model_predictor
from iclscope.studies.ginc.design import (
    NEGLIGIBLE_GAIN,
    train_transformers,
    unless_nothing_is_learned,
)
from iclscope.studies.training import departures, reopen_run
from iclscope.training.trainer import Trainer

SPLIT_TITLES = {
    "id_val": "Seen concepts",
    "ood_val": "Unseen concepts",
    "patternless": "Random properties",
}
NOT_LEARNED = {
    "ood_val": ("unseen concepts", "Prompts from new concepts of the same family are not learned."),
    "patternless": ("random properties", "Prompts of uniformly random properties are not learned."),
}
# The noise of one evaluation is larger than a negligible gain, so the gain gets more prompts.
_PROMPT_MULTIPLE = 16
_METHOD = (
    f"Each seed's gain is measured on {_PROMPT_MULTIPLE} times as many prompts as are plotted."
)


class SplitRow(StudyRow):
    """The accuracy of the model, and of each exact predictor that the split has, over seeds."""

    split: str
    examples: int
    accuracy: float
    memorising: NotRequired[float]
    generalising: NotRequired[float]


def run(spec: StudySpec) -> Outcome:
    """Are concepts that pretraining never saw learned?"""
    folders = train_transformers(spec)
    runs = [folder.read() for folder in folders]
    most_examples = int(runs[0].probes["context"]["rows"][-1]["value"])
    length = runs[0].setting("task.example_length", int)
    spec.say("Probing the other splits.")
    probed = []
    gains = []
    for folder, run in zip(folders, runs, strict=True):
        trainer = reopen_run(spec, folder)
        probed.append(_probe_each_split(trainer, run))
        gains.append({split: _gain(trainer, split, most_examples) for split in NOT_LEARNED})

    claims = []
    measure = f"From no example to {most_examples}, at k = {length}"
    for split, (name, paper) in NOT_LEARNED.items():
        effect = Effect.gain(measure, [own[split] for own in gains], below=NEGLIGIBLE_GAIN)
        claim = effects_claim(name, paper, [effect], _METHOD)
        claims.append(unless_nothing_is_learned(claim, [gain_on_seen_concepts(runs)]))

    figure = Figure(figsize=(WIDTH, 3.2))
    panels = figure.subplots(1, len(SPLIT_TITLES), sharey=True)
    rows = []
    for panel, split in zip(panels, SPLIT_TITLES, strict=True):
        rows += _draw_split(panel, split, [own[split] for own in probed])
    panels[0].set_ylabel("Accuracy")
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    caption = (
        f"Accuracy on prompts with examples of {length} tokens. The paper's released code tests "
        f"random properties only; the middle panel is ours. {BANDS}"
    )
    return Outcome(claims, figure, caption, rows, departures(runs))


def _probe_each_split(trainer: Trainer, run: Results) -> dict[str, list[ProbeRow]]:
    """The rows of the context probe, by split. The run has stored those of one split."""
    stored = run.probes["context"]
    rows = {stored["split"]: stored["rows"]}
    with trainer.in_use():
        for split in SPLIT_TITLES:
            if split not in rows:
                rows[split] = trainer.probe("context", split=split)["rows"]
    return rows


def _gain(trainer: Trainer, split: str, examples: int) -> float:
    """The accuracy that so many examples add, on one split."""
    task = hmm_task(trainer)
    count = _PROMPT_MULTIPLE * trainer.config.readings.prompts
    generator = stream(trainer.config.seed, "gain", split)
    prompts = task.prompts(split, count, examples, task.config.example_length, generator)
    return gain_from_examples(model_predictor(trainer), prompts, task.delimiter)


def _draw_split(panel: Axes, split: str, seeds: Sequence[Sequence[ProbeRow]]) -> list[SplitRow]:
    """Draw each seed's probe of one split, and return the numbers drawn."""
    examples = [int(row["value"]) for row in seeds[0]]

    def draw_exact(name: str, colour: str, label: str) -> list[float]:
        by_seed = []
        for rows in seeds:
            by_seed.append([number_of(row["references"][name], "accuracy") for row in rows])
        return reference_curve(panel, examples, by_seed, colour, f"exact, over {label}")

    accuracies = [[number_of(row, "accuracy") for row in rows] for rows in seeds]
    means = curve(panel, examples, accuracies, BLUE, label="model")
    drawn = [
        SplitRow(split=split, examples=count, accuracy=mean)
        for count, mean in zip(examples, means, strict=True)
    ]
    references = seeds[0][0]["references"]
    if "memorising" in references:
        for row, mean in zip(drawn, draw_exact("memorising", RED, "seen concepts"), strict=True):
            row["memorising"] = mean
    if "generalising" in references:
        means = draw_exact("generalising", GREEN, "256 other concepts")
        for row, mean in zip(drawn, means, strict=True):
            row["generalising"] = mean
    examples_axis(panel, examples)
    panel.set(title=SPLIT_TITLES[split], ylim=(-0.03, 1.04))
    return drawn
