"""IVON's training block, opened by one hook of a trainer and closed by another."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from iclscope.errors import UserError
from iclscope.posteriors.ivon import IVON


class HeldDraw:
    """Keeps one draw of IVON's in the weights between two hooks. Other optimisers have none."""

    def __init__(self) -> None:
        self._block = ExitStack()
        self._versions: dict[Tensor, int] = {}

    def hold(self, optimizer: Any) -> None:
        """Put this step's draw in the weights, unless it is there. `optimizer` may be wrapped."""
        while not isinstance(optimizer, IVON) and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, IVON) or self._versions:
            return
        if optimizer._mc_samples > 1:
            raise UserError("This callback draws once a step. Leave mc_samples out of IVON.")
        self._block.enter_context(optimizer.sampled_params(train=True))
        for group in optimizer.param_groups:
            self._versions |= {weight: weight._version for weight in group["params"]}

    def release(self) -> None:
        """Put the posterior mean back in the weights."""
        self._versions = {}
        self._block.close()

    @torch.no_grad()
    def recover(self) -> None:
        """Release a draw that an exception left, but keep weights that have been loaded since."""
        loaded = {w: w.clone() for w, version in self._versions.items() if w._version != version}
        self.release()
        for weight, value in loaded.items():
            weight.copy_(value)
