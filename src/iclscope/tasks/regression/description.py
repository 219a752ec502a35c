"""The regression family in words, and the set-up of the paper that it comes from."""

from iclscope.tasks.base import Description
from iclscope.tasks.regression.config import RegressionConfig

# The paper sweeps the number of tasks. Figures have room for the first few departures only.
_PAPER = {
    "task.dim": 8,
    "task.layout": "tokens",
    "model.kind": "transformer",
    "model.layers": 8,
    "model.width": 128,
    "train.steps": 500_000,
    "task.examples": 16,
    "task.noise_variance": 0.25,
    "model.heads": 2,
    "model.positions": "learned",
    "train.optimizer": "adamw",
    "train.batch_size": 256,
    "train.schedule": "linear",
    "train.warmup": 250_000,
    "adamw.lr": 1e-3,
    "adamw.weight_decay": 0.0,
}


def describe(config: RegressionConfig) -> Description:
    """Put a regression task into words."""
    gaussian = config.prior == "gaussian"
    references = {"memorising": "dMMSE"} if config.tasks else {}
    references["generalising"] = "ridge" if gaussian else "the Laplace-prior estimator"
    if not gaussian:
        references["ridge"] = "ridge"
    seen = f"{config.tasks:,} such tasks" if config.tasks else "a new task in every prompt"
    return Description(
        summary=(
            f"A task is a vector w of {config.dim} independent {config.prior.capitalize()} entries "
            f"of unit variance. A prompt has {config.examples} examples, with x ~ N(0, I) and "
            f"y = wᵀx plus noise of variance {config.noise_variance:g}. Training saw {seen}."
        ),
        splits={
            "train": "seen tasks" if config.tasks else "training's tasks",
            "ood_val": "new tasks",
        },
        seen="train",
        held_out="ood_val",
        subsets={},
        citation="Raventós et al. 2023",
        paper=_PAPER,
        references=references,
        titles=references,
        unit="D",
    )
