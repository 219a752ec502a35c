"""Task families. A new one is a module and a line in `FAMILIES`, or a user's own class."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from iclscope.errors import UserError, suggestion
from iclscope.tasks.base import Task
from iclscope.tasks.custom.config import config_class
from iclscope.tasks.custom.source import find_source, is_custom
from iclscope.tasks.custom.task import CustomTask
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.task import HMMTask
from iclscope.tasks.modular.config import ModularConfig
from iclscope.tasks.modular.task import ModularTask
from iclscope.tasks.regression.config import RegressionConfig
from iclscope.tasks.regression.task import RegressionTask


class Family(NamedTuple):
    """The dataclass of a family's `task.*` keys, and what builds its task from them and a seed."""

    config: type
    build: Callable[[Any, int], Task]


FAMILIES = {
    "modular": Family(ModularConfig, ModularTask),
    "hmm": Family(HMMConfig, HMMTask),
    "regression": Family(RegressionConfig, RegressionTask),
}


def find_family(name: str) -> Family:
    """This imports `module:Class`, so such a name must come from the user's own command."""
    if is_custom(name):
        source = find_source(name)
        return Family(config_class(source), partial(CustomTask, source))
    if name.lower() not in FAMILIES:
        raise UserError(
            f"task.family={name} is not an option. {suggestion(name, FAMILIES)} "
            "A class of your own is named like task=my_module:MyTask."
        )
    return FAMILIES[name.lower()]
