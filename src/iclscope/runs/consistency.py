"""What a run's records must satisfy beyond their types. A check yields each fault in words."""

from collections.abc import Container, Iterator, Sequence
from typing import get_args

from iclscope.evaluation.records import (
    Metric,
    Metrics,
    ProbeRecord,
    ProbeRow,
    RepeatedMetric,
    RolloutTable,
    Summary,
    WorkedExample,
)
from iclscope.runs.records import MeasuresRecord, Setup

_IN_EVERY_ROW: tuple[Metric, ...] = ("prompts", "accuracy", "loss", "aleatoric", "epistemic")
_REPEATED = tuple(f"{metric}_" for metric in get_args(RepeatedMetric))


def faults_of_rows(rows: Sequence[Metrics]) -> Iterator[str]:
    """Each row has the basic metrics, and a number for each exact predictor and subset."""
    for index, row in enumerate(rows):
        for metric in _IN_EVERY_ROW:
            if metric not in row:
                yield f"row {index + 1} has no {metric}"
    yield from _faults_of_repeated(rows)


def faults_of_summary(summary: Summary, steps: Container[int]) -> Iterator[str]:
    """A summary has a last reading, and each of its events is at one of the readings' steps."""
    if not summary["final"]:
        yield "final is empty"
    for event, step in summary["events"].items():
        if step is not None and not (isinstance(step, int) and step in steps):
            yield f"events.{event} is no step of the run"


def faults_of_setup(setup: Setup, summary: Summary) -> Iterator[str]:
    """The set-up names the splits that were read, with their exact predictors if it has any."""
    task = setup["task"]
    splits = summary["final"].keys()
    if task["splits"].keys() != splits:
        yield f"task.splits are not those of the readings, which are {', '.join(splits)}"
    if not {task["seen"], task["held_out"]} <= splits:
        yield "task.seen or task.held_out is no split"
    if setup["kind"] == "trained" and setup["references"].keys() != splits:
        yield "references are not those of the splits"
    if not setup["versions"].keys() >= {"iclscope", "torch"}:
        yield "versions lacks iclscope or torch"
    for exact in setup["references"].values():
        yield from _faults_of_repeated(list(exact.values()))


def faults_of_probe(probe: ProbeRecord) -> Iterator[str]:
    """A probe has rows, all with the same exact predictors."""
    rows = probe["rows"]
    if not rows:
        yield "it has no rows"
    if any(row["references"].keys() != rows[0]["references"].keys() for row in rows):
        yield "its rows have different references"
    yield from faults_of_rows(rows)


def faults_of_grid(rows: Sequence[ProbeRow]) -> Iterator[str]:
    """Each row of an HMM's grid has the length of its examples, and the exact predictor."""
    if not all("length" in row and "memorising" in row["references"] for row in rows):
        yield "a row lacks its length or its exact predictor"


def faults_of_rollouts(table: RolloutTable) -> Iterator[str]:
    """A table with rows says how many prompts and rollouts lie behind them."""
    if table["rows"] and not ("prompts" in table and "rollouts" in table):
        yield "prompts or rollouts is missing"


def faults_of_example(example: WorkedExample) -> Iterator[str]:
    """An example has its prompt, as tokens or else as pairs and a query."""
    if "tokens" not in example and not example.keys() >= {"hidden", "examples", "query"}:
        yield "the prompt is missing"


def faults_of_measures(record: MeasuresRecord) -> Iterator[str]:
    """Each measure has one value for each of its steps."""
    for measure in record["measures"]:
        if len(measure["steps"]) != len(measure["values"]):
            yield f"{measure['name']!r} does not have one value for each step"


def _faults_of_repeated(rows: Sequence[Metrics]) -> Iterator[str]:
    """The table of metrics does not list those that are named after a predictor or a subset."""
    keys = {key for row in rows for key in row}
    for key in sorted(key for key in keys if key.startswith(_REPEATED)):
        if not all(isinstance(row.get(key), int | float | None) for row in rows):
            yield f"{key} is not a number"
