"""Four things that a Bayesian does, measured from a learner's predictions alone.

D is a prompt of n examples, p(· | D) the prediction for its query, and y one more answer. Two
predictions are apart by their total variation, or for real numbers by the gap of their means. Each
claim is a ratio of two means over prompts, with a bootstrap interval.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.evaluation.rollouts import Outputs, predict, predict_each
from iclscope.intervals import Verdict, judge
from iclscope.likelihoods import likelihood_of
from iclscope.seeds import stream
from iclscope.tasks.base import Task

TOLERANCE = 0.1
LEAST = math.log(1e-12)  # A probability of zero counts as this, to keep a mean loss finite.
NAMES = ("learns", "exchangeable", "martingale", "contracts")
RULES = {
    "learns": "The fall in loss from the fewest examples to the most, as a share of the exact "
    "predictor's, is above a tenth. Without an exact predictor, the loss must fall.",
    "exchangeable": "The gap between two orders of a prompt is under a tenth of that between two "
    "prompts.",
    "martingale": "The expected change from its own next answer is under a tenth of the mean size "
    "of one update.",
    "contracts": "The weight of one more example shrinks toward zero by over a tenth, from an "
    "eighth of the longest prompt to all of it.",
}

Terms = Mapping[str, Any]  # For one number of examples: a value, or a prediction, for each prompt.

_OUTCOMES = 32  # The most classes that an expectation sums over. They are the likeliest.
_NODES = 5  # Of the Gauss-Hermite rule for an expectation over a real answer.
_NEVER = -1e30  # In place of a log-probability of −∞, which JSON lacks.
_RESAMPLES = 2000
_NOTHING = 1e-5  # A denominator below this is rounding.


class Trial:
    """Held-out prompts, and what is measured on their last n examples. The query stays the same."""

    def __init__(self, task: Task, prompts: int, seed: int, fewest: int = 0) -> None:
        self.task, self._seed, self._likelihood = task, seed, likelihood_of(task.layout)
        self._whole = task.sample(task.description.held_out, prompts, seed=seed)
        self._inputs, self._answers = task.examples(self._whole.tokens)
        longest = self._answers.shape[1] - 1 - task.walks
        sizes = {0, longest, *(2**power for power in range(longest.bit_length()))}
        self.sizes = sorted(n for n in sizes if n >= max(fewest, task.fewest))
        self.early = min(self.sizes, key=lambda n: abs(n - longest / 8))
        # The exact prediction from the whole prompt stands in for the answer, and has less noise.
        known = task.bayesian == "generalising" and task.uncertainty(self._whole.tokens[:1])
        is_known = isinstance(known, Tensor)
        self._expected = (
            predict(task.exact["generalising"], self._whole.tokens) if is_known else None
        )

    def tokens(self, n: int) -> Tensor:
        return self.task.write(*self._last(n))

    def measure(self, learner: Any, n: int) -> dict[str, Any]:
        """In plain lists."""
        task, (inputs, answers) = self.task, self._last(n)
        generator, now = stream(self._seed, "trial", n), predict(learner, self.tokens(n))
        found, mean = {"outputs": now, "loss": self._loss(now)}, self._mean(now)
        if n > 1 and "exchangeable" not in task.untestable:
            reordered = predict(learner, task.write(*task.reorder(inputs, answers, generator)))
            found["order_gap"] = self._apart(mean, self._mean(reordered))
            found["prompt_gap"] = self._apart(mean, self._after_others(learner, n, mean))
        again = None
        if "contracts" not in task.untestable:
            values, chances = self._outcomes(now)
            again = self._after(learner, n, inputs[:, -1], values)
            found["moved"], found["movable"] = self._weight(mean, values, chances, again, answers)
        if "martingale" not in task.untestable:
            if inputs[0, 0].numel() or again is None:
                fresh = task.fresh_inputs(len(now), 1, generator)
                asked = task.write(torch.cat([inputs[:, :-1], fresh], 1), answers)
                values, chances = self._outcomes(predict(learner, asked))
                again = self._after(learner, n, fresh[:, 0], values)
            found["drift"] = self._apart(mean, (chances[..., None] * again).sum(1))
            found["update"] = (chances * self._apart(mean[:, None], again)).sum(1)
        return {name: values.clamp(min=_NEVER).tolist() for name, values in found.items()}

    def _last(self, n: int) -> tuple[Tensor, Tensor]:
        start = self._answers.shape[1] - n
        return self._inputs[:, start:], self._answers[:, start:]

    def _point(self, outputs: Outputs) -> Tensor:
        return self._likelihood.point(self._likelihood.draw(outputs))

    def _mean(self, outputs: Tensor) -> Tensor:
        return self._likelihood.mean(self._point(outputs))

    def _apart(self, first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs().sum(-1) / (1 if self._likelihood.real else 2)

    def _loss(self, outputs: Outputs) -> Float[Tensor, " prompts"]:
        likelihood, point = self._likelihood, self._point(outputs)
        point = point if likelihood.real else point.log_softmax(-1).clamp(min=LEAST)
        if self._expected is None:
            return likelihood.loss(point, self._whole.targets[:, -1])
        spread = likelihood.spread(likelihood.draw(self._expected))
        return likelihood.divergence(self._point(self._expected), point) + spread

    def _after_others(self, learner: Any, n: int, mean: Tensor) -> Tensor:
        """Each query after another prompt's examples. A walk is paired with one that ends alike."""
        inputs, answers = self._last(n)
        order = answers[:, -1].argsort(stable=True) if self.task.walks else torch.arange(len(mean))
        other = order.roll(1)[order.argsort()]
        if not inputs[0, 0].numel():
            return mean[other]
        mixed = torch.cat([inputs[other, :-1], inputs[:, -1:]], 1)
        return self._mean(predict(learner, self.task.write(mixed, answers[other])))

    def _outcomes(self, outputs: Outputs) -> tuple[Tensor, Float[Tensor, "prompts k"]]:
        """Answers that the learner might draw, and their chances."""
        if self._likelihood.real:
            nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_NODES))
            values = outputs[:, :1] + (outputs[:, 1:] / 2).exp().clamp(min=1e-2) * nodes
            return values, (weights / weights.sum()).expand_as(values)
        logits, classes = outputs.topk(min(_OUTCOMES, outputs.shape[-1]))
        return classes, logits.softmax(-1)

    def _after(
        self, learner: Any, n: int, new: Tensor, values: Tensor
    ) -> Float[Tensor, "prompts k outputs"]:
        """The mean prediction once the input `new` has each of `values` as its answer.

        A walk is then put back in its last state. That adds nothing to that state's own row.
        """
        (inputs, answers), back = self._last(n), int(self.task.walks)
        longer = torch.cat([inputs[:, :-1], *[new[:, None]] * (1 + back), inputs[:, -1:]], 1)
        variants = [
            self.task.write(longer, torch.cat([answers, y.to(answers), answers[:, n - back :]], 1))
            for y in values.split(1, 1)
        ]
        return self._mean(predict_each(learner, torch.stack(variants, 1)))

    def _weight(
        self, mean: Tensor, values: Tensor, chances: Tensor, again: Tensor, answers: Tensor
    ) -> tuple[Tensor, Tensor]:
        """How far the prediction moves toward y when the query is seen with y, and how far it
        could. For classes that is p(y | D, y) − p(y | D) against 1 − p(y | D)."""
        if self._likelihood.real:
            gaps = values - mean
            return (chances * gaps * (again[..., 0] - mean)).sum(1), (chances * gaps**2).sum(1)
        if self.task.walks:  # Staying, and then being put back, would count twice.
            chances = chances * (values != answers[:, -1:])
        before, after = mean.gather(1, values), again.gather(2, values[..., None])[..., 0]
        return (chances * (after - before)).sum(1), (chances * (1 - before)).sum(1)


