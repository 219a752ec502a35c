"""Which runs the grokking studies compare, at each scale."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from iclscope.report.style import BLUE, RED
from iclscope.runs.folder import Results
from iclscope.studies.base import StudySpec
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import departures, plan_runs, train_all

Cell = TypeVar("Cell")

RECIPES = {"laptop": "grok-short", "paper": "grok-paper"}
# The settings were tuned, for accuracy alone, on seeds up to 24. The sign test needs six seeds.
SEEDS = {"laptop": range(25, 37), "paper": range(8)}
POSTERIORS = {
    "IVON": ("posterior=ivon",),
    "Laplace": ("posterior=laplace", "train.optimizer=adamw"),
}
COLOURS = {"IVON": BLUE, "Laplace": RED}
METRICS = {"accuracy": "Accuracy", "epistemic": "EU (nats)", "aleatoric": "AU (nats)"}
# The paper's 32 examples, at p = 11. With half this batch, both methods often stall below 0.85.
# They also stall if the rate is high at the start, hence the long warm-up. From the usual small
# weights, a quarter of IVON's seeds learn the answer only up to its sign.
_SIZE = {
    "laptop": (
        *("task.examples=32", "model.positions=none", "train.steps=3600", "train.batch_size=80"),
        *("train.warmup=1400", "train.final_rate=0.1", "ivon.lr=0.1", "ivon.beta1=0.8"),
        *("adamw.lr=0.006", "adamw.weight_decay=0.03", "adamw.beta1=0.8", "adamw.beta2=0.999"),
        *("model.init_std=0.15", "laplace.prompts=64"),
        *("readings.every=150", "readings.prompts=512"),
    ),
    "paper": (),
}


def grid(
    spec: StudySpec, cells: Mapping[Cell, Sequence[str]], size: Sequence[str], seeds: Sequence[int]
) -> dict[tuple[str, Cell], list[Results]]:
    """The runs of each posterior at each cell, a run a seed. The user may override `size`."""
    variants = {
        (name, cell): (*own, *settings)
        for name, own in POSTERIORS.items()
        for cell, settings in cells.items()
    }
    planned = plan_runs(spec, RECIPES[spec.scale], variants, chosen_seeds(spec, seeds), size)
    folders = train_all(spec, planned, reports=spec.scale == "paper")
    return {key: [folder.read() for folder in own] for key, own in folders.items()}


def main_runs(spec: StudySpec) -> dict[str, list[Results]]:
    """The runs that the trajectory, context and noise studies share."""
    runs = grid(spec, {None: ()}, _SIZE[spec.scale], SEEDS[spec.scale])
    return {name: own for (name, _), own in runs.items()}


def notes(runs: Sequence[Results], *varied: str) -> list[str]:
    """The departures, less the optimiser's settings, which the paper does not give."""
    found = departures(runs, varied)
    return [note for note in found if not note.startswith(("adamw.", "train.warmup"))]
