"""Whether the promises of `audit` and `predict` hold, on populations whose truth is known.

python benchmarks/bounds.py [--trials 200] [POPULATION ...]

A population is 400 kinds of row, each with a share, a label and a simulated model's scores. Each
trial draws a file from it and audits that. `predict` then labels one row of every kind, without
labels, which gives the true error, cover and accuracy exactly. The script fails if a promise is
broken more often than chance explains.
"""

import argparse
import re
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from scipy import special, stats

import iclscope
from iclscope.llm.interface import Scores
from iclscope.llm.spec import ModelSpec

KINDS = 400
COVERAGE = 0.9
SEED = 4  # The seeds below it are for trying things out.
MAY_BREAK = {"bound": 0.1, "interval": 0.05}
SIGNIFICANCE = 0.01


@dataclass
class Population:
    """Rows of a `stock` kind all have one text. `copies` says how often a file repeats each row."""

    labels: np.ndarray
    logits: np.ndarray
    shares: np.ndarray
    rows: int = 600
    max_error: float = 0.1
    stock: np.ndarray | None = None
    copies: np.ndarray | None = None
    refused: np.ndarray | None = None
    rejected: np.ndarray | None = None
    noise: float = 0.3  # By which a kind's logits differ from one prompt to another.

    def file(self, generator):
        rows = []
        for serial, kind in enumerate(generator.choice(KINDS, self.rows, p=self.shares)):
            is_stock = self.stock is not None and self.stock[kind]
            row = {"text": f"kind {kind} #{0 if is_stock else serial}"}
            row["label"] = name(self.labels[kind])
            rows += [row] * (1 if self.copies is None else self.copies[kind])
        return rows


class SimulatedModel:
    """A language model that knows a row by its kind. Each prompt has its own bias and noise."""

    name, chat, fingerprint = "simulated", False, "simulated"
    literal = staticmethod(str)

    def __init__(self, population):
        self.population = population
        generator = np.random.default_rng(0)
        shape = population.logits.shape
        noise = generator.normal(size=(16, *shape)) + generator.normal(size=(16, 1, shape[1]))
        self.log_probs = special.log_softmax(population.logits + population.noise * noise, -1)
        if population.refused is not None:
            self.log_probs[:, population.refused] += np.log(1e-4)

    def text(self, request):
        return request.prompt

    def size(self, request):
        return len(request.prompt)

    def overflow(self, request):
        return None

    def describe(self):
        return {"name": self.name, "server": None, "device": "cpu", "dtype": "float32"}

    def export(self, request):
        return {"prompt": request.prompt, "scoring": ""}

    def score(self, requests, advance=None):
        found, reasons = [], []
        rejected, classes = self.population.rejected, self.log_probs.shape[-1]
        for request in requests:
            examples, _, row = request.prompt.rpartition("Text:")
            kind = (match := re.search(r"kind (\d+)", row)) and int(match[1])
            is_rejected = kind is not None and rejected is not None and rejected[kind]
            reasons.append("rejected: filtered" if is_rejected else None)
            if is_rejected or kind is None:
                found.append(np.full(classes, 0 if is_rejected else -np.log(classes)))
            else:
                found.append(self.log_probs[zlib.crc32(examples.encode()) % 16, kind])
        log_probs = torch.tensor(np.array(found), dtype=torch.float32)
        exact = torch.tensor([why is None for why in reasons])[:, None].expand_as(log_probs)
        return Scores(log_probs, exact, exact[:0], torch.empty(0, 0), tuple(reasons))


@contextmanager
def simulating(population):
    """Within this, every model that is opened is the population's."""
    with mock.patch.object(ModelSpec, "local", return_value=SimulatedModel(population)):
        yield


def name(label):
    return f"label {chr(ord('a') + label)}"


def ordinary(skill=2.5, classes=2, **more):
    """A model whose lead for the true label is `skill`, against noise of one."""
    generator = np.random.default_rng(1)
    labels = np.arange(KINDS) % classes
    logits = generator.normal(size=(KINDS, classes)) + skill * np.eye(classes)[labels]
    return Population(labels, logits, np.full(KINDS, 1 / KINDS), **more)


def first(share):
    """Marks so large a share of the kinds."""
    return np.arange(KINDS) < round(share * KINDS)


def surely_wrong(population, kinds):
    classes = population.logits.shape[1]
    population.logits[kinds] = 6 * np.eye(classes)[(population.labels[kinds] + 1) % classes]
    return population


def rare_label(share, rows):
    """The model gives every row the common label, and is no less sure when it is wrong."""
    population = ordinary(rows=rows)
    population.labels = first(share).astype(int)
    population.logits[:] = np.random.default_rng(2).normal([3, 0], [1, 0], size=(KINDS, 2))
    return population


