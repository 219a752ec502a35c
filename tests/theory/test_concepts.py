import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import rel_entr

from iclscope.errors import UserError
from iclscope.seeds import stream
from iclscope.studies.theorems.chains import distinct_concepts
from iclscope.tasks.hmm import ginc
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.theory import fisher
from iclscope.theory.concepts import analyse
from iclscope.theory.prefixes import grow
from iclscope.theory.start_state import counterexample, demonstrate, shift


@pytest.fixture
def mixture():
    def draw(*shape):
        return torch.randn(shape, dtype=torch.float64).softmax(-1)

    emission = torch.block_diag(torch.ones(1, 1).double(), draw(3, 2))[None]
    return Mixture(("/", "a", "b"), draw(3), draw(3, 4), (draw(3, 4, 4),), emission, draw(1, 4), 0)


def joint(start, moves, emission, length):
    """The probability of every sequence of tokens, as an array with an axis for each."""
    table = np.asarray(start)
    for _ in range(length):
        table = (table[..., None, :] * emission.numpy().T) @ np.asarray(moves)
    return table.sum(-1)


def kl(p, q):
    return rel_entr(p, q).sum()


def broken(record):
    return {entry["name"] for entry in record["assumptions"] if not entry["holds"]}


def sums_of_kl(mixture, true, other, length):
    """By the chain rule, ΣKL_j is the KL between the joint distributions."""
    moves, emission = mixture.transition, mixture.emission[0]
    return [
        kl(
            joint(mixture.prompt_starts[0], moves[true], emission, k),
            joint(mixture.start[other], moves[other], emission, k),
        )
        for k in range(1, length + 1)
    ]


@pytest.mark.slow
def test_enumerated_divergences_sum_to_that_of_the_joint_distributions(mixture):
    pairs = analyse(mixture, 5)["pairs"]
    assert len(pairs) == 6
    for pair in pairs:
        expected = sums_of_kl(mixture, pair["true"], pair["other"], 5)
        assert np.cumsum(pair["kl"]) == pytest.approx(expected)
        assert (pair["enumerated"], pair["kl_sum_error"]) == (5, 0)


@pytest.mark.slow
def test_sampled_divergences_have_honest_errors(mixture):
    exact = sums_of_kl(mixture, 0, 1, 9)[-1]
    mixture.start[2] = torch.tensor([0, 0.5, 0.5, 0])  # An infinite ε ends the search for k.
    pairs = [analyse(mixture, 9, 100, 0, seed)["pairs"][0] for seed in range(40)]
    scores = np.array([(pair["kl_sum"] - exact) / pair["kl_sum_error"] for pair in pairs])
    assert pairs[0]["enumerated"] == 5
    assert abs(scores.mean()) < 0.5
    assert 0.7 < scores.std() < 1.35


def test_the_constants_and_the_least_length(mixture):
    record, moves, start = analyse(mixture, 3, true=1), mixture.transition, mixture.start
    c1, c2 = moves[1, :, 0].min(), moves[[0, 2], :, 0].max()
    c3, c4, c5, c8 = start[:, 0].min(), start[:, 0].max(), moves[1].min(), start[1].min()
    c6 = mixture.emission[0].amax(0).min()
    expected = torch.stack([c1, c2, c3, c4, c5, c6, c6**3 * c5**2, c8]).tolist()
    assert [record["concepts"][0][f"c{i}"] for i in range(1, 9)] == pytest.approx(expected)
    assert record["pairs"][0]["epsilon"] == pytest.approx(math.log((c2 / c1) ** 2 * c4 / c3 / c8))

    chains = distinct_concepts()
    for pair in analyse(chains, 2, 10_000, 0)["pairs"]:
        sums = sums_of_kl(chains, 0, pair["other"], 6)
        assert pair["least_length"] == 1 + np.argmax(np.array(sums) > math.log(5))
        assert not pair["distinguishable"]


