"""`data=mnist`: the 70,000 handwritten digits that ship in this package."""

from dataclasses import replace
from pathlib import Path

from trainer.data.readers.files import split_paths
from trainer.data.source import Request
from trainer.data.sources.arrays import Arrays


class Mnist(Arrays):
    """55,000 images to train on, 5,000 more of the training images to validate, and the usual 10,000 to test."""

    val_fraction = 5_000 / 60_000

    def paths(self, request: Request) -> dict[str, list[Path]]:
        packaged = Path(__file__).parents[1] / "mnist_files"
        return split_paths(replace(request.config, path=request.config.path or (packaged,)))
