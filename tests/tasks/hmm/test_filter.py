import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from iclscope.errors import UserError
from iclscope.tasks.hmm import Filter, ginc, lattice, read_mixture
from iclscope.tasks.hmm import filter as filtering
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.document_file import read_documents
from iclscope.tasks.hmm.mixture import Mixture


def distributions(*shape, zeros, generator):
    rows = torch.rand(shape, generator=generator, dtype=torch.float64)
    rows = rows * (rows >= zeros * rows.amax(-1, keepdim=True))
    return rows / rows.sum(-1, keepdim=True)


def general(seed, zeros=0.5):
    """Three states and three tokens, with noisy emissions that differ between the concepts."""
    draw = lambda *shape: distributions(*shape, zeros=zeros, generator=generator)  # noqa: E731
    generator = torch.Generator().manual_seed(seed)
    emission = draw(2, 3, 3)
    emission[:, 0] = torch.tensor([1.0, 0, 0])
    return Mixture(("/", "a", "b"), draw(2), draw(2, 3), (draw(2, 3, 3),), emission, draw(1, 3), 0)


def factorial(seed):
    config = HMMConfig(vocabulary=3, entities=2, properties=3, concepts=2, permutations=2)
    return ginc.generate(replace(config, temperature=1.0, persistence=0.3), seed)


def by_enumeration(mixture, tokens, smoothing=0.0, restart=False):
    """p(tokens | θ), summed over every path of hidden states."""
    if restart and 0 in tokens:
        cut = tokens.index(0)
        before, after = tokens[:cut], tokens[cut + 1 :]
        return by_enumeration(mixture, before, smoothing) * by_enumeration(
            mixture, after, smoothing, restart
        )
    evidence = []
    for c in range(mixture.concepts):
        moves = np.ones((1, 1))
        for factor in mixture.factors:
            moves = np.kron(moves, factor[c % len(factor)].numpy())
        moves = (1 - smoothing) * moves + smoothing / len(moves)
        start, emits = mixture.start[c].numpy(), mixture.emission[c % len(mixture.emission)].numpy()
        evidence.append(
            sum(
                math.prod(start[s] for s in path[:1])
                * math.prod(moves[a, b] for a, b in itertools.pairwise(path))
                * math.prod(emits[s, t] for s, t in zip(path, tokens, strict=True))
                for path in itertools.product(range(len(moves)), repeat=len(tokens))
            )
        )
    return np.array(evidence)


def entropy(p):
    return -sum(x * math.log(x) for x in p if x > 0)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["dense", "sparse", "logs"])
@pytest.mark.parametrize("build", [general, factorial])
@given(
    seed=st.integers(0, 1000),
    tokens=st.lists(st.integers(0, 2), max_size=3),
    smoothing=st.sampled_from([0.0, 0.2]),
    restart=st.booleans(),
)
def test_everything_agrees_with_path_enumeration(build, path, seed, tokens, smoothing, restart):
    mixture = build(seed)
    exact = Filter(mixture, smoothing, restart)
    exact.sparse = path == "sparse"
    if path == "logs":
        exact._floor = math.inf
    belief = exact(torch.tensor([tokens], dtype=torch.long))
    split, evidence = belief.predict(), by_enumeration(mixture, tokens, smoothing, restart)
    assert belief.log_evidence[0].exp().numpy() == pytest.approx(evidence)
    assert not any(part.isnan().any() for part in (*vars(split).values(), belief.posterior))
    joint = evidence * mixture.prior.numpy()
    if joint.sum() == 0:
        assert not belief.defined
        assert (split.log_probs == -math.inf).all()
        return
    posterior = joint / joint.sum()
    assert belief.posterior[0].numpy() == pytest.approx(posterior)
    if restart:  # Only the text since the last delimiter predicts the next token.
        tokens = tokens[max((i + 1 for i, t in enumerate(tokens) if t == 0), default=0) :]
    longer = np.stack([by_enumeration(mixture, [*tokens, y], smoothing) for y in range(3)], 1)
    conditionals = longer / np.maximum(longer.sum(1, keepdims=True), 1e-300)
    following, rest = posterior @ conditionals, posterior @ [entropy(p) for p in conditionals]
    assert split.log_probs[0].exp().numpy() == pytest.approx(following)
    assert split.aleatoric.item() == pytest.approx(rest)
    assert split.epistemic.item() == pytest.approx(entropy(following) - rest, abs=1e-12)


@pytest.mark.parametrize("mixture", [general(0, zeros=0), ginc.generate(HMMConfig(), 0)])
def test_long_documents_agree_with_hmmlearn(mixture):
    hmm = pytest.importorskip("hmmlearn.hmm")
    tokens, _ = mixture.sample(torch.tensor([0, 1]), 300, torch.Generator().manual_seed(0))
    ours = Filter(mixture, 0.01)(tokens).log_evidence
    for concept in range(mixture.concepts):
        own, peer = mixture.smoothed(0.01).only(concept), hmm.CategoricalHMM(mixture.states)
        peer.startprob_, peer.transmat_ = own.start[0].numpy(), own.transition[0].numpy()
        peer.emissionprob_ = own.emission[0].numpy()
        theirs = [peer.score(document[:, None].numpy()) for document in tokens]
        assert ours[:, concept].tolist() == pytest.approx(theirs, rel=1e-10)


