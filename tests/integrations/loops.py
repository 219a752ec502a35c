"""One small problem, trained by IVON in a plain loop, under Lightning and under `Trainer`.

As a script under `torchrun`, each process trains it in every distributed way and saves the results.
"""

import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import lightning
import safetensors.torch
import torch
import transformers
from torch import distributed, nn
from torch.utils.data import DataLoader

from iclscope import IVON, Monitor
from iclscope.integrations import lightning as for_lightning
from iclscope.integrations import transformers as for_transformers

STEPS, BATCH, CLIP = 6, 16, 0.2
X = torch.randn(STEPS * BATCH, 4, generator=torch.Generator().manual_seed(0))
ROWS = [{"x": x, "labels": x[:3].argmax()} for x in X]


class Net(lightning.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
        )
        self.make_optimizer = ivon

    def forward(self, x, labels=None):
        logits = self.layers(x)
        loss = None if labels is None else nn.functional.cross_entropy(logits.float(), labels)
        return {"loss": loss, "logits": logits}

    def training_step(self, batch, _):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        self.optimizer = self.make_optimizer(self)
        return self.optimizer


def ivon(model, **keys):
    return IVON(model.parameters(), **{"lr": 1.0, "ess": 100, "beta2": 0.9, "seed": 5} | keys)


def watch(model, **keys):
    return Monitor(model, seen=X, held_out=-X, samples=2, **{"every": 2} | keys)


def outcome(model):
    """The posterior mean, and IVON's curvature."""
    states = [model.optimizer.state[weight] for weight in model.parameters()]
    found = {"mean": nn.utils.parameters_to_vector(model.parameters()).detach()}
    if "hess" in states[0]:
        found["curvature"] = torch.cat([state["hess"].flatten() for state in states])
    return found


def plain(model, optimizer, *, clip=CLIP, part=slice(None), around=nullcontext, through=None):
    model.optimizer = optimizer
    for batch in DataLoader(ROWS, BATCH):
        optimizer.zero_grad()
        with optimizer.sampled_params(train=True), around():
            (through or model)(batch["x"][part], batch["labels"][part])["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return outcome(model)


def with_lightning(model, callbacks, resume=None, **keys):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    settings = {"max_steps": STEPS, "accelerator": "cpu", "enable_model_summary": False} | quiet
    trainer = lightning.Trainer(
        callbacks=callbacks, accumulate_grad_batches=2, gradient_clip_val=CLIP, **settings | keys
    )
    rank, size = (distributed.get_rank(), 2) if distributed.is_initialized() else (0, 1)
    trainer.fit(model, DataLoader(ROWS[rank::size], BATCH // 2 // size), ckpt_path=resume)
    return trainer


def with_trainer(model, callbacks, folder, **keys):
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH // 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": CLIP,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **settings | keys),
        train_dataset=ROWS,
        optimizers=(model.configure_optimizers(), None),
        callbacks=callbacks,
    )


def distributed_outcomes(folder):
    rank, found = distributed.get_rank(), {}
    part = slice(rank, None, 2)

    model = Net()
    torch.manual_seed(5 + rank)  # As users do. IVON's default seed follows it.
    wrapped = nn.parallel.DistributedDataParallel(model)
    monitor = watch(wrapped)
    if rank == 0:
        assert not monitor.observe(0).error  # It waits for no other process.
    found["ddp"] = plain(model, ivon(model, seed=None), part=part, through=wrapped)

    wrapped = nn.parallel.DistributedDataParallel(model := Net())
    keys = {"clip": 1e9, "part": part, "through": wrapped}
    with warnings.catch_warnings(action="error"):
        found["sync"] = plain(model, ivon(model, sync=True), around=wrapped.no_sync, **keys)
    with warnings.catch_warnings(record=True) as caught:
        plain(model, ivon(model, sync=True), **keys)
    assert "averaged before" in str(caught[0].message)

    # Only rank 0 reads, at steps 0, 2, 4 and 6. Both must stop there, before step 7.
    stop = {"stop_on": ("untrained", "learning", "memorising", "generalising"), "patience": 4}
    callback = for_transformers.MonitorCallback(watch(model := Net(), out=folder / "run", **stop))
    keys = {"per_device_train_batch_size": BATCH // 4, "ddp_backend": "gloo", "max_steps": 9}
    trainer = with_trainer(model, [callback], folder, **keys)
    trainer.train()
    assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    found["trainer"] = outcome(model)

    callback = for_lightning.MonitorCallback(watch(model := Net(), **stop))
    keys = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False, "max_steps": 9}
    with_lightning(model, [callback], **keys)
    found["lightning"] = outcome(model)
    tensors = {f"{way}/{name}": t for way, own in found.items() for name, t in own.items()}
    safetensors.torch.save_file(tensors, folder / f"{rank}.safetensors")


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    distributed_outcomes(Path(sys.argv[1]))
