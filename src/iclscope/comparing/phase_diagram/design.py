"""From a recipe and its settings to the runs of a diagram: one for each task count and seed."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from iclscope.comparing.phase_diagram.measuring import comparable_splits, measure_run
from iclscope.errors import UserError, suggestion
from iclscope.identity import fingerprint
from iclscope.runs.folder import RunFolder
from iclscope.seeds import stream
from iclscope.settings import Setting, spelled, spelling
from iclscope.sweeps.grid import GridPoint, parse_axes
from iclscope.sweeps.listed import ListedRun, points_for
from iclscope.sweeps.measuring import Measurement
from iclscope.tasks import task_config
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, TrainConfig, build_task
from iclscope.training.recipes import Overrides, RunRequest, default_folder, parse_overrides
from iclscope.training.stored import stored_keys
from iclscope.user_code import KEYS, Code, class_name, is_custom

TASKS = "task.tasks"
PROMPTS = 512

# At a constant rate, the model after N steps is the one that a run of N steps ends with.
_SETTINGS: Mapping[str, Setting] = {
    "train.final_rate": 1,
    "readings.every": 16,
    "readings.growth": round(math.sqrt(2), 4),
    "readings.probes": False,
}
# A smaller model than the recipe's, trained for longer, so that it turns at several task counts.
_RECIPE_SETTINGS: Mapping[str | None, Mapping[str, Setting]] = {
    "urn": {
        "model.width": 32,
        "model.heads": 2,
        "model.positions": "none",
        "train.steps": 16_000,
        "train.batch_size": 32,
        "train.warmup": 20,
        "muon.weight_decay": 0,
        "adamw.weight_decay": 0,
        "readings.prompts": 256,
        "laplace.prompts": 32,
    }
}
_RECIPE_COUNTS: Mapping[str | None, Sequence[int]] = {"urn": (8, 16, 32, 64, 128, 256, 512, 1024)}

_IN_NO_NAME = ("train.steps", "device")
_ROWS = 6  # The task counts of any other recipe, at most.
_UNLIMITED = 4096  # Their largest, for a recipe with a new task in every prompt.
_FEWEST_PROMPTS = 128  # With fewer, the noise in a mixture would exceed what counts as alike.
_MOST_PROMPTS = 65_536
_DRAWS_OF_EACH = 16  # In the check of nesting: prompts for each task of the larger set,
_MOST_DRAWS = 4096  # and in all.


class Row(NamedTuple):
    """One run of a diagram, which gives a row of its cells."""

    tasks: int
    config: RunConfig
    point: GridPoint


@dataclass(frozen=True)
class Design:
    """The runs of a diagram, by rising task count.

    Attributes:
        recipe: The name of the recipe or the file that every run starts from.
        key: The key that counts the tasks.
        settings: The other keys that every run has in place of the recipe's.
        task: The task of the first run.
        splits: The splits whose prompts the mixtures are taken on.
    """

    recipe: str
    folder: Path
    key: str
    settings: Mapping[str, Setting]
    rows: Sequence[Row]
    measurement: Measurement
    task: Task
    splits: Sequence[str]

    @property
    def points(self) -> list[GridPoint]:
        """Its runs, as a sweep takes them."""
        return [row.point for row in self.rows]

    @property
    def has_constant_rate(self) -> bool:
        """Whether the rate of learning stays as it is after the warm-up."""
        return self.rows[0].config.train.final_rate == 1

    def is_nested(self) -> bool | None:
        """Say whether the second set of tasks holds the first, or None if prompts do not tell."""
        seed = self.rows[0].config.seed
        rows = [row for row in self.rows if row.config.seed == seed][:2]
        draws = _DRAWS_OF_EACH * rows[-1].tasks
        if len(rows) < 2 or draws > _MOST_DRAWS:
            return None
        smaller, larger = (_drawn_tasks(row, draws) for row in rows)
        if smaller is None or larger is None:
            return None
        # Where some tasks are rare, a few of them may not have been drawn from the larger set.
        known = set(larger)
        return bool(np.mean([task in known for task in smaller]) >= 0.95)


def design_of(
    recipe: str,
    settings: Overrides,
    code: Mapping[str, object],
    out: Path | None = None,
    split: str | None = None,
    prompts: int = PROMPTS,
) -> Design:
    """Return the checked runs of a diagram. Nothing is trained or written.

    Args:
        recipe: What every run starts from.
        settings: The user's keys. The task count and the seed may have several values.
        code: The user's `model` and `task`, if any.
        out: The diagram's folder. By default it is named after the recipe and the settings.
        split: The one split to take the mixtures on. By default, all.
        prompts: How many prompts of each split to measure.
    """
    if not _FEWEST_PROMPTS <= prompts <= _MOST_PROMPTS:
        limits = f"{_FEWEST_PROMPTS} to {_MOST_PROMPTS:,}"
        raise UserError(f"{prompts:,} prompts are out of range. Choose {limits}.")
    named_code = parse_overrides({role: own for role, own in code.items() if own})
    axes = _axes_of(settings) | {key: [own] for key, own in named_code.items()}
    key = _count_key(recipe, axes)
    typed = {name: values[0] for name, values in axes.items() if name not in (key, "seed")}
    first = {**typed, key: axes[key][0]} if key in axes else typed
    request = RunRequest(recipe, first)
    defaults = _defaults_for(request)
    config = RunRequest(recipe, defaults | first).config
    _check_varied(axes, key)

    named = {name: value for name, value in typed.items() if name not in _IN_NO_NAME}
    folder = out or Path("runs", f"phases-{default_folder(recipe, named).name}")
    suffix = f"_{_digest(named)}" if named else ""
    runs = []
    for count in axes.get(key) or _default_counts(request):
        for seed in axes.get("seed") or [config.seed]:
            name = _run_name(folder / "runs", f"{key}={count}_seed={seed}{suffix}", config.train)
            runs.append(ListedRun(recipe, {**defaults, **typed, key: count, "seed": seed}, name))
    measurement = measurement_of(prompts)
    rows = _rows_of(points_for(runs, folder / "runs", measurement), key)
    in_force = {name: _value_of(config, name) for name in defaults | typed}
    task = build_task(rows[0].config)
    splits = _splits_of(task, split)
    return Design(Path(recipe).name, folder, key, in_force, rows, measurement, task, splits)


def diagram_settings(recipe: str | None) -> dict[str, Setting]:
    """Return the keys that a diagram sets in place of a recipe's, unless the user sets them."""
    return {**_SETTINGS, **_RECIPE_SETTINGS.get(recipe, {})}


