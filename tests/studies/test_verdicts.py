"""Each study on made-up runs: with its paper's effect planted in them, and with its opposite."""

import math
import random
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from iclscope.evaluation.history import History
from iclscope.runs.results import Results
from iclscope.studies.base import StudyFlags, StudySpec
from iclscope.studies.bayes import through_training
from iclscope.studies.catalogue import STUDIES

SPLITS = ("train", "id_val", "ood_train", "ood_val")
PHASE = {"phase": "learning", "reason": "", "label_free_phase": "learning"}
PROBES = {
    "context": [{"value": n} for n in (0, 1, 4, 16)],
    "noise": [{"value": q} for q in (0, 0.5, 1)],
    "grid": [{"value": n, "length": k} for k in (3, 10) for n in (0, 64)],
}


def made_up(config, world, sign):
    """`world(config, sign, at)` gives the metrics at a share of training, a split and a probe."""
    noise = random.Random(repr(config))

    def metrics(**place):
        at = SimpleNamespace(**{"time": 1, "split": "ood_val", "probe": None} | place)
        values = {"accuracy": 0.5, "epistemic": 0.1, "aleatoric": 1} | world(config, sign, at)
        values = {name: value * noise.uniform(0.998, 1.002) for name, value in values.items()}
        return values | {"epistemic_se": 1e-4, "prompts": 1000, "prompts_no_ratio": 100}

    def row(place, **fixed):
        known = {
            "accuracy": 1,
            "total": 0,
            "loss": 1,
            "distance_memorising": 1,
            "distance_ridge": 1,
        }
        exact = dict.fromkeys(("memorising", "generalising"), known)
        return {**fixed, **metrics(**place), "references": exact}

    steps = range(
        0, config.train.steps + 1, config.train.steps // (40 if world is stopping else 10)
    )
    rows = [
        row({"time": step / steps[-1], "split": split}, step=step, split=split, **PHASE)
        for step in steps
        for split in SPLITS
    ]
    probes = {
        kind: {"label": kind, "rows": [row({"probe": kind, **cell}, **cell) for cell in cells]}
        for kind, cells in PROBES.items()
        if config.task.family != "regression"
    }
    references = dict.fromkeys(SPLITS, rows[0]["references"])
    setup = {"family": config.task.family, "departures": [], "weights": 1, "references": references}
    summary = History("train", "ood_val", rows).summary(1)
    return Results("", asdict(config), setup, summary, rows, probes)


def trained_in(world, sign):
    """What takes the place of `train_all`, with runs that are made up."""

    def train_all(spec, planned, **_):
        def folder(config):
            return SimpleNamespace(read=lambda: made_up(config, world, sign))

        return {cell: [folder(config) for config, _ in own] for cell, own in planned.items()}

    return train_all


def hump(x, at):
    return math.exp(-(((x - at) / 0.15) ** 2))


def trajectory(config, sign, at):
    return {"accuracy": at.time, "epistemic": 0.1 + (hump(at.time, 0.4) if sign > 0 else at.time)}


def diversity(config, sign, at):
    if sign < 0:
        return {
            "accuracy": config.task.tasks / 100,
            "epistemic": config.task.tasks,
            "aleatoric": 1 / config.task.tasks,
        }
    enough = config.task.tasks >= (12 if config.posterior == "laplace" else 24)
    return {"accuracy": 0.95 if enough else 0.2, "epistemic": 1 / config.task.tasks}


def context(config, sign, at):
    x = math.log(1 + at.value, 17) if at.probe == "context" else 0
    return {
        "accuracy": 0.5 + sign * x / 3,
        "aleatoric": 2 - sign * x,
        "epistemic": 2 + sign * hump(x, 0.5),
    }


def label_noise(config, sign, at):
    x = sign * at.value / 3 if at.probe == "noise" else 0
    steeper = 2 if config.posterior == "laplace" else 1
    return {"accuracy": 0.5 - x, "aleatoric": 1 + x, "epistemic": 1 + steeper * x}


def examples(config, sign, at):
    return {"accuracy": 0.5 + sign * (at.value / 640 + at.length / 50) if at.probe == "grid" else 0}


def random_transitions(config, sign, at):
    learns = config.task.pretraining == "concepts" or sign < 0
    return examples(config, int(learns), at)


def better_with(quantity):
    def world(config, sign, at):
        return {"accuracy": 0.5 + sign * quantity(config), "sequence_loss": 2 - at.time}

    return world


def threshold(place):
    """More data adds to the distance from ridge below log₂ M = place, and takes from it above."""

    def world(config, sign, at):
        more = config.train.steps * config.train.batch_size > 64_000
        pull = place(config, sign) - math.log2(config.task.tasks)
        return {"distance_generalising": math.exp(more * pull / 4), "memorisation": 0.5}

    return world


def from_dmmse(config, sign, at):
    few = (config.task.tasks < 20) == (sign > 0)
    near, far = {"distance_memorising": 0.01}, {"distance_generalising": 0.01, "distance_ridge": 1}
    start = {"distance_memorising": 2, "distance_generalising": 2, "distance_ridge": 1, "loss": 1}
    return start | (near if few else far)


