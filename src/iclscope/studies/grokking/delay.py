"""The study `grok-tasks`: a delay before unseen tasks are learned, and which signals mark its end.

A run *fits* when its accuracy on seen tasks reaches 0.90, and *jumps* when that on unseen tasks
does. Both are scored on seen inputs, at the same evaluations and on as many prompts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclscope.evaluation.events import ACCURATE
from iclscope.evaluation.records import Metric
from iclscope.report.style import BLUE, GREEN, GREY, ORANGE, RED, WIDTH, key, logarithmic
from iclscope.runs.results import Results
from iclscope.studies.base import Outcome, StudyClaim, StudyRow, StudySpec
from iclscope.studies.effects import majority_claim
from iclscope.studies.grokking.design import known_departures, listed_steps
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import plan_runs, read_all, train_all

_SEEN = "train"
_UNSEEN = "ood_train"
_DELAY = 3  # The least ratio of the jump's step to the fit's.
_NEAR = 2  # A signal marks the jump if their steps are within this factor.
_LOSS_LEFT = 0.1  # The share of its first value at which the training loss has all but fallen.
_TINY_LOSS = 0.01  # In nats.

_CAPTION = (
    "Each line is a seed, scored on seen inputs. The loss is on the last answer of training "
    "prompts. In the last panel, a signal within the band is within a factor of "
    f"{_NEAR} of the jump, which is where accuracy on unseen tasks reaches {ACCURATE:.2f}."
)


class DelayRow(StudyRow):
    """The step of each event of one run, or None for one that never came.

    An event is seen only at the next evaluation. So a finding is None where the evaluations are
    too far apart to settle it, or where the run ends too soon.

    Attributes:
        fit: The first evaluation with an accuracy of 0.90 on seen tasks.
        jump: The same, on unseen tasks.
        signals: The step of each of `_SIGNALS`.
        is_delayed: Whether the jump is at least three times as late as the fit.
        is_near: For each signal, whether it is within a factor of two of the jump.
    """

    seed: int
    fit: int | None
    jump: int | None
    signals: dict[str, int | None]
    is_delayed: bool | None
    is_near: dict[str, bool | None]


class _Signal(NamedTuple):
    """An event that can be seen with no label of an unseen task, and whether it is claimed to mark
    the jump or to miss it."""

    name: str
    label: str
    colour: str
    marks: bool = True


_SIGNALS = (
    _Signal("eu_peak", "EU's peak", RED),
    _Signal("eu_collapse", "EU's collapse", BLUE),
    _Signal("loss_fallen", "The training loss's fall to a tenth", ORANGE, marks=False),
    _Signal("loss_tiny", f"The training loss's fall to {_TINY_LOSS} nats", GREEN),
)


def run(spec: StudySpec) -> Outcome:
    """When unseen tasks are learned late, does EU mark the jump?"""
    # A run's events of EU are those of its held-out split, which with these inputs is `_UNSEEN`.
    variants = {None: ["task.inputs=fibonacci"]}
    planned = plan_runs(spec, "grok-tasks", variants, chosen_seeds(spec), ["readings.probes=false"])
    runs = read_all(train_all(spec, planned, reports=False))[None]
    rows = [events_of(own) for own in runs]
    return Outcome(claims_of(rows), _draw(runs, rows), _CAPTION, rows, known_departures(runs))


def events_of(run: Results) -> DelayRow:
    """Return the steps at which a run fits and jumps, and those of its signals."""

    def first(happened: np.ndarray) -> int | None:
        return run.steps[happened.argmax()] if happened.any() else None

    fit = first(np.array(run.series(_SEEN, "accuracy")) >= ACCURATE)
    jump = first(np.array(run.series(_UNSEEN, "accuracy")) >= ACCURATE)
    loss = np.array(run.series(_SEEN, "loss"))
    signals = {
        "eu_peak": run.summary["events"]["eu_peak"],
        "eu_collapse": run.summary["events"]["eu_collapse"],
        "loss_fallen": first(loss <= _LOSS_LEFT * loss[0]),
        "loss_tiny": first(loss <= _TINY_LOSS),
    }
    return DelayRow(
        seed=run.setting("seed", int),
        fit=fit,
        jump=jump,
        signals=signals,
        is_delayed=_is_delayed(fit, jump, run.steps),
        is_near={name: _is_near(step, jump, run.steps) for name, step in signals.items()},
    )


def _is_delayed(fit: int | None, jump: int | None, steps: Sequence[int]) -> bool | None:
    if jump is None:
        return None
    fit_after, fit_by = _span(fit, steps)
    jump_after, jump_by = _span(jump, steps)
    if jump_after >= _DELAY * fit_by:
        return True
    return False if jump_by < _DELAY * fit_after else None


def _is_near(signal: int | None, jump: int | None, steps: Sequence[int]) -> bool | None:
    signal_after, signal_by = _span(signal, steps)
    jump_after, jump_by = _span(jump, steps)
    if jump_by > _NEAR * jump_after:  # A whole peak could lie between two such evaluations.
        return None
    if signal_by <= _NEAR * jump_after and jump_by <= _NEAR * signal_after:
        return True
    return False if signal_after >= _NEAR * jump_by or jump_after >= _NEAR * signal_by else None


def _span(event: int | None, steps: Sequence[int]) -> tuple[int, float]:
    """The steps after which and by which an event came. One that was not seen may yet come."""
    by = math.inf if event is None else event
    return max((step for step in steps if step < by), default=0), by


def claims_of(rows: Sequence[DelayRow]) -> list[StudyClaim]:
    """Judge the delay on every seed, and each signal on the seeds that jump."""
    fits = listed_steps([row["fit"] for row in rows])
    jumps = listed_steps([row["jump"] for row in rows])
    delay = majority_claim(
        "delay",
        f"Unseen tasks are learned at least {_DELAY} times as late as seen ones.",
        f"accuracy on unseen tasks reaches {ACCURATE:.2f}, and the evaluation before that is at "
        f"least {_DELAY} times as late as the first with {ACCURATE:.2f} on seen tasks,",
        [row["is_delayed"] for row in rows],
        f"Seen tasks: {fits}. Unseen tasks: {jumps}.",
    )
    return [delay, *(_signal_claim(signal, rows) for signal in _SIGNALS)]


def _signal_claim(signal: _Signal, rows: Sequence[DelayRow]) -> StudyClaim:
    verb = "marks" if signal.marks else "misses"
    name = f"{_mid_sentence(signal.label)} {verb} the jump"
    statement = f"{signal.label} {verb} the jump on unseen tasks."
    event = (
        f"{_mid_sentence(signal.label)} is {'' if signal.marks else 'not '}within a factor of "
        f"{_NEAR} of the step at which accuracy on unseen tasks reaches {ACCURATE:.2f} (seeds on "
        "which it never does are left out)"
    )
    pairs = [(row["signals"][signal.name], jump) for row in rows if (jump := row["jump"])]
    if not pairs:
        return StudyClaim(
            name=name,
            paper=statement,
            rule=f"It holds if {event} on more than half of all seeds.",
            verdict="inconclusive",
            evidence="No seed jumps. Train for longer, or on more tasks.",
        )
    is_near = [row["is_near"][signal.name] for row in rows if row["jump"]]
    shares = "; ".join("never" if step is None else f"{step / jump:.2f}" for step, jump in pairs)
    happened = [None if near is None else near == signal.marks for near in is_near]
    return majority_claim(name, statement, event, happened, f"Its step over the jump's: {shares}.")


def _mid_sentence(label: str) -> str:
    return label.replace("The", "the", 1)


def _draw(runs: Sequence[Results], rows: Sequence[DelayRow]) -> Figure:
    figure = Figure(figsize=(WIDTH, 5.4))
    *curves, signals = figure.subplots(2, 2).flat
    _draw_curves(curves, runs)
    _draw_signals(signals, rows, runs[0].steps)
    splits = [key("Seen tasks", color=GREY), key("Unseen tasks", color=BLUE)]
    figure.legend(handles=splits, loc="outside upper center", ncols=2)
    figure.legend(*signals.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.align_ylabels()
    return figure


def _draw_curves(panels: Sequence[Axes], runs: Sequence[Results]) -> None:
    """Draw each seed's accuracy, EU and training loss. A log axis has no room for step 0."""
    accuracy, epistemic, loss = panels

    def draw(panel: Axes, split: str, metric: Metric) -> None:
        colour = GREY if split == _SEEN else BLUE
        for own in runs:
            values = own.series(split, metric)
            panel.plot(own.steps[1:], values[1:], color=colour, linewidth=0.8, alpha=0.7)

    for split in (_SEEN, _UNSEEN):
        draw(accuracy, split, "accuracy")
        draw(epistemic, split, "epistemic")
    draw(loss, _SEEN, "loss")
    accuracy.set_ylabel("Accuracy")
    epistemic.set_ylabel("EU (nats)")
    loss.set_ylabel("Training loss (nats)")
    logarithmic(loss, "y")
    for panel in panels:
        panel.set_xlabel("Training step")
        logarithmic(panel, "x")


def _draw_signals(panel: Axes, rows: Sequence[DelayRow], steps: Sequence[int]) -> None:
    """Draw the step of each signal against that of the jump."""
    jumps = np.array([row["jump"] for row in rows], float)
    for signal in _SIGNALS:
        at = np.array([row["signals"][signal.name] for row in rows], float)
        panel.plot(jumps, at, "o", markersize=3.5, color=signal.colour, label=signal.label)
    span = np.array([steps[-1] / 10, steps[-1]])
    panel.fill_between(span, span / _NEAR, span * _NEAR, color=GREY, alpha=0.15, linewidth=0)
    panel.set(xlabel="Step of the jump", ylabel="Step of the signal")
    logarithmic(panel, "x")
    logarithmic(panel, "y")
