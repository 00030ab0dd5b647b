"""Telling concentric rings apart: the data, and a classifier."""

import itertools

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

RINGS = 3


class Rings(lightning.LightningDataModule):
    def __init__(self, examples: int, noise: float, batch_size: int):
        super().__init__()
        self.examples, self.noise, self.batch_size = examples, noise, batch_size

    def train_dataloader(self):
        return DataLoader(self._points(seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self._points(seed=1), self.batch_size)

    def _points(self, seed: int):
        generator = torch.Generator().manual_seed(seed)
        ring = torch.randint(RINGS, (self.examples,), generator=generator)
        angle = torch.rand(self.examples, generator=generator) * 2 * torch.pi
        radius = ring + 1 + self.noise * torch.randn(self.examples, generator=generator)
        return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), ring)


class Classifier(lightning.LightningModule):
    def __init__(self, widths: list[int], optimizer):
        super().__init__()
        layers = []
        for inputs, outputs in itertools.pairwise([2, *widths, RINGS]):
            layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
        self.network, self.make_optimizer = torch.nn.Sequential(*layers[:-1]), optimizer

    def training_step(self, batch):
        points, rings = batch
        loss = torch.nn.functional.cross_entropy(self.network(points), rings)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        points, rings = batch
        logits = self.network(points)
        loss = torch.nn.functional.cross_entropy(logits, rings)
        accuracy = (logits.argmax(1) == rings).float().mean()
        self.log_dict({"val_loss": loss, "val_accuracy": accuracy}, sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())
