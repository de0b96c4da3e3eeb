"""The same work in Lightning: `peer_lightning.py MODEL EPOCHS WORKERS [REPLICAS STRATEGY [PRECISION]]`."""

import os
import sys

import digits
import lightning
import nets
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import cross_entropy


class Classifier(lightning.LightningModule):
    def __init__(self, model, lr):
        super().__init__()
        self.model, self.lr = model, lr

    def training_step(self, batch, _):
        loss = cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        scores, y = self.model(batch[0]), batch[1]
        accuracy = (scores.argmax(1) == y).float().mean()
        self.log_dict({"loss": cross_entropy(scores, y), "accuracy": accuracy}, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def make_trainer(epochs, replicas=1, folder="out", strategy="auto", precision="32-true"):
    return lightning.Trainer(
        accelerator=os.environ.get("PEER_ACCELERATOR", "cpu"),
        devices=replicas,
        strategy=strategy,
        precision=precision,
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(folder, monitor="loss", save_last=True)],
        logger=CSVLogger(folder),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )


def fit(model, epochs, loaders, replicas=1, lr=1e-3, **options):
    trainer = make_trainer(epochs, replicas, **options)
    trainer.fit(Classifier(model, lr), loaders["train"], loaders["val"])
    print("accuracy", trainer.test(dataloaders=loaders["test"], ckpt_path="best", verbose=False)[0]["accuracy"])


def fit_digits(name, epochs, workers, replicas=1, **options):
    lightning.seed_everything(0)
    digits.BATCH_SIZE = 64 // replicas  # Lightning counts it for each replica
    loaders = {split: digits.loader(split, workers) for split in ("train", "val", "test")}
    fit(getattr(nets, name)(), epochs, loaders, replicas, **options)


if __name__ == "__main__":
    options = dict(zip(("strategy", "precision"), sys.argv[5:], strict=False))
    fit_digits(sys.argv[1], *map(int, sys.argv[2:5]), **options)
