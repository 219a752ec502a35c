"""Tiny random `transformers` models, and every kind of PEFT adapter to put on them.

    from tests.architectures import ADAPTERS, CAUSAL, CLASSIFIERS, adapted, causal_lm, classifier

Weights are large and adapters start away from the identity, so that a dropped input, a missed
scale or an ignored adapter changes the answers a great deal. No builder moves a global generator.
"""

import copy
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

VOCABULARY, WIDTH = 64, 16

_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2}

CAUSAL = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {},  # Its layers are Conv1D, and its head is tied.
    "gpt_neox": {},  # Saved under other names than its modules have.
    "gptj": {"rotary_dim": 4},  # A head with a bias.
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 8},  # A projection before the head.
    "bloom": {},  # ALiBi.
    "falcon": {},
    "phi3": {},
    "mistral": {"sliding_window": 8},
    "qwen3": {"head_dim": 8},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 8},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
        **_EXPERTS,
    },
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}
CLASSIFIERS = {
    "bert": {},  # It reads token_type_ids.
    "roberta": {},  # A head of two layers.
    "distilbert": {"hidden_dim": 32},
    "gpt2": {},  # It scores every position, and returns the last that is not padding.
    "llama": {},
}

_LAYERS = {"target_modules": ["q_proj", "v_proj"]}
_RANK = {"r": 2, **_LAYERS}
_TOKENS = {"num_virtual_tokens": 3}

# By `peft.PeftType`. All fit `causal_lm("llama")`.
ADAPTERS = {
    "LORA": _RANK,
    "ADALORA": {"init_r": 4, "target_r": 2, "total_step": 10, **_LAYERS},
    "ADAMSS": {"r": 4, "num_subspaces": 2, **_LAYERS},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2},
    "BEFT": _LAYERS,
    "BOFT": {"boft_block_size": 4, **_LAYERS},
    "C3A": {"block_size": 4, **_LAYERS},
    "CARTRIDGE": _TOKENS,
    "CPT": {"cpt_token_ids": [3, 4, 5], "cpt_mask": [1] * 3, "cpt_tokens_type_mask": [1] * 3},
    "DEFT": _RANK,
    "DELORA": _RANK,
    "FOURIERFT": {"n_frequency": 8, **_LAYERS},
    "FROD": {"progressbar": False, "sparse_rate": 0.2, **_LAYERS},
    "GLORA": _RANK,
    "GRALORA": _RANK,
    "HIRA": _RANK,
    "HRA": _RANK,
    "IA3": {"feedforward_modules": [], **_LAYERS},
    "LILY": _RANK,
    "LN_TUNING": {},
    "LOHA": _RANK,
    "LOKR": _RANK,
    "MISS": _RANK,
    "MULTITASK_PROMPT_TUNING": _TOKENS,
    "OFT": {"oft_block_size": 4, **_LAYERS},
    "OSF": {"effective_rank": 2, **_LAYERS},
    "PACA": _RANK,
    "PEANUT": _RANK,
    "POLY": _RANK,
    "PREFIX_TUNING": _TOKENS,
    "PROMPT_TUNING": _TOKENS,
    "PSOFT": _RANK,
    "PVERA": _RANK,
    "P_TUNING": {"encoder_hidden_size": 8, **_TOKENS},
    "RANDLORA": _RANK,
    "ROAD": {"group_size": 4, **_LAYERS},
    "SHADOW": {"r": 2},
    "SHIRA": _RANK,
    "SUPERTUNING": {"sparsity": 0.8, **_LAYERS},
    "TINYLORA": {"u": 4, **_RANK},
    "TRAINABLE_TOKENS": {"token_indices": list(range(3, VOCABULARY))},
    "UNILORA": {"theta_d_length": 16, **_RANK},
    "VBLORA": {"num_vectors": 8, "vector_length": 4, **_RANK},
    "VERA": _RANK,
    "WAVEFT": {"n_frequency": 8, **_LAYERS},
    "XLORA": {"hidden_size": WIDTH, "xlora_size": 8},
}
# A forward pass under these needs `task_ids`, one a prompt.
NEED_TASK_IDS = {"MULTITASK_PROMPT_TUNING", "POLY"}


def causal_lm(family="llama", **settings):
    """In evaluation mode. `settings` overrule its config's, such as `vocab_size`."""
    return _built(transformers.AutoModelForCausalLM, family, CAUSAL[family] | settings)


def classifier(family="bert", **settings):
    """Of sequences, into three classes unless `num_labels` says otherwise."""
    settings = {"num_labels": 3} | CLASSIFIERS[family] | settings
    return _built(transformers.AutoModelForSequenceClassification, family, settings)


def adapted(model, kind="LORA", **settings):
    """A `PeftModel` around a copy of `model`. `settings` overrule the adapter's config.

    Outside Llama's family, pass `target_modules`: "all-linear" serves most kinds.
    """
    import peft

    task = "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
    settings = {"task_type": task} | ADAPTERS[kind] | settings
    with _seeded(), warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        warnings.simplefilter("ignore")
        base = copy.deepcopy(model)
        if kind == "XLORA":  # A mixture of stored LoRAs.
            base.config.use_cache = False
            settings["adapters"] = {name: str(Path(scratch, name)) for name in "01"}
            for rank, folder in enumerate(settings["adapters"].values(), 2):
                adapted(model, r=rank).save_pretrained(folder)
        wrapped = peft.get_peft_model(base, peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**settings))
        for weight in wrapped.parameters():
            if weight.requires_grad:
                weight.data += 0.2 * torch.randn_like(weight)
    return wrapped.eval()


def _built(auto, family, settings):
    config = transformers.AutoConfig.for_model(
        family, **{"vocab_size": VOCABULARY} | _SIZES | settings
    )
    with _seeded():
        model = auto.from_config(config)
        for weight in model.parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=0.3)
    return model.eval()


@contextmanager
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
