"""How often `predict` flags drift, in files that have it and in files that do not.

python -m benchmarks.drift DATA [--audits 25] [--scores FILE]

DATA holds sst2/, trec/ and lambada/. Each audit has 500 rows, drawn with replacement from a task's
texts, and so has each new file that is like it. No new file has labels. A class mix is drawn from a
flat Dirichlet, and counts only if it makes the error among answered rows pass the bound.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import iclscope
from benchmarks.bounds import standing_in, without_curves
from benchmarks.public_texts import STRONG, knowing_nothing, remembered, tasks
from iclscope.cache import Cache
from iclscope.llm.models import load

AUDITED = 500
SHIFTED = 300
MIXES = 3  # Files of each audit with a class mix that breaks its bound.
SEED = 5  # The seeds below it are for trying things out.
EVERY = {50: 1, 300: 1, 2000: 1, 10_000: 10, 100_000: 40}  # Audits for each file of so many rows.
BOUNDS = {("SST-2", "prompt"): 0.1, ("TREC", "prompt"): 0.1, ("TREC", "rival"): 0.2}
BOUNDS["SST-2", "rival"] = 0.3
MOST_FALSE = 0.02
FEWEST_FOUND = 0.9


def in_german(texts, cache):
    """The texts as the strong model translates them."""
    if stored := cache.get(["German", texts]):
        return stored
    model, tokenizer = load(STRONG)
    found = []
    for start in range(0, len(texts), 50):
        batch = [f"translate English to German: {text}" for text in texts[start : start + 50]]
        with torch.no_grad():
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)
        found += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    cache.put([(["German", texts], found)])
    return found


def story_sentences(folder):
    """The last whole sentence of each LAMBADA passage, in lower case as SST-2 is."""
    lines = (folder / "lambada/lambada_test.jsonl").read_text(encoding="utf-8").splitlines()
    passages = (json.loads(line)["text"].lower().split(". ") for line in lines)
    return [f"{sentences[-2]} ." for sentences in passages if len(sentences) > 1]


def is_flagged(audit, texts, generator, count, chances=None):
    rows = [{"text": texts[place]} for place in generator.choice(len(texts), count, p=chances)]
    return iclscope.predict(audit, rows).summary["drift"]["detected"]


def breaking_mixes(audit, rows, bound, generator):
    """Some class mixes under which the bound is false, as a chance for each row."""
    texts = [{"text": row["text"]} for row in rows]
    found = iclscope.predict(audit, texts, max_error=bound, accept_drift=True).rows
    answers = np.array([row["prediction"] or "" for row in found])
    truth = np.array([row["label"] for row in rows])
    excess = (answers != "") * ((answers != truth) - bound)
    if excess.sum() > 0:  # It is false with no drift at all, as one bound in ten may be.
        return []
    _, labels, counts = np.unique(truth, return_inverse=True, return_counts=True)
    mixes = [(mix / counts)[labels] for mix in generator.dirichlet(np.ones(len(counts)), 200)]
    return [chances for chances in mixes if chances @ excess > 0][:MIXES]


def trials(task, kind, bound, others, audits, seed):
    """Yield each file's name, and whether it was flagged. A prompt has scored only the pool."""
    rows = task.pool if kind == "prompt" else task.rows
    texts = [row["text"] for row in rows]
    for number in range(audits):
        generator = np.random.default_rng([seed, number, len(rows), len(task.names)])
        drawn = [rows[place] for place in generator.choice(len(rows), AUDITED)]
        audit = iclscope.audit(drawn, STRONG, ship=kind, **task.options(STRONG))
        for count, every in EVERY.items():
            if number % every == 0:
                yield (
                    f"like the audit's, {count:,} rows",
                    is_flagged(audit, texts, generator, count),
                )
        for chances in breaking_mixes(audit, rows, bound, generator):
            yield "class mix", is_flagged(audit, texts, generator, SHIFTED, chances)
        for name, foreign in others.items() if kind == "rival" else ():
            yield name, is_flagged(audit, foreign, generator, SHIFTED)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--audits", type=int, default=25)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--scores", type=Path, default=Path("runs/benchmark-scores.sqlite"))
    options = parser.parse_args()

    both = tasks(options.data)
    texts = {title: [row["text"] for row in task.rows] for title, task in both.items()}
    others = {
        "SST-2": {"another domain": story_sentences(options.data)},
        "TREC": {"another domain": texts["SST-2"]},
    }
    with Cache(options.scores) as cache:
        for title in both:
            others[title]["another language"] = in_german(texts[title][:SHIFTED], cache)
    flags = defaultdict(lambda: defaultdict(list))
    with remembered(STRONG, options.scores) as strong, without_curves():
        for (title, kind), bound in BOUNDS.items():
            with standing_in(strong if kind == "prompt" else knowing_nothing(both[title])):
                found = trials(
                    both[title], kind, bound, others[title], options.audits, options.seed
                )
                for name, flagged in found:
                    flags[name][title, kind].append(flagged)

    print(f"| New file | {' | '.join(', '.join(case) for case in BOUNDS)} | All |")
    failures = []
    for name, cases in flags.items():
        cells = [f"{sum(cases[one])} of {len(cases[one])}" if cases[one] else "–" for one in BOUNDS]
        every = [flagged for case in BOUNDS for flagged in cases[case]]
        low, high = stats.binomtest(sum(every), len(every)).proportion_ci()
        print(f"| {name} | {' | '.join(cells)} | {np.mean(every):.1%} ({low:.1%} to {high:.1%}) |")
        if low > MOST_FALSE if name.startswith("like") else np.mean(every) < FEWEST_FOUND:
            failures.append(name)
    if failures:
        raise SystemExit(f"Flagged too often or too seldom: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
