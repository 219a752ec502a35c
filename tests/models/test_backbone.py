from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import iclscope
from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train
from iclscope.training.recipes import load_config

GRU = f"{Path(__file__).parents[2]}/examples/gru.py:GRU"

pytestmark = pytest.mark.usefixtures("undrawn", "short_probes")


class Conv(nn.Module):
    """It has a weight of each number of dimensions, from none to four."""

    def __init__(self, width: int, reach: int = 3):
        super().__init__()
        self.conv, self.mix = nn.Conv1d(width, width, reach), nn.Linear(width, width)
        self.scale, self.plane = nn.Parameter(torch.tensor(1.0)), nn.Conv2d(1, 1, 1)

    def forward(self, x):
        y = self.conv(F.pad(x.mT, (self.conv.kernel_size[0] - 1, 0))).mT
        return x + self.scale * self.mix(self.plane(y[:, None])[:, 0].tanh())


class Noisy(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        scale = 1 + 0.1 * self.calls.item() * (not self.training)
        self.calls += self.training and torch.is_grad_enabled()
        return scale * self.dropout(self.linear(x)).cumsum(1)


def wrapping(function):
    class Wrong(nn.Module):
        def __init__(self, width: int):
            super().__init__()
            self.linear = nn.Linear(width, width)
            self.both = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
            self.across = nn.GRU(width, width)
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return function(self, x)

    return Wrong


def without_heads(keys):
    return [key for key in keys if not key.startswith(("model.heads", "model.layers"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice", ["train.optimizer=muon", "train.optimizer=adamw", "posterior=ivon"]
)
@pytest.mark.filterwarnings("ignore:.*curvature")
def test_training_changes_every_weight(tiny, tmp_path, choice):
    still = [f"{name}.weight_decay=0" for name in ("adamw", "muon", "ivon")]
    keys = [*without_heads(tiny), *still, choice, "train.steps=4"]
    run = iclscope.run("grok", keys, model=Conv, out=tmp_path)
    before, after = (dict(run.model(step).blocks.named_parameters()) for step in (0, 4))
    assert {weight.ndim for weight in after.values()} == {0, 1, 2, 3, 4}
    assert [name for name in before if (before[name] == after[name]).any()] == []


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: self.both(x)[0], "looks ahead"),
        (lambda self, x: x + self.gate * self.both(x)[0], "looks ahead"),
        (lambda self, x: self.linear(x) + 0.01 * x.roll(-1, 1), "looks ahead"),
        (lambda self, x: self.across(x)[0], "batch_first=True"),
        (lambda self, x: self.linear(x)[:, -1], r"gave shape \(3, 16\)"),
        (lambda self, x: self.both(x), "gave a tuple"),
        (lambda self, x: self.linear(x.detach()), "passes no gradient"),
        (lambda self, x: x + self.gate.add_(1), "keeps a state"),
        (lambda self, x: x / 0, "NaN or an infinity"),
        (lambda self, x: self.missing(x), "missing"),
    ],
)
def test_a_broken_backbone_is_refused_before_a_folder_is_made(tiny, tmp_path, forward, cause):
    with pytest.raises(UserError, match=cause):
        iclscope.run("grok", without_heads(tiny), model=wrapping(forward), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_dropout_and_buffers_resume_exactly(tiny, tmp_path, outcome, interrupt_at, device):
    keys = [*without_heads(tiny), f"device={device}", f"model={__file__}:Noisy"]
    config = load_config("grok", keys)
    whole, parts = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "parts")
    train(config, whole)
    with pytest.raises(KeyboardInterrupt):
        train(config, parts, interrupt_at(5))
    torch.manual_seed(1)
    train(config, parts)
    assert outcome(parts) == outcome(whole)
    assert iclscope.load_run(parts.path, model=Noisy).model().blocks.calls == 12


@pytest.mark.slow
def test_a_folder_never_runs_the_code_that_it_names(ask, refusal, tiny):
    Path("mine.py").write_text(
        "from pathlib import Path\nfrom torch import nn\nPath('ran').touch()\n"
        "class Mine(nn.Linear):\n    def __init__(self, width): super().__init__(width, width)\n"
    )
    ask("run", "grok", "model=mine.py:Mine", *without_heads(tiny), "--out", "out")
    Path("ran").unlink()
    assert ask("show", "out")["steps"] == 12
    assert "--model" in refusal("probe", "out", "context")
    assert "model=" in refusal("run", "out/config.yaml", "--out", "again")
    assert not Path("ran").exists()
    assert ask("probe", "out", "context", "--model", "mine.py:Mine", "--step", 4)["step"] == 4


@pytest.mark.slow
def test_its_arguments_are_keys_of_a_sweep(ask, tiny_ginc):
    keys = [f"model={GRU}", "model.depth=1,2", *without_heads(tiny_ginc)]
    runs = ask("sweep", "ginc", *keys, "--workers", 0, "--no-reports")["runs"]
    depths = [len(iclscope.load_run(run["dir"], model=GRU).model().blocks.layers) for run in runs]
    assert depths == [1, 2]


def test_a_key_that_the_class_lacks_is_refused(refusal):
    assert "model.depth" in refusal("run", "regression", f"model={GRU}", "model.dept=1")
