"""Lightning on users' files: `peer_files.py flights csv|pandas WORKERS`, or `peer_files.py FOLDER SIDE WORKERS`."""

import csv
import datetime
import itertools
import math
import random
import sys
from pathlib import Path

import lightning
import nets
import numpy as np
import peer_lightning
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

FLIGHTS_BATCH, AIRPORTS = 1024, 256


class Delays(lightning.LightningModule):
    """The features that trainer makes: the distance, the date's trend and cycles, and both airports one-hot."""

    def __init__(self):
        super().__init__()
        self.model = nets.small_mlp(10 + 2 * AIRPORTS, 1)

    def training_step(self, batch, _):
        seconds, distance, origin, destination, delay = batch
        angles = seconds[:, None] * (2 * math.pi / torch.tensor([43_200, 86_400, 604_800, 31_556_952]))
        numbers = torch.cat(
            [((seconds - 9.86e8) / 4.5e6)[:, None], (distance[:, None] - 730) / 570, angles.sin(), angles.cos()], 1
        )
        airports = torch.zeros(len(delay), 2 * AIRPORTS).scatter_(
            1, torch.stack([origin, AIRPORTS + destination], 1), 1
        )
        loss = torch.nn.functional.mse_loss(
            self.model(torch.cat([numbers.float(), airports], 1))[:, 0], delay.float() / 32
        )
        self.log("loss", loss)
        return loss

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Rows(IterableDataset):
    """Streams the file in its own order, taking each airport's code as it comes."""

    def __init__(self, start, stop):
        self.start, self.stop = start, stop

    def __iter__(self):
        info, codes = get_worker_info(), {}
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        with open("flights.csv", newline="") as file:
            next(rows := csv.reader(file))
            for date, delay, distance, *airports in itertools.islice(rows, self.start + worker, self.stop, workers):
                seconds = datetime.datetime.fromisoformat(date).timestamp()
                yield seconds, float(distance), *(codes.setdefault(name, len(codes)) for name in airports), float(delay)


def fit_flights(how, workers):
    spans = [(0, 2_400_000), (2_400_000, 2_700_000), (2_700_000, 3_000_000)]
    if how == "csv":
        sets = [Rows(*span) for span in spans]
    else:
        import pandas

        table = pandas.read_csv("flights.csv", engine="pyarrow")
        seconds = table["date"].astype("datetime64[s]").astype("int64").astype(float)
        codes = [pandas.factorize(table[name])[0] for name in ("origin", "destination")]
        columns = [torch.tensor(np.asarray(values)) for values in (seconds, table["distance"], *codes, table["delay"])]
        sets = [TensorDataset(*(column[start:stop] for column in columns)) for start, stop in spans]
    train, val, test = (
        DataLoader(rows, FLIGHTS_BATCH, how == "pandas" and rows is sets[0], num_workers=workers) for rows in sets
    )
    trainer = peer_lightning.make_trainer(epochs=1)
    trainer.fit(Delays(), train, val)
    trainer.test(dataloaders=test, ckpt_path="best", verbose=False)


class Pictures(Dataset):
    """Decodes, frames, flips and shifts each image when it is asked for."""

    def __init__(self, paths, classes, side, augment):
        self.paths, self.classes, self.side, self.augment = paths, classes, side, augment

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image, side = Image.open(self.paths[index]).convert("RGB"), self.side
        image = image if image.size == (side, side) else ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
        if self.augment:
            left, top = (random.randint(-round(0.07 * side), round(0.07 * side)) for _ in range(2))
            image = (ImageOps.mirror(image) if random.random() < 0.5 else image).crop(
                (left, top, left + side, top + side)
            )
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, self.classes.index(
            self.paths[index].parent.name
        )


def fit_pictures(folder, side, workers):
    paths = {split.name: sorted(split.glob("*/*.jp*g")) for split in Path(folder).iterdir()}
    classes = sorted({path.parent.name for path in paths["train"]})
    random.Random(0).shuffle(paths["train"])
    held = len(paths["train"]) // 10
    paths["test" if "val" in paths else "val"], paths["train"] = paths["train"][:held], paths["train"][held:]
    loaders = {
        split: DataLoader(
            Pictures(files, classes, side, split == "train"),
            64,
            split == "train",
            num_workers=workers,
            persistent_workers=workers > 0,
        )
        for split, files in paths.items()
    }
    peer_lightning.fit(nets.small_cnn(len(classes)), 10, loaders)


if __name__ == "__main__":
    what, how, workers = sys.argv[1], sys.argv[2], int(sys.argv[3])
    fit_flights(how, workers) if what == "flights" else fit_pictures(what, int(how), workers)
