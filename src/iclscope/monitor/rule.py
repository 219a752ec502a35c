"""The phase that `Monitor` names. `reproduce monitors` sets these thresholds, and scores them.

It uses no EU. Doubt and the shift of the features tell memorising from generalising where
last-layer EU does not: in regression, and in classic grokking.
"""

import math
from typing import NamedTuple

from iclscope.evaluation.phases import Phase


class Thresholds(NamedTuple):
    """Doubt counts as a share of its highest, since a model can be sure before it has learned."""

    unsure: float  # Doubt on seen prompts above this: nothing is learned yet.
    gap: float  # Held-out prompts leave this much more doubt than seen ones: it is memorising.
    shift: float  # Or their features lie this much further from the training features.
    sure: float  # Doubt on held-out prompts up to this: the model answers them too.
    clear: float = 1.0  # And the gap and the shift must then be within this share of their bounds.


CLASSES = Thresholds(unsure=0.824, gap=0.103, shift=0.097, sure=0.638, clear=0.75)
NUMBERS = Thresholds(unsure=0.865, gap=math.inf, shift=0.007, sure=0.592)
# A regressor with no variance of its own has one noise level for all prompts. It then looks the
# same whether it has fitted the signal or the noise, so it is never called generalising.
BARE_NUMBERS = NUMBERS._replace(sure=-math.inf)


def thresholds_for(likelihood: str, own_variance: bool) -> Thresholds:
    if likelihood != "gaussian":
        return CLASSES
    return NUMBERS if own_variance else BARE_NUMBERS


def name_phase(
    seen: float, held_out: float, highest: float, shift: float, bounds: Thresholds
) -> Phase:
    """From the doubt on each split, and the most on seen prompts so far, this reading included."""
    if seen >= bounds.unsure * highest:
        return "untrained"
    apart = max((held_out - seen) / (bounds.gap * highest), shift / bounds.shift)
    if apart > 1:
        return "memorising"
    answers = held_out <= bounds.sure * highest
    return "generalising" if answers and apart <= bounds.clear else "learning"