def measurement_of(prompts: int) -> Measurement:
    """Return what a worker measures of each run, on so many prompts of each split."""
    return Measurement("phases", measure_run, {"prompts": prompts})


def _axes_of(settings: Overrides) -> dict[str, Sequence[object]]:
    """The values of each key. In a dict, several are given as a list or a range."""
    if not isinstance(settings, Mapping):
        return dict(parse_axes(settings.split() if isinstance(settings, str) else settings))
    axes: dict[str, Sequence[object]] = {}
    for key, value in parse_overrides(settings).items():
        if isinstance(value, list | tuple | range | np.ndarray):
            axes |= parse_axes([f"{key}={','.join(map(str, value))}"])
        else:
            axes |= parse_axes([f"{key}={value}"]) if isinstance(value, str) else {key: [value]}
    return axes


def _count_key(recipe: str, axes: Mapping[str, Sequence[object]]) -> str:
    """The key that counts the tasks: `task.tasks`, or in a family with none the one that varies."""
    family = _family_of(recipe, {key: values[0] for key, values in axes.items()})
    has_tasks = any(f"task.{own.name.lower()}" == TASKS for own in fields(task_config(family)))
    of_task = [key for key in _varied(axes) if key.startswith("task.")]
    own = [key for key in of_task if key not in (TASKS, KEYS["task"])]
    if not (has_tasks or own):
        raise UserError(
            f"The family {class_name(family)} has no key {TASKS}, so no number of seen tasks to "
            "vary. Choose a recipe that has one, such as urn, markov or regression. If another "
            "key counts its tasks, give that key several values, like task.KEY=4,16,64."
        )
    key = TASKS if has_tasks else own[0]
    return next((name for name in axes if name.lower() == key.lower()), key)


def _varied(axes: Mapping[str, Sequence[object]]) -> list[str]:
    return [key for key, values in axes.items() if len(values) > 1 and key != "seed"]


def _check_varied(axes: Mapping[str, Sequence[object]], key: str) -> None:
    for other in _varied(axes):
        if other != key:
            raise UserError(
                f"{other} has several values, and a diagram varies only {key} and the seed. Draw "
                f"one diagram for each value of {other}."
            )


