"""A Monitor in a loop, its folder, and its replay of checkpoints."""

import copy
import json
import math
import random
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from iclscope import IVON, Monitor
from iclscope.runs.folder import RunFolder


class Restless(nn.Module):
    """Draws on every global stream and moves a buffer, in evaluation mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x.add_(1e-3 * (random.random() + np.random.rand() + torch.rand(()) + self.calls))


def trained(model, watch, ivon=False):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    model, x = nn.Sequential(Restless(), copy.deepcopy(model)), torch.randn(64, 4)
    data, order = TensorDataset(x, x[:, :3].argmax(1)), torch.Generator().manual_seed(0)
    loader = DataLoader(data, batch_size=16, shuffle=True, generator=order)
    optimizer = IVON(model.parameters(), 0.1, 1e3) if ivon else torch.optim.Adam(model.parameters())
    options = {
        "posterior": optimizer if ivon else None,
        "samples": 2,
        "log": lambda _: torch.rand(1),
    }
    monitor = watch and Monitor(model, seen=loader, held_out=DataLoader(data, 32), **options)
    for step, (inputs, labels) in enumerate([*loader, *loader]):
        with torch.autocast("cpu"):
            assert not monitor or not monitor.observe(step).error

            def closure(inputs=inputs, labels=labels):
                nn.functional.cross_entropy(model(inputs), labels).backward()

            optimizer.step(closure)
        optimizer.zero_grad()
    return model.state_dict() | {"data": x}


@pytest.mark.parametrize("ivon", [False, True])
def test_training_is_the_same_bit_for_bit(classifier, ivon):
    plain, watched = (trained(classifier, watch, ivon) for watch in (False, True))
    assert not torch.equal(plain["1.0.weight"], classifier[0].weight)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)


def test_modes_gradients_and_hooks_are_left_as_they_were(classifier, prompts):
    classifier[1].eval()
    classifier(prompts["seen"]).sum().backward()
    grad = classifier[0].weight.grad.clone()
    Monitor(classifier, **prompts).observe(0)
    assert [part.training for part in classifier] == [True, False, True, True, True]
    assert torch.equal(classifier[0].weight.grad, grad)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in classifier)


def test_a_compiled_model_reads_as_the_plain_one(classifier, prompts):
    expected = Monitor(classifier, **prompts).observe(0)
    assert Monitor(torch.compile(classifier, backend="eager"), **prompts).observe(0) == expected


@pytest.mark.parametrize(("labels", "phase"), [("true", "generalising"), ("random", "memorising")])
def test_it_tells_a_learned_rule_from_memorised_labels(labels, phase):
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
    x, new = torch.randn(2, 2048 if labels == "true" else 256, 16)
    y = (x[:, 0] > 0).long() if labels == "true" else torch.randint(2, (len(x),))
    monitor = Monitor(model, seen=x, held_out=new, every=100, stop_on=phase, patience=2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(500):
        monitor.tick(step)
        if monitor.should_stop:
            break
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert [(r.step, r.phase) for r in monitor.history] == [
        (0, "untrained"),
        (100, phase),
        (200, phase),
    ]


def test_a_failed_reading_warns_and_the_next_one_works(classifier, prompts):
    monitor, weights = Monitor(classifier, **prompts), copy.deepcopy(classifier.state_dict())
    monitor.observe(0)
    for layer in (0, 4):
        classifier[layer].weight.data.fill_(torch.nan)
        with pytest.warns(UserWarning, match="step 1 failed, and training goes on.*NaN"):
            failed = monitor.observe(1)
        assert (failed.phase, math.isnan(failed.epistemic)) == ("untrained", True)
        classifier.load_state_dict(weights)
    assert classifier.training
    assert monitor.observe(2).error is None
    assert [reading.step for reading in monitor.history] == [0, 2]


def test_a_failed_log_or_write_only_warns(classifier, prompts, tmp_path):
    monitor = Monitor(classifier, **prompts, out=tmp_path / "out", log=lambda _: 1 / 0)
    (tmp_path / "out").touch()
    with pytest.warns(UserWarning, match="could not be recorded") as caught:
        assert monitor.observe(0).error is None
    assert len(caught) == 2


def test_too_few_positions_say_how_many_are_needed(classifier, prompts):
    monitor = Monitor(classifier, **prompts, mask=lambda x: x[:, 0] > 9)
    with pytest.warns(UserWarning, match="0 unmasked positions.*Pass more prompts"):
        monitor.observe(0)


def test_it_logs_to_tensorboard(classifier, prompts, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reading = Monitor(classifier, **prompts, out=tmp_path, log="tensorboard").observe(7)
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("monitor/epistemic")
    assert (event.step, event.value) == (7, pytest.approx(reading.epistemic))


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_show_and_the_report_work_on_its_folder(prompts, tmp_path, ask, cli, refusal, real):
    model = type("<b>Mine", (nn.Sequential,), {})(nn.Linear(4, 1 if real else 3))
    monitor = Monitor(model, **prompts, out=tmp_path / "run", noise_variance=1.0 if real else None)
    readings = [monitor.observe(step) for step in (0, 10)[real:]]
    shown = ask("show", "run")
    assert (shown["steps"], shown["phase"]) == (10, "untrained")
    assert shown["final"]["held_out"]["epistemic"] == readings[-1].epistemic
    assert any("confidence stands in for skill" in note for note in shown["caveats"])
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;Mine" in page
    assert "<b>" not in page
    assert "built-in method" not in page
    assert "holds a Monitor's readings" in refusal("probe", "run", "context")


def test_a_resumed_monitor_goes_on_and_a_new_one_loses_nothing(classifier, prompts, tmp_path):
    first, resumed, new = (Monitor(classifier, **prompts, out=tmp_path, every=2) for _ in range(3))
    for step in range(4):
        first.tick(step)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [resumed.tick(step) is None for step in (3, 4)] == [True, False]
    assert resumed.history[:2] == first.history
    assert (stored_steps(tmp_path), (tmp_path / "earlier").exists()) == ([0, 2, 4], False)
    new.observe(1)
    assert (stored_steps(tmp_path), stored_steps(tmp_path / "earlier/1")) == ([1], [0, 2, 4])
    state = first.state_dict()
    for wrong in ({"format_version": 2}, {"rows": [{"step": "one"}]}, {"seconds": None}):
        with pytest.raises(ValueError, match="not a Monitor's state"):
            new.load_state_dict(state | wrong)


def test_it_keeps_out_of_other_folders(classifier, prompts, finished):
    for path in (finished.path, finished.checkpoints, finished.config_file):
        with pytest.raises(ValueError, match="Pass a new or empty folder as out"):
            Monitor(classifier, **prompts, out=path)


def test_replay_gives_the_live_readings_and_the_weights_back(classifier, prompts, tmp_path):
    live = Monitor(classifier, **prompts)
    for step, name in ((0, "v2-step_0-of-99"), (5, "model5"), (20, "model20")):
        classifier[0].weight.data.normal_()
        state = {f"module.{key}": value for key, value in classifier.state_dict().items()}
        safetensors.torch.save_file(state, tmp_path / f"{name}.safetensors")
        live.observe(step)
    (tmp_path / "notes1.txt").touch()
    own = classifier[0].weight.data.normal_().clone()
    assert Monitor(classifier, **prompts).replay(tmp_path) == live.history
    assert torch.equal(classifier[0].weight, own)


def test_replay_opens_shards_with_tied_weights(gpt2, tmp_path):
    ids = torch.randint(20, (16, 8))
    monitor = Monitor(gpt2, seen=ids, held_out=ids)
    expected = monitor.observe(3)
    gpt2.save_pretrained(tmp_path / "checkpoint-3", max_shard_size="8KB")
    gpt2.lm_head.weight.data.zero_()
    assert monitor.replay(tmp_path) == [expected]


def test_replay_warns_if_it_misses_the_start(classifier, prompts, tmp_path):
    monitor = Monitor(classifier, **prompts)
    sure = classifier.state_dict() | {"4.weight": 100 * classifier[4].weight.detach()}
    safetensors.torch.save_file(sure, tmp_path / "step-9.safetensors")
    with pytest.warns(UserWarning, match=r"observe\(0\) before replay"):
        monitor.replay(tmp_path)
    with warnings.catch_warnings(action="error"):
        monitor.observe(0)
        assert monitor.replay(tmp_path)[0].phase != "untrained"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "no checkpoint with a step in its name"),
        ({"step-1.pt": b"never opened"}, "a pickle can run code.*pass load="),
        ({"step-1.safetensors": b"half"}, "truncated or damaged"),
        ({"a1.safetensors": b"", "b1.safetensors": b""}, "both at step 1. Pass a dict"),
        ({"1.safetensors": safetensors.torch.save({"x": torch.ones(1)})}, "such as 0.weight"),
        ({"1.safetensors": safetensors.torch.save({"0.bias": torch.ones(1)})}, "0.bias of shape"),
    ],
)
def test_a_bad_checkpoint_is_named(classifier, prompts, tmp_path, files, words):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=words):
        Monitor(classifier, **prompts).replay(tmp_path)


def test_other_formats_go_to_the_users_own_loader(classifier, prompts, tmp_path):
    paths, asked = [tmp_path / f"epoch=1-step={step}.ckpt" for step in (9, 10)], []
    for path in paths:
        path.touch()
    Monitor(classifier, **prompts).replay(tmp_path, load=lambda _, path: asked.append(path))
    assert asked == paths


def stored_steps(path):
    return RunFolder(path).read().steps


def test_its_folder_survives_a_chdir_and_being_moved_away(
    classifier, prompts, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monitor = Monitor(classifier, **prompts, out="first", log="tensorboard")
    (tmp_path / "elsewhere").mkdir()
    with warnings.catch_warnings(action="error"):
        monitor.observe(0)
        monkeypatch.chdir("elsewhere")
        monitor.observe(1)
    (tmp_path / "first").rename(tmp_path / "second")
    with pytest.warns(UserWarning, match="first was moved away or deleted") as caught:
        monitor.observe(2)
    assert len(caught) == 1
    assert stored_steps(tmp_path / "first") == [0, 1, 2]
    assert stored_steps(tmp_path / "second") == [0, 1]
    assert [*(tmp_path / "first/tensorboard").iterdir()]


def test_a_step_that_restarts_each_epoch_is_counted_on(classifier, prompts):
    monitor, resumed = (Monitor(classifier, **prompts, every=2) for _ in range(2))
    with pytest.warns(UserWarning, match="started again, at 0 after 2") as caught:
        steps = [reading.step for step in [0, 1, 2] * 3 if (reading := monitor.tick(step))]
    assert (steps, len(caught)) == ([0, 2, 4, 6, 8], 1)
    resumed.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
    resumed.tick(0)
    resumed.observe(1)
    assert [reading.step for reading in resumed.history] == [*steps, 10]


def test_going_back_says_that_readings_leave_the_history(classifier, prompts):
    monitor = Monitor(classifier, **prompts, every=1)
    for step in range(4):
        monitor.tick(step)
    with pytest.warns(UserWarning, match="Step 2 comes after step 3"):
        monitor.tick(2)
    assert [reading.step for reading in monitor.history] == [0, 1, 2]


def test_a_late_reading_writes_no_more_than_an_early_one(classifier, prompts, tmp_path):
    import psutil

    def written(monitor, step):
        before = psutil.Process().io_counters().write_chars
        monitor.observe(step)
        return psutil.Process().io_counters().write_chars - before

    if not hasattr(getattr(psutil.Process(), "io_counters", tuple)(), "write_chars"):
        pytest.skip("needs Linux's count of bytes written")
    monitor = Monitor(classifier, **prompts, out=tmp_path)
    early = [written(monitor, step) for step in (0, 1)][-1]
    state = monitor.state_dict()
    rows = [row | {"step": step} for step in range(500) for row in state["rows"][:2]]
    monitor.load_state_dict(state | {"rows": rows})
    assert [written(monitor, step) for step in (500, 501)][-1] < 1.1 * early
