"""The training runs behind a study. Each is an ordinary run folder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, TypeVar

from iclscope.errors import UserError
from iclscope.models import model_config
from iclscope.progress import duration
from iclscope.report.findings import departures_of
from iclscope.runs.folder import RunFolder
from iclscope.runs.results import Results
from iclscope.studies.base import StudySpec
from iclscope.sweeps.grid import GridPoint, StoredRuns, points_of
from iclscope.sweeps.jobs import Job
from iclscope.sweeps.records import RECORD, SweepPlan, read_sweep
from iclscope.sweeps.sweep import plan_sweep, run_sweep
from iclscope.training.config import RunConfig
from iclscope.training.recipes import default_folder, load_config, parse_overrides
from iclscope.training.stored import reopen
from iclscope.training.trainer import Trainer
from iclscope.user_code import class_name, is_custom

Name = TypeVar("Name")

_ALWAYS_SET_BY_STUDY = {"seed", "task", "task.family"}
_USER_MAY_OVERRIDE = {"readings.prompts"}  # Even where a study's variants set it.


class PlannedRun(NamedTuple):
    """A run that a study needs, and the folder for it."""

    config: RunConfig
    path: Path


class DryRun(Exception):
    """Ends a dry run at the point where the study would start to train."""

    def __init__(self, plan: SweepPlan) -> None:
        self.plan = plan


def plan_runs(
    spec: StudySpec,
    recipe: str,
    variants: Mapping[Name, Sequence[str]],
    seeds: Sequence[int],
    base: Sequence[str] = (),
) -> dict[Name, list[PlannedRun]]:
    """Each variant's run at each seed. Nothing is trained or written.

    A folder is named for what differs from the recipe, so equal runs of two studies are one run.

    Args:
        spec: It has the user's `KEY=VALUE` settings, which may name a backbone of their own to
            take the transformer's place.
        recipe: What every run starts from.
        variants: The settings of each variant. The user may not override these.
        seeds: From `chosen_seeds`.
        base: Settings for every run, which the user may override.
    """
    backbone = _custom_backbone(spec)
    if backbone:
        settings = _settings_for_backbone(backbone, base, variants, spec.overrides)
    else:
        _refuse_clashes(variants, spec.overrides)
        settings = {name: [*base, *own, *spec.overrides] for name, own in variants.items()}
    defaults = load_config(recipe).flat()

    def planned(keys: Sequence[str], seed: int) -> PlannedRun:
        config = load_config(recipe, [*keys, *spec.device_override, f"seed={seed}"])
        changed = [f"{k}={value}" for k, value in config.flat().items() if defaults.get(k) != value]
        return PlannedRun(config, spec.runs_folder / default_folder(recipe, changed).name)

    return {name: [planned(keys, seed) for seed in seeds] for name, keys in settings.items()}


def train_all(
    spec: StudySpec, planned: Mapping[Name, Sequence[PlannedRun]], reports: bool = True
) -> dict[Name, list[RunFolder]]:
    """Finish every run, as one sweep. A study calls this once, so that a dry run sees it all.

    A run's report takes seconds to draw, so a study of many short runs turns `reports` off.

    Returns:
        Each variant's folders, one for each seed.
    """
    configs = {run.path: run.config for runs in planned.values() for run in runs}
    stored = StoredRuns(spec.runs_folder, named=configs)
    jobs = {
        path: Job(config, stored.folder_for(config, path), reports)
        for path, config in configs.items()
    }
    points = points_of(list(jobs.values()))
    if spec.dry_run:
        raise DryRun(plan_sweep(points, spec.placement))
    if spec.scale == "paper":
        _say_cost(spec, points)
    sweep = run_sweep(points, spec.placement, spec.folder, spec.say)
    failed = [run for run in sweep["runs"] if run["error"]]
    if failed:
        raise UserError(
            f"The study needs all its runs, and {len(failed):,} failed. The others are kept. "
            f"{failed[0]['dir']}: {failed[0]['error']}"
        )
    return {
        name: [RunFolder(jobs[run.path].path) for run in runs] for name, runs in planned.items()
    }


def nothing_was_learned(spec: StudySpec) -> bool:
    """Whether the study trained models, and half of each variant's seeds are still `untrained`."""
    if not (spec.folder / RECORD).exists():
        return False
    by_variant: dict[str, list[bool]] = defaultdict(list)
    for run in read_sweep(spec.folder)["runs"]:
        variant = str(run["settings"] | {"seed": None})
        by_variant[variant].append(run["phase"] == "untrained")
    return all(2 * sum(untrained) >= len(untrained) for untrained in by_variant.values())


