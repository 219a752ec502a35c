import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from iclscope.errors import UserError
from iclscope.seeds import stream
from iclscope.tasks.hmm import Filter, ginc, read_mixture
from iclscope.tasks.hmm.concept_file import mixture_json
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.prompting import draw_prompts
from iclscope.tasks.hmm.task import HMMTask

SMALL = HMMConfig(documents=3, document_length=40, window=30, examples=2)


def test_the_generator_has_the_structure_of_ginc():
    mixture = ginc.generate(HMMConfig(), 0)
    entity, properties = mixture.factors
    assert mixture.vocabulary[:2] + mixture.vocabulary[26:29] == ("/", "a", "z", "ab", "ac")
    assert (mixture.memory == 0).nonzero().tolist() == [[e, 0] for e in range(10)]
    assert entity.shape == (1, 10, 10)
    assert (entity[0].diag() >= 0.9).all()
    for axis in (1, 2):  # A mixture of permutations is doubly stochastic.
        assert_close(properties.sum(axis), torch.ones(5, 10).double())
    assert (properties == 0).double().mean() == pytest.approx(0.9**10, abs=0.04)
    assert mixture.start.max() / mixture.start.min() == pytest.approx(np.exp(0.1), abs=0.01)
    assert_close(mixture.transition[3], torch.kron(entity[0], properties[3]))


def test_the_vocabulary_changes_the_memory_alone():
    small, large = (ginc.generate(HMMConfig(vocabulary=size), 0) for size in (50, 150))
    assert_close(small.transition, large.transition)
    assert large.memory.max() > 50


def test_a_prompt_keeps_its_start_property_and_its_questions_at_any_n():
    mixture = ginc.generate(HMMConfig(vocabulary=4096), 0)
    few, many = (draw_prompts(mixture, 64, n, 4, stream(0)) for n in (1, 5))
    assert few.test.equal(many.test)
    assert few.examples.equal(many.examples[:, :1])
    text = many.text(0)
    assert text.shape == (64, 5 * 5 + 3)
    assert not text[:, 4::5].any()
    in_column = (text[:, ::5, None, None] == mixture.memory).any(2).all(1)
    assert in_column[:, 1:].any(-1).all()


def test_labels_are_the_optimal_predictor_by_dense_algebra():
    mixture = ginc.generate(HMMConfig(), 0)
    prompts = draw_prompts(mixture, 20, 0, 3, stream(0), choices=torch.full((20,), 3))
    emission = mixture.emission[0]
    for concept, test, label in zip(prompts.concepts, prompts.test, prompts.labels, strict=True):
        states = (torch.arange(100) % 10 == 4).double()
        for token in test:
            states = (states * emission[:, token]) @ mixture.transition[concept]
        assert label == (states @ emission).argmax()


@pytest.mark.slow
def test_the_released_concepts_need_a_remedy_and_give_the_known_accuracies(released):
    mixture = read_mixture(released / "concepts.json")
    assert not Filter(mixture)(draw_prompts(mixture, 200, 64, 10, stream(0)).text(0)).defined.any()
    for n, expected in ((0, 0.56), (4, 0.81), (16, 0.85)):
        prompts = draw_prompts(mixture, 2000, n, 3, stream(0))
        answers = Filter(mixture, 0.01)(prompts.text(0)).predict().log_probs.argmax(-1)
        assert (answers == prompts.labels).double().mean() == pytest.approx(expected, abs=0.04)


def test_a_restart_makes_every_prompt_possible_and_the_order_irrelevant():
    mixture = ginc.generate(HMMConfig(), 0)
    prompts, exact = draw_prompts(mixture, 50, 16, 5, stream(0)), Filter(mixture, restart=True)
    forward = exact(prompts.text(0))
    assert forward.defined.all()
    assert not Filter(mixture)(prompts.text(0)).defined.all()
    backward = exact(replace(prompts, examples=prompts.examples.flip(1)).text(0))
    assert_close(forward.log_evidence, backward.log_evidence)


def test_batches_cover_every_window_of_a_corpus_and_cross_no_document(tmp_path, device):
    mixture = ginc.generate(HMMConfig(), 0)
    documents = [range(1, 7), range(10, 12), range(20, 25)]
    (tmp_path / "Concepts.json").write_text(mixture_json(mixture))
    lines = (json.dumps({"text": " ".join(mixture.vocabulary[t] for t in d)}) for d in documents)
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    files = {"mixture": str(tmp_path / "Concepts.json"), "corpus": str(tmp_path / "train.jsonl")}
    task = HMMTask(HMMConfig(window=4, examples=0, **files), 0)
    batch = task.batch(100, stream(0, device=device))
    assert batch.targets.equal(batch.tokens[..., 0] + 1)
    assert set(batch.tokens[:, 0, 0].tolist()) == {1, 2, 20}
    with pytest.raises(UserError, match=r"longest document .* has 6 tokens"):
        HMMTask(HMMConfig(window=6, examples=0, **files), 0).batch(1, stream(0))


def test_the_exact_loss_on_documents_leaves_out_the_first_token_as_the_model_does():
    task = HMMTask(SMALL, 0)
    condition = task.condition("train", 16, stream(0))
    tokens, targets = condition.prompts.tokens[..., 0], condition.prompts.targets
    each = [
        Filter(task.mixture)(tokens[:3, : t + 1]).predict().log_probs[range(3), targets[:3, t]]
        for t in range(30)
    ]
    assert condition.sequence_loss(3) == pytest.approx(-torch.stack(each).mean().item())


@pytest.mark.slow
def test_a_sample_of_the_family_predicts_unseen_concepts_better_than_the_seen_ones_do():
    condition = HMMTask(HMMConfig(), 0).condition("ood_val", 128, stream(0))
    loss = {
        name: -exact(condition.prompts.tokens).log_probs.gather(1, condition.prompts.targets).mean()
        for name, exact in condition.references.items()
    }
    assert loss["generalising"] < loss["memorising"] - 0.3


def test_noise_replaces_only_the_examples_last_tokens():
    task = HMMTask(SMALL, 0)
    clean, noisy = (task.condition("id_val", 200, stream(0), noise=q).prompts for q in (0, 0.5))
    changed = (clean.tokens != noisy.tokens)[..., 0].double().mean(0)
    assert changed.nonzero()[:, 0].tolist() == [4, 10]
    assert changed[4] == pytest.approx(0.5, abs=0.1)
    assert clean.targets.equal(noisy.targets)
    assert task.filter(noisy.tokens[..., 0]).defined.all()


def test_random_pretraining_is_uniform_and_so_is_its_predictor():
    task = HMMTask(replace(SMALL, pretraining="random", documents=500), 0)
    assert task.corpus[0].bincount().double().std() < 2 * 400**0.5
    condition = task.condition("id_val", 2, stream(0))
    answer = condition.references["memorising"](condition.prompts.tokens)
    assert_close(answer.log_probs.exp(), torch.full((2, 50), 0.02).double())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"examples": 120}, "724 tokens, past task.window"),
        ({"document_length": 100}, "no token to predict"),
        ({"entities": 200}, "past the limits"),
        ({"documents": 10**6}, "more than the limit"),
        ({"corpus": "train.jsonl"}, "task.mixture"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        HMMConfig(**keys)
