"""Packages that only some commands need."""

from importlib import import_module
from typing import Any

from iclscope.errors import UserError


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which of iclscope's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. "
            f"In iclscope's environment, run: pip install 'iclscope[{extra}]'"
        ) from error
