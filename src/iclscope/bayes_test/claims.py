"""The claims that say how a learner departs from Bayes' rule, and whether it learns."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from iclscope.bayes_test.martingale import Drift
from iclscope.bayes_test.measures import Measures
from iclscope.bayes_test.records import Form, JointTest, Judgement, LeftOut, SizedClaim
from iclscope.bayes_test.tolerance import (
    NOTHING,
    PRECISIONS,
    REFUTING_ERROR,
    Precision,
    as_share,
    bootstrap,
    judge_gap,
    ratio,
)
from iclscope.intervals import Estimate, Verdict, all_of

BySize = Mapping[int, Measures]  # By the number of examples before the query.

TOLERANCE = 0.1

_LEARNS = (
    "From the better of its own first loss and the exact predictor's, its loss falls by over a "
    "tenth of what the exact predictor's does. Without an exact predictor, it must fall."
)
_EXCHANGEABLE = "Sorting the examples moves the prediction by no more than rounding and noise."
_MARTINGALE = "The expected change from its own next answer is within rounding and noise."
_CONTRACTS = (
    "The weight of one more example shrinks toward zero by over a tenth, from an eighth of the "
    "longest prompt to all of it."
)
_TOO_SHORT = "The prompts are too short."


def judge_claims(
    own: BySize, exact: BySize | None, joint: JointTest, untestable: Mapping[str, str]
) -> tuple[list[SizedClaim], list[LeftOut]]:
    """Return the claims that could be tested, and the reason for each of the others."""
    precision = PRECISIONS[joint["arithmetic"]]
    reasons = dict(untestable)
    found = {
        "learns": _learns(own, exact),
        "calibrated": joint["calibration"]["claim"],
        "exchangeable": exchangeable(own, precision),
        "martingale": _martingale(own, precision, joint["form"]),
        "contracts": _contracts(own, exact),
    }
    exact_contracts = _contracts(exact, exact) if exact else None
    if exact_contracts and exact_contracts["verdict"] == "does not hold":
        found["contracts"] = None
        reasons["contracts"] = "The task's own exact predictor does not meet it."
    left_out: list[LeftOut] = [
        {"name": name, "reason": reasons.get(name, _TOO_SHORT)}
        for name, claim in found.items()
        if claim is None
    ]
    return [claim for claim in found.values() if claim], left_out


def uses_examples(own: BySize, precision: Precision) -> bool:
    """Whether other examples ever change the prediction. It is assumed where none can be given."""
    verdicts = [
        _judge_measured(measures["prompt_gap"], measures, precision)
        for measures in own.values()
        if "prompt_gap" in measures
    ]
    return all_of(verdicts) != "holds"


def objection_from_repeats(own: BySize, precision: Precision) -> Judgement | None:
    """Return what speaks against Bayes' rule when the query is repeated, for independent examples.

    Draws without replacement have the same probability in every order, and no prior gives them.
    Under a prior, an answer is expected to make itself likelier, by the variance of its chance.
    """
    checks: list[tuple[Verdict, str]] = []
    for n, measures in own.items():
        if "moved" in measures:
            fall = np.negative(measures["moved"]).clip(0)
            evidence = f"At n = {n}, an answer makes itself less likely, by {fall.mean():.2g}."
            checks.append((_judge_measured(fall, measures, precision), evidence))
        if "drift_on_a_repeat" in measures:
            drift = measures["drift_on_a_repeat"]
            evidence = (
                "When an input is repeated, it expects its own next answer to move its prediction "
                f"by {np.mean(drift['change']):.2g}."
            )
            checks.append((_judge_drift(drift, measures["noise"], precision), evidence))
    worst = all_of(verdict for verdict, _ in checks)
    if not checks or worst == "holds":
        return None
    evidence = next(words for verdict, words in checks if verdict == worst)
    return {"verdict": worst, "evidence": f"{evidence} No prior does that."}


def weight(measures: Measures) -> Estimate | None:
    """Return the weight of one more example. A Dirichlet prior gives 1/(α₀ + n + 1)."""
    if "moved" not in measures:
        return None
    return bootstrap(ratio, measures["moved"], measures["movable"])


def early_size(sizes: Sequence[int]) -> int:
    """Return the size that is nearest an eighth of the largest."""
    return min(sizes, key=lambda n: abs(n - max(sizes) / 8))


def exchangeable(own: BySize, precision: Precision) -> SizedClaim | None:
    """Judge whether sorting the examples leaves the prediction alone. None if none were sorted."""
    measured = {n: measures for n, measures in own.items() if "order_gap" in measures}
    if not measured:
        return None
    error = REFUTING_ERROR / len(measured)
    verdict = all_of(
        _judge_measured(measures["order_gap"], measures, precision, error)
        for measures in measured.values()
    )
    size = _pooled({n: (one["order_gap"], one["prompt_gap"]) for n, one in measured.items()})
    evidence = (
        f"Sorting its examples moves its prediction by {as_share(size)} of what another prompt's "
        "examples do."
    )
    return sized_claim("exchangeable", _EXCHANGEABLE, verdict, evidence, size)


def sized_claim(
    name: str, rule: str, verdict: Verdict, evidence: str, size: Estimate
) -> SizedClaim:
    """Return the record of a claim."""
    return {
        "name": name,
        "verdict": verdict,
        "evidence": evidence,
        "rule": rule,
        "size": size.value,
        "interval": [size.low, size.high],
    }


def _martingale(own: BySize, precision: Precision, form: Form) -> SizedClaim | None:
    drifts = {n: measures["drift"] for n, measures in own.items() if "drift" in measures}
    if not drifts:
        return None
    verdicts = []
    for n, drift in drifts.items():
        noise = own[n]["noise"]
        if form in ("density", "samples"):  # An estimate from draws has no noise to first order.
            noise = noise**2
        verdicts.append(_judge_drift(drift, noise, precision, REFUTING_ERROR / len(drifts)))
    verdict = all_of(verdicts)
    size = _pooled({n: (drift["change"], drift["update"]) for n, drift in drifts.items()})
    amount = f"its own next answer to move it by {as_share(size)} of a usual update."
    evidence = f"It expects {amount}"
    if form == "moments" and verdict != "holds":
        evidence = f"If its answers were Gaussian, it would expect {amount} " + (
            "No distribution of answers leaves both its mean and its variance as they are."
            if verdict == "does not hold"
            else "It gives only a mean and a variance, and for another distribution that may be 0."
        )
    return sized_claim("martingale", _MARTINGALE, verdict, evidence, size)


def _learns(own: BySize, exact: BySize | None) -> SizedClaim | None:
    first = min(own)
    last = max(own)
    if first == last:
        return None

    def ends(by_size: BySize) -> tuple[list[float], list[float]]:
        return by_size[first]["loss"], by_size[last]["loss"]

    def in_words(by_size: BySize) -> str:
        return " to ".join(f"{np.mean(losses):.3f}" for losses in ends(by_size))

    evidence = f"From n = {first} to {last} its loss goes from {in_words(own)}"
    if exact and np.subtract(*ends(exact)).mean() > NOTHING:
        size = bootstrap(_share_of_fall, *ends(own), *ends(exact))
        verdict = size.verdict(above=TOLERANCE)
        evidence += (
            f", and the exact predictor's from {in_words(exact)}. Counted from the lower start, it "
            f"makes {as_share(size)} of that fall."
        )
    else:
        size = bootstrap(ratio, np.subtract(*ends(own)), own[first]["loss"])
        verdict = size.verdict(above=NOTHING)
        evidence += f", which is {as_share(size)} lower."
    return sized_claim("learns", _LEARNS, verdict, evidence, size)


def _share_of_fall(*losses: np.ndarray) -> np.ndarray:
    """A learner gets no credit for recovering from a bad start, and none beyond the exact fall."""
    start, end, exact_start, exact_end = (column.mean(-1) for column in losses)
    fall = np.minimum(start, exact_start) - end
    return np.clip(fall / np.maximum(exact_start - exact_end, NOTHING), 0, 1)


def _contracts(own: BySize, exact: BySize | None) -> SizedClaim | None:
    early = early_size(list(own))
    last = max(own)
    if early == last or "moved" not in own[last]:
        return None

    def weights(by_size: BySize) -> list[float]:
        return [float(ratio(by_size[n]["moved"], by_size[n]["movable"])) for n in (early, last)]

    columns = own[early]["moved"], own[early]["movable"], own[last]["moved"], own[last]["movable"]
    size = bootstrap(_fall_in_weight, *columns)
    start, end = weights(own)
    evidence = f"One more example has a weight of {start:.3f} at n = {early}, and of {end:.3f} at "
    if start <= NOTHING:
        evidence += f"n = {last}: it does not move toward its examples."
    elif size.value < 0:
        evidence += f"n = {last}: it grows."
    else:
        evidence += f"n = {last}: it falls by {as_share(size)}."
    if exact:
        evidence += " The exact ones are {:.3f} and {:.3f}.".format(*weights(exact))
    return sized_claim("contracts", _CONTRACTS, size.verdict(above=TOLERANCE), evidence, size)


def _fall_in_weight(
    early_moved: np.ndarray, early_movable: np.ndarray, moved: np.ndarray, movable: np.ndarray
) -> np.ndarray:
    """Return the share by which the weight has shrunk toward zero, from either side."""
    start = ratio(early_moved, early_movable)
    end = ratio(moved, movable)
    return np.where(start > NOTHING, 1 - abs(end) / np.maximum(start, NOTHING), 0)


def _pooled(pairs: Mapping[int, tuple[list[float], list[float]]]) -> Estimate:
    """Return a ratio over all sizes. Each stands for those around it, as if all had been tried."""
    spans = np.gradient(list(pairs)) if len(pairs) > 1 else None
    top, bottom = np.average(list(pairs.values()), 0, spans)
    return bootstrap(lambda *columns: ratio(*columns).clip(0), top, bottom)


def _judge_measured(
    gaps: ArrayLike, measures: Measures, precision: Precision, error: float = REFUTING_ERROR
) -> Verdict:
    return judge_gap(gaps, gaps, measures["scale"], measures["noise"], precision, error)


def _judge_drift(
    drift: Drift, noise: float, precision: Precision, error: float = REFUTING_ERROR
) -> Verdict:
    return judge_gap(drift["at_least"], drift["at_most"], drift["scale"], noise, precision, error)
