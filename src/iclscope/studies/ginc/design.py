"""Which runs the GINC studies compare, at each scale, and how they depart from the paper."""

from collections.abc import Mapping, Sequence

from iclscope.errors import UserError
from iclscope.runs.folder import Results, RunFolder
from iclscope.runs.formats import Row
from iclscope.studies.base import StudySpec
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import plan_runs, train_all

Variants = Mapping[str, Sequence[str]]

RECIPES = {"laptop": "ginc", "paper": "ginc-paper"}
# The recipe was tuned on seed 0. An effect of a few points takes eight seeds, and the rest four.
SEEDS = {"laptop": range(8, 16), "paper": range(5)}
FEWER_SEEDS = SEEDS | {"laptop": range(4, 8)}
FLAT = 0.02  # A gain in accuracy under this is no learning.
TRANSFORMER = "model.kind=transformer"
BASE: Variants = {"transformer": (TRANSFORMER,)}
_SIZE = {"laptop": ("readings.prompts=320",), "paper": ()}  # The seeds make up for fewer prompts.


def finished(
    spec: StudySpec, variants: Variants = BASE, default: Mapping[str, Sequence[int]] = SEEDS
) -> dict[str, list[RunFolder]]:
    seeds = chosen_seeds(spec, default[spec.scale])
    sized = {name: (*_SIZE[spec.scale], *settings) for name, settings in variants.items()}
    planned = plan_runs(spec, RECIPES[spec.scale], sized, seeds)
    if any(config.task.mixture for entries in planned.values() for config, _ in entries):
        raise UserError(
            "These studies draw new GINC concepts for each seed. Leave task.mixture out, or pass "
            "it to `iclscope run ginc`."
        )
    return train_all(spec, planned)


def results(
    spec: StudySpec, variants: Variants = BASE, default: Mapping[str, Sequence[int]] = SEEDS
) -> dict[str, list[Results]]:
    folders = finished(spec, variants, default)
    return {name: [folder.read() for folder in own] for name, own in folders.items()}


def grid_of(run: Results) -> list[Row]:
    return run.probes["grid"]["rows"]
