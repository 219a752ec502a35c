"""`theory`: the papers' theorems, computed."""

from typing import TYPE_CHECKING, Annotated, cast

import typer

from iclscope.cli.display import paragraph, print_table
from iclscope.cli.linear import linear
from iclscope.cli.oracle import Concepts, Encoding, Smoothing
from iclscope.cli.output import AsJson, emit

if TYPE_CHECKING:
    from iclscope.theory.records import ConceptFigures, MixtureAnalysis, PairFigures
    from iclscope.theory.start_state import Counterexample, PredictedAnswer

app = typer.Typer(help="Compute what a theorem says.", no_args_is_help=True)

_MAX_CONCEPTS = 5
_MAX_PAIRS = 40
_CONSTANTS = {
    **{f"c{i}": f"c{i}" for i in range(1, 9)},
    "epsilon_start": "ε_start",
    "epsilon_delim": "ε_delim",
    "margin": "Δ, least",
    "median_margin": "Δ, median",
    "prior_tv": "start distance",
    "posterior_tv": "posterior distance",
    "published_fails": "published condition fails",
    "corrected_fails": "corrected condition fails",
    "flips": "answer flips",
    "fisher_condition": "Fisher condition number",
}


@app.command()
def concepts(
    file: Concepts,
    length: Annotated[int, typer.Option(metavar="K", help="The number of tokens in each example.")],
    smoothing: Smoothing = 0.0,
    concept: Annotated[
        int | None,
        typer.Option(metavar="I", help="The prompt's concept. By default, each in turn."),
    ] = None,
    samples: Annotated[
        int,
        typer.Option(
            metavar="N", help="Enumerate up to N prefixes of an example, and past that sample N."
        ),
    ] = 2000,
    seed: Annotated[int, typer.Option(help="The seed for sampling prefixes.")] = 0,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Check the theorems of Xie et al. on a mixture of HMMs."""
    from iclscope.tasks.hmm import read_mixture
    from iclscope.theory.concepts import analyse

    mixture = read_mixture(file.expanduser(), encoding).smoothed(smoothing)
    emit(as_json, analyse(mixture, length, samples, concept, seed), _print_analysis)


@app.command("start-state")
def start_state(as_json: AsJson = False) -> None:
    """Compute a counterexample to Theorem 1 of Xie et al. as it is stated."""
    from iclscope.theory.start_state import demonstrate

    emit(as_json, demonstrate(), _print_counterexample)


app.command()(linear)


def _print_analysis(record: "MixtureAnalysis") -> None:
    shown = record["concepts"][:_MAX_CONCEPTS]
    pairs = record["pairs"]
    print_table(
        ("prompt's concept", *(str(concept["concept"]) for concept in shown)),
        (_constant_row(key, shown) for key in _CONSTANTS if key in shown[0]),
    )
    if pairs:
        print_table(
            ("θ* against θ", f"ΣKL at k = {record['length']}", "ε", "distinguishable", "least k"),
            map(_pair_row, pairs[:_MAX_PAIRS]),
        )
    if len(record["concepts"]) > len(shown) or len(pairs) > _MAX_PAIRS:
        paragraph("These tables are cut short. Pass --concept for one concept, or --json for all.")
    broken = [entry for entry in record["assumptions"] if not entry["holds"]]
    for entry in broken:
        paragraph(f"Broken: {entry['name']}. {entry['statement']}, but {entry['broken']}.")
    paragraph(record["finding"], style="bold")


def _constant_row(key: str, concepts: list["ConceptFigures"]) -> tuple[str, ...]:
    values = (cast(float | None, concept.get(key)) for concept in concepts)
    return _CONSTANTS[key], *map(_number, values)


def _pair_row(pair: "PairFigures") -> tuple[str, ...]:
    distinguishable = "yes" if pair["distinguishable"] else "no"
    error = f" ± {pair['kl_sum_error']:.2g}" if pair["kl_sum"] and pair["kl_sum_error"] else ""
    return (
        f"{pair['true']} against {pair['other']}",
        _number(pair["kl_sum"]) + error,
        _number(pair["epsilon"]),
        "vacuous" if pair["vacuous"] else distinguishable,
        str(pair["least_length"] or "none found"),
    )


def _print_counterexample(record: "Counterexample") -> None:
    margin = record["margin"]
    met = {True: "is met", False: "is not met"}
    paragraph(
        "One concept has two start states. The second is 100 times likelier to emit the test "
        f"input x, and leads to the answer b in place of a. The margin Δ is {margin:.3f}."
    )
    paragraph(
        f"The start distributions of a prompt and of the text after a delimiter are "
        f"{record['prior_tv']:.3f} apart, against Δ/4 = {margin / 4:.3f}: the published condition "
        f"{met[record['published_condition']]}."
    )
    paragraph(
        f"Given x they are {record['posterior_tv']:.3f} apart, against Δ/2 = {margin / 2:.3f}: "
        f"the corrected condition {met[record['corrected_condition']]}."
    )
    rows = [_answer_row("optimal", record["optimal"])]
    for answer in record["in_context"]:
        rows.append(_answer_row(f"in context, n = {answer['examples']}", answer))
    print_table(("predictor", "p(a)", "p(b)", "answer"), rows)
    paragraph(f"The answer {'flips' if record['flipped'] else 'does not flip'}.", style="bold")


def _answer_row(predictor: str, answer: "PredictedAnswer") -> tuple[str, ...]:
    return predictor, *(f"{p:.3f}" for p in answer["probabilities"].values()), answer["answer"]


def _number(value: float | None) -> str:
    return "infinite" if value is None else f"{value:.3g}"
