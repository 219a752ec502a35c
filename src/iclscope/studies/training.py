"""The training runs behind a study. Each is an ordinary run folder, with a report of its own."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from iclscope.errors import UserError
from iclscope.report.page import write_report
from iclscope.report.words import duration
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row
from iclscope.settings import flatten
from iclscope.studies.base import Request
from iclscope.training.config import RunConfig
from iclscope.training.costs import Costs
from iclscope.training.learner import Learner
from iclscope.training.loop import train
from iclscope.training.opening import check_runnable
from iclscope.training.recipes import default_folder, load_config, parse_overrides

_QUIET_SECONDS = 60
_ADJUSTABLE = {"readings.prompts"}  # The user's value outranks a study's.


def plan(
    request: Request, recipe: str, variants: Mapping[str, Sequence[str]], seeds: Sequence[int]
) -> dict[str, list[tuple[RunConfig, Path]]]:
    """Each variant's config and folder at each seed.

    A folder is named for what differs from the recipe, so equal runs of two studies are one run.
    """
    varied = {"seed", *(key for settings in variants.values() for key in parse_overrides(settings))}
    if clash := (varied - _ADJUSTABLE) & parse_overrides(request.overrides).keys():
        fix = "Use --seeds." if "seed" in clash else "Leave it out."
        raise UserError(f"The study itself sets {min(clash)}. {fix}")
    device = [f"device={request.options['device']}"] if "device" in request.options else []
    usual = flatten(asdict(load_config(recipe)))

    def entry(settings: Sequence[str], seed: int) -> tuple[RunConfig, Path]:
        config = load_config(recipe, [*settings, *request.overrides, *device, f"seed={seed}"])
        changed = [f"{k}={v}" for k, v in flatten(asdict(config)).items() if usual.get(k) != v]
        return config, request.runs / default_folder(recipe, changed).name

    return {name: [entry(settings, seed) for seed in seeds] for name, settings in variants.items()}


def train_all(
    request: Request, planned: Mapping[str, Sequence[tuple[RunConfig, Path]]]
) -> dict[str, list[RunFolder]]:
    """Finish every run, in turn. Finished ones are left as they are."""
    runs = [run for entries in planned.values() for run in entries]
    for config, _ in runs:
        check_runnable(config)
    for number, (config, path) in enumerate(runs, 1):
        folder = RunFolder(path)
        with folder.lock():
            progress = _Progress(request, f"Run {number} of {len(runs)}")
            train(config, folder, progress)
            if progress.trained or not folder.report.exists():
                write_report(folder.read(), folder)
    return {name: [RunFolder(path) for _, path in entries] for name, entries in planned.items()}


class _Progress:
    def __init__(self, request: Request, name: str) -> None:
        self._say, self._name, self.trained = request.say, name, False

    def started(self, learner: Learner, step: int, costs: Costs) -> None:
        self._steps, self._said_at, self.trained = (
            learner.config.train.steps,
            time.monotonic(),
            True,
        )
        self._say(f"{self._name}: about {duration(costs.remaining(learner.config, step))}.")

    def advanced(self, step: int, rows: Sequence[Row]) -> None:
        if time.monotonic() - self._said_at > _QUIET_SECONDS:
            self._said_at = time.monotonic()
            self._say(f"{self._name}: step {step:,} of {self._steps:,}.")
