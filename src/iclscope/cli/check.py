"""`check`: a device beside plain PyTorch on the CPU, as tables to paste into a bug report."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from iclscope.cli.output import AsJson, emit
from iclscope.terminal import printable


def check(
    recipes: Annotated[
        list[str] | None, typer.Argument(metavar="[RECIPE]...", help="By default, all of them.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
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


def _print(record: dict[str, Any]) -> None:
    from iclscope.progress import duration

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.2g}"

    hardware = record["hardware"]
    software = ", ".join(f"{name} {own}" for name, own in record["versions"].items() if own)
    print(f"{hardware['name']} ({hardware['device']}, {hardware['threads']} threads), {software}")
    _markdown(
        ("Check", "Result", "Relative difference", "Limit"),
        (
            (c["name"], f"{c['result']} {c['note']}", number(c["difference"]), number(c["limit"]))
            for c in record["checks"]
        ),
    )
    _markdown(
        ("Recipe", "Precision", "A step", "All steps", "Share of the peak"),
        (
            (
                *(own["recipe"], own["precision"], duration(own["step_seconds"])),
                *(duration(own["training_seconds"]), f"{own['share_of_peak']:.0%}"),
            )
            for own in record["speeds"]
        ),
    )
    verdict = "All checks passed" if record["passed"] else "Some checks FAILED"
    print(f"\n{verdict}, in {duration(record['seconds'])}.")


def _markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for cells in (titles, ["---"] * len(titles), *rows):
        print("| " + " | ".join(printable(c.strip()).replace("|", r"\|") for c in cells) + " |")
