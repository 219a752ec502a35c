"""The constants c₁ to c₈ of Xie et al., each as tight as the mixture allows."""

import math
from dataclasses import dataclass

from iclscope.tasks.hmm.mixture import Mixture


@dataclass(frozen=True)
class Constants:
    """The bounds on a mixture's probabilities, with θ* as the prompt's concept."""

    c1: float  # The least transition into a delimiter state, under θ*.
    c2: float  # The greatest, under any other concept.
    c3: float  # The least start probability of a delimiter state, under any concept.
    c4: float  # The greatest.
    c5: float  # The least transition under θ*.
    c6: float  # Every token has a state that emits it with at least this probability under θ*.
    c7: float  # c₆ᵏ·c₅².
    c8: float  # The least start probability under θ*.

    @property
    def start_error(self) -> float:
        """ε_start = log(1/c₈)."""
        return -math.log(self.c8) if self.c8 else math.inf

    @property
    def delimiter_error(self) -> float:
        """ε_delim = 2·log(c₂/c₁) + log(c₄/c₃). Any larger c₂ is a bound too, so it is at least
        c₁ here, and ε_delim is never negative."""
        if not (self.c1 and self.c3):
            return math.inf
        return 2 * math.log(max(self.c2, self.c1) / self.c1) + math.log(self.c4 / self.c3)

    @property
    def error(self) -> float:
        """The most log-likelihood that one example loses to the prompt's format."""
        return self.start_error + self.delimiter_error


def constants(mixture: Mixture, true: int, length: int) -> Constants:
    """The constants for the prompt's concept θ* = `true`, and examples of `length` tokens."""
    own = mixture.only(true)
    into = mixture.transition[..., mixture.delimiter_states]
    starts = mixture.start[:, mixture.delimiter_states]
    others = [into[other].max().item() for other in range(mixture.concepts) if other != true]
    c5 = own.transition.min().item()
    c6 = own.emission[0].amax(0).min().item()
    return Constants(
        c1=into[true].min().item(),
        c2=max(others, default=0.0),
        c3=starts.min().item(),
        c4=starts.max().item(),
        c5=c5,
        c6=c6,
        c7=c6**length * c5**2,
        c8=own.start.min().item(),
    )
