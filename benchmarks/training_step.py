"""A training step beside a `transformers` model of the same shape with stock AdamW.

    python benchmarks/training_step.py [train.precision=float32]

The peer is GPT-NeoX, set to sequential residuals and a ReLU MLP. It starts from our weights, and
the two must give the same logits before anything is timed. Both sides draw the same batches, clip
alike, and share one process, so its threads, precision and allocator. Their rounds alternate.
"""

import copy
import sys
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from race import race

from iclscope.hardware import keep_freed_memory
from iclscope.seeds import stream
from iclscope.training.costs import step_flops
from iclscope.training.recipes import load_config
from iclscope.training.trainer import Trainer

ADAMW = "train.optimizer=adamw"
GRAPHS = {"AdamW, `train.compile=model`": [ADAMW, "train.compile=model"]}
SMALL = {"Muon": [], "AdamW, `train.compile=none`": [ADAMW, "train.compile=none"]}
SMALL |= GRAPHS if torch.cuda.is_available() else {}
# A recipe, its overrides, our other variants, the rounds, and the steps in a round. The paper's
# batch is cut to one micro-batch.
CASES = [
    ("grok", [], SMALL, 21, 10),
    ("grok", ["task.examples=32"], SMALL, 21, 20),
    ("grok-paper", ["train.batch_size=32"], GRAPHS, 9, 1),
]
SQUARE = 2048  # The peak is the quickest round of one square product of this size.


class Peer:
    def __init__(self, trainer):
        self.trainer, ours = trainer, trainer.model
        shape, layout = ours.config, ours.layout
        rotary = shape.positions == "rotary"
        config = transformers.GPTNeoXConfig(
            vocab_size=layout.classes,
            hidden_size=shape.width,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            intermediate_size=shape.mlp_ratio * shape.width,
            hidden_act="relu",
            rotary_pct=float(rotary),
            use_parallel_residual=False,
            attention_bias=False,
            tie_word_embeddings=shape.tied,
            use_cache=False,
            attn_implementation="sdpa",
        )
        self.model = transformers.GPTNeoXForCausalLM(config).to(trainer.hardware.device)
        # `transformers` has no packed tokens, so for those the peer borrows our embedding's code.
        self.embedding = copy.deepcopy(ours.embedding) if layout.fields > 1 else None
        self.copy_weights(ours, rotary)
        extra = self.embedding.parameters() if self.embedding else []
        self.weights = [w for w in (*self.model.parameters(), *extra) if w.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=trainer.config.adamw.lr / 100)

    @torch.no_grad()
    def copy_weights(self, ours, rotary):
        for name, weight in self.model.named_parameters():
            if name.endswith("bias"):  # We have none, so the peer need not train them.
                weight.zero_().requires_grad_(False)
        self.model.get_input_embeddings().weight.copy_(ours.embedding.answers)
        self.model.get_output_embeddings().weight.copy_(ours.head.weight)
        shape = ours.config
        for block, layer in zip(ours.blocks, self.model.gpt_neox.layers, strict=True):
            q, k, v = (
                part.weight.unflatten(0, (shape.heads, -1))
                for part in (block.query, block.key, block.value)
            )
            if rotary:  # We rotate neighbouring coordinates, and the peer a head's two halves.
                q, k = (torch.cat([w[:, 0::2], w[:, 1::2]], 1) for w in (q, k))
            layer.attention.query_key_value.weight.copy_(torch.cat([q, k, v], 1).flatten(0, 1))
            layer.attention.dense.weight.copy_(block.mix.weight)
            layer.mlp.dense_h_to_4h.weight.copy_(block.up.weight)
            layer.mlp.dense_4h_to_h.weight.copy_(block.down.weight)

    def logits(self, tokens):
        if self.embedding:
            output = self.model(inputs_embeds=self.embedding(tokens))
        else:
            output = self.model(input_ids=tokens[..., 0])
        return output.logits[:, self.trainer.task.layout.answers]

    def step(self, step):
        config, hardware = self.trainer.config, self.trainer.hardware
        generator = stream(config.seed, "batch", step, device=hardware.device)
        batch = self.trainer.task.batch(config.train.batch_size, generator)
        with hardware.autocast():
            logits = self.logits(batch.tokens)
        F.cross_entropy(logits.float().flatten(0, 1), batch.targets.flatten()).backward()
        if config.train.clip:
            torch.nn.utils.clip_grad_norm_(self.weights, config.train.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()


def compare(recipe, overrides, variants, rounds, steps):
    sides = {
        name: Trainer.restore(load_config(recipe, [*overrides, *keys]), None)
        for name, keys in {"AdamW": [ADAMW], **variants}.items()
    }
    trainer = sides["AdamW"]
    peer, hardware = Peer(trainer), trainer.hardware
    batch = trainer.task.batch(trainer.config.train.batch_size, stream(0, device=hardware.device))
    tokens = batch.tokens[:4]
    for side in sides.values():
        torch.testing.assert_close(peer.logits(tokens), side.model(tokens), atol=1e-4, rtol=1e-4)

    squares = torch.randn(3, SQUARE, SQUARE, device=hardware.device, dtype=hardware.dtype)
    entrants = {name: partial(side.step, 1) for name, side in {**sides, "peer": peer}.items()}
    if steps == 1:
        entrants["peak"] = lambda: torch.mm(squares[0], squares[1], out=squares[2])
    times = race(entrants, rounds, steps)
    shape = f"`{recipe}`, {trainer.config.task.examples} examples"
    for name in sides:
        print(times.row(f"Training step, {shape}, {name}", name))
    if steps == 1:
        peak = 2 * SQUARE**3 / min(seconds["peak"] for seconds in times.rounds)
        rate = step_flops(trainer.config, trainer.task) / times.median("AdamW")
        print(f"{rate / 1e9:,.0f} GFLOP/s, which is {rate / peak:.0%} of {peak / 1e9:,.0f}")


def main(*keys):
    keep_freed_memory()
    hardware = Trainer.restore(load_config("grok", keys), None).hardware
    print(f"{hardware.name}, {hardware.precision}, {hardware.threads} threads, ", end="")
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}\n")
    for recipe, overrides, *rest in CASES:
        compare(recipe, [*keys, f"train.precision={hardware.precision}", *overrides], *rest)


if __name__ == "__main__":
    main(*sys.argv[1:])
