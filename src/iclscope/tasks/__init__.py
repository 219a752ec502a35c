"""Task families. A new one is a module and a line in `FAMILIES`, or a user's own class."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from iclscope import settings
from iclscope.errors import UserError, suggestion
from iclscope.tasks.base import Task
from iclscope.tasks.custom.task import CustomTask, custom_config
from iclscope.tasks.dirichlet import MarkovConfig, MarkovTask, UrnConfig, UrnTask
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.task import HMMTask
from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.task import ModularTask
from iclscope.tasks.regression.config import RegressionConfig
from iclscope.tasks.regression.task import RegressionTask
from iclscope.user_code import Code, find_source, is_custom, source_of


class Family(NamedTuple):
    """The dataclass of a family's `task.*` keys, and what builds its task from them and a seed."""

    config: type
    build: Callable[[Any, int], Task]


FAMILIES = {
    "modular": Family(ModularConfig, ModularTask),
    "hmm": Family(HMMConfig, HMMTask),
    "regression": Family(RegressionConfig, RegressionTask),
    "urn": Family(UrnConfig, UrnTask),
    "markov": Family(MarkovConfig, MarkovTask),
}


def make_task(family: Code, /, *, seed: int = 0, **keys: Any) -> Task:
    """A task of a family, or of a class of your own. `keys` are its `task.*` keys.

    The seed fixes which tasks are seen in training, as it does for a run.
    """
    return task_from_keys(family, keys, seed)


def task_from_keys(family: Code, keys: Mapping[str, Any], seed: int) -> Task:
    """As `make_task`, for keys that a user typed, which may have any name."""
    values = {f"task.{key}": value for key, value in keys.items()}
    return build_task(settings.build(task_config(family), values, {}, "task."), seed)


def task_config(family: Code) -> type:
    """This imports `module:Class`, so such a name must come from the user's own command."""
    if is_custom(family):
        return custom_config(find_source(family, "task"))
    if (name := str(family).lower()) not in FAMILIES:
        raise UserError(
            f"task.family={family} is not an option. {suggestion(name, FAMILIES)} "
            "A class of your own is named like task=my_module:MyTask."
        )
    return FAMILIES[name].config


def build_task(config: Any, seed: int) -> Task:
    return (CustomTask if source_of(config) else FAMILIES[config.family].build)(config, seed)