def _family_of(recipe: str, typed: Mapping[str, object]) -> Code:
    """The family that was typed, or else the recipe's, whichever of its keys are given."""
    others = {name: value for name, value in typed.items() if not name.startswith("task.")}
    return cast(Code, typed.get(KEYS["task"]) or RunRequest(recipe, others).config.task.family)


def _run_name(runs_folder: Path, name: str, train: TrainConfig) -> str:
    """Leave the steps out of a run's name, so that asking for more of them trains it on.

    They are put in where the run of that name is longer or unfinished, or the rate decays.
    """
    with_steps = f"{name}_steps={train.steps}"
    if train.final_rate != 1 or (runs_folder / with_steps).exists():
        return with_steps
    stored = RunFolder(runs_folder / name)
    with suppress(UserError, OSError):  # Whatever trains it names what is wrong.
        planned = stored_keys(stored).get("train.steps")
        can_go_on = planned == stored.finished_steps() and cast(int, planned) < train.steps
        if planned != train.steps and not can_go_on:
            return with_steps
    return name


def _defaults_for(request: RunRequest) -> dict[str, object]:
    """What the diagram sets, less what the user has set and what a model of theirs lacks."""
    defaults = diagram_settings(request.recipe)
    if is_custom(request.typed.get(KEYS["model"])):
        defaults = {k: v for k, v in defaults.items() if k == "model.width" or "model." not in k}
    return {key: value for key, value in defaults.items() if key not in request.explicit}


def _default_counts(request: RunRequest) -> Sequence[int]:
    """The recipe's own count, and powers of two below it that are about evenly spaced."""
    if request.recipe in _RECIPE_COUNTS and TASKS not in request.explicit:
        return _RECIPE_COUNTS[request.recipe]
    own = _value_of(request.config, TASKS)
    largest = own if isinstance(own, int) and own > 0 else _UNLIMITED
    exponents = np.linspace(2 if largest > 8 else 0, math.log2(largest), _ROWS)[:-1]
    return sorted({largest, *(min(2 ** round(exponent), largest) for exponent in exponents)})


def _digest(named: Mapping[str, object]) -> str:
    """A short name for the settings, so that one folder can hold the runs of several."""
    words = {
        key: class_name(cast(Code, value)) if key in KEYS.values() else spelled(value)
        for key, value in named.items()
    }
    return fingerprint(sorted(words.items()))[:6]


def _rows_of(points: Sequence[GridPoint], key: str) -> list[Row]:
    """Refuse a run that cannot be built, a count that is no number of tasks, and a repeat."""
    rows: dict[tuple[int, int], Row] = {}
    for point in points:
        if point.job is None:
            raise UserError(str(point.error))
        config = point.job.config
        count = _value_of(config, key)
        if type(count) is not int or count < 1:
            raise UserError(
                f"{key}={spelled(count)} is no number of tasks, so it has no place in the diagram. "
                "Give whole numbers from 1 up. A large one stands in for unlimited tasks."
            )
        if (count, config.seed) in rows:
            raise UserError(f"{key}={count} seed={config.seed} is given twice. Give each once.")
        rows[count, config.seed] = Row(count, config, point)
    return [rows[place] for place in sorted(rows)]


def _value_of(config: RunConfig, key: str) -> Setting:
    values = config.flat()
    return values[spelling(key, values)]


def _splits_of(task: Task, split: str | None) -> list[str]:
    names = task.strategies
    splits = comparable_splits(task) if len(names) > 1 else []
    if not splits:
        raise UserError(
            "A diagram places a model among two or more reference predictors, and this task has "
            f"{', '.join(names) or 'none'} on its prompts. Give a task of your own the methods "
            "`memorising` and `generalising`, or others in `references`."
        )
    if split is not None and split not in splits:
        raise UserError(f"{split} is not a split with every reference. {suggestion(split, splits)}")
    return splits if split is None else [split]


def _drawn_tasks(row: Row, draws: int) -> list[bytes] | None:
    """The task behind each of some training prompts, or None if prompts do not name theirs."""
    task = build_task(row.config)
    try:
        drawn = task.episodes(task.description.seen, draws, stream(task.seed, "nesting")).tasks
    except UserError:  # It trains on documents, which have no one task.
        return None
    if drawn is None:
        return None
    found = [own.tobytes() for own in drawn.numpy()]
    return found if len(set(found)) <= row.tasks else None
