"""`compare`: several runs on one page."""

from pathlib import Path
from typing import Any

from iclscope.errors import UserError
from iclscope.runs.folder import as_written
from iclscope.training.run import PathLike, Run


def compare(*folders: PathLike, out: PathLike = "comparison") -> dict[str, Any]:
    """Put several runs on one page in the folder `out`. Returns what `show --json` prints."""
    from iclscope.comparing.page import write_comparison

    if not folders:
        raise UserError("No run folder was given. Pass some, like compare('runs/a', 'runs/b').")
    runs = [Run(folder) for folder in dict.fromkeys(map(Path, folders))]
    stored = [run._folder for run in runs]
    results = [folder.read() for folder in stored]
    with as_written(stored):
        page = write_comparison(stored, results, Path(out).expanduser())
    splits = ({"held_out": own.setup["task"]["held_out"]} for own in results)
    return {"runs": [r.summary | s for r, s in zip(runs, splits, strict=True)], "report": str(page)}
