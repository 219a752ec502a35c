"""The weights that a `Monitor` keeps for `restore_best`, and telling whether weights have moved."""

from collections.abc import Callable, Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.identity import fingerprint
from iclscope.outputs import OutputFile

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    """The sum of each tensor's bits, which is the same on every device and copies nothing off it.

    Quantised and offloaded tensors are left out, since no training moves them.
    """
    sums = {
        name: tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()]).sum()
        for name, tensor in tensors
        if type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_floating_point()
        and not (tensor.is_meta or tensor.is_sparse)
    }
    return {name: int(total) for name, total in sums.items()}


class KeptWeights:
    """Files of a model's buffers, and of those of its weights that training moves.

    A file's name holds a fingerprint of its contents, so two monitors can share a folder.

    Args:
        model: The model whose weights are kept.
        folder: Where the files go.
        unlisted: `unlisted(step)` finds the file of a step that `files` does not list, if any.

    Attributes:
        files: The name of each step's file. A step is a string here, as it is in JSON.
    """

    def __init__(
        self, model: nn.Module, folder: Path, unlisted: Callable[[int], Path | None]
    ) -> None:
        self.files: dict[str, str] = {}
        self._model, self._folder, self._unlisted = model, folder, unlisted
        self._trained: set[str] = set()
        self._frozen: dict[str, int] = {}  # The checksum of each other weight.

    def keep(self, step: int, other: int | None) -> None:
        """Write the present weights, and delete the listed files of all steps but `other`."""
        weights = dict(self._model.named_parameters())
        self._trained = self._trainable() | self._moved()
        self._frozen = checksums(item for item in weights.items() if item[0] not in self._trained)
        left_out = weights.keys() - self._trained
        tensors = {name: t for name, t in self._tensors().items() if name not in left_out}
        state = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}

        name = f"step-{step:08d}-{fingerprint(state)[:12]}.safetensors"
        OutputFile(self._folder / name).write(safetensors.torch.save(state))
        before = set(self.files.values())
        self.files = {kept: file for kept, file in self.files.items() if int(kept) == other}
        self.files[str(step)] = name
        for outdated in before - set(self.files.values()):
            OutputFile(self._folder / outdated).remove()

    def require(self, step: int) -> Path:
        if (path := self._path(step)) is None:
            raise UserError(
                f"The weights of step {step:,} were not kept here. For them to outlast a restart, "
                "pass the same out each time."
            )
        return path

    def are_in_place(self, step: int) -> bool:
        """Whether the model is known to hold the weights of that step."""
        if (path := self._path(step)) is None or self._moved():
            return False
        present, stored = self._tensors(), safetensors.torch.load_file(path)
        return all(
            name in present and torch.equal(present[name].cpu(), tensor)
            for name, tensor in stored.items()
        )

    @torch.no_grad()
    def restore(self, step: int) -> None:
        path = self.require(step)
        present, stored = self._tensors(), safetensors.torch.load_file(path)
        if any(k not in present or present[k].shape != v.shape for k, v in stored.items()):
            raise UserError(f"{path} does not fit this model. Pass the model that was monitored.")
        if missing := (self._trainable() | self._moved()) - stored.keys():
            raise UserError(
                f"{min(missing)} was frozen at step {step:,} and so was not kept, but has been "
                "trained since. Load that step from a checkpoint of your own."
            )
        for name, tensor in stored.items():
            present[name].copy_(tensor)

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters()) | dict(self._model.named_buffers())

    def _trainable(self) -> set[str]:
        """A model with no gradient at all, such as a moving average, is trained by other means."""
        weights = dict(self._model.named_parameters())
        with_gradient = {name for name, weight in weights.items() if weight.requires_grad}
        return (self._trained | with_gradient) or set(weights)

    def _moved(self) -> set[str]:
        """The weights that were left out as frozen, and have changed all the same."""
        frozen = (item for item in self._model.named_parameters() if item[0] in self._frozen)
        return {name for name, total in checksums(frozen).items() if total != self._frozen[name]}

    def _path(self, step: int) -> Path | None:
        name = self.files.get(str(step))
        path = self._folder / Path(name).name if name else self._unlisted(step)
        return path if path and path.is_file() else None
