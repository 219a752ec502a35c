"""Which runs the regression studies compare, at each scale."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from iclscope.runs.folder import Results
from iclscope.studies.base import StudySpec
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import departures, plan_runs, train_all

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Design:
    """`budgets` are amounts of data: a base, and more of it by batch size and by steps."""

    recipe: str
    seeds: Sequence[int]
    size: Sequence[str]
    budgets: Mapping[str, Sequence[str]]
    tasks: Sequence[int]
    near: Sequence[int]  # Those of `tasks` among which a threshold is looked for.


DESIGNS = {
    # The paper's task, with a model that was tuned on seed 0. So small a model memorises only
    # without weight decay, and with 0.6 of these steps it has hardly begun to.
    "laptop": Design(
        recipe="regression-mean",
        seeds=(8, 9, 10, 11),
        size=(
            *("model.width=32", "model.heads=2", "model.mlp=gated", "model.mlp_ratio=2"),
            *("muon.weight_decay=0", "adamw.lr=0.006", "train.warmup=50", "laplace.prompts=64"),
            *("readings.every=1000", "readings.prompts=512", "readings.probes=false"),
        ),
        budgets={
            "base": ("train.batch_size=64", "train.steps=1000"),
            "batch": ("train.batch_size=256", "train.steps=1000"),
            "steps": ("train.batch_size=64", "train.steps=4000", "readings.every=100"),
        },
        tasks=[2**power for power in (1, 3, 4, 5, 6, 7, 8, 12, 20)],
        near=[2**power for power in range(3, 9)],
    ),
    "paper": Design(
        recipe="regression-paper",
        seeds=(0, 1, 2, 3),
        size=(),
        budgets={
            "base": ("train.batch_size=256", "train.steps=500000"),
            "batch": ("train.batch_size=512", "train.steps=500000"),
            "steps": ("train.batch_size=256", "train.steps=1000000", "train.warmup=500000"),
        },
        tasks=[2**power for power in range(21)],
        near=[2**power for power in range(9, 19)],
    ),
}
# For the pull and the dip below the threshold. They change Δ by under a tenth, which eight seeds
# leave open.
MORE_SEEDS = DESIGNS | {"laptop": replace(DESIGNS["laptop"], seeds=range(16, 28))}
# For the studies that need several thresholds or a sampler. On a laptop the task shrinks too, to
# D = K = 4 at the paper's signal-to-noise ratio. Tuned on seeds 0 to 2.
SMALLER = DESIGNS | {
    "laptop": Design(
        recipe="regression-mean",
        seeds=(4, 5, 6, 7),
        size=(
            *("task.dim=4", "task.examples=4", "task.noise_variance=0.125", "model.layers=2"),
            *("model.width=32", "muon.weight_decay=0", "adamw.lr=0.006", "train.warmup=50"),
            *("laplace.prompts=128", "readings.every=250", "readings.prompts=2048"),
            "readings.probes=false",
        ),
        budgets={
            "base": ("train.batch_size=128", "train.steps=500"),
            "batch": ("train.batch_size=1024", "train.steps=500"),
        },
        tasks=(2, 4, 8, 16, 32),
        near=(2, 4, 8, 16, 32),
    )
}


@dataclass(frozen=True)
class Series:
    """Runs that differ in their number of tasks M, as `runs[seed][M]`."""

    tasks: Sequence[int]
    runs: Sequence[Sequence[Results]]

    def final(self, metric: str, split: str = "ood_val") -> np.ndarray:
        """Seeds × task counts."""
        values = [[run.summary["final"][split][metric] for run in own] for own in self.runs]
        return np.array(values, float)

    def exact(self, name: str, metric: str, split: str = "ood_val") -> np.ndarray:
        """The same for an estimator, on the same prompts."""
        values = [[r.setup["references"][split][name][metric] for r in own] for own in self.runs]
        return np.array(values, float)

    @property
    def budget(self) -> str:
        train = self.runs[0][0].config["train"]
        return f"{int(train['steps']):,} steps of {int(train['batch_size']):,}"

    def departures(self, *varied: str) -> list[str]:
        return departures(self.runs[0], ("train.steps", "train.batch_size", *varied))


def measure(
    spec: StudySpec,
    variants: Mapping[Name, tuple[Sequence[str], Sequence[int]]],
    designs: Mapping[str, Design] = DESIGNS,
) -> dict[Name, Series]:
    """Each variant is its settings and its task counts. A seed keeps its tasks, initial weights and
    scored prompts across them all."""
    design = designs[spec.scale]
    cells = {(n, m): (*own, f"task.tasks={m}") for n, (own, ms) in variants.items() for m in ms}
    planned = plan_runs(spec, design.recipe, cells, chosen_seeds(spec, design.seeds), design.size)
    folders = train_all(spec, planned, reports=spec.scale == "paper")
    runs = {cell: [folder.read() for folder in own] for cell, own in folders.items()}
    return {
        name: Series(tasks, list(zip(*(runs[name, m] for m in tasks), strict=True)))
        for name, (_, tasks) in variants.items()
    }


def by_budget(
    spec: StudySpec, designs: Mapping[str, Design] = DESIGNS, **tasks: Sequence[int]
) -> list[Series]:
    """The runs that most of the studies share: each named budget, at its task counts."""
    budgets = designs[spec.scale].budgets
    variants = {name: (budgets[name], own) for name, own in tasks.items()}
    return list(measure(spec, variants, designs).values())
