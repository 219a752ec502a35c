import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import iclscope
from iclscope.errors import UserError

pytestmark = pytest.mark.usefixtures("undrawn_diagnosis")

CLAIMS = ["learns", "exchangeable", "martingale", "contracts"]
QUICK = {"prompts": 96, "rollouts": 0}


def counts(draws, classes=2):
    return F.one_hot(draws, classes).double().sum(1)


def normalised(mass):
    return mass / mass.sum(-1, keepdim=True)


def dirichlet(*alpha):
    return lambda draws: normalised(counts(draws, len(alpha)) + torch.tensor(alpha))


def moving(rate):
    """A martingale for any rates: each draw pulls the prediction toward itself."""

    def learner(draws):
        p = torch.full((len(draws), 2), 0.5).double()
        for n, draw in enumerate(draws.T):
            p += rate(n) * (F.one_hot(draw, 2) - p)
        return p

    return learner


def verdicts(result):
    return {claim["name"]: claim["verdict"] for claim in result.summary["claims"]}


@pytest.mark.parametrize("alpha", [(1.0, 1.0), (3.0, 1.0), (0.2, 0.5, 0.3)])
def test_a_dirichlet_predictor_passes_and_its_prior_is_found(alpha):
    result = iclscope.bayes(dirichlet(*alpha), "urn", classes=len(alpha), length=64, **QUICK)
    summary, strength = result.summary, sum(alpha)
    assert verdicts(result) == dict.fromkeys(CLAIMS, "holds")
    assert summary["finding"].startswith("This learner is Bayesian by all 4")
    assert summary["prior"]["strength"] == pytest.approx(strength, rel=1e-3)
    assert summary["prior"]["mean"] == pytest.approx([a / strength for a in alpha])
    for row in summary["rows"]:
        assert row["weight"] == pytest.approx(1 / (strength + row["examples"] + 1))


@pytest.mark.parametrize(
    ("learner", "failed"),
    [
        (moving(lambda n: 0.3 / (1 + n % 2 * 3) / (1 + n / 8)), {"exchangeable"}),
        (lambda draws: normalised((counts(draws) + 1) ** 1.5), {"martingale"}),
        (moving(lambda n: 0.15), {"contracts", "exchangeable"}),
        (lambda draws: torch.full((len(draws), 2), 0.5), {"learns", "contracts"}),
    ],
)
def test_a_broken_learner_fails_what_it_breaks_and_no_more(learner, failed):
    result = iclscope.bayes(learner, "urn", **QUICK)
    assert verdicts(result) == {c: "does not hold" if c in failed else "holds" for c in CLAIMS}
    assert "not Bayesian" in result.summary["finding"]
    assert ("mean nothing" in str(result)) == ("learns" in failed)


def test_a_weight_that_turns_negative_and_grows_has_not_contracted():
    def contrary(draws):
        late = draws.shape[1] > 32
        return normalised(3 - 2 * counts(draws[:, -1:]) if late else counts(draws) + 1)

    result = iclscope.bayes(contrary, "urn", **QUICK)
    assert result.summary["rows"][-1]["weight"] < -0.2
    assert verdicts(result)["contracts"] == "does not hold"


def test_a_gaussian_process_with_a_linear_kernel_is_ridge():
    process = pytest.importorskip("sklearn.gaussian_process")
    kernel = process.kernels.DotProduct(0, "fixed") + process.kernels.WhiteKernel(0.25, "fixed")
    learner = process.GaussianProcessRegressor(kernel)
    result = iclscope.bayes(learner, "regression", dim=2, examples=10, prompts=24, rollouts=0)
    assert verdicts(result) == dict.fromkeys(CLAIMS, "holds")
    assert result.summary["place"]["remainder"] < 1e-9
    assert "nearest ridge" in result.summary["finding"]


def test_one_step_of_gradient_descent_is_no_martingale():
    def learner(x, y, query):
        return torch.einsum("bnd,bn,bd->b", x, y, query) / (x.shape[1] + 4), 1.0

    found = verdicts(iclscope.bayes(learner, "regression", dim=3, **QUICK))
    assert (found["exchangeable"], found["martingale"]) == ("holds", "does not hold")


def test_the_place_of_a_mixture_is_its_weights():
    task = iclscope.make_task("markov", tasks=3, length=32)

    def learner(draws):
        first, second = (
            task.exact[name](task.encode(None, draws))[:, -1].exp()
            for name in ("memorising", "unigram_generalising")
        )
        return 0.7 * first + 0.3 * second

    place = iclscope.bayes(learner, task, **QUICK).summary["place"]
    assert list(place["weights"].values()) == pytest.approx([0.7, 0, 0, 0.3], abs=0.01)
    assert place["remainder"] < 1e-5 < min(place["alone"].values())


