"""The study on the GINC release: its rules on planted scores, and a tiny pass from end to end."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from iclscope.seeds import stream
from iclscope.studies import training
from iclscope.studies.ginc import paper_table, release, sizes
from iclscope.studies.ginc.release import Scores, read_release
from iclscope.tasks.hmm.concept_file import mixture_json
from iclscope.training.config import build_task
from iclscope.training.recipes import load_config
from tests.tasks.hmm.conftest import released  # noqa: F401


@pytest.fixture(scope="module")
def data(tiny_ginc, tmp_path_factory):
    """A release of tiny concepts, under the names that the authors' has."""
    folder = tmp_path_factory.mktemp("release")
    mixture = build_task(load_config("ginc", tiny_ginc)).mixture
    (folder / "concepts.json").write_text(mixture_json(mixture))
    tokens, _ = mixture.sample(torch.tensor([0, 1, 1]), 20, stream(0, "documents"))
    texts = [" ".join(mixture.vocabulary[token] for token in own) for own in tokens.tolist()]
    (folder / "val.json").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    return folder


def planted(excess, best, gain, unseen_gain, seed):
    """Scores whose prompts are right up to some share, so that cells are paired exactly."""

    def right(cell):
        share = best if cell.split == "id_val" else 0.3
        if cell.examples == 0:
            share -= (gain if cell.split == "id_val" else unseen_gain) + seed / 5000
        return (np.arange(5000) < 5000 * share + seed) * 1.0

    model = {cell: right(cell) for cell in paper_table._prompt_counts(None)}
    return Scores(excess + np.random.default_rng(seed).normal(0, 0.005, 100), model, model)


@pytest.mark.parametrize(("seeds", "over"), [(1, "5,000 prompts"), (3, "3 seeds")])
@pytest.mark.parametrize(
    ("world", "verdicts"),
    [
        ((0.02, 0.97, 0.04, 0.002), ["holds"] * 5),
        ((0.04, 0.94, 0.04, 0.05), [*["does not hold"] * 2, "holds", *["does not hold"] * 2]),
        # A model that learns from no prompt says nothing of unseen concepts.
        ((0.04, 0.94, -0.04, 0), [*["does not hold"] * 3, *["inconclusive"] * 2]),
    ],
)
def test_planted_scores_get_their_verdicts(world, verdicts, seeds, over):
    scores = {"LSTM": [planted(*world, seed) for seed in range(seeds)]}
    claims = paper_table._claims(scores, SimpleNamespace(is_the_papers=True))
    assert [claim["verdict"] for claim in claims] == verdicts
    assert over in claims[1]["evidence"]


def test_our_row_stands_below_the_papers():
    files = SimpleNamespace(is_the_papers=True, exact_losses=np.ones(2))
    table = paper_table._table({"LSTM": [planted(0.02, 0.9, 0.1, 0, 0)]}, {"LSTM": 7}, files)
    *_, papers, ours, _ = ([cell.text for cell in row] for row in table.shown_rows)
    assert papers == ["The paper's LSTM", "–", "–", "91.7", "95.8"]
    assert ours[3:] == ["80.0 ± 1.1", "90.0 ± 0.8"]


def test_an_accuracy_within_noise_of_the_papers_is_inconclusive():
    claim = paper_table._best_accuracy_claim([planted(0, 0.96, 0, 0, 0)])
    assert (claim["verdict"], "more prompts" in claim["evidence"]) == ("inconclusive", True)


def test_the_exact_predictor_has_no_excess_loss(data):
    files = read_release(data)
    task = build_task(load_config("ginc", [f"task.mixture={files.concepts}", "task.smoothing=0"]))
    trainer = SimpleNamespace(
        model=SimpleNamespace(eval=lambda: task.exact["memorising"]),
        hardware=SimpleNamespace(device="cpu"),
        config=SimpleNamespace(train=SimpleNamespace(pass_size=3)),
    )
    losses = release._losses(trainer, files.documents)
    assert losses.tolist() == pytest.approx(files.exact_losses.tolist())


