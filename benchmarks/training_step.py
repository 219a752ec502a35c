"""A training step beside a `transformers` model of the same shape with stock AdamW.

    python benchmarks/training_step.py

The peer is GPT-NeoX, set to sequential residuals and a ReLU MLP. It starts from our weights, and
the two must give the same logits before anything is timed. Both sides draw the same batches, clip
alike, and share one process, so its threads, precision and allocator. Their rounds alternate.
"""

import copy
import statistics
import sys
import time

import torch
import torch.nn.functional as F
import transformers

from iclscope.seeds import stream
from iclscope.training.hardware import keep_freed_memory
from iclscope.training.opening import restore
from iclscope.training.recipes import load_config

ROUNDS = 15
# A recipe, its overrides, and the steps in a round. The paper's batch is cut to one micro-batch.
CASES = [("grok", [], 20), ("grok-paper", ["train.batch_size=32"], 1)]


class Peer:
    def __init__(self, learner):
        self.learner, ours = learner, learner.model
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
        self.model = transformers.GPTNeoXForCausalLM(config).to(learner.hardware.device)
        # `transformers` has no packed tokens, so for those the peer borrows our embedding's code.
        self.embedding = copy.deepcopy(ours.embedding) if layout.fields > 1 else None
        self.copy_weights(ours, rotary)
        extra = self.embedding.parameters() if self.embedding else []
        self.weights = [w for w in (*self.model.parameters(), *extra) if w.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=learner.config.adamw.lr / 100)

    @torch.no_grad()
    def copy_weights(self, ours, rotary):
        for name, weight in self.model.named_parameters():
            if name.endswith("bias"):  # We have none, so the peer need not train them.
                weight.zero_().requires_grad_(False)
        self.model.get_input_embeddings().weight.copy_(ours.embedding.answers)
        self.model.get_output_embeddings().weight.copy_(ours.head.weight)
        for block, layer in zip(ours.blocks, self.model.gpt_neox.layers, strict=True):
            q, k, v = (
                part.weight.unflatten(0, (block.heads, -1))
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
        return output.logits[:, self.learner.task.layout.answers]

    def step(self, step):
        config, hardware = self.learner.config, self.learner.hardware
        generator = stream(config.seed, "batch", step, device=hardware.device)
        batch = self.learner.task.batch(config.train.batch_size, generator)
        with hardware.autocast():
            logits = self.logits(batch.tokens)
        F.cross_entropy(logits.float().flatten(0, 1), batch.targets.flatten()).backward()
        if config.train.clip:
            torch.nn.utils.clip_grad_norm_(self.weights, config.train.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()


def seconds_per_step(side, steps):
    start = time.perf_counter()
    for step in range(1, steps + 1):
        side.step(step)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def compare(recipe, overrides, steps):
    """Print a row for each of our optimisers, and return the speed-up with AdamW on both sides."""
    own = load_config(recipe, overrides).train.optimizer
    sides = {
        name: restore(load_config(recipe, [*overrides, f"train.optimizer={name}"]), None)
        for name in dict.fromkeys(["adamw", own])
    }
    learner = sides["adamw"]
    peer = Peer(learner)
    tokens = learner.task.batch(4, stream(0, "check", device=learner.hardware.device)).tokens
    torch.testing.assert_close(peer.logits(tokens), learner.model(tokens), atol=1e-4, rtol=1e-4)

    sides["peer"] = peer
    rounds = [{n: seconds_per_step(s, steps) for n, s in sides.items()} for _ in range(ROUNDS + 1)]
    del rounds[0], sides["peer"]  # The first round warms up.
    medians = {}
    for name in sides:
        low, middle, high = statistics.quantiles([r["peer"] / r[name] for r in rounds], n=4)
        ours, theirs = (1000 * statistics.median(r[n] for r in rounds) for n in (name, "peer"))
        print(
            f"| `{recipe}` | {name} | {ours:,.1f} ms | {theirs:,.1f} ms | "
            f"{middle:.2f}× ({low:.2f} to {high:.2f}) |"
        )
        medians[name] = middle
    return medians["adamw"]


def main():
    keep_freed_memory()
    hardware = restore(load_config("grok"), None).hardware
    print(f"{hardware.name}, {hardware.precision}, {hardware.threads} threads, ", end="")
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Shape | Our optimiser | Ours | Peer | Speed-up (quartiles) |\n|---|---|---|---|---|")
    if min([compare(*case) for case in CASES]) <= 1:
        sys.exit("The peer was ahead.")


if __name__ == "__main__":
    main()
