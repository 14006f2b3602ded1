"""An ordinary Lightning script that validates and saves. It knows nothing of nvres."""

import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)
        )

    def training_step(self, batch):
        loss = self.layers(batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.layers(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader(batches):
    return DataLoader(torch.randn(batches * 32 * ranks, 3, 32, 32), batch_size=32)


ranks = int(os.environ["WORLD_SIZE"])
lightning.seed_everything(0)
lightning.Trainer(
    accelerator="cpu",
    devices=ranks,
    strategy="ddp",
    max_epochs=5,
    callbacks=[ModelCheckpoint("saved", monitor="validation", save_top_k=2, save_last=True)],
).fit(Model(), loader(60), loader(100))
