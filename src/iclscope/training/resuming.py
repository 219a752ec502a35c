"""Which run a folder holds, and whether a command may go on with it."""

import shlex
from dataclasses import asdict, replace
from typing import Any

from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.runs.migrations import FORMERLY
from iclscope.runs.weights import stored_weights
from iclscope.settings import flatten, spelled
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task, parse
from iclscope.training.recipes import Request
from iclscope.training.trainer import Trainer
from iclscope.user_code import KEYS, Code, Role, class_name, is_custom, source_of

OWN_SETTINGS = (
    "{path} keeps the settings that it began with, though its recipe now has others. "
    "For those, pass another --out."
)


def stored_keys(folder: RunFolder) -> dict[str, Any]:
    tree = folder.read_config()
    if "monitor" in tree:
        raise UserError(
            f"{folder.path} holds a Monitor's readings and no model, so it cannot be trained or "
            "probed. Use `iclscope show` on it, or pass another folder."
        )
    return {"task.family": "modular", "model.kind": "transformer"} | flatten(tree)


def stored_config(
    folder: RunFolder, task: Code | None = None, model: Code | None = None
) -> RunConfig:
    """The code that a folder names is never imported. `task` and `model`, which the user gave,
    stand in for it."""
    keys = stored_keys(folder)
    keys[KEYS["task"]] = stand_in(folder, "task", task)
    keys[KEYS["model"]] = stand_in(folder, "model", model)
    return parse(keys)


def stand_in(folder: RunFolder, role: Role, given: Code | None) -> Code:
    named = str(stored_keys(folder)[KEYS[role]])
    if is_custom(named) and not is_custom(given):
        raise UserError(
            f"{folder.path} was trained with the code {named}, which a folder may not run. If you "
            f"trust that code, add --{role} {shlex.quote(named)}, or the path of your own copy. In "
            f"Python, pass it to load_run as {role}=."
        )
    if given and not _same_code(named, given):
        raise UserError(
            f"{folder.path} was trained with {named}, not {getattr(given, '__name__', given)}. "
            + ("Name a copy of that class." if is_custom(named) else f"Leave --{role} out.")
        )
    return given or named


def other_code(config: RunConfig, stored: dict[str, Any]) -> str | None:
    """The key by which `stored` names another task family or architecture, if it does."""
    wanted = config.flat()
    return next((k for k in KEYS.values() if not _same_code(str(stored[k]), wanted[k])), None)


def differences(config: RunConfig, folder: RunFolder) -> dict[str, tuple[Any, Any]]:
    """The stored and the wanted value of each key that differs. The device may, and so may the
    place of a user's code."""
    named, wanted = stored_keys(folder), config.flat()
    if key := other_code(config, named):
        return {key: (named[key], wanted[key])}
    stored = config.with_keys(named).flat()
    return {
        k: (stored.get(k), v) for k, v in wanted.items() if k != "device" and stored.get(k) != v
    }


def config_for(request: Request, folder: RunFolder) -> RunConfig:
    """The request's config, unless the same request began a run in `folder`. That run resumes from
    its own config, whatever its recipe has become since."""
    config = request.config
    try:
        if not (changed := differences(config, folder)):
            return config
        origin = folder.read_setup().get("origin")
        if origin is None and request.recipe in FORMERLY:
            former = request.on_recipe(FORMERLY[request.recipe])
            return config if differences(former, folder).keys() - {"train.steps"} else former
    except (UserError, OSError):  # Whatever opens the folder next names what is wrong.
        return config
    if not origin or origin["recipe"] != request.recipe:
        return config
    drifted = changed.keys() - request.explicit - set(origin["explicit"]) - set(KEYS.values())
    return config.with_keys(config.flat() | {key: changed[key][0] for key in drifted})


def check_same_run(config: RunConfig, folder: RunFolder, may_extend: bool = False) -> int | None:
    """Refuse a folder that holds another run. If `may_extend`, and it holds this one finished at
    fewer steps, return their number."""
    if not other_code(config, stored_keys(folder)):
        _check_same_code(config, folder)
    changed = differences(config, folder)
    if may_extend and changed.keys() == {"train.steps"}:
        before, now = changed["train.steps"]
        if before < now and folder.finished_steps() == before:
            return before
    if changed:
        changes = [f"{k}={spelled(old)}, not {spelled(new)}" for k, (old, new) in changed.items()]
        more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
        raise UserError(
            f"{folder.path} holds a different run ({'; '.join(changes[:4])}{more}). "
            "Pass another --out, or repeat that run's settings to resume it."
        )
    return None


def check_same_files(task: Task, folder: RunFolder) -> None:
    """Refuse to go on if a file that the task reads has changed since the run began."""
    if not (task.description.files and folder.has_setup()):
        return
    before = folder.read_setup()["task"]["files"]
    for name, digest in task.description.files.items():
        if before.get(name, digest) != digest:
            raise UserError(
                f"{name} has changed since the run in {folder.path} read it. Put the earlier "
                "file back, or run into another --out."
            )


def reopen(
    folder: RunFolder,
    step: int | None = None,
    task: Code | None = None,
    model: Code | None = None,
    device: str | None = None,
) -> tuple[Trainer, int]:
    """The run at a kept step, by default the last, and that step. A user's classes may have changed
    since, as to add a probe, so long as the weights fit."""
    config, stored = stored_config(folder, task, model), stored_weights(folder, step)
    if (
        is_custom(task)
        and asdict(layout := build_task(config).layout) != folder.read_setup()["layout"]
    ):
        raise UserError(
            f"{config.task.family} has {layout}, which the model in {folder.path} was not built "
            "for. Name the version of the class that it was trained on."
        )
    # The run's GPU may not be on this machine.
    config = replace(config, device=device or ("cpu" if config.device == "cpu" else "auto"))
    trainer = Trainer.restore(config, stored)
    check_same_files(trainer.task, folder)
    return trainer, stored.step


def _same_code(stored: str, given: Code) -> bool:
    if is_custom(stored) and is_custom(given):
        return class_name(stored) == class_name(given)
    return stored.lower() == str(given).lower()


def _check_same_code(config: RunConfig, folder: RunFolder) -> None:
    for source in filter(None, map(source_of, (config.task, config.model))):
        setup = folder.read_setup() if folder.has_setup() else {}
        if what := source.change_since(setup):
            raise UserError(
                f"{what} has changed since the run in {folder.path} began. Put the earlier "
                "code back, or run into another --out."
            )
