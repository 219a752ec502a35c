"""How the model uses its examples, in words. A difference counts if its interval excludes 0."""

from collections.abc import Callable, Mapping

from iclscope.auditing.estimates import from_stored
from iclscope.auditing.questions import BiasResult, Change, ShotsResult
from iclscope.auditing.report.words import points, sign, written
from iclscope.auditing.summary import Advice, AuditFigures

Answer = tuple[str, str]  # A verdict, and the evidence for it.

_NOTABLE = 0.05  # The share of answers whose change is worth acting on.
_BIASED = 0.15  # How far above its due share a label may be, for no input or among the answers.
_NEARLY_ALL = 0.9  # The share of answers that is a lean even where the due share is unknown.
_FEWEST_ANSWERS = 30
_BEST_OF_EIGHT = 2.73 / 1.96  # Bonferroni's widening of an interval that was picked as the best.


def advice(figures: AuditFigures) -> list[Advice]:
    """Answer the five questions, unless the audit was a quick one."""
    questions = {
        "Do more examples help?": _examples,
        "Does their order matter?": _order,
        "Does it read the labels?": _labels,
        "Is it biased to a label?": _bias,
        "Which answers are unsafe?": _risk,
    }
    return [] if figures["quick"] else answered(questions, figures)


def answered(
    questions: Mapping[str, Callable[[AuditFigures], Answer | None]], figures: AuditFigures
) -> list[Advice]:
    """Return each question that has an answer, with it."""
    answers = {question: answer(figures) for question, answer in questions.items()}
    return [
        {"question": question, "verdict": answer[0], "evidence": answer[1]}
        for question, answer in answers.items()
        if answer
    ]


def _effect(change: Change | None) -> str:
    assert change
    return (
        f"accuracy changes by {points(change['accuracy'])} points and log-loss by "
        f"{written(change['loss'], '+z.2f')}"
    )


def _gain(change: Change | None) -> int:
    """1 for a gain, −1 for a loss, and 0 if neither is clear.

    Accuracy decides. Where it cannot, log-loss does, unless the two point opposite ways.
    """
    assert change
    if by_accuracy := sign(change["accuracy"]):
        return by_accuracy
    by_loss = -sign(change["loss"])
    return by_loss if by_loss * from_stored(change["accuracy"]).value >= 0 else 0


def _accuracy(result: ShotsResult) -> float:
    assert result["accuracy"]
    return from_stored(result["accuracy"]).value


def _examples(figures: AuditFigures) -> Answer:
    *fewer, most = figures["examples"]
    shots = most["shots"]
    if shots == 0:
        return "No examples were tried.", "Pass labelled rows, and --shots above 0."
    none = fewer[0]
    if not figures["labelled"]:
        evidence = f"Going from none to {shots} changes {written(none['changed'])} of the answers."
        return "Without labels, the gain from examples cannot be measured.", evidence
    evidence = (
        f"A typical prompt scores {_accuracy(none):.0%} with none and {_accuracy(most):.0%} with "
        f"{shots}: {_effect(most['over_none'])}."
    )
    if better := [result for result in fewer if _gain(result["over_most"]) > 0]:
        best = max(better, key=_accuracy)
        if best is none:
            return "These examples do harm: use none, or try another template.", evidence
        evidence += f" From {shots} to {best['shots']}, {_effect(best['over_most'])}."
        return f"Use fewer examples: {best['shots']} did better than {shots}.", evidence
    if _gain(most["over_none"]) <= 0:
        return "No gain from examples stands out from the noise.", evidence
    worse = max((one["shots"] for one in fewer if _gain(one["over_most"]) < 0), default=0)
    if enough := [result["shots"] for result in fewer if result["shots"] > worse]:
        evidence += f" This audit cannot tell {enough[0]} from {shots}."
        return f"Examples help: use at least {enough[0]}.", evidence
    return f"Examples help: use {shots}, and try more.", evidence


def _order(figures: AuditFigures) -> Answer:
    order = figures["order"]
    if not order:
        return "Order was not tested.", "That needs at least two examples and two orders."
    changed = from_stored(order["changed"])
    evidence = (
        f"Two orders of the same examples disagree on {written(order['changed'])} of the items; "
        "an exchangeable Bayesian predictor would on none."
    )
    if order["range"]:
        gap = 100 * from_stored(order["range"]).value
        evidence += f" The best and worst of {figures['orders']} orders are {gap:.0f} points apart."
    if changed.high < _NOTABLE:
        return "Order changes few answers.", evidence
    repeats = figures["server"]["changed_by_repeat"] if figures["server"] else None
    if repeats and repeats["value"]:
        evidence += f" Two repeats of one request disagree on {written(repeats)}."
        if changed.low <= from_stored(repeats).high:
            return "No effect of order stands out from the server's own noise.", evidence
    if changed.low > _NOTABLE:
        return "Order matters: keep it fixed, or average over several.", evidence
    return "This audit cannot tell whether order matters: try more items or --sets.", evidence


