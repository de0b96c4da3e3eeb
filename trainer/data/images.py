"""`data=images`: a folder for each class, or a table with a column of paths."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch

from trainer.config.coerce import Within
from trainer.data import cache, files, labelled_files, pictures, pretrained
from trainer.data.augment import DRAWS, Augment
from trainer.data.batch import EMPTY, Batch
from trainer.data.gathered import ArraySplit, as_tensor, present
from trainer.data.labelled_files import Labelled
from trainer.data.order import Keys, Rows
from trainer.data.pictures import SUFFIXES, Framing
from trainer.data.source import Data, Epoch, Inputs, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.data.table.layout import Format
from trainer.data.targets import describe_target, encode_target, with_statistics
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema
from trainer.seeding import derive

Side = Annotated[int, Within(at_least=1, below=4097)]


class ImageSplit(ArraySplit):
    def __init__(self, images: np.ndarray, target: np.ndarray, rows: Rows | None, augment: Augment) -> None:
        super().__init__({"input": images}, target, rows)
        self.augment, self.augments = augment, augment.augments

    def batches(self, chunk: list[Keys], epoch: Epoch) -> list[Batch]:
        if not (epoch.training and self.augments):
            return super().batches(chunk, epoch)
        return [self._augmented(keys, epoch) if len(keys.own) else EMPTY for keys in chunk]

    def _augmented(self, keys: Keys, epoch: Epoch) -> Batch:
        """Draws and partners are dealt for the whole batch, so that an image's fate does not depend on the replicas."""
        assert epoch.schema.target
        generator = np.random.default_rng(derive(epoch.seed, "augment", epoch.number, keys.position))
        draws = torch.from_numpy(generator.random((len(keys.everyones), DRAWS), np.float32)[keys.share]).to(
            epoch.device, epoch.dtype
        )

        def fetch(places: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            (images,), labels = self.gather(self.rows[places], epoch)
            return images.to(epoch.device), labels.to(epoch.device)

        images, labels = fetch(keys.own)
        if self.augment.mixup:
            partners = fetch(np.roll(keys.everyones, 1)[keys.share])
            images, labels = self.augment.mix(images, labels, *partners, draws, len(epoch.schema.target.classes or ()))
        return Batch(self.augment.transform(images, draws), labels, len(labels))


@dataclass
class Images(Augment, Format, Source):
    size: list[Side] | None = None  # a side, or [height, width]
    channels: Literal[1, 3] | None = None
    column: int | str | None = None  # in a table, the column of paths
    target: int | str | None = None

    def load(self, request: Request) -> Data:
        paths = labelled_files.with_split_folders(files.split_paths(request.config), request.notice, SUFFIXES)
        found = {split: self._list(each, request) for split, each in paths.items()}
        train = found["train"]
        target = describe_target(train.labels, (), request.target_kind, "data.path")
        labels = encode_target(train.labels, target, "data.path")
        holdout = Holdout.of(request.config, set(paths), val=0.1, test=0.1)
        rows = holdout.random(len(labels), request.seed, labels.__getitem__ if target.classes else None)

        fitted = request.fitted or asdict(self._framing([train.items[row] for row in rows["train"]], request))
        framing = Framing(**fitted)
        image = Field(
            ("channel", "height", "width"), (framing.channels, framing.height, framing.width), "float32", divisor=255
        )
        schema = Schema({"input": image}, with_statistics(target, labels.__getitem__, rows["train"]))
        decoded = {split: _decode(paths[split], each, framing, request) for split, each in found.items()}
        splits: dict[str, Split] = {
            split: ImageSplit(
                decoded[split].arrays["images"], encode_target(each.labels, target, abridge(paths[split])), None, self
            )
            for split, each in found.items()
        }
        splits |= {
            split: ImageSplit(decoded["train"].arrays["images"], labels, chosen, self) for split, chosen in rows.items()
        }
        fingerprints = {
            f"data.{files.PATH_KEYS[split]}": {"name": abridge(paths[split]), "digest": each.notes}
            for split, each in decoded.items()
        }
        return Data(schema, splits, fingerprints, fitted=fitted)

    def labelled(self, paths: Sequence[Path], schema: Schema, fitted: Any, request: Request) -> Split:
        assert schema.target
        found = self._list(paths, request)
        labels = encode_target(found.labels, schema.target, abridge(paths))
        return ImageSplit(_decode(paths, found, Framing(**fitted), request).arrays["images"], labels, None, self)

    def unlabelled(self, paths: Sequence[Path], schema: Schema, fitted: Any, request: Request) -> Iterator[Inputs]:
        names = [
            name
            for path in paths
            for name in (
                self._from_table([path], None).items
                if labelled_files.is_table(path)
                else labelled_files.below(path, SUFFIXES)
            )
        ]
        if not names:
            raise Refused(f"There are no images in {abridge(paths)}.")
        done = 0
        for images, _ in pictures.decode_all(names, Framing(**fitted), request.workers):
            batch = Batch(present(as_tensor(images), schema.input, torch.float32), None, len(images))
            yield Inputs(batch, {"path": names[done : (done := done + len(images))]})

    def _list(self, paths: Sequence[Path], request: Request) -> Labelled:
        if labelled_files.is_table(paths[0]):
            return self._from_table(paths, request)
        found = labelled_files.from_folders(paths, SUFFIXES, request.notice)
        # Among photos gathered from the web, the odd GIF is a site's "image not found".
        is_gif = np.array([path.lower().endswith(".gif") for path in found.items])
        if 0 < is_gif.mean() < 0.01:
            request.notice(
                f"Left out as stray, among images of other formats: {abridge(np.array(found.items)[is_gif], 3)}."
            )
            return Labelled(np.array(found.items)[~is_gif].tolist(), found.labels[~is_gif])
        return found

    def _from_table(self, paths: Sequence[Path], request: Request | None) -> Labelled:
        found = labelled_files.from_table(
            paths,
            self,
            self.column,
            self.target,
            lambda cells: sum(each.lower().endswith(SUFFIXES) for each in cells),
            request,
        )
        # Paths in a table start at the table's folder, or else at the working directory.
        names = [name.replace("\\", "/") for name in found.items]
        start = (
            paths[0].parent
            if os.path.exists(paths[0].parent / names[0]) or not os.path.exists(names[0])
            else Path.cwd()
        )
        return Labelled([os.path.join(start, name) for name in names], found.labels)

    def _framing(self, paths: list[str], request: Request) -> Framing:
        framing = pretrained.framing(request.pretrained) if request.pretrained else pictures.usual_framing(paths)
        if self.size and len(self.size) > 2:
            raise Refused(f"data.size: expected a side or [height, width], got {self.size}.")
        framing = replace(framing, height=self.size[0], width=self.size[-1]) if self.size else framing
        return replace(framing, channels=self.channels or framing.channels)


def _decode(paths: Sequence[Path], found: Labelled, framing: Framing, request: Request) -> cache.Entry:
    def decode(writer: cache.Writer) -> str:
        content = hashlib.sha256(found.labels.tobytes())
        for images, digest in pictures.decode_all(found.items, framing, request.workers):
            writer.append("images", images)
            content.update(digest)
            request.progress("Decoding images", writer.length("images"), len(found.items))
        return content.hexdigest()

    return cache.cached(abridge(paths, 2), [paths, asdict(framing)], found.stamp(), decode)