def stock_text(share):
    """One text is so large a share of the rows, and the model is sure and wrong about it."""
    population = surely_wrong(ordinary(skill=4, stock=first(1 / KINDS)), [0])
    population.shares = np.array([share, *[(1 - share) / (KINDS - 1)] * (KINDS - 1)])
    return population


def common_texts():
    """Every text recurs, with the frequencies of Zipf's law, and the commonest have errors."""
    population = surely_wrong(ordinary(skill=4, stock=first(1), max_error=0.2), [3, 8, 20])
    population.shares = (weights := 1 / np.arange(3, KINDS + 3)) / weights.sum()
    return population


def slipped(copies_of_hard_rows):
    """The export repeats rows that will not recur: the easy ones five times."""
    hard = first(0.11)
    copies = np.where(hard, copies_of_hard_rows, 5)
    return surely_wrong(ordinary(skill=5, rows=240, copies=copies, max_error=0.2), hard)


def ties():
    """Three values of the risk in all, with errors of 3%, 12% and 30%."""
    population = ordinary(noise=0)
    group, place = np.divmod(np.arange(KINDS), 134)
    is_wrong = place < np.array([4, 16, 40])[group]
    population.logits = (3.0 - group)[:, None] * np.eye(2)[population.labels ^ is_wrong]
    return population


POPULATIONS: dict[str, Callable[[], Population]] = {
    "ordinary": ordinary,
    "ten labels": lambda: ordinary(skill=3, classes=10),
    "weak model": lambda: ordinary(skill=1, max_error=0.2),
    "missed label of 11%": lambda: rare_label(0.11, rows=600),
    "missed label of 4%": lambda: rare_label(0.04, rows=400),
    "stock text of 20%": lambda: stock_text(0.2),
    "stock text of 4%": lambda: stock_text(0.04),
    "every text recurs": common_texts,
    "every row copied": lambda: slipped(5),
    "easy rows copied": lambda: slipped(1),
    "ties": ties,
    "refusals": lambda: surely_wrong(ordinary(refused=first(0.3)), first(0.15)),
    "filtered rows": lambda: ordinary(rejected=first(0.1)),
    "60 rows": lambda: ordinary(rows=60, max_error=0.4),
    "20 rows": lambda: ordinary(rows=20, max_error=0.5),
}


def trial(population, seed, number, **options):
    """Which promises one audit broke, its cover, and the share of rows that it answers."""
    rows = population.file(np.random.default_rng([seed, number]))
    new = [{"text": f"kind {kind} #0"} for kind in range(KINDS)]
    audit = iclscope.audit(rows, "simulated", **{"sets": 2, "orders": 1} | options)
    result = iclscope.predict(audit, new, max_error=population.max_error, coverage=COVERAGE)

    def share(test):
        truth = map(name, population.labels)
        return population.shares @ list(map(test, result.rows, truth))

    answered = share(lambda row, _: row["prediction"] is not None)
    wrong = share(lambda row, label: row["prediction"] not in (None, label))
    accuracy = share(lambda row, label: row["guess"] == label)
    low, high = audit.summary["chosen"]["interval"]
    return {
        "bound": answered > 0 and wrong / answered > result.summary["guarantee"]["bound"],
        "interval": not low <= round(accuracy, 9) <= high,
        "cover": share(lambda row, label: label in row["label_set"]),
        "answered": answered,
    }


def measure(population, count, seed=SEED, **options):
    """Each figure of `trial`, for so many files."""
    with simulating(population):
        trials = [trial(population, seed, number, **options) for number in range(count)]
    return {key: np.array([one[key] for one in trials]) for key in trials[0]}


def broken(found):
    """The promises that were broken more often than chance explains."""
    count, cover = len(found["cover"]), found["cover"]
    too_often = [
        promise
        for promise, allowed in MAY_BREAK.items()
        if stats.binom.sf(found[promise].sum() - 1, count, allowed) < SIGNIFICANCE
    ]
    margin = stats.t.isf(SIGNIFICANCE, count - 1) * stats.sem(cover)
    return too_often + (["cover"] if cover.mean() + margin < COVERAGE else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("populations", nargs="*", default=list(POPULATIONS))
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()

    print("| Population | Rows | Asked for | Answered | Bound broken | Cover | Interval missed |")
    failures = []
    for title in options.populations:
        found = measure(population := POPULATIONS[title](), options.trials)
        print(
            f"| {title} | {population.rows} | {population.max_error:.0%} "
            f"| {found['answered'].mean():.0%} | {found['bound'].mean():.1%} "
            f"| {found['cover'].mean():.1%} | {found['interval'].mean():.1%} |",
            flush=True,
        )
        failures += [f"{promise} on {title}" for promise in broken(found)]
    if failures:
        raise SystemExit(f"Broken too often: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
