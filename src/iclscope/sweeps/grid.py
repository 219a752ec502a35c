"""From `KEY=A,B` arguments to the runs of a sweep."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.settings import spelled
from iclscope.sweeps.jobs import Job, Say
from iclscope.training.config import RunConfig, build_task
from iclscope.training.recipes import Request, default_folder, parse_overrides
from iclscope.training.resuming import OWN_SETTINGS, config_for, other_code, stored_keys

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

    A run that is already under `runs` keeps its folder and its settings, and new ones take the
    settings of the nearest that has begun, so that they all compare.
    """
    axes = _axes(arguments)
    varied = [key for key, values in axes.items() if len(values) > 1]
    points = list(product(*([f"{k}={v}" for v in vs] for k, vs in axes.items())))
    paths = [runs / default_folder(source, point).name for point in points]
    requests = [Request(source, parse_overrides(point)) for point in points]
    begun = {
        path: (request, _kept(request, path))
        for path, request in zip(paths, requests, strict=True)
        if RunFolder(path).config_file.exists()
    }
    if outdated := any(kept for _, kept in begun.values()):
        say(OWN_SETTINGS.format(path=runs.parent))
    strays, cells = _Strays(set(runs.glob("*")) - set(paths)), []
    for path, request in zip(paths, requests, strict=True):
        try:
            config = request.config
            if outdated:
                typed = request.typed.items()
                _, kept = max(begun.values(), key=lambda own: len(own[0].typed.items() & typed))
                config = config.with_keys(config.flat() | kept)
            build_task(config)
        except UserError as error:
            cells.append(Cell(path, _pick(request.typed, varied), None, str(error)))
        else:
            path = path if path in begun else strays.holding(config) or path
            job = Job(config, path, reports, origin=request.origin)
            cells.append(Cell(path, _pick(config.flat(), varied), job))
    _check_values(points, cells)
    _check_distinct(cells)
    return cells


def cells_of(jobs: Sequence[Job]) -> list[Cell]:
    """Any jobs as a grid, over the keys in which they differ."""
    configs = [job.config.flat() for job in jobs]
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


def _kept(request: Request, path: Path) -> dict[str, Any]:
    """The settings in which the run at `path` differs from what its request gives today."""
    try:
        stored, fresh = config_for(request, RunFolder(path)).flat(), request.config.flat()
    except UserError:
        return {}
    return {key: value for key, value in stored.items() if fresh[key] != value}


class _Strays:
    """Runs under other names than the grid gives them, as after it has gained a key."""

    def __init__(self, paths: set[Path]) -> None:
        self._paths = sorted(paths)
        self._by_kind: dict[tuple[type, type], dict[RunConfig, Path]] = {}

    def holding(self, config: RunConfig) -> Path | None:
        if (kind := (type(config.task), type(config.model))) not in self._by_kind:
            found = self._by_kind[kind] = {}
            for path in self._paths:
                with suppress(UserError, OSError):
                    if not other_code(config, keys := stored_keys(RunFolder(path))):
                        found[replace(config.with_keys(keys), device="auto")] = path
        return self._by_kind[kind].get(replace(config, device="auto"))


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
