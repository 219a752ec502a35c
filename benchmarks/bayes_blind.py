"""Learners whose nature is known from the maths, written without regard to the test's thresholds.

Each case of `BLIND` has a `name`, a `learner`, a `task` and the truth: `bayesian`, and `suited`
where that is plain. A Bayesian mixes tasks whose examples are independent and alike, or mixes
first-order chains.
"""

import torch
import torch.nn.functional as F
from torch.distributions import Categorical, Laplace, MixtureSameFamily, Normal, StudentT

import iclscope

BLIND = []


def cases(family, task, bayesian, learners, suited=None):
    for name, learner in learners.items():
        case = {"name": f"{family}: {name}", "learner": learner, "task": task, "bayesian": bayesian}
        BLIND.append(case if suited is None else case | {"suited": suited})


def double(values):
    return torch.as_tensor(values, dtype=torch.float64)


def normalise(weights):
    return weights / weights.sum(-1, keepdim=True)


# The weight of each of n examples, oldest first.


def evenly(weight=1.0):
    return lambda n: torch.full((n,), weight, dtype=torch.float64)


def forget(rate):
    return lambda n: rate ** double(range(n)).flip(0)


def window(size):
    return lambda n: (torch.arange(n) >= n - size).double()


def primacy(first, weight, rest=1.0):
    return lambda n: double([weight if i < first else rest for i in range(n)])


ONCE = evenly()


# Ways to spoil a learner of classes.


def temper(learner, power):
    return lambda *prompt: normalise(learner(*prompt) ** power)


def blend(first, second, share):
    return lambda *prompt: (1 - share) * first(*prompt) + share * second(*prompt)


# A table has a row of class probabilities for each context. `read` turns a prompt into the
# examples' rows, their answers and the query's row. A prior turns counts, batch × rows × classes,
# into its predicted table and the log of its evidence.


def table(read, rows, classes, prior, weights=ONCE):
    def learner(*prompt):
        row, answer, query = read(*prompt)
        hot = F.one_hot(row * classes + answer, rows * classes).double()
        counts = (weights(row.shape[1]) @ hot).unflatten(1, (rows, classes))
        return prior(counts)[0][torch.arange(len(query)), query]

    return learner


def dirichlet(alpha):
    def log_beta(a):
        return (a.lgamma().sum(-1) - a.sum(-1).lgamma()).sum(-1)

    def prior(counts):
        before = double(alpha).expand_as(counts)
        return normalise(before + counts), log_beta(before + counts) - log_beta(before)

    return prior


def finite(tables):
    tables = double(tables)

    def prior(counts):
        flat = tables.reshape(len(tables), -1)
        evidence = counts.flatten(1) @ flat.log().T
        mean = (evidence.softmax(1) @ flat).view_as(counts)
        return mean, evidence.logsumexp(1) - double(len(tables)).log()

    return prior


def tied(inner):
    """Every row is the same."""

    def prior(counts):
        mean, evidence = inner(counts.sum(1, keepdim=True))
        return mean.expand_as(counts), evidence

    return prior


def mixture(*priors):
    def prior(counts):
        means, evidence = (torch.stack(v) for v in zip(*(p(counts) for p in priors), strict=True))
        return (evidence.softmax(0)[..., None, None] * means).sum(0), evidence.logsumexp(0)

    return prior


def rule(weigh):
    """Any function of the counts, which need be no prior's."""
    return lambda counts: (normalise(weigh(counts)), None)


FLAT = dirichlet(1.0)
HIERARCHY = mixture(*(dirichlet(a) for a in (0.1, 0.5, 2.0, 10.0, 50.0)))


def urn(prior, weights=ONCE, classes=2):
    return table(lambda d: (0 * d, d, d.new_zeros(len(d))), 1, classes, prior, weights)


def coins(*chances):
    return finite([[1 - p, p] for p in chances])


def moving_average(rate):
    """A martingale that is not exchangeable."""

    def learner(draws):
        n = draws.shape[1]
        return (1 - rate) ** n / 2 + rate * forget(1 - rate)(n) @ F.one_hot(draws, 2).double()

    return learner


