"""A model as the measurements see it: its outputs, its sites and its heads."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from iclscope.calls.isolation import evaluating
from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.models.sites import Edit, activations, patched
from iclscope.models.transformer import Transformer
from iclscope.prompts import Tokens

Outputs = Float[Tensor, "batch answers classes"]
Attention = Float[Tensor, "layers batch heads length length"]

_TOKENS_A_PASS = 2048


class HeadLayer(NamedTuple):
    """A layer of attention. Its `site` has the outputs of its `heads` side by side."""

    layer: int
    site: str
    heads: int


class Network:
    """A model of a run. Tokens come from the CPU, and every result goes back there.

    Args:
        module: The model, on any device.
        trial: A few prompts of the task, from which its sites are found.
    """

    def __init__(self, module: nn.Module, trial: Tokens) -> None:
        self.module = module
        self._trial = trial
        self._device = next(module.parameters()).device

    @property
    def fingerprint(self) -> str:
        """A name that changes whenever the model's outputs could."""
        return fingerprint(self.module)

    @cached_property
    def sites(self) -> list[str]:
        """The sites to decode and to ablate, in running order.

        The heads' outputs are left out, since the attention's output is a linear map of them.
        """
        of_heads = {layer.site for layer in self.head_layers}
        return [site for site in self._on_trial if site not in of_heads]

    @cached_property
    def missing_sites(self) -> list[str]:
        """The sites that a changed transformer has, but does not run exactly once in a pass."""
        if not isinstance(self.module, Transformer):
            return []
        return [site for site in self.module.site_names() if site not in self._on_trial]

    @cached_property
    def head_layers(self) -> list[HeadLayer]:
        """The layers whose attention can be read, in the order in which `attention` has them."""
        if not isinstance(self.module, Transformer):
            return []
        sites = [site for site in self._on_trial if site.endswith(".heads")]
        try:
            patterns = self.attention(self._trial)
        except UserError:  # A changed block gives no pattern.
            return []
        if len(patterns) != len(sites):  # No pattern could be matched with its heads.
            return []
        return [HeadLayer(int(site.split(".")[1]), site, patterns.shape[2]) for site in sites]

    def places(self, length: int) -> Int[Tensor, " length"]:
        """Return, for each token of a prompt, its position in the sites."""
        return torch.arange(length)

    def passes(self, tokens: Tokens) -> list[slice]:
        """Divide the prompts into batches that one pass of the model can take."""
        rows = max(1, _TOKENS_A_PASS // (int(self.places(tokens.shape[1])[-1]) + 1))
        return [slice(start, start + rows) for start in range(0, len(tokens), rows)]

    def predict(self, tokens: Tokens, edits: Mapping[str, Edit] | None = None) -> Outputs:
        """Return the outputs of one pass, with each site in `edits` changed by its edit."""
        with patched(self.module, edits or {}), evaluating(self.module):
            outputs = self._forward(self._inputs(tokens))
        return _checked(outputs)

    def read(self, tokens: Tokens, sites: Sequence[str]) -> tuple[Outputs, dict[str, Tensor]]:
        """Return the outputs of one pass, and the value of each of these sites."""
        outputs = []
        values = activations(
            self.module,
            self._inputs(tokens),
            forward=lambda inputs: outputs.append(self._forward(inputs)),
            sites=sites,
        )
        return _checked(outputs[0]), {site: value.float().cpu() for site, value in values.items()}

    def attention(self, tokens: Tokens) -> Attention:
        """Return how much each token attends to each, in every head."""
        assert isinstance(self.module, Transformer)
        return self.module.attention(self._inputs(tokens)).float().cpu()

    def uniform_attention(self, length: int) -> Float[Tensor, "length length"]:
        """Return the attention of a head that weighs alike all that it can see."""
        visible = torch.ones(length, length).tril()
        return visible / visible.sum(-1, keepdim=True)

    @cached_property
    def _on_trial(self) -> dict[str, Tensor]:
        return activations(self.module, self._inputs(self._trial), self._forward)

    def _inputs(self, tokens: Tokens) -> Tensor:
        return tokens.to(self._device)

    def _forward(self, inputs: Tensor) -> Tensor:
        return self.module(inputs)


def _checked(outputs: Tensor) -> Outputs:
    if not outputs.isfinite().all():
        raise UserError(
            "The model gives a NaN or an infinity, so nothing can be measured on it. Choose a step "
            "from before it diverged, or for a language model the dtype float32."
        )
    return outputs.float().cpu()
