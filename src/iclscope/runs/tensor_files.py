"""The one form of stored weights: a safetensors file, which its SHA-256 shows to be whole."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from iclscope.runs import formats


def encode_tensors(tensors: Mapping[str, Tensor]) -> tuple[bytes, str]:
    """Return the content of a file that holds these tensors, and its SHA-256."""
    # Copies, since safetensors refuses tied weights.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    content = safetensors.torch.save(copies)
    return content, hashlib.sha256(content).hexdigest()


def read_tensors(path: Path, sha256: str | None, remedy: str) -> dict[str, Tensor]:
    """Return the tensors of a file, on the CPU. With no `sha256`, only its form is checked."""
    content = formats.read_stored(path, remedy)
    if sha256 not in (None, hashlib.sha256(content).hexdigest()):
        raise formats.damaged(path, remedy)
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise formats.damaged(path, remedy) from error
    # Into aligned memory, where kernels round as they did before.
    return {name: tensor.clone() for name, tensor in tensors.items()}
