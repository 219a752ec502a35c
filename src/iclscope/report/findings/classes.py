"""What happened in a run whose answers are classes, in plain words."""

from iclscope.evaluation import phases
from iclscope.report import grid
from iclscope.report.findings.regression import IRREDUCIBLE
from iclscope.runs.folder import Run

_HEADLINES = {
    "untrained": "The model has not begun to learn",
    "learning": "The model is still learning",
    "memorising": "The model is memorising",
    "generalising": "The model is generalising",
}
_ACCURATE = 0.9
_POOR = 0.5
ENOUGH = 20  # Queries in a subset, for its accuracy to be worth quoting.
_DELAY = 3  # Held-out accuracy that comes this many times as late as training accuracy is delayed.


def headline(run: Run) -> str:
    """The phase leads only where the run has no surer measure of what the model has become."""
    if "grid" not in run.probes:
        return _HEADLINES[run.summary["phase"]]
    if grid.rise_with_examples(run.probes["grid"]["rows"]).clear:
        return "The model learns in context"
    return "The model shows no clear learning in context"


def evidence(run: Run) -> str:
    if "grid" in run.probes:
        return f"{_few_shot(run)} {_beside_exact(run)}"
    return f"{_uncertainty(run)} {_accuracy(run)}"


def caveats(run: Run) -> list[str]:
    if "sequence_loss" in run.summary["final"][run.setup["task"]["seen"]]:
        return [IRREDUCIBLE, *_undefined(run)]
    return _label_caveats(run)


def _few_shot(run: Run) -> str:
    rows = run.probes["grid"]["rows"]
    lengths = list(grid.by_length(rows))

    def change(rise: grid.Rise) -> str:
        verdict = "a rise past the 95% intervals" if rise.clear else "no clear rise"
        return f"from {rise.first:.2f} to {rise.last:.2f}, {verdict}"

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


def _beside_exact(run: Run) -> str:
    task, references = run.setup["task"], run.setup["references"]
    seen, held_out = (run.summary["final"][task[role]] for role in ("seen", "held_out"))
    documents, prompts = (references[task[role]]["memorising"] for role in ("seen", "held_out"))
    words = (
        f"Its loss on new documents is {seen['sequence_loss']:.2f} nats a token, and the exact "
        f"predictor's is {documents['sequence_loss']:.2f}."
    )
    if held_out["kl_memorising"] is None:
        return words
    return (
        f"{words} On the readings' prompts the two score {held_out['accuracy']:.2f} and "
        f"{prompts['accuracy']:.2f}, at a KL of {held_out['kl_memorising']:.2f} nats."
    )


def _label_caveats(run: Run) -> list[str]:
    summary, task = run.summary, run.setup["task"]
    final, notes = summary["final"][task["held_out"]], []
    phase, accuracy = summary["phase"], final["accuracy"]
    if accuracy < _POOR if phase == "generalising" else accuracy >= _ACCURATE:
        notes.append(
            f"The labels disagree with the phase `{phase}`, which is read from uncertainty alone: "
            f"accuracy is {accuracy:.2f}. Trust the labels."
        )
    fitted = next(
        (r["step"] for r in run.rows_of(task["seen"]) if r["accuracy"] >= _ACCURATE), None
    )
    if fitted and (reached := summary["events"]["accuracy_90"]):
        verdict = (
            "generalisation was delayed"
            if reached >= _DELAY * fitted
            else "there was no long delay"
        )
        notes.append(f"Accuracy on training prompts reached 0.90 at step {fitted:,}, so {verdict}.")
    for name, phrase in task["subsets"].items():
        if accuracy >= _POOR and final[f"prompts_{name}"] < ENOUGH:
            notes.append(
                f"This says little about {phrase}: they are {final[f'prompts_{name}']} of the "
                f"{final['prompts']:,} scored."
            )
        elif accuracy >= _POOR:
            notes.append(
                f"On {phrase} ({final[f'prompts_{name}']:,} of {final['prompts']:,}), "
                f"accuracy is {final[f'accuracy_{name}']:.2f}."
            )
    return notes


def _undefined(run: Run) -> list[str]:
    exact = run.setup["references"][run.setup["task"]["held_out"]].get("memorising", {})
    if not exact.get("undefined"):
        return []
    return [
        f"{exact['undefined']:.0%} of the prompts have probability zero under every concept, so "
        "the exact predictor is undefined on them. Set task.smoothing=0.01 or task.restart=true."
    ]


def _uncertainty(run: Run) -> str:
    summary, task = run.summary, run.setup["task"]
    seen, held_out = (summary["final"][task[role]] for role in ("seen", "held_out"))
    subject = f"Epistemic uncertainty (EU) on {task['splits'][task['held_out']]}"
    peak, collapse = (summary["events"][name] for name in ("eu_peak", "eu_collapse"))
    if summary["phase"] == "untrained":
        return (
            f"Aleatoric uncertainty on training prompts is still {seen['aleatoric']:.2f} nats, at "
            f"least {phases.UNSURE:.0%} of its highest, so epistemic uncertainty says nothing yet."
        )
    if summary["phase"] == "memorising":
        return (
            f"{subject} is {held_out['epistemic']:.2g} nats, against {seen['epistemic']:.2g} on "
            "training prompts: it is sure only of what it has seen."
        )
    if peak is None:
        return f"{subject} is {held_out['epistemic']:.2g} nats, and has not passed a peak."
    steps, values = (run.series(task["held_out"], metric) for metric in ("step", "epistemic"))
    share = held_out["epistemic"] / values[steps.index(peak)]
    after = "has not collapsed" if collapse is None else f"collapsed at step {collapse:,}"
    return f"{subject} peaked at step {peak:,} and {after}, ending at {share:.0%} of its peak."


def _accuracy(run: Run) -> str:
    summary, task = run.summary, run.setup["task"]
    seen, held_out = (summary["final"][task[role]]["accuracy"] for role in ("seen", "held_out"))
    reached, peak = summary["events"]["accuracy_90"], summary["events"]["eu_peak"]
    where = "on " + task["splits"][task["held_out"]] if summary["phase"] == "untrained" else "there"
    if reached is None:
        return f"Accuracy {where} is {held_out:.2f}, against {seen:.2f} on training prompts."
    order = ""
    if peak is not None and peak != reached:
        order = (
            f" ({abs(reached - peak):,} steps {'after' if peak < reached else 'before'} the peak)"
        )
    return f"Accuracy {where} reached 0.90 at step {reached:,}{order} and ended at {held_out:.2f}."
