"""Prompts from concepts that pretraining never saw, and from no concept at all."""

from matplotlib.figure import Figure

from iclscope.report.grid import examples_axis
from iclscope.report.style import BLUE, DASHED, GREEN, RED, WIDTH
from iclscope.runs.folder import Results
from iclscope.runs.formats import Row
from iclscope.seeds import stream
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.answers import answerer, gain_from_examples
from iclscope.studies.ginc.design import FLAT, finished
from iclscope.studies.training import departures, reopen_run
from iclscope.tasks.hmm.task import HMMTask
from iclscope.training.trainer import Trainer

_TITLES = {
    "id_val": "Seen concepts",
    "ood_val": "Unseen concepts",
    "patternless": "Random properties",
}
_CLAIMS = {
    "patternless": ("random properties", "Prompts of uniformly random properties are not learned."),
    "ood_val": ("unseen concepts", "Prompts from new concepts of the same family are not learned."),
}
_MORE = 16  # Times a reading's prompts, whose own noise is larger than FLAT.
_METHOD = f"Each seed's gain is measured on {_MORE} times as many prompts as are plotted."
_EXACT = {"memorising": ("seen concepts", RED), "generalising": ("256 other concepts", GREEN)}


def run(spec: StudySpec) -> Outcome:
    (folders,) = finished(spec).values()
    runs = [folder.read() for folder in folders]
    spec.say("Probing the other splits.")
    probed, gains = [], []
    for folder, run in zip(folders, runs, strict=True):
        trainer = reopen_run(spec, folder)
        probed.append(_by_split(trainer, run))
        gains.append(_gains(trainer, run.probes["context"]["rows"][-1]["value"]))
    length = runs[0].config["task"]["example_length"]
    figure, rows, claims = Figure(figsize=(WIDTH, 3.2)), [], []
    panels = figure.subplots(1, len(_TITLES), sharey=True)
    for panel, (split, title) in zip(panels, _TITLES.items(), strict=True):
        sweeps = [own[split] for own in probed]
        n = [row["value"] for row in sweeps[0]]
        accuracies = [[row["accuracy"] for row in sweep] for sweep in sweeps]
        lines = {"accuracy": curve(panel, n, accuracies, BLUE, label="model")}
        for name in sweeps[0][0]["references"]:
            exact = [[row["references"][name]["accuracy"] for row in sweep] for sweep in sweeps]
            label, colour = f"exact, over {_EXACT[name][0]}", _EXACT[name][1]
            lines[name] = curve(panel, n, exact, colour, band=False, label=label, **DASHED)
        rows += [
            {"split": split, "examples": x, **{name: line[i] for name, line in lines.items()}}
            for i, x in enumerate(n)
        ]
        if split in _CLAIMS:
            measure = f"From no example to {n[-1]}, at k = {length}"
            effect = Effect.gain(measure, [own[split] for own in gains], below=FLAT)
            claims.append(effects_claim(*_CLAIMS[split], [effect], _METHOD))
        examples_axis(panel, n)
        panel.set(title=title, ylim=(-0.03, 1.04))
    panels[0].set_ylabel("Accuracy")
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    caption = (
        f"Accuracy on prompts with examples of {length} tokens. The release tests random "
        f"properties only; the middle panel is ours. {BANDS}"
    )
    return Outcome(claims, figure, caption, rows, departures(runs))


def _by_split(trainer: Trainer, run: Results) -> dict[str, list[Row]]:
    """The context probe on each split. The run has stored one of them."""
    stored = run.probes["context"]
    with trainer.in_use():
        others = (split for split in _TITLES if split != stored["split"])
        probes = [stored, *(trainer.probe("context", split=split) for split in others)]
    return {probe["split"]: probe["rows"] for probe in probes}


def _gains(trainer: Trainer, examples: int) -> dict[str, float]:
    task, config, gains = trainer.task, trainer.config, {}
    assert isinstance(task, HMMTask)
    size, length = _MORE * config.readings.prompts, task.config.example_length
    for split in _CLAIMS:
        prompts = task.prompts(split, size, examples, length, stream(config.seed, "gain", split))
        gains[split] = gain_from_examples(answerer(trainer), prompts, task.delimiter)
    return gains
