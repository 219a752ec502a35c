"""Binary, categorical and real outputs, however a model writes them, under each posterior."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, MultivariateNormal
from torch.testing import assert_close

from iclscope import IVON, Ensemble, LastLayerLaplace, Monitor, decompose
from iclscope.likelihoods import BERNOULLI
from tests.calls.test_heads import Finished

pytestmark = pytest.mark.filterwarnings("ignore:IVON's curvature", "error:The reading")

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)).double()
BINARY = [lambda z: z, lambda z: z[:, 0], torch.sigmoid, lambda z: z.squeeze().sigmoid()]


def made(finish, outputs, seed=0):
    torch.manual_seed(seed)
    model = Finished(finish, nn.Linear(8, outputs)).double()
    nn.init.normal_(model.head.weight)
    return model


def raw(model):
    return model.head(model.body(X).tanh()).detach()


def design(model):
    features = nn.functional.pad(model.body(X).tanh(), (0, 1), value=1)
    return features.detach(), torch.cat([model.head.weight, model.head.bias[:, None]], 1).detach()


def binary_split(logits):
    """From samples × …, by the textbook formula."""
    total = Bernoulli(logits.sigmoid().mean(0)).entropy()
    return total, total - Bernoulli(logits=logits).entropy().mean(0)


@pytest.mark.parametrize("finish", BINARY)
def test_an_ensemble_of_one_logit_is_binary(finish):
    models = [made(finish, 1, seed) for seed in range(3)]
    split, logits = Ensemble(models).predict(X), torch.stack([raw(m)[:, 0] for m in models])
    assert_close((split.total, split.epistemic), binary_split(logits))
    assert_close(split.log_probs[:, 1].exp(), logits.sigmoid().mean(0))


def test_each_member_may_end_in_its_own_way():
    endings = lambda z: z, lambda z: z.softmax(-1), lambda z: (z.sum(), z.log_softmax(-1))
    models = [made(finish, 3, seed) for seed, finish in enumerate(endings)]
    assert_close(vars(Ensemble(models).predict(X)), vars(decompose(map(raw, models))))


@pytest.mark.parametrize(
    ("outputs", "finish"), [(3, lambda z: z.softmax(-1)), *((1, f) for f in BINARY[1:])]
)
def test_ivon_gives_the_same_split_whatever_the_ending(outputs, finish):
    plain, ended = (
        IVON(m.parameters(), lr=0.1, ess=30, seed=0).predict(m, X, 8)
        for m in (made(BINARY[0], outputs), made(finish, outputs))
    )
    assert plain.epistemic.shape == (12,)
    assert plain.epistemic.min() > 1e-4
    assert_close(vars(ended), vars(plain))


def test_small_logits_are_not_taken_for_probabilities():
    models = [made(lambda z: z / 100 + 0.5, 1, seed) for seed in range(2)]
    logits = torch.stack([model(X)[:, 0].detach() for model in models])
    assert_close(Ensemble(models).predict(X).total, binary_split(logits)[0])


@pytest.mark.parametrize(("finish", "asked"), [(torch.sigmoid, None), (BINARY[0], "bernoulli")])
def test_several_yes_or_no_logits_are_each_a_question(finish, asked):
    models = [made(finish, 3, seed) for seed in range(3)]
    split = Ensemble(models, likelihood=asked).predict(X)
    assert_close((split.total, split.epistemic), binary_split(torch.stack([*map(raw, models)])))
    seen = X.repeat(3, 1), (X[:, :3] > 0).float().repeat(3, 1)
    reading = Monitor(models[0], seen=seen, held_out=X, prior_precision=1e12).observe(0)
    assert reading.total == pytest.approx(Bernoulli(logits=raw(models[0])).entropy().mean().item())


def test_a_convolutions_classes_are_its_channels():
    models, x = [nn.Conv2d(2, 3, 1) for _ in range(2)], torch.randn(2, 2, 3, 3)
    expected = decompose(model(x).movedim(1, -1) for model in models)
    assert_close(vars(Ensemble(models).predict(x)), vars(expected))


@pytest.mark.parametrize("finish", BINARY)
def test_laplace_on_one_logit_has_the_hessian_of_logistic_regression(finish, tmp_path):
    model = made(finish, 1)
    phi, weight = design(model)
    hessian = torch.autograd.functional.hessian(
        lambda w: BERNOULLI.training_loss(w @ phi[:1].T, torch.ones(1)), weight[0]
    )
    precision = hessian + 0.5 * torch.eye(9)
    LastLayerLaplace(model, model.head, 0.5).fit(X[:1]).save(tmp_path / "posterior")
    laplace = LastLayerLaplace(model, model.head).load(tmp_path / "posterior")
    assert_close(laplace.logit_covariance(X)[:, 0, 0], (phi @ precision.inverse() * phi).sum(1))
    draws = MultivariateNormal(weight[0], precision_matrix=precision).sample((20_000,)) @ phi.T
    split = laplace.predict(X, 20_000)
    assert_close((split.total, split.epistemic), binary_split(draws), atol=0.015, rtol=0)


@pytest.mark.parametrize("finish", [lambda z: z / 4, lambda z: 2 * (z / 2).tanh()])
def test_laplace_takes_a_scale_or_a_cap_into_its_curvature_and_its_draws(finish):
    model = made(finish, 3)
    phi, weight = design(model)
    jacobian = torch.func.jacrev(lambda w: finish(phi @ w.view(3, 9).T))(weight.flatten())
    p = model(X)[0].detach().softmax(-1)
    precision = jacobian[0].T @ (p.diag() - p.outer(p)) @ jacobian[0] + 0.5 * torch.eye(27)
    laplace = LastLayerLaplace(model, model.head, 0.5).fit(X[:1])
    assert_close(laplace.logit_covariance(X), jacobian @ precision.inverse() @ jacobian.mT)
    draws = MultivariateNormal(weight.flatten(), precision_matrix=precision).sample((20_000,))
    expected = decompose(finish(phi @ draws.view(-1, 3, 9).mT))
    assert_close(laplace.predict(X, 20_000).epistemic, expected.epistemic, rtol=0.05, atol=0)


def test_laplace_answers_where_the_model_does_unless_a_mask_says_otherwise():
    model, x = made(lambda z: z[:, -1], 3), X.view(4, 3, 4)
    expected = LastLayerLaplace(flat := made(BINARY[0], 3), flat.head).fit(x[:, -1])
    laplace = LastLayerLaplace(model, model.head).fit(x)
    assert_close(vars(laplace.predict(x)), vars(expected.predict(x[:, -1])))
    laplace.fit(x, mask=lambda _: (torch.arange(3) == 2).expand(4, 3))
    assert_close(laplace.logit_covariance(x), expected.logit_covariance(x))


def test_a_posterior_that_was_stored_without_the_scale_is_refused():
    model = made(BINARY[0], 3)
    state = LastLayerLaplace(model, model.head).fit(X).state_dict()
    for key in ("likelihood", "own_variance", "every_position", "head_shape"):
        del state[key]
    (laplace := LastLayerLaplace(model, model.head)).load_state_dict(state)
    assert laplace.predict(X).epistemic.min() > 0
    laplace.load_state_dict(laplace.state_dict())  # Storing it again does not make it whole.
    model.finish = lambda z: z / 4
    with pytest.raises(ValueError, match="Fit and save it again"):
        laplace.predict(X)


@pytest.mark.parametrize("noise", [[0.01, 4.0], torch.tensor([0.01, 4.0]).double()])
def test_each_output_may_have_its_own_noise_and_units(noise):
    units, variances = torch.tensor([3.0, 0.5]).double(), torch.tensor([0.01, 4.0]).double()
    model = made(lambda z: z * units + 100, 2)
    phi, _ = design(model)
    split = LastLayerLaplace(model, model.head, 0.7, noise_variance=noise).fit(X).predict(X)
    for i, unit in enumerate(units):
        covariance = (unit**2 * phi.T @ phi / variances[i] + 0.7 * torch.eye(9).double()).inverse()
        assert_close(split.epistemic[:, i], unit**2 * (phi @ covariance * phi).sum(1))
    assert_close(split.mean, model(X))
    optimizer = IVON(model.parameters(), lr=0.1, ess=30)
    for each in (
        split,
        optimizer.predict_variance(model, X, 2, noise_variance=noise),
        Ensemble([model, made(BINARY[0], 2)]).predict_variance(X, noise_variance=noise),
    ):
        assert_close(each.aleatoric, variances.expand(12, 2))
    for posterior in (None, optimizer):
        monitor = Monitor(model, seen=X, held_out=X, noise_variance=noise, posterior=posterior)
        assert monitor.observe(0).aleatoric == pytest.approx(2.005)


def test_one_head_may_give_the_mean_and_the_log_variance():
    model = made(lambda z: (z[:, 0], z[:, 1].exp()), 2)
    phi, (mean, variance) = design(model)[0], model(X)
    split = LastLayerLaplace(model, model.head, 1.0, likelihood="gaussian").fit(X).predict(X)
    covariance = (phi.T @ phi / variance.mean() + torch.eye(9)).inverse()
    expected = mean, variance, (phi @ covariance * phi).sum(1)
    assert_close((split.mean, split.aleatoric, split.epistemic), expected)


@pytest.mark.parametrize(
    ("finish", "outputs", "asked", "words"),
    [
        (BINARY[0], 3, "gausian", "Did you mean gaussian"),
        (BINARY[0], 1, "categorical", "does not fit a model that has one output"),
        (lambda z: z.softmax(-1), 3, "bernoulli", "ends in a softmax"),
        (torch.sigmoid, 3, "categorical", "ends in a sigmoid"),
        (lambda z: (z, z.exp()), 1, None, "likelihood='gaussian'"),
        (lambda z: (z, -z.exp()), 1, "gaussian", "log-variance"),
    ],
)
def test_a_likelihood_that_cannot_be_the_models_is_refused(finish, outputs, asked, words):
    model = made(finish, outputs)
    for predict in (
        lambda: Ensemble([model, copy.deepcopy(model)], likelihood=asked).predict(X),
        lambda: IVON(model.parameters(), lr=0.1, ess=30).predict(model, X, likelihood=asked),
        lambda: LastLayerLaplace(model, model.head, likelihood=asked).fit(X),
    ):
        with pytest.raises(ValueError, match=words):
            predict()


def test_a_row_of_single_logits_could_be_rivals_or_not():
    models, x = [made(lambda z: z[..., 0], 1, seed) for seed in range(2)], X.view(4, 3, 4)
    with pytest.warns(UserWarning, match="likelihood='bernoulli'"):
        assert Ensemble(models).predict(x).total.shape == (4,)
    assert Ensemble(models, likelihood="bernoulli").predict(x).total.shape == (4, 3)
    with pytest.raises(ValueError, match="likelihood='bernoulli'"):
        LastLayerLaplace(models[0], models[0].head).fit(x)


def test_copies_are_no_ensemble():
    with pytest.warns(UserWarning, match="EU is 0. The members are copies"):
        Ensemble([made(BINARY[0], 3), made(BINARY[0], 3)]).predict(X)
