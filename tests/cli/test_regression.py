"""The regression family from the command line."""

from pathlib import Path

import pytest

from iclscope.seeds import stream
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer


@pytest.mark.slow
def test_the_oracle_gives_the_known_losses_and_calibrated_ridge(ask):
    record = ask("oracle", "regression", "task.tasks=1024")
    assert record["ridge"] == pytest.approx(0.374, abs=4 * record["errors"]["ridge"])
    assert record["dmmse"] == pytest.approx(0.63, abs=4 * record["errors"]["dmmse"])
    assert record["ridge"] < record["smoothed"] < record["dmmse"]
    assert record["variances"]["ridge"] == pytest.approx(record["ridge"], rel=0.05)


@pytest.mark.slow
def test_unlimited_laplace_tasks_have_no_dmmse_and_beat_ridge(ask, cli):
    keys = "task.tasks=null", "task.prior=laplace", "task.dim=3", "task.examples=4"
    record = ask("oracle", "regression", *keys, "readings.prompts=1000")
    assert record["dmmse"] is record["smoothed"] is None
    assert record["sampling_error"] < record["ridge"] - record["laplace"]
    assert "Sampling adds" in cli("oracle", "regression", *keys, "readings.prompts=8").out


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_a_run_with_few_tasks_is_found_to_have_memorised_them(ask, cli, tiny_regression):
    keys = (
        "task.tasks=2",
        "task.dim=4",
        "train.steps=600",
        "train.batch_size=64",
        "readings.every=300",
    )
    record = ask("run", "regression", *tiny_regression, *keys, "--out", "run")
    new = record["final"]["ood_val"]
    assert new["distance_memorising"] < new["distance_generalising"]
    assert record["finding"].startswith("The model has memorised its tasks, like dMMSE")
    assert (new["accuracy"], record["events"]["accuracy_90"]) == (None, None)
    assert new["total"] == pytest.approx(new["aleatoric"] + new["epistemic"])
    seen = record["final"]["train"]
    assert seen["aleatoric"] == pytest.approx(seen["loss"], rel=0.5)
    assert "Between the two exact predictors" in Path(record["report"]).read_text()
    printed = cli("probe", "run", "context").out
    assert ("loss" in printed, "accuracy" in printed) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    ["task.tasks=null task.layout=tokens posterior=ivon", "task.prior=laplace model.kind=lstm"],
)
@pytest.mark.usefixtures("unprinted")
def test_an_untrained_run_claims_nothing(ask, tiny_regression, keys):
    record = ask("run", "regression", *tiny_regression, *keys.split(), "train.steps=1")
    assert record["finding"].startswith("The model is not yet near")
    assert record["final"]["ood_val"]["epistemic"] > 0


def test_the_papers_model_takes_steps():
    trainer = Trainer.restore(
        load_config("regression-paper", ["device=cpu", "train.warmup=30"]), None
    )
    batch = trainer.task.batch(4, stream(0))
    losses = []
    for step in range(1, 4):
        losses.append(trainer.members[0].backward(batch).item())
        trainer.members[0].update(step)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("oracle regression train.steps=3", "no effect on the estimators"),
        ("oracle regression task.noise_variance=0", "out of range"),
        ("oracle regression task.tasks=1e9", "task.tasks=null"),
        ("run regression model.tied=true", "Leave model.tied out"),
    ],
)
def test_bad_settings_are_refused(refusal, command, message):
    assert message in refusal(*command.split())