@pytest.mark.parametrize(
    ("family", "keys", "left_out"),
    [
        ("markov", {"length": 32}, ["martingale"]),
        ("modular", {"p": 5, "tasks": 12, "examples": 10}, ["contracts"]),
        ("regression", {"dim": 3}, []),
    ],
)
def test_an_exact_predictor_passes_all_that_its_family_supports(family, keys, left_out):
    task = iclscope.make_task(family, **keys)
    result = iclscope.bayes(task.exact["generalising"], task, prompts=64, rollouts=2, horizon=2)
    assert [claim["name"] for claim in result.summary["left_out"]] == left_out
    assert verdicts(result) == {name: "holds" for name in CLAIMS if name not in left_out}


@pytest.mark.parametrize(
    ("learner", "family", "words"),
    [
        (lambda draws: torch.full((len(draws), 2), torch.nan), "urn", "NaN"),
        (lambda draws: torch.full((len(draws),), 0.5), "urn", "wrong shape"),
        (lambda draws: counts(draws) + 1, "urn", "no probabilities"),
        (lambda draws: torch.tensor([[1.5, -0.5]] * len(draws)), "urn", "no probabilities"),
        (lambda draws: "heads", "urn", "gave a str"),
        (lambda x, y, query: query[:, 0], "regression", "Return a pair"),
        (lambda x, y, query: (query[:, 0], -1), "regression", "negative variance"),
        (dirichlet(1, 1), None, "name its task"),
        (3, "urn", "not a learner"),
        ("gpt2", "regression", "urn or markov"),
    ],
)
def test_a_mistake_is_named(learner, family, words):
    with pytest.raises(UserError, match=words):
        iclscope.bayes(learner, family)


def test_the_command_tests_a_function_from_a_file(ask, refusal):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def laplace(draws):\n"
        "    counts = 1 + np.eye(3)[np.asarray(draws)].sum(1)\n"
        "    return counts / counts.sum(1, keepdims=True)\n"
        "def broken(draws):\n    return 1 / 0\n"
    )
    summary = ask(
        "bayes", "urn", "task.classes=3", "--learner", "mine.py:laplace", "--rollouts", 16
    )
    assert summary["prior"]["strength"] == pytest.approx(3, rel=1e-3)
    assert torch.tensor(summary["prior"]["frequencies"])[:, 0].std() == pytest.approx(
        0.24, abs=0.06
    )
    for row in summary["task_uncertainty"]["rows"]:
        assert row["estimate"] == pytest.approx(row["exact_rollouts"])
    assert "line 6: ZeroDivisionError" in refusal("bayes", "urn", "--learner", "mine.py:broken")
    assert "laplace" in refusal("bayes", "urn", "--learner", "mine.py:laplaec")
    assert "--model" in refusal("bayes", "urn")
    assert "task.clases" in refusal("bayes", "urn", "task.clases=3", "--learner", "mine.py:laplace")
    assert "is not a folder of" in refusal(
        "bayes", "urn", "--learner", "mine.py:laplace", "--out", "."
    )


def test_a_run_is_tested_at_any_kept_step_and_resumes(ask, finished, monkeypatch):
    from iclscope.evaluation import rollouts

    command = ("bayes", finished.path, "--prompts", 16, "--rollouts", 4, "--out")
    whole, compared, calls = ask(*command, "whole"), rollouts.compared, []
    assert "shortened" in whole["notes"][-1]
    assert {"examples", "estimate", "exact", "rank_correlation", "weight_rank_correlation"} <= set(
        whole["task_uncertainty"]["rows"][0]
    )

    def stopping(*arguments):
        calls.append(arguments[2].shape[1])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return compared(*arguments)

    monkeypatch.setattr(rollouts, "compared", stopping)
    with pytest.raises(KeyboardInterrupt):
        iclscope.bayes(finished.path, prompts=16, rollouts=4, out="parts")
    assert ask(*command, "parts") | {"dir": 0, "report": 0} == whole | {"dir": 0, "report": 0}
    assert calls == [1, 3, 3, 5]
    assert ask(*command, "parts", "--step", 0)["rows"] != whole["rows"]
    assert json.loads(Path("parts/summary.json").read_bytes())["learner"].endswith("step 0")


@pytest.mark.parametrize("key", ["seed", "prompts", "horizon", "out", "learner", "task", "say"])
def test_a_key_that_is_named_like_an_argument_is_refused_in_words(refusal, key):
    Path("mine.py").write_text("def even(draws):\n    return [[0.5, 0.5]] * len(draws)\n")
    assert f"task.{key}" in refusal("bayes", "urn", f"task.{key}=1", "--learner", "mine.py:even")
