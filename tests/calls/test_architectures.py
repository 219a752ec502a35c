"""`Monitor` and Laplace agree with plain forward passes on real architectures and adapters."""

import copy

import pytest
import torch
from torch.testing import assert_close

from iclscope import IVON, Ensemble, LastLayerLaplace, Monitor
from tests.architectures import (
    ADAPTERS,
    CAUSAL,
    CLASSIFIERS,
    NEED_TASK_IDS,
    VOCABULARY,
    adapted,
    causal_lm,
    classifier,
)

pytestmark = [
    pytest.mark.usefixtures("unshaped"),
    pytest.mark.filterwarnings("error:The reading", "ignore:IVON's curvature", "ignore:::peft"),
]

IDS = torch.randint(3, VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(0))
KEPT = torch.arange(6) < torch.tensor([6, 3, 5, 6, 2, 4, 6, 5])[:, None]
BATCH = {"input_ids": IDS * KEPT, "attention_mask": KEPT.long()}
PAIRS = BATCH | {"token_type_ids": (torch.arange(6) > 1).long().expand(8, 6)}
SURE = 1e12  # A prior that leaves the weights where they are.

ON_LAYERS = [kind for kind, settings in ADAPTERS.items() if "target_modules" in settings]
# Lily mixes its experts by the mean of its input, and Poly by task ids that only the model has.
REFUSED_ON_HEAD = {"LILY": "is not a linear map", "POLY": "cannot run apart from the model"}


def batch_for(kind):
    return BATCH | ({"task_ids": torch.zeros(8).long()} if kind in NEED_TASK_IDS else {})


def agrees(model, batch=BATCH, head=None):
    """At every position for Laplace, and over the unpadded ones for the monitor."""
    with torch.no_grad():
        logits = model(**batch).logits
    kept = logits[:, -6:][KEPT] if logits.ndim == 3 else logits
    # Half of `seen` is then more than `held_out`, so all of that is scored.
    monitor = Monitor(model, seen=[batch] * 3, held_out=batch, prior_precision=SURE, samples=2)
    entropy = torch.distributions.Categorical(logits=kept).entropy().mean().item()
    assert monitor.observe(0).total == pytest.approx(entropy, rel=1e-4)
    laplace = LastLayerLaplace(model, head or model.get_output_embeddings(), SURE).fit(batch)
    assert laplace.positions == len(kept)
    assert_close(laplace.predict(batch, 2).log_probs, logits.log_softmax(-1), atol=1e-3, rtol=0)


def head_of(model):
    head = getattr(model, "score", None) or model.classifier
    return getattr(head, "out_proj", head)


@pytest.mark.slow
@pytest.mark.parametrize("family", CAUSAL)
def test_a_language_model_plain_and_under_lora(family):
    agrees(model := causal_lm(family))
    layers = ["in_proj"] if family == "mamba" else "all-linear"
    agrees(adapted(model, target_modules=layers))
    head = next(name for name, part in model.named_modules() if name.endswith(("_head", "d_out")))
    agrees(adapted(model, target_modules=[head]))


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_a_classifier_plain_and_under_lora(family):
    plain = classifier(family)
    for model in (plain, adapted(plain, target_modules="all-linear")):
        agrees(model, PAIRS if family == "bert" else BATCH, head_of(model))


@pytest.mark.slow
@pytest.mark.parametrize(("number", "kind"), list(enumerate(ADAPTERS)))
def test_every_adapter(number, kind):
    """On Llama. Those that cannot sit on the head also meet a scale or a cap on the logits here."""
    agrees(adapted(causal_lm(), kind), batch_for(kind))
    if kind not in (*ON_LAYERS, "ADAPTION_PROMPT", "SHADOW"):
        family = ("cohere", "granite", "gemma2")[number % 3]
        settings = {"target_modules": ["norm"]} if kind == "LN_TUNING" else {}
        agrees(adapted(causal_lm(family), kind, **settings), batch_for(kind))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ON_LAYERS)
