import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from iclscope.intervals import judge, t_interval
from iclscope.studies import training
from iclscope.studies.base import StudySpec
from iclscope.studies.catalogue import STUDIES
from iclscope.studies.ginc import answers, depth, order
from iclscope.tasks.hmm.prompting import FewShot
from iclscope.training.trainer import Trainer

GINC = [name for name in STUDIES if name.startswith("ginc-")]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.mark.parametrize("name", ["ginc-accuracy", "ginc-unseen", "ginc-order", "ginc-vocabulary"])
@pytest.mark.usefixtures("unshaped", "unprinted")
def test_a_study_trains_its_runs_and_reuses_them(cli, tiny_ginc, out, monkeypatch, name):
    # Reports are tested with `run`.
    monkeypatch.setattr("iclscope.report.page.write_report", lambda _, f: f.report.touch())
    monkeypatch.setattr(order, "_SETS", 2)
    monkeypatch.setattr("iclscope.tasks.hmm.task.EXAMPLES", (0, 4))
    keys = [*tiny_ginc, "--workers=0"]
    if name == "ginc-vocabulary":
        keys.remove("task.vocabulary=12")  # The study sets it.
    result = cli("reproduce", name, *keys, "--seeds", "0,1", "--out", out, "--json")
    record = json.loads(result.out)
    assert all("2 seeds" in claim["evidence"] for claim in record["claims"])
    assert record["claims"][0]["rule"].replace("'", "&#39;") in Path(record["report"]).read_text()
    assert json.loads((out / name / "result.json").read_text())["rows"] == record["rows"]
    assert "model.width=16" in record["departures"]
    if name == GINC[0]:
        again = cli("reproduce", name, *keys, "--seeds", "0,1", "--out", out, "--json")
        assert ("[1/2]" in again.err, again.out) == (False, result.out)


def test_equal_runs_of_two_studies_are_one_folder():
    spec = StudySpec("laptop", Path("study"), Path("runs"))
    variants = {"plain": (), "spelt out": ("task.vocabulary=50",), "other": ("task.vocabulary=60",)}
    (a,), (b,), (c,) = training.plan_runs(spec, "ginc", variants, [1]).values()
    assert a[1] == b[1] == Path("runs/ginc_seed=1") != c[1]


def paper_configs():
    spec, found = StudySpec("paper", Path("study"), Path("runs")), {}
    for name in GINC:
        module = import_module(f"iclscope.studies.{STUDIES[name].function.partition(':')[0]}")
        variants = getattr(module, "VARIANTS", {"paper": {"": ()}})["paper"]
        for ((config, path),) in training.plan_runs(spec, "ginc-paper", variants, [0]).values():
            found[path.name] = config
    return [pytest.param(config, id=name) for name, config in found.items()]


@pytest.mark.parametrize("config", paper_configs())
def test_each_model_of_the_paper_takes_steps_at_its_full_size(config):
    """On one short window, since a whole batch takes minutes on a CPU."""
    task = replace(
        config.task, window=8, examples=0, example_length=3, document_length=9, documents=1
    )
    train = replace(config.train, batch_size=1, precision="float32")
    trainer = Trainer.restore(replace(config, task=task, train=train), None)
    first, second = (trainer.step(step).item() for step in (1, 2))
    assert config.model.width == 768
    assert second < first


def test_a_claim_on_several_intervals_needs_them_all():
    assert judge((1, 2), (-1, 2)) == "inconclusive"
    assert judge((1, 2), (-2, -1)) == "does not hold"


def test_the_interval_over_seeds_is_students():
    values = np.array([0.3, 0.1, 0.25, 0.4])
    assert t_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_accuracy_is_read_where_the_loss_first_reaches_the_level():
    losses, accuracies = [4.0, 2.0, 1.0, 1.6, 0.5], [0.0, 0.2, 0.6, 0.0, 0.9]
    assert depth.accuracy_at(losses, accuracies, 1.5) == pytest.approx(0.4)
    assert depth.accuracy_at(losses, accuracies, 0.5) == 0.9
    assert depth.accuracy_at(losses, accuracies, 4.0) == 0.0


def test_a_model_that_copies_its_first_example_is_right_in_a_third_of_the_orders():
    examples = torch.tensor([[[1], [2], [3]], [[3], [3], [3]]])
    prompts = FewShot(torch.zeros(2).long(), examples, examples[:, 0], torch.eye(4)[[2, 2]])
    found = order.accuracy_by_order(lambda text: torch.eye(4)[text[:, 0]], prompts, 0)
    assert found == [0, 0, 1, 1, 0, 0]


def test_the_gain_from_examples_is_over_the_same_test_inputs_alone():
    examples, tests = torch.tensor([2, 2, 2, 1]), torch.tensor([2, 3, 3, 3])
    optimal = torch.eye(4)[[2] * 4]
    prompts = FewShot(torch.zeros(4).long(), examples[:, None, None], tests[:, None], optimal)
    assert answers.gain_from_examples(lambda text: torch.eye(4)[text[:, 0]], prompts, 0) == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ginc-dept", "Did you mean ginc-depth?"),
        ("ginc-depth --scale huge", "Choose laptop or paper"),
        ("ginc-depth model.layers=3", "The study itself sets model.layers"),
        ("grok-noise task=mine:Task", "The study itself sets task."),
        ("ginc-depth seed=3", "Use --seeds"),
        ("ginc-depth --seeds 1,1", "repeats a seed"),
        ("ginc-depth --seeds a", "whole numbers"),
        ("ginc-depth --model gpt2", "no use for --model"),
        ("ginc-depth task.mixture=m.json", "Leave task.mixture out"),
        ("theorem-1 train.steps=3", "trains no model"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(cli, arguments, message):
    result = cli("reproduce", *arguments.split())
    assert (result.status, message in result.err, Path("studies").exists()) == (2, True, False)


def test_with_no_name_the_studies_are_listed(cli):
    assert all(name in cli("reproduce").out for name in STUDIES)
