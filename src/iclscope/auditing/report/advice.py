"""An audit's findings in plain words. A difference counts only if its interval excludes zero."""

from collections.abc import Callable, Mapping
from typing import Any

Record = Mapping[str, Any]

RISKS = {
    "consensus_risk": "Consensus risk",
    "entropy": "Plain entropy",
    "total": "Total entropy",
    "aleatoric": "Aleatoric part",
    "epistemic": "Epistemic part",
    "epistemic_sets": "Epistemic part from sets",
    "epistemic_order": "Epistemic part from order",
    "laplace": "Laplace EU",
}
LOW_MASS = 0.1  # A model whose labels have less than this together would rather write other words.

_NOTABLE = 0.05  # The share of answers whose change is worth acting on.
_BIASED = 0.15  # How far above its due share a label may be, for no input or among the answers.
_NEARLY_ALL = 0.9  # The share of answers that is a lean even where the due share is unknown.
_FEWEST_ANSWERS = 30
_ROUNDING = 1e-3  # Nats.
_NOTHING = 1e-4  # A difference in a share or a loss that rounding alone can make.
_BEST_OF_EIGHT = 2.73 / 1.96  # Bonferroni's widening of an interval that was picked as the best.


def written(estimate: Record | None, form: str = ".0%", scale: float = 1) -> str:
    """An estimate with its interval, such as `71% (64% to 77%)`."""
    if estimate is None:
        return "–"
    value, low, high = (estimate[key] for key in ("value", "low", "high"))
    if low is None or high is None:
        return f"{value * scale:{form}}"
    text = f"{value * scale:{form}} ({low * scale:{form}} to {high * scale:{form}})"
    return text.replace("-", "−")


def points(estimate: Record | None) -> str:
    """A difference of shares, in percentage points."""
    return written(estimate, "+z.1f", 100)


def advice(summary: Record) -> list[dict[str, str]]:
    questions = {
        "Do more examples help?": _examples,
        "Does their order matter?": _order,
        "Does it read the labels?": _labels,
        "Is it biased to a label?": _bias,
        "Which answers are unsafe?": _risk,
    }
    return answered(questions, summary)


def answered(
    questions: Mapping[str, Callable[[Record], tuple[str, str]]], summary: Record
) -> list[dict[str, str]]:
    return [
        dict(zip(("question", "verdict", "evidence"), (question, *answer(summary)), strict=True))
        for question, answer in questions.items()
    ]


def cautions(summary: Record) -> list[str]:
    notes = []
    counts = zip(summary["labels"], summary["label_counts"], strict=True)
    if summary["labelled"] and (absent := [label for label, count in counts if not count]):
        some = ", ".join(map(repr, absent[:8])) + ", …" * (len(absent) > 8)
        notes.append(f"No item has the label {some}, so no figure says how well it is found.")
    if server := summary["server"]:
        notes += _server_notes(server, summary["chat"])
    elif summary["laplace_inputs"] is None:
        notes.append("There is no Laplace EU: the logits are not those of one linear output layer.")
    if summary["label_mass"] < LOW_MASS:
        notes.append(
            f"All the labels together have a probability of {summary['label_mass']:.1%}, "
            "so the model would rather write something else. Try another template or other names."
        )
    if all(label.lstrip("-").isdigit() for label in summary["labels"]):
        notes.append(
            "The labels are numbers, whose meaning only the examples can give. "
            "Try words, with --label-names."
        )
    return notes


def _server_notes(server: Record, chat: bool) -> list[str]:
    notes = ["There is no Laplace EU: it needs the model's weights, which a server does not give."]
    if not chat:
        notes.append("The prompts were sent as plain text. For a model tuned to chat, add --chat.")
    if server["bounded"]:
        notes.append(
            f"In {_rare(server['bounded'])} of the replies the server left some label's score "
            "open, and it was given the most that it could have. That could have changed the "
            f"answer in {_rare(server['undecided'])}, by which accuracies may be off. Log-losses "
            "and probabilities rest on those bounds."
        )
    if server["noise"] > _ROUNDING:
        notes.append(
            f"Repeats of one request differ by {server['noise']:.3f} nats, and in "
            f"{written(server['changed_by_repeat'])} of their answers."
        )
    return notes


def _rare(share: float) -> str:
    return "none" if not share else "under 0.1%" if share < 0.001 else f"{share:.1%}"


def _sign(estimate: Record) -> int:
    if estimate["low"] is None:
        return 0
    return (estimate["low"] > _NOTHING) - (estimate["high"] < -_NOTHING)


def _effect(change: Record) -> str:
    return (
        f"accuracy changes by {points(change['accuracy'])} points and log-loss by "
        f"{written(change['loss'], '+z.2f')}"
    )


def _gain(change: Record) -> int:
    """Accuracy decides. Where it cannot, log-loss does, unless the two point opposite ways."""
    by_loss = -_sign(change["loss"])
    return _sign(change["accuracy"]) or by_loss * (by_loss * change["accuracy"]["value"] >= 0)


