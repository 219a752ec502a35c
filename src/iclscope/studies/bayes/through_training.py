"""Which Bayesian a model comes near in training, and which uncertainty marks grokking."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from itertools import takewhile
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from iclscope.bayes_test.diagnosis import diagnose
from iclscope.bayes_test.records import Summary
from iclscope.bayes_test.subject import Subject
from iclscope.bayes_test.tolerance import all_of, rounded
from iclscope.evaluation.rollouts import capacity, contexts, resample
from iclscope.llm.store import Store
from iclscope.report.style import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, WIDTH, key, logarithmic
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row
from iclscope.runs.weights import kept_steps
from iclscope.studies.base import Outcome, StudyClaim, StudySpec
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim, unanimous_claim
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import plan_runs, reopen_run, train_all

SEEDS = (4, 5, 6, 7)
POOLS = {"few tasks": ("task.tasks=4",), "many tasks": ("task.tasks=2048",)}
FAMILIES = {"urn": ("task.classes=4",), "markov": ()}
_SIZE = ("train.steps=800", "train.batch_size=48", "model.width=32", "readings.every=50")
_GROKKING = (
    *("task.p=7", "task.tasks=40", "task.examples=32", "model.width=48", "model.heads=6"),
    *("train.steps=1200", "train.batch_size=20", "readings.every=50", "readings.prompts=256"),
)
_SIZES = {"prompts": 128, "rollouts": 0}
_TESTED = (0, 1, 2, 4, 8, 16)  # Readings, as sixteenths of the run.
_COLOURS = {"urn": (SKY, BLUE), "markov": (ORANGE, RED)}
_SIGNALS = {"accuracy": GREY, "task": GREEN, "weights": PINK}
_EXPECTED = {"few tasks": "memorising", "many tasks": "generalising"}
_PANELS = {
    "memorising": "KL from Bayes over the seen tasks (nats)",
    "generalising": "KL from Bayes under the prior (nats)",
    "gap": "Gap between orders of a prompt (nats)",
    "learns": "Share of the exact fall in loss, on new tasks",
}
_CAPTION = (
    "Each model's distance from the Bayesian for seen tasks and from that for new ones, how far it "
    "is from following Bayes' rule, and how much it learns. "
    "Last: modular runs on held-out prompts of half the usual length, with each "
    f"uncertainty as a share of its highest. {BANDS}"
)


def run(spec: StudySpec) -> Outcome:
    seeds = chosen_seeds(spec, SEEDS)
    planned: dict[tuple[str, str], Any] = {}
    for family, own in FAMILIES.items():
        pools = plan_runs(spec, family, POOLS, seeds, (*_SIZE, "readings.prompts=128", *own))
        planned |= {(family, pool): runs for pool, runs in pools.items()}
    planned |= plan_runs(spec, "grok-short", {("modular", ""): ()}, seeds, _GROKKING)
    folders = train_all(spec, planned, reports=False)
    with closing(Store(spec.folder / "progress.sqlite")) as store:
        grokking = [_uncertainties(spec, folder) for folder in folders.pop(("modular", ""))]
        tested = {cell: [_tested(spec, f, store) for f in own] for cell, own in folders.items()}
    claims = [_comes_near(family, pool, runs) for (family, pool), runs in tested.items()]
    claims.append(_becomes_bayesian([rows for runs in tested.values() for rows in runs]))
    claims += _marks(grokking)
    rows = [
        {"family": family, "pool": pool, "seed": seed, **row}
        for (family, pool), runs in (tested | {("modular", ""): grokking}).items()
        for seed, own in zip(seeds, runs, strict=True)
        for row in own
    ]
    return Outcome(claims, _figure(tested, grokking), _CAPTION, rows, [])


def onset(rows: Sequence[Row], name: str) -> int | None:
    """The step from which the model stays near the Bayesian of that name."""
    staying = list(takewhile(lambda row: row["near"] == name, reversed(rows)))
    return staying[-1]["step"] if staying else None


def _tested(spec: StudySpec, folder: RunFolder, store: Store) -> list[Row]:
    steps, rows = kept_steps(folder), []
    spec.say(f"Testing {folder.path.name}.")
    for step in sorted({steps[part * (len(steps) - 1) // 16] for part in _TESTED}):
        subject = Subject.of_run(reopen_run(spec, folder, step), "")
        rows.append({"step": step, **_measures(diagnose(subject, _SIZES, 0, store))})
    return rows


def _measures(summary: Summary) -> Row:
    """Each Bayesian's distance is on the tasks for which it is the right one."""
    bayesian, nearest = summary["bayesian"], summary["bayesian"]["nearest"]
    new, seen = (
        {one["name"]: one["kl"]["value"] for one in split["joint"]["distances"]}
        for split in summary["splits"]
    )
    return {
        "bayesian": bayesian["verdict"],
        "suited": summary["suited"]["verdict"],
        "near": nearest["name"] if nearest and nearest["near"] else None,
        "memorising": seen["memorising"],
        "generalising": new["generalising"],
        "gap": bayesian["gap"]["value"] if bayesian["gap"] else None,
        **{claim["name"]: claim["size"] for claim in summary["claims"]},
    }


