"""The training runs behind a study. Each is an ordinary run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from iclscope.errors import UserError
from iclscope.report.findings import departures_of
from iclscope.runs.folder import Run, RunFolder
from iclscope.settings import flatten
from iclscope.studies.base import Rehearsed, Request
from iclscope.sweeps.grid import cells_of
from iclscope.sweeps.jobs import Job
from iclscope.sweeps.sweep import rehearse, run_sweep
from iclscope.training.config import RunConfig
from iclscope.training.recipes import default_folder, load_config, parse_overrides

Name = TypeVar("Name")

_ADJUSTABLE = {"readings.prompts"}  # The user's value outranks a study's.


def plan(
    request: Request,
    recipe: str,
    variants: Mapping[Name, Sequence[str]],
    seeds: Sequence[int],
    base: Sequence[str] = (),
) -> dict[Name, list[tuple[RunConfig, Path]]]:
    """Each variant's config and folder at each seed. The user's settings outrank `base`.

    A folder is named for what differs from the recipe, so equal runs of two studies are one run.
    It is the first edition, so that a retuning changes neither the runs nor their folders.
    """
    varied = {
        "seed",
        "task",
        "task.family",
        *(key for settings in variants.values() for key in parse_overrides(settings)),
    }
    if clash := (varied - _ADJUSTABLE) & parse_overrides(request.overrides).keys():
        fix = "Use --seeds." if "seed" in clash else "Leave it out."
        raise UserError(f"The study itself sets {min(clash)}. {fix}")
    device = [f"device={request.options['device']}"] if "device" in request.options else []
    usual = flatten(asdict(load_config(recipe, first_edition=True)))

    def entry(settings: Sequence[str], seed: int) -> tuple[RunConfig, Path]:
        keys = [*base, *settings, *request.overrides, *device, f"seed={seed}"]
        config = load_config(recipe, keys, first_edition=True)
        changed = [f"{k}={v}" for k, v in flatten(asdict(config)).items() if usual.get(k) != v]
        return config, request.runs / default_folder(recipe, changed).name

    return {name: [entry(settings, seed) for seed in seeds] for name, settings in variants.items()}


def train_all(
    request: Request, planned: Mapping[Name, Sequence[tuple[RunConfig, Path]]], reports: bool = True
) -> dict[Name, list[RunFolder]]:
    """Finish every run, as one sweep. A study calls this once, so that a dry run sees it all.

    A report takes seconds to draw, which a study of many short runs does without.
    """
    jobs = {path: Job(config, path, reports) for own in planned.values() for config, path in own}
    cells = cells_of(list(jobs.values()))
    if request.dry_run:
        raise Rehearsed(rehearse(cells, request.placement))
    record = run_sweep(cells, request.placement, request.folder, request.say)
    if failed := [run for run in record["runs"] if run["error"]]:
        raise UserError(
            f"The study needs all its runs, and {len(failed):,} failed. The others are kept. "
            f"{failed[0]['dir']}: {failed[0]['error']}"
        )
    return {name: [RunFolder(path) for _, path in own] for name, own in planned.items()}


def departures(runs: Sequence[Run], varied: Sequence[str] = ()) -> list[str]:
    """How the first run departs from its paper, less the keys that the study varies."""
    return departures_of(runs[0], but=varied)
