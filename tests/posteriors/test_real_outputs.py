import pytest
import torch
from torch import nn
from torch.testing import assert_close

from iclscope import IVON, LastLayerLaplace, Uncertainty
from iclscope.uncertainty import decompose_variance

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_variance_splits_as_the_law_of_total_variance_says():
    means, variances = 1e6 + 1e-3 * torch.randn(9, 4).double(), torch.rand(9, 4).double()
    split = decompose_variance(zip(means, variances, strict=True))
    assert_close(split.epistemic, means.var(0, correction=0), rtol=1e-5, atol=0)
    assert_close((split.mean, split.aleatoric), (means.mean(0), variances.mean(0)))
    assert_close(split.total, split.aleatoric + split.epistemic)


@pytest.mark.parametrize("outputs", [1, 3])
def test_laplace_is_bayesian_linear_regression_on_the_features(outputs, tmp_path, device):
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, outputs)).double().to(device)
    x, new = torch.randn(2, 6, 5, 2, device=device).double()
    laplace = LastLayerLaplace(model, model[2], 0.7, noise_variance=0.3).fit([x[:2], x[2:]])
    seen, asked = (nn.functional.pad(model[:2](v), (0, 1), value=1).flatten(0, 1) for v in (x, new))
    covariance = (seen.T @ seen / 0.3 + 0.7 * torch.eye(5).to(x)).inverse()
    expected = (asked @ covariance * asked).sum(-1).view(6, 5, 1).expand(-1, -1, outputs)
    split = laplace.predict_variance(new)
    assert_close((split.mean, split.epistemic, split.total), (model(new), expected, expected + 0.3))
    laplace.save(tmp_path / "posterior")
    loaded = LastLayerLaplace(model, model[2], noise_variance=1.0).load(tmp_path / "posterior")
    assert_close(vars(loaded.predict_variance(new)), vars(split))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="the peer imports torch.jit.script")
def test_laplace_agrees_with_laplace_torch():
    peer = pytest.importorskip("laplace")
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(40, 2)
    theirs = peer.Laplace(model, "regression", "last_layer", "full", sigma_noise=0.5)
    theirs.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :1]), 16))
    ours = LastLayerLaplace(model, model[2], 1.0, noise_variance=0.25).fit(x)
    assert_close(ours.predict_variance(x).epistemic, theirs(x)[1][..., 0], rtol=1e-3, atol=0)


def test_ivon_spreads_a_linear_model_by_its_own_variances():
    model, x = nn.Linear(3, 1, bias=False), torch.randn(5, 3)
    optimizer = IVON(model.parameters(), lr=0.1, ess=10, hess_init=0.4, weight_decay=0.1)
    split = optimizer.predict_variance(model, x, samples=2000, noise_variance=0.25)
    assert_close(split.epistemic[:, 0], x.square().sum(1) / 5, rtol=0.12, atol=0)
    paired = optimizer.predict_variance(model, x, 4, forward=lambda m, x: (m(x), 0.25))
    assert_close(vars(paired), vars(optimizer.predict_variance(model, x, 4, noise_variance=0.25)))


def test_the_wrong_kind_of_prediction_is_named():
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    regressor = LastLayerLaplace(model, model, noise_variance=1).fit(x)
    assert_close(vars(regressor.predict(x)), vars(regressor.predict_variance(x)))
    with pytest.raises(ValueError, match="with a noise_variance"):
        LastLayerLaplace(model, model).fit(x).predict_variance(x)
    with pytest.raises(ValueError, match="not positive"):
        LastLayerLaplace(model, model, noise_variance=0)
    with pytest.raises(TypeError, match="Pass noise_variance"):
        IVON(model.parameters(), lr=0.1, ess=10).predict_variance(model, x)


@pytest.mark.parametrize(
    ("outputs", "targets", "refusal"),
    [
        (1, lambda x: 3 * x[:, :1], "pass noise_variance"),
        (1, lambda x: x[:, 0].sigmoid(), "pass noise_variance"),
        (1, lambda x: (4 * x[:, 0].abs()).long(), "pass noise_variance"),
        (3, lambda x: x[:, :3], "pass noise_variance"),
        (3, lambda x: (x[:, :3] > 0).float(), "several classes at once"),
        (1, lambda x: (x[:, :1] > 0).float(), None),
        (1, lambda x: (x[:, 0] > 0).long().masked_fill(x[:, 1] > 0, -100), None),
        (3, lambda x: x[:, :3].argmax(-1), None),
        (3, lambda x: x[:, :3].softmax(-1), None),
    ],
)
def test_laplace_takes_a_model_for_a_classifier_only_if_its_targets_are_classes(
    outputs, targets, refusal
):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs)), torch.randn(32, 4)
    batches, posterior = [(x, targets(x))], LastLayerLaplace(model, model[2])
    if refusal is None:
        assert isinstance(posterior.fit(batches).predict(x), Uncertainty)
        return
    for _ in range(2):  # A refused guess is not kept.
        with pytest.raises(ValueError, match=refusal):
            posterior.fit(batches)
    told = LastLayerLaplace(model, model[2], noise_variance=0.25).fit(batches)
    assert (told.predict_variance(x).aleatoric == 0.25).all()
