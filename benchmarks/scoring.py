"""Time iclscope's scorer and lm-eval's on the same few-shot prompts, and compare their answers.

    pip install lm-eval accelerate
    python benchmarks/scoring.py stsa.binary.dev --label-names negative,positive

Each gets the prompts as text, so tokenising is timed and loading is not. Both are also compared
with one plain forward pass for each item and label. It fails if any answer is 1e-3 away.
"""

import argparse
import sys
import time
from importlib.metadata import version

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from iclscope.auditing.data import read_dataset
from iclscope.auditing.design import draw_design
from iclscope.auditing.split import draw_split
from iclscope.hardware import choose_hardware, keep_freed_memory
from iclscope.llm import models, templates
from iclscope.llm.scorer import Scorer
from iclscope.llm.tokens import Encoder

TOLERANCE = 1e-3


@torch.no_grad()
def plain(peer, prompt, label):
    """On the model as lm-eval loaded it, so that none of iclscope is involved."""
    start = len(peer.tokenizer.encode(prompt.rstrip()))
    tokens = torch.tensor([peer.tokenizer.encode(prompt + label)], device=peer.device)
    log_probs = peer.model(tokens).logits[0, start - 1 : -1].log_softmax(-1)
    return log_probs.gather(-1, tokens[0, start:, None]).sum().item()


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--label-names")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--shots", type=int, default=16)
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--plain-items", type=int, default=10)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()

    keep_freed_memory()
    hardware = choose_hardware(options.device, "float32")
    data = read_dataset(options.data, None, {"text": "text"}, None, options.label_names, None)
    split = draw_split(data, options.shots, options.shots, options.items, seed=0)
    shots = draw_design(split.examples, len(data.labels), options.shots, 1, 1, seed=0).grid[0][0]
    model, tokenizer = models.load(options.model, hardware.device, "float32")
    template = templates.Template(templates.DEFAULT)
    prompter = templates.Prompter(template, data.labels)
    items = [item.fields for item in split.items]
    prompts = [prompter.request(shots, item).prompt for item in items]
    requests = [
        Instance("loglikelihood", {}, (prompt, label), 0)
        for prompt in prompts
        for label in data.labels
    ]

    def ours(size):
        asked = (prompter.request(shots, item) for item in items)
        return Scorer(model, size).score(list(map(Encoder(tokenizer).query, asked))).log_probs

    results = {
        ("iclscope", size): timed(lambda s=size: ours(s)) for size in (None, *options.batch_sizes)
    }
    for size in options.batch_sizes:
        peer = HFLM(options.model, device=hardware.device, dtype="float32", batch_size=size)
        peer.loglikelihood(requests[:1], disable_tqdm=True)
        pairs, seconds = timed(lambda p=peer: p.loglikelihood(requests, disable_tqdm=True))
        results["lm-eval", size] = torch.tensor([p for p, _ in pairs]).view(len(items), -1), seconds
    checked = prompts[: options.plain_items]
    expected = torch.tensor([[plain(peer, p, label) for label in data.labels] for p in checked])

    print(f"{options.model}, {len(items)} items, {len(data.labels)} labels, {len(shots)} examples")
    print(f"{hardware.name}, {hardware.threads} threads, lm-eval {version('lm-eval')}")
    theirs, fastest = min((v for k, v in results.items() if k[0] == "lm-eval"), key=lambda v: v[1])
    print("tool      batch  seconds  speed  from lm-eval  from plain  same answer")
    worst = 0.0
    for (tool, size), (found, seconds) in results.items():
        gaps = (found - theirs).abs().max(), (found[: len(checked)] - expected).abs().max()
        same = (found.argmax(-1) == theirs.argmax(-1)).sum()
        worst = max(worst, *gaps)
        print(
            f"{tool:9} {size or 'auto':>5} {seconds:8.1f} {fastest / seconds:5.1f}x "
            f"{gaps[0]:13.1e} {gaps[1]:11.1e} {same:8}/{len(items)}"
        )
    if worst > TOLERANCE:
        sys.exit(f"The log-probabilities differ by {worst:.1e}, which is over {TOLERANCE}.")


if __name__ == "__main__":
    main()