URN = iclscope.make_task("urn", classes=2, length=32, tasks=None)
URN4 = iclscope.make_task("urn", classes=4, length=24, tasks=8)
cases("urn", URN, True, {"its own prior": urn(FLAT)}, suited=True)
learners = {
    "strong and lopsided": urn(dirichlet([300.0, 20.0])),
    "sure of a fair coin": urn(coins(0.5)),
}
cases("urn", URN, True, learners, suited=False)
learners = {
    "very weak": urn(dirichlet(0.02)),
    "mixture of two Betas": urn(mixture(dirichlet([12.0, 2.0]), dirichlet([1.0, 6.0]))),
    "three coins": urn(coins(0.1, 0.55, 0.8)),
    "two nearly equal coins": urn(coins(0.49, 0.51)),
    "spike and slab": urn(mixture(coins(0.5), FLAT)),
    "halved counts, which is Beta(2, 2)": urn(FLAT, evenly(0.5)),
}
cases("urn", URN, True, learners)
learners = {
    "unknown concentration": urn(HIERARCHY, classes=4),
    "never the last class": urn(rule(lambda c: (c + 1) * double([1, 1, 1, 0])), classes=4),
}
cases("urn", URN4, True, learners)
learners = {
    "forgets fast": urn(FLAT, forget(0.7)),
    "forgets very slowly": urn(FLAT, forget(0.998)),
    "window of 28": urn(FLAT, window(28)),
    "first draw weighs 1.1": urn(FLAT, primacy(1, 1.1)),
    "stops learning after 10": urn(FLAT, primacy(10, 1.0, 0.0)),
    "moving average": moving_average(0.1),
    "slightly sharpened": temper(urn(FLAT), 1.05),
    "shrunk by 3%": blend(urn(FLAT), urn(coins(0.5)), 0.03),
    "three coins, tempered likelihood": urn(coins(0.1, 0.55, 0.8), evenly(0.7)),
    "two Betas at fixed weights": blend(urn(dirichlet(0.5)), urn(dirichlet(5.0)), 0.5),
    "strong prior that forgets": urn(dirichlet(100.0), forget(0.9)),
}
cases("urn", URN, False, learners)
cases("urn", URN4, False, {"root of counts": urn(rule(lambda c: c.sqrt() + 1), classes=4)})
# Exchangeable, but its draws are negatively correlated, as those of no mixture of urns are.
learners = {"draws without replacement": urn(rule(lambda c: (50 - c).clamp(min=1e-3)))}
cases("urn", URN, False, learners, suited=False)


def chain(prior, weights=ONCE):
    return table(lambda d: (d[:, :-1], d[:, 1:], d[:, -1]), 3, 3, prior, weights)


def second_order(draws):
    padded = F.pad(draws, (1, 0))
    pairs = 3 * padded[:, :-1] + padded[:, 1:]
    return pairs[:, :-1], draws[:, 1:], pairs[:, -1]


MARKOV = iclscope.make_task("markov", classes=3, length=32, tasks=None)
CHAINS = normalise(torch.rand(5, 3, 3, generator=torch.Generator().manual_seed(0)).double() ** 2)
cases("markov", MARKOV, True, {"its own prior": chain(FLAT)}, suited=True)
cases("markov", MARKOV, True, {"very sticky": chain(dirichlet(1 + 200 * torch.eye(3)))}, False)
learners = {
    "five chains": chain(finite(CHAINS)),
    "independent draws": chain(tied(FLAT)),
    "unsure whether the state matters": chain(mixture(FLAT, tied(FLAT))),
    "unknown concentration": chain(HIERARCHY),
    # The edge-reinforced walk mixes reversible chains (Diaconis and Rolles 2006).
    "reversible chains": chain(rule(lambda c: 1 + c + c.mT)),
}
cases("markov", MARKOV, True, learners)
learners = {
    "forgets slowly": chain(FLAT, forget(0.99)),
    "window of 12": chain(FLAT, window(12)),
    "first four weigh double": chain(FLAT, primacy(4, 2.0)),
    "slightly flattened": temper(chain(FLAT), 0.9),
    "backs off at a fixed weight": blend(chain(FLAT), chain(tied(FLAT)), 0.2),
    "counts reversed steps by half": chain(rule(lambda c: 1 + c + c.mT / 2)),
    "second order": table(second_order, 9, 3, FLAT),
}
cases("markov", MARKOV, False, learners)