def _labels(figures: AuditFigures) -> Answer:
    """With no labels to judge by, wrong labels must change more answers than a new order does."""
    if not figures["corruption"]:
        return "The use of labels was not tested.", "That needs at least one example."
    worst = figures["corruption"][-1]
    evidence = (
        f"With every example's label wrong, {written(worst['changed'])} of the answers change"
    )
    reads = False
    if change := worst["over_clean"]:
        evidence += f", {_effect(change)}"
        reads = _gain(change) < 0
    elif beyond := worst["changed_beyond_order"]:
        evidence += f", {points(beyond)} points more than with a new order"
        reads = sign(beyond) > 0
    if reads:
        return "It reads the examples' labels, so get them right.", f"{evidence}."
    return "There is no clear sign that it learns from the examples' labels.", f"{evidence}."


def _bias(figures: AuditFigures) -> Answer:
    bias = figures["bias"]
    server = figures["server"]
    assert bias
    if server and not server["empty_exact"]:
        evidence = (
            "For an empty input it does not list every label, so the figures for that input and "
            "for calibration rest on upper bounds."
        )
        if server["replies"]:
            evidence = "A few sampled replies to an empty input are too coarse to divide by."
        return "The server does not show its bias.", evidence
    verdict, evidence = _lean(bias, figures["labels"], figures["items"])
    change = bias["over_raw"]
    if not change:
        evidence += f" Dividing that out changes {written(bias['changed'])} of the answers."
        return f"{verdict}.", evidence
    actions = {
        1: "calibration helps on average",
        0: "calibration brings no clear gain",
        -1: "calibration does harm",
    }
    evidence += f" With that divided out of each prompt, {_effect(change)}."
    return f"{verdict}; {actions[_gain(change)]}.", evidence


def _lean(bias: BiasResult, labels: list[str], items: int) -> Answer:
    """The label that the first prompt leans to, on real inputs or else on an empty one."""
    even = 1 / len(labels)
    top, label = max(zip(bias["empty"], labels, strict=True))
    evidence = (
        f"For an empty input the first prompt gives “{label}” {top:.0%}, where even would be "
        f"{even:.0%}."
    )
    expected = bias["true"] or [_NEARLY_ALL - _BIASED] * len(labels)
    excess, index = max((bias["predicted"][k] - expected[k], k) for k in range(len(labels)))
    if excess > _BIASED and items >= _FEWEST_ANSWERS:
        truth = f", where {expected[index]:.0%} have that label" if bias["true"] else ""
        answers = f"That is its answer to {bias['predicted'][index]:.0%} of the items{truth}."
        return f"It leans to “{labels[index]}”", f"{answers} {evidence}"
    return f"It leans to “{label}”" if top > even + _BIASED else "It has no strong lean", evidence


def _risk(figures: AuditFigures) -> Answer:
    """`risk` is tested on the shipped predictor's errors, and any other on the first prompt's."""
    own = figures["chosen"]["risk_auroc"]
    if not own:
        return "This audit cannot tell whether any score finds the errors.", (
            "Too few test rows are right, or wrong, to judge the order of items.csv, which is by "
            "the predictor's own doubt."
        )

    def evidence(name: str, errors: str, auroc: str) -> str:
        return f"Sorted by {name}, it ranks {errors} with an AUROC of {auroc}, where chance is 0.5."

    by_risk = evidence("risk", "the shipped predictor's errors", written(own, ".2f"))
    if sign(own, 0.5) > 0:
        return "Check the answers at the top of items.csv first.", by_risk
    if ranking := figures["ranking"]["prediction"]:
        best = max(ranking, key=lambda name: from_stored(ranking[name]["auroc"]).value)
        top = from_stored(ranking[best]["auroc"])
        if top.value - _BEST_OF_EIGHT * (top.value - top.low) > 0.5:
            by_best = evidence(best, "the first prompt's errors", written(top.record(), ".2f"))
            return f"Sort items.csv by {best}, and check the highest first.", by_best
    return "No score clearly finds the errors: trust no answer more than another.", by_risk
