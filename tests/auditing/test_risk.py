import math

import pytest
import torch
from torch.testing import assert_close

from iclscope.auditing.risk import laplace_epistemic, prompt_risks
from iclscope.calls.heads import Readout
from iclscope.calls.links import Link
from iclscope.llm.interface import Scores
from iclscope.llm.tokens import TokenQuery
from iclscope.posteriors.laplace import LastLayerLaplace
from iclscope.uncertainty import decompose


def readout(head):
    return Readout(head.weight, head.bias, Link.identity(head.out_features))


def scores_of(log_probs, features):
    return Scores(log_probs, log_probs <= 0, log_probs > 0, features)


def test_disagreement_is_put_down_to_sets_or_to_order():
    yes, no, even = [0.0, -50.0], [-50.0, 0.0], [-3.0, -3.0]
    items = [[[yes, yes], [no, no]], [[yes, no], [no, yes]], [[even, even], [even, even]]]
    risks = prompt_risks(torch.tensor(items).permute(1, 2, 0, 3))
    bits = {
        "entropy": [0, 0, 1],
        "total": [1, 1, 1],
        "aleatoric": [0, 0, 1],
        "epistemic": [1, 1, 0],
        "epistemic_sets": [1, 0, 0],
        "epistemic_order": [0, 1, 0],
    }
    for name, expected in bits.items():
        assert (risks[name] / math.log(2)).tolist() == pytest.approx(expected, abs=1e-9)


def test_risk_is_high_for_a_confident_answer_that_other_prompts_reject():
    probs = torch.tensor([[0.99, 0.01], [0.1, 0.9], [0.1, 0.9]])
    assert prompt_risks(probs.log()[:, None, None])["consensus_risk"].item() == pytest.approx(
        1.81 / 3
    )


def test_laplace_eu_over_a_tree_of_labels_is_the_mutual_information_of_the_whole_label():
    head, count = torch.nn.Linear(3, 10), 40
    query = TokenQuery((0,), ((4,), (5, 6), (5, 7)))
    features = torch.randn(count, 2, 3)

    # Draw each fork's logits from its Gaussian, and multiply them out into the three labels.
    forks = []
    for index, tokens in enumerate(([4, 5], [6, 7])):
        layer = torch.nn.Linear(3, 2)
        layer.load_state_dict({name: value[tokens] for name, value in head.state_dict().items()})
        x = features[:, index]
        covariance = LastLayerLaplace(layer, layer).fit(x).logit_covariance(x)
        normal = torch.distributions.MultivariateNormal(layer(x).detach(), covariance)
        forks.append(normal.sample((8000,)).log_softmax(-1))
    expected = decompose(torch.cat([forks[0][..., :1], forks[0][..., 1:] + forks[1]], -1))

    scores = scores_of(expected.log_probs, features.flatten(0, 1))
    found = laplace_epistemic(
        readout(head), [query] * count, scores, [query] * count, scores, seed=0
    )
    assert_close(found.float(), expected.epistemic, rtol=0.12, atol=0)


def test_laplace_eu_is_highest_far_from_the_inputs_it_was_fitted_to():
    head, query = torch.nn.Linear(2, 2, bias=False), TokenQuery((0,), ((0,), (1,)))

    def scored(features):
        even = torch.zeros(len(features), 2)
        return [query] * len(features), scores_of(even, features)

    known = scored(torch.randn(200, 2) * torch.tensor([1, 0.01]))
    near, far = laplace_epistemic(readout(head), *scored(torch.eye(2)), *known, seed=0)
    assert far > 5 * near
