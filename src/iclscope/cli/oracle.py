"""`oracle`: the exact predictors, on data of the user's choosing."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iclscope.cli.display import paragraph, print_table
from iclscope.cli.output import AsJson, emit
from iclscope.errors import UserError
from iclscope.report.words import metric
from iclscope.terminal import printable, say

if TYPE_CHECKING:
    from iclscope.tasks.hmm.oracle import OracleRecord, ScoresByExamples
    from iclscope.tasks.regression.oracle import EstimatorScores

app = typer.Typer(help="Score data with an exact Bayesian predictor.", no_args_is_help=True)

Concepts = Annotated[Path, typer.Argument(metavar="CONCEPTS", help="A mixture's JSON file.")]
Smoothing = Annotated[
    float, typer.Option(metavar="S", help="Replace each transition T by (1 - S)·T + S/states.")
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The encoding of the text files, such as cp1252. By default, it is detected.",
    ),
]


@app.command()
def hmm(
    concepts: Concepts,
    documents: Annotated[
        Path, typer.Argument(metavar="DOCUMENTS", help="Documents or prompts, as JSON Lines.")
    ],
    smoothing: Smoothing = 0.0,
    restart: Annotated[
        bool, typer.Option("--restart", help="Start every concept afresh after each delimiter.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new file for each document's results, as JSON Lines."),
    ] = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Score documents or prompts under a mixture of HMMs."""
    from iclscope.hardware import keep_freed_memory
    from iclscope.identity import fingerprint
    from iclscope.outputs import OutputFile
    from iclscope.tasks.hmm import Filter, read_mixture
    from iclscope.tasks.hmm.document_file import read_documents
    from iclscope.tasks.hmm.oracle import score_documents, summarise

    keep_freed_memory()
    if out:
        OutputFile(out.expanduser()).check()
    exact = Filter(read_mixture(concepts.expanduser(), encoding), smoothing, restart)
    texts = read_documents(documents.expanduser(), exact.mixture.vocabulary, encoding)
    scores = score_documents(exact, texts)
    if out:
        lines = (json.dumps(score, allow_nan=False) + "\n" for score in scores)
        OutputFile(out.expanduser(), fingerprint(scores)).write(lines)
    record: OracleRecord = {
        **summarise(scores),
        "smoothing": smoothing,
        "restart": restart,
        "out": str(out) if out else None,
    }
    emit(as_json, record, _print_documents)


@app.command()
def regression(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Settings to change: the task.* keys, seed and readings.prompts.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score the Bayes estimators of in-context regression on new tasks."""
    from iclscope.hardware import keep_freed_memory
    from iclscope.tasks.regression.oracle import score_estimators
    from iclscope.tasks.regression.task import RegressionTask
    from iclscope.training.config import parse
    from iclscope.training.recipes import parse_overrides

    typed = parse_overrides(overrides or ())
    config = parse({"readings.prompts": 2000} | typed | {"task.family": "regression"})
    for key in typed.keys() - {"seed", "readings.prompts"}:
        if not key.startswith("task.") or key in ("task.family", "task.layout"):
            raise UserError(f"{key} has no effect on the estimators. Leave it out.")
    keep_freed_memory()
    task = RegressionTask(config.task, config.seed)
    emit(as_json, score_estimators(task, config.readings.prompts, config.seed, say), _print_losses)


def _print_losses(record: "EstimatorScores") -> None:
    print_table(
        ("estimator", "loss", "standard error", "predicted variance"),
        (
            (name, metric(record[name]), metric(error), metric(record["variances"][name]))
            for name, error in record["errors"].items()
        ),
    )
    paragraph(
        f"Squared error over D, on {record['prompts']:,} prompts of new tasks, against noisy "
        f"targets. Against noiseless ones it is lower by {record['noise_floor']:.3g}."
    )
    if record["width"] is not None:
        paragraph(f"The smoothing width, tuned on other prompts, is {record['width']:.2g}.")
    if record["sampling_error"] is not None:
        paragraph(f"Sampling adds about {record['sampling_error']:.1g} to the laplace loss.")


def _print_documents(record: "OracleRecord") -> None:
    paragraph(
        f"Loss: {record['loss']:.5f} nats a token. Documents: {record['documents']:,}. "
        f"Tokens: {record['tokens']:,}.",
        style="bold",
    )
    if record["concept_accuracy"] is not None:
        paragraph(f"The likeliest concept is the true one in {record['concept_accuracy']:.1%}.")
    if record["accuracy"] is not None:
        paragraph(f"The likeliest next token is the label in {record['accuracy']:.1%}.")
    paragraph(
        f"The next token's entropy is {metric(record['total'])} nats, of which "
        f"{metric(record['epistemic'])} is uncertainty about the concept."
    )
    if record["by_examples"]:
        print_table(
            ("examples", "prompts", "accuracy", "95% interval", "concept\nuncertainty", "the rest"),
            map(_examples_row, record["by_examples"]),
        )
    if record["out"]:
        print(printable(f"Each document: {record['out']}"))


def _examples_row(scores: "ScoresByExamples") -> tuple[str, ...]:
    return (
        str(scores["n_examples"]),
        f"{scores['prompts']:,}",
        metric(scores["accuracy"]),
        " to ".join(f"{end:.3f}" for end in scores["accuracy_interval"] or ()),
        metric(scores["epistemic"]),
        metric(scores["aleatoric"]),
    )
