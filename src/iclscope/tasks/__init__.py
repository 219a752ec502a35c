"""Task families. A new one is a module and a line in `FAMILIES`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from iclscope.tasks.base import Task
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
