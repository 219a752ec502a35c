"""Running somebody's model and loader in the middle of their training, without a trace."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from iclscope.posteriors.calls import evaluating
from iclscope.seeds import global_generators_kept


def unwrapped(model: nn.Module) -> nn.Module:
    """Without DDP, whose forward pass waits for other processes, or the compiler's wrapper."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    original = dict(model.named_children()).get("_orig_mod")
    return model if original is None else unwrapped(original)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Evaluate `model`, and then put back its modes, its buffers and every global random stream."""
    devices = {weight.device for weight in model.parameters()}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_sparse]
    with ExitStack() as stack:
        stack.enter_context(global_generators_kept())
        for device in devices:
            if device.type != "cpu":
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            # A cast made here without a gradient would stay in autocast's cache, for training.
            stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        if "torch._dynamo" in sys.modules:  # Compiled code would skip our hooks, or recompile.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(evaluating(model))
        try:
            yield
        finally:
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.resize_as_(before).copy_(before)
