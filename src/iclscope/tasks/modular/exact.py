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
_EARLY = 3  # Examples against which every task is tried. Two usually fix the task.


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
    mass = torch.zeros(*index.shape, p, dtype=torch.float64, device=index.device)
    if noise == 0:
        _count_fitting_tasks(mass, outputs, index, answers)
    else:
        misses = outputs[index[:, :-1]] != answers[..., None]
        misfits = F.pad(misses.cumsum(1, dtype=torch.int32), (0, 0, 1, 0))
        penalty = math.log(noise / p) - math.log(1 - noise + noise / p)
        weights = (penalty * (misfits - misfits.amin(-1, keepdim=True)).double()).exp()
        mass.scatter_add_(-1, outputs[index], weights)
    return (mass / mass.sum(-1, keepdim=True).clamp(min=1)).log()


def _count_fitting_tasks(
    counts: Float[Tensor, "batch examples p"],
    outputs: Int[Tensor, "inputs tasks"],
    index: Int[Tensor, "batch examples"],
    answers: Answers,
) -> None:
    """Add to `counts` each answer of each task that fits all the examples before it.

    `index` gives each example's row of `outputs`. Few tasks fit for long, so after the first
    examples only those that still do are followed.
    """

    def fits_so_far(given: Tensor, shown: Tensor) -> Tensor:
        return F.pad((given[:, :-1] == shown).cumprod(1), (0, 0, 1, 0), value=1)

    early = outputs[index[:, : _EARLY + 1]]
    fits = fits_so_far(early, answers[:, :_EARLY, None])
    counts[:, : _EARLY + 1].scatter_add_(-1, early, fits.double())

    prompt, task = fits[:, -1].nonzero(as_tuple=True)
    late = outputs[index[prompt, _EARLY:], task[:, None]][..., None]
    if late.shape[1] > 1:
        fits = fits_so_far(late, answers[prompt, _EARLY:, None])[:, 1:, 0]
        examples = torch.arange(_EARLY + 1, index.shape[1], device=index.device)
        votes = prompt[:, None], examples, late[:, 1:, 0]
        counts.index_put_(votes, fits.double(), accumulate=True)
