"""Which runs the study trains. What each becomes is then judged by labels, not by its name."""

from dataclasses import dataclass
from pathlib import Path

from iclscope.errors import UserError
from iclscope.studies.base import Request
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import plan
from iclscope.sweeps.placement import Placement
from iclscope.training.config import RunConfig

TUNING_SEEDS = (0, 1, 2, 3)
SCORING_SEEDS = (8, 9, 10, 11)  # Seeds 4 to 7 had a part in choosing `signals.Thresholds.clear`.
INTERVALS = 16  # Between the readings of a run.

# For each family: its recipe, what its runs share, and each variant's steps and settings.
FAMILIES: dict[str, tuple[str, str, dict[str, tuple[int, str]]]] = {
    "modular": (
        "grok-short",
        "task.p=7 task.examples=16 model.width=48 model.heads=6 train.batch_size=32",
        {
            "many tasks": (2000, "task.tasks=36"),
            "few tasks": (480, "task.tasks=6"),
            "random labels": (320, "task.tasks=36 task.noise=1"),
            "stuck, overconfident": (
                64,
                "task.tasks=36 model.init_std=1 muon.lr=1e-5 adamw.lr=1e-5",
            ),
        },
    ),
    "hmm": (
        "ginc",
        "task.vocabulary=24 task.entities=4 task.properties=6 task.concepts=3 task.window=48 "
        "task.examples=2 model.width=48 train.batch_size=12",
        {
            "many documents": (400, "task.documents=400 task.document_length=256"),
            "few documents": (400, "task.documents=8 task.document_length=64"),
            "random tokens": (
                160,
                "task.documents=400 task.document_length=256 task.pretraining=random",
            ),
        },
    ),
    "regression": (
        "regression",
        "task.dim=4 task.examples=8 task.noise_variance=0.125 model.layers=2 model.width=32",
        {
            "many tasks": (800, "task.tasks=4096"),
            "few tasks": (480, "task.tasks=4"),
            "too much decay": (208, "task.tasks=4096 muon.weight_decay=100 adamw.weight_decay=30"),
        },
    ),
}


@dataclass(frozen=True)
class Trial:
    family: str
    variant: str
    config: RunConfig
    folder: Path


def trials(request: Request) -> list[Trial]:
    """The tuning runs, and then the runs that are scored."""
    if request.scale != "laptop":
        raise UserError("No paper is behind this study, so it has one size. Leave --scale out.")
    if request.dry_run or request.placement != Placement():
        raise UserError(
            "This study keeps every checkpoint, so it trains its runs in turn, in this process. "
            "Leave out --dry-run and the flags that place runs."
        )
    scoring = chosen_seeds(request, SCORING_SEEDS)
    if shared := set(scoring) & set(TUNING_SEEDS):
        raise UserError(
            f"Seed {min(shared)} sets the thresholds, so it cannot also score them. "
            f"Give --seeds above {max(TUNING_SEEDS)}."
        )
    found = []
    for family, (recipe, common, variants) in FAMILIES.items():
        settings = {
            name: [
                *f"{common} {own}".split(),
                f"train.steps={steps}",
                f"readings.every={steps // INTERVALS}",
            ]
            for name, (steps, own) in variants.items()
        }
        for name, runs in plan(request, recipe, settings, [*TUNING_SEEDS, *scoring]).items():
            found += [
                Trial(family, name, config, request.folder / "runs" / path.name)
                for config, path in runs
            ]
    return sorted(found, key=lambda trial: trial.config.seed)