def stopping(config, sign, at):
    tasks, long = config.task.tasks / 4, config.train.steps > 1000
    best = 0.2 * tasks ** (0.47 * sign) if (tasks < 12) == (sign > 0) else 1
    end = math.exp(long * (3.5 - math.log2(tasks)) / 4)
    return {"distance_generalising": end * (0.3 + abs(at.time - best)) / (0.3 + abs(1 - best))}


def gap_in_eu(config, sign, at):
    memorised = 1 / (1 + (config.task.tasks / 96) ** 3)
    gap = memorised if sign > 0 else 1 / (1 + (config.task.tasks / 24) ** 4) + 0.3 * (1 - memorised)
    crossing = threshold(lambda *_: 6.5)(config, sign, at)
    return crossing | {"memorisation": memorised, "epistemic": 5 ** (gap * (at.split != "train"))}


WORLDS = {
    "grok-trajectory": trajectory,
    "grok-diversity": diversity,
    "grok-context": context,
    "grok-noise": label_noise,
    "ginc-accuracy": examples,
    "ginc-random": random_transitions,
    "ginc-depth": better_with(lambda config: config.model.layers / 20),
    "ginc-lstm": better_with(lambda config: (config.model.kind == "lstm") / 10),
    "ginc-vocabulary": better_with(lambda config: config.task.vocabulary / 1000),
    "regression-diversity": from_dmmse,
    "regression-prior": from_dmmse,
    "regression-stopping": stopping,
    "regression-uncertainty": gap_in_eu,
    "regression-threshold": threshold(
        lambda config, sign: 6.5 if sign > 0 else 4.5 if config.train.steps > 1000 else 7.5
    ),
    "regression-dimension": threshold(lambda config, sign: 3 + sign * config.task.dim / 8),
    "regression-decay": threshold(lambda config, sign: 4.5 - 3 * sign * config.muon.weight_decay),
    "regression-capacity": threshold(lambda config, sign: 3 + sign * config.model.width / 32),
}
# Claims that the opposite world leaves as they were, or with nothing to measure.
UNMOVED = {
    "regression-threshold": {"threshold by batch size", "threshold by steps"},
    "regression-stopping": {"exponent"},
    "regression-uncertainty": {"EU tracks memorisation", "EU tracks memorisation (IVON)"},
    "grok-diversity": {"Laplace generalises more widely"},
}


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", WORLDS)
def test_a_planted_effect_holds_and_its_opposite_does_not(name, sign, monkeypatch):
    study = STUDIES[name]
    design = f"iclscope.studies.{study.function.partition('.')[0]}.design"
    monkeypatch.setattr(f"{design}.train_all", trained_in(WORLDS[name], sign))
    monkeypatch.setattr(
        "iclscope.studies.ginc.accuracy._remeasured_accuracy",
        lambda _, folder, cell: folder.read().probes["grid"]["rows"][-1]["accuracy"],
    )
    run = study.load()
    claims = run(
        StudySpec(
            name,
            "laptop",
            Path("study"),
            Path("runs"),
            StudyFlags(seeds=",".join(map(str, range(6 if name == "grok-trajectory" else 3)))),
        )
    ).claims
    judged = [c for c in claims if sign > 0 or c["name"] not in UNMOVED.get(name, ())]
    expected = "holds" if sign > 0 else "does not hold"
    assert judged
    assert {c["name"]: c["evidence"] for c in judged if c["verdict"] != expected} == {}


@pytest.mark.slow
def test_flat_curves_say_nothing_of_random_transitions_if_concepts_give_them_too(monkeypatch):
    monkeypatch.setattr("iclscope.studies.ginc.design.train_all", trained_in(examples, sign=0))
    spec = StudySpec("ginc-random", "laptop", Path("study"), Path("runs"))
    (claim,) = STUDIES["ginc-random"].load()(spec).claims
    assert (claim["verdict"], "not shown to help" in claim["evidence"]) == ("inconclusive", True)


@pytest.mark.parametrize(("better", "verdict"), [("task", "holds"), ("weights", "does not hold")])
def test_the_uncertainty_that_marks_grokking_is_found(better, verdict):
    def row(time, seed):
        signals = dict.fromkeys(("task", "weights"), 1 + seed / 10 + hump(time, 0.1))
        sharp = {better: 0.01 + hump(time, 0.5)}
        return {"step": 100 * time, "accuracy": time, **signals | sharp}

    runs = [[row(step / 10, seed) for step in range(11)] for seed in range(3)]
    assert [claim["verdict"] for claim in through_training.grokking_claims(runs)] == [verdict] * 2


def test_a_model_starts_to_be_near_a_bayesian_when_it_is_so_for_good():
    nearest = ["generalising", None, "generalising", "generalising"]
    rows = [{"step": step, "near": name} for step, name in enumerate(nearest)]
    assert through_training.onset(rows, "generalising") == 2
    assert through_training.onset(rows[:2], "generalising") is None
