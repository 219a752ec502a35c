"""The training runs behind a study. Each is an ordinary run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from iclscope.errors import UserError
from iclscope.models import model_config
from iclscope.report.findings import departures_of
from iclscope.runs.folder import Results, RunFolder
from iclscope.runs.migrations import FORMERLY
from iclscope.studies.base import DryRun, Request
from iclscope.sweeps.grid import cells_of
from iclscope.sweeps.jobs import Job
from iclscope.sweeps.sweep import plan_sweep, run_sweep
from iclscope.training.config import RunConfig
from iclscope.training.recipes import default_folder, load_config, parse_overrides
from iclscope.training.resuming import reopen
from iclscope.training.trainer import Trainer
from iclscope.user_code import class_name, is_custom

Name = TypeVar("Name")

_ADJUSTABLE = {"readings.prompts"}  # The user's value outranks a study's.
_STEMS = {now: then for then, now in FORMERLY.items()}  # So that earlier runs are found again.


def plan(
    request: Request,
    recipe: str,
    variants: Mapping[Name, Sequence[str]],
    seeds: Sequence[int],
    base: Sequence[str] = (),
) -> dict[Name, list[tuple[RunConfig, Path]]]:
    """Each variant's config and folder at each seed. The user's settings outrank `base`.

    A folder is named for what differs from the recipe, so equal runs of two studies are one run.
    A backbone of the user's takes the transformer's place, without the study's keys that it lacks.
    """
    overrides = dict.fromkeys(variants, request.overrides)
    if is_custom(own := parse_overrides(request.overrides).get("model.kind")):
        base, variants, overrides = _for_backbone(str(own), base, variants, request.overrides)
    varied = {
        "seed",
        "task",
        "task.family",
        *(key for settings in variants.values() for key in parse_overrides(settings)),
    }
    if (
        clash := (varied - _ADJUSTABLE - ({"model.kind"} if is_custom(own) else set()))
        & parse_overrides(request.overrides).keys()
    ):
        fix = "Use --seeds." if "seed" in clash else "Leave it out."
        raise UserError(f"The study itself sets {min(clash)}. {fix}")
    device = [f"device={request.options['device']}"] if "device" in request.options else []
    usual = load_config(recipe).flat()

    def entry(name: Name, seed: int) -> tuple[RunConfig, Path]:
        keys = [*base, *variants[name], *overrides[name], *device, f"seed={seed}"]
        config = load_config(recipe, keys)
        changed = [f"{k}={v}" for k, v in config.flat().items() if usual.get(k) != v]
        return config, request.runs / default_folder(_STEMS.get(recipe, recipe), changed).name

    return {name: [entry(name, seed) for seed in seeds] for name in variants}


def train_all(
    request: Request, planned: Mapping[Name, Sequence[tuple[RunConfig, Path]]], reports: bool = True
) -> dict[Name, list[RunFolder]]:
    """Finish every run, as one sweep. A study calls this once, so that a dry run sees it all.

    A report takes seconds to draw, which a study of many short runs does without.
    """
    jobs = {path: Job(config, path, reports) for own in planned.values() for config, path in own}
    cells = cells_of(list(jobs.values()))
    if request.dry_run:
        raise DryRun(plan_sweep(cells, request.placement))
    record = run_sweep(cells, request.placement, request.folder, request.say)
    if failed := [run for run in record["runs"] if run["error"]]:
        raise UserError(
            f"The study needs all its runs, and {len(failed):,} failed. The others are kept. "
            f"{failed[0]['dir']}: {failed[0]['error']}"
        )
    return {name: [RunFolder(path) for _, path in own] for name, own in planned.items()}


def departures(runs: Sequence[Results], varied: Sequence[str] = ()) -> list[str]:
    """How the first run departs from its paper, less the keys that the study varies."""
    kinds = {run.config["model"]["kind"] for run in runs}
    own = [f"{class_name(k)} stands in for the transformer" for k in kinds if is_custom(k)]
    return [*own, *departures_of(runs[0], but=[*varied, *["model.kind"] * len(own)])]


def _for_backbone(
    kind: str, base: Sequence[str], variants: Mapping[Name, Sequence[str]], typed: Sequence[str]
) -> tuple[list[str], dict[Name, list[str]], dict[Name, Sequence[str]]]:
    """The base, each variant, and the user's keys for it. A key that the variants differ in stays,
    so that a class without it is refused. A variant of another architecture is left as it is."""
    keys = {f"model.{field.name}" for field in fields(model_config(kind))}
    shared = set.intersection(*map(set, variants.values()))

    def fits(setting: str) -> bool:
        return not setting.startswith("model.") or setting.partition("=")[0] in keys

    kept: dict[Name, list[str]] = {}
    overrides: dict[Name, Sequence[str]] = {}
    for name, settings in variants.items():
        if parse_overrides(settings).get("model.kind", "transformer") == "transformer":
            kept[name] = [s for s in settings if fits(s) or s not in shared]
            overrides[name] = typed
        else:
            kept[name] = list(settings)
            overrides[name] = [s for s in typed if not s.lower().startswith("model")]
    return list(filter(fits, base)), kept, overrides


def reopened(request: Request, folder: RunFolder, step: int | None = None) -> Trainer:
    """One of the study's runs, by default at its last weights."""
    return reopen(folder, step, model=parse_overrides(request.overrides).get("model.kind"))[0]
