"""What happened in a run, in plain words. The surest evidence for its kind of run leads."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from iclscope.evaluation.records import (
    MetricFor,
    Metrics,
    Phase,
    ProbeRow,
    number_of,
    value_of,
)
from iclscope.report import grid
from iclscope.report.caveats import at_ceiling, caveats_of
from iclscope.report.words import listed, terms_of
from iclscope.runs.results import Results
from iclscope.settings import spelled

_PHASES: dict[Phase, str] = {
    "untrained": "The model has not begun to learn",
    "learning": "The model is still learning",
    "memorising": "The model is memorising",
    "generalising": "The model is generalising",
}
_SETTLED = 0.25  # Of the highest AU. An exact predictor with less is sure of its answers.
_MOST_QUOTED = 4  # Splits in one sentence. The report's table has them all.
_NEAR = 0.25  # A relative distance within this of 0 or 1 is at that predictor's end of the line.


@dataclass(frozen=True)
class Finding:
    """What a run shows. `caveats` are what a reader must know before quoting the rest."""

    headline: str
    evidence: str
    caveats: list[str]

    def __str__(self) -> str:
        return f"{self.headline}. {self.evidence}"


class _Headline(NamedTuple):
    """A statement that is more exact than a phase, and the phases that it agrees with."""

    text: str
    phases: set[Phase]


def finding(run: Results) -> Finding:
    """Return what a run shows. The headline is its phase, or something more exact that agrees."""
    phase = run.summary["phase"]
    headline = _Headline(_PHASES[phase], {phase})
    by_accuracy = _is_told_by_accuracy(run)
    if run.is_monitored:
        evidence = _watched(run)
    elif run.grid:
        headline = _in_context(grid.rise_with_examples(run.grid).clear, phase)
        evidence = f"{_few_shot(run.grid)} {_beside_exact(run)}"
    elif by_accuracy:
        evidence = " ".join([_uncertainty(run), _accuracy(run), *_other_accuracies(run)])
    else:
        headline = _predictor_reached(run)
        evidence = _losses(run)
    is_overruled = run.is_judged_by_skill and phase not in headline.phases
    return Finding(
        headline=_PHASES[phase] if is_overruled else headline.text,
        evidence=f"{run.summary['reason']} {evidence}",
        caveats=caveats_of(run, by_accuracy),
    )


def departures_of(run: Results, but: Container[str] = ()) -> list[str]:
    """Return `key=value` for each setting that is not the paper's. A file has no folder."""
    entries = (entry for entry in run.setup["departures"] if entry["key"] not in but)
    return [f"{entry['key']}={PurePath(spelled(entry['here'])).name}" for entry in entries]


def copying_ceiling(run: Results, rows: Sequence[Metrics]) -> list[float]:
    """Return the accuracy of copying at each row of a modular run, or nothing for another run.

    A model that copies gives a multiple of an example's answer where it can, and otherwise guesses.
    """
    if run.family != "modular":
        return []
    miss = 1 - 1 / run.setting("task.p", int)
    uncopyable = MetricFor("prompts", "no_ratio")
    return [1 - miss * number_of(row, uncopyable) / row["prompts"] for row in rows]


def _is_told_by_accuracy(run: Results) -> bool:
    """Whether a prompt settles its answer, so that accuracy tells the run's story."""
    if run.is_monitored or run.is_real or run.family == "hmm" or run.started_from:
        return False
    totals = (value_of(run.exact(run.seen, name), "total") for name in _exact_names(run))
    least = min((total for total in totals if total is not None), default=math.inf)
    return least <= _SETTLED * max(run.series(run.seen, "aleatoric"))


def _exact_names(run: Results) -> list[str]:
    task = run.setup["task"]
    return [name for name in task["references"] if name not in task["rivals"]]


def _watched(run: Results) -> str:
    phase = run.summary["phase"]
    latest_first = reversed(run.rows_of(run.held_out))
    steps = [row["step"] for row in takewhile(lambda row: row.get("phase") == phase, latest_first)]
    words = f"It has read as {phase} since step {min(steps, default=run.last['step']):,}."
    best = run.summary.get("best_step")
    if best is None:
        return f"{words} It cannot tell which reading is the best."
    if best == run.summary["steps"]:
        return f"{words} The best reading is the last."
    return f"{words} The best reading is that of step {best:,}."


