import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch.nn.functional as F

from iclscope import load_model, load_readings
from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.seeds import stream
from iclscope.training.config import build_task
from iclscope.training.stored import stored_config

STORED = Path(__file__).parents[1] / "runs/format-1"


def test_readings_are_what_pandas_reads_from_the_file_with_the_runs_name(finished):
    table = load_readings(str(finished.path), STORED / "ivon")
    assert list(table.run.unique()) == ["finished", "ivon"]
    plain = pd.read_json(finished.path / "metrics.jsonl", lines=True, precise_float=True)
    ours = table[table.run == "finished"]
    for name in ("step", "split", "loss", "epistemic"):
        assert ours[name].tolist() == plain[name].tolist()


def test_folders_of_one_name_are_told_apart(finished, tmp_path):
    twin = shutil.copytree(finished.path, tmp_path / "other/finished")
    assert set(load_readings(finished.path, twin).run) == {str(finished.path), str(twin)}


@pytest.mark.parametrize("name", ["new", "laplace", "ivon"])
def test_the_loaded_model_gives_the_runs_last_loss(finished, name):
    folder = finished if name == "new" else RunFolder(STORED / name)
    config = stored_config(folder)
    generator = stream(config.seed, "readings", "ood_val")
    prompts = build_task(config).condition("ood_val", config.readings.prompts, generator).prompts
    loss = F.cross_entropy(load_model(folder.path)(prompts.tokens)[:, -1], prompts.targets[:, -1])
    assert loss.item() == pytest.approx(folder.read().summary["final"]["ood_val"]["loss"], rel=1e-5)


def test_a_folder_with_no_model_is_explained(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        load_model(tmp_path)
    with pytest.raises(UserError, match="no model"):
        load_model(STORED / "monitor")
