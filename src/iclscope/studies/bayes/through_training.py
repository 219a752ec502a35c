"""When each claim of `iclscope bayes` starts to hold, and which uncertainty marks grokking."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from itertools import takewhile
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from iclscope.diagnostics.claims import NAMES, TOLERANCE
from iclscope.diagnostics.diagnosis import Effort, Subject, diagnose
from iclscope.errors import UserError
from iclscope.evaluation.rollouts import capacity, contexts, resample
from iclscope.llm.store import Store
from iclscope.report.style import BLUE, DASHED, GREEN, GREY, ORANGE, PINK, RED, SKY, WIDTH, key
from iclscope.runs.folder import RunFolder
from iclscope.runs.formats import Row
from iclscope.runs.weights import kept_steps
from iclscope.studies.base import Claim, Outcome, Request
from iclscope.studies.curves import BANDS, curve
from iclscope.studies.effects import Effect, effects_claim, unanimous_claim
from iclscope.studies.seeds import chosen_seeds
from iclscope.studies.training import plan, reopened, train_all

SEEDS = (4, 5, 6, 7)
POOLS = {"few tasks": ("task.tasks=4",), "many tasks": ("task.tasks=2048",)}
FAMILIES = {"urn": ("task.classes=4",), "markov": ()}
_SIZE = ("train.steps=800", "train.batch_size=48", "model.width=32", "readings.every=50")
_GROKKING = (
    *("task.p=7", "task.tasks=40", "task.examples=32", "model.width=48", "model.heads=6"),
    *("train.steps=1200", "train.batch_size=20", "readings.every=50", "readings.prompts=256"),
)
_EFFORT = Effort(prompts=128, rollouts=0)
_TESTED = (0, 1, 2, 4, 8, 16)  # Readings, as sixteenths of the run.
_COLOURS = {"urn": (SKY, BLUE), "markov": (ORANGE, RED)}
_SIGNALS = {"accuracy": GREY, "task": GREEN, "weights": PINK}
_CAPTION = (
    "The measure of each claim on new tasks, with its tolerance dashed. `learns` and `contracts` "
    "hold above it, the others below. Last: modular runs on held-out prompts of half the usual "
    f"length, with each uncertainty as a share of its highest. {BANDS}"
)


def run(request: Request) -> Outcome:
    if request.scale != "laptop":
        raise UserError("No paper is behind this study, so it has one size. Leave --scale out.")
    seeds = chosen_seeds(request, SEEDS)
    planned: dict[tuple[str, str], Any] = {}
    for family, own in FAMILIES.items():
        pools = plan(request, family, POOLS, seeds, (*_SIZE, "readings.prompts=128", *own))
        planned |= {(family, pool): runs for pool, runs in pools.items()}
    planned |= plan(request, "grok-short", {("modular", ""): ()}, seeds, _GROKKING)
    folders = train_all(request, planned, reports=False)
    with closing(Store(request.folder / "progress.sqlite")) as store:
        grokking = [_uncertainties(request, folder) for folder in folders.pop(("modular", ""))]
        tested = {cell: [_tested(request, f, store) for f in own] for cell, own in folders.items()}
    claims = [_at_the_end(family, pool, runs) for (family, pool), runs in tested.items()]
    claims += _marks(grokking)
    rows = [
        {"family": family, "pool": pool, "seed": seed, **row}
        for (family, pool), runs in (tested | {("modular", ""): grokking}).items()
        for seed, own in zip(seeds, runs, strict=True)
        for row in own
    ]
    return Outcome(claims, _figure(tested, grokking), _CAPTION, rows, [])


def onset(rows: Sequence[Row], name: str) -> int | None:
    """The step from which a claim holds to the end."""
    holding = list(takewhile(lambda row: row["verdicts"].get(name) == "holds", reversed(rows)))
    return holding[-1]["step"] if holding else None


def _tested(request: Request, folder: RunFolder, store: Store) -> list[Row]:
    steps, rows = kept_steps(folder), []
    request.say(f"Testing {folder.path.name}.")
    for step in sorted({steps[part * (len(steps) - 1) // 16] for part in _TESTED}):
        subject = Subject.of_run(reopened(request, folder, step), "")
        claims = diagnose(subject, _EFFORT, 0, store)["claims"]
        verdicts, sizes = ({c["name"]: c[part] for c in claims} for part in ("verdict", "size"))
        rows.append({"step": step, "verdicts": verdicts, "sizes": sizes})
    return rows


def _uncertainties(request: Request, folder: RunFolder) -> list[Row]:
    """Both on the same prompts."""
    results, rows = folder.read(), []
    request.say(f"Rolling out {folder.path.name}.")
    accuracy = {row["step"]: row["accuracy"] for row in results.rows_of("ood_val")}
    for step in kept_steps(folder):
        trainer = reopened(request, folder, step)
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


def _at_the_end(family: str, pool: str, runs: Sequence[Sequence[Row]]) -> Claim:
    names, details = list(runs[0][-1]["verdicts"]), []
    for name in names:
        steps = [step for rows in runs if (step := onset(rows, name)) is not None]
        since = f", from step {statistics.median_low(steps):,} in the median" if steps else ""
        size = statistics.median(rows[-1]["sizes"][name] for rows in runs)
        details.append(f"{name} ends at {size:.0%}, and holds on {len(steps)}{since}.")
    return unanimous_claim(
        f"{family}, {pool}",
        f"Trained on {pool} of the {family} family, the model becomes Bayesian.",
        "every claim that applies holds at the last step",
        [set(rows[-1]["verdicts"].values()) == {"holds"} for rows in runs],
        " ".join(details),
    )


def _marks(runs: Sequence[Sequence[Row]]) -> list[Claim]:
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
                Effect.factor(
                    "Its last value over its highest, against EU's", ends[0] - ends[1], 0, 1
                )
            ],
        ),
    ]


def _table(runs: Sequence[Sequence[Row]], name: str) -> np.ndarray:
    return np.array([[row[name] for row in rows] for rows in runs], float)


def _figure(tested: dict[Any, list[list[Row]]], grokking: Sequence[Sequence[Row]]) -> Figure:
    figure, keys = Figure(figsize=(WIDTH, 6.6)), []
    panels: Any = figure.subplot_mosaic([NAMES[:2], NAMES[2:], ["modular"] * 2])  # type: ignore[list-item]
    for (family, pool), runs in tested.items():
        colour, steps = _COLOURS[family][list(POOLS).index(pool)], [row["step"] for row in runs[0]]
        keys.append(key(f"{family}, {pool}", color=colour))
        for name in runs[0][-1]["sizes"]:
            sizes = [[row["sizes"].get(name) for row in rows] for rows in runs]
            curve(panels[name], steps, sizes, colour)
    for name in NAMES:
        panels[name].axhline(TOLERANCE, color=GREY, **DASHED)
        panels[name].set(title=name, xlabel="Training step", ylim=(-0.05, 1.1))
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