def _in_context(learns: bool, phase: Phase) -> _Headline:
    if not learns:
        return _Headline("The model shows no clear learning in context", {"untrained", "learning"})
    verb = "has begun to learn" if phase == "learning" else "learns"
    return _Headline(f"The model {verb} in context", {"learning", "generalising"})


def _few_shot(rows: Sequence[ProbeRow]) -> str:
    def change(rise: grid.Rise) -> str:
        verdict = "a rise past the 95% intervals" if rise.clear else "no clear rise"
        return f"from {rise.first:.2f} to {rise.last:.2f}, {verdict}"

    lengths = list(grid.by_length(rows))
    words = (
        "From no example to the most that fit, accuracy on prompts from seen concepts goes "
        f"{change(grid.rise_with_examples(rows))}."
    )
    if len(lengths) > 1:
        words += (
            f" From examples of {lengths[0]} tokens to {lengths[-1]}, at n = "
            f"{grid.shared_examples(rows)}, it goes {change(grid.rise_with_length(rows))}."
        )
    return words


def _beside_exact(run: Results) -> str:
    loss = number_of(run.final(run.seen), "sequence_loss")
    exact_loss = number_of(run.exact(run.seen, "memorising"), "sequence_loss")
    words = (
        f"Its loss on new documents is {loss:.2f} nats a token, and the exact predictor's is "
        f"{exact_loss:.2f}."
    )
    divergence = value_of(run.last, MetricFor("kl", "memorising"))
    if divergence is None:
        return words
    accuracy = number_of(run.last, "accuracy")
    exact_accuracy = number_of(run.exact(run.held_out, "memorising"), "accuracy")
    return (
        f"{words} On the evaluation's prompts the two score {accuracy:.2f} and "
        f"{exact_accuracy:.2f}, at a KL of {divergence:.2f} nats."
    )


def _uncertainty(run: Results) -> str:
    phase = run.summary["phase"]
    if phase == "untrained":
        return "Epistemic uncertainty says nothing yet."
    subject = f"Epistemic uncertainty (EU) on {run.phrase(run.held_out)}"
    epistemic = number_of(run.last, "epistemic")
    if at_ceiling(run)[-1]:
        return f"{subject} is {epistemic:.2g} nats, which mostly measures the prior."
    if phase == "memorising":
        seen = number_of(run.final(run.seen), "epistemic")
        return f"{subject} is {epistemic:.2g} nats, against {seen:.2g} on training prompts."
    peak = run.summary["events"]["eu_peak"]
    if peak is None:
        return f"{subject} is {epistemic:.2g} nats, and has not passed a peak."
    share = epistemic / run.series(run.held_out, "epistemic")[run.steps.index(peak)]
    collapse = run.summary["events"]["eu_collapse"]
    after = "has not collapsed" if collapse is None else f"collapsed at step {collapse:,}"
    return f"{subject} peaked at step {peak:,} and {after}, ending at {share:.0%} of its peak."


def _accuracy(run: Results) -> str:
    accuracy = number_of(run.last, "accuracy")
    where = f"on {run.phrase(run.held_out)}" if run.summary["phase"] == "untrained" else "there"
    reached = run.summary["events"]["accuracy_90"]
    if reached is None:
        seen = number_of(run.final(run.seen), "accuracy")
        return f"Accuracy {where} is {accuracy:.2f}, against {seen:.2f} on training prompts."
    peak = run.summary["events"]["eu_peak"]
    order = ""
    if peak is not None and peak != reached and not at_ceiling(run)[-1]:
        side = "after" if peak < reached else "before"
        order = f" ({abs(reached - peak):,} steps {side} the peak)"
    return f"Accuracy {where} reached 0.90 at step {reached:,}{order} and ended at {accuracy:.2f}."


def _other_accuracies(run: Results) -> list[str]:
    """Sentences on the rivals' accuracy, and on the splits that test something of their own."""
    task = run.setup["task"]
    title = terms_of(run).title
    of_rivals = [
        f"{number_of(run.exact(run.held_out, name), 'accuracy'):.2f} for {title(name)}"
        for name in task["rivals"]
    ]
    where = run.phrase(run.held_out)
    sentences = [f"The rivals' accuracy on {where} is {listed(of_rivals)}."] if of_rivals else []
    others = [split for split in task["splits"] if split not in (run.seen, run.held_out)]
    lie_between = run.family == "modular" and run.held_out == "ood_val"
    if others and len(others) <= _MOST_QUOTED and not lie_between:
        quoted = [f"{number_of(run.final(s), 'accuracy'):.2f} on {run.phrase(s)}" for s in others]
        sentences.append(f"The model scores {listed(quoted)}.")
    return sentences


