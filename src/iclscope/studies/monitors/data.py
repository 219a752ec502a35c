"""The study's real data: scikit-learn's bundled tables, and a user's copy of SST-2 and TREC."""

from pathlib import Path

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.files.tables import ColumnSpec, read_table
from iclscope.seeds import stream

TEXTS = {"sst2": "sst2/stsa.binary.train", "trec": "trec/train.txt"}
_SOURCES = {"tumours": "breast_cancer", "tumour size": "breast_cancer", "digit value": "digits"}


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
    remedy = (
        f"The training file of {name} has thousands of lines, each a label, a space and a text. "
        "Put that file there."
    )
    rows = read_table(path, ColumnSpec(str(path), ["text", "label"], remedy=remedy)).rows.values()
    if len(rows) < 3000:
        raise UserError(f"{path} has only {len(rows):,} rows. {remedy}")
    texts = [row.get("text", "").strip() for row in rows]
    labels = [row.get("label", "").strip().lower() for row in rows]
    names = sorted(set(labels))
    return texts, torch.tensor([names.index(label) for label in labels])


def corrupted(answers: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """With that share of the answers drawn afresh: a uniform class, or a standard normal number."""
    hit = torch.randperm(len(answers), generator=generator) < share * len(answers)
    if answers.is_floating_point():
        return torch.where(hit[:, None], torch.randn(answers.shape, generator=generator), answers)
    drawn = torch.randint(int(answers.max()) + 1, answers.shape, generator=generator)
    return torch.where(hit, drawn, answers)


def _standardised(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    return ((x - x.mean(0)) / x.std(0)).float()
