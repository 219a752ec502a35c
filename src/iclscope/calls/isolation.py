"""Running somebody's model, in the middle of their training, without a trace."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from iclscope.hardware import full_precision
from iclscope.seeds import global_generators_kept


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the compiler's wrapper, or inside DDP, which waits for other processes."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    original = dict(model.named_children()).get("_orig_mod")
    return model if original is None else unwrapped(original)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in evaluation mode with no gradients, and then give each submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    if any(mode for _, mode in modes):
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            if module.training != mode:  # Setting a module's attribute is slow.
                module.training = mode


@contextmanager
def isolated_eval(model: nn.Module) -> Iterator[None]:
    """Evaluate `model` in the precision of its weights, and then put back its modes, its buffers
    and every global random stream.

    The caller's autocast stays on only for half-precision weights, which may depend on it.
    """
    weights = [weight for weight in model.parameters() if not weight.is_meta]
    is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights)
    buffers = [(b, b.clone()) for b in model.buffers() if not (b.is_sparse or b.is_meta)]
    with ExitStack() as stack:
        stack.enter_context(global_generators_kept())
        stack.enter_context(full_precision())
        # A cast made here without a gradient would stay in autocast's cache, for training.
        stack.callback(torch.clear_autocast_cache)
        for device in {weight.device for weight in weights}:
            if device.type != "cpu":
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            if not is_half:
                stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(evaluating(model))
        try:
            yield
        finally:
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.resize_as_(before).copy_(before)


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled models eagerly, since compiled code skips new hooks or compiles again."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()