def _predictor_reached(run: Results) -> _Headline:
    """Which exact predictor the model has become, or else whether its loss has fallen."""
    if not _divergences(run, run.last, _exact_names(run)) or run.started_from:
        losses = run.series(run.held_out, "loss")
        subject = f"The model's loss on {run.phrase(run.held_out)}"
        if losses[-1] < losses[0]:
            return _Headline(f"{subject} has fallen", {"learning", "generalising"})
        return _Headline(f"{subject} has not fallen", {"untrained"})

    near = _approached(run, run.held_out)
    near_anywhere = near or _approached(run, run.seen)
    if not near_anywhere:
        return _Headline("The model is not yet near an exact predictor", {"untrained", "learning"})
    title = terms_of(run).title
    generalising = title("generalising")
    memorising = title("memorising")
    relative = value_of(run.last, "memorisation")
    if "generalising" in near and (relative or 0) < _NEAR:
        return _Headline(f"The model generalises, toward {generalising}", {"generalising"})
    if relative is None:
        return _Headline(f"The model has moved toward {title(near_anywhere[0])}", {"learning"})
    # Such a model was never trained on new tasks, so there it need only lean the same way.
    if relative > 0.5 and number_of(run.final(run.seen), "memorisation") > 1 - _NEAR:
        return _Headline(f"The model has memorised its tasks, like {memorising}", {"memorising"})
    return _Headline(f"The model is between {memorising} and {generalising}", {"learning"})


def _approached(run: Results, split: str) -> list[str]:
    """The exact predictors whose distance from the model on a split training has halved."""
    rows = run.rows_of(split)
    first = _divergences(run, rows[0], _exact_names(run))
    last = _divergences(run, rows[-1], _exact_names(run))
    return [name for name, divergence in last.items() if divergence < first.get(name, 0) / 2]


def _divergences(run: Results, row: Metrics, names: Iterable[str]) -> dict[str, float]:
    """The divergence from each of these references that is defined on some of the row's prompts."""
    metric_for = terms_of(run).divergence
    found = {name: value_of(row, metric_for(name)) for name in names}
    return {name: value for name, value in found.items() if value is not None}


def _losses(run: Results) -> str:
    terms = terms_of(run)
    losses = run.series(run.held_out, "loss")
    exact_losses = [
        f"{number_of(exact, 'loss'):.3f} for {terms.title(name)}"
        for name, exact in run.setup["references"][run.held_out].items()
        if value_of(exact, "loss") is not None
    ]
    against = f", against {listed(exact_losses)}" if exact_losses else ""
    sentences = [
        f"On {run.phrase(run.held_out)} its loss went from {losses[0]:.3f} to "
        f"{losses[-1]:.3f}{against}."
    ]
    divergences = [
        f"{divergence:.2g} from {terms.title(name)}"
        for name, divergence in _divergences(run, run.last, run.setup["task"]["references"]).items()
    ]
    if divergences:
        sentences.append(f"Its {terms.distance} is {listed(divergences)}.")
    return " ".join([*sentences, *_relative_distance(run)])


def _relative_distance(run: Results) -> list[str]:
    relative = value_of(run.last, "memorisation")
    if relative is None:
        return []
    terms = terms_of(run)
    sentences = []
    apart = value_of(run.exact(run.held_out, "memorising"), terms.divergence("generalising"))
    if apart is not None and len(run.setup["task"]["references"]) == 2:
        sentences.append(f"Those two are {apart:.2g} apart.")
    seen = value_of(run.final(run.seen), "memorisation")
    also = "" if seen is None else f", and on {run.phrase(run.seen)} at {seen:.2f}"
    sentences.append(
        f"On the line from {terms.title('generalising')} (0) to {terms.title('memorising')} (1), "
        f"the model stands at {relative:.2f}{also}."
    )
    return sentences
