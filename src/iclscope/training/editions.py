"""A recipe may be retuned, and a command that began a run before that must still resume it."""

from collections.abc import Sequence
from pathlib import Path

from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.training.opening import check_same_run
from iclscope.training.recipes import load_config

KEPT = (
    "{path} began before its recipe was retuned, and keeps the settings that it began with. "
    "For the current ones, pass another --out."
)


def began_on_first_edition(source: str, overrides: Sequence[str], path: Path) -> bool:
    """Whether `path` holds the run that this command gave before its recipe was retuned."""
    folder = RunFolder(path)
    try:
        if not folder.config_file.exists():
            return False
        first = load_config(source, overrides, first_edition=True)
        if first == load_config(source, overrides):
            return False
        check_same_run(first, folder)
    except (UserError, OSError):  # Whatever opens the folder next names what is wrong.
        return False
    return True
