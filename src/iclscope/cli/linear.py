"""`theory linear`: delayed generalisation in a Bayesian linear model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from iclscope.cli.display import paragraph, print_table
from iclscope.cli.oracle import Encoding
from iclscope.cli.output import AsJson, emit
from iclscope.errors import UserError
from iclscope.terminal import printable

if TYPE_CHECKING:
    from iclscope.theory.delay import DelayRecord

_EVENTS: dict[Literal["training_peak", "population_peak", "training_95", "population_95"], str] = {
    "training_peak": "training EU peaks",
    "population_peak": "population EU peaks",
    "training_95": "training accuracy 0.95",
    "population_95": "population accuracy 0.95",
}


def linear(
    ratio: Annotated[
        float | None,
        typer.Option(
            metavar="λ", help="The ratio d/n of features to examples, below 1. By default, 0.5."
        ),
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(
            metavar="ε", help="A prediction counts as right if its squared error is under ε."
        ),
    ] = 1e-3,
    design: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own n × d design matrix, as CSV or .npy."),
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option(help="Whether the design file's first row of numbers is a header."),
    ] = None,
    row_names: Annotated[
        bool | None,
        typer.Option(help="Whether the design file's first column only names the rows."),
    ] = None,
    encoding: Encoding = None,
    dim: Annotated[
        int | None,
        typer.Option(
            metavar="D", help="The number of features of the Gaussian design. By default, 400."
        ),
    ] = None,
    data_precision: Annotated[
        float, typer.Option(help="The number of examples over their noise variance, n/σ².")
    ] = 1.0,
    prior_precision: Annotated[
        float, typer.Option(help="The precision of the prior on each weight, 1/τ².")
    ] = 1e-4,
    seed: Annotated[int, typer.Option(help="The seed of the Gaussian designs.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw the figures in this folder.")
    ] = None,
    beside: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Also draw this run beside the linear model.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compute the delay between fitting and generalising in a Bayesian linear model."""
    from iclscope.files.matrix import read_matrix
    from iclscope.theory import delay
    from iclscope.theory.linear import Precisions

    if beside and not out:
        raise UserError("--beside draws a figure. Pass --out as well, to say where.")
    if design is None and (header, row_names, encoding) != (None, None, None):
        raise UserError("--header, --row-names and --encoding describe a file. Pass --design too.")
    if design is None:
        ratio = 0.5 if ratio is None else ratio
        matrix = delay.gaussian_design(ratio, dim, seed)
    elif ratio is None and dim is None:
        matrix = read_matrix(design.expanduser(), header, row_names, encoding)
    else:
        raise UserError("--design has a size of its own. Leave --ratio and --dim out.")
    found = delay.study_delay(matrix, tolerance, Precisions(data_precision, prior_precision), ratio)
    files = []
    if out:
        from iclscope.report.linear import write_figures
        from iclscope.runs.folder import RunFolder

        run = RunFolder(beside.expanduser()).read() if beside else None
        files = write_figures(found, seed, run, out.expanduser())
    emit(as_json, found.record(list(map(str, files))), _print)


def _print(record: "DelayRecord") -> None:
    times = record["times"]
    rows = [
        (label, f"{times['sample'][event]:.4g}", f"{times['quadrature'][event]:.4g}", "")
        for event, label in _EVENTS.items()
    ]
    sample, quadrature, formula = (f"{delay:.4g}" for delay in record["delay"].values())
    rows.append(("delay between the peaks", sample, quadrature, formula))
    print_table(
        ("time", "{:,} × {:,} design".format(*record["design"]), "quadrature", "formula"), rows
    )
    paragraph(
        f"The quadrature is for a large Gaussian design at λ = {record['ratio']:.4g}. The formula "
        "is its limit as the tolerance goes to zero, which it nears slowly."
    )
    for name in record["figures"]:
        print(printable(f"Figure: {name}"))
