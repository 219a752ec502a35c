import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from iclscope.seeds import stream
from iclscope.tasks.regression.config import RegressionConfig
from iclscope.tasks.regression.estimators import ridge
from iclscope.tasks.regression.task import RegressionTask


def make(**keys):
    return RegressionTask(RegressionConfig(**keys), seed=0)


@pytest.mark.parametrize(
    ("prior", "law"), [("gaussian", stats.norm()), ("laplace", stats.laplace(scale=0.5**0.5))]
)
def test_tasks_follow_their_prior_and_a_larger_set_holds_a_smaller(prior, law):
    few, many = (make(prior=prior, tasks=count).seen for count in (5, 4000))
    assert few.equal(many[:5])
    assert stats.kstest(many.flatten(), law.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("tasks", "split", "distinct"), [(3, "train", 3), (3, "ood_val", 50), (None, "train", 50)]
)
def test_only_training_prompts_reuse_the_seen_tasks(tasks, split, distinct, device):
    x, y = make(tasks=tasks, noise_variance=1e-8).draw(split, 50, stream(0, device=device))
    w = torch.linalg.lstsq(x.cpu(), y.cpu()[..., None]).solution[..., 0]
    assert (1 / (torch.cdist(w, w) < 0.05).sum(1)).sum() == pytest.approx(distinct)


@pytest.mark.parametrize("layout", ["packed", "tokens"])
def test_a_layout_shows_each_label_only_after_its_answer(layout):
    task = make(layout=layout, dim=2, examples=4)
    x, y = task.draw("train", 3, stream(0))
    tokens, answers = task.codec.encode(x, y), range(task.layout.length)[task.layout.answers]
    assert tokens.shape == (3, task.layout.length, task.layout.fields)
    assert_close(task.codec.decode(tokens), (x, y * torch.tensor([1, 1, 1, 0])))
    for k, position in enumerate(answers):
        other = task.codec.encode(x, y + (torch.arange(4) >= k))
        assert other[:, : position + 1].equal(tokens[:, : position + 1])


def test_the_probes_tell_the_estimators_what_they_changed():
    task = make()
    plain, short, noisy = (
        task.condition("ood_val", 500, stream(0), **probed)
        for probed in ({}, {"context": 3}, {"noise": 4.0})
    )
    assert (short.prompts.scored, plain.prompts.scored) == (1, 16)
    assert short.prompts.targets.equal(plain.prompts.targets[:, :4])
    assert noisy.prompts.targets.equal(plain.prompts.targets)
    x, shown = task.codec.decode(noisy.prompts.tokens)
    assert (shown - plain.prompts.targets)[:, :-1].var() == pytest.approx(4, rel=0.05)
    found = noisy.references["generalising"](noisy.prompts.tokens)
    assert_close(found.mean, ridge(x, shown, 4.25).mean)
