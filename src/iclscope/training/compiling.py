"""What `train.compile` asks for, and plain PyTorch wherever that cannot be built."""

import copy
import warnings
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.hardware import Hardware
from iclscope.models.base import SequenceModel
from iclscope.models.quick.kernels import Kernels, is_narrow, kernels_for
from iclscope.models.quick.products import multiply
from iclscope.models.transformer import Transformer
from iclscope.prompts import Predictor, Tokens
from iclscope.seeds import seeded_globals, stream
from iclscope.training.config import TrainConfig

_TRIAL_LENGTH = 6
_AGREEMENT = 1e-4  # Rounding alone gives a hundredth of this.


def install_kernels(model: SequenceModel, config: TrainConfig, hardware: Hardware) -> Hardware:
    """Give a transformer on a CPU the quicker kernels, and say whether it has those in C."""
    kernels = None
    if (
        config.compile == "attention"
        and hardware.device == "cpu"
        and isinstance(model, Transformer)
    ):
        if hardware.own_attention and is_narrow(model.config.head_width, model.layout.length):
            kernels = kernels_for(model.config)
        if kernels and not _agrees_with_block(kernels, model):
            kernels = None
            warnings.warn(
                "The C kernels do not compute what the transformer's block does, as after an edit "
                "to it, so PyTorch's are used. Set train.compile=none to skip them.",
                stacklevel=2,
            )
        model.compute_with(kernels, multiply)
    return replace(hardware, own_attention=kernels is not None)


def trains_in_kernels(model: SequenceModel, hardware: Hardware) -> bool:
    """Whether the C kernels take every block of a training step whole."""
    if not (isinstance(model, Transformer) and hardware.own_attention):
        return False
    kernels = kernels_for(model.config)
    answers_everywhere = (model.layout.first_answer, model.layout.answer_stride) == (0, 1)
    whole = kernels is not None and kernels.has_block and model.config.first_attention
    return whole and answers_everywhere and hardware.precision == "float32"


@torch.inference_mode(False)
@torch.enable_grad()
def _agrees_with_block(kernels: Kernels, model: Transformer) -> bool:
    """Whether a copy of a block has the same output and gradients with the kernels as without."""
    block, generator = copy.deepcopy(model.blocks[-1]), stream(0, "kernels")
    weights = list(block.requires_grad_().parameters())
    for weight in weights:
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5, generator=generator)
    x, pull = torch.randn(2, 2, _TRIAL_LENGTH, model.config.width, generator=generator)
    x[0] *= 0.01  # So small that a norm's epsilon shows.

    def results(used: Kernels | None) -> Tensor:
        block.kernels = used  # type: ignore[assignment]
        out = block(x.requires_grad_(), None, slice(0, None, 1))
        grads = torch.autograd.grad(out, [x, *weights], pull, materialize_grads=True)
        return torch.cat([part.flatten() for part in (out, *grads)])

    found, expected = results(kernels), results(None)
    return bool((found - expected).norm() <= _AGREEMENT * expected.norm())


class CompiledModel:
    """The forward and backward passes of training through `torch.compile`, which caches its code.

    On CUDA, a step of one micro-batch is replayed as CUDA graphs. With several, each replay would
    overwrite the gradients of the one before. A curriculum's short prompts stay uncompiled, since
    they change shape too often.
    """

    def __init__(self, model: SequenceModel, config: TrainConfig, hardware: Hardware) -> None:
        self._graphs = hardware.device.startswith("cuda") and config.pass_size == config.batch_size
        mode = "reduce-overhead" if self._graphs else "default"
        self._model, self._device, self._tried = model, hardware.device, set[torch.Size]()
        self._compiled: Predictor | None = torch.compile(model, mode=mode, dynamic=False)

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch answers classes"]:
        whole = tokens.shape[1] == self._model.layout.length
        if whole and tokens.shape not in self._tried:
            self._try(tokens)
        return self._run(tokens) if whole else self._model(tokens)

    def _run(self, tokens: Tokens) -> Float[Tensor, "batch answers classes"]:
        if self._compiled is None:
            return self._model(tokens)
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self._compiled(tokens)

    def _try(self, tokens: Tokens) -> None:
        """Both passes, since the backward one is only compiled when it is first needed. The trial
        leaves the gradients, the buffers and the random streams as they were."""
        self._tried.add(tokens.shape)
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        try:
            with seeded_globals(0, self._device), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*code generation for complex operators")
                torch.autograd.grad(self._run(tokens).sum(), weights, allow_unused=True)
        except Exception as error:  # The backward pass raises whatever its compiler did.
            self._compiled = None  # A real fault recurs in the plain model.
            reason = str(error).strip().partition("\n")[0][:200]
            warnings.warn(
                f"train.compile=model failed ({reason}). The run goes on uncompiled.", stacklevel=2
            )
        for buffer, before in buffers:
            buffer.copy_(before)
