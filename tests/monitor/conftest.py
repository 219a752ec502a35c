import pytest
import torch
from torch import nn


@pytest.fixture
def classifier():
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    )


@pytest.fixture
def prompts():
    return {"seen": torch.randn(96, 4), "held_out": torch.randn(48, 4)}


@pytest.fixture
def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    size = {"vocab_size": 20, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**size, bos_token_id=None, eos_token_id=None))
