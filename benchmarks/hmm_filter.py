"""The exact filter against hmmlearn on a file of documents, and on one of a million tokens.

python benchmarks/hmm_filter.py [CONCEPTS DOCUMENTS]

With no files, it draws 100 documents of 1,024 tokens from the `ginc` recipe's mixture.
The peer scores each concept in turn, by its default recursion in logs and its quicker scaled one.
The documents must be of one length. All must agree on the log-likelihoods before a time is printed.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from hmmlearn.hmm import CategoricalHMM

from iclscope.hardware import keep_freed_memory
from iclscope.seeds import stream
from iclscope.tasks.hmm import Filter, read_mixture
from iclscope.tasks.hmm.document_file import read_documents
from iclscope.training.config import build_task
from iclscope.training.recipes import load_config

ROUNDS = 3


def ours(mixture, tokens, sparse=True):
    exact = Filter(mixture)
    exact.sparse &= sparse
    return exact(tokens).log_evidence.numpy()


def peer(mixture, tokens, implementation):
    """A document that a concept cannot produce makes the scaled recursion stop with an error,
    which spares it the rest of that document."""
    scores = np.full((len(tokens), mixture.concepts), -np.inf)
    for concept in range(mixture.concepts):
        own, model = (
            mixture.only(concept),
            CategoricalHMM(mixture.states, implementation=implementation),
        )
        model.startprob_, model.transmat_ = own.start[0].numpy(), own.transition[0].numpy()
        model.emissionprob_ = own.emission[0].numpy()
        for index, document in enumerate(tokens.numpy()):
            try:
                scores[index, concept] = model.score(document[:, None])
            except ValueError as error:
                if "underflow" not in str(error):
                    raise
    return scores


def race(name, mixture, tokens, default=False):
    entrants = {
        "ours": lambda: ours(mixture, tokens),
        "ours, general path": lambda: ours(mixture, tokens, sparse=False),
        "hmmlearn, scaled": lambda: peer(mixture, tokens, "scaling"),
    }
    seconds, expected = {entrant: [] for entrant in entrants}, ours(mixture, tokens)
    for _ in range(ROUNDS):
        for entrant, work in entrants.items():
            start = time.perf_counter()
            found = work()
            seconds[entrant].append(time.perf_counter() - start)
            np.testing.assert_allclose(found, expected, rtol=1e-9)
    medians = {entrant: statistics.median(times) for entrant, times in seconds.items()}
    if default:  # Once, since it takes so long.
        start = time.perf_counter()
        np.testing.assert_allclose(peer(mixture, tokens, "log"), expected, rtol=1e-9)
        medians["hmmlearn, default"] = time.perf_counter() - start
    for entrant, median in medians.items():
        print(
            f"{name}, {entrant}: {median:.3f} s, {median / medians['ours']:.1f}x ours", flush=True
        )


def documents(concepts=None, file=None):
    if concepts is None:
        mixture, generator = build_task(load_config("ginc")).mixture, stream(0, "documents")
        return mixture, mixture.sample(mixture.draw_concepts(100, generator), 1024, generator)[0]
    mixture = read_mixture(Path(concepts))
    return mixture, torch.stack([d.tokens for d in read_documents(Path(file), mixture.vocabulary)])


def main(*files):
    keep_freed_memory()
    mixture, tokens = documents(*files)
    print(f"{tokens.numel():,} tokens, {torch.get_num_threads()} threads")
    race("as given", mixture, tokens, default=True)
    smooth = mixture.smoothed(0.01)
    race("smoothed", smooth, tokens)

    long = tokens.flatten().repeat(-(-(10**6) // tokens.numel()))[None, : 10**6]
    start = time.perf_counter()
    (belief,) = Filter(mixture, smoothing=0.01).pieces(long)
    loss, seconds = -belief.log_probability.item() / 10**6, time.perf_counter() - start
    print(f"one document of a million tokens: a loss of {loss:.2f}, in {seconds:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (1, 3) else sys.exit(__doc__)