def read_all(folders: Mapping[Name, Sequence[RunFolder]]) -> dict[Name, list[Results]]:
    """What was measured in each of the folders that `train_all` returned."""
    return {name: [folder.read() for folder in own] for name, own in folders.items()}


def reopen_run(spec: StudySpec, folder: RunFolder, step: int | None = None) -> Trainer:
    """One of the study's runs, with its weights at a kept step: by default the last."""
    trainer, _ = reopen(folder, step, model=_custom_backbone(spec))
    return trainer


def departures(runs: Sequence[Results], varied: Sequence[str] = ()) -> list[str]:
    """How the first run departs from its paper, less the keys that the study varies."""
    kinds = {run.setting("model.kind", str) for run in runs}
    stand_ins = [
        f"{class_name(kind)} stands in for the transformer" for kind in kinds if is_custom(kind)
    ]
    left_out = [*varied, "model.kind"] if stand_ins else varied
    return [*stand_ins, *departures_of(runs[0], but=left_out)]


def _say_cost(spec: StudySpec, points: Sequence[GridPoint]) -> None:
    """Say how long the runs that are left will take, which at a paper's scale may be years."""
    if spec.placement.on != "local":
        spec.say("These runs go to a cluster, so they are not timed here. --dry-run times them.")
        return
    spec.say("Timing a few steps of each size, to say what this study will cost.")
    plan = plan_sweep(points, spec.placement)
    left = sum(run["status"] == "planned" for run in plan["runs"])
    if left:
        cost = plan["estimate"]
        spec.say(
            f"Training will take about {duration(cost['wall_seconds'])} on this machine: "
            f"{left:,} of {len(points):,} runs are left, and {cost['workers']:,} run at once. "
            "Ctrl-C stops it, and the same command goes on from there."
        )


def _custom_backbone(spec: StudySpec) -> str | None:
    """The user's own backbone, as `FILE.py:Class`, if their settings name one."""
    kind = parse_overrides(spec.overrides).get("model.kind")
    return str(kind) if is_custom(kind) else None


def _refuse_clashes(
    variants: Mapping[Name, Sequence[str]], overrides: Sequence[str], allowed: Sequence[str] = ()
) -> None:
    """Refuse a setting of the user's that would undo what the study compares."""
    reserved = set(_ALWAYS_SET_BY_STUDY)
    for settings in variants.values():
        reserved.update(parse_overrides(settings))
    given = {key.lower() for key in parse_overrides(overrides)}
    clashes = reserved.difference(_USER_MAY_OVERRIDE, allowed) & given
    if clashes:
        remedy = "Use --seeds." if "seed" in clashes else "Leave it out."
        raise UserError(f"The study itself sets {min(clashes)}. {remedy}")


def _settings_for_backbone(
    backbone: str,
    base: Sequence[str],
    variants: Mapping[Name, Sequence[str]],
    overrides: Sequence[str],
) -> dict[Name, list[str]]:
    """All the settings of each variant, with a user's backbone in the transformer's place.

    The study's model keys that the backbone lacks are dropped. But a key in which the variants
    differ stays, so that a class without it is refused. A variant of another architecture, such as
    the LSTM, gets none of the user's model keys.
    """
    accepted = {f"model.{field.name}" for field in fields(model_config(backbone))}
    shared = set.intersection(*map(set, variants.values()))

    def is_accepted(setting: str) -> bool:
        return not setting.startswith("model.") or setting.partition("=")[0] in accepted

    kept_base = [setting for setting in base if is_accepted(setting)]
    kept_variants: dict[Name, Sequence[str]] = {}
    settings = {}
    for name, own in variants.items():
        if parse_overrides(own).get("model.kind", "transformer") == "transformer":
            kept_variants[name] = [s for s in own if is_accepted(s) or s not in shared]
            typed = overrides
        else:
            kept_variants[name] = own
            typed = [setting for setting in overrides if not setting.lower().startswith("model")]
        settings[name] = [*kept_base, *kept_variants[name], *typed]
    _refuse_clashes(kept_variants, overrides, allowed=["model.kind"])
    return settings
