"""The exact filter against hmmlearn on a file of documents, and on one of a million tokens.

python benchmarks/hmm_filter.py CONCEPTS DOCUMENTS

The peer runs its scaled recursion, the quicker of its two, on each concept in turn. The documents
must be of one length. Both must give the same log-likelihoods before a time is printed.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from hmmlearn.hmm import CategoricalHMM

from iclscope.tasks.hmm import Filter, read_mixture
from iclscope.tasks.hmm.document_file import read_documents

ROUNDS = 3


def ours(mixture, tokens, sparse=True):
    exact = Filter(mixture)
    exact.sparse &= sparse
    return exact(tokens).log_evidence.numpy()


def peer(mixture, tokens):
    """A document that a concept cannot produce makes the scaled recursion stop with an error."""
    scores = np.full((len(tokens), mixture.concepts), -np.inf)
    for concept in range(mixture.concepts):
        own, model = mixture.only(concept), CategoricalHMM(mixture.states, implementation="scaling")
        model.startprob_, model.transmat_ = own.start[0].numpy(), own.transition[0].numpy()
        model.emissionprob_ = own.emission[0].numpy()
        for index, document in enumerate(tokens.numpy()):
            try:
                scores[index, concept] = model.score(document[:, None])
            except ValueError as error:
                if "underflow" not in str(error):
                    raise
    return scores


def race(name, mixture, tokens):
    entrants = {
        "ours": lambda: ours(mixture, tokens),
        "ours, general path": lambda: ours(mixture, tokens, sparse=False),
        "hmmlearn": lambda: peer(mixture, tokens),
    }
    seconds, expected = {entrant: [] for entrant in entrants}, ours(mixture, tokens)
    for _ in range(ROUNDS):
        for entrant, work in entrants.items():
            start = time.perf_counter()
            found = work()
            seconds[entrant].append(time.perf_counter() - start)
            np.testing.assert_allclose(found, expected, rtol=1e-9)
    medians = {entrant: statistics.median(times) for entrant, times in seconds.items()}
    for entrant, median in medians.items():
        print(f"{name}, {entrant}: {median:.3f} s, {medians['hmmlearn'] / median:.1f}x")


def main(concepts, documents):
    mixture = read_mixture(Path(concepts))
    tokens = torch.stack([d.tokens for d in read_documents(Path(documents), mixture.vocabulary)])
    print(f"{tokens.numel():,} tokens, {torch.get_num_threads()} threads")
    race("as given", mixture, tokens)
    smooth = mixture.smoothed(0.01)
    race("smoothed", smooth, tokens)

    long = tokens.flatten().repeat(-(-(10**6) // tokens.numel()))[None, : 10**6]
    start = time.perf_counter()
    (belief,) = Filter(mixture, smoothing=0.01).pieces(long)
    loss, seconds = -belief.log_probability.item() / 10**6, time.perf_counter() - start
    print(f"one document of a million tokens: {loss:.4f} nats a token, in {seconds:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
