"""Which Bayesian a learner is nearest, among a task's exact predictors or Dirichlet priors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from iclscope.diagnostics.claims import Terms, Trial
from iclscope.evaluation.rollouts import predict, roll_out
from iclscope.likelihoods import CATEGORICAL, likelihood_of

STRENGTHS = (1e-3, 1e5)


def place(trial: Trial, own: Mapping[int, Terms]) -> dict[str, Any] | None:
    """The mixture of the exact predictors that is nearest the learner, and what is left over.

    Nearness is KL(learner ‖ mixture), or for real numbers the squared gap of the means. `alone`
    has it for each predictor by itself.
    """
    task, likelihood = trial.task, likelihood_of(trial.task.layout)
    if not (names := list(task.exact)):
        return None

    def point(outputs: Tensor) -> Tensor:
        return likelihood.point(likelihood.draw(outputs))

    learner = point(_outputs(own))
    each = (torch.cat([predict(task.exact[name], trial.tokens(n)) for n in own]) for name in names)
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


def implied_prior(trial: Trial, own: Mapping[int, Terms]) -> dict[str, Any]:
    """For an urn: `mean` is the prediction from no draws, and `strength` the α₀ of the Dirichlet
    predictor with that mean that is nearest in KL. `remainder` is that KL."""
    learner, mean = _outputs(own), torch.tensor(own[0]["outputs"][0]).double().softmax(0)
    draws = (trial.task.examples(trial.tokens(n))[1] for n in own)
    counts = torch.cat([F.one_hot(part, len(mean)).sum(1) for part in draws])

    def apart(log_strength: float) -> float:
        dirichlet = (counts + math.exp(log_strength) * mean).clamp(min=1e-300).log()
        return CATEGORICAL.divergence(learner, dirichlet).mean().item()

    best = minimize_scalar(apart, bounds=tuple(map(math.log, STRENGTHS)))
    return {"mean": mean.tolist(), "strength": math.exp(best.x), "remainder": float(best.fun)}


def frequencies(
    learner: Any, trial: Trial, length: int, rollouts: int, seed: int
) -> Float[Tensor, "rollouts classes"]:
    """Of each class, in draws that the learner makes from an empty prompt: samples of its prior."""
    task = trial.task
    ((tokens, _),) = roll_out(learner, task, trial.tokens(0)[:1], length, rollouts, seed)
    return F.one_hot(task.examples(tokens)[1], task.layout.classes).double().mean(1)


def _outputs(own: Mapping[int, Terms]) -> Tensor:
    return torch.tensor([row for terms in own.values() for row in terms["outputs"]]).double()
