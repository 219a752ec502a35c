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
RARE_POSITIVES = "5% positives"

_FEWEST_TEXTS = 3000


def table(name: str, seed: int) -> tuple[Float[Tensor, "rows columns"], Tensor]:
    """A table's inputs and answers. Real numbers are standardised, but for pixels, from 0 to 1.

    Args:
        name: `digits`, `tumours`, `wine` or `diabetes`, or one that is made from those. `digit
            value` takes a digit's class for a number. Digits that are `moved` lie anywhere on a
            canvas of 12 × 12, where comparing them pixel by pixel tells little. `tumour size`
            predicts a tumour's worst radius from its ten mean measurements. `5% positives` is
            synthetic: two overlapping classes in 20 columns, of which 6 are informative.
        seed: It draws the synthetic table.
    """
    datasets = require("sklearn.datasets", "studies")
    if name == RARE_POSITIVES:
        x, y = datasets.make_classification(
            2000, 20, n_informative=6, weights=[0.95], class_sep=0.8, random_state=seed
        )
        return torch.tensor(x).float(), torch.tensor(y)
    if "digit" in name:
        x, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
        pixels = x.float() / 16
        return (
            _moved(pixels) if name.startswith("moved") else pixels,
            _standardised(y[:, None].double()) if name.endswith("value") else y,
        )
    source = "breast_cancer" if name.startswith("tumour") else name
    x, y = map(torch.tensor, getattr(datasets, f"load_{source}")(return_X_y=True))
    if name == "tumour size":
        y = x[:, 20]
        x = x[:, :10]
    return _standardised(x), _standardised(y[:, None].double()) if y.is_floating_point() else y


def sentences(folder: Path, name: str) -> tuple[list[str], Int[Tensor, " rows"]]:
    """The texts and classes of SST-2 or TREC, whose lines are a label, a space and a text."""
    path = folder / TEXTS[name]
    remedy = (
        f"The training file of {name} has thousands of lines, each a label, a space and a text. "
        "Put that file there."
    )
    rows = read_table(path, ColumnSpec(str(path), ["text", "label"], remedy=remedy)).rows.values()
    if len(rows) < _FEWEST_TEXTS:
        raise UserError(f"{path} has only {len(rows):,} rows. {remedy}")
    texts = [row.get("text", "").strip() for row in rows]
    labels = [row.get("label", "").strip().lower() for row in rows]
    names = sorted(set(labels))
    return texts, torch.tensor([names.index(label) for label in labels])


def corrupted(answers: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """The answers with a share of them drawn afresh, as a uniform class or a standard normal."""
    hit = torch.randperm(len(answers), generator=generator) < share * len(answers)
    if answers.is_floating_point():
        return torch.where(hit[:, None], torch.randn(answers.shape, generator=generator), answers)
    drawn = torch.randint(int(answers.max()) + 1, answers.shape, generator=generator)
    return torch.where(hit, drawn, answers)


def _moved(digits: Float[Tensor, "rows 64"]) -> Float[Tensor, "rows 144"]:
    corners = torch.randint(5, (len(digits), 2), generator=stream(0, "corners")).tolist()
    canvases = []
    for image, (left, top) in zip(digits.view(-1, 8, 8), corners, strict=True):
        canvases.append(F.pad(image, (left, 4 - left, top, 4 - top)).flatten())
    return torch.stack(canvases)


def _standardised(x: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    return ((x - x.mean(0)) / x.std(0)).float()
