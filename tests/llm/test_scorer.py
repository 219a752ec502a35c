import pytest
import torch
from torch.testing import assert_close

from iclscope.errors import UserError
from iclscope.llm.scorer import Scorer
from iclscope.llm.tokens import TokenQuery

# One token, several, a shared first token, and one answer that begins another.
ANSWERS = ((20,), (21, 22, 23), (21, 22, 24), (21, 25), (26, 27), (26, 27, 28))
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 1}
FAMILIES = {  # Its settings, and whether it can share a cache and take a tree.
    "gpt2": ({}, True, True),
    "llama": (LLAMA, True, True),
    "mistral": (LLAMA | {"sliding_window": 24}, True, True),
    "gemma2": (
        LLAMA | {"head_dim": 8, "sliding_window": 40, "final_logit_softcapping": 2.0},
        True,
        True,
    ),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 24}, True, True),
    "bloom": ({}, True, False),
    "mamba": ({"state_size": 4}, False, False),
}


def queries(prefix=12, lengths=(1, 9, 3, 22, 4, 4, 2)):
    def draw(count):
        return tuple(torch.randint(30, 300, (count,)).tolist())

    shared = draw(prefix)
    return [TokenQuery(shared + draw(length), ANSWERS) for length in lengths]


def reference(plain, model, asked):
    return torch.tensor([[plain(model, q.context, a) for a in q.answers] for q in asked])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_model_agrees_with_plain_passes(family, build, plain, device):
    settings, shares, packs = FAMILIES[family]
    model = build(family, **settings).to(device)
    scorer = Scorer(model)
    assert (scorer.shares, scorer.packs) == (shares, packs)
    for prefix in (12, 45):  # Within the sliding windows, and past them.
        asked = queries(prefix, lengths=(1, 9, 3, 22))
        found = scorer.score(asked).log_probs
        assert_close(found, reference(plain, model, asked), atol=1e-4, rtol=0)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("batch_size", [1, 2, 5, 64])
def test_no_result_depends_on_the_batch_size(gpt, plain, batch_size, packs):
    asked, scorer, batches = queries(), Scorer(gpt, batch_size), []
    scorer.packs = packs
    found = scorer.score(asked, batches.append).log_probs
    assert_close(found, reference(plain, gpt, asked), atol=1e-4, rtol=0)
    assert (max(batches), sum(batches)) == (min(batch_size, len(asked)), len(asked))


@pytest.mark.parametrize("asked", [[TokenQuery((5,), ANSWERS)], [TokenQuery((5, 6), ANSWERS)] * 2])
def test_a_lone_or_repeated_query_is_scored(gpt, plain, asked):
    assert_close(
        Scorer(gpt).score(asked).log_probs, reference(plain, gpt, asked), atol=1e-4, rtol=0
    )


def test_the_prefix_and_each_context_are_read_once(gpt):
    asked, scorer, read = queries(prefix=100), Scorer(gpt, batch_size=2), []
    with gpt.get_input_embeddings().register_forward_hook(
        lambda _, x, y: read.append(x[0].numel())
    ):
        scorer.score(asked)
    stems = 4  # 21, 21 22, 26 and 26 27.
    assert sum(read[:-1]) == 100 + sum(len(query.context) - 100 + stems for query in asked)
    assert read[-1] == max(query.length for query in asked)  # The plain pass that checks them.


def test_greedy_means_that_generation_writes_the_whole_answer(gpt):
    context = queries()[1].context
    written = gpt.generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)
    a, b, c = written[0, len(context) :].tolist()
    query = TokenQuery(context, ((a, b, c), (a, b, c + 1), (a + 1, b, c), (a,)))
    assert Scorer(gpt).score([query]).greedy.tolist() == [[True, False, False, True]]


def test_features_are_the_output_layers_input_where_answers_part(gpt):
    asked = queries(lengths=(2, 5))
    with torch.no_grad():
        expected = [
            gpt.transformer(torch.tensor([query.context + stem])).last_hidden_state[0, -1]
            for query in asked
            for stem in ((), (21,), (21, 22))
        ]
    assert_close(Scorer(gpt).score(asked).features, torch.stack(expected), atol=1e-4, rtol=0)


def test_a_prompt_may_fill_the_window_and_no_more(build, plain):
    model = build(window=32)
    full = TokenQuery(tuple(range(30, 61)), ((7, 8), (9, 10), (11, 12)))
    with torch.no_grad():
        logits = model(torch.tensor([(*full.context, 7)])).logits[0, -2:].log_softmax(-1)
    found = Scorer(model).score([full]).log_probs[0, 0]
    assert_close(found, logits[0, 7] + logits[1, 8], atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="33 tokens, and the model reads at most 32"):
        Scorer(model).score([TokenQuery((1, *full.context), full.answers)])


def test_a_model_in_training_is_scored_without_dropout_and_left_in_training(build, plain):
    model, asked = build(), queries()
    expected = reference(plain, model, asked)
    assert_close(Scorer(model.train()).score(asked).log_probs, expected, atol=1e-4, rtol=0)
    assert model.training
    assert model(torch.tensor([[1, 2, 3]])).logits.shape[1] == 3


def test_half_precision_keeps_the_shortcuts(build, plain):
    model, asked = build(), queries()
    expected = reference(plain, model, asked)
    scorer = Scorer(model.bfloat16())
    assert scorer.packs
    assert_close(scorer.score(asked).log_probs, expected, atol=0.3, rtol=0)


def test_broken_weights_are_reported(build):
    model = build()
    model.transformer.ln_f.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        Scorer(model)