def test_the_fisher_information_is_the_curvature_of_the_divergence(mixture):
    own, start, basis = mixture.only(0), mixture.prompt_starts[0], fisher.directions(mixture, 0)
    levels = list(itertools.islice(grow(own, start, 100, stream(0)), 4))
    matrices = fisher.information(own, start, basis, levels)
    assert matrices.shape == (3, 2, 2)
    for step in 1e-4 * torch.tensor([[1, 0], [0, 1], [1, 1]]).double():
        moved = own.transition[0] + torch.einsum("d,dst->st", step, basis)
        sums = [
            kl(*(joint(start, moves, own.emission[0], k) for moves in (own.transition[0], moved)))
            for k in range(1, 5)
        ]
        assert (step @ matrices @ step / 2).numpy() == pytest.approx(np.diff(sums), rel=5e-3)
    values = np.linalg.eigvalsh(matrices.numpy())
    found = analyse(mixture, 4, true=0)["concepts"][0]["fisher_condition"]
    assert found == pytest.approx(values.max() / values.min())


def test_margins_and_posterior_distances_agree_with_the_joint_distribution(mixture):
    own, start = mixture.only(0), mixture.prompt_starts[0]
    inputs = torch.tensor(list(itertools.product(range(3), repeat=2)))
    found = shift(own, start, inputs)
    by_start = joint(np.eye(4), own.transition[0], own.emission[0], 3).reshape(4, 9, 3)
    prompt, after = (p.numpy()[:, None, None] * by_start for p in (start, own.transition[0, 0]))
    answers = np.sort(prompt.sum(0) / prompt.sum((0, 2))[:, None])
    posteriors = [p.sum(2) / p.sum((0, 2)) for p in (prompt, after)]
    assert found.margin.numpy() == pytest.approx(answers[:, -1] - answers[:, -2])
    assert found.posterior_tv.numpy() == pytest.approx(abs(np.subtract(*posteriors)).sum(0) / 2)
    assert found.flipped.tolist() == (prompt.sum(0).argmax(1) != after.sum(0).argmax(1)).tolist()
    assert not (found.corrected & found.flipped).any()


def test_the_counterexample_meets_the_published_assumptions_and_flips():
    record = demonstrate()
    assert record["prior_tv"] == pytest.approx(0.015, abs=1e-6)
    assert record["posterior_tv"] == pytest.approx(0.02 / 0.0298 - 0.005 / 0.01495, abs=1e-5)
    assert (record["published_condition"], record["corrected_condition"]) == (True, False)
    assert record["flipped"]
    assert record["optimal"]["answer"] == "a"
    assert broken(analyse(counterexample(), 2)) == {"corrected start state"}


def test_a_mixture_built_for_theorem_1_breaks_nothing():
    record = analyse(distinct_concepts(), 5, true=0)
    assert broken(record) == set()
    assert record["finding"].startswith("Theorem 1 applies")


def test_ginc_makes_the_bound_vacuous_until_it_is_smoothed():
    mixture = ginc.generate(HMMConfig(entities=2, concepts=2), 0)
    record = analyse(mixture, 3, 100, 0)
    assert broken(record) >= {"delimiter transitions", "positive transitions", "every token"}
    assert "--smoothing" in record["finding"]
    (pair,) = record["pairs"]
    assert (pair["vacuous"], pair["distinguishable"], pair["epsilon"]) == (True, False, None)
    assert (pair["kl_sum"], record["concepts"][0]["fisher_condition"]) == (None, None)
    (pair,) = analyse(mixture.smoothed(0.01), 3, 100, 0)["pairs"]
    assert not pair["vacuous"]
    assert pair["least_length"] > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "index", "value", "name"),
    [
        ("prior", (0,), 0, "prior mass"),
        ("start", (0, 2), 0, "positive starts"),
        ("start", (1, 0), 0, "delimiter starts"),
        ("emission", (0, 1, 0), 0.1, "delimiter states"),
    ],
)
def test_each_broken_assumption_is_named(mixture, field, index, value, name):
    assert name not in broken(analyse(mixture, 2, true=0))
    changed = getattr(mixture, field).clone()
    changed[index] = value
    changed /= changed.sum(-1, keepdim=True)
    assert name in broken(analyse(replace(mixture, **{field: changed}), 2, true=0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1,), "--length 1"),
        ((3, 5), "--samples 5"),
        ((3, 100, 7), "--concept 7"),
        ((3, 10**8), "limit"),
    ],
)
def test_requests_out_of_range_are_refused(mixture, arguments, message):
    with pytest.raises(UserError, match=message):
        analyse(mixture, *arguments)
