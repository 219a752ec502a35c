"""Whether the promises of `audit` and `predict` hold, on populations whose truth is known.

python benchmarks/bounds.py [--trials 100] [--power] [POPULATION ...]

A population is 400 kinds of row, each with a share, a label, some words and a simulated model's
scores. Each trial draws a file from it and audits that. `predict` then labels one row of every
kind, without labels, which gives the true error, cover and accuracy exactly. The script fails if a
promise is broken more often than chance explains.

With --power it instead compares the share of rows that is answered with that of ten tests at a
tenth of the chance each, on 250 test rows.
"""

import argparse
import re
import zlib
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from string import ascii_lowercase
from unittest import mock

import numpy as np
import torch
from scipy import special, stats

import iclscope
from iclscope.llm.interface import Scores

KINDS = 400
COVERAGE = 0.9
SEED = 5  # The seeds below it are for trying things out.
MAY_BREAK = {"bound": 0.1, "interval": 0.05}
SIGNIFICANCE = 0.01
BATCH = 50
PROMPTS = 16  # The different ways in which a simulated model can behave.
UNSEEN = 20_000  # The serial number of a new row, which no file reaches.


@dataclass
class Population:
    """The kinds of row, and how a file of them is drawn and audited.

    Attributes:
        stock: Marks the kinds whose rows all have one text.
        copies: How often a file repeats each row of a kind.
        noise: By which a kind's logits differ from one prompt to another.
        cues: Some words for each kind, from which a rival can learn.
        replies: The number of sampled replies that stand in for log-probabilities.
    """

    labels: np.ndarray
    logits: np.ndarray
    shares: np.ndarray
    rows: int = 600
    max_error: float = 0.1
    stock: np.ndarray | None = None
    copies: np.ndarray | None = None
    refused: np.ndarray | None = None
    rejected: np.ndarray | None = None
    noise: float = 0.3
    cues: list[str] | None = None
    replies: int | None = None
    ship: str | None = "prompt"
    per_class: bool = False

    def text(self, kind, serial=UNSEEN):
        """The serial number is one rare character, so that a rival sees only the kind."""
        is_stock = self.stock is not None and self.stock[kind]
        mark = "" if is_stock else chr(0x4E00 + serial)
        return f"{self.cues[kind] if self.cues else ''} kind {kind} {mark}".strip()

    def file(self, generator):
        rows = []
        for serial, kind in enumerate(generator.choice(KINDS, self.rows, p=self.shares)):
            row = {"text": self.text(kind, serial), "label": name(self.labels[kind])}
            rows += [row] * (1 if self.copies is None else self.copies[kind])
        return rows


class SimulatedModel:
    """A language model that knows a row by its kind. Each prompt has its own bias and noise."""

    name = "simulated"
    fingerprint = "simulated"
    chat = False
    literal = staticmethod(str)

    def __init__(self, population):
        self.population = population
        generator = np.random.default_rng(0)
        shape = population.logits.shape
        noise = generator.normal(size=(PROMPTS, *shape))
        noise += generator.normal(size=(PROMPTS, 1, shape[1]))
        self.log_probs = special.log_softmax(population.logits + population.noise * noise, -1)
        if population.refused is not None:
            self.log_probs[:, population.refused] += np.log(1e-4)
        # A last kind stands for the empty inputs.
        even = np.full((PROMPTS, 1, shape[1]), -np.log(shape[1]))
        self.log_probs = np.concatenate([self.log_probs, even], axis=1)
        self.asked = 0

    def text(self, request):
        return request.prompt

    def size(self, request):
        return len(request.prompt)

    def overflow(self, request):
        return None

    def cost(self, requests):
        return None

    def describe(self):
        if not self.population.replies:
            return {"name": self.name, "server": None, "device": "cpu", "dtype": "float32"}
        sampling = {"replies": self.population.replies, "options": {}, "thinks": False}
        return {"name": self.name, "server": "none", "route": "completions", "sampling": sampling}

    def export(self, request):
        return {"prompt": request.prompt, "scoring": ""}

    def score(self, requests, advance=None, *, draw=0):
        prompts, kinds = np.array([self._place(request.prompt) for request in requests]).T
        self.asked += len(kinds)
        is_rejected = np.zeros(len(kinds), bool)
        if self.population.rejected is not None:
            is_rejected = np.append(self.population.rejected, False)[kinds]
        reasons = tuple("rejected: filtered" if rejected else None for rejected in is_rejected)
        if self.population.replies:
            return Scores.from_counts(torch.tensor(self._counts(prompts, kinds, draw)), reasons)
        found = np.where(is_rejected[:, None], 0, self.log_probs[prompts, kinds])
        log_probs = torch.tensor(found, dtype=torch.float32)
        exact = torch.tensor(~is_rejected)[:, None].expand_as(log_probs)
        return Scores(log_probs, exact, exact[:0], torch.empty(0, 0), reasons)

    def _place(self, prompt):
        examples, _, row = prompt.rpartition("Text:")
        match = re.search(r"kind (\d+)", row)
        return zlib.crc32(examples.encode()) % PROMPTS, min(
            int(match[1]), KINDS
        ) if match else KINDS

    def _counts(self, prompts, kinds, draw):
        """The replies to each request, of which a tenth give no label.

        The first draw is the same for all rows of a kind, so that the truth is known exactly.
        """
        misses = np.broadcast_to([0.1, 0, 0, 0], (PROMPTS, KINDS + 1, 4))
        outcomes = np.concatenate([0.9 * np.exp(self.log_probs), misses], axis=-1)
        replies = self.population.replies
        if draw == 0:
            return np.random.default_rng(0).multinomial(replies, outcomes)[prompts, kinds]
        return np.random.default_rng([1, self.asked]).multinomial(replies, outcomes[prompts, kinds])


