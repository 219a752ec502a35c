"""The study `grok-tasks`: a delay before unseen tasks are learned, and which signals mark its end.

A run *fits* when its accuracy on seen tasks reaches 0.90, and *jumps* when that on unseen tasks
does. Both are scored on seen inputs, at the same evaluations and on as many prompts.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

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

    Attributes:
        fit: The first evaluation with an accuracy of 0.90 on seen tasks.
        jump: The same, on unseen tasks.
        least_delay: The ratio of the last evaluation before the jump to the fit. The ratio of the
            true steps can only be higher, however far apart the evaluations are.
        most_delay: The ratio of the jump to the last evaluation before the fit, which they cannot
            pass. It is None where nothing bounds them.
        loss_fallen: The first evaluation with a tenth of the untrained model's training loss.
        loss_tiny: The first with a training loss of 0.01 nats.
    """

    seed: int
    fit: int | None
    jump: int | None
    least_delay: float | None
    most_delay: float | None
    eu_peak: int | None
    eu_collapse: int | None
    loss_fallen: int | None
    loss_tiny: int | None


class _Signal(NamedTuple):
    """An event that can be seen with no label of an unseen task, and whether it is claimed to mark
    the jump or to miss it."""

    column: Literal["eu_peak", "eu_collapse", "loss_fallen", "loss_tiny"]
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
    least_delay = most_delay = None
    if jump:
        before_jump = max(step for step in run.steps if step < jump)
        before_fit = max((step for step in run.steps if fit is None or step < fit), default=0)
        least_delay = before_jump / fit if fit else None
        most_delay = jump / before_fit if before_fit else None
    return DelayRow(
        seed=run.setting("seed", int),
        fit=fit,
        jump=jump,
        least_delay=least_delay,
        most_delay=most_delay,
        eu_peak=run.summary["events"]["eu_peak"],
        eu_collapse=run.summary["events"]["eu_collapse"],
        loss_fallen=first(loss <= _LOSS_LEFT * loss[0]),
        loss_tiny=first(loss <= _TINY_LOSS),
    )


def claims_of(rows: Sequence[DelayRow]) -> list[StudyClaim]:
    """Judge the delay on every seed, and each signal on the seeds that jump."""
    fits = listed_steps([row["fit"] for row in rows])
    jumps = listed_steps([row["jump"] for row in rows])
    delayed = [_is_delayed(row) for row in rows]
    detail = f"Seen tasks: {fits}. Unseen tasks: {jumps}."
    if None in delayed:
        detail += " For the seeds that cannot tell, train for longer or evaluate more often."
    delay = majority_claim(
        "delay",
        f"Unseen tasks are learned at least {_DELAY} times as late as seen ones.",
        f"accuracy on unseen tasks reaches {ACCURATE:.2f}, and the evaluation before that is at "
        f"least {_DELAY} times as late as the first with {ACCURATE:.2f} on seen tasks,",
        delayed,
        detail,
    )
    return [delay, *(_signal_claim(signal, rows) for signal in _SIGNALS)]


def _is_delayed(row: DelayRow) -> bool | None:
    """None if the run ended before its jump, or its evaluations are too far apart to tell."""
    if (row["least_delay"] or 0) >= _DELAY:
        return True
    return False if (row["most_delay"] or math.inf) < _DELAY else None


def _signal_claim(signal: _Signal, rows: Sequence[DelayRow]) -> StudyClaim:
    verb = "marks" if signal.marks else "misses"
    name = f"{_mid_sentence(signal.label)} {verb} the jump"
    statement = f"{signal.label} {verb} the jump on unseen tasks."
    event = (
        f"{_mid_sentence(signal.label)} is {'' if signal.marks else 'not '}within a factor of "
        f"{_NEAR} of the step at which accuracy on unseen tasks reaches {ACCURATE:.2f} (seeds on "
        "which it never does are left out)"
    )
    pairs = [(row[signal.column], jump) for row in rows if (jump := row["jump"])]
    if not pairs:
        return StudyClaim(
            name=name,
            paper=statement,
            rule=f"It holds if {event} on more than half of all seeds.",
            verdict="inconclusive",
            evidence="No seed jumps. Train for longer, or on more tasks.",
        )
    is_near = [step is not None and 1 / _NEAR <= step / jump <= _NEAR for step, jump in pairs]
    shares = "; ".join("never" if step is None else f"{step / jump:.2f}" for step, jump in pairs)
    happened = [near == signal.marks for near in is_near]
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
        at = np.array([row[signal.column] for row in rows], float)
        panel.plot(jumps, at, "o", markersize=3.5, color=signal.colour, label=signal.label)
    span = np.array([steps[-1] / 10, steps[-1]])
    panel.fill_between(span, span / _NEAR, span * _NEAR, color=GREY, alpha=0.15, linewidth=0)
    panel.set(xlabel="Step of the jump", ylabel="Step of the signal")
    logarithmic(panel, "x")
    logarithmic(panel, "y")
