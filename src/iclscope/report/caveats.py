"""What a reader must know of a run before quoting its finding."""

import math
from itertools import compress
from pathlib import PurePath

from iclscope.evaluation.events import ACCURATE
from iclscope.evaluation.phases import SURE_AT_FIRST
from iclscope.evaluation.records import MetricFor, number_of, value_of
from iclscope.runs.results import Results

ENOUGH = 20  # Queries in a subset, for its accuracy to be worth quoting.
_POOR = 0.5  # Below this accuracy, that on a subset says nothing more.
_DELAY = 3  # Held-out accuracy that comes this many times as late as training accuracy is delayed.
_FEW_PROMPTS = 32
_NEAR_CEILING = 0.5  # As a share of it.
_AGAINST_CEILING = {
    "laplace": "Raise laplace.prompts or laplace.prior_precision.",
    "ivon": "Raise ivon.ess.",
}


def caveats_of(run: Results, by_accuracy: bool) -> list[str]:
    """Return a sentence or two for each caveat. `by_accuracy` says that the finding rests on it."""
    notes = [*_history_caveats(run), *_ceiling_caveats(run)]
    if run.is_monitored:
        notes += _monitor_caveats(run)
    if by_accuracy:
        notes += [*_delay_caveats(run), *_subset_caveats(run)]
    label_free = run.summary["label_free_phase"]
    if label_free != run.summary["phase"]:
        reason = run.last.get("label_free_reason", "")
        notes.append(f"Without held-out labels the phase would be `{label_free}`. {reason}")
    undefined = number_of(run.exact(run.held_out, "memorising"), "undefined")
    if run.family == "hmm" and undefined > 0:
        notes.append(
            f"{undefined:.0%} of the prompts have probability zero under every concept, so the "
            "exact predictor is undefined on them. Set task.smoothing=0.01 or task.restart=true."
        )
    initial_share = number_of(run.last, "initial_curvature_share")
    if initial_share > 0.5:
        notes.append(
            f"{initial_share:.0%} of the posterior's curvature is still its initial value, so EU "
            "reflects the chosen noise more than the data. Compare it only at equal ess and "
            "hess_init."
        )
    if count := len(run.setup["departures"]):
        settings = "1 setting" if count == 1 else f"{count} settings"
        notes.append(
            f"The run departs from the paper's set-up in {settings}, which the report lists."
        )
    return notes


def ceiling_of(run: Results) -> float:
    """Return the most that EU can be, in nats. A variance has no ceiling.

    EU is a mutual information, so it is at most the log of the number of samples, and the log of
    the number of classes.
    """
    if run.is_real:
        return math.inf
    section = "monitor" if run.is_monitored else run.setup["posterior"]
    settings = run.settings
    samples = settings.get(f"{section}.members") or settings.get(f"{section}.samples")
    counts = [n for n in (samples, run.setup["classes"]) if isinstance(n, int) and n > 0]
    return math.log(min(counts, default=math.inf))


def at_ceiling(run: Results) -> list[bool]:
    """Return, for each reading, whether EU on the training prompts is near its ceiling.

    It then measures the prior. A posterior that the data has narrowed is far below it there.
    """
    near = _NEAR_CEILING * ceiling_of(run)
    return [value > near for value in run.series(run.seen, "epistemic")]


def _history_caveats(run: Results) -> list[str]:
    steps = run.summary["steps"]
    planned = run.summary["planned_steps"]
    notes = []
    if steps < planned:
        notes.append(f"The run is unfinished, at step {steps:,} of {planned:,}.")
    if run.started_from:
        notes.append(f"It began from the weights of the run {PurePath(run.started_from).name}.")
    if run.setup["extended_from"]:
        ends = " and ".join(f"{end:,}" for end in run.setup["extended_from"])
        notes.append(
            f"It was trained on after ending at step {ends}, where its learning rate rose again. "
            "One run of this length would differ."
        )
    return notes


def _ceiling_caveats(run: Results) -> list[str]:
    steps = list(compress(run.steps, at_ceiling(run)))
    if not steps:
        return []
    if steps == run.steps:
        when = "At every evaluation"
    elif len(steps) == 1:
        when = f"At step {steps[0]:,}"
    else:
        when = f"At {len(steps)} evaluations from step {steps[0]:,} to {steps[-1]:,}"
    if run.is_monitored:
        remedy = "If seen is a small sample of the training data, pass total."
    else:
        remedy = _AGAINST_CEILING.get(run.setup["posterior"], "")
    return [
        f"{when}, EU is over half of its ceiling of {ceiling_of(run):.2f} nats even on training "
        "prompts, so it measures the prior more than the data. The phase does not rest on it. "
        f"{remedy}".strip()
    ]


def _monitor_caveats(run: Results) -> list[str]:
    seen = run.final(run.seen)
    notes = []
    if value_of(run.last, "skill") is None:
        notes.append("No held-out label was read, so a sure and wrong model can pass unnoticed.")
    if run.summary["phase"] == "memorising":
        notes.append("Held-out prompts of another kind than the training prompts look the same.")
    if value_of(seen, "skill") is None:
        notes.append("The training prompts had no labels, so confidence stands in for skill.")
        if max(run.series(run.seen, "doubt")) < SURE_AT_FIRST:
            notes.append(
                "The model was fairly sure from the first reading on, as a pretrained one is. The "
                "phase speaks only of what it has learned since."
            )
    prompts = min(seen["prompts"], run.last["prompts"])
    if prompts < _FEW_PROMPTS:
        notes.append(f"A split has only {prompts} prompts, so chance alone can open a gap.")
    return notes


def _delay_caveats(run: Results) -> list[str]:
    is_accurate = (value >= ACCURATE for value in run.series(run.seen, "accuracy"))
    fitted = next(compress(run.steps, is_accurate), None)
    reached = run.summary["events"]["accuracy_90"]
    if not (fitted and reached):
        return []
    is_delayed = reached >= _DELAY * fitted
    verdict = "generalisation was delayed" if is_delayed else "there was no long delay"
    return [f"Accuracy on training prompts reached 0.90 at step {fitted:,}, so {verdict}."]


def _subset_caveats(run: Results) -> list[str]:
    if number_of(run.last, "accuracy") < _POOR:
        return []
    total = run.last["prompts"]
    notes = []
    for name, phrase in run.setup["task"]["subsets"].items():
        count = number_of(run.last, MetricFor("prompts", name))
        if count >= ENOUGH:
            accuracy = number_of(run.last, MetricFor("accuracy", name))
            notes.append(f"On {phrase} ({count:,} of {total:,}), accuracy is {accuracy:.2f}.")
        else:
            notes.append(
                f"This says little about {phrase}: they are {count} of the {total:,} scored."
            )
    return notes
