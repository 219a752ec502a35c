import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from torch.testing import assert_close

import iclscope
from iclscope.errors import UserError
from iclscope.posteriors.base import PosteriorConfig
from iclscope.posteriors.registry import POSTERIORS
from iclscope.runs.folder import RunFolder
from iclscope.training.loop import train
from iclscope.training.recipes import load_config

pytestmark = pytest.mark.usefixtures("short_probes", "undrawn")


@pytest.fixture
def unreported(monkeypatch):
    """For a test that reads no report, which would take most of its time."""
    monkeypatch.setattr("iclscope.training.loop.measure_for_report", lambda *_: None)
    monkeypatch.setattr("iclscope.report.page.write_report", lambda *_: None)


PEAKS = (
    "device=cpu task.p=3 task.tasks=8 task.examples=12 model.width=32 model.heads=4 "
    "train.steps=200 train.batch_size=32 train.warmup=20 train.precision=float32 "
    "readings.every=20 readings.prompts=128 laplace.prompts=32 laplace.samples=16"
)


def reading(run, step, split="ood_val"):
    (row,) = (r for r in run.readings if (r["step"], r["split"]) == (step, split))
    return row


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("unshaped", "unreported")
def test_the_weights_at_the_peak_are_kept_on_no_budget(tmp_path):
    run = iclscope.run("grok", [*PEAKS.split(), "readings.keep_mb=0"], out=tmp_path)
    peak = run.summary["events"]["eu_peak"]
    assert run.steps == sorted({peak, 180, 200})  # The step before the last is a checkpoint.
    scores = iclscope.evaluate(run.model(peak), run.task)
    assert scores["ood_val"]["accuracy"] == reading(run, peak)["accuracy"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*curvature")
@pytest.mark.parametrize("posterior", POSTERIORS)
@pytest.mark.parametrize("recipe", ["grok", "regression"])
def test_kept_weights_give_their_stored_scores(tiny, tiny_regression, tmp_path, recipe, posterior):
    keys = [*(tiny if recipe == "grok" else tiny_regression), "readings.every=4"]
    keys += [
        f"posterior={posterior}",
        "ensemble.members=2",
    ]
    run = iclscope.run(recipe, [*keys, "readings.prompts=16", "train.steps=8"], out=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    assert run.steps == [0, 4, 8]
    stored = reading(run, 4)
    assert stored["epistemic"] > 0
    loss = iclscope.evaluate(run.model(4), run.task)["ood_val"]["loss"]
    samples = load_config(recipe, keys).method.samples
    scores = iclscope.evaluate(run.posterior(4), run.task, samples=samples)
    epistemic = scores["ood_val"]["epistemic"]
    assert (loss, epistemic) == pytest.approx((stored["loss"], stored["epistemic"]), rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("unreported")
def test_an_ensembles_first_member_is_the_plain_run(finished, tiny, tmp_path):
    run = iclscope.run(
        "grok", [*tiny, "posterior=ensemble", "ensemble.members=2"], out=tmp_path / "e"
    )
    assert_close(run.model().state_dict(), iclscope.load_model(finished.path).state_dict())


@pytest.mark.slow
def test_an_ensemble_resumes_exactly(tiny_config, tmp_path, outcome, interrupt_at):
    config = tiny_config("posterior=ensemble", "ensemble.members=2")
    whole, parts = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "parts")
    train(config, whole)
    with pytest.raises(KeyboardInterrupt):
        train(config, parts, interrupt_at(5))
    train(config, parts)
    assert outcome(parts) == outcome(whole)


@pytest.mark.slow
def test_a_posterior_is_one_class_and_one_line(tiny, tmp_path, monkeypatch):
    class Tempered:
        """Two samples: the model, and the model at another temperature."""

        def __init__(self, training, temperature):
            self.training, self.temperature = training, temperature

        def fit(self, batches):
            return self

        def predict(self, x, samples=64, *, seed=0):
            return self.predict_with_point(x)[1]

        def predict_with_point(self, x, samples=64, *, seed=0):
            logits = self.training.forward(self.training.models[0], x)
            return logits, self.training.likelihood.split([logits, logits / self.temperature])

        def diagnostics(self):
            return {"temperature": self.temperature}

        def state_dict(self):
            return {}

        def load_state_dict(self, state_dict):
            pass

    @dataclass(frozen=True)
    class TemperedConfig(PosteriorConfig):
        phrase = "two temperatures"
        temperature: float = 1.0

        def build(self, training):
            return Tempered(training, self.temperature)

    monkeypatch.setitem(POSTERIORS, "tempered", TemperedConfig)
    keys = [*tiny, "posterior=tempered", "tempered.temperature=0.1"]
    run = iclscope.run("grok", keys, out=tmp_path)
    assert reading(run, 12)["temperature"] == 0.1
    assert reading(run, 12)["epistemic"] > 1e-3
    assert isinstance(run.posterior(4), Tempered)
    assert "two temperatures" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("unreported")
def test_the_weights_stay_within_their_budget(finished, tiny, tmp_path):
    budget = 5.5 * size_of(finished.weights) / 4
    keys = [*tiny, "readings.every=1", f"readings.keep_mb={budget / 1e6}"]
    run = iclscope.run("grok", keys, out=tmp_path / "thin")
    assert size_of(run.path / "weights") <= budget
    assert {0, 8, 12} <= set(run.steps)
    with pytest.raises(UserError, match="keeps no weights of step 1"):
        run.model(1)


@pytest.mark.slow
def test_a_finished_run_trains_on(finished, tiny):
    before = iclscope.load_run(finished.path).readings
    run = iclscope.run("grok", [*tiny, "train.steps=20"], out=finished.path)
    assert run.readings[: len(before)] == before
    assert run.steps == [0, 4, 8, 12, 16, 20]
    assert finished.read().probes["context"]["step"] == 20
    with pytest.raises(UserError, match=r"train\.steps"):
        iclscope.run("grok", [*tiny, "train.steps=16"], out=finished.path)


@pytest.mark.slow
@pytest.mark.usefixtures("unreported")
def test_a_run_starts_from_anothers_weights(finished, tiny, tmp_path):
    keys = [*tiny, f"train.start_from={finished.path}", "train.start_step=8", "seed=1"]
    run = iclscope.run("grok", keys, out=tmp_path / "next")
    assert_close(run.model(0).state_dict(), iclscope.load_run(finished.path).model(8).state_dict())
    with pytest.raises(UserError, match="does not fit the model"):
        iclscope.run("grok", [*keys, "model.width=8"], out=tmp_path / "narrow")
    assert not (tmp_path / "narrow").exists()


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [["checkpoints"], ["checkpoints", "weights"]])
def test_deleting_weights_does_not_train_over_the_results(finished, tiny, deleted, monkeypatch):
    before = (finished.path / "summary.json").read_bytes()
    for name in deleted:
        shutil.rmtree(finished.path / name)
    monkeypatch.setattr("iclscope.training.trainer.Trainer.step", pytest.fail)
    iclscope.run("grok", tiny, out=finished.path)
    assert (finished.path / "summary.json").read_bytes() == before


@pytest.mark.slow
def test_a_run_outlasts_a_change_of_directory_and_stops_if_moved(
    tiny_config, tmp_path, monkeypatch, finished, outcome
):
    class Meddler:
        def started(self, *_):
            pass

        def advanced(self, step, rows):
            if step == 1:
                monkeypatch.chdir(finished.path)
            if step == 5:
                (tmp_path / "run").rename(tmp_path / "moved")

    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="was moved"):
        train(tiny_config(), RunFolder(Path("run")), Meddler())
    assert not [*tmp_path.glob("**/run")]
    assert iclscope.load_run(tmp_path / "moved").steps == [0, 4]
    train(tiny_config(), moved := RunFolder(tmp_path / "moved"))
    assert outcome(moved)["metrics.jsonl"] == outcome(finished)["metrics.jsonl"]


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_the_training(tiny, tmp_path):
    command = [sys.executable, "-m", "iclscope", "run", "grok", *tiny, "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert iclscope.load_run(tmp_path).summary["steps"] == 12
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_a_run_gives_its_figures_and_its_page(finished, ask):
    run = iclscope.load_run(finished.path)
    assert run.summary == ask("show", run.path)
    assert isinstance(run.figure("training"), Figure)
    assert {"training", "probe-context"} <= set(run.figures)
    assert run._repr_html_().startswith("<iframe srcdoc=")
    with pytest.raises(UserError, match="training"):
        run.figure("trainnig")


def test_attention_patterns_are_those_of_pytorchs_own_layer(finished):
    run = iclscope.load_run(finished.path)
    model, tokens = run.model(), run.task.sample("train", 3).tokens
    patterns, block = model.attention(tokens), model.blocks[0]
    peer = torch.nn.MultiheadAttention(16, 2, bias=False, batch_first=True)
    peer.in_proj_weight.data = torch.cat([block.query.weight, block.key.weight, block.value.weight])
    x, future = block.attention_norm(model.embedding(tokens)), torch.ones(6, 6).triu(1).bool()
    assert patterns.shape == (2, 3, 2, 6, 6)
    assert_close(patterns[0], peer(x, x, x, attn_mask=future, average_attn_weights=False)[1])
