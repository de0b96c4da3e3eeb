"""Decode image files as a person would see them."""

import hashlib
import io
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from trainer.data.streams import pmap
from trainer.errors import Refused

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm")
MAX_PIXELS = 175_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_LARGEST_DEFAULT_SIDE = 96
_FILES_PER_GROUP = 64  # stored runs hold a digest of the digests of these groups


@dataclass(frozen=True)
class Framing:
    """Each image is scaled to cover this frame, and its centre is kept."""

    channels: int
    height: int
    width: int
    kept: float = 1.0  # the share of the covering image's side that the frame takes
    resample: int = Image.Resampling.BILINEAR.value


def usual_framing(paths: Sequence[str]) -> Framing:
    """The images' own size if they share one and it is small; else a square, from the typical shorter side."""
    sizes, grey = [], True
    for path in paths[:: 1 + len(paths) // 200]:
        with _opened(path, header_only=True) as image:
            turned = image.getexif().get(0x0112, 1) > 4
            sizes.append(image.size if turned else image.size[::-1])
            grey &= Image.getmodebase(image.mode) == "L"
    if len(set(sizes)) == 1:
        shrink = min(1, _LARGEST_DEFAULT_SIDE / statistics.geometric_mean(sizes[0]))
        height, width = (max(1, round(side * shrink)) for side in sizes[0])
    else:
        height = width = min(_LARGEST_DEFAULT_SIDE, round(statistics.median(map(min, sizes))))
    return Framing(1 if grey else 3, height, width)


def decode_all(paths: Sequence[str], framing: Framing, workers: int) -> Iterator[tuple[NDArray[np.uint8], bytes]]:
    """Groups of images [N, C, H, W] in order, each with a digest of its files."""

    starts = range(0, len(paths), _FILES_PER_GROUP)
    # Pillow lets go of the GIL only within a decode. That is most of the work for photos, which come in small numbers.
    threads, processes = (0, workers) if len(starts) > 32 else (workers, 0)

    def decode(path: str) -> tuple[bytes, NDArray[np.uint8]]:
        with _opened(path) as image:
            return image.fp.getvalue(), _pixels(image, framing)  # type: ignore[attr-defined]

    def decode_group(start: int) -> tuple[NDArray[np.uint8], bytes]:
        digest, images = hashlib.sha256(), []
        for content, pixels in pmap(decode, paths[start : start + _FILES_PER_GROUP], threads):
            digest.update(content)
            images.append(pixels.reshape(framing.height, framing.width, -1))
        return np.stack(images).transpose(0, 3, 1, 2), digest.digest()

    with closing(pmap(decode_group, starts, processes, processes=True)) as groups:
        yield from groups


@contextmanager
def _opened(path: str, header_only: bool = False) -> Iterator[Image.Image]:
    try:
        with (
            open(path, "rb") as file,
            Image.open(file if header_only else io.BytesIO(file.read()), formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise Refused(f"{path} has more pixels than the limit, {MAX_PIXELS:,}.") from None
    except (OSError, ValueError, SyntaxError) as error:
        is_no_image = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is not an image" if is_no_image else getattr(error, "strerror", None) or error
        raise Refused(f"Cannot read {path}: {reason}. Remove or replace it.") from None


def _pixels(image: Image.Image, framing: Framing) -> NDArray[np.uint8]:
    size, mode = (framing.width, framing.height), "L" if framing.channels == 1 else "RGB"
    image.draft(None, (round(max(size) / framing.kept),) * 2)  # a JPEG decodes far faster at a fraction of its size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image, np.float32)
        full = 65_535 if image.mode.startswith("I;16") or deep.max() > 255 else 255 if deep.max() > 1 else 1
        image = Image.fromarray((deep / full * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == mode else image.convert(mode)
    if image.size != size or framing.kept != 1:
        image = ImageOps.fit(image, size, Image.Resampling(framing.resample), bleed=(1 - framing.kept) / 2)
    return np.asarray(image)


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
