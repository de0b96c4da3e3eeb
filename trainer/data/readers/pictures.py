"""Decode image files as a person would see them."""

import hashlib
import io
import os
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from trainer.data.readers import deep_pictures
from trainer.data.readers.deep_pictures import Pixels, Scale
from trainer.data.readers.folders import suffix
from trainer.data.streams import pmap
from trainer.errors import Refused

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm")
MAX_PIXELS = 175_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_UNREAD_SUFFIXES = frozenset(
    ".heic .heif .hif .jxl .jp2 .j2k .jpx .jxr .svg .eps .psd .xcf .tga .pcx .ico .exr .hdr .dcm .dicom .nii "
    ".fits .svs .dng .raw .cr2 .cr3 .nef .arw .raf .orf .rw2".split()
)
_NEVER_IMAGES = frozenset(".txt .json .xml .csv .md .yaml .yml .db .ini .npy".split())  # so not worth opening
_LARGEST_DEFAULT_SIDE = 96
_FILES_PER_GROUP = 64  # stored runs hold a digest of the digests of these groups
_SURVEYED_FILES, _SURVEYED_VALUES = 200, 20_000  # of the training split, and of each file
_ORIENTATION_TAG = 0x0112
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow turns colour to grey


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
    sizes, all_grey = [], True
    for path in _surveyed(paths):
        with _reading(path), open(path, "rb") as file, _open(file) as image:
            sizes.append(_upright_size(image))
            all_grey &= Image.getmodebase(image.mode) == "L"
    if len(set(sizes)) == 1:
        shrink = min(1, _LARGEST_DEFAULT_SIDE / statistics.geometric_mean(sizes[0]))
        height, width = (max(1, round(side * shrink)) for side in sizes[0])
    else:
        height = width = min(_LARGEST_DEFAULT_SIDE, round(statistics.median(map(min, sizes))))
    return Framing(1 if all_grey else 3, height, width)


def any_deep(paths: Sequence[str]) -> bool:
    """Whether any of an even sample of these images has more than 8 bits for each value."""
    for path in _surveyed(paths):
        with _reading(path), open(path, "rb") as file, _open(file) as image:
            if deep_pictures.is_deep(image):
                return True
    return False


def fit_scale(paths: Sequence[str], workers: int) -> Scale:
    """The scale that these images share, from some pixels of an even sample of them."""

    def some_pixels(path: str) -> Pixels:
        content = _content(path)
        with _reading(path), _open(io.BytesIO(content)) as image:
            pixels = _unscaled(image, content)
        values = pixels.values.ravel()
        if len(values) > _SURVEYED_VALUES:
            values = np.random.default_rng(0).choice(values, _SURVEYED_VALUES)
        return Pixels(values, pixels.white)

    return Scale.fit(list(pmap(some_pixels, _surveyed(paths), workers)))


def decode(content: bytes, name: str, framing: Framing, scale: Scale | None = None) -> NDArray[Any]:
    """One image as [height, width, channels]: floats on the scale if there is one, and else bytes."""
    with _reading(name), _open(io.BytesIO(content)) as image:
        # A JPEG decodes far faster at a fraction of its size.
        image.draft(None, (round(max(framing.height, framing.width) / framing.kept),) * 2)
        if scale:
            return _framed_floats(scale.apply(_unscaled(image, content)), framing)
        flat = _as_seen(image, "L" if framing.channels == 1 else "RGB")
        return np.asarray(_framed(flat, framing)).reshape(framing.height, framing.width, -1)


def whole(content: bytes, name: str, longest_side: int, scale: Scale | None) -> NDArray[Any]:
    """Like `decode`, for a person to look at: in the image's own proportions, with nothing cut away."""
    with _reading(name), _open(io.BytesIO(content)) as image:
        height, width = _upright_size(image)
    shrink = min(1, longest_side / max(height, width))
    return decode(content, name, Framing(3, max(1, round(height * shrink)), max(1, round(width * shrink))), scale)