@dataclass(frozen=True)
class Size:
    """A claim's measure, with its 95% interval over prompts."""

    value: float
    low: float
    high: float
    verdict: Verdict

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def claims(
    trial: Trial, own: Mapping[int, Terms], exact: Mapping[int, Terms] | None
) -> tuple[list[dict[str, Any]], list[dict[str, str]]]:
    """The claims that the task supports, and the reason for each of the others."""
    found, left_out = [], dict(trial.task.untestable)
    for name in (name for name in NAMES if name not in left_out):
        if (size := _size(name, trial, own, exact)) is None:
            left_out[name] = "The prompts are too short."
            continue
        par = _size(name, trial, exact, exact) if exact and name != "learns" else None
        if par and par.verdict == "does not hold":
            left_out[name] = (
                f"The task's own exact predictor does not meet it. Its measure is {par}, and the "
                f"learner's {size}."
            )
            continue
        found.append(
            {
                "name": name,
                "verdict": size.verdict,
                "evidence": _evidence(name, size, trial, own, exact),
                "rule": RULES[name],
                "size": size.value,
                "interval": [size.low, size.high],
            }
        )
    return found, [{"name": name, "reason": left_out[name]} for name in NAMES if name in left_out]


def weight(terms: Terms) -> float | None:
    """Of one more example. A Dirichlet prior gives 1/(α₀ + n + 1)."""
    return float(_ratio(terms["moved"], terms["movable"])) if "moved" in terms else None


