"""`run`, `show` and `probe`: the commands of a run folder."""

import errno
from pathlib import Path
from typing import Annotated

import typer

from iclscope.cli.display import say
from iclscope.cli.output import AsJson, Overrides, emit, resumable
from iclscope.cli.results import print_comparison, print_probe, print_run, run_record
from iclscope.errors import UserError


def run(
    source: Annotated[
        str,
        typer.Argument(metavar="RECIPE|FILE.yaml", help="Such as grok or ginc, or your own file."),
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. By default, one under runs/."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train, measure and report. The same command again resumes."""
    from iclscope.cli.progress import LiveProgress
    from iclscope.hardware import keep_freed_memory
    from iclscope.report.page import write_report
    from iclscope.runs.folder import RunFolder
    from iclscope.training.editions import KEPT, began_on_first_edition
    from iclscope.training.loop import follow, train
    from iclscope.training.opening import check_runnable
    from iclscope.training.recipes import default_folder, load_config
    from iclscope.training.team import assembled

    keys = overrides or ()
    folder = RunFolder((out or default_folder(source, keys)).expanduser())
    earlier = began_on_first_edition(source, keys, folder.path)
    config = load_config(source, keys, first_edition=earlier)
    check_runnable(config)
    keep_freed_memory()
    with assembled(config) as team:
        if team.rank:
            return follow(config, folder, team)
        if earlier:
            say(KEPT.format(path=folder.path))
        with resumable(), folder.lock():
            with LiveProgress(folder.path) as progress:
                train(config, folder, progress, team)
            result = folder.read()
            write_report(result, folder)
    emit(as_json, run_record(result, folder), print_run)


def show(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="A run folder, or several to compare.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where a comparison goes. By default, comparison/."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a run's result and redraw its report, or compare several runs on one page."""
    if len(directories) > 1 or out:
        _compare(directories, out or Path("comparison"), as_json)
    else:
        _redraw(directories[0], as_json)


def _compare(directories: list[Path], out: Path, as_json: bool) -> None:
    from iclscope.report.comparison import write_comparison
    from iclscope.runs.folder import RunFolder, as_written

    folders = [RunFolder(path.expanduser()) for path in dict.fromkeys(directories)]
    runs = [folder.read() for folder in folders]
    with as_written(folders):
        page = write_comparison(folders, runs, out.expanduser())
    listed = [
        run_record(run, folder) | {"held_out": run.setup["task"]["held_out"]}
        for run, folder in zip(runs, folders, strict=True)
    ]
    emit(as_json, {"runs": listed, "report": str(page)}, print_comparison)


def _redraw(directory: Path, as_json: bool) -> None:
    from iclscope.files.locking import BusyError
    from iclscope.report.page import write_report
    from iclscope.runs.folder import RunFolder, as_written

    folder = RunFolder(directory.expanduser())
    folder.read_config()  # Before the lock, which would make a folder that is not there.
    result = None
    try:
        with folder.lock(), as_written([folder]):
            write_report(result := folder.read(), folder)
    except BusyError:
        say("The run is still being written, so its report was not redrawn.")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        say("The folder is read-only, so its report was not redrawn.")
    with as_written([folder]):
        emit(as_json, run_record(result or folder.read(), folder), print_run)


def probe(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    kind: Annotated[str, typer.Argument(metavar="context|noise|grid", help="What to sweep.")],
    values: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Values in place of the default sweep.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="By default, the run's held-out split.")] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="MODULE:CLASS", help="For a run of your own task: its code, to run."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Sweep the prompt at the run's latest weights."""
    from iclscope.runs.folder import RunFolder
    from iclscope.training.probing import probe_run

    try:
        numbers = None if values is None else [float(part) for part in values.split(",")]
    except ValueError as error:
        raise UserError(
            f"--values {values} is not a list of numbers. Write it like 1,2,4."
        ) from error
    record = probe_run(RunFolder(directory.expanduser()), kind.lower(), numbers, split, task)
    emit(as_json, record, print_probe)
