"""`restore_best`: whose weights it loads, what it leaves alone, and that it does no harm."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn
from torch.testing import assert_close

from iclscope import Monitor
from iclscope.runs.folder import RunFolder

FORMAT_2 = Path(__file__).parents[1] / "runs/format-2/monitor"


def begin(seed=0, labelled=False, watch=lambda model: model, **options):
    torch.manual_seed(seed)
    x, new = torch.randn(2, 200, 4)
    y, truth, model = x[:, :3].argmax(1), new[:, :3].argmax(1), nn.Linear(4, 3)
    optimizer, watched = torch.optim.Adam(model.parameters(), 0.2), watch(model)
    options = {"keep_best": True, "samples": 2, "labels": truth if labelled else None} | options

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return copy.deepcopy(model.state_dict())

    monitor = Monitor(watched, seen=(x, y), held_out=new, **options)
    return SimpleNamespace(model=model, watched=watched, monitor=monitor, train=train)


@pytest.mark.parametrize("labelled", [False, True])
def test_training_since_the_last_reading_is_not_undone(labelled):
    run = begin(labelled=labelled, every=1000)
    for step in range(31):
        run.monitor.tick(step)
        trained = run.train(step < 30)
    assert run.monitor.restore_best() == 30 == run.monitor.restore_best()
    assert_close(run.model.state_dict(), trained, atol=0, rtol=0)
    assert [reading.step for reading in run.monitor.history] == [0, 30]


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(("ruin", "read"), [(0, False), (0, True), (torch.nan, False)])
def test_a_model_that_has_collapsed_goes_back(labelled, ruin, read):
    run = begin(labelled=labelled)
    run.monitor.observe(0)
    trained = run.train(30)
    run.monitor.observe(30)
    run.model.weight.data.fill_(ruin)
    for step in (40, 50) if read else ():
        run.monitor.observe(step)
    assert run.monitor.restore_best() == 30
    assert_close(run.model.state_dict(), trained, atol=0, rtol=0)
    assert len(run.monitor.history) == 2 + 2 * read


def test_an_average_that_takes_no_gradient_is_kept_too():
    run = begin(watch=lambda model: copy.deepcopy(model).requires_grad_(False))
    run.watched.load_state_dict(trained := run.train(30))
    run.monitor.observe(30)
    run.watched.weight.zero_()
    assert run.monitor.restore_best() == 30
    assert_close(run.watched.state_dict(), trained, atol=0, rtol=0)


def test_two_monitors_with_one_out_each_restore_their_own(tmp_path):
    runs, trained = [begin(seed, out=tmp_path) for seed in (0, 1)], []
    for run in runs:
        run.monitor.observe(0)
        trained.append(run.train(30))
        run.monitor.observe(30)
    for run, own in zip(runs, trained, strict=True):
        run.model.weight.data.zero_()
        run.monitor.restore_best()
        assert_close(run.model.state_dict(), own, atol=0, rtol=0)
    with pytest.warns(UserWarning, match="Another Monitor.*Give each its own out"):
        runs[0].monitor.observe(40)
    stored = RunFolder(tmp_path).read()
    assert stored.rows == runs[1].monitor.state_dict()["rows"]
    assert_close(load_file(tmp_path / "weights" / stored.summary["best_weights"]), trained[1])


def test_a_users_files_among_the_weights_are_kept(tmp_path):
    run = begin(out=tmp_path)
    run.monitor.observe(0)
    theirs = [tmp_path / f"weights/step-{step}.safetensors" for step in ("7", "00000010")]
    for path in theirs:
        path.write_text("mine")
    for step in (10, 20, 30):
        run.train(10)
        run.monitor.observe(step)
    assert [path.read_text() for path in theirs] == ["mine", "mine"]
    assert len([*tmp_path.glob("weights/*.safetensors")]) == len(theirs) + 2


def test_damaged_weights_are_named_and_never_loaded(tmp_path):
    run = begin(out=tmp_path)
    run.train(30)
    run.monitor.observe(30)
    (path,) = tmp_path.glob("weights/*")
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    run.model.weight.data.zero_()
    with pytest.raises(ValueError, match=f"{path.name} is truncated or damaged"):
        run.monitor.restore_best()
    assert not run.model.weight.any()


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_folder_and_a_state_of_format_2_restore_and_go_on(tmp_path, ask, undrawn, taken_over):
    out = shutil.copytree(FORMAT_2 / "run", tmp_path / "run")
    state, data = (
        json.loads((FORMAT_2 / "state.json").read_text()),
        load_file(FORMAT_2 / "data.safetensors"),
    )
    best = ask("show", out)["best_step"]
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    options = {"seen": (data["x"], data["y"]), "held_out": data["new"], "keep_best": True}
    if taken_over:
        Monitor(model, **options, out=out).observe(0)
    monitor = Monitor(model, **options, out=out)
    monitor.load_state_dict(state)
    load_model(model, out / "weights/step-00000300.safetensors")
    monitor.observe(310)
    assert monitor.restore_best() == best < 300
    assert_close(model.state_dict(), load_file(out / f"weights/step-{best:08d}.safetensors"))
    assert RunFolder(out).read().steps == [0, 20, 300, 310]
