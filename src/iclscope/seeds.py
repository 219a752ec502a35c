"""Named random streams.

A stream is a function of a seed and a name, such as `(seed, "batch", step)`. Nothing draws from
PyTorch's global generator, one stream never shifts another, and a checkpoint needs no random state.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def derive(seed: int, *name: str | int) -> int:
    """A 63-bit seed that depends on `seed` and `name`, the same on every machine."""
    text = "/".join(map(str, (seed, *name)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def stream(seed: int, *name: str | int, device: torch.device | str = "cpu") -> torch.Generator:
    """A fresh generator at the start of the named stream."""
    return torch.Generator(device).manual_seed(derive(seed, *name))


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Around other people's code: Python's, NumPy's and PyTorch's CPU generator are put back."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


@contextmanager
def seeded_globals(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Inside, other people's code draws from the stream `seed`, as for its dropout on `device`."""
    place = torch.device(device)
    with global_generators_kept(), ExitStack() as stack:
        torch.default_generator.manual_seed(seed)
        np.random.seed(divmod(seed, 2**32))
        random.seed(seed)
        if place.type != "cpu":
            module = torch.get_device_module(place)
            stack.callback(module.set_rng_state, module.get_rng_state(place), place)
            module.set_rng_state(torch.Generator(place).manual_seed(seed).get_state(), place)
        yield
