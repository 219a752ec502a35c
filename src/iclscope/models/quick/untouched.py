"""Whether a quick path may use a layer's weights without calling the layer."""

from torch import nn
from torch.nn.modules import module as torch_module

_NORM_EPS = 1e-5  # As in block.c.


def is_untouched(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `layer` is a plain `kind`: no subclass or wrapper, no hook and no patched method."""
    hooked = (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
    return type(layer) is kind and not hooked and "forward" not in layer.__dict__


def is_bare_linear(layer: nn.Module) -> bool:
    """Whether calling `layer` does nothing but multiply by its weight."""
    return is_untouched(layer, nn.Linear) and layer.bias is None


def is_bare_norm(layer: nn.Module) -> bool:
    """Whether calling `layer` does nothing but standardise and scale by its weight."""
    if not is_untouched(layer, nn.LayerNorm):
        return False
    return layer.weight is not None and layer.bias is None and layer.eps == _NORM_EPS
