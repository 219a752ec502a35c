"""A study's runs as the rows of a phase diagram, trained and measured as `iclscope phases` does."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from iclscope.comparing.phase_diagram.analysis import finished_run
from iclscope.comparing.phase_diagram.design import PROMPTS, TASKS, diagram_settings, measurement_of
from iclscope.comparing.phase_diagram.records import DiagramRun, RunDistances
from iclscope.runs.folder import RunFolder
from iclscope.runs.results import Results
from iclscope.settings import spelled
from iclscope.studies.base import StudySpec
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import Name, PlannedRun, plan_runs, train_all


class DiagramRow(NamedTuple):
    """A finished run, and where it lay among its reference predictors at each kept step."""

    results: Results
    placed: DiagramRun


def plan_rows(
    spec: StudySpec, recipe: str, variants: Mapping[Name, Sequence[str]], base: Sequence[str]
) -> dict[Name, list[PlannedRun]]:
    """Each variant's run at each seed. `base` replaces the diagram's own settings."""
    settings = [f"{key}={spelled(value)}" for key, value in diagram_settings(recipe).items()]
    return plan_runs(spec, recipe, variants, chosen_seeds(spec), [*settings, *base])


def train_rows(
    spec: StudySpec, planned: Mapping[Name, Sequence[PlannedRun]]
) -> dict[Name, list[DiagramRow]]:
    """Train and measure the planned runs."""
    folders = train_all(spec, planned, reports=False)
    spec.say("Placing each run among its reference predictors.")
    return {
        name: [_measured(*both) for both in zip(own, folders[name], strict=True)]
        for name, own in planned.items()
    }


def _measured(planned: PlannedRun, folder: RunFolder) -> DiagramRow:
    measurement = measurement_of(PROMPTS)
    if not measurement.is_taken(planned.config, folder.path):
        with folder.lock():
            measurement.take(planned.config, folder.path)
    distances = measurement.read(folder.path, RunDistances)
    results = folder.read()
    tasks = results.setting(TASKS, int)
    splits = list(distances["splits"])
    placed = finished_run(tasks, planned.config.seed, str(folder.path), distances, splits)
    return DiagramRow(results, placed)
