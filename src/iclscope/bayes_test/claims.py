"""The claims that say how a learner departs from Bayes' rule, and whether it learns."""

from collections.abc import Mapping, Sequence

import numpy as np

from iclscope.bayes_test.measures import Terms
from iclscope.bayes_test.records import Claim, Estimate, Finding, Form, JointTest, LeftOut
from iclscope.bayes_test.tolerance import (
    NOTHING,
    PRECISIONS,
    REFUTING_ERROR,
    Precision,
    all_of,
    as_share,
    bootstrap,
    judge_gap,
    ratio,
)
from iclscope.intervals import Verdict, judge

BySize = Mapping[int, Terms]

TOLERANCE = 0.1
NAMES = ("learns", "calibrated", "exchangeable", "martingale", "contracts")

_RULES = {
    "learns": "From the better of its own first loss and the exact predictor's, its loss falls by "
    "over a tenth of what the exact predictor's does. Without an exact predictor, it must fall.",
    "exchangeable": "Sorting the examples moves the prediction by no more than rounding and noise.",
    "martingale": "The expected change from its own next answer is within rounding and noise.",
    "contracts": "The weight of one more example shrinks toward zero by over a tenth, from an "
    "eighth of the longest prompt to all of it.",
}
_TOO_SHORT = "The prompts are too short."


def judge_claims(
    own: BySize, exact: BySize | None, joint: JointTest, untestable: Mapping[str, str]
) -> tuple[list[Claim], list[LeftOut]]:
    """The claims that could be tested, and the reason for each of the others."""
    precision, reasons = PRECISIONS[joint["arithmetic"]], dict(untestable)
    found = {
        "learns": _learns(own, exact),
        "calibrated": joint["calibration"]["claim"],
        "exchangeable": exchangeable(own, precision),
        "martingale": _martingale(own, precision, joint["form"]),
        "contracts": _contracts(own, exact),
    }
    if exact and (par := _contracts(exact, exact)) and par["verdict"] == "does not hold":
        found["contracts"] = None
        reasons["contracts"] = "The task's own exact predictor does not meet it."
    left_out: list[LeftOut] = [
        {"name": name, "reason": reasons.get(name, _TOO_SHORT)} for name in NAMES if not found[name]
    ]
    return [claim for claim in found.values() if claim], left_out


def uses_examples(own: BySize, precision: Precision) -> bool:
    """Whether other examples ever change the prediction. It is assumed where none can be given."""
    verdicts = [
        judge_gap(
            terms["prompt_gap"], terms["prompt_gap"], terms["scale"], terms["noise"], precision
        )
        for terms in own.values()
        if "prompt_gap" in terms
    ]
    return all_of(verdicts) != "holds"


def objection_from_repeats(own: BySize, precision: Precision) -> Finding | None:
    """What speaks against Bayes' rule when the query is repeated, for independent examples.

    Draws without replacement have the same probability in every order, and no prior gives them.
    Under a prior, an answer is expected to make itself likelier, by the variance of its chance.
    """
    checks: list[tuple[Verdict, str]] = []
    for n, terms in own.items():
        if "moved" in terms:
            fall = np.negative(terms["moved"]).clip(0)
            verdict = judge_gap(fall, fall, terms["scale"], terms["noise"], precision)
            evidence = f"At n = {n}, an answer makes itself less likely, by {fall.mean():.2g}."
            checks.append((verdict, evidence))
        if drift := terms.get("drift_on_a_repeat"):
            bounds = drift["at_least"], drift["at_most"]
            verdict = judge_gap(*bounds, drift["scale"], terms["noise"], precision)
            evidence = (
                "When an input is repeated, it expects its own next answer to move its prediction "
                f"by {np.mean(drift['change']):.2g}."
            )
            checks.append((verdict, evidence))
    worst = all_of([verdict for verdict, _ in checks])
    if not checks or worst == "holds":
        return None
    evidence = next(words for verdict, words in checks if verdict == worst)
    return {"verdict": worst, "evidence": f"{evidence} No prior does that."}


def weight(terms: Terms) -> Estimate | None:
    """The weight of one more example. A Dirichlet prior gives 1/(α₀ + n + 1)."""
    return bootstrap(ratio, terms["moved"], terms["movable"]) if "moved" in terms else None


def early_size(sizes: Sequence[int]) -> int:
    """The size nearest an eighth of the longest."""
    return min(sizes, key=lambda n: abs(n - max(sizes) / 8))


def exchangeable(own: BySize, precision: Precision) -> Claim | None:
    measured = {n: terms for n, terms in own.items() if "order_gap" in terms}
    if not measured:
        return None
    error = REFUTING_ERROR / len(measured)
    verdicts = [
        judge_gap(t["order_gap"], t["order_gap"], t["scale"], t["noise"], precision, error)
        for t in measured.values()
    ]
    size = _pooled({n: (t["order_gap"], t["prompt_gap"]) for n, t in measured.items()})
    evidence = (
        f"Sorting its examples moves its prediction by {as_share(size)} of what another prompt's "
        "examples do."
    )
    return _claim("exchangeable", all_of(verdicts), evidence, size)