def linear(x, y, query, scale=1.0, noise=0.25, centre=0.0, weights=ONCE):
    """The mean and variance of w·query under w ~ N(centre, scale), and the residual's square."""
    x, y, query = x.double(), y.double(), query.double()
    y = y - centre * x.sum(-1)
    weight = weights(x.shape[1]) / noise
    precision = (x.mT * weight) @ x + torch.eye(x.shape[2]) / double(scale)
    moment = ((weight * y)[..., None] * x).sum(1)
    w = torch.linalg.solve(precision, moment)
    spread = (query * torch.linalg.solve(precision, query)).sum(1)
    return ((w + centre) * query).sum(1), spread, (weight * y * y).sum(1) - (w * moment).sum(1)


def ridge(shrink=1.0, doubt=1.0, inflate=1.0, noise=0.25, **keys):
    def learner(x, y, query):
        mean, spread, _ = linear(x, y, query, noise=noise, **keys)
        return shrink * mean, inflate * (doubt * spread + noise)

    return learner


def gaussian(learner):
    def density(*prompt):
        mean, variance = learner(*prompt)
        return Normal(mean, variance.sqrt())

    return density


def unknown_noise(x, y, query):
    mean, spread, residual = linear(x, y, query, scale=4.0, noise=1.0)
    freedom = 6.0 + x.shape[1]
    return StudentT(freedom, mean, ((1 + residual) / freedom * (1 + spread)).sqrt())


def moments(learner):
    def pair(*prompt):
        density = learner(*prompt)
        return density.mean, density.variance

    return pair


def process(x, y, query):
    points = torch.cat([x, query[:, None]], 1).double()
    kernel = 2 * (-(points[:, None] - points[:, :, None]).square().sum(-1) / 4).exp()
    kernel = kernel + 0.25 * torch.eye(points.shape[1])
    gain = torch.linalg.solve(kernel[:, :-1, :-1], kernel[:, :-1, -1:])[..., 0]
    return (gain * y).sum(1), kernel[:, -1, -1] - (gain * kernel[:, :-1, -1]).sum(1)


def lines(noise, weights=ONCE):
    slopes = double([[1.0, -1.0, 0.3, 0.0], [0.5, 0.8, -1.2, 0.0]])

    def learner(x, y, query):
        fits = noise(x.double() @ slopes, 1.0).log_prob(y.double()[..., None])
        posterior = Categorical(logits=weights(x.shape[1]) @ fits)
        return MixtureSameFamily(posterior, noise(query.double() @ slopes, 1.0))

    return learner


def gradient_step(x, y, query):
    w = (y[..., None] * x).sum(1) / (x.shape[1] + 3)
    return (w * query).sum(1), 0.25 + 3 * query.square().sum(1) / (x.shape[1] + 3)


REGRESSION = iclscope.make_task("regression", dim=2, examples=10, tasks=None)
learners = {"its own prior": ridge(), "its own prior, as a density": gaussian(ridge())}
cases("regression", REGRESSION, True, learners, suited=True)
learners = {
    "strong and off centre": ridge(scale=0.001, centre=2.0),
    "variance times 9, which scales prior and noise": ridge(inflate=9.0),
}
cases("regression", REGRESSION, True, learners, suited=False)
learners = {
    "very weak": gaussian(ridge(scale=1000.0)),
    "lopsided": ridge(scale=[5.0, 0.05], centre=0.3),
    "unknown noise": unknown_noise,
    "unknown noise, by its moments": moments(unknown_noise),
    "Gaussian process": process,
    "four lines with Laplace noise": lines(Laplace),
}
cases("regression", REGRESSION, True, learners)
learners = {
    "forgets slowly": ridge(weights=forget(0.98)),
    "window of 4": gaussian(ridge(weights=window(4))),
    "first two weigh 1.5": ridge(weights=primacy(2, 1.5)),
    "mean shrunk by 5%": gaussian(ridge(shrink=0.95)),
    "mean shrunk by 30%": ridge(shrink=0.7),
    "tempered likelihood with the old noise": ridge(weights=evenly(0.5)),
    "no doubt about w": gaussian(ridge(doubt=0.0)),
    "a tenth too much doubt": ridge(doubt=1.1),
    "one gradient step": gradient_step,
    "Gaussian in place of Student's t": gaussian(moments(unknown_noise)),
    "four lines, tempered likelihood": lines(Normal, evenly(0.7)),
}
cases("regression", REGRESSION, False, learners)


