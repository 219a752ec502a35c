"""What happened in a run of a user's own task, in plain words.

Its answers may be random by nature, which the phase rules do not expect, so the loss and the exact
predictors lead.
"""

from iclscope.report.findings import classes, regression
from iclscope.report.findings.regression import NEAR
from iclscope.runs.folder import Run
from iclscope.runs.formats import Row

_RANDOM = (
    "The phase rules expect AU to fall near zero. If this task's answers are random, do not rely "
    "on the phase."
)


def headline(run: Run) -> str:
    """A predictor counts once training has halved the distance to it on held-out prompts."""
    task = run.setup["task"]
    first, last = _ends(run)
    if not task["references"]:
        change = "fallen" if last["loss"] < first["loss"] else "not fallen"
        return f"The model's loss on {task['splits'][task['held_out']]} has {change}"
    before, after = _distances(run, first), _distances(run, last)
    near = [name for name in after if after[name] < before[name] / 2]
    if not near:
        return "The model has not moved far toward an exact predictor"
    name = near[0]
    if (position := last.get("memorisation")) is not None:
        name = "generalising" if position < 0.5 else "memorising"
        if NEAR <= position <= 1 - NEAR or name not in near:
            return "The model is between the memorising and the generalising predictor"
    return f"The model has moved toward the {name} predictor"


def evidence(run: Run) -> str:
    task, (first, last) = run.setup["task"], _ends(run)
    exact = run.setup["references"][task["held_out"]]
    losses = " and ".join(
        f"{scores['loss']:.3f} for the {name} predictor"
        for name, scores in exact.items()
        if scores["loss"] is not None
    )
    words = (
        f"On {task['splits'][task['held_out']]} its loss went from {first['loss']:.3f} to "
        f"{last['loss']:.3f}{f', against {losses}' if losses else ''}."
    )
    if gaps := [f"{gap:.2g} from the {name} one" for name, gap in _distances(run, last).items()]:
        words += f" Its {'distance Δ' if run.real else 'KL in nats'} is {' and '.join(gaps)}."
    if last.get("memorisation") is not None:
        words += (
            " On the line from the generalising predictor (0) to the memorising one (1), it "
            f"stands at {last['memorisation']:.2f}."
        )
    return words


def caveats(run: Run) -> list[str]:
    return regression.caveats(run) if run.real else [*classes.caveats(run), _RANDOM]


def _ends(run: Run) -> tuple[Row, Row]:
    rows = run.rows_of(run.setup["task"]["held_out"])
    return rows[0], rows[-1]


def _distances(run: Run, row: Row) -> dict[str, float]:
    """To each exact predictor that is defined on some prompt."""
    found = {name: row[run.distance_to(name)] for name in run.setup["task"]["references"]}
    return {name: value for name, value in found.items() if value is not None}
