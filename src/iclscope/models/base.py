"""What the models share: their parts' names, their initial weights and their read-out."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from iclscope.models.config import ModelConfig, check_layout
from iclscope.models.embedding import Embedding, Projection
from iclscope.prompts import Layout, Tokens


class SequenceModel(nn.Module):
    """Maps tokens to logits at the layout's answer positions, or to a mean and a log-variance.

    A subclass makes all but the read-out on the meta device, and then calls `_initialise`.
    """

    embedding: Embedding | Projection
    blocks: nn.Module
    variance_share = 0.0  # Scales the gradient that the variance's loss sends into the features.

    def __init__(self, config: ModelConfig, layout: Layout) -> None:
        super().__init__()
        check_layout(config, layout)
        self.config, self.layout = config, layout

    def forward(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers classes"]:
        """With `query_only`, the one answer is the last."""
        return self.outputs(self.features(tokens, query_only))

    def outputs(self, features: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch classes"]:
        if not self.layout.real:
            return self.head(features)
        watched, share = features.detach(), self.variance_share
        watched = watched + share * (features - watched) if share else watched
        return torch.cat([self.head(features), self.spread(watched)], -1)

    def features(
        self, tokens: Tokens, query_only: bool = False
    ) -> Float[Tensor, "batch answers width"]:
        raise NotImplementedError

    def _initialise(self, generator: torch.Generator) -> None:
        """A separate read-out starts small, so that the untrained model predicts near uniformly."""
        with torch.device("meta"):
            self.head = nn.Linear(self.config.width, self.layout.classes or 1, bias=False)
            if self.layout.real:
                self.spread = nn.Linear(self.config.width, 1)
        self.to_empty(device="cpu")
        if self.config.tied:
            assert isinstance(self.embedding, Embedding)
            self.head.weight = self.embedding.answers
        for name, weight in self.named_parameters():
            if weight is self.embedding.positions or ".bias" in name:
                nn.init.zeros_(weight)
            elif weight.ndim == 1:
                nn.init.ones_(weight)
            else:
                n = weight.shape[1]
                variance = {
                    "embedding": 1 / n,
                    "blocks": 1 / (3 * n),
                }
                part = name.partition(".")[0]
                std = self.config.init_std or variance.get(part, 1 / n**2) ** 0.5
                nn.init.normal_(weight, std=std, generator=generator)
