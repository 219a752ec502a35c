"""The claims, the prior, and the command."""

import json
from pathlib import Path

import msgspec
import pytest
import torch
import torch.nn.functional as F

import iclscope
from benchmarks.bayes_battery import counts, dirichlet, normalised
from iclscope.bayes_test.records import LearnerSummary, SweepSummary
from iclscope.errors import UserError

pytestmark = pytest.mark.usefixtures("undrawn_diagnosis", "unshaped")

CLAIMS = ["learns", "exchangeable", "martingale", "contracts"]
QUICK = {"prompts": 48, "rollouts": 0}


def moving(rate):
    """A martingale for any rates: each draw pulls the prediction toward itself."""

    def learner(draws):
        p = torch.full((len(draws), 2), 0.5).double()
        for n, draw in enumerate(draws.T):
            p += rate(n) * (F.one_hot(draw, 2) - p)
        return p

    return learner


def verdicts(result):
    return {
        claim["name"]: claim["verdict"]
        for claim in result.summary["claims"]
        if claim["name"] in CLAIMS
    }


@pytest.mark.parametrize("alpha", [(3.0, 1.0), (0.2, 0.5, 0.3)])
def test_a_dirichlet_predictor_passes_and_its_prior_is_found(alpha):
    result = iclscope.bayes(dirichlet(*alpha), "urn", classes=len(alpha), length=32, **QUICK)
    summary, strength = result.summary, sum(alpha)
    assert verdicts(result) == dict.fromkeys(CLAIMS, "holds")
    assert f"is Bayesian under a Dirichlet prior of strength {strength:g} " in summary["headline"]
    assert summary["prior"]["strength"] == pytest.approx(strength, rel=1e-3)
    assert summary["prior"]["mean"] == pytest.approx([a / strength for a in alpha])
    for row in summary["rows"]:
        assert row["weight"] == pytest.approx(1 / (strength + row["examples"] + 1))
    weights = [point["weight"]["value"] for point in summary["positions"]]
    assert weights == pytest.approx([1 / (strength + 31)] * 7)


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
    result = iclscope.bayes(learner, "urn", length=24, **QUICK)
    assert verdicts(result) == {c: "does not hold" if c in failed else "holds" for c in CLAIMS}
    is_constant = "learns" in failed
    assert result.summary["bayesian"]["trivial"] == ("mean nothing" in str(result)) == is_constant
    assert ("ignores its examples" in result.summary["headline"]) == is_constant
    assert "is Bayesian" not in result.summary["finding"]


def test_a_weight_that_turns_negative_and_grows_has_not_contracted():
    def contrary(draws):
        late = draws.shape[1] > 8
        return normalised(3 - 2 * counts(draws[:, -1:]) if late else counts(draws) + 1)

    result = iclscope.bayes(contrary, "urn", length=16, **QUICK)
    assert result.summary["rows"][-1]["weight"] < -0.2
    assert verdicts(result)["contracts"] == "does not hold"


@pytest.mark.slow
def test_a_gaussian_process_with_a_linear_kernel_is_ridge():
    process = pytest.importorskip("sklearn.gaussian_process")
    kernel = process.kernels.DotProduct(0, "fixed") + process.kernels.WhiteKernel(0.25, "fixed")
    learner = process.GaussianProcessRegressor(kernel)
    result = iclscope.bayes(learner, "regression", dim=2, examples=7, prompts=8, rollouts=0)
    assert result.summary["place"]["remainder"] < 1e-9
    assert result.summary["headline"].startswith(
        "GaussianProcessRegressor is Bayesian under the task's Gaussian prior."
    )


def test_the_place_of_a_mixture_is_its_weights():
    task = iclscope.make_task("markov", tasks=3, length=12)

    def learner(draws):
        first, second = (
            task.exact[name](task.encode(None, draws))[:, -1].exp()
            for name in ("memorising", "unigram_generalising")
        )
        return 0.7 * first + 0.3 * second

    place = iclscope.bayes(learner, task, split="new", **QUICK).summary["place"]
    assert list(place["weights"].values()) == pytest.approx([0.7, 0, 0, 0.3], abs=0.01)
    assert place["remainder"] < 1e-5 < min(place["alone"].values())


