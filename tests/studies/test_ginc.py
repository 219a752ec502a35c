import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from iclscope.errors import UserError
from iclscope.runs.folder import RunFolder
from iclscope.studies import training
from iclscope.studies.base import StudySpec
from iclscope.studies.catalogue import STUDIES
from iclscope.studies.ginc import accuracy, answers, depth, order
from iclscope.studies.reproduce import read_study
from iclscope.tasks.hmm.prompting import FewShot
from iclscope.training.costs import Costs
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer

_ON_THE_RELEASE = ("ginc-released", "ginc-size")
GINC = [name for name in STUDIES if name.startswith("ginc-") and name not in _ON_THE_RELEASE]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ginc-accuracy", "ginc-unseen", "ginc-order", "ginc-vocabulary"])
@pytest.mark.usefixtures("unshaped", "unsaved")
def test_a_study_trains_its_runs_and_reuses_them(cli, tiny_ginc, out, monkeypatch, name):
    # Reports are tested with `run`.
    monkeypatch.setattr("iclscope.report.page.write_report", lambda _, f, *__: f.report.touch())
    monkeypatch.setattr("iclscope.training.loop.measure_for_report", lambda *_: None)
    monkeypatch.setattr(accuracy, "_VOCABULARIES", (50, 150))
    monkeypatch.setattr(order, "_SETS", 2)
    monkeypatch.setattr("iclscope.tasks.hmm.task.EXAMPLES", (0, 4))
    keys = [*tiny_ginc, "train.steps=6", "--workers=0"]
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
    spec = StudySpec("ginc-accuracy", "laptop", Path("study"), Path("runs"))
    variants = {"plain": (), "spelt out": ("task.vocabulary=50",), "other": ("task.vocabulary=60",)}
    (a,), (b,), (c,) = training.plan_runs(spec, "ginc", variants, [1]).values()
    assert a[1] == b[1] == Path("runs/ginc_seed=1") != c[1]


def test_a_study_finds_its_run_under_another_name(ask, tiny_ginc, monkeypatch):
    monkeypatch.setattr("iclscope.sweeps.estimate._time", lambda *_: Costs(1, 1, 1))
    command = ("reproduce", "ginc-accuracy", *tiny_ginc, "readings.probes=false", "--seeds", 0)
    (planned,) = ask(*command, "--dry-run")["runs"]
    config = load_config("ginc", [*tiny_ginc, "readings.probes=false", "model.kind=transformer"])
    RunFolder(Path("studies/runs/renamed")).path.mkdir(parents=True)
    RunFolder(Path("studies/runs/renamed")).write_config(asdict(config))
    (found,) = ask(*command, "--dry-run")["runs"]
    assert planned["dir"] != found["dir"] == str(Path("studies/runs/renamed"))
    assert ask(*command[:-1], 1, "--dry-run")["runs"][0]["dir"] != found["dir"]


@pytest.mark.slow
@pytest.mark.usefixtures("unshaped")
def test_the_papers_models_are_planned_and_take_steps_at_their_full_width(paper_plan):
    configs = [config for name in GINC for config in paper_plan(name)]
    assert {config.model.width for config in configs} == {768}
    depths = {c.model.layers for c in configs if c.model.kind == "transformer"}
    assert depths == {4, 12, 16}
    by_depth = sorted(configs, key=lambda config: -config.model.layers)
    for config in {config.model.kind: config for config in by_depth}.values():
        # The shallowest of each kind, on one short window: a whole batch takes minutes on a CPU.
        task = replace(
            config.task, window=8, examples=0, example_length=3, document_length=9, documents=1
        )
        train = replace(config.train, batch_size=1, precision="float32")
        trainer = Trainer.restore(replace(config, task=task, train=train), None)
        first, second = (trainer.step(step).item() for step in (1, 2))
        assert second < first


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--scale paper --workers 2", "about 2.0 days on this machine: 4 of 4 runs are left"),
        ("--scale paper --on slurm", "not timed here"),
        ("--workers 2", None),
    ],
)
def test_the_papers_scale_says_its_cost_before_it_trains(cli, monkeypatch, flags, words):
    def stop(*_):
        raise UserError("Training began.")

    monkeypatch.setattr("iclscope.sweeps.estimate._time", lambda *_: Costs(86_400 / 6250, 0, 0))
    monkeypatch.setattr(training, "run_sweep", stop)
    printed = cli("reproduce", "ginc-accuracy", "--seeds", "8,9,10,11", *flags.split()).err
    before, began, _ = " ".join(printed.split()).partition("Training began.")
    assert began
    assert words in before if words else "cost" not in before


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
        ("theorem-1 --dry-run", "Leave out --dry-run"),
        ("theorem-1 --workers 2", "Leave out --workers"),
        ("bayes-through-training --scale paper", "one size"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(cli, arguments, message):
    result = cli("reproduce", *arguments.split())
    assert (result.status, message in result.err, Path("studies").exists()) == (2, True, False)


@pytest.mark.slow
def test_with_no_name_the_studies_are_listed(cli):
    assert all(name in cli("reproduce").out for name in STUDIES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade iclscope"),
        ({"claims": [{"name": "a claim with no verdict"}]}, "Move it away"),
        ({"study": None}, "Move it away"),
    ],
)
def test_a_stored_result_opens_and_another_file_is_left_alone(refusal, change, message):
    claim = {"name": "a", "paper": "b", "rule": "c", "verdict": "holds", "evidence": "d"}
    stored = {
        "format_version": 1,
        "iclscope": "0.1.0",
        "study": "theorem-1",
        "scale": "laptop",
        "claims": [claim],
        "departures": [],
        "rows": [{"examples": 0}],
    }
    path = Path("studies/theorem-1/result.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(stored))
    assert read_study(path.parent)["rows"] == stored["rows"]
    path.write_text(json.dumps(stored | change))
    assert message in refusal("reproduce", "theorem-1")
    assert json.loads(path.read_text()) == stored | change
