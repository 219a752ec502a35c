"""Which run a folder holds, whether a command may go on with it, and from where."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from iclscope.errors import UserError
from iclscope.models.edits import changed_since
from iclscope.runs.checkpoints import Checkpoint, load_checkpoint, saved_steps
from iclscope.runs.folder import RunFolder
from iclscope.runs.weights import stored_weights
from iclscope.settings import Setting, spelled
from iclscope.training.config import RunConfig
from iclscope.training.recipes import RunRequest
from iclscope.training.stored import is_same_code, stored_keys
from iclscope.user_code import KEYS, source_of

OWN_SETTINGS = (
    "{path} keeps the settings that it began with, though its recipe now has others. "
    "For those, pass another --out."
)
_LISTED = 4  # Differences that a message spells out.


class Difference(NamedTuple):
    """The two values of a key on which a stored run and a command disagree."""

    stored: Setting
    wanted: Setting


@dataclass(frozen=True)
class Start:
    """Where training takes up a folder.

    Attributes:
        checkpoint: The state to go on from, or None to begin at the initial weights.
        ended_at: The step at which the run had ended, if it is now to be trained on.
    """

    checkpoint: Checkpoint | None = None
    ended_at: int | None = None

    @property
    def step(self) -> int:
        """The number of steps that have been taken."""
        return self.checkpoint.step if self.checkpoint else 0


def config_for(request: RunRequest, folder: RunFolder) -> RunConfig:
    """Return the request's config, unless the same request began a run in `folder`.

    That run resumes from its own config, whatever its recipe has become since.
    """
    config = request.config
    try:
        changed = _differences(config, stored_keys(folder))
        origin = folder.read_setup()["origin"] if changed else None
    except (UserError, OSError):  # Whatever opens the folder next names what is wrong.
        return config
    if origin is None or origin["recipe"] != request.recipe:
        return config
    users_own = {*request.explicit, *origin["explicit"], *KEYS.values()}
    retuned = {key: values.stored for key, values in changed.items() if key not in users_own}
    return config.with_keys(config.flat() | retuned)


def starting_point(config: RunConfig, folder: RunFolder) -> Start | None:
    """Return where to take up the folder, or None if it is finished and its weights are gone."""
    if not folder.config_file.exists():
        return Start()
    ended_at = check_same_run(config, folder, may_extend=True)
    folder.refuse_newer()
    checkpoint = load_checkpoint(folder.checkpoints)
    if checkpoint:
        return Start(checkpoint, ended_at)
    if ended_at:
        raise UserError(
            f"{folder.path} has no checkpoint to train on from. To begin from its kept weights, "
            f"set train.start_from={folder.path} and pass another --out."
        )
    steps = config.train.steps
    if folder.finished_steps() != steps:
        return Start()
    if steps not in saved_steps(folder.weights):
        return None
    _, rows = folder.read_readings()
    return Start(replace(stored_weights(folder, steps), rows=rows))


def check_same_run(config: RunConfig, folder: RunFolder, may_extend: bool = False) -> int | None:
    """Refuse a folder that holds another run.

    Returns:
        If `may_extend`, and the folder holds this run finished at fewer steps, their number.
    """
    stored = stored_keys(folder)
    if not other_code(config, stored):
        _check_code_unchanged(config, folder)
    changed = _differences(config, stored)
    if not changed:
        return None
    if may_extend and changed.keys() == {"train.steps"}:
        ended_at = folder.finished_steps()
        if ended_at and ended_at == changed["train.steps"].stored and ended_at < config.train.steps:
            return ended_at
    changes = [f"{key}={spelled(old)}, not {spelled(new)}" for key, (old, new) in changed.items()]
    more = f"; and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    raise UserError(
        f"{folder.path} holds a different run ({'; '.join(changes[:_LISTED])}{more}). "
        "Pass another --out, or repeat that run's settings to resume it."
    )


def other_code(config: RunConfig, stored: Mapping[str, Setting]) -> str | None:
    """Return the key by which `stored` names another task family or architecture, if it does."""
    wanted = config.flat()
    return next((key for key in KEYS.values() if not is_same_code(stored[key], wanted[key])), None)


def _differences(config: RunConfig, stored: Mapping[str, Setting]) -> dict[str, Difference]:
    """Each key that differs. The device may, and so may the place of a user's code."""
    wanted = config.flat()
    if key := other_code(config, stored):
        return {key: Difference(stored[key], wanted[key])}
    complete = config.with_keys(stored).flat()
    return {
        key: Difference(complete.get(key), value)
        for key, value in wanted.items()
        if key != "device" and complete.get(key) != value
    }


def _check_code_unchanged(config: RunConfig, folder: RunFolder) -> None:
    if not folder.setup_file.exists():
        return
    setup = folder.read_setup()
    sources = filter(None, map(source_of, (config.task, config.model)))
    changes = [source.change_since(setup) for source in sources]
    changes.append(changed_since(setup.get("edited_files", {})))
    for changed in filter(None, changes):
        raise UserError(
            f"{changed} has changed since the run in {folder.path} began. Put the earlier "
            "code back, or run into another --out."
        )