def test_every_adapter_on_the_head(kind):
    model, batch = adapted(causal_lm("granite"), kind, target_modules=["lm_head"]), batch_for(kind)
    if kind not in REFUSED_ON_HEAD:
        return agrees(model, batch)
    with pytest.raises(ValueError, match=REFUSED_ON_HEAD[kind]):
        Monitor(model, seen=batch, held_out=batch)
    with pytest.raises(ValueError, match=REFUSED_ON_HEAD[kind]):
        LastLayerLaplace(model, model.lm_head).fit(batch)


def test_laplace_on_a_lora_head_is_laplace_on_the_merged_model():
    model = adapted(causal_lm(), target_modules=["q_proj", "lm_head"])
    merged = copy.deepcopy(model).merge_and_unload()
    expected = LastLayerLaplace(merged, merged.lm_head).fit(BATCH).logit_covariance(BATCH)
    for head in (model.lm_head, model.lm_head.base_layer):
        covariance = LastLayerLaplace(model, head).fit(BATCH).logit_covariance(BATCH)
        assert_close(covariance, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Every sample")
def test_a_lora_sentence_pair_classifier_gets_all_its_inputs():
    model = adapted(classifier(), target_modules=["query", "value"])
    expected = model(**PAIRS).logits.log_softmax(-1)
    assert (model(**BATCH).logits.log_softmax(-1) - expected).abs().max() > 0.01
    batch = PAIRS | {"labels": torch.zeros(8).long(), "text": ["a"] * 8}
    for split in (
        Ensemble([model, copy.deepcopy(model)]).predict(batch),
        IVON(model.parameters(), lr=0.1, ess=1e14).predict(model, batch, 2),
    ):
        assert_close(split.log_probs, expected, atol=1e-4, rtol=0)


def test_ivon_trains_and_samples_an_adapter_alone():
    model = adapted(causal_lm("cohere"), target_modules=["v_proj", "lm_head"])
    before = copy.deepcopy(dict(model.named_parameters()))
    optimizer = IVON(model.parameters(), lr=0.1, ess=1e3)
    optimizer.step(lambda: model(**BATCH, labels=IDS).loss.backward())
    for name, weight in model.named_parameters():
        assert torch.equal(weight, before[name]) == ("lora_" not in name)
    expected = optimizer.predict(model, BATCH, 4).epistemic[KEPT].mean().item()
    monitor = Monitor(model, seen=[BATCH] * 3, held_out=BATCH, posterior=optimizer, samples=4)
    assert monitor.observe(0).epistemic == pytest.approx(expected, rel=1e-3)
    with model.disable_adapter(), pytest.raises(ValueError, match="all frozen"):
        optimizer.predict(model, BATCH, 2)
    model = adapted(causal_lm())
    optimizer = IVON(model.parameters(), lr=0.1, ess=1e3)
    model.merge_adapter()
    with pytest.warns(UserWarning, match="EU is 0.*disabled or merged"):
        optimizer.predict(model, BATCH, 2)


def test_virtual_tokens_are_not_scored():
    model = adapted(causal_lm(), "PROMPT_TUNING")
    laplace = LastLayerLaplace(model, model.lm_head)
    assert laplace.fit(IDS).positions == 48
    assert laplace.fit(IDS, mask=lambda _: KEPT).positions == KEPT.sum()
    labels = IDS.masked_fill(torch.arange(6) < 4, -100)
    assert laplace.fit({"input_ids": IDS, "labels": labels}).positions == 16


def test_a_half_precision_reward_model_is_read_at_its_own_position():
    model = classifier("llama", num_labels=1).bfloat16()
    expected = model(**BATCH).logits.float()
    laplace = LastLayerLaplace(model, model.score, noise_variance=1).fit(BATCH)
    assert_close(laplace.predict(BATCH).mean, expected, atol=0.02, rtol=0)