def _uncertainties(spec: StudySpec, folder: RunFolder) -> list[Row]:
    """Both on the same prompts."""
    results, rows = folder.read(), []
    spec.say(f"Rolling out {folder.path.name}.")
    accuracy = {row["step"]: row["accuracy"] for row in results.rows_of("ood_val")}
    for step in kept_steps(folder):
        trainer = reopen_run(spec, folder, step)
        task, half = trainer.task, (capacity(trainer.task) + 1) // 2
        tokens = contexts(task, "ood_val", 32, half, task.seed)
        rolled = resample(trainer.model, task, tokens, task.room(tokens, task.layout.length), 16)
        parts = {
            "task": rolled.epistemic,
            "weights": trainer.fit().predict(tokens).epistemic[:, -1],
        }
        means = {name: part.mean().item() for name, part in parts.items()}
        rows.append({"step": step, "accuracy": accuracy[step], **means})
    return rows


def _comes_near(family: str, pool: str, runs: Sequence[Sequence[Row]]) -> StudyClaim:
    name, last = _EXPECTED[pool], [rows[-1] for rows in runs]
    steps = [step for rows in runs if (step := onset(rows, name)) is not None]
    since = (
        f" It is near from step {statistics.median_low(steps):,} in the median." if steps else ""
    )
    distances = [row[name] for row in last]
    suited = sum(row["suited"] == "holds" for row in last)
    return unanimous_claim(
        f"{family}, {pool}",
        f"Trained on {pool} of the {family} family, the model comes near the {name} Bayesian.",
        "`iclscope bayes` names that one, and finds it near, at the last step",
        [row["near"] == name for row in last],
        f"Its KL ends between {rounded(min(distances))} and {rounded(max(distances))} nats a "
        f"prediction.{since} It suits new tasks on {suited}.",
    )


def _becomes_bayesian(runs: Sequence[Sequence[Row]]) -> StudyClaim:
    last = [rows[-1] for rows in runs]
    refuted = sum(row["bayesian"] == "does not hold" for row in last)
    return StudyClaim(
        name="Bayes' rule",
        paper="The trained models follow Bayes' rule exactly.",
        rule="It holds if the verdict `bayesian` does for every run, and not if one run "
        "is refuted.",
        verdict=all_of([row["bayesian"] for row in last]),
        evidence=f"At the last step, {refuted} of {len(last)} runs are refuted.",
    )


def _marks(runs: Sequence[Sequence[Row]]) -> list[StudyClaim]:
    steps, accuracy, task, weights = (_table(runs, name) for name in ("step", *_SIGNALS))
    halfway = (accuracy >= (accuracy[:, :1] + accuracy.max(1, keepdims=True)) / 2).argmax(1)
    near, far = (
        abs(steps[0, own.argmax(1)] - steps[0, halfway]) / steps.max() for own in (task, weights)
    )
    ends = [np.log(np.maximum(own[:, -1], 1e-12) / own.max(1)) for own in (task, weights)]
    return [
        effects_claim(
            "nearer peak",
            "Uncertainty about the task peaks nearer to grokking than the weights' EU does.",
            [Effect("How much nearer, as a share of training", far - near, 0)],
            method="Grokking is the reading at which held-out accuracy is halfway to its highest.",
            lead=f"Accuracy ends at {accuracy[:, -1].mean():.2f}.",
        ),
        effects_claim(
            "deeper collapse",
            "Uncertainty about the task collapses further than the weights' EU does.",
            [
                Effect.ratio(
                    "Its last value over its highest, against EU's", ends[0] - ends[1], 0, 1
                )
            ],
        ),
    ]


def _table(runs: Sequence[Sequence[Row]], name: str) -> np.ndarray:
    return np.array([[row[name] for row in rows] for rows in runs], float)


def _figure(tested: dict[Any, list[list[Row]]], grokking: Sequence[Sequence[Row]]) -> Figure:
    figure, keys = Figure(figsize=(WIDTH, 6.6)), []
    names = list(_PANELS)
    panels: Any = figure.subplot_mosaic([names[:2], names[2:], ["modular"] * 2])  # type: ignore[list-item]
    for (family, pool), runs in tested.items():
        colour, steps = _COLOURS[family][list(POOLS).index(pool)], [row["step"] for row in runs[0]]
        keys.append(key(f"{family}, {pool}", color=colour))
        for name in _PANELS:
            curve(panels[name], steps, _table(runs, name), colour)
    for name, title in _PANELS.items():
        panels[name].set(title=title, xlabel="Training step")
        if name != "learns":
            logarithmic(panels[name], "y")
    labels = {"task": "uncertainty about the task", "weights": "EU about the weights"}
    for name, colour in _SIGNALS.items():
        values = _table(grokking, name)
        shares = values / values.max(1, keepdims=True) if name in labels else values
        steps = [row["step"] for row in grokking[0]]
        curve(panels["modular"], steps, shares, colour, label=labels.get(name, name))
    panels["modular"].set(title="modular arithmetic, p = 7", xlabel="Training step")
    panels["modular"].legend(loc="upper center", bbox_to_anchor=(0.5, -0.3), ncols=3)
    figure.legend(handles=keys, loc="outside upper center", ncols=4)
    return figure
