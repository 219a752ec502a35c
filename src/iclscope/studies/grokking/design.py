"""Which runs the grokking studies compare, at each scale."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from iclscope.report.style import BLUE, RED
from iclscope.runs.folder import Results
from iclscope.studies.base import Request
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import departures, plan, train_all

Cell = TypeVar("Cell")

RECIPES = {"laptop": "grok-short", "paper": "grok-paper"}
SEEDS = {"laptop": (4, 5, 6, 7), "paper": (0, 1, 2, 3)}  # The settings were tuned on seeds 0 to 3.
POSTERIORS = {
    "IVON": ("posterior=ivon",),
    "Laplace": ("posterior=laplace", "train.optimizer=adamw"),
}
COLOURS = {"IVON": BLUE, "Laplace": RED}
METRICS = {"accuracy": "Accuracy", "epistemic": "EU (nats)", "aleatoric": "AU (nats)"}
# A size at which both AdamW and IVON generalise, in about half a minute.
_SIZE = {
    "laptop": (
        *("task.p=7", "task.tasks=36", "task.examples=28", "model.width=48", "model.heads=6"),
        *("train.steps=2000", "train.batch_size=20", "adamw.lr=0.008", "adamw.weight_decay=0.3"),
        *("ivon.ess=5e6", "laplace.prompts=64", "readings.every=100", "readings.prompts=512"),
    ),
    "paper": (),
}


def grid(
    request: Request, cells: Mapping[Cell, Sequence[str]], sized: Sequence[str] = ()
) -> dict[tuple[str, Cell], list[Results]]:
    """The runs of each posterior at each cell, a run a seed. The user may override `sized`."""
    variants = {
        (name, cell): (*own, *settings)
        for name, own in POSTERIORS.items()
        for cell, settings in cells.items()
    }
    seeds, base = chosen_seeds(request, SEEDS[request.scale]), (*_SIZE[request.scale], *sized)
    planned = plan(request, RECIPES[request.scale], variants, seeds, base)
    folders = train_all(request, planned, reports=request.scale == "paper")
    return {key: [folder.read() for folder in own] for key, own in folders.items()}


def main_runs(request: Request) -> dict[str, list[Results]]:
    """The runs that the trajectory, context and noise studies share."""
    return {name: runs for (name, _), runs in grid(request, {None: ()}).items()}


def notes(runs: Sequence[Results], *varied: str) -> list[str]:
    """The departures, less the optimiser's settings, which the paper does not give."""
    found = departures(runs, varied)
    return [note for note in found if not note.startswith(("adamw.", "train.warmup"))]
