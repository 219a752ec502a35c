"""A classifier under Lightning, trained by IVON, that stops once it generalises.

python examples/with_lightning.py
iclscope show runs/lightning
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from iclscope import IVON, Monitor
from iclscope.integrations.lightning import MonitorCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, _):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def configure_optimizers(self):
        return IVON(self.parameters(), lr=0.2, ess=1e5, hess_init=0.1, beta2=0.99)


def main() -> Monitor:
    lightning.seed_everything(0)
    x, unlabelled = torch.randn(2, 2048, 4)
    data = TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())
    loader, model = DataLoader(data, batch_size=32, shuffle=True), Classifier()

    monitor = Monitor(
        model,
        seen=loader,
        held_out=unlabelled,
        out="runs/lightning",
        every=25,
        log=print,
        stop_on="generalising",
    )
    lightning.Trainer(
        callbacks=[MonitorCallback(monitor)],
        max_steps=1000,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        precision="bf16-mixed",
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(model, loader)
    return monitor


if __name__ == "__main__":
    main()
