"""Reading and replacing the input of a language model's output layer, which runs in float32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ROWS = 8192  # The rows of the weights that are widened at once.


@contextmanager
def tapped(head: nn.Module, select: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Give `head` what `select` makes of its input, and keep that in the list."""
    seen: list[Tensor] = []
    with ExitStack() as within:

        def enter(_: object, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            seen.append(select(arguments[0]))
            within.enter_context(_Float32Linear())
            return (seen[-1], *arguments[1:])

        with (
            head.register_forward_pre_hook(enter),
            head.register_forward_hook(lambda *_: within.close()),
        ):
            yield seen


class _Float32Linear(TorchFunctionMode):
    """In bfloat16, logits between 32 and 64 come in steps of 0.25, and so would log-odds.

    The product is caught as it is called, because only then are offloaded weights in memory, and
    because an adapter may have wrapped the layer.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not nn.functional.linear or kwargs or not args[1].is_floating_point():
            return func(*args, **kwargs or {})
        x, weight = args[:2]
        bias = args[2] if len(args) > 2 else None
        with torch.autocast(x.device.type, enabled=False):
            if weight.dtype.itemsize >= 4:
                return func(x.to(weight.dtype), weight, bias)
            logits = torch.cat([func(x.float(), rows.float()) for rows in weight.split(_ROWS)], -1)
        return logits if bias is None else logits + bias
