import errno
import itertools
import json
import os
import signal
from dataclasses import replace

import pytest
import torch

from iclscope import hardware
from iclscope.errors import UserError
from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.tasks.modular.task import ModularTask
from iclscope.training.loop import train
from iclscope.training.recipes import load_config


@pytest.fixture
def run(tmp_path):
    def run(config, name, callback=None):
        folder = RunFolder(tmp_path / name)
        train(config, folder, callback)
        return folder

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "signals", "saved"),
    [
        ("train.optimizer=muon", [signal.SIGINT], 6),
        ("train.optimizer=adamw model.tied=true task.layout=tokens", [signal.SIGTERM], 6),
        ("posterior=ivon train.micro_batch=3", [signal.SIGINT], 6),
        ("train.precision=bfloat16 model.positions=rotary", [signal.SIGINT] * 2, 4),
    ],
)
@pytest.mark.usefixtures("short_probes", "unshaped")
def test_an_interrupted_run_resumes_bit_for_bit(
    tiny_config, run, outcome, tmp_path, keys, signals, saved, interrupt_at
):
    config = tiny_config(*keys.split())
    with pytest.raises(KeyboardInterrupt):
        run(config, "broken", interrupt_at(5, signals))
    assert RunFolder(tmp_path / "broken").read().summary["steps"] == saved
    assert outcome(run(config, "broken")) == outcome(run(config, "whole"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformer", "lstm"])
@pytest.mark.parametrize("posterior", ["laplace", "ivon"])
@pytest.mark.usefixtures("short_probes", "unshaped")
def test_both_models_learn_documents_under_both_posteriors_and_resume(
    tiny_ginc, run, outcome, kind, posterior, interrupt_at
):
    keys = f"model.kind={kind}", f"posterior={posterior}", "train.steps=60", "readings.every=30"
    config = load_config("ginc", [*tiny_ginc, *keys])
    with pytest.raises(KeyboardInterrupt):
        run(config, "broken", interrupt_at(5))
    whole = run(config, "whole")
    assert outcome(run(config, "broken")) == outcome(whole)
    first, _, last = whole.read().rows_of("train")
    assert last["sequence_loss"] < first["sequence_loss"] - 0.3
    assert 0 < last["epistemic"] < last["total"]


@pytest.mark.slow
@pytest.mark.usefixtures("short_probes", "unshaped")
def test_a_disk_that_fills_at_any_write_loses_nothing(tiny_config, run, outcome, monkeypatch):
    config = tiny_config("train.steps=4", "readings.every=2", "readings.prompts=8")
    expected, fsync = outcome(run(config, "whole")), os.fsync
    for allowed in itertools.count():
        writes = itertools.count()

        def fill(descriptor, writes=writes, allowed=allowed):
            if next(writes) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fill)
        try:
            run(config, f"full-{allowed}")
            break
        except OSError:
            monkeypatch.setattr(os, "fsync", fsync)
        assert outcome(run(config, f"full-{allowed}")) == expected
    assert allowed == 2 + 3 * 7 + 2  # Config and set-up, seven files a reading, and two probes.


@pytest.mark.slow
def test_a_resumed_run_keeps_its_precision_and_threads(tiny_config, run, monkeypatch, interrupt_at):
    config, threads = tiny_config("train.precision=auto"), torch.get_num_threads()
    monkeypatch.setattr("iclscope.training.trainer._BFLOAT16_WIDTH", 0)
    monkeypatch.setattr(hardware, "_has_bfloat16", lambda _: True)
    with pytest.raises(KeyboardInterrupt):
        run(config, "run", interrupt_at(5))
    monkeypatch.setattr(hardware, "_has_bfloat16", lambda _: False)
    torch.set_num_threads(threads + 1)
    used = load_checkpoint(run(config, "run").checkpoints).hardware
    assert (used["precision"], used["threads"]) == ("bfloat16", threads)
    assert torch.get_num_threads() == threads + 1  # The caller's own count is back.


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["laplace", "ivon"])
@pytest.mark.usefixtures("short_probes", "unshaped")
def test_readings_do_not_change_training(tiny_config, run, posterior):
    often, seldom = (
        load_checkpoint(run(tiny_config(f"posterior={posterior}", key), key).checkpoints).state
        for key in ("readings.every=1", "readings.every=100")
    )
    torch.testing.assert_close(often["model"], seldom["model"], atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("short_probes", "unshaped")
def test_few_tasks_are_called_memorising_whatever_the_held_out_labels(
    tiny_config, run, monkeypatch
):
    keys = "task.p=7 task.tasks=2 task.examples=8 model.width=32 train.batch_size=32"
    config = tiny_config(*keys.split(), "train.steps=700", "readings.every=100")
    honest, condition = run(config, "honest").read(), ModularTask.condition

    def mislabelled(self, *arguments, **probed):
        drawn = condition(self, *arguments, **probed)
        wrong = drawn.prompts.targets.roll(0 if arguments[0] == "train" else 1, 0)
        return replace(drawn, prompts=replace(drawn.prompts, targets=wrong))

    monkeypatch.setattr(ModularTask, "condition", mislabelled)
    blind = run(config, "blind").read()
    assert honest.summary["final"]["train"]["accuracy"] > 0.9
    assert honest.summary["final"]["ood_val"]["accuracy"] < 0.4
    assert blind.series("ood_val", "loss") != honest.series("ood_val", "loss")
    estimates = [[row["estimated_skill"] for row in r.rows_of("ood_val")] for r in (blind, honest)]
    assert estimates[0] == estimates[1]
    assert blind.summary["label_free_phase"] == honest.summary["phase"] == "memorising"
    assert blind.series("ood_val", "epistemic") == honest.series("ood_val", "epistemic")


def test_a_different_config_never_overwrites_a_run(tiny_config, finished, outcome):
    before = outcome(finished), finished.config_file.read_bytes()
    with pytest.raises(UserError, match=r"different run \(seed=0, not 1\)"):
        train(tiny_config("seed=1"), finished)
    assert (outcome(finished), finished.config_file.read_bytes()) == before


@pytest.mark.slow
def test_a_stored_config_repeats_its_run(tiny_config, finished, run, outcome):
    config = load_config(str(finished.config_file))
    assert config == tiny_config()
    assert outcome(run(config, "again")) == outcome(finished)


@pytest.mark.slow
@pytest.mark.usefixtures("short_probes")
def test_the_paper_recipe_takes_steps_and_readings_at_full_size(run, device):
    keys = (
        f"device={device} train.steps=1 train.batch_size=2 train.micro_batch=1 "
        "readings.prompts=2 laplace.prompts=2"
    )
    folder = run(load_config("grok-paper", keys.split()), "paper")
    result = folder.read()
    assert result.setup["weights"] == 6 * 12 * 512**2 + 13 * 512 + 29 * 512
    assert {entry["key"] for entry in result.setup["departures"]} == {
        "train.steps",
        "train.batch_size",
    }
    assert result.series("ood_val", "positions") == [64, 64]
    assert json.loads((folder.path / "summary.json").read_text())["phase"] == "untrained"