@pytest.mark.parametrize(
    ("learner", "family", "words"),
    [
        (lambda draws: torch.full((len(draws), 2), torch.nan), "urn", "NaN"),
        (lambda draws: torch.full((len(draws),), 0.5), "urn", "wrong shape"),
        (lambda draws: counts(draws) + 1, "urn", "no probabilities"),
        (lambda draws: torch.tensor([[1.5, -0.5]] * len(draws)), "urn", "no probabilities"),
        (
            lambda draws: normalised(counts(draws)) if draws.shape[1] < 3 else None,
            "urn",
            "NoneType",
        ),
        (lambda draws: normalised(counts(draws)), "urn", "NaN"),
        (lambda draws: torch.full((len(draws), 50), 2), "urn", "classes from 0 to 1"),
        (lambda x, y, query: torch.distributions.Normal(query, 1), "regression", "batch shape"),
        (lambda x, y, query: query[:, :5], "regression", "at least 20 samples"),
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
        iclscope.bayes(learner, family, prompts=8)


@pytest.mark.slow
def test_the_command_tests_a_function_from_a_file(ask, refusal):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def laplace(draws):\n"
        "    counts = 1 + np.eye(3)[np.asarray(draws)].sum(1)\n"
        "    return counts / counts.sum(1, keepdims=True)\n"
        "def broken(draws):\n    return 1 / 0\n"
    )
    summary = ask(
        "bayes",
        "urn",
        "task.classes=3",
        "--learner",
        "mine.py:laplace",
        "--rollouts",
        16,
        "--prompts",
        8,
        "--horizon",
        16,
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


@pytest.mark.slow
def test_a_run_is_tested_at_any_kept_step_and_resumes(ask, finished, monkeypatch):
    from iclscope.evaluation import rollouts

    command = ("bayes", finished.path, "--prompts", 16, "--rollouts", 4, "--out")
    whole, compared, calls = ask(*command, "whole"), rollouts.compared, []
    assert "shortened" in whole["notes"][-1]
    assert msgspec.convert(whole, LearnerSummary) == whole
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


@pytest.mark.parametrize("key", ["seed", "prompts", "out", "task"])
def test_a_key_that_is_named_like_an_argument_is_refused_in_words(refusal, key):
    Path("mine.py").write_text("def even(draws):\n    return [[0.5, 0.5]] * len(draws)\n")
    assert f"task.{key}" in refusal("bayes", "urn", f"task.{key}=1", "--learner", "mine.py:even")


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "short_probes")
def test_a_sweep_gives_a_table_over_seeds(ask, cli, refusal, tiny_untasked):
    keys = ["task.length=8", "task.classes=2", "task.tasks=2,3", "seed=0,1"]
    keys += [key for key in tiny_untasked if not key.startswith("train.steps")]
    keys += ["train.steps=1", "readings.probes=false", "readings.rollouts=2"]
    ask("sweep", "urn", *keys, "--workers", 0, "--no-reports", "--out", "grid")
    command = ("bayes", "grid", "--prompts", 8, "--rollouts", 0, "--split", "seen")
    summary = ask(*command)
    assert msgspec.convert(summary, SweepSummary) == summary
    assert [(cell["settings"], cell["seeds"]) for cell in summary["table"]] == [
        ({"task.tasks": 2}, 2),
        ({"task.tasks": 3}, 2),
    ]
    gaps = [run["bayesian"]["gap"]["value"] for run in summary["runs"][:2]]
    assert summary["table"][0]["gap"]["mean"] == pytest.approx(sum(gaps) / 2)
    assert summary["suited"]["verdict"] == "does not hold"
    first = json.loads(Path(summary["dir"], summary["runs"][0]["run"], "summary.json").read_bytes())
    assert [split["split"] for split in first["splits"]] == ["train"]
    assert "task.tasks=3" in Path(summary["report"]).read_text(encoding="utf-8")
    assert "Of the 4 runs in grid" in cli(*command).out
    assert "Did you mean seen" in refusal("bayes", "grid", "--split", "sean")
