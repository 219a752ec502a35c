"""The weights that a `Monitor` keeps for `restore_best`, and telling whether weights have moved."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from iclscope.errors import UserError
from iclscope.files.atomic import write_atomically
from iclscope.identity import file_digest
from iclscope.runs.tensor_files import encode_tensors, read_tensors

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

    A file's name holds the start of its digest, so two monitors can share a folder.

    Args:
        model: The model whose weights are kept.
        folder: Where the files go. With None, it is a temporary folder that lasts as long as this.

    Attributes:
        files: The name of each step's file. A step is a string here, as it is in JSON.
        digests: The SHA-256 of each file that was written here. No other file is ever deleted.
    """

    def __init__(self, model: nn.Module, folder: Path | None) -> None:
        if folder is None:
            self._temporary = TemporaryDirectory()
            folder = Path(self._temporary.name)
        self.files: dict[str, str] = {}
        self.digests: dict[str, str] = {}
        self._model = model
        self._folder = folder
        self._trained: set[str] = set()
        self._frozen: dict[str, int] = {}  # The checksum of each other weight.

    def keep(self, step: int, other_step: int | None) -> None:
        """Write the present weights, and delete the files of all steps but `other_step`."""
        self._trained = self._trainable() | self._moved()
        frozen = {k: w for k, w in self._model.named_parameters() if k not in self._trained}
        self._frozen = checksums(frozen.items())
        tensors = {name: tensor for name, tensor in self._tensors().items() if name not in frozen}
        content, digest = encode_tensors(tensors)
        name = f"step-{step:08d}-{digest[:12]}.safetensors"
        write_atomically(self._folder / name, content)
        self.digests[name] = digest
        self.files = {key: file for key, file in self.files.items() if int(key) == other_step}
        self.files[str(step)] = name
        for outdated in self.digests.keys() - self.files.values():
            self._delete(outdated)

    def require(self, step: int) -> Path:
        """The file of that step, which must have been kept."""
        path = self._path(step)
        if path is None:
            raise UserError(
                f"The weights of step {step:,} were not kept here. For them to outlast a restart, "
                "pass the same out each time."
            )
        return path

    def are_in_place(self, step: int) -> bool:
        """Whether the model is known to hold the weights of that step."""
        if self._moved():
            return False
        try:
            stored = self._read(self.require(step))
        except UserError:
            return False
        present = self._tensors()
        return all(
            name in present and torch.equal(present[name].cpu(), tensor)
            for name, tensor in stored.items()
        )

    @torch.no_grad()
    def restore(self, step: int) -> None:
        """Give the model the weights of that step. On an error, it is left as it was."""
        path = self.require(step)
        stored = self._read(path)
        present = self._tensors()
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
        """The weights that have ever required a gradient. A model with none, such as a moving
        average, is trained by other means, so then all of them count."""
        weights = dict(self._model.named_parameters())
        with_gradient = {name for name, weight in weights.items() if weight.requires_grad}
        return (self._trained | with_gradient) or set(weights)

    def _moved(self) -> set[str]:
        """The weights that were left out as frozen, and have changed all the same."""
        frozen = ((k, w) for k, w in self._model.named_parameters() if k in self._frozen)
        return {name for name, total in checksums(frozen).items() if total != self._frozen[name]}

    def _path(self, step: int) -> Path | None:
        name = self.files.get(str(step))
        return self._folder / name if name and (self._folder / name).is_file() else None

    def _read(self, path: Path) -> dict[str, Tensor]:
        remedy = "Restore it from a copy, or load that step from a checkpoint of your own."
        return read_tensors(path, self.digests.get(path.name), remedy)

    def _delete(self, name: str) -> None:
        """Delete a file of ours, unless somebody has since put another in its place."""
        path = self._folder / Path(name).name
        digest = self.digests.pop(name)
        if path.is_file() and file_digest(path) == digest:
            path.unlink()
