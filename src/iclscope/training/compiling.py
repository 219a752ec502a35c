"""What `train.compile` asks for, and plain PyTorch wherever that cannot be built."""

import warnings
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.hardware import Hardware
from iclscope.models.attention import narrow_attention
from iclscope.models.base import SequenceModel
from iclscope.models.transformer import Transformer
from iclscope.prompts import Predictor, Tokens
from iclscope.training.config import TrainConfig


def install_attention(model: SequenceModel, hardware: Hardware) -> Hardware:
    """Give the model our attention kernel if `hardware` asks for it, and say whether it has it."""
    wanted = hardware.own_attention and hardware.device == "cpu"
    if wanted and isinstance(model, Transformer):  # noqa: SIM102
        if kernel := narrow_attention(model.config.head_width):
            model.attend_with(kernel)
            return hardware
    return replace(hardware, own_attention=False)


class CompiledModel:
    """The forward and backward passes of training through `torch.compile`, which caches its code.

    On CUDA, a step of one micro-batch is replayed as CUDA graphs. With several, each replay would
    overwrite the gradients of the one before. A curriculum's short prompts stay uncompiled, since
    they change shape too often.
    """

    def __init__(self, model: SequenceModel, config: TrainConfig, hardware: Hardware) -> None:
        self._graphs = hardware.device != "cpu" and config.at_once == config.batch_size
        mode = "reduce-overhead" if self._graphs else "default"
        self._model = model
        self._compiled: Predictor | None = torch.compile(model, mode=mode, dynamic=False)

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch answers classes"]:
        if self._compiled is not None and tokens.shape[1] == self._model.layout.length:
            if self._graphs:
                torch.compiler.cudagraph_mark_step_begin()
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*code generation for complex operators")
                    return self._compiled(tokens)
            except RuntimeError as error:  # What every failure to compile derives from.
                outputs, self._compiled = self._model(tokens), None  # A real fault recurs here.
                reason = str(error).strip().partition("\n")[0][:200]
                warnings.warn(
                    f"train.compile=model failed ({reason}). The run goes on uncompiled.",
                    stacklevel=2,
                )
                return outputs
        return self._model(tokens)
