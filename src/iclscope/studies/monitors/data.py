"""The study's real data: scikit-learn's bundled tables, and a user's copy of SST-2 and TREC."""

from pathlib import Path

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.files.text import TextFile
from iclscope.seeds import stream

TEXTS = {"sst2": "sst2/stsa.binary.train", "trec": "trec/train.txt"}
_SOURCES = {"tumours": "breast_cancer", "tumour size": "breast_cancer", "digit value": "digits"}
_LIMIT = 10**7  # Bytes.


def table(name: str) -> tuple[Float[Tensor, "rows columns"], Tensor]:
    """Inputs and answers, with standardised numbers. `digits` keeps its pixels, from 0 to 1.

    `tumour size` predicts a tumour's worst radius from its ten mean measurements. `digit value`
    takes a digit's class for a number. `moved` digits lie anywhere on a canvas of 12 × 12, where
    comparing them pixel by pixel tells little.
    """
    sets = require("sklearn.datasets", "studies")
    loader = _SOURCES.get(name.removeprefix("moved "), name.removeprefix("moved "))
    x, y = map(torch.tensor, getattr(sets, f"load_{loader}")(return_X_y=True))
    if name == "tumour size":
        x, y = x[:, :10], x[:, 20]
    x = x.float() / 16 if loader == "digits" else _standardised(x)
    if name.startswith("moved"):
        corners = torch.randint(5, (len(x), 2), generator=stream(0, "corners")).tolist()
        placed = zip(x.view(-1, 8, 8), corners, strict=True)
        x = torch.stack([F.pad(image, (a, 4 - a, b, 4 - b)).flatten() for image, (a, b) in placed])
    real = y.is_floating_point() or name.endswith("value")
    return x, _standardised(y[:, None].double()) if real else y


def sentences(folder: Path, name: str) -> tuple[list[str], Int[Tensor, " rows"]]:
    """Each line is a label, a space and the text. TREC's label is `COARSE:fine`."""
    path = folder / TEXTS[name]
    lines = [line.split(maxsplit=1) for line in TextFile(path, _LIMIT) if line.strip()]
    if len(lines) < 3000 or any(len(parts) < 2 for parts in lines):
        raise UserError(
            f"{path} is not the training file of {name}, which has thousands of lines, each a "
            "label, a space and a text. Put that file there."
        )
    labels = [label.partition(":")[0].lower() for label, _ in lines]
    if labels.count(labels[0]) == 1:  # A title or a header.
        lines, labels = lines[1:], labels[1:]
    names = sorted(set(labels))
    return [text.strip() for _, text in lines], torch.tensor([names.index(n) for n in labels])


def corrupted(answers: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """With that share of the answers drawn afresh: a uniform class, or a standard normal number."""
    hit = torch.randperm(len(answers), generator=generator) < share * len(answers)
    if answers.is_floating_point():
        return torch.where(hit[:, None], torch.randn(answers.shape, generator=generator), answers)
    drawn = torch.randint(int(answers.max()) + 1, answers.shape, generator=generator)
    return torch.where(hit, drawn, answers)


def _standardised(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    return ((x - x.mean(0)) / x.std(0)).float()
