"""Images with more than 8 bits for each value: 16-bit and 32-bit integers, and floats."""

import io
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's names for how such a file's bytes lie
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_OUTLYING = 0.1  # per cent of the training pixels, at each end, that may be dead or hot


@dataclass(frozen=True)
class Pixels:
    values: NDArray[np.float32]  # [height, width, 1 or 3], or a sample of those
    white: float | None  # the value that stands for white, where the file's type says so


@dataclass(frozen=True)
class Scale:
    """One mapping for all the images of a run, so that a dim image stays dimmer than a bright one."""

    low: float  # the share of white that becomes 0
    high: float  # and that which becomes 1
    white: float  # for floats and signed integers, whose type does not say

    @classmethod
    def fit(cls, images: Sequence[Pixels]) -> "Scale":
        finite = [image.values[np.isfinite(image.values)].astype(np.float64) for image in images]
        untyped = np.concatenate(
            [[0.0], *(values for values, image in zip(finite, images, strict=True) if not image.white)]
        )
        white = likely_white(np.percentile(untyped, 100 - _OUTLYING))
        shares = np.concatenate([values / (image.white or white) for values, image in zip(finite, images, strict=True)])
        for percent in (_OUTLYING, 0) if len(shares) else ():  # where nearly all is background, the rest is the signal
            low, high = np.percentile(shares, [percent, 100 - percent]).tolist()
            if low < high:
                return cls(low, high, white)
        return cls(0.0, 1.0, white)

    def apply(self, pixels: Pixels) -> NDArray[np.float32]:
        """From 0 to 1 within the fitted range. Values beyond it are squashed and not clipped, and NaN is 0."""
        shares = pixels.values.astype(np.float64) / (pixels.white or self.white)
        scaled = np.nan_to_num((shares - self.low) / (self.high - self.low), posinf=1, neginf=0)
        within = scaled.clip(0, 1)
        return (within + np.sign(scaled - within) * np.log1p(abs(scaled - within))).astype(np.float32)


def likely_white(brightest: float) -> float:
    return 65_535 if brightest > 255 else 255 if brightest > 1 else 1


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is open, and not yet loaded, has more than 8 bits for each value."""
    return is_deep_grey(image) or bool(_DEEP_COLOUR.fullmatch(_raw_mode(image))) or _is_deep_ppm(image)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def read(image: Image.Image, content: bytes) -> Pixels:
    """The upright values of a deep image, which was opened from `content` and is not yet loaded."""
    if is_deep_grey(image):
        is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG"))
        return Pixels(_upright(image)[..., None], 65_535 if is_16_bit else None)
    if _is_deep_ppm(image):
        _, _, offset, (_, white) = image.tile[0]  # type: ignore[attr-defined]
        values = np.frombuffer(content, ">u2", 3 * image.height * image.width, offset)
        return Pixels(values.reshape(image.height, image.width, 3).astype(np.float32), white)
    values = 256 * _upright(image) + _low_bytes(content, str(image.format))
    if values.shape[-1] == 4:
        opacity = values[..., 3:] / 65_535
        values = values[..., :3] * opacity + 65_535 * (1 - opacity)
    return Pixels(values, 65_535)


def _low_bytes(content: bytes, file_format: str) -> NDArray[np.float32]:
    """Pillow keeps the high byte of each 16-bit colour value. Told the other byte order, it keeps the low one."""
    with Image.open(io.BytesIO(content), formats=[file_format]) as image:
        raw_mode = _raw_mode(image)
        swapped = raw_mode[:-1] + _OTHER_BYTE[raw_mode[-1]]
        image.tile = [
            tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))  # type: ignore[index]
            for tile in image.tile
        ]
        return _upright(image)


def _upright(image: Image.Image) -> NDArray[np.float32]:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image, np.float32)


def _raw_mode(image: Image.Image) -> str:
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _is_deep_ppm(image: Image.Image) -> bool:
    tile = image.tile[0] if image.format == "PPM" and image.mode == "RGB" else None  # type: ignore[attr-defined]
    return tile is not None and tile.codec_name == "ppm" and tile.args[1] > 255
