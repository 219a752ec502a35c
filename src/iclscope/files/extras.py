"""Packages that only some commands need."""

import os
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from iclscope.errors import UserError


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which of iclscope's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. {how_to_install(extra)}"
        ) from error


def how_to_install(extra: str) -> str:
    """A sentence with the command that installs an extra.

    It names the clone's path, since iclscope is not on PyPI, where its name could be anybody's.
    """
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    pip = [sys.executable, "-m", "pip", "install"]
    clone = Path(__file__).parents[3]
    if (clone / "bootstrap.py").is_file():
        return f"Run: {join([*pip, '-e', f'{clone}[{extra}]'])}"
    return f"In a clone of iclscope, run: {join([*pip, f'.[{extra}]'])}"
