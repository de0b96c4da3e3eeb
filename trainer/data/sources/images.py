"""`data=images`: a folder for each class, or a table with a column of paths."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch

from trainer.config.coerce import Within
from trainer.data import cache
from trainer.data.batch import EMPTY, Batch
from trainer.data.encoders import pretrained
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.images import ImageEncoder
from trainer.data.loading.augment import DRAWS, Augment
from trainer.data.loading.gathered import ArraySplit, as_tensor, present
from trainer.data.loading.order import Keys, Rows
from trainer.data.readers import files, pictures
from trainer.data.readers.folders import Walker, as_text
from trainer.data.readers.labelled_files import Labelled, describe_unreadable, partition
from trainer.data.readers.pictures import SUFFIXES, Framing
from trainer.data.source import Epoch, Inputs, Request
from trainer.data.sources.labelled import LabelledSource
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema
from trainer.seeding import derive

Side = Annotated[int, Within(at_least=1, below=4097)]


class ImageSplit(ArraySplit):
    def __init__(self, images: np.ndarray, target: np.ndarray, augment: Augment) -> None:
        super().__init__({"input": images}, target)
        self.augment, self.augments = augment, augment.augments

    def batches(self, chunk: list[Keys], epoch: Epoch) -> list[Batch]:
        if not (epoch.training and self.augments):
            return super().batches(chunk, epoch)
        return [self._augmented(keys, epoch) if len(keys.own) else EMPTY for keys in chunk]

    def _augmented(self, keys: Keys, epoch: Epoch) -> Batch:
        """Draws and partners are dealt for the whole batch, so that an image's fate does not depend on the replicas."""
        assert epoch.schema.target
        generator = np.random.default_rng(derive(epoch.seed, "augment", epoch.number, keys.position))
        everyones_draws = generator.random((len(keys.everyones), DRAWS), np.float32)
        draws = _sent(torch.from_numpy(everyones_draws[keys.share]).to(epoch.dtype), epoch.device)

        def fetch(places: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            (images,), labels = self.gather(self.rows[places], epoch)
            return _sent(images, epoch.device), _sent(labels, epoch.device)

        images, labels = fetch(keys.own)
        if self.augment.mixup:
            partners = fetch(np.roll(keys.everyones, 1)[keys.share])
            images, labels = self.augment.mix(images, labels, *partners, draws, len(epoch.schema.target.classes or ()))
        return Batch(self.augment.transform(images, draws), labels, len(labels))


@dataclass
class Images(Augment, LabelledSource):
    size: list[Side] | None = None  # A side, or [height, width]. By default the images' own, up to 96.
    channels: Literal[1, 3] | None = None  # By default 1 if the images are all grey.

    suffixes = SUFFIXES

    def likeness(self, cells: list[str]) -> float:
        return sum(cell.strip().lower().endswith(SUFFIXES) for cell in cells)

    def is_unreadable_sample(self, path: str) -> bool:
        return pictures.looks_like_image(path)

    def find(self, paths: Sequence[Path], request: Request) -> Labelled:
        if paths[0].is_file() and not files.is_table(paths[0]):
            raise Refused(f"{paths[0]} is neither a table of paths nor a folder with a folder for each class.")
        if paths[0].is_file():
            return self._find_in_tables(paths, request)
        found = super().find(paths, request)
        # Among photos gathered from the web, the odd GIF is a site's "image not found".
        is_gif = np.array([path.lower().endswith(".gif") for path in found.items])
        if 0 < is_gif.mean() < 0.01:
            request.notice(f"Left out as stray, among images of other formats: {abridge(found.only(is_gif).items, 3)}.")
            return found.only(~is_gif)
        return found

    def fit(self, train: Labelled, rows: Rows, target: Field, request: Request) -> ImageEncoder:
        paths = [train.items[row] for row in rows]
        if not isinstance(request.encoder, ImageEncoder):
            scale = pictures.fit_scale(paths, request.workers) if pictures.any_deep(paths) else None
            return ImageEncoder(
                target=target, scale=scale, column=train.column, **asdict(self._framing(paths, request))
            )
        if not request.encoder.scale and pictures.any_deep(paths):
            request.notice(
                "These weights were trained on 8 bits, so deeper images are cut to that. A new run keeps all."
            )
        return replace(request.encoder, target=target, column=train.column)

    def decode(self, found: Labelled, encoder: Encoder, request: Request) -> cache.Entry:
        assert isinstance(encoder, ImageEncoder)

        def decode(writer: cache.Writer) -> dict[str, str]:
            content = hashlib.sha256(found.labels.tobytes())
            for images, digest in pictures.decode_all(found.items, encoder, request.workers, encoder.scale):
                writer.append("images", images)
                content.update(digest)
                request.progress("Decoding images", writer.length("images"), len(found.items))
            return {"digest": content.hexdigest()}

        framing = encoder.to_json() | {"target": None}  # so that one entry serves every fold
        return cache.cached(abridge(found.paths, 2), [found.paths, framing], found.stamp, decode)

    def as_split(self, decoded: cache.Entry, labels: np.ndarray) -> ImageSplit:
        return ImageSplit(decoded.arrays["images"], labels, self)

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        assert isinstance(encoder, ImageEncoder)
        names: list[str] = []
        for path in paths:
            if files.is_table(path):
                names += _from_table_or_here(self.with_column(encoder.column, [path]).listing([path]).items(), path)
            else:
                names += _images_below(path, request.notice)
        if not names:
            raise Refused(f"There are no images in {abridge(paths)}.")
        done = 0
        for images, _ in pictures.decode_all(names, encoder, request.workers, encoder.scale):
            batch = Batch(present(as_tensor(images), schema.input, torch.float32), None, len(images))
            yield Inputs(batch, {"path": list(map(as_text, names[done : done + batch.size]))})
            done += batch.size

    def _find_in_tables(self, tables: Sequence[Path], request: Request) -> Labelled:
        """Those of each folder are read apart, since their paths start there."""
        parts = []
        for _, group in groupby(tables, lambda table: table.parent):
            part = super().find(list(group), request)
            parts.append(replace(part, items=_from_table_or_here(part.items, part.paths[0])))
        if len({part.labels.dtype.kind for part in parts}) > 1:
            raise Refused(f"Of {abridge(tables, 3)}, some have numbers for labels and some have names.")
        items = [item for part in parts for item in part.items]
        return Labelled(tables, items, np.concatenate([part.labels for part in parts]), parts[0].column)

    def _framing(self, paths: list[str], request: Request) -> Framing:
        framing = pretrained.framing(request.pretrained) if request.pretrained else pictures.usual_framing(paths)
        if self.size and len(self.size) > 2:
            raise Refused(f"data.size: expected a side or [height, width], got {self.size}.")
        framing = replace(framing, height=self.size[0], width=self.size[-1]) if self.size else framing
        return replace(framing, channels=self.channels or framing.channels)


def _images_below(path: Path, notice: Callable[[str], None]) -> list[str]:
    """The images in a folder and those within it, or the one file itself."""
    if not path.is_dir():
        return [str(path)]
    images, others = partition(Walker([path]).files(path), SUFFIXES)
    if unreadable := list(filter(pictures.looks_like_image, others)):
        notice(f"Left out: {describe_unreadable(unreadable)}")
    return images


def _from_table_or_here(names: list[str], table: Path) -> list[str]:
    """Paths in a table start at the table's folder, or else at the working directory."""
    names = [name.strip().replace("\\", "/") for name in names]
    if blanks := names.count(""):
        raise Refused(f"{table} has {blanks:,} row(s) with no path. Fill them in or remove them.")
    is_here = os.path.exists(names[0]) and not os.path.exists(table.parent / names[0])
    return [os.path.join(Path.cwd() if is_here else table.parent, name) for name in names]


def _sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on the device, without a wait for a GPU's earlier work. MPS would read it after it has been freed."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
