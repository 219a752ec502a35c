"""`sweep`, and the flags that it shares with `reproduce`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from iclscope.cli.display import paragraph, print_table
from iclscope.cli.output import AsJson, emit, resumable
from iclscope.errors import UserError
from iclscope.progress import duration
from iclscope.report.words import metric
from iclscope.settings import spelled
from iclscope.sweeps.placement import Placement
from iclscope.terminal import printable, say

Entry = dict[str, Any]


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Where the runs go")


On = Annotated[str, _flag("local|ray|slurm", "Processes here, a Ray cluster or a Slurm one.")]
Workers = Annotated[
    int | None, _flag("N", "Runs at once: by default one a GPU, or a core. 0 uses this process.")
]
Threads = Annotated[int, _flag("N", "Threads for each run.")]
Gpus = Annotated[int, _flag("N", "ray, slurm: GPUs to reserve for each run.")]
Address = Annotated[str | None, _flag("HOST:PORT", "ray: the cluster, in place of a local one.")]
Slurm = Annotated[
    list[str] | None, _flag("NAME=VALUE", "slurm: an sbatch option, such as mem=16G. Repeatable.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the runs and their cost, and stop.")]


def sweep(
    source: Annotated[
        str, typer.Argument(metavar="RECIPE|FILE.yaml", help="What every run starts from.")
    ],
    grid: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=A,B]...", help="Such as task.tasks=16,96 seed=0..3."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, sweeps/RECIPE.")
    ] = None,
    reports: Annotated[bool, typer.Option(help="Draw each run's report.")] = True,
    dry_run: DryRun = False,
    on: On = "local",
    workers: Workers = None,
    threads: Threads = 1,
    gpus: Gpus = 0,
    address: Address = None,
    slurm: Slurm = None,
    as_json: AsJson = False,
) -> None:
    """Train every combination of some settings. The same command again resumes."""
    placement = Placement(on.lower(), workers, threads, gpus, address, slurm or ())
    from iclscope.outputs import check_folder
    from iclscope.sweeps.grid import expand
    from iclscope.sweeps.sweep import SWEEP_FOLDER, plan_sweep, run_sweep

    folder = (out or Path("sweeps", Path(source).stem)).expanduser()
    check_folder(folder, SWEEP_FOLDER)
    cells = expand(source, grid or (), folder / "runs", reports, say)
    if dry_run:
        emit(as_json, plan_sweep(cells, placement), print_plan)
        return
    with resumable():
        record = run_sweep(cells, placement, folder, say)
    emit(as_json, record, _print_results)
    if failed := [run for run in record["runs"] if run["error"]]:
        raise UserError(
            f"{len(failed):,} of {len(cells):,} runs failed. The first: {failed[0]['error']}"
        )


def print_plan(record: dict[str, Any]) -> None:
    def cost(run: Entry) -> list[str]:
        return [duration(run["seconds"]) if run["seconds"] else "–"]

    _print_grid(record["runs"], ["time"], cost)
    left, cost_of = sum(r["status"] == "planned" for r in record["runs"]), record["estimate"]
    if not left:
        paragraph("No run is left to train.")
        return
    paragraph(
        f"{left:,} of {len(record['runs']):,} runs to train: about {duration(cost_of['seconds'])} "
        f"in all at this machine's speed, or {duration(cost_of['wall_seconds'])} with "
        f"{cost_of['workers']:,} at once."
    )


def _print_results(record: dict[str, Any]) -> None:
    def figures(run: Entry) -> list[str]:
        return [metric(run["held_out"][name]) for name in ("accuracy", "loss", "epistemic")]

    _print_grid(record["runs"], ["accuracy", "loss", "EU"], figures)
    print(printable(f"Table: {record['table']}"))
    print(printable(f"Report: {record['report']}"))


def _print_grid(runs: list[Entry], titles: list[str], cells: Callable[[Entry], list[str]]) -> None:
    keys = _independent([run["settings"] for run in runs])
    rows = (
        [*(spelled(run["settings"][k]) for k in keys), run["status"], *cells(run)] for run in runs
    )
    print_table([*keys, "status", *titles], rows)


def _independent(settings: list[Entry]) -> list[str]:
    """Of keys that change in step, as IVON's do with `posterior`, a terminal has room for one."""
    by_pattern: dict[tuple[int, ...], str] = {}
    for key in settings[0]:
        order: dict[Any, int] = {}
        pattern = tuple(order.setdefault(own[key], len(order)) for own in settings)
        if pattern not in by_pattern or key == "posterior":
            by_pattern[pattern] = key
    return list(by_pattern.values())