@contextmanager
def standing_in(model):
    """Within this, every language model that is opened is this one."""
    with (
        mock.patch("iclscope.auditing.audit.open_model", return_value=nullcontext(model)),
        mock.patch("iclscope.auditing.predict.open_model", return_value=nullcontext(model)),
    ):
        yield model


def simulating(population):
    return standing_in(SimulatedModel(population))


def without_curves():
    """Within this, an audit saves the time of its learning curves, on which nothing else rests."""
    return mock.patch("iclscope.auditing.assessment._CURVE_PARTS", ())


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
    weights = 1 / np.arange(3, KINDS + 3)
    population.shares = weights / weights.sum()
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


def with_cues(population, strength=0.75, ship=None):
    """Give each kind five words, each of which is one of its label's with the chance `strength`."""
    generator = np.random.default_rng(3)
    classes = population.logits.shape[1]
    owners = generator.integers(classes, size=(KINDS, 5))
    is_own = generator.random((KINDS, 5)) < (strength - 1 / classes) / (1 - 1 / classes)
    owners = np.where(is_own, population.labels[:, None], owners)
    words = 8 * owners + generator.integers(8, size=(KINDS, 5))
    spellings = ["".join(generator.choice(list(ascii_lowercase), 5)) for _ in range(8 * classes)]
    population.cues = [" ".join(spellings[word] for word in own) for own in words]
    population.ship = ship
    return population


def one_weak_label():
    """Just over a tenth of one label's answers are wrong, however sure they are."""
    population = ordinary(skill=4, classes=3, rows=1200, per_class=True)
    population.logits[population.labels == 2] += [0, 0, 1]
    wrong = np.flatnonzero(population.labels == 0)[:16]
    population.logits[wrong] = population.logits[population.labels == 2][:16]
    return population


def just_past_the_bound():
    """Rows of every risk are wrong a little more often than the bound allows."""
    population = ordinary(noise=0)
    is_wrong = np.arange(KINDS) % 19 < 2
    leads = np.linspace(6, 1, KINDS)[:, None]
    population.logits = leads * np.eye(2)[population.labels ^ is_wrong]
    return population


def ranked(error=0.11, auroc=0.83):
    """The doubts of wrong rows and of right ones are normal, as far apart as gives the AUROC."""
    population = ordinary(noise=0, rows=375, max_error=0.05)
    wrong = round(error * KINDS)
    doubts = np.concatenate(
        [stats.norm.ppf((np.arange(count) + 0.5) / count) for count in (wrong, KINDS - wrong)]
    )
    doubts[:wrong] += np.sqrt(2) * stats.norm.ppf(auroc)
    population.logits = (5 - doubts)[:, None] * np.eye(2)[population.labels ^ first(error)]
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
    "just past the bound": just_past_the_bound,
    "a rival": lambda: with_cues(ordinary(skill=0.5)),
    "a blend": lambda: with_cues(ordinary(skill=1.5), strength=0.7, ship="blend"),
    "a rival, every text recurs": lambda: with_cues(common_texts(), ship="rival"),
    "per class": lambda: ordinary(skill=2.5, classes=3, rows=1200, per_class=True),
    "per class, one weak label": one_weak_label,
    "per class, a rival": lambda: with_cues(ordinary(skill=0.5, per_class=True)),
    "sampled replies": lambda: ordinary(skill=2, replies=8),
    "one sampled reply": lambda: ordinary(skill=3.5, replies=1),
}


