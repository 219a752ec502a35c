"""The verdicts in words: a headline of two sentences, the finding behind it, and the notes."""

from collections.abc import Sequence

from iclscope.bayes_test.records import BayesianJudgement, Naming, Nearest, SplitResult
from iclscope.bayes_test.tolerance import as_number, rounded
from iclscope.bayes_test.verdicts import fails_joint_test
from iclscope.intervals import Estimate, StoredEstimate

_LOW_MASS = 0.5


def headline(name: str, bayesian: BayesianJudgement, splits: Sequence[SplitResult]) -> str:
    """Return a sentence on Bayes' rule, and one on the prior for the first split."""
    return f"{name} {_on_the_rule(bayesian, splits)}. {_on_the_prior(splits)}."


def support(bayesian: BayesianJudgement) -> str:
    """Return the evidence for the first sentence, and the distance from the nearest Bayesian."""
    nearest = bayesian["nearest"]
    if nearest is None or nearest["equal"] or bayesian["trivial"]:
        return bayesian["evidence"]
    where = " and ".join(nearest["tasks"])
    if len(nearest["tasks"]) > 1:
        where = f"the farther of {where}"
    return (
        f"{bayesian['evidence']} Of the Bayesians that were tried, it is most like the one "
        f"{nearest['prior']}, at a KL of {as_number(nearest['distance'])} nats a prediction on "
        f"{where}."
    )


def notes(split: SplitResult, rolled_out: bool, names: Naming | None) -> list[str]:
    """Return what must be read before the finding is quoted."""
    verdicts = {claim["name"]: claim["verdict"] for claim in split["claims"]}
    found = []
    if not split["uses_examples"]:
        found.append(
            "A constant is exchangeable and a martingale, so those claims mean nothing unless "
            "learns holds."
        )
    unsettled = [name for name in ("learns", "calibrated") if verdicts.get(name) == "inconclusive"]
    if unsettled:
        found.append(f"More prompts may settle {' and '.join(unsettled)}.")
    if rolled_out and "holds" not in (verdicts.get("martingale"), split["bayesian"]["verdict"]):
        is_refuted = verdicts.get("martingale") == "does not hold"
        found.append(
            "The uncertainty about the task assumes a martingale, which this learner "
            + ("is not." if is_refuted else "is not shown to be.")
        )
    if names and names["mass"] < _LOW_MASS:
        found.append(
            f"The names get only {names['mass']:.0%} of the probability, so the model would rather "
            "write something else. Try another template, separator or names."
        )
    if names and names["bounded"]:
        found.append(
            f"In {names['bounded']:.0%} of the replies the server did not list every name, and an "
            "upper bound stood in for the missing ones. The joint test leaves those replies out."
        )
    return found


def _on_the_rule(bayesian: BayesianJudgement, splits: Sequence[SplitResult]) -> str:
    verdict = bayesian["verdict"]
    nearest = bayesian["nearest"]
    if bayesian["trivial"]:
        if verdict == "holds":
            return "ignores its examples, so it is coherent only trivially"
        if verdict == "does not hold":
            return "ignores its examples, and is not Bayesian"
        return "ignores its examples"
    if verdict == "holds":
        prior = nearest["prior"] if nearest and nearest["equal"] else "under a prior of its own"
        return f"is Bayesian {prior}"
    holding = [split["tasks"] for split in splits if split["bayesian"]["verdict"] == "holds"]
    if holding:
        other = "breaks it" if verdict == "does not hold" else "cannot be tested"
        rest = [split["tasks"] for split in splits if split["tasks"] not in holding]
        return f"follows Bayes' rule on {holding[0]}, but {other} on {rest[0]}"
    if nearest and nearest["near"]:
        near = _near(nearest, splits)
        if verdict == "does not hold":
            return f"is {near}, but not exactly Bayesian"
        return f"is {near}, but cannot be shown to follow the rule"
    if verdict == "inconclusive":
        return "cannot be shown to follow Bayes' rule, or to break it"
    gap = bayesian["gap"]
    if gap and any(fails_joint_test(split["joint"]) for split in splits):
        return f"is not Bayesian: order moves a prompt's log-probability by {_nats(gap)}"
    refuted = next(split for split in splits if split["bayesian"]["verdict"] == verdict)
    failed = {claim["name"] for claim in refuted["claims"] if claim["verdict"] == verdict}
    if "exchangeable" in failed:
        return "is not Bayesian: the order of its examples matters"
    return "is not Bayesian: it expects its own answers to change its mind"


def _near(nearest: Nearest, splits: Sequence[SplitResult]) -> str:
    where = f" on {nearest['tasks'][0]}" if len(nearest["tasks"]) < len(splits) else ""
    within = f"within {_nats(nearest['distance'])} a prediction{where}"
    return f"near Bayes {nearest['prior']} ({within})"


def _on_the_prior(splits: Sequence[SplitResult]) -> str:
    first, *others = splits
    verdict = first["suited"]["verdict"]
    tasks = first["tasks"]
    if verdict == "holds":
        return f"On {tasks} it learns, and is calibrated"
    verdicts = {claim["name"]: claim["verdict"] for claim in first["claims"]}
    learns = verdicts.get("learns", "inconclusive")
    calibrated = verdicts["calibrated"]
    if learns == "does not hold":
        words = "learns little or nothing"
    elif learns == "inconclusive":
        words = "is not shown to learn"
        words += ", and is not calibrated" if calibrated == "does not hold" else ""
    elif calibrated == "does not hold":
        words = "learns, but is not calibrated"
    else:
        words = "learns, but is not shown to be calibrated"
    suiting = [other["tasks"] for other in others if other["suited"]["verdict"] == "holds"]
    if suiting:
        return f"It suits {suiting[0]}, but on {tasks} it {words}"
    if verdict == "does not hold":
        return f"It does not suit {tasks}: it {words}"
    return f"On {tasks} it {words}"


def _nats(stored: StoredEstimate) -> str:
    return f"{rounded(Estimate.of(stored).value)} nats"
