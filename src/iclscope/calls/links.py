"""What a model does to its head's result z before it returns it, found by trying values of z.

The logits are `cap·tanh(scale·z/cap) + offset`. That covers a temperature, a soft cap, a late bias,
masked classes and a regressor's units. The model may then turn them into probabilities.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

Ending = Literal["logits", "log_softmax", "softmax", "sigmoid"]
Row = Float[Tensor, " outputs"]

_FAR = 2.0**20  # Beyond any cap.


@dataclass(frozen=True)
class Link:
    """`scale` and `offset` have an entry for each of the head's first outputs that the model keeps.

    Calling it gives logits, whatever the model's `ending`.
    """

    scale: Row
    offset: Row
    cap: float | None = None
    ending: Ending = "logits"

    @staticmethod
    def identity(outputs: int) -> "Link":
        ones = torch.ones(outputs, dtype=torch.float64)
        return Link(ones, 0 * ones)

    @property
    def changes(self) -> bool:
        return bool(self.cap or (self.scale != 1).any() or self.offset.any())

    @property
    def normalises(self) -> bool:
        return self.ending in ("softmax", "log_softmax")

    @property
    def keeps_shifts(self) -> bool:
        """Whether adding one number to every z adds one number to every logit."""
        live = self.scale[self.scale != 0]
        return not self.cap and torch.allclose(live, live[0], rtol=1e-5, atol=0)

    def __call__(self, z: Float[Tensor, "*batch outputs"]) -> Float[Tensor, "*batch outputs"]:
        if not self.changes:
            return z
        scaled = z * self.scale.to(z)
        return ((scaled / self.cap).tanh() * self.cap if self.cap else scaled) + self.offset.to(z)

    def slopes(self, z: Float[Tensor, "*batch outputs"]) -> Float[Tensor, "*batch outputs"]:
        """The derivative of each logit by its z."""
        scale = self.scale.to(z)
        return scale / (z * scale / self.cap).cosh().square() if self.cap else scale.expand_as(z)

    def explains(self, z: Tensor, returned: Tensor, rounding: float) -> bool:
        """Whether the model `returned` what this link makes of `z`. Both are float64 rows."""
        z = z[..., : len(self.scale)]
        logits, reach = self(z), (z * self.scale).abs().max().item()
        if self.ending != "logits":
            ended = getattr(logits, self.ending)
            logits, reach = ended(-1) if self.normalises else ended(), reach + 1
        reach = min(reach, 4 * self.cap) if self.cap else reach
        return torch.allclose(returned, logits, rtol=rounding, atol=rounding * reach + 1e-12)

    def largest_step(self) -> float:
        """A multiple of `pattern` up to which `steps_of` stays well conditioned."""
        return 4 * (self.cap or 4) / self.scale.abs().max().item()

    def steps_of(self, returned: Float[Tensor, "*batch outputs"]) -> Float[Tensor, "*batch"]:
        """The multiple of `pattern` from which the model made each row."""
        live = (self.scale != 0).nonzero()[:64, 0]
        moved = (_logits(returned, self.ending) - self.offset)[..., live]
        moved = (moved / self.cap).atanh() * self.cap if self.cap else moved
        direction = (self.scale * pattern(len(self.scale)))[live]
        centred = direction - direction.mean() if self.normalises else direction
        return moved @ centred / (direction @ centred)


def pattern(outputs: int) -> Row:
    """Unequal values from 1/16 to 3/16, which every floating-point type holds exactly."""
    return (8 + 7 * torch.arange(outputs, dtype=torch.float64) % 17) / 128


def links_behind(respond: Callable[[float], Row]) -> Iterator[Link]:
    """Those that fit `respond(step)`: the model's output when z is `step` times `pattern`."""
    rest, near = respond(0), respond(1)
    unit, ending = pattern(len(rest)), _ending(respond)
    offset = _logits(rest, ending)
    moved = (_logits(near, ending) - offset).nan_to_num(0, 0, 0)
    if ending in ("softmax", "log_softmax"):  # Only differences between classes are left.
        live = offset > offset.max() - 1e3
        centred = unit[live] - unit[live].mean()
        scale = _rounded(moved[live] @ centred / (unit[live] @ centred)) * live
        links = [Link(scale, offset - offset.max(), None, ending)]
    else:
        links = [Link(_rounded(moved / unit), offset, None, ending)]
    if ending == "logits":
        far = (respond(_FAR) - offset).nan_to_num(0, 0, 0)
        if (cap := far.abs().max().item()) > _FAR / 2 * moved.abs().max():
            links = [Link(far / (_FAR * unit), offset)]
        elif cap > moved.abs().max():
            links.insert(0, Link((moved / cap).atanh() * cap / unit, offset, cap))
    for link in links:
        if link.scale.isfinite().all() and link.scale.any():
            step = 2.0 ** round(torch.tensor(link.largest_step()).log2().item())
            if link.explains(step * unit, respond(step), 1e-2):
                yield link


def _ending(respond: Callable[[float], Row]) -> Ending:
    rows = torch.stack([respond(0), respond(1)])
    several = rows.shape[1] > 1
    if several and rows.logsumexp(1).abs().max() < 1e-4:
        return "log_softmax"
    if not ((rows >= 0) & (rows <= 1)).all():
        return "logits"
    if several and (rows.sum(1) - 1).abs().max() < 1e-4:
        return "softmax"
    far = respond(_FAR)
    saturates = (torch.minimum(far, 1 - far).abs() < 1e-3).all()
    return "sigmoid" if saturates and (rows[0] > 0).all() else "logits"


def _logits(returned: Tensor, ending: Ending) -> Tensor:
    if ending == "sigmoid":
        return returned.logit()
    return returned.log() if ending == "softmax" else returned


def _rounded(scale: Tensor) -> Tensor:
    """A scale that is 1 but for the rounding of a softmax or a sigmoid is 1."""
    return torch.where((scale - 1).abs() < 2e-5, 1, scale)
