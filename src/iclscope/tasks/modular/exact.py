"""The Bayesian predictor for a uniform prior on a set of modular tasks."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.prompts import Tokens
from iclscope.tasks.modular.layouts import Answers, Codec, Inputs

_BLOCK = 2**21  # Prompt × example × task entries held at once.


@dataclass(frozen=True)
class ExactPredictor:
    """Over the seen tasks this is the memorising predictor; over all p², the generalising one."""

    codec: Codec
    tasks: Int[Tensor, " tasks"]
    noise: float

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch examples p"]:
        tasks = self.tasks.to(tokens.device)
        rows = max(1, _BLOCK // (tokens.shape[1] * len(tasks)))
        return torch.cat(
            [
                predictive(*self.codec.decode(block), tasks, self.codec.p, self.noise)
                for block in tokens.split(rows)
            ]
        )

    def with_label_noise(self, tokens: Tokens) -> Float[Tensor, "batch examples p"]:
        """Log-probabilities of each example's answer as it is written, which may be noise."""
        return ((1 - self.noise) * self(tokens).exp() + self.noise / self.codec.p).log()


def predictive(
    inputs: Inputs, answers: Answers, tasks: Int[Tensor, " tasks"], p: int, noise: float
) -> Float[Tensor, "batch examples p"]:
    """Log-probabilities of each example's clean answer, given the examples before it.

    An example's likelihood under a task is (1 − q)·[it fits] + q/p, with q the label noise. So
    the posterior depends on the number of misfits alone. Where no task fits a noiseless context
    the prediction is undefined, and every class gets -inf.
    """
    distinct, index = (inputs[..., 0] * p + inputs[..., 1]).unique(return_inverse=True)
    x, y = distinct[:, None] // p, distinct[:, None] % p
    outputs = (x * (tasks // p) + y * (tasks % p)) % p  # Remainders are slow, so once an input.
    misses = outputs.short()[index[:, :-1]] != answers.short()[..., None]
    misfits = F.pad(misses.cumsum(1, dtype=torch.int32), (0, 0, 1, 0))
    mass = torch.zeros(*index.shape, p, dtype=torch.float64, device=index.device)
    if noise == 0:  # Few tasks fit for long, so only those are counted.
        prompt, example, task = (misfits == 0).nonzero(as_tuple=True)
        votes = prompt, example, outputs[index[prompt, example], task]
        mass.index_put_(votes, mass.new_ones(()), accumulate=True)
    else:
        penalty = math.log(noise / p) - math.log(1 - noise + noise / p)
        weights = (penalty * (misfits - misfits.amin(-1, keepdim=True)).double()).exp()
        mass.scatter_add_(-1, outputs[index], weights)
    return (mass / mass.sum(-1, keepdim=True).clamp(min=1)).log()