@pytest.mark.parametrize(("smoothing", "restart"), [(0, False), (0.01, False), (0, True)])
def test_the_lattice_in_small_pieces_is_the_general_path(monkeypatch, smoothing, restart):
    mixture = ginc.generate(HMMConfig(), 1)
    tokens, _ = mixture.sample(torch.arange(5).repeat(2), 90, torch.Generator().manual_seed(0))
    tokens[3, 40] = (tokens[3, 40] + 7) % 50
    dense, sparse = (Filter(mixture, smoothing, restart) for _ in range(2))
    assert sparse.sparse
    dense.sparse = False
    whole = dense(tokens)
    monkeypatch.setattr(lattice, "_WORKING", 2000)
    monkeypatch.setattr(filtering, "_WORKING", 1500 if smoothing else 100)
    pieces = list(sparse.pieces(tokens))
    assert len(pieces) > 1
    assert_close(torch.cat([p.log_evidence for p in pieces]), whole.log_evidence)
    assert_close(torch.cat([p.predict().log_probs for p in pieces]), whole.predict().log_probs)


@pytest.mark.slow
def test_a_million_tokens_stay_finite_and_cost_the_entropy_rate():
    """A walk around 64 tokens. Each of its 25 documents has a probability near 1e-10000."""
    stay, states = torch.tensor([0.25, 0.5], dtype=torch.float64), torch.eye(64).double()
    moves = stay[:, None, None] * states + (1 - stay[:, None, None]) * states.roll(1, 1)
    uniform = torch.full((2, 64), 1 / 64, dtype=torch.float64)
    mixture = Mixture(ginc.letters(64), stay / stay.sum(), uniform, (moves,), states[None], uniform)
    tokens = (torch.rand(25, 40_000) > 0.25).cumsum(1) % 64
    (belief,) = Filter(mixture).pieces(tokens)
    assert belief.log_evidence.isfinite().all()
    assert belief.posterior.tolist() == [[1, 0]] * 25
    assert -belief.log_probability.sum() / 1e6 == pytest.approx(entropy([0.25, 0.75]), abs=2e-3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("piece", [700, 50])
@pytest.mark.parametrize("back", [0.01, 0.0])
def test_a_state_too_unlikely_for_a_float_can_come_back(sparse, piece, back):
    """Left to right: 300 b's all but rule out the first state, and then only it fits the a's."""
    start, moves, emits = (
        torch.tensor(table, dtype=torch.float64)
        for table in ([[1, 0]], [[[0.9, 0.1], [0, 1]]], [[[0.99, 0.01], [back, 1 - back]]])
    )
    exact = Filter(Mixture(("a", "b"), start[:, 0], start, (moves,), emits, start))
    exact.sparse, belief = sparse, None
    tokens = torch.tensor([[1] * 300 + [0] * 400, [0] * 700])
    for part in tokens.split(piece, 1):
        belief = exact(part, belief)
    # A path is the number of tokens that the first state emits.
    stay = torch.arange(1, 701)
    first, second = (emits[0, state, tokens].log() for state in (0, 1))
    after = torch.cat([second[:, 1:].flip(1).cumsum(1).flip(1), torch.zeros(2, 1)], 1)
    paths = first.cumsum(1) + after + (stay - 1.0).double() * math.log(0.9)
    paths[:, :-1] += math.log(0.1)
    assert_close(belief.log_probability, paths.logsumexp(1))
    assert_close(belief.states[0], belief.states[1])


def test_r_n_is_the_log_likelihood_ratio_for_each_example():
    mixture, tokens = general(3, zeros=0), [1, 0, 2, 0]
    a, b = by_enumeration(mixture, tokens)
    ratio = Filter(mixture)(torch.tensor([tokens])).log_ratio(torch.tensor([1]), 2)
    assert ratio[0].tolist() == pytest.approx([math.log(a / b) / 2, 0])


def test_samples_have_the_frequencies_that_enumeration_gives():
    mixture, count = general(5), 40_000
    tokens, _ = mixture.sample(torch.ones(count).long(), 3, torch.Generator().manual_seed(0))
    found = (tokens.long() @ torch.tensor([9, 3, 1])).bincount(minlength=27) / count
    expected = np.array(
        [by_enumeration(mixture, t)[1] for t in itertools.product(range(3), repeat=3)]
    )
    assert found.numpy() == pytest.approx(expected, abs=0.01)
    assert (expected == 0).any()
    assert not found[expected == 0].any()


def test_the_released_documents_have_the_known_loss(released):
    mixture = read_mixture(released / "concepts.json")
    documents = read_documents(released / "val.jsonl", mixture.vocabulary)
    belief = Filter(mixture)(torch.stack([document.tokens for document in documents]))
    assert -belief.log_probability.sum() / 102_400 == pytest.approx(1.32242, abs=5e-6)
    assert belief.posterior.argmax(-1).tolist() == [document.concept for document in documents]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Filter(m, smoothing=math.nan), "out of range"),
        (lambda m: Filter(replace(m, delimiter=None), restart=True), "no delimiter"),
        (lambda m: Filter(m)(torch.tensor([[0, -1]])), "from 0 to 2"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(UserError, match=message):
        call(general(0))
