"""How near the predictor that an audit ships comes to the best single candidate.

python -m benchmarks.shipped DATA [--seeds 8] [--models strong weak noisy] [--scores FILE]

DATA holds sst2/ and trec/. Each seed draws the labelled rows from a pool of 1,300, and audits them.
The rest of the pool then tests the shipped predictor and each single candidate: every prompt with
and without its bias, and each rival. The best of those is picked on those rows, which favours it.

The noisy model is the strong one with noise on its scores, which brings it near the rivals.
"""

import argparse
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from scipy import special

import iclscope
from benchmarks.bounds import standing_in, without_curves
from benchmarks.public_texts import EXAMPLES, SHOTS, STRONG, WEAK, remembered, tasks
from iclscope.auditing.data import read_dataset
from iclscope.auditing.design import draw_design, empty_inputs
from iclscope.auditing.features import SentenceEncoder
from iclscope.auditing.rivals import RivalTraining
from iclscope.intervals import estimate_mean
from iclscope.llm.templates import Prompter, Template

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {"strong": (STRONG, 0), "weak": (WEAK, 0), "noisy": (STRONG, 2)}
SIZES = (100, 300, 1000)
FIRST_SEED = 20  # The seeds below it are for trying things out.
MOST_BEHIND = 0.02


def prompt_guesses(task, model):
    """Each prompt's guess for each row of the pool, as it is and with its bias divided out."""
    data = read_dataset(task.pool, task.examples, {"text": "text"}, None, None, None)
    design = draw_design(data.examples, len(data.labels), SHOTS[model.name], 1, 1, 0).quick()
    prompter = Prompter(Template(task.template), data.labels, task.instruction)
    guesses = []
    for prompt in design.offered():
        inputs = [*empty_inputs(["text"]), *(item.fields for item in data.items)]
        scores = model.score([prompter.request(prompt, fields) for fields in inputs]).log_probs
        empty, pool = np.split(special.softmax(scores.numpy(), axis=-1), [3])
        guesses += [pool.argmax(-1), (pool / empty.mean(0)).argmax(-1)]
    return np.array(data.labels)[np.array(guesses)]


def rival_accuracy(rows, fresh, encoder):
    """The accuracy on fresh rows of the better of the two rivals that some rows train."""
    labels, truth = np.unique([row["label"] for row in rows], return_inverse=True)
    accuracies = []
    for reader in (None, encoder):
        rival = RivalTraining([row["text"] for row in rows], truth, len(labels), reader).rival
        guesses = labels[rival.logits([row["text"] for row in fresh]).argmax(-1)]
        accuracies.append(np.mean(guesses == [row["label"] for row in fresh]))
    return max(accuracies)


class Comparison:
    """The trials on one task."""

    def __init__(self, task, encoder):
        self.task = task
        self._encoder = encoder
        self._rival_accuracy = cache(self._train)
        encoder.remember(row["text"] for row in task.pool + task.examples)

    def trial(self, model, guesses, size, seed):
        """What is shipped, its accuracy, the best prompt's, and the best rival's on two sets of
        labels: those that the audit trains on, and all of them."""
        pool = self.task.pool
        drawn, rest = np.split(
            np.random.default_rng(seed).permutation(len(pool)), [size - EXAMPLES]
        )
        options = self.task.options(model.name)
        audit = iclscope.audit([pool[n] for n in drawn], model.name, encoder=ENCODER, **options)
        fresh = [{"text": pool[n]["text"]} for n in rest]
        truth = np.array([pool[n]["label"] for n in rest])
        rows = iclscope.predict(audit, fresh, accept_drift=True).rows
        untested = [drawn[row["row"] - 1] for row in audit.rows if row["used_to"] != "test"]
        return audit.summary["chosen"]["kind"], [
            np.mean([row["prediction"] for row in rows] == truth),
            (guesses[:, rest] == truth).mean(-1).max(),
            self._rival_accuracy(tuple(sorted(untested)), tuple(rest)),
            self._rival_accuracy(tuple(drawn), tuple(rest)),
        ]

    def _train(self, places, fresh):
        pool = self.task.pool
        rows = [*(pool[n] for n in places), *self.task.examples]
        return rival_accuracy(rows, [pool[n] for n in fresh], self._encoder)


def report(title, trials):
    """Print a row of the table, and return how far the shipped predictor is behind."""
    kinds = [kind for kind, _ in trials]
    shipped, prompt, rival, on_all = np.array([accuracies for _, accuracies in trials]).T
    gap = estimate_mean(100 * (shipped - np.maximum(prompt, rival)))
    counts = " / ".join(str(kinds.count(kind)) for kind in ("prompt", "rival", "blend"))
    means = " | ".join(f"{values.mean():.1%}" for values in (prompt, rival, shipped))
    print(
        f"| {title} | {means} | {gap.value:+.1f} ({gap.low:+.1f} to {gap.high:+.1f}) | {counts} "
        f"| {on_all.mean():.1%} |",
        flush=True,
    )
    return -gap.value / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--scores", type=Path, default=Path("runs/benchmark-scores.sqlite"))
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    encoder = SentenceEncoder(ENCODER)
    comparisons = {title: Comparison(task, encoder) for title, task in tasks(options.data).items()}
    print(
        "| Model | Task | Labels | Prompt | Rival | Shipped | Gap | Kinds | Rival on all labels |"
    )
    behind = []
    for quality in options.models:
        name, noise = MODELS[quality]
        with ExitStack() as held:
            model = held.enter_context(remembered(name, options.scores))
            model.noise = noise
            held.enter_context(standing_in(model))
            held.enter_context(without_curves())
            for module in ("audit", "predictor"):
                target = f"iclscope.auditing.{module}.SentenceEncoder"
                held.enter_context(mock.patch(target, return_value=encoder))
            for title, comparison in comparisons.items():
                guesses = prompt_guesses(comparison.task, model)
                for size in SIZES:
                    trials = [comparison.trial(model, guesses, size, seed) for seed in seeds]
                    behind.append(report(f"{quality} | {title} | {size:,}", trials))
    if max(behind) > MOST_BEHIND:
        raise SystemExit(
            f"In some row the shipped predictor is {100 * max(behind):.1f} points behind."
        )


if __name__ == "__main__":
    main()