@pytest.mark.usefixtures("unshaped", "unsaved")
def test_other_concepts_get_a_table_without_the_papers_rows(cli, ask, data, monkeypatch):
    monkeypatch.setattr(paper_table, "EXAMPLES", (0, 2))
    monkeypatch.setattr(paper_table, "LENGTHS", (3, 5))
    monkeypatch.setattr("iclscope.tasks.hmm.task._FAMILY", 2)
    monkeypatch.setattr(paper_table, "train_all", partial(training.train_all, reports=False))
    keys = "task.documents=2 task.document_length=90 model.width=8 train.steps=2 readings.prompts=2"
    command = ("reproduce", "ginc-released", *keys.split(), "--data", data, "--limit", 4)
    record = ask(*command, "--workers", 0)
    assert [row[0] for row in record["tables"][0]["rows"]] == ["Our LSTM", "The exact predictor"]
    assert "not the paper's release" in record["departures"][0]
    assert {claim["verdict"] for claim in record["claims"]} == {"inconclusive"}
    assert "have not begun to learn" in record["claims"][0]["evidence"]
    assert not any("model.heads" in own for own in record["departures"])
    assert "Our LSTM" in Path(record["report"]).read_text("utf-8")
    assert "Our LSTM" in Path(record["dir"], "accuracy.tex").read_text("utf-8")
    monkeypatch.setattr(release, "are_right", None)  # The second time, all is in the cache.
    assert "Our LSTM" in cli(*command).out


def test_the_papers_four_models_are_planned(ask, refusal, data, monkeypatch):
    points = []
    monkeypatch.setattr(training, "plan_sweep", lambda found, _: points.extend(found) or {})
    command = ("reproduce", "ginc-released", "--scale", "paper", "--data", data, "--dry-run")
    ask(*command, "--seeds", 9)
    assert [point.job.config.model.layers for point in points] == [4, 12, 16, 6]
    assert "Raise task.window" in refusal(*command, "task.window=700", "task.examples=8")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Pass --data"),
        ("--data .", "has no concepts.json"),
        ("--data gnc", "gnc does not exist"),
        ("--limit 1", "at least 2"),
    ],
)
def test_a_bad_request_is_refused(refusal, flags, words):
    assert words in refusal("reproduce", "ginc-released", *flags.split())
    assert not Path("studies").exists()


def test_documents_of_other_concepts_are_refused(refusal, data):
    mixture = build_task(load_config("ginc")).mixture
    Path("concepts.json").write_text(mixture_json(mixture))
    Path("val.jsonl").write_text((data / "val.json").read_text())
    assert "could have written" in refusal("reproduce", "ginc-released", "--data", ".")


def test_the_papers_own_files_are_recognised(released):  # noqa: F811
    assert read_release(released).is_the_papers


@pytest.mark.slow
@pytest.mark.usefixtures("unshaped", "unsaved", "as_if_trained")
def test_the_ladders_train_on_the_concepts_and_follow_planted_effects(ask, data, monkeypatch):
    def spread(trainer, sets, tests):
        assert 0 <= real(trainer, 1, 2) <= 1
        assert Path(trainer.config.task.mixture) == data / "concepts.json"
        return 0.005 * trainer.config.model.width * (1 + trainer.config.seed / 1000)

    def matched(models):
        runs = models.values()
        harm = [run.setting("model.layers", int) * run.setting("model.width", int) for run in runs]
        seed = models["deep"].setting("seed", int)
        return [{"accuracy": 1 - own / (1000 + seed)} for own in harm]

    real = sizes.median_spread
    monkeypatch.setattr(sizes, "median_spread", spread)
    monkeypatch.setattr(sizes, "at_matched_loss", matched)
    for name, value in {
        "_WIDTHS": (8, 16, 24),
        "_HEAD_WIDTH": 8,
        "_SHALLOW": 1,
        "_DEEP": 2,
    }.items():
        monkeypatch.setattr(sizes, name, value)
    monkeypatch.setattr("iclscope.tasks.hmm.task._FAMILY", 2)
    keys = (
        "task.documents=2 task.document_length=90 task.window=56 task.examples=1 train.steps=1 "
        "train.compile=none readings.prompts=2 --seeds 0,1 --workers 0"
    )
    record = ask("reproduce", "ginc-size", *keys.split(), "--data", data)
    expected = ["does not hold", "does not hold", "holds", "holds"]
    assert [claim["verdict"] for claim in record["claims"]] == expected
