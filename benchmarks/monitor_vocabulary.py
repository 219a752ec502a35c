"""Last-layer Laplace and a Monitor on GPT-2's tied 50,257 × 768 head: time, memory and accuracy.

    OMP_NUM_THREADS=1 python benchmarks/monitor_vocabulary.py

It downloads gpt2, and takes its text from the documentation that comes with Python.
"""

import resource
import sys
import time
from contextlib import contextmanager
from pydoc_data.topics import topics

import torch
from scipy.stats import spearmanr
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from iclscope import LastLayerLaplace, Monitor

LENGTH, FITTED, PREDICTED, SMALL = 128, 16, 4, 2000
TOTAL = 1e9  # The positions that the sample stands for.


@contextmanager
def measured(name):
    began = time.process_time()
    yield
    unit = 1e9 if sys.platform == "darwin" else 1e9 / 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    print(f"{name}: {time.process_time() - began:.0f} s. Peak memory so far: {peak:.2f} GB.")


@torch.no_grad()
def against_dense(model, old, new):
    """On the rows of the commonest tokens, where the dense G fits in memory."""
    head = nn.Linear(model.config.n_embd, SMALL, bias=False)
    features = [model.transformer(ids).last_hidden_state for ids in (*old.split(4), new)]
    mass = sum(model.lm_head(part).softmax(-1).sum((0, 1)) for part in features[:-1])
    head.weight.copy_(model.lm_head.weight[mass.topk(SMALL).indices])
    dense, diagonal = (
        LastLayerLaplace(head, head, diagonal=form)
        .fit(features[:-1], total=TOTAL)
        .predict(features[-1])
        .epistemic
        for form in (False, True)
    )
    print(
        f"On {SMALL:,} tokens, mean EU is {dense.mean():.3g} dense and {diagonal.mean():.3g} "
        f"diagonal, with a rank correlation of {spearmanr(dense, diagonal, axis=None)[0]:.3f}."
    )


def main():
    model = AutoModelForCausalLM.from_pretrained("gpt2")
    assert model.lm_head.weight is model.transformer.wte.weight
    text = " ".join(" ".join(topics.values()).split()[:4000])
    ids = AutoTokenizer.from_pretrained("gpt2")(text, return_tensors="pt", verbose=False).input_ids
    ids = ids[0, : (FITTED + PREDICTED) * LENGTH].view(-1, LENGTH)
    old, new = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].split(
        FITTED
    )
    laplace = LastLayerLaplace(model, model.lm_head)
    with measured(f"Fit on {old.numel():,} positions"):
        laplace.fit(old.split(4), total=TOTAL)
    with measured(f"Predict at {new.numel():,} positions, 16 samples"):
        print(f"Mean EU: {laplace.predict(new, 16).epistemic.mean():.3g} nats.")
    with measured("A Monitor's reading"):
        print(Monitor(model, seen=old, held_out=new, total=TOTAL).observe(0))
    against_dense(model, old, new)


if __name__ == "__main__":
    main()
