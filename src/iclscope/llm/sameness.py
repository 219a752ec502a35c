"""Whether a model is still the one that gave some stored scores.

A name on a server says little, and rounding, batching and sampling make one model's scores vary.
So a few requests are scored again, and a difference counts only if that noise cannot explain it.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NotRequired, TypedDict

import numpy as np
import torch

from iclscope.llm.interface import LanguageModel, ModelRecord, Request, Scores, drift

_BATCHING = 0.15  # Nats by which one served model may differ, as the server's batches change.
_ROUNDING = {"float32": 0.01, "float64": 0.01}  # Nats by which another machine may differ.
_HALF_ROUNDING = 0.25
_FAINT = 5  # Nats under the likeliest answer, past which a server's scores are mostly noise.
_REPEATS = 4  # Further times that the requests are sent, if the first time leaves a doubt.

# Sampled replies are another model's if so large a share of them has moved, and not by chance.
_MOVED = 0.2
_DOUBT = 0.05
_CHANCE = 1e-4
_SHUFFLES = 50_000


class StoredScores(TypedDict):
    """`Scores` as JSON holds them. Only sampled replies have `counts`."""

    log_probs: list[list[float]]
    exact: list[list[bool]]
    counts: NotRequired[list[list[int]]]


def stored_scores(scores: Scores) -> StoredScores:
    """Return what `model_difference` needs of these scores."""
    stored: StoredScores = {"log_probs": scores.log_probs.tolist(), "exact": scores.exact.tolist()}
    if scores.counts is not None:
        stored["counts"] = scores.counts.tolist()
    return stored


def model_difference(
    model: LanguageModel, then: ModelRecord, requests: Sequence[Request], stored: StoredScores
) -> str | None:
    """Say how `model` differs from the one that gave `stored`, or return None if it does not.

    Args:
        then: What that model's `describe` returned.
        stored: Its scores for `requests`. Sampled replies must have had no part in choosing them.
    """
    now = model.describe()
    if now.get("sampling") != then.get("sampling"):
        return f"it is scored {_method(now)}, and that one was scored {_method(then)}"
    if "weights" in then and "weights" in now and then["weights"] != now["weights"]:
        return "its weights differ"

    def rescore() -> Scores:
        return model.score(requests, draw=None)

    if "counts" in stored:
        how = _moved_replies(np.array(stored["counts"]), rescore)
    else:
        rounding = _ROUNDING.get(then.get("dtype", "float32"), _HALF_ROUNDING)
        how = _moved_scores(stored, rescore, rounding, served=bool(then["server"] or now["server"]))
    return how and f"on {len(requests)} stored inputs, {how}"


def _method(record: ModelRecord) -> str:
    if "sampling" not in record:
        return "by log-probabilities"
    sampling = record["sampling"]
    settings = "".join(f", {name} {value:g}" for name, value in sampling["options"].items())
    return f"by sampled replies ({sampling['replies']} a prompt{settings})"


def _moved_scores(
    stored: StoredScores, rescore: Callable[[], Scores], rounding: float, served: bool
) -> str | None:
    exact = torch.tensor(stored["exact"])
    old = Scores(torch.tensor(stored["log_probs"]), exact, exact[:0], torch.empty(0, 0))
    fresh = [rescore()]
    allowed = rounding + _BATCHING if served else rounding
    if served and _gap(old, fresh[0], served) > allowed:
        fresh += [rescore() for _ in range(_REPEATS)]
        allowed += 2 * max(_gap(first, second, served) for first, second in combinations(fresh, 2))
    gap = min(_gap(old, new, served) for new in fresh)
    return f"its scores have moved by {gap:.2f} nats" if gap > allowed else None


def _gap(first: Scores, second: Scores, served: bool) -> float:
    """How far two scorings lie apart, over the requests that both have scored."""
    both = first.scored & second.scored
    if not both.any():
        return 0.0
    one = first.log_probs[both]
    other = second.log_probs[both]
    if served:
        # A bound may be far above the likeliest answer, and would raise the floor over them all.
        likeliest = one.where(first.exact[both], one.amin(-1, keepdim=True)).amax(-1, keepdim=True)
        one = one.maximum(likeliest - _FAINT)
        other = other.maximum(likeliest - _FAINT)
    lesser = one.minimum(other)  # An upper bound agrees with whatever lies under it.
    return drift(one.where(first.exact[both], lesser), other.where(second.exact[both], lesser))


def _moved_replies(old: np.ndarray, rescore: Callable[[], Scores]) -> str | None:
    def counts() -> np.ndarray:
        found = rescore().counts
        assert found is not None
        return found.numpy()

    new = counts()
    if _permutation_test(old, new)[1] > _DOUBT:
        return None
    new = new + sum(counts() for _ in range(_REPEATS))
    moved, p_value = _permutation_test(old, new)
    if moved > _MOVED and p_value < _CHANCE:
        return f"{moved:.0%} of its replies have changed"
    return None


def _permutation_test(old: np.ndarray, new: np.ndarray) -> tuple[float, float]:
    """Return the mean total variation between two samples of each request's outcomes, and the
    share of the ways to deal out the same replies that give as much."""
    generator = np.random.default_rng(0)
    distances = []
    for before, after in zip(old, new, strict=True):
        if not (before.any() and after.any()):
            continue
        pooled = before + after
        dealt = generator.multivariate_hypergeometric(pooled, before.sum(), _SHUFFLES)
        dealt[0] = before
        gaps = dealt / before.sum() - (pooled - dealt) / after.sum()
        distances.append(np.abs(gaps).sum(-1) / 2)
    if not distances:
        return 0.0, 1.0
    means = np.mean(distances, axis=0)
    return float(means[0]), float(np.mean(means >= means[0] - 1e-9))