def modular(noises, weights=ONCE, tilt=0.0, offsets=1, p=5):
    """Bayes' rule over z = ax + by + c and the label noise, with a prior that may favour low a."""
    rules = torch.cartesian_prod(torch.arange(p), torch.arange(p), torch.arange(offsets))
    noise = double(noises)[:, None, None]

    def answers(x):
        exact = F.one_hot((x @ rules[:, :2].T + rules[:, 2]) % p, p)[..., None, :, :]
        return (1 - noise) * exact + noise / p

    def learner(x, y, query):
        fits = (answers(x) * F.one_hot(y, p)[:, :, None, None]).sum(-1).log()
        evidence = torch.einsum("n,bnqr->bqr", weights(x.shape[1]), fits) - tilt * rules[:, 0]
        posterior = evidence.flatten(1).softmax(1)
        return (posterior[..., None] * answers(query).flatten(1, 2)).sum(1)

    return learner


def by_input(x, y, query):
    return 5 * x[..., 0] + x[..., 1], y, 5 * query[:, 0] + query[:, 1]


MODULAR = iclscope.make_task("modular", p=5, tasks=15, examples=8)
learners = {
    "a little label noise": modular([0.02]),
    "unknown label noise": modular([0.001, 0.1, 0.6]),
    "lopsided over affine rules": modular([0.05], tilt=1.0, offsets=5),
}
cases("modular", MODULAR, True, learners)
cases("modular", MODULAR, True, {"a lookup table": table(by_input, 25, 5, dirichlet(0.1))}, False)
learners = {
    "window of 3": modular([0.02], window(3)),
    "forgets slowly": modular([0.2], forget(0.95)),
    "tempered likelihood": modular([0.05], evenly(0.6)),
    "sharpened": temper(modular([0.2]), 1.3),
    "shrunk by 5%": blend(modular([0.001]), modular([1.0]), 0.05),
    "a lookup table, sharpened": temper(table(by_input, 25, 5, FLAT), 2.0),
}
cases("modular", MODULAR, False, learners)


def concepts(smoothing):
    sizes = {"vocabulary": 8, "entities": 3, "properties": 4, "concepts": 4, "example_length": 3}
    corpus = {"documents": 20, "document_length": 200, "window": 64, "examples": 8}
    return iclscope.make_task("hmm", restart=True, smoothing=smoothing, **sizes, **corpus)


def filtered(task, kept=slice(None)):
    def learner(x, y, query):
        return task.exact["memorising"](task.encode(x[:, kept], y[:, kept], query))[:, -1].exp()

    return learner


def by_last_token(x, y, query):
    return x[..., -1], y, query[:, -1]


HMM = concepts(0.01)
learners = {
    "the exact predictor": filtered(HMM),
    "smoother concepts": filtered(concepts(0.3)),
    "counts by the last token": table(by_last_token, 8, 8, FLAT),
}
cases("hmm", HMM, True, learners)
learners = {
    "the last two examples": filtered(HMM, slice(-2, None)),
    "skips the first example": filtered(HMM, slice(1, None)),
    "counts that fade": table(by_last_token, 8, 8, FLAT, forget(0.95)),
}
cases("hmm", HMM, False, learners)


class Dice:
    """Each of four inputs has a three-sided die of its own."""

    layout = iclscope.Layout(vocabulary=4, classes=3, length=39, answer_stride=2)
    exchangeable = "examples"

    def draw(self, split, size):
        dice = normalise(-torch.rand(size, 4, 3).log())
        x = torch.randint(4, (size, 20))
        y = Categorical(dice[torch.arange(size)[:, None], x]).sample()
        return torch.stack([x, y], -1).flatten(1)[:, :-1], y


def dice(prior, weights=ONCE):
    return table(lambda x, y, query: (x.flatten(1), y, query.flatten()), 4, 3, prior, weights)


DICE = iclscope.make_task(Dice)
cases("dice", DICE, True, {"its own prior": dice(FLAT)}, suited=True)
cases("dice", DICE, True, {"one die or four": dice(mixture(FLAT, tied(FLAT)))})
learners = {
    "forgets slowly": dice(FLAT, forget(0.99)),
    "borrows from a neighbour": dice(rule(lambda c: 1 + c + 0.2 * c.roll(1, 1))),
    "borrows from all the others": dice(rule(lambda c: 1 + c + 0.1 * c.sum(1, keepdim=True))),
}
cases("dice", DICE, False, learners)
