"""Which runs the study of mechanisms looks into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iclscope.studies.base import StudySpec
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import PlannedRun, plan_runs, train_all
from iclscope.training.recipes import parse_overrides
from iclscope.training.run import Run, load_run
from iclscope.user_code import is_custom

FEW_TASKS = 4
MANY_TASKS = 4096


@dataclass(frozen=True)
class Group:
    """Runs of one recipe. Each of the `variants` is trained on `seed_count` seeds."""

    recipe: str
    seed_count: int
    settings: str
    variants: Mapping[str, Sequence[str]]


GROUPS = (
    # The first half of the recipe, at about its learning rates, and evaluated twice as often.
    Group(
        recipe="grok",
        seed_count=6,
        settings="train.steps=800 train.final_rate=0.5 readings.every=25 readings.prompts=256",
        variants={"grok": ()},
    ),
    Group(
        recipe="grok-solve",
        seed_count=3,
        settings="train.steps=6000 readings.every=1000 readings.prompts=256",
        variants={"grok-solve": ()},
    ),
    Group(
        recipe="ginc",
        seed_count=3,
        settings="readings.every=1200 readings.prompts=128",
        variants={"ginc": ()},
    ),
    Group(
        recipe="regression-mean",
        seed_count=4,
        settings=(
            "task.dim=4 task.examples=8 task.noise_variance=0.125 model.layers=2 model.width=32 "
            "muon.weight_decay=0 adamw.lr=0.006 train.warmup=50 train.batch_size=128 "
            "train.steps=1500 laplace.prompts=64 readings.every=1500 readings.prompts=512"
        ),
        variants={"few": (f"task.tasks={FEW_TASKS}",), "many": (f"task.tasks={MANY_TASKS}",)},
    ),
)
DEPARTURES = (
    "`grok` has p = 11 and a model of 2 × 64, and stops at step 800",
    "`grok-solve` has p = 7, a curriculum and a model of 5 × 64, and trains for 6,000 steps",
    "GINC is learned by an LSTM of 2 × 96",
    "regression has D = 4, K = 8 and a model of 2 × 32",
)


def trained_runs(spec: StudySpec) -> dict[str, list[Run]]:
    """Finish every run, and return those of each variant in the order of their seeds."""
    planned: dict[str, list[PlannedRun]] = {}
    for group in GROUPS:
        base = [*group.settings.split(), "readings.probes=false"]
        seeds = chosen_seeds(spec, first=group.seed_count)
        planned |= plan_runs(spec, group.recipe, group.variants, seeds, base)
    kind = parse_overrides(spec.overrides).get("model.kind")
    backbone = kind if is_custom(kind) else None
    return {
        name: [load_run(folder.path, model=backbone) for folder in folders]
        for name, folders in train_all(spec, planned, reports=False).items()
    }
