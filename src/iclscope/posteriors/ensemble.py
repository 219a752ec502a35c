"""A posterior whose samples are separately trained models (Lakshminarayanan et al. 2017)."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from iclscope.posteriors.calls import Forward, call, evaluating, logits_of, moments_of
from iclscope.uncertainty import Uncertainty, Variance, decompose, decompose_variance


class Ensemble:
    """Equal weight on each of `models`, trained on the same task from different seeds.

    EU is their disagreement, and is at most the log of their number. Unlike a posterior on the
    last layer, it sees that the features could have been learned differently.

    Args:
        models: Two or more modules with outputs of one shape, on one device.
        forward: `forward(model, batch)` runs a member, as for `LastLayerLaplace`.
    """

    def __init__(self, models: Iterable[nn.Module], *, forward: Forward | None = None) -> None:
        listed = not isinstance(models, nn.Module) or isinstance(models, nn.ModuleList)
        self._models, self._forward = list(models) if listed else [], forward or call
        if len(set(self._models)) < max(2, len(self._models)):
            raise ValueError(
                "An ensemble needs two or more different models. Pass a list of them, each "
                "trained from a seed of its own."
            )

    def predict(self, x: Any) -> Uncertainty:
        """`decompose` over the members."""
        return decompose(map(logits_of, self._outputs(x)))

    def predict_variance(self, x: Any, *, noise_variance: float | None = None) -> Variance:
        """For real-valued outputs. Without `noise_variance`, each gives a (mean, variance) pair."""
        return decompose_variance(moments_of(out, noise_variance) for out in self._outputs(x))

    def _outputs(self, x: Any) -> Iterator[Any]:
        for model in self._models:
            with evaluating(model):
                output = self._forward(model, x)
            yield output
