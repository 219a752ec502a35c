"""Opening a stored run: its config, its task, and its model or its trainer at a kept step.

The code that a folder names is never imported. A class that the user gives stands in for it.
"""

import shlex
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from iclscope import settings, tasks
from iclscope.errors import UserError
from iclscope.models import build_model, model_config
from iclscope.models.base import SequenceModel
from iclscope.models.edits import changed_since
from iclscope.prompts import Layout
from iclscope.runs.folder import RunFolder
from iclscope.runs.weights import stored_weights
from iclscope.seeds import stream
from iclscope.settings import Setting, flatten
from iclscope.tasks.base import Task
from iclscope.training.config import RunConfig, build_task, parse
from iclscope.training.member import load_into
from iclscope.training.trainer import Trainer
from iclscope.user_code import KEYS, Code, Role, class_name, is_custom


def stored_keys(folder: RunFolder) -> dict[str, Setting]:
    """Return a trained run's settings by their dotted keys. A Monitor's folder is refused."""
    config = folder.read_config()
    if "monitor" in config:
        raise UserError(
            f"{folder.path} holds a Monitor's readings and no model, so it cannot be trained or "
            "probed. Use `iclscope show` on it, or pass another folder."
        )
    return flatten(config)


def stored_config(
    folder: RunFolder, task: Code | None = None, model: Code | None = None
) -> RunConfig:
    """Return a run's config. `task` and `model` stand in for the classes that it names."""
    keys = stored_keys(folder)
    code = {
        KEYS["task"]: _stand_in(folder, keys, "task", task),
        KEYS["model"]: _stand_in(folder, keys, "model", model),
    }
    return parse({**keys, **code})


def stored_task(folder: RunFolder, code: Code | None) -> Task:
    """Return the task with the run's own seen tasks, and the prompts of its readings."""
    keys = stored_keys(folder)
    schema = tasks.task_config(_stand_in(folder, keys, "task", code))
    own = _section(keys, "task")
    del own[KEYS["task"]]
    task = tasks.build_task(settings.build(schema, own, {}, "task."), _whole(keys, "seed"))
    check_same_files(task, folder)
    task.reading_size = _whole(keys, "readings.prompts")
    return task


def untrained_model(folder: RunFolder, code: Code | None) -> SequenceModel:
    """Return the run's model with the initial weights of its seed, in evaluation mode."""
    keys = stored_keys(folder)
    schema = model_config(_stand_in(folder, keys, "model", code))
    config: Any = settings.build(schema, _section(keys, "model"), {}, "model.")
    recorded = folder.read_setup()["layout"]
    layout = Layout(**recorded) if recorded else stored_task(folder, None).layout
    return build_model(config, layout, stream(_whole(keys, "seed"), "weights")).eval()


def stored_model(folder: RunFolder, code: Code | None, step: int | None) -> SequenceModel:
    """Return the run's model at a kept step, by default the last."""
    model = untrained_model(folder, code)
    _warn_of_edits(folder)
    load_into(model, stored_weights(folder, step).state["model"])
    return model


def reopen(
    folder: RunFolder,
    step: int | None = None,
    task: Code | None = None,
    model: Code | None = None,
    device: str | None = None,
) -> tuple[Trainer, int]:
    """Return the run's trainer at a kept step, by default the last, and that step.

    A user's classes may have changed since, as to add a probe, so long as the weights fit.
    """
    config = stored_config(folder, task, model)
    stored = stored_weights(folder, step)
    if is_custom(task):
        _check_same_layout(config, folder)
    # The run's GPU may not be on this machine.
    config = replace(config, device=device or ("cpu" if config.device == "cpu" else "auto"))
    trainer = Trainer.restore(config, stored)
    check_same_files(trainer.task, folder)
    _warn_of_edits(folder)
    return trainer, stored.step


def _warn_of_edits(folder: RunFolder) -> None:
    """An edit may be meant for looking at stored weights, so it is not refused."""
    if changed := changed_since(folder.read_setup().get("edited_files", {})):
        warnings.warn(
            f"{changed} has changed since the run in {folder.path} was trained, so its weights "
            "are opened with other code than they learned with.",
            stacklevel=2,
        )


def check_same_files(task: Task, folder: RunFolder) -> None:
    """Refuse to go on if a file that the task reads has changed since the run began."""
    if not (task.description.files and folder.setup_file.exists()):
        return
    before = folder.read_setup()["task"]["files"]
    for name, digest in task.description.files.items():
        if before.get(name, digest) != digest:
            raise UserError(
                f"{name} has changed since the run in {folder.path} read it. Put the earlier "
                "file back, or run into another --out."
            )


def is_same_code(stored: Setting, given: object) -> bool:
    """Return whether two names are of one family, architecture or class, wherever its file is."""
    if is_custom(stored) and is_custom(given):
        return class_name(str(stored)) == class_name(
            given if isinstance(given, type) else str(given)
        )
    return str(stored).lower() == str(given).lower()


def _stand_in(
    folder: RunFolder, keys: Mapping[str, Setting], role: Role, given: Code | None
) -> Code:
    """The code to run as the task or the model: what the user gave, or else one of ours."""
    named = str(keys[KEYS[role]])
    if is_custom(named) and not is_custom(given):
        raise UserError(
            f"{folder.path} was trained with the code {named}, which a folder may not run. If you "
            f"trust that code, add --{role} {shlex.quote(named)}, or the path of your own copy. In "
            f"Python, pass it to load_run as {role}=."
        )
    if given and not is_same_code(named, given):
        remedy = "Name a copy of that class." if is_custom(named) else f"Leave --{role} out."
        raise UserError(
            f"{folder.path} was trained with {named}, not {getattr(given, '__name__', given)}. "
            f"{remedy}"
        )
    return given or named


def _check_same_layout(config: RunConfig, folder: RunFolder) -> None:
    layout = build_task(config).layout
    if asdict(layout) != folder.read_setup()["layout"]:
        raise UserError(
            f"{config.task.family} has {layout}, which the model in {folder.path} was not built "
            "for. Name the version of the class that it was trained on."
        )


def _section(keys: Mapping[str, Setting], name: str) -> dict[str, Setting]:
    return {key: value for key, value in keys.items() if key.startswith(f"{name}.")}


def _whole(keys: Mapping[str, Setting], key: str) -> int:
    """The value of one of `RunConfig`'s own whole numbers, checked as when it was typed."""
    value = settings.convert(RunConfig, {key: keys.get(key)}, {})[key]
    assert isinstance(value, int)
    return value