def decode_all(
    paths: Sequence[str], framing: Framing, workers: int, scale: Scale | None = None
) -> Iterator[tuple[NDArray[Any], bytes]]:
    """Groups of images [N, C, H, W] in order, each with a digest of its files."""
    starts = range(0, len(paths), _FILES_PER_GROUP)
    # Pillow lets go of the GIL only within a decode. That is most of the work for photos, which come in small numbers.
    threads, processes = (0, workers) if len(starts) > 32 else (workers, 0)

    def decode_file(path: str) -> tuple[bytes, NDArray[Any]]:
        content = _content(path)
        return content, decode(content, path, framing, scale)

    def decode_group(start: int) -> tuple[NDArray[Any], bytes]:
        digest, images = hashlib.sha256(), []
        for content, pixels in pmap(decode_file, paths[start : start + _FILES_PER_GROUP], threads):
            digest.update(content)
            images.append(pixels)
        return np.stack(images).transpose(0, 3, 1, 2), digest.digest()

    with closing(pmap(decode_group, starts, processes, processes=True)) as groups:
        yield from groups


def looks_like_image(path: str) -> bool:
    """Whether a file that does not end in one of SUFFIXES is an image all the same, by its ending or its content."""
    if suffix(path) in _UNREAD_SUFFIXES:
        return True
    if suffix(path) in _NEVER_IMAGES or not os.path.isfile(path):
        return False
    try:
        with _reading(path), Image.open(path, formats=_FORMATS):
            return True
    except Refused:
        return False


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width."""
    is_on_its_side = image.getexif().get(_ORIENTATION_TAG, 1) > 4
    return image.size if is_on_its_side else (image.height, image.width)


def _surveyed(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: 1 + len(paths) // _SURVEYED_FILES]


def _content(path: str) -> bytes:
    with _reading(path), open(path, "rb") as file:
        return file.read()


def _open(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn whatever goes wrong with an image into a refusal that names it."""
    try:
        yield
    except Image.DecompressionBombError:
        raise Refused(f"{name} has more pixels than the limit, {MAX_PIXELS:,}.") from None
    except Exception as error:  # a damaged file fails in many ways
        is_no_image = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is not an image" if is_no_image else getattr(error, "strerror", None) or error
        raise Refused(f"Cannot read {name}: {reason}. Remove or replace it.") from None


def _as_seen(image: Image.Image, mode: str) -> Image.Image:
    """The image in 8 bits, upright, and laid on white where it is transparent."""
    ImageOps.exif_transpose(image, in_place=True)
    if deep_pictures.is_deep_grey(image):  # given to a model that was trained on 8 bits, and so has no scale
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65_535 if image.mode.startswith("I;16") else deep_pictures.likely_white(values.max())
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _unscaled(image: Image.Image, content: bytes) -> Pixels:
    if deep_pictures.is_deep(image):
        return deep_pictures.read(image, content)
    flat = _as_seen(image, "L" if Image.getmodebase(image.mode) == "L" else "RGB")
    return Pixels(np.atleast_3d(np.asarray(flat, np.float32)), 255)


def _framed(image: Image.Image, framing: Framing) -> Image.Image:
    size = (framing.width, framing.height)
    if image.size == size and framing.kept == 1:
        return image
    return ImageOps.fit(image, size, Image.Resampling(framing.resample), bleed=(1 - framing.kept) / 2)


def _framed_floats(values: NDArray[np.float32], framing: Framing) -> NDArray[np.float32]:
    if values.shape[-1] > framing.channels:
        values = values @ _LUMA
    # Pillow's float images have one channel.
    planes = [np.asarray(_framed(Image.fromarray(plane), framing)) for plane in np.moveaxis(values, -1, 0)]
    return np.stack(planes * (framing.channels // len(planes)), axis=-1)


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
