"""`check`: a device beside plain PyTorch on the CPU, as tables to paste into a bug report."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from iclscope.cli.output import AsJson, emit
from iclscope.progress import duration
from iclscope.terminal import printable

if TYPE_CHECKING:
    from iclscope.checking import Check, DeviceReport, Speed


def check(
    recipes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE]...", help="The recipes to check and time. By default, all."
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(help="The device to check: auto, cpu, cuda, cuda:N or mps.")
    ] = "auto",
    as_json: AsJson = False,
) -> None:
    """Test a GPU against the CPU, and time it. It exits with 1 if a check fails."""
    from iclscope.checking import check_device
    from iclscope.hardware import keep_freed_memory

    keep_freed_memory()
    record = check_device(device.lower(), recipes or ())
    emit(as_json, record, _print)
    if not record["passed"]:
        raise typer.Exit(1)


def _print(report: "DeviceReport") -> None:
    hardware = report["hardware"]
    software = ", ".join(f"{name} {own}" for name, own in report["versions"].items() if own)
    print(f"{hardware['name']} ({hardware['device']}, {hardware['threads']} threads), {software}")
    _markdown(
        ("Check", "Result", "Relative difference", "Limit"), map(_check_row, report["checks"])
    )
    titles = ("Recipe", "Precision", "A step", "All steps", "Share of the peak")
    _markdown(titles, map(_speed_row, report["speeds"]))
    verdict = "All checks passed" if report["passed"] else "Some checks FAILED"
    print(f"\n{verdict}, in {duration(report['seconds'])}.")


def _check_row(check: "Check") -> list[str]:
    numbers = ["" if n is None else f"{n:.2g}" for n in (check["difference"], check["limit"])]
    return [check["name"], f"{check['result']} {check['note']}", *numbers]


def _speed_row(speed: "Speed") -> list[str]:
    times = [duration(speed["step_seconds"]), duration(speed["training_seconds"])]
    return [speed["recipe"], speed["precision"], *times, f"{speed['share_of_peak']:.0%}"]


def _markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for cells in (titles, ["---"] * len(titles), *rows):
        print("| " + " | ".join(printable(c.strip()).replace("|", r"\|") for c in cells) + " |")
