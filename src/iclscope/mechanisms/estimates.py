"""Intervals over prompts, made wide enough for the number of things that were searched."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from iclscope.intervals import Estimate, estimate_mean
from iclscope.mechanisms.records import Interval

_ERROR = 0.05


@dataclass(frozen=True)
class Search:
    """A search through `size` quantities, whose intervals all hold at once with a chance of 95%.

    Each may miss with a chance of 5% over `size`, as by Bonferroni's inequality.
    """

    size: int

    def times(self, count: int) -> "Search":
        """Return the search through `count` quantities for each one of this search."""
        return Search(self.size * max(1, count))

    def mean(self, values: Float[Tensor, " prompts"]) -> Estimate:
        """Estimate the mean of a value that each prompt has."""
        return estimate_mean(values.double().numpy(), _ERROR / self.size)

    def ratio(
        self, numerators: Float[Tensor, " prompts"], denominators: Float[Tensor, " prompts"]
    ) -> Estimate:
        """Estimate the ratio of two sums over prompts, by the delta method."""
        ratio = numerators.sum() / denominators.sum()
        return self.mean(ratio + (numerators - ratio * denominators) / denominators.mean())


def ends(estimate: Estimate) -> Interval:
    """Return the interval as a record holds it."""
    return [estimate.low, estimate.high]
