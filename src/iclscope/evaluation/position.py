"""Where a model stands between the memorising and the generalising predictor."""

from jaxtyping import Float
from torch import Tensor

_APART = 1e-6  # Predictors nearer than this, in mean squared distance, agree.


def memorisation(
    model: Float[Tensor, "queries outputs"],
    memorising: Float[Tensor, "queries outputs"],
    generalising: Float[Tensor, "queries outputs"],
) -> float | None:
    """½(1 + clip((d(f, g) − d(f, m)) / d(g, m), −1, 1)), from Wurgaft et al. 2025.

    It is 1 at m and 0 at g, and None where they agree. d is the mean squared distance between
    predictions, so this is how far along the line from g to m the model's projection lies, and an
    error that is square to that line does not move it.
    """

    def distance(a: Tensor, b: Tensor) -> float:
        return (a.double() - b.double()).square().sum(-1).mean().item()

    apart = distance(generalising, memorising)
    if not apart > _APART:  # With no queries it is NaN.
        return None
    lean = (distance(model, generalising) - distance(model, memorising)) / apart
    return (1 + min(1.0, max(-1.0, lean))) / 2
