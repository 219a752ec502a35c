"""Which Bayesian a learner is nearest, among a task's exact predictors and Dirichlet priors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from iclscope.bayes_test.forecasts import divergence, sensitivity
from iclscope.bayes_test.measures import Terms
from iclscope.bayes_test.orders import Examples
from iclscope.bayes_test.readings import Reading
from iclscope.bayes_test.records import Distance, ImpliedPrior, Place
from iclscope.bayes_test.tolerance import NOISE_EXPLAINS, Precision, mean_of, rounded
from iclscope.bayes_test.trial import ExampleTrial, Trial
from iclscope.evaluation.rollouts import roll_out
from iclscope.likelihoods import CATEGORICAL, likelihood_of
from iclscope.prompts import Tokens
from iclscope.tasks.dirichlet import UrnTask
from iclscope.uncertainty import entropy

FITTED = "dirichlet"  # The name of the candidate that is fitted to the learner.
NEAR = 0.1  # Of what a Bayesian gains from its examples.

_STRENGTHS = (1e-3, 1e5)
_SHOWN_MEANS = 4


@dataclass(frozen=True)
class Candidate:
    """A Bayesian that a learner might be. `prior` follows the word "Bayesian" in a sentence."""

    name: str
    prior: str
    predictor: Any


def candidates(trial: Trial, implied: ImpliedPrior | None) -> list[Candidate]:
    found = [
        Candidate(name, prior, trial.references[name])
        for name, prior in trial.task.priors.items()
        if name in trial.references
    ]
    if implied:
        words = f"under a Dirichlet prior of strength {rounded(implied['strength'])}"
        if len(implied["mean"]) <= _SHOWN_MEANS:
            words += f" and mean ({', '.join(f'{share:.2f}' for share in implied['mean'])})"
        alpha = implied["strength"] * torch.tensor(implied["mean"], dtype=torch.float64)
        found.append(Candidate(FITTED, words, lambda tokens: _dirichlet(alpha, tokens)))
    return found


def distance(
    trial: Trial,
    candidate: Candidate,
    readings: Sequence[tuple[Examples | None, Reading]],
    noise: float,
    precision: Precision,
) -> Distance:
    """`readings` are the learner's of each order, and the first is of the prompts as drawn.

    `noise` is the KL between two of its own answers to one question.
    """
    drawn, exact = readings[0][1], trial.read(candidate.predictor)
    kl = divergence(exact.outputs, drawn.outputs, trial.real).mean(1)
    worst = kl.mean().item()
    for examples, reading in readings[1:]:
        assert isinstance(trial, ExampleTrial)
        theirs = trial.read(candidate.predictor, examples).outputs
        worst = max(worst, divergence(theirs, reading.outputs, trial.real).mean().item())
    entropies = exact.outputs[..., 1] / 2 if trial.real else entropy(exact.outputs)
    gain = abs(entropies[:, 0].mean() - entropies.mean()).item()
    errors = precision.expected * sensitivity(drawn.outputs, trial.real)
    equal = kl.mean().item() <= errors.square().mean().item() + NOISE_EXPLAINS * noise
    return {
        "name": candidate.name,
        "prior": candidate.prior,
        "kl": mean_of(kl),
        "worst": worst,
        "gain": gain,
        "equal": equal,
        "near": equal or worst <= NEAR * gain,
    }


def place(trial: Trial, own: Mapping[int, Terms]) -> Place | None:
    """The mixture of the exact predictors that is nearest the learner, and what is left over.

    Nearness is KL(learner ‖ mixture), or for real numbers the squared gap of the means. `alone`
    has it for each predictor by itself.
    """
    likelihood = likelihood_of(trial.task.layout)
    if not (names := list(trial.references)):
        return None

    def point(outputs: Tensor) -> Tensor:
        return likelihood.point(likelihood.draw(outputs))

    learner = point(_outputs(own))
    each = (
        torch.cat([trial.predict(exact, n) for n in own]) for exact in trial.references.values()
    )
    means = torch.stack([likelihood.mean(point(outputs)) for outputs in each], -1)

    def apart(weights: np.ndarray) -> float:
        mixed = means @ torch.from_numpy(weights.clip(0))
        mixed = mixed[:, 0] if likelihood.real else mixed.clamp(min=1e-12).log()
        return likelihood.divergence(learner, mixed).mean().item()

    alone = [apart(corner) for corner in np.eye(len(names))]
    even, scale = np.full(len(names), 1 / len(names)), max(*alone, 1e-12)
    whole = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    best = minimize(
        lambda weights: apart(weights) / scale,
        even,
        bounds=[(0, 1)] * len(names),
        constraints=whole,
        tol=1e-10,
    ).x.clip(0)
    return {
        "weights": dict(zip(names, (best / best.sum()).tolist(), strict=True)),
        "remainder": apart(best / best.sum()),
        "alone": dict(zip(names, alone, strict=True)),
    }


def implied_prior(trial: Trial, own: Mapping[int, Terms]) -> ImpliedPrior | None:
    """For an urn: `mean` is the prediction from no draws, and `strength` the α₀ of the Dirichlet
    predictor with that mean that is nearest in KL. `remainder` is that KL."""
    task = trial.task
    if not isinstance(task, UrnTask) or task.walks:
        return None
    learner = _outputs(own)
    mean = torch.tensor(own[0]["outputs"], dtype=torch.float64).exp().mean(0)
    draws = (task.examples(trial.tokens(n))[1] for n in own)
    counts = torch.cat([F.one_hot(part, len(mean)).sum(1) for part in draws])

    def apart(log_strength: float) -> float:
        dirichlet = (counts + math.exp(log_strength) * mean).clamp(min=1e-300).log()
        return CATEGORICAL.divergence(learner, dirichlet).mean().item()

    best = minimize_scalar(apart, bounds=tuple(map(math.log, _STRENGTHS)))
    return {
        "mean": mean.tolist(),
        "strength": math.exp(best.x),
        "remainder": float(best.fun),
        "alpha": task.config.alpha,
    }


def frequencies(learner: Any, trial: Trial, length: int, rollouts: int) -> list[list[float]]:
    """Each class's share of draws that the learner makes from an empty prompt: its prior."""
    task, empty = trial.task, trial.tokens(0)[:1]
    ((tokens, _),) = roll_out(learner, task, empty, length, rollouts, trial.seed)
    return F.one_hot(task.examples(tokens)[1], task.layout.classes).double().mean(1).tolist()


def _dirichlet(alpha: Tensor, tokens: Tokens) -> Float[Tensor, "batch length classes"]:
    counts = F.one_hot(tokens[..., 0], len(alpha) + 1)[..., :-1].cumsum(1)
    return F.normalize(counts + alpha, 1, -1).log()


def _outputs(own: Mapping[int, Terms]) -> Tensor:
    rows = [row for terms in own.values() for row in terms["outputs"]]
    return torch.tensor(rows, dtype=torch.float64)