def _examples(summary: Record) -> tuple[str, str]:
    none, most = summary["examples"][0], summary["examples"][-1]
    shots = most["shots"]
    if shots == 0:
        return "No examples were tried.", "Pass labelled rows, and --shots above 0."
    if not summary["labelled"]:
        return "Without labels, the gain from examples cannot be measured.", (
            f"Going from none to {shots} changes {written(none['changed'])} of the answers."
        )
    evidence = (
        f"A typical prompt scores {none['accuracy']['value']:.0%} with none and "
        f"{most['accuracy']['value']:.0%} with {shots}: {_effect(most['over_none'])}."
    )
    fewer = summary["examples"][:-1]
    if better := [row for row in fewer if _gain(row["over_most"]) > 0]:
        best = max(better, key=lambda row: row["accuracy"]["value"])
        if best is none:
            return "These examples do harm: use none, or try another template.", evidence
        return f"Use fewer examples: {best['shots']} did better than {shots}.", (
            f"{evidence} From {shots} to {best['shots']}, {_effect(best['over_most'])}."
        )
    if _gain(most["over_none"]) <= 0:
        return "No gain from examples stands out from the noise.", evidence
    worse = max((row["shots"] for row in fewer if _gain(row["over_most"]) < 0), default=0)
    if enough := [row["shots"] for row in fewer if row["shots"] > worse]:
        return f"Examples help: use at least {enough[0]}.", (
            f"{evidence} This audit cannot tell {enough[0]} from {shots}."
        )
    return f"Examples help: use {shots}, and try more.", evidence


def _order(summary: Record) -> tuple[str, str]:
    if not (order := summary["order"]):
        return "Order was not tested.", "That needs at least two examples and two orders."
    evidence = (
        f"Two orders of the same examples disagree on {written(order['changed'])} of the items; "
        "an exchangeable Bayesian predictor would on none."
    )
    if order["range"]:
        gap = 100 * order["range"]["value"]
        evidence += f" The best and worst of {summary['orders']} orders are {gap:.0f} points apart."
    if order["changed"]["high"] < _NOTABLE:
        return "Order changes few answers.", evidence
    if (repeats := (summary.get("server") or {}).get("changed_by_repeat")) and repeats["value"]:
        evidence += f" Two repeats of one request disagree on {written(repeats)}."
        if order["changed"]["low"] <= repeats["high"]:
            return "No effect of order stands out from the server's own noise.", evidence
    if order["changed"]["low"] > _NOTABLE:
        return "Order matters: keep it fixed, or average over several.", evidence
    return "This audit cannot tell whether order matters: try more items or --sets.", evidence


def _labels(summary: Record) -> tuple[str, str]:
    if not summary["corruption"]:
        return "The use of labels was not tested.", "That needs at least one example."
    worst = summary["corruption"][-1]
    evidence = (
        f"With every example's label wrong, {written(worst['changed'])} of the answers change"
    )
    if change := worst["over_clean"]:
        evidence, reads = f"{evidence}, {_effect(change)}.", _gain(change) < 0
    else:
        beyond = worst["changed_beyond_order"]
        reads = bool(beyond) and _sign(beyond) > 0
        evidence += f", {points(beyond)} points more than with a new order." if beyond else "."
    if reads:
        return "It reads the examples' labels, so get them right.", evidence
    return "There is no clear sign that it learns from the examples' labels.", evidence


def _bias(summary: Record) -> tuple[str, str]:
    bias, labels = summary["bias"], summary["labels"]
    if not (summary.get("server") or {}).get("empty_exact", True):
        return "The server does not show its bias.", (
            "For an empty input it does not list every label, so the figures for that input and "
            "for calibration rest on upper bounds."
        )
    top, label = max(zip(bias["empty"], labels, strict=True))
    evidence = (
        f"For an empty input the first prompt gives “{label}” {top:.0%}, where even would be "
        f"{1 / len(labels):.0%}. "
    )
    verdict = (
        f"It leans to “{label}”" if top > 1 / len(labels) + _BIASED else "It has no strong lean"
    )
    # A lean on real inputs need not show on an empty one.
    expected = bias["true"] or [_NEARLY_ALL - _BIASED] * len(labels)
    excess, index = max((bias["predicted"][k] - expected[k], k) for k in range(len(labels)))
    if excess > _BIASED and summary["items"] >= _FEWEST_ANSWERS:
        verdict = f"It leans to “{labels[index]}”"
        truth = f", where {expected[index]:.0%} have that label" if bias["true"] else ""
        evidence = (
            f"That is its answer to {bias['predicted'][index]:.0%} of the items{truth}. {evidence}"
        )
    if not (change := bias["over_raw"]):
        return f"{verdict}.", (
            f"{evidence}Dividing that out changes {written(bias['changed'])} of the answers."
        )
    action = {
        1: "calibration helps on average",
        0: "calibration brings no clear gain",
        -1: "calibration does harm",
    }[_gain(change)]
    return f"{verdict}; {action}.", (
        f"{evidence}With that divided out of each prompt, {_effect(change)}."
    )


def _risk(summary: Record) -> tuple[str, str]:
    """`risk` is tested on the chosen prompt's errors, and any other score on the first prompt's."""
    verdict = "Check the answers at the top of items.csv first."
    if not (own := summary["chosen"]["risk_auroc"]):
        return "This audit cannot tell whether any score finds the errors.", (
            "Too few test rows are right, or wrong, to judge the order of items.csv, which is by "
            "the model's own doubt."
        )
    name, found, errors = "risk", own, "the chosen prompt's errors"
    if own["low"] <= 0.5:
        verdict = "No score clearly finds the errors: trust no answer more than another."
        ranking = summary["ranking"]["prediction"] or {}
        best = max(ranking, key=lambda name: ranking[name]["auroc"]["value"], default=None)
        top = best and ranking[best]["auroc"]
        if top and top["value"] - _BEST_OF_EIGHT * (top["value"] - top["low"]) > 0.5:
            name, found, errors = str(best), top, "the first prompt's errors"
            verdict = f"Sort items.csv by {best}, and check the highest first."
    return verdict, (
        f"Sorted by {name}, it ranks {errors} with an AUROC of {written(found, '.2f')}, where "
        "chance is 0.5."
    )
