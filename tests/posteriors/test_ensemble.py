import pytest
import torch
from scipy.spatial.distance import jensenshannon
from torch import nn
from torch.testing import assert_close

from iclscope import Ensemble


def members(count, outputs):
    return [nn.Sequential(nn.Dropout(), nn.Linear(3, outputs)).double() for _ in range(count)]


def test_two_members_disagree_by_their_jensen_shannon_divergence():
    models, x = members(2, 4), torch.randn(10, 3).double()
    epistemic = Ensemble(models).predict({"input": x}).epistemic
    assert all(model.training for model in models)
    p, q = (model[1](x).softmax(-1).detach().numpy() for model in models)
    assert_close(epistemic, torch.from_numpy(jensenshannon(p, q, axis=1) ** 2))


def test_regressors_disagree_by_the_variance_of_their_means():
    models, x = members(5, 1), torch.randn(10, 3).double()
    split = Ensemble(nn.ModuleList(models)).predict_variance(x, noise_variance=0.5)
    means = torch.stack([model[1](x) for model in models])
    assert_close(split.total, means.var(0, correction=0) + 0.5)


@pytest.mark.parametrize("models", [[], members(1, 2), members(1, 2) * 2, members(1, 2)[0]])
def test_it_needs_two_different_models(models):
    with pytest.raises(ValueError, match="two or more different models"):
        Ensemble(models)
