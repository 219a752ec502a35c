"""A small GPT-2 under `transformers.Trainer`, read as it trains and again from its checkpoints.

A document counts up modulo 32, by a stride that the model must work out from the context.

    python examples/with_trainer.py
    iclscope show runs/gpt2/monitor
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from iclscope import Monitor, Reading
from iclscope.integrations.transformers import MonitorCallback


def documents(count: int) -> torch.Tensor:
    start, stride = torch.randint(32, (count, 1)), torch.randint(1, 4, (count, 1))
    return (start + stride * torch.arange(12)) % 32


def main() -> tuple[list[Reading], list[Reading]]:
    torch.manual_seed(0)
    size = {"vocab_size": 32, "n_positions": 12, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**size, bos_token_id=None, eos_token_id=None)
    model, train = GPT2LMHeadModel(config), documents(1024)
    prompts = {"seen": {"input_ids": train[:256]}, "held_out": {"input_ids": documents(128)}}

    monitor = Monitor(model, **prompts, out="runs/gpt2/monitor", every=50, log=print)
    arguments = TrainingArguments(
        "runs/gpt2",
        max_steps=150,
        per_device_train_batch_size=16,
        learning_rate=1e-2,
        save_steps=50,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    data = [{"input_ids": row, "labels": row} for row in train]
    Trainer(model, arguments, train_dataset=data, callbacks=[MonitorCallback(monitor)]).train()

    print("The same readings, from the checkpoints:")
    afterwards = Monitor(GPT2LMHeadModel(config), **prompts, log=print)
    afterwards.observe(0)  # Trainer saves no step 0, so new weights stand in for it.
    return monitor.history, afterwards.replay("runs/gpt2")


if __name__ == "__main__":
    main()
