"""What a folder of format 1 left unsaid. It is filled in on reading, and no file changes."""

from typing import Any

# The recipes that once went by another's name. A folder of format 1 may have come from either.
FORMERLY = {"grok": "grok-short", "regression": "regression-mean"}

_MODULAR = {"memorising": "Bayesian over the seen tasks", "generalising": "Bayesian over all tasks"}


def complete_setup(setup: dict[str, Any], config: dict[str, Any]) -> None:
    task, monitor = setup["task"], config.get("monitor")
    regression = config.get("task", {}).get("family") == "regression"
    task.setdefault("references", {} if monitor else _MODULAR)
    task.setdefault("titles", task["references"] if regression else {})
    task.setdefault("unit", "D" if regression else "")
    real = regression or setup.get("layout", {}).get("classes") == 0
    own = "gaussian" if real else "categorical"
    setup.setdefault("likelihood", monitor["likelihood"] if monitor else own)
