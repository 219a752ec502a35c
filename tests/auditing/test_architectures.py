"""An audit agrees with plain forward passes on real architectures and adapters."""

import pytest
import torch

import iclscope
from iclscope.errors import UserError
from tests.architectures import ADAPTERS, CAUSAL, NEED_TASK_IDS, adapted, causal_lm
from tests.llm.conftest import ROWS, VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

SMALL = {
    "shots": 1,
    "sets": 1,
    "orders": 1,
    "limit": 3,
    "label_names": {"negative": "very bad", "positive": "positive"},
}


@pytest.fixture
def agrees(bytewise):
    @torch.no_grad()
    def log_prob(model, context, answer):
        """A pass for each token, as in generation, since an adapter may look ahead."""
        inputs = [torch.tensor([context + answer[:end]]) for end in range(len(answer))]
        logits = torch.stack([model(input_ids=tokens).logits[0, -1] for tokens in inputs])
        return logits.float().log_softmax(-1)[range(len(answer)), answer].sum()

    def check(model, reference=None, **options):
        result = iclscope.audit(ROWS[20:28], model, tokenizer=bytewise, **SMALL | options)
        answers = [bytewise.encode(f" {label}") for label in result.summary["labels"]]
        for row in result.rows:
            context = bytewise.encode(result.summary["prompt"].replace("{text}", row["text"])[:-1])
            scores = [log_prob(reference or model, context, answer) for answer in answers]
            found = torch.tensor([row[f"p({label})"] for label in result.summary["labels"]]).log()
            assert found == pytest.approx(torch.stack(scores).log_softmax(0), abs=0.01)

    return check


def language_model(family="llama", **settings):
    return causal_lm(family, vocab_size=VOCABULARY, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", CAUSAL)
def test_a_language_model_plain_and_under_lora(agrees, family):
    agrees(model := language_model(family))
    head = next(name for name, part in model.named_modules() if name.endswith(("_head", "d_out")))
    agrees(adapted(model, target_modules=[head, *{"mamba": ["in_proj"]}.get(family, [])]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ADAPTERS)
def test_every_adapter(agrees, kind):
    model = adapted(language_model(), kind)
    if kind in NEED_TASK_IDS:
        with pytest.raises(UserError, match="cannot be run on tokens alone"):
            agrees(model)
    else:
        agrees(model)


def test_rotary_scaling_that_depends_on_the_length(agrees):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    agrees(language_model("phi3", original_max_position_embeddings=16, rope_parameters=rope))


def test_an_adapters_folder_loads_its_base(agrees, bytewise, tmp_path):
    base = language_model()
    base.save_pretrained(tmp_path / "base")
    bytewise.save_pretrained(tmp_path / "base")
    model = adapted(base)
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    agrees(tmp_path / "adapter", model)


@pytest.mark.usefixtures("_no_figures")
def test_stored_scores_never_answer_for_another_adapter(agrees, tmp_path):
    model = adapted(language_model())
    model.add_adapter("other", model.peft_config["default"])
    agrees(model.eval(), out=tmp_path)
    model.set_adapter("other")
    agrees(model, out=tmp_path)


def test_a_bfloat16_head_gives_log_odds_between_its_steps(agrees):
    model = language_model()
    model.lm_head.weight.data += 8  # Large logits, which bfloat16 rounds coarsely.
    model.bfloat16()

    def in_float32(input_ids):
        features = model.model(input_ids).last_hidden_state.float()
        return type("Output", (), {"logits": features @ model.lm_head.weight.float().T})

    agrees(model, in_float32, label_names=None)
