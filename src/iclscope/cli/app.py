"""The commands. Each imports what it needs when it is called, so `--help` is quick."""

import errno
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

import iclscope
from iclscope.cli import display, oracle, theory
from iclscope.cli.audit import audit
from iclscope.cli.export import export
from iclscope.cli.output import AsJson, Overrides, emit
from iclscope.cli.reproduce import reproduce
from iclscope.cli.sweep import sweep
from iclscope.errors import UserError

app = typer.Typer(
    help="See when a model starts to learn in context, and how sure it is.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"iclscope {iclscope.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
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
    from iclscope.report.page import write_report
    from iclscope.runs.folder import RunFolder
    from iclscope.training.hardware import keep_freed_memory
    from iclscope.training.loop import follow, train
    from iclscope.training.opening import check_runnable
    from iclscope.training.recipes import default_folder, load_config
    from iclscope.training.team import assembled

    config = load_config(source, overrides or ())
    check_runnable(config)
    folder = RunFolder((out or default_folder(source, overrides or ())).expanduser())
    keep_freed_memory()
    with assembled(config) as team:
        if team.rank:
            return follow(config, folder, team)
        with folder.lock():
            with LiveProgress(folder.path) as progress:
                train(config, folder, progress, team)
            result = folder.read()
            write_report(result, folder)
    emit(as_json, display.run_record(result, folder), display.print_run)


@app.command()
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
        display.run_record(run, folder) | {"held_out": run.setup["task"]["held_out"]}
        for run, folder in zip(runs, folders, strict=True)
    ]
    emit(as_json, {"runs": listed, "report": str(page)}, display.print_comparison)


def _redraw(directory: Path, as_json: bool) -> None:
    from iclscope.files.locking import BusyError
    from iclscope.report.page import write_report
    from iclscope.runs.folder import RunFolder, as_written

    folder = RunFolder(directory.expanduser())
    result = folder.read()
    try:
        with folder.lock(), as_written([folder]):
            write_report(result := folder.read(), folder)
    except BusyError:
        display.say("The run is still being written, so its report was not redrawn.")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        display.say("The folder is read-only, so its report was not redrawn.")
    with as_written([folder]):
        emit(as_json, display.run_record(result, folder), display.print_run)


@app.command()
def probe(
    directory: Folder,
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
    emit(as_json, record, display.print_probe)


app.command()(sweep)
app.command()(audit)
app.command()(reproduce)
app.command()(export)
app.add_typer(oracle.app, name="oracle")
app.add_typer(theory.app, name="theory")


def main() -> None:
    """Exit with 2 for a user's mistake, 1 for the machine's, and 130 when interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has no Δ.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="iclscope")
    except UserError as error:
        _fail(str(error), 2)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _fail(f"{place}{error.strerror}. Free some space and repeat the command to go on.", 1)
        _fail(f"{place}{error.strerror or error}. Check the path and its permissions.", 2)
    except (MemoryError, RuntimeError) as error:
        # PyTorch's allocators raise RuntimeError, on the CPU and on CUDA.
        phrases = ("out of memory", "can't allocate memory")
        if isinstance(error, RuntimeError) and not any(text in str(error) for text in phrases):
            raise
        _fail(
            "Out of memory. For a run, lower train.micro_batch, train.batch_size, "
            "readings.prompts, laplace.prompts or the model's size. For a file, split it.",
            1,
        )


def _fail(message: str, status: int) -> None:
    display.say(f"Error: {message}")
    sys.exit(status)
