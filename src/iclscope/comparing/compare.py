"""`compare`: several runs on one page."""

from pathlib import Path
from typing import TypedDict

from iclscope.errors import UserError
from iclscope.runs.records import RunSummary
from iclscope.training.run import PathLike, Run


class ComparedRun(RunSummary):
    """A run's summary, with the name of the split that it is compared on."""

    held_out: str


class Comparison(TypedDict):
    """What `iclscope show --json` prints for several runs. `report` is the path of their page."""

    runs: list[ComparedRun]
    report: str


def compare(*folders: PathLike, out: PathLike = "comparison") -> Comparison:
    """Put several runs on one page, in the folder `out`. The runs are only read.

    Returns:
        The dict that `iclscope show --json` prints: each run's summary under `runs`, and the
        page's path under `report`.

    Example:
        >>> comparison = iclscope.compare("runs/grok", out="comparison")
        >>> comparison["runs"][0]["held_out"]
        'ood_val'
    """
    from iclscope.comparing.page import write_comparison

    if not folders:
        raise UserError("No run folder was given. Pass some, like compare('runs/a', 'runs/b').")
    runs = [Run(folder) for folder in dict.fromkeys(map(Path, folders))]
    results = [run.folder.read() for run in runs]
    page = write_comparison([run.folder for run in runs], results, Path(out).expanduser())
    compared: list[ComparedRun] = [
        {**run.summary, "held_out": own.held_out} for run, own in zip(runs, results, strict=True)
    ]
    return {"runs": compared, "report": str(page)}
