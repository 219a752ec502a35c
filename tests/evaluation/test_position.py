import pytest
import torch

from iclscope.evaluation.metrics import memorisation
from iclscope.training.examiner import Examiner
from iclscope.training.exams import ClassExam
from iclscope.training.opening import restore
from iclscope.training.recipes import load_config
from iclscope.uncertainty import decompose


@pytest.mark.parametrize(("along", "expected"), [(0, 0), (0.3, 0.3), (1, 1), (-2, 0), (3, 1)])
def test_the_position_is_the_projection_on_the_line_between_the_two(along, expected):
    g, m = torch.randn(2, 50, 3) * torch.tensor([1, 1, 0])
    aside = torch.randn(50, 3) * torch.tensor([0, 0, 1])
    assert memorisation(g.lerp(m, along) + aside, m, g) == pytest.approx(expected, abs=1e-6)


def test_it_is_undefined_where_the_two_agree_or_never_both_answer():
    f, g = torch.randn(2, 5, 3)
    assert memorisation(f, g, g) is None
    assert memorisation(f[:0], f[:0], g[:0]) is None


@pytest.mark.parametrize(("name", "expected"), [("memorising", 1), ("generalising", 0)])
@pytest.mark.parametrize("recipe", ["grok", "ginc"])
def test_an_exact_predictor_stands_at_its_own_end(tiny, tiny_ginc, recipe, name, expected):
    learner = restore(load_config(recipe, tiny if recipe == "grok" else tiny_ginc), None)
    condition = learner.task.condition("ood_val", 32, torch.Generator().manual_seed(0))

    def model(tokens):
        answer = condition.references[name](tokens)
        return (answer if recipe == "grok" else answer.log_probs[:, None]).clamp(min=-100)

    logits = model(condition.prompts.tokens)[:, -1]
    graded = ClassExam(condition).grade(logits, decompose(logits[None]), model)
    assert graded["memorisation"] == pytest.approx(expected, abs=1e-6)
    assert "memorisation" in next(r for r in Examiner(learner).read(0) if r["split"] == "ood_val")
