import json
import runpy
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()


@pytest.mark.slow
def test_grokking_is_memorising_on_the_plateau_and_generalising_after(example):
    record = example("grokking")
    plateau = [phase for phase, seen, held_out in record if seen > 0.99 and held_out < 0.2]
    assert len(plateau) >= 3
    assert set(plateau) == {"memorising"}
    assert (record[0][0], record[-1][0]) == ("untrained", "generalising")
    assert all(held_out > 0.9 for phase, _, held_out in record if phase == "generalising")


@pytest.mark.slow
def test_lightning_stops_early_once_it_generalises(example):
    last = example("with_lightning").history[-1]
    assert (last.phase, last.step < 1000) == ("generalising", True)


@pytest.mark.slow
def test_gpt2_reads_the_same_live_and_from_its_checkpoints(example):
    live, replayed = example("with_trainer")
    assert live[1:] == replayed
    assert (live[0].phase, live[-1].phase) == ("untrained", "generalising")


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "unshaped", "short_probes")
def test_the_notebooks_models_learn_in_context(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "gru.py", ".")
    names = {"__name__": "__main__"}
    for cell in json.loads((EXAMPLES / "architectures.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    losses, ignoring_the_context = names["losses"], 1 + 0.25 / 2
    assert losses["ridge"] < min(losses["GRU"], losses["transformer"]) < losses["convolution"]
    assert max(losses["GRU"], losses["transformer"]) < 0.55 * ignoring_the_context


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "short_probes")
def test_a_transformers_model_is_a_backbone(ask, tiny_regression):
    keys = [key for key in tiny_regression if not key.startswith(("model.layers", "model.heads"))]
    model = f"model={EXAMPLES}/mamba.py:Mamba"
    assert ask("run", "regression", model, "model.depth=1", *keys, "train.steps=2")["steps"] == 2
