"""A stored run back in Python. Nothing here runs code that a folder names."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from iclscope import settings
from iclscope.errors import UserError
from iclscope.files.extras import require
from iclscope.models import MODELS
from iclscope.models.base import SequenceModel
from iclscope.models.config import ModelConfig
from iclscope.prompts import Layout
from iclscope.runs.folder import RunFolder, distinct_names
from iclscope.training.opening import (
    build_task,
    check_same_model,
    latest_checkpoint,
    stored_config,
    stored_keys,
)

if TYPE_CHECKING:
    import pandas


def load_readings(*folders: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A row for each `run`, `step` and `split` of some run folders, with every metric."""
    if not folders:
        raise UserError(
            "No run folder was given. Pass one or more, like load_readings('runs/grok')."
        )
    frame = require("pandas", "pandas").DataFrame
    paths = [Path(folder).expanduser() for folder in folders]
    named = zip(distinct_names(paths), paths, strict=True)
    return frame([{"run": n, **row} for n, path in named for row in RunFolder(path).read().rows])


def load_model(folder: str | os.PathLike[str]) -> SequenceModel:
    """The model at a run's latest checkpoint, on the CPU. For IVON, it has the mean weights.

    It maps tokens, batch × length × fields, to the logits at each answer, or for real-valued
    answers to a mean and a log-variance. Its read-out is `head`.
    """
    stored = RunFolder(Path(folder).expanduser())
    keys = stored_keys(stored)
    checkpoint = latest_checkpoint(stored)
    own = {k.removeprefix("model."): v for k, v in keys.items() if k.startswith("model.")}
    config, shape = settings.build(ModelConfig, own, {}), stored.read_setup().get("layout")
    # Only runs of our own families were ever stored without their layout.
    layout = Layout(**shape) if shape else build_task(stored_config(stored)).layout
    model = MODELS[config.kind](config, layout, torch.Generator())
    check_same_model(model, checkpoint)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(checkpoint.state["model"][name])
    return model.eval()
