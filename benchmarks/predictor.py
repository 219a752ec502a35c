"""Whether a chosen prompt's promises hold on rows that the audit never saw.

python benchmarks/predictor.py train.txt --model distilgpt2 --label-names ... --template ...

Every row is scored once under every prompt, and the scores are kept in --out. Each trial then
draws an audit's sets of examples and half of the rows, and tests its predictor on the other half.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from iclscope.auditing import guarantee
from iclscope.auditing.choice import Choice, Tried, candidates
from iclscope.auditing.data import read_dataset, set_aside
from iclscope.auditing.design import draw_design
from iclscope.auditing.measuring import EMPTY_INPUTS
from iclscope.auditing.progress import Tally, in_lines
from iclscope.hardware import keep_freed_memory
from iclscope.intervals import student
from iclscope.llm.access import Access
from iclscope.llm.templates import DEFAULT, Prompter, Template

ERRORS, COVERAGE = (0.05, 0.1, 0.2, 0.3), 0.9
FIRST_SEED = 4  # The seeds below it are for trying things out.


def scored(options):
    """The true labels, the prompt with no example, and the prompts made from each set."""
    data = read_dataset(options.data, None, {"text": "text"}, None, options.label_names, None)
    data = set_aside(data, options.sets * options.shots, options.shots, options.rows, seed=0)
    items = list({item.key: item for item in data.items}.values())
    design = draw_design(
        data.examples, len(data.labels), options.shots, options.sets, options.orders, seed=0
    )
    model = Access(options.model).local(None, options.out, None)
    template = Template(options.template.replace("\\n", "\n"))
    prompter = Prompter(template, data.labels, chat=model.chat, literal=model.literal)
    by_set = [
        [*orders, *(prompts[number] for size, prompts in design.fewer.items() if size)]
        for number, orders in enumerate(design.grid)
    ]
    tally = Tally(len(items) * (1 + sum(map(len, by_set))), in_lines(print))

    def tried(prompt):
        inputs = ([item.fields for item in items], [{"text": text} for text in EMPTY_INPUTS])
        requests = ([prompter.request(prompt, fields) for fields in part] for part in inputs)
        return Tried(prompt, *(model.score(part, tally) for part in requests))

    truth = np.array([item.label for item in items])
    return truth, [tried([])], [[tried(prompt) for prompt in prompts] for prompts in by_set]


def trial(truth, bare, by_set, sets, seed):
    generator = np.random.default_rng(seed)
    drawn = [c for number in generator.permutation(len(by_set))[:sets] for c in by_set[number]]
    audited, new = np.array_split(generator.permutation(len(truth)), 2)
    choice = Choice(drawn + bare, truth, audited, seed)
    answers, (low, high) = choice.best.answers, choice.summary()["interval"]
    right = answers.labels == truth
    first = (drawn[0].answers.labels == truth)[new].mean()
    sets = answers.sets(guarantee.set_threshold(choice.conformity, COVERAGE))
    found = {
        "accuracy of the first prompt": first,
        "accuracy of the chosen prompt": right[new].mean(),
        "gain": right[new].mean() - first,
        "reported less found accuracy": right[choice.testing].mean() - right[new].mean(),
        "interval covers the new rows' accuracy": low <= right[new].mean() <= high,
        "interval covers that of all rows but the choosing ones": (
            low <= np.delete(right, choice.choosing).mean() <= high
        ),
        f"sets for {COVERAGE:.0%} hold the label": sets[new, truth[new]].mean(),
        "labels in a set": sets[new].sum(-1).mean(),
    }
    for error in ERRORS:
        level = guarantee.loosest(choice.levels, error)
        answered = new[answers.risks[new] <= (level["threshold"] if level else -1)]
        found[f"at {error:.0%}: share answered"] = len(answered) / len(new)
        found[f"at {error:.0%}: some row is answered"] = len(answered) > 0
        found[f"at {error:.0%}: bound is passed"] = (~right[answered]).sum() > error * len(answered)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--model", default="distilgpt2")
    parser.add_argument("--label-names")
    parser.add_argument("--template", default=DEFAULT)
    parser.add_argument("--out", type=Path, default=Path("runs/predictor-scores"))
    numbers = {"rows": 400, "shots": 8, "sets": 5, "orders": 2, "drawn-sets": 3, "trials": 500}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    keep_freed_memory()
    truth, bare, by_set = scored(options)
    bare, *by_set = (list(candidates(prompts)) for prompts in (bare, *by_set))
    results = defaultdict(list)
    for seed in range(FIRST_SEED, FIRST_SEED + options.trials):
        for name, value in trial(truth, bare, by_set, options.drawn_sets, seed).items():
            results[name].append(float(value))
    print(f"{options.model}, {len(truth):,} rows, the mean of {options.trials} trials")
    for name, values in results.items():
        print(f"{name:56} {np.mean(values):6.3f}  ± {np.ptp(student(values)) / 2:.3f}")
    passed = max(np.mean(values) for name, values in results.items() if name.endswith("passed"))
    if passed > 1 - guarantee.CONFIDENCE:
        raise SystemExit(f"A bound is passed in {passed:.0%} of the trials.")


if __name__ == "__main__":
    main()
