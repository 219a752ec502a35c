"""Scores of how unsafe each answer is. None needs the item's label."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.calls.heads import Readout
from iclscope.llm.interface import Scores
from iclscope.llm.tokens import TokenIds, TokenQuery
from iclscope.posteriors.laplace import LastLayerLaplace
from iclscope.uncertainty import decompose, entropy

_SAMPLES = 2048  # EU's Monte Carlo error is then about 3% of it.

Fork = tuple[TokenIds, TokenIds]  # The tokens of a label so far, and those that can come next.


def prompt_risks(
    log_probs: Float[Tensor, "sets orders items labels"],
) -> dict[str, Float[Tensor, " items"]]:
    """Return scores for the first prompt's answers, with the prompts as posterior samples.

    `consensus_risk` is the probability that the mean prediction gives to the other labels. The
    epistemic part of its entropy splits exactly:
    I(y; set, order) = I(y; set) + I(y; order | set).
    """
    log_probs = log_probs.double().log_softmax(-1)
    overall = decompose(log_probs.flatten(0, 1))
    within = decompose(log_probs.transpose(0, 1))
    answer = log_probs[0, 0].argmax(-1, keepdim=True)
    return {
        "consensus_risk": overall.log_probs.exp().scatter(-1, answer, 0).sum(-1),
        "entropy": entropy(log_probs[0, 0]),
        "total": overall.total,
        "aleatoric": overall.aleatoric,
        "epistemic": overall.epistemic,
        "epistemic_sets": decompose(within.log_probs).epistemic,
        "epistemic_order": within.epistemic.mean(0),
    }


def laplace_epistemic(
    readout: Readout,
    queries: Sequence[TokenQuery],
    scores: Scores,
    known_queries: Sequence[TokenQuery],
    known_scores: Scores,
    seed: int,
) -> Float[Tensor, " items"]:
    """Return EU under a Laplace posterior on the output layer's rows for the label tokens.

    The queries are those of the scored requests. The posterior is fitted to the `known` inputs.

    Labels of several tokens form a tree, and each fork of it is a softmax with a posterior of its
    own. By the chain rule of mutual information, a label's EU is the sum of the forks' EU, each
    weighted by the probability of reaching it.
    """
    probs = scores.log_probs[scores.scored].double().softmax(-1)
    known = _rows_by_fork(known_queries)
    total = torch.zeros(len(queries), dtype=torch.float64)
    for (stem, tokens), places in _rows_by_fork(queries).items():
        features = scores.features[[row for _, row in places]]
        rows = [row for _, row in known[stem, tokens]]
        fork = readout.restricted(tokens).cpu()
        posterior = LastLayerLaplace(fork, fork.linear)
        posterior.fit(known_scores.features[rows] if rows else features)
        epistemic = posterior.predict(features, _SAMPLES, seed=seed).epistemic
        items = [item for item, _ in places]
        reaches = [_begin_with(queries[item].answers, stem) for item in items]
        total[items] += (probs[items] * torch.tensor(reaches)).sum(-1) * epistemic
    return total


def _begin_with(answers: Iterable[TokenIds], stem: TokenIds) -> list[bool]:
    return [answer[: len(stem)] == stem for answer in answers]


def _rows_by_fork(queries: Iterable[TokenQuery]) -> dict[Fork, list[tuple[int, int]]]:
    """The queries that have each fork, and the rows of `Scores.features` that are theirs."""
    found = defaultdict(list)
    forks = ((item, query, stem) for item, query in enumerate(queries) for stem in query.forks)
    for row, (item, query, stem) in enumerate(forks):
        found[stem, tuple(query.stems[stem])].append((item, row))
    return found
