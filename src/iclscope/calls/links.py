"""What a model does to its head's result z before it returns it, found by trying values of z.

The logits are `cap·tanh(scale·z/cap) + offset`. That covers a temperature, a soft cap, a late bias,
masked classes and a regressor's units. The model may then turn them into probabilities.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.calls.meaning import Ending, are_bounded, ending_of, undo_ending

Scores = Float[Tensor, " outputs"]
Response = Callable[[float], Scores]  # The model's output when z is so many times `pattern`.

_FAR = 2.0**20  # Beyond any cap.


@dataclass(frozen=True)
class Link:
    """The map from a head's result z to logits. Calling it gives logits, whatever the `ending`.

    `scale` and `offset` have an entry for each of the head's first outputs that the model keeps.
    """

    scale: Scores
    offset: Scores
    cap: float | None = None
    ending: Ending = "logits"

    @staticmethod
    def identity(outputs: int) -> "Link":
        """The link of a model that returns its head's result as it is."""
        ones = torch.ones(outputs, dtype=torch.float64)
        return Link(ones, torch.zeros_like(ones))

    @property
    def outputs(self) -> int:
        """How many of the head's outputs the model keeps."""
        return len(self.scale)

    @property
    def changes(self) -> bool:
        """Whether the logits differ from z."""
        return bool(self.cap or (self.scale != 1).any() or self.offset.any())

    @property
    def normalises(self) -> bool:
        """Whether the model returns only the differences between its logits."""
        return self.ending in ("softmax", "log_softmax")

    @property
    def keeps_shifts(self) -> bool:
        """Whether adding one number to every z adds one number to every logit."""
        unmasked = self.scale[self.scale != 0]
        return not self.cap and torch.allclose(unmasked, unmasked[0], rtol=1e-5, atol=0)

    def __call__(self, z: Float[Tensor, "*batch outputs"]) -> Float[Tensor, "*batch outputs"]:
        if not self.changes:
            return z
        logits = z * self.scale.to(z)
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits + self.offset.to(z)

    def slopes(self, z: Float[Tensor, "*batch outputs"]) -> Float[Tensor, "*batch outputs"]:
        """The derivative of each logit by its z."""
        scale = self.scale.to(z)
        return scale / (z * scale / self.cap).cosh().square() if self.cap else scale.expand_as(z)

    def explains(self, z: Tensor, returned: Tensor, rounding: float) -> bool:
        """Whether the model `returned` what this link makes of `z`. Both are float64 rows."""
        z = z[..., : self.outputs]
        expected = self(z)
        largest = (z * self.scale).abs().max().item()
        if self.ending != "logits":
            apply_ending = getattr(expected, self.ending)
            expected = apply_ending(-1) if self.normalises else apply_ending()
            largest += 1
        if self.cap:
            largest = min(largest, 4 * self.cap)
        return torch.allclose(returned, expected, rtol=rounding, atol=rounding * largest + 1e-12)

    def largest_step(self) -> float:
        """A multiple of `pattern` up to which `steps_of` stays well conditioned."""
        return 4 * (self.cap or 4) / self.scale.abs().max().item()

    def steps_of(self, returned: Float[Tensor, "*batch outputs"]) -> Float[Tensor, "*batch"]:
        """The multiple of `pattern` from which the model made each row."""
        unmasked = (self.scale != 0).nonzero()[:64, 0]
        change = (undo_ending(returned, self.ending) - self.offset)[..., unmasked]
        if self.cap:
            change = (change / self.cap).atanh() * self.cap
        direction = (self.scale * pattern(self.outputs))[unmasked]
        centred = direction - direction.mean() if self.normalises else direction
        return change @ centred / (direction @ centred)


def pattern(outputs: int) -> Scores:
    """Unequal values from 1/16 to 3/16, which every floating-point type holds exactly."""
    return (8 + 7 * torch.arange(outputs, dtype=torch.float64) % 17) / 128


def links_behind(respond: Response) -> Iterator[Link]:
    """The links that fit a model's responses, each checked at a z that it was not made from."""
    for link in _candidates(respond):
        if link.scale.isfinite().all() and link.scale.any():
            step = 2.0 ** round(torch.tensor(link.largest_step()).log2().item())
            if link.explains(step * pattern(link.outputs), respond(step), 1e-2):
                yield link


def _candidates(respond: Response) -> list[Link]:
    """The links that the responses to no z, a small one and a huge one suggest."""
    ending = _ending(respond)
    offset = undo_ending(respond(0), ending)
    change = (undo_ending(respond(1), ending) - offset).nan_to_num(0, 0, 0)
    unit = pattern(len(offset))
    if ending in ("softmax", "log_softmax"):  # Only differences between classes are left.
        is_unmasked = offset > offset.max() - 1e3
        centred = unit[is_unmasked] - unit[is_unmasked].mean()
        scale = _rounded(change[is_unmasked] @ centred / (unit[is_unmasked] @ centred))
        return [Link(scale.where(is_unmasked, 0), offset - offset.max(), None, ending)]
    linear = Link(_rounded(change / unit), offset, None, ending)
    if ending == "sigmoid":
        return [linear]
    far_change = (respond(_FAR) - offset).nan_to_num(0, 0, 0)
    cap = far_change.abs().max().item()
    if cap > _FAR / 2 * change.abs().max():  # There is no cap, and the far value is more exact.
        return [Link(far_change / (_FAR * unit), offset)]
    if cap > change.abs().max():
        return [Link((change / cap).atanh() * cap / unit, offset, cap), linear]
    return [linear]


def _ending(respond: Response) -> Ending:
    """The model's ending. A sigmoid shows itself by saturating at a huge z."""
    rows = torch.stack([respond(0), respond(1)])
    ending = ending_of(rows)
    if ending != "logits" or not are_bounded(rows):
        return ending
    far = respond(_FAR)
    saturates = (torch.minimum(far, 1 - far).abs() < 1e-3).all()
    return ending_of(rows, after_sigmoid=bool(saturates and (rows[0] > 0).all()))


def _rounded(scale: Tensor) -> Tensor:
    """A scale that is 1 but for the rounding of a softmax or a sigmoid is 1."""
    return torch.where((scale - 1).abs() < 2e-5, 1, scale)