def audited(population, seed, number, **options):
    """The audit of one file. By default it is a quick one, of two small sets of examples."""
    rows = population.file(np.random.default_rng([seed, number]))
    settings = {"shots": 2, "sets": 2, "quick": True, "ship": population.ship} | options
    # The file of every kind is no random sample, and must be answered whether or not that shows.
    with without_curves(), mock.patch("iclscope.auditing.shipping._reference", return_value=None):
        return iclscope.audit(rows, "simulated", **settings)


def every_kind(population, audit, **options):
    """The rows that `predict` gives for one row of each kind, under the audit's thresholds."""
    new = [{"text": population.text(kind)} for kind in range(KINDS)]
    return iclscope.predict(audit, new, model="simulated", **options).rows


def trial(population, seed, number, **options):
    """Which promises one audit broke, its cover, and the share of rows that it answers."""
    audit = audited(population, seed, number, **options)
    asked = {"max_error": population.max_error, "per_class": population.per_class}
    rows = every_kind(population, audit, coverage=COVERAGE, **asked)
    truth = np.array(list(map(name, population.labels)))
    answers = np.array([row["prediction"] or "" for row in rows])
    groups = [answers != ""]
    if population.per_class:
        groups = [answers == label for label in audit.summary["labels"]]
    shares = population.shares
    excess = shares * ((answers != truth) - population.max_error)
    accuracy = shares @ (np.array([row["guess"] for row in rows]) == truth)
    low, high = audit.summary["chosen"]["interval"]
    return {
        "bound": any(excess[group].sum() > 1e-9 for group in groups),
        "interval": not low <= round(accuracy, 9) <= high,
        "cover": shares
        @ [label in row["label_set"] for row, label in zip(rows, truth, strict=True)],
        "answered": shares @ (answers != ""),
    }


def power(population, count, seed=SEED):
    """The mean share answered by `predict`, and by ten tests at a tenth of the chance each."""
    found = []
    with simulating(population):
        for number in range(count):
            audit = audited(population, seed, number, shots=0)
            rows = every_kind(population, audit, max_error=population.max_error)
            levels = audit.predictor["calibration"]["levels"]
            passed = [one["threshold"] for one in levels if one["bound"] <= population.max_error]
            by_sequence = [row["prediction"] is not None for row in rows]
            by_ten = [row["risk"] <= max(passed, default=-1) for row in rows]
            found.append([population.shares @ by_sequence, population.shares @ by_ten])
    assert audit.summary["chosen"]["tested_on"] == 250
    return np.mean(found, axis=0), stats.sem(found, axis=0)


def print_power(count):
    print("| Error | AUROC | A fixed sequence | Ten tests | Ratio |")
    ratios = []
    for error, auroc in ((0.11, 0.83), (0.11, 0.9), (0.05, 0.83)):
        means, errors = power(ranked(error, auroc), count)
        shares = [f"{mean:.0%} ± {1.96 * sem:.0%}" for mean, sem in zip(means, errors, strict=True)]
        ratios.append(means[0] / means[1])
        print(f"| {error:.0%} | {auroc} | {' | '.join(shares)} | {ratios[-1]:.1f} |", flush=True)
    if ratios[0] < 2:
        raise SystemExit("A fixed sequence answers under twice as many rows.")


def is_settled(trials):
    """Whether a whole number of batches shows the bound to be broken less often than it may be."""
    if not trials or len(trials) % BATCH:
        return False
    failures = sum(one["bound"] for one in trials)
    return stats.binom.cdf(failures, len(trials), MAY_BREAK["bound"]) < 0.05


def measure(population, count, seed=SEED, **options):
    """Each figure of `trial`, for so many files, or for fewer once the bound is seen to hold."""
    trials = []
    with simulating(population):
        while len(trials) < count and not is_settled(trials):
            trials.append(trial(population, seed, len(trials), **options))
    return {key: np.array([one[key] for one in trials]) for key in trials[0]}


def broken(found):
    """The promises that were broken more often than chance explains."""
    cover = found["cover"]
    count = len(cover)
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
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--power", action="store_true")
    options = parser.parse_args()
    if options.power:
        print_power(options.trials)
        return

    print("| Population | Rows | Bound | Audits | Answered | Broken | Cover | Interval missed |")
    failures = []
    for title in options.populations:
        population = POPULATIONS[title]()
        found = measure(population, options.trials)
        print(
            f"| {title} | {population.rows} | {population.max_error:.0%} | {len(found['bound'])} "
            f"| {found['answered'].mean():.0%} | {found['bound'].mean():.1%} "
            f"| {found['cover'].mean():.1%} | {found['interval'].mean():.1%} |",
            flush=True,
        )
        failures += [f"{promise} on {title}" for promise in broken(found)]
    if failures:
        raise SystemExit(f"Broken too often: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