def _size(
    name: str, trial: Trial, own: Mapping[int, Terms], exact: Mapping[int, Terms] | None
) -> Size | None:
    first, last = trial.sizes[0], trial.sizes[-1]

    def fall(terms: Mapping[int, Terms]) -> np.ndarray:
        return np.subtract(terms[first]["loss"], terms[last]["loss"])

    if first == last:
        return None
    if name == "learns":
        whole = fall(exact) if exact and fall(exact).mean() > _NOTHING else None
        columns = fall(own), own[first]["loss"] if whole is None else whole
        return _estimated(_ratio, columns, above=_NOTHING if whole is None else TOLERANCE)
    if name == "contracts":

        def drop(*terms: np.ndarray) -> np.ndarray:
            early, late = _ratio(*terms[:2]), _ratio(*terms[2:])
            return np.where(early > _NOTHING, 1 - abs(late) / np.maximum(early, _NOTHING), 0)

        ends = (own[n][key] for n in (trial.early, last) for key in ("moved", "movable"))
        return _estimated(drop, ends, above=TOLERANCE)
    keys = ("order_gap", "prompt_gap") if name == "exchangeable" else ("drift", "update")
    if not (sizes := [n for n in own if keys[0] in own[n]]):
        return None
    # Each size stands for the lengths around it, as if every length up to the longest were tried.
    spans = np.gradient(sizes) if len(sizes) > 1 else None
    pooled = (np.average([own[n][key] for n in sizes], 0, spans) for key in keys)
    return _estimated(_ratio, pooled, below=TOLERANCE)


def _ratio(top: Any, bottom: Any) -> np.ndarray:
    return np.mean(top, -1) / np.maximum(np.mean(bottom, -1), _NOTHING)


def _estimated(
    statistic: Callable[..., np.ndarray],
    columns: Iterable[Any],
    above: float = -math.inf,
    below: float = math.inf,
) -> Size:
    table = np.array(list(columns))
    again = np.random.default_rng(0).integers(table.shape[1], size=(_RESAMPLES, table.shape[1]))
    low, high = map(float, np.quantile(statistic(*table[:, again]), [0.025, 0.975]))
    verdict = judge((low - above, high - above), (below - high, below - low))
    return Size(float(statistic(*table)), low, high, verdict)


def _evidence(
    name: str, size: Size, trial: Trial, own: Mapping[int, Terms], exact: Mapping[int, Terms] | None
) -> str:
    first, early, last = trial.sizes[0], trial.early, trial.sizes[-1]
    if name == "exchangeable":
        return f"Two orders of a prompt differ by {size} of what two prompts do."
    if name == "martingale":
        return f"It expects its own next answer to move it by {size} of a usual update."
    if name == "contracts":
        start, end = (weight(own[n]) or 0 for n in (early, last))
        fall = (
            f"its size falls by {size}"
            if start > _NOTHING
            else "it does not move toward its examples"
        )
        words = (
            f"One more example has a weight of {start:.3f} at n = {early}, and of {end:.3f} at "
            f"n = {last}: {fall}."
        )
        if exact:
            words += (
                f" The exact ones are {weight(exact[early]):.3f} and {weight(exact[last]):.3f}."
            )
        return words

    def losses(terms: Mapping[int, Terms]) -> str:
        return " to ".join(f"{np.mean(terms[n]['loss']):.3f}" for n in (first, last))

    words = f"From n = {first} to {last} its loss goes from {losses(own)}"
    if exact and np.mean(exact[first]["loss"]) > np.mean(exact[last]["loss"]) + _NOTHING:
        return f"{words}, which is {size} of the exact predictor's fall from {losses(exact)}."
    return f"{words}, a fall of {size}."
