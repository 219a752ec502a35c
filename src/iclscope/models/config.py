"""The `model.*` keys."""

from dataclasses import dataclass
from typing import Literal

from iclscope.errors import UserError
from iclscope.settings import bounded


@dataclass(frozen=True)
class ModelConfig:
    """The architecture and its size."""

    kind: str = "transformer"
    """The architecture: `transformer`, `lstm`, or on the command line a class of yours. `model=` is
    short for this key."""
    layers: int = bounded(2, at_least=1, at_most=256)
    """The number of layers. A transformer's are pre-LayerNorm blocks, with no biases or dropout."""
    width: int = bounded(64, at_least=2, at_most=16384)
    """The number of features in the residual stream."""
    heads: int = bounded(8, at_least=1)
    """The number of attention heads in a block."""
    mlp_ratio: int = bounded(4, at_least=1, at_most=64)
    """The width of the MLP's hidden layer, as a multiple of `model.width`."""
    mlp: Literal["relu", "gated"] = "relu"
    """The MLP's activation. `gated` is SiLU of one projection, times another."""
    first_attention: bool = True
    """Whether the first block has attention. Without, it is only an MLP."""
    positions: Literal["rotary", "learned", "none"] = "learned"
    """How the transformer is told a token's position. Learned embeddings start from zero."""
    tied: bool = False
    """Whether the read-out shares its weights with the answers' embeddings. Not for regression."""
    init_std: float | None = bounded(None, above=0, at_most=100)
    """The standard deviation of every matrix's initial weights. With null, it scales with the
    matrix's number of columns."""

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
        """The number of weights in the blocks' matrices."""
        if self.kind == "lstm":
            return 8 * self.layers * self.width**2
        attending_layers = self.layers if self.first_attention else self.layers - 1
        squares_in_mlp = (3 if self.mlp == "gated" else 2) * self.mlp_ratio
        return (4 * attending_layers + squares_in_mlp * self.layers) * self.width**2

    @property
    def unused_keys(self) -> list[str]:
        """The keys that have no effect on this architecture."""
        of_transformer = ("heads", "mlp_ratio", "mlp", "first_attention", "positions")
        return [f"model.{key}" for key in of_transformer if self.kind == "lstm"]

    @property
    def head_width(self) -> int:
        return self.width // self.heads
