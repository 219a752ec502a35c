"""Depth at equal validation loss.

Models of different depths end at different losses, so each is taken at the point in its training
where it first reaches the worst of those final losses.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from iclscope.report.style import PALETTE, WIDTH, key
from iclscope.runs.folder import Results
from iclscope.studies.base import Outcome, StudySpec
from iclscope.studies.effects import Effect, effects_claim
from iclscope.studies.ginc.design import FEWER_SEEDS, TRANSFORMER, Variants, results
from iclscope.studies.training import departures

VARIANTS: dict[str, Variants] = {
    scale: {f"{depth} layers": (TRANSFORMER, f"model.layers={depth}") for depth in depths}
    for scale, depths in {"laptop": (2, 4), "paper": (4, 12, 16)}.items()
}
_CAPTION = (
    "Accuracy on prompts from seen concepts against the loss on new documents, at each reading "
    "after the first. Training moves to the right. The rings are at the matched loss."
)


def accuracy_at(losses: Sequence[float], accuracies: Sequence[float], level: float) -> float:
    """Interpolated between the readings on either side of the first at or below `level`."""
    after = next(index for index, loss in enumerate(losses) if loss <= level)
    pair = [after, max(after - 1, 0)]
    return float(np.interp(level, np.take(losses, pair), np.take(accuracies, pair)))


def run(spec: StudySpec) -> Outcome:
    variants = results(spec, VARIANTS[spec.scale], FEWER_SEEDS)
    seeds = list(zip(*variants.values(), strict=True))
    figure, rows = Figure(figsize=(WIDTH, 3.0)), []
    panels = figure.subplots(1, len(seeds), sharey=True, squeeze=False)[0]
    for panel, runs in zip(panels, seeds, strict=True):
        level, seed = max(_path(run)[0][-1] for run in runs), int(runs[0].config["seed"])
        for name, run, colour in zip(variants, runs, PALETTE, strict=False):
            losses, accuracies = _path(run)
            matched = accuracy_at(losses, accuracies, level)
            panel.plot(losses[1:], accuracies[1:], color=colour, marker="o", markersize=2)
            panel.plot(level, matched, color=colour, marker="o", markersize=8, fillstyle="none")
            final = {"final_loss": losses[-1], "final_accuracy": accuracies[-1]}
            rows.append({"seed": seed, "model": name, "loss": level, "accuracy": matched, **final})
        panel.invert_xaxis()
        panel.set(title=f"Seed {seed}", xlabel="Validation loss")
    panels[0].set_ylabel("Accuracy")
    keys = [key(name, color=colour) for name, colour in zip(variants, PALETTE, strict=False)]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys))

    table = np.reshape([row["accuracy"] for row in rows], (len(seeds), -1))
    names, task = list(variants), seeds[0][0].config["task"]
    claim = effects_claim(
        "depth",
        "A deeper transformer does better at the same validation loss.",
        [
            Effect.gain(
                f"From {names[0]} to {names[-1]} at matched loss, with k = "
                f"{task['example_length']} and n = {task['examples']}",
                table[:, -1] - table[:, 0],
                above=0,
            )
        ],
    )
    notes = [*departures(seeds[0], ["model.layers"]), "losses are matched in mid-training"]
    if spec.scale == "laptop":
        notes.insert(0, f"{' and '.join(names)}, not 4 to 16")
    return Outcome([claim], figure, _CAPTION, rows, notes)


def _path(run: Results) -> tuple[list[float], list[float]]:
    return run.series("train", "sequence_loss"), run.series("id_val", "accuracy")