def _martingale(own: BySize, precision: Precision, form: Form) -> Claim | None:
    measured = {n: terms for n, terms in own.items() if "drift" in terms}
    if not measured:
        return None
    error, verdicts = REFUTING_ERROR / len(measured), []
    for terms in measured.values():
        drift = terms["drift"]
        # An estimate from draws is free of noise to first order.
        noise = terms["noise"] ** 2 if form in ("density", "samples") else terms["noise"]
        bounds = drift["at_least"], drift["at_most"]
        verdicts.append(judge_gap(*bounds, drift["scale"], noise, precision, error))
    verdict = all_of(verdicts)
    size = _pooled({n: (t["drift"]["change"], t["drift"]["update"]) for n, t in measured.items()})
    amount = f"its own next answer to move it by {as_share(size)} of a usual update."
    evidence = f"It expects {amount}"
    if form == "moments" and verdict != "holds":
        evidence = f"If its answers were Gaussian, it would expect {amount} " + (
            "No distribution of answers leaves both its mean and its variance as they are."
            if verdict == "does not hold"
            else "It gives only a mean and a variance, and for another distribution that may be 0."
        )
    return _claim("martingale", verdict, evidence, size)


def _learns(own: BySize, exact: BySize | None) -> Claim | None:
    first, last = min(own), max(own)
    if first == last:
        return None

    def ends(terms: BySize) -> tuple[list[float], list[float]]:
        return terms[first]["loss"], terms[last]["loss"]

    def in_words(terms: BySize) -> str:
        return " to ".join(f"{np.mean(losses):.3f}" for losses in ends(terms))

    evidence = f"From n = {first} to {last} its loss goes from {in_words(own)}"
    if exact and np.subtract(*ends(exact)).mean() > NOTHING:
        size, least = bootstrap(_share_of_fall, *ends(own), *ends(exact)), TOLERANCE
        evidence += (
            f", and the exact predictor's from {in_words(exact)}. Counted from the lower start, it "
            f"makes {as_share(size)} of that fall."
        )
    else:
        size, least = bootstrap(ratio, np.subtract(*ends(own)), ends(own)[0]), NOTHING
        evidence += f", which is {as_share(size)} lower."
    return _claim("learns", _above(size, least), evidence, size)


def _share_of_fall(*losses: np.ndarray) -> np.ndarray:
    """A learner gets no credit for recovering from a bad start, and none beyond the exact fall."""
    start, end, exact_start, exact_end = (column.mean(-1) for column in losses)
    fall = np.minimum(start, exact_start) - end
    return np.clip(fall / np.maximum(exact_start - exact_end, NOTHING), 0, 1)


def _contracts(own: BySize, exact: BySize | None) -> Claim | None:
    early, last = early_size(list(own)), max(own)
    if early == last or "moved" not in own[last]:
        return None

    def drop(*terms: np.ndarray) -> np.ndarray:
        start, end = ratio(*terms[:2]), ratio(*terms[2:])
        return np.where(start > NOTHING, 1 - abs(end) / np.maximum(start, NOTHING), 0)

    def weights(terms: BySize) -> list[float]:
        return [float(ratio(terms[n]["moved"], terms[n]["movable"])) for n in (early, last)]

    columns = (part for n in (early, last) for part in (own[n]["moved"], own[n]["movable"]))
    size, (start, end) = bootstrap(drop, *columns), weights(own)
    evidence = f"One more example has a weight of {start:.3f} at n = {early}, and of {end:.3f} at "
    if start <= NOTHING:
        evidence += f"n = {last}: it does not move toward its examples."
    elif size["value"] < 0:
        evidence += f"n = {last}: it grows."
    else:
        evidence += f"n = {last}: it falls by {as_share(size)}."
    if exact:
        evidence += " The exact ones are {:.3f} and {:.3f}.".format(*weights(exact))
    return _claim("contracts", _above(size, TOLERANCE), evidence, size)


def _pooled(pairs: Mapping[int, tuple[list[float], list[float]]]) -> Estimate:
    """A ratio over all sizes. Each stands for the lengths around it, as if all had been tried."""
    spans = np.gradient(list(pairs)) if len(pairs) > 1 else None
    top, bottom = np.average(list(pairs.values()), 0, spans)
    return bootstrap(lambda *columns: ratio(*columns).clip(0), top, bottom)


def _above(size: Estimate, least: float) -> Verdict:
    return judge((size["low"] - least, size["high"] - least))


def _claim(name: str, verdict: Verdict, evidence: str, size: Estimate) -> Claim:
    return {
        "name": name,
        "verdict": verdict,
        "evidence": evidence,
        "rule": _RULES[name],
        "size": size["value"],
        "interval": [size["low"], size["high"]],
    }
