"""The `model.*` keys."""

from dataclasses import dataclass
from typing import Literal

from iclscope.errors import UserError
from iclscope.prompts import Layout
from iclscope.settings import bounded


@dataclass(frozen=True)
class ModelConfig:
    kind: str = "transformer"
    """`transformer`, `lstm`, or on the command line a class of yours. Short: `model=`."""
    layers: int = bounded(2, at_least=1, at_most=256)
    """The transformer's are pre-LayerNorm blocks, with no biases or dropout."""
    width: int = bounded(64, at_least=2, at_most=16384)
    """Of the residual stream."""
    heads: int = bounded(8, at_least=1)
    """Of attention."""
    mlp_ratio: int = bounded(4, at_least=1, at_most=64)
    """The MLP's width, over `model.width`."""
    mlp: Literal["relu", "gated"] = "relu"
    """`gated` is SiLU of one projection, times another."""
    first_attention: bool = True
    """With false, the first block is only an MLP."""
    positions: Literal["rotary", "learned", "none"] = "learned"
    """Learned ones start from zero."""
    tied: bool = False
    """The read-out shares the answers' embeddings. Not for regression."""
    init_std: float | None = bounded(None, above=0, at_most=100)
    """For every matrix. With null, it scales with the number of columns."""

    def __post_init__(self) -> None:
        multiple = self.heads * (2 if self.positions == "rotary" else 1)
        if self.kind == "transformer" and self.width % multiple:
            raise UserError(
                f"model.width={self.width} does not divide into model.heads={self.heads} heads "
                f"with {self.positions} positions. Make model.width a multiple of {multiple}."
            )
        if self.kind == "transformer" and self.layers == 1 and not self.first_attention:
            raise UserError(
                "model.first_attention=false leaves a model of one layer no way to read its "
                "context. Raise model.layers, or leave model.first_attention out."
            )

    @property
    def block_weights(self) -> int:
        if self.kind == "lstm":
            return 8 * self.layers * self.width**2
        mlp = (3 if self.mlp == "gated" else 2) * self.mlp_ratio
        return (self.layers * (4 + mlp) - 4 * (not self.first_attention)) * self.width**2

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def check_layout(config: ModelConfig, layout: Layout) -> None:
    if config.tied and layout.real:
        raise UserError(
            "model.tied=true shares a table of answers, and real numbers have none. "
            "Leave model.tied out."
        )
