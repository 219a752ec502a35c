"""Which runs the GINC studies train, at each scale."""

from collections.abc import Mapping, Sequence

from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.studies.base import StudyClaim, StudySpec
from iclscope.studies.effects import Effect, withheld
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import plan_runs, train_all

NEGLIGIBLE_GAIN = 0.02  # A gain in accuracy under this counts as no learning.
TRANSFORMER = "model.kind=transformer"

RECIPES = {"laptop": "ginc", "paper": "ginc-paper"}
_SETTINGS = {"laptop": ["readings.prompts=320"], "paper": []}  # The seeds make up for few prompts.


def train_variants(
    spec: StudySpec,
    variants: Mapping[str, Sequence[str]],
) -> dict[str, list[RunFolder]]:
    """Train each variant of the recipe, and return its folder for each seed."""
    seeds = chosen_seeds(spec)
    settings = {name: [*_SETTINGS[spec.scale], *own] for name, own in variants.items()}
    planned = plan_runs(spec, RECIPES[spec.scale], settings, seeds)
    if any(runs[0].config.task.mixture for runs in planned.values()):
        raise UserError(
            "These studies draw new GINC concepts for each seed. Leave task.mixture out. For "
            "concepts of your own, use ginc-released or `iclscope run ginc`."
        )
    return train_all(spec, planned)


def unless_nothing_is_learned(claim: StudyClaim, controls: Sequence[Effect]) -> StudyClaim:
    """Withhold a claim that examples do not help, unless they do help in each of the controls.

    A model that learns from no prompt would meet such a claim, whatever its reason.
    """
    for control in controls:
        if control.verdict(control.estimate()) != "holds":
            gain = control.evidence(control.estimate())
            reason = "Examples are not shown to help even with seen concepts."
            return withheld(claim, f"{reason} {gain}")
    return claim


def train_transformers(spec: StudySpec) -> list[RunFolder]:
    """Train the transformer that most of the studies share, and return its folder for each seed."""
    return train_variants(spec, {"transformer": [TRANSFORMER]})["transformer"]
