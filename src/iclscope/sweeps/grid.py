"""From `KEY=A,B` arguments to the runs of a sweep."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.settings import flatten, spelled
from iclscope.sweeps.jobs import Job, Say
from iclscope.training.config import RunConfig
from iclscope.training.editions import KEPT, began_on_first_edition
from iclscope.training.opening import build_task
from iclscope.training.recipes import default_folder, load_config, parse_overrides

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Cell:
    """A point of a grid. If its values do not go together it has no job, and `error` says why."""

    path: Path
    settings: Mapping[str, Any]  # The keys that vary.
    job: Job | None
    error: str | None = None

    @property
    def name(self) -> str:
        pairs = (f"{key}={spelled(value)}" for key, value in self.settings.items())
        return " ".join(pairs) or self.path.name


def expand(
    source: str, arguments: Sequence[str], runs: Path, reports: bool, say: Say = lambda _: None
) -> list[Cell]:
    """Every combination, the last key varying fastest. A value that works in none is refused.

    New runs join the recipe's edition that the begun ones have, so that they all compare.
    """
    axes = _axes(arguments)
    varied = [key for key, values in axes.items() if len(values) > 1]
    cells, points = [], list(product(*([f"{k}={v}" for v in vs] for k, vs in axes.items())))
    paths = [runs / default_folder(source, point).name for point in points]
    if earlier := any(map(partial(began_on_first_edition, source), points, paths)):
        say(KEPT.format(path=runs.parent))
    for point, path in zip(points, paths, strict=True):
        try:
            config = load_config(source, point, first_edition=earlier)
            build_task(config)
        except UserError as error:
            cells.append(Cell(path, _pick(parse_overrides(point), varied), None, str(error)))
        else:
            cells.append(Cell(path, _pick(_keys(config), varied), Job(config, path, reports)))
    _check_values(points, cells)
    _check_distinct(cells)
    return cells


def cells_of(jobs: Sequence[Job]) -> list[Cell]:
    """Any jobs as a grid, over the keys in which they differ."""
    configs = [_keys(job.config) for job in jobs]
    varied = [key for key in configs[0] if len({config.get(key) for config in configs}) > 1]
    return [Cell(j.path, _pick(c, varied), j) for j, c in zip(jobs, configs, strict=True)]


def _axes(arguments: Sequence[str]) -> dict[str, Sequence[object]]:
    axes: dict[str, Sequence[object]] = {}
    for argument in arguments:
        ((key, text),) = parse_overrides([argument]).items()
        if key in axes:
            raise UserError(f"{key} is given twice. List its values once, like {key}=A,B.")
        span = re.fullmatch(r"(\d{1,16})\.\.(\d{1,16})", text)
        values = [value.strip() for value in text.split(",")]
        axes[key] = range(int(span[1]), int(span[2]) + 1) if span else values
        if not axes[key] or (len(values) > 1 and "" in values):
            raise UserError(f"{argument[:60]} has a gap. Write it like {key}=1,2,4 or {key}=1..4.")
    if (size := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(
            f"This grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Split it into several "
            "sweeps."
        )
    return axes


def _keys(config: RunConfig) -> dict[str, Any]:
    return flatten(asdict(config))


def _pick(values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: values.get(key) for key in keys}


def _check_values(points: Sequence[Sequence[str]], cells: Sequence[Cell]) -> None:
    pairs = list(zip(points, cells, strict=True))
    working = {setting for point, cell in pairs if cell.job for setting in point}
    for point, cell in pairs:
        if cell.error and not (point and working.issuperset(point)):
            raise UserError(cell.error)


def _check_distinct(cells: Sequence[Cell]) -> None:
    seen: dict[object, Cell] = {}
    for cell in cells:
        for mark in (cell.path.name.lower(), cell.job.config) if cell.job else ():
            if (twin := seen.setdefault(mark, cell)) is not cell:
                raise UserError(
                    f"{twin.path.name} and {cell.path.name} would be the same run or folder. "
                    "Give each value once."
                )
