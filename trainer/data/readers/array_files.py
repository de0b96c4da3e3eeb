"""Read named arrays from npz, npy, safetensors and IDX files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from trainer.data import cache
from trainer.data.cache import Arrays
from trainer.data.readers.files import SPLIT_WORDS, digest, within
from trainer.errors import Refused, abridge

_IDX_NAME = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
_OTHER_DATA = "To train on other files, add config=table, config=images, config=text or config=series"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def list_files(paths: Sequence[Path]) -> list[Path]:
    """The array files among these paths, and in those of them that are folders."""
    return within(paths, _is_array_file, f"no npz, npy, safetensors or IDX files. {_OTHER_DATA}")


def read_split(files: Sequence[Path], wanted: str, notice: Callable[[str], None]) -> tuple[Arrays, dict[str, Arrays]]:
    """The arrays of the wanted split, and those whose names (`x_test`, `train.npz`) give them to other splits.

    Arrays that are named for no split are the wanted one's. So are all, if the files hold just one split.
    Arrays of the same name in several files are shards, and are joined in order.
    """
    shards: dict[str, dict[str, list[np.ndarray]]] = {}
    for path in files:
        for full_name, array in _read(path).items():
            split, name = _split_and_name(full_name)
            if not split and len(files) > 1:
                split = _split_and_name(path.stem)[0]
            shards.setdefault(split, {}).setdefault(name, []).append(array)
    splits = {
        split: {name: _joined(parts, files, f"{split} {name}") for name, parts in arrays.items()}
        for split, arrays in shards.items()
    }
    if len(splits) == 1:
        return splits.popitem()[1], {}
    unnamed, named = splits.pop("", {}), splits.pop(wanted, {})
    if hidden := sorted(unnamed.keys() & named.keys()):  # perhaps the whole, of which the splits are parts
        notice(f"Of the arrays {abridge(hidden)} in {abridge(files, 2)}, only those named for {wanted} are read.")
    return unnamed | named, splits


def by_split(paths: Sequence[Path]) -> list[list[Path]]:
    """The paths in order, cut wherever the next is named for another split than the one before."""
    if any(path.suffix.lower() == ".npy" and not _split_and_name(path.stem)[0] for path in paths):
        return [list(paths)]  # one array, such as a mask, which belongs with the others
    return [list(group) for _, group in groupby(paths, lambda path: _split_and_name(path.stem)[0])]


def is_mapped(path: Path) -> bool:
    """Whether the file's arrays are read from the file itself as a run goes, and not from the cache."""
    return path.suffix.lower() in (".npy", ".safetensors")


def read_weights(name: str) -> np.ndarray | None:
    """The array in the npy file that `data.weights` names; None if it names something else."""
    if not name.lower().endswith(".npy"):
        return None
    (weights,) = _read(Path(name)).values()
    return np.array(weights)


def weights_fingerprint(name: str | None) -> dict[str, dict[str, str]]:
    is_file = name is not None and name.lower().endswith(".npy")
    return {"data.weights": {"name": name, "digest": digest([Path(name)])}} if name and is_file else {}


def _joined(shards: list[np.ndarray], files: Sequence[Path], name: str) -> np.ndarray:
    """The shards of an array as one, in the cache."""

    def decode(writer: cache.Writer) -> None:
        dtype = np.result_type(*shards)
        for piece in (piece for shard in shards for piece in cache.in_pieces(shard)):
            writer.append(name, piece.astype(dtype))

    if len({shard.shape[1:] for shard in shards}) > 1:
        raise Refused(f"The files from {files[0]} on do not hold arrays of the same shapes.")
    if len(shards) == 1:
        return shards[0]
    return cache.cached(abridge(files, 2), [files, name], digest(files), decode).arrays[name]


def _is_array_file(path: Path) -> bool:
    known = path.suffix.lower() in (".npz", ".npy", ".safetensors") or _IDX_NAME.fullmatch(path.name)
    unpacked_beside = path.suffix == ".gz" and path.with_suffix("").exists()
    return bool(known) and not unpacked_beside


def _split_and_name(name: str) -> tuple[str, str]:
    """The split that a name such as `x_train` speaks of, which may be empty, and the rest of the name."""
    words = re.split(r"[-_. ]", name)
    split = next((SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS), "")
    return split, "_".join(word for word in words if word.lower() not in SPLIT_WORDS) if split else name


def _read(path: Path) -> Arrays:
    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            return {path.stem: np.asarray(np.load(path, mmap_mode="c"))}
        if suffix == ".npz":
            return _decoded(path, lambda writer: _read_npz(path, writer))
        if suffix == ".safetensors":
            tensors = safetensors.torch.load_file(path)
            return {name: _as_array(tensor) for name, tensor in tensors.items()}
        if match := _IDX_NAME.fullmatch(path.name):
            name = f"{_split_and_name(match[1])[0]}_{match[2].lower()}".lstrip("_")
            return _decoded(path, lambda writer: writer.append(name, _read_idx(path)))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError) as error:
        reason = "it holds pickled objects or is not a NumPy file" if "pickle" in str(error) else error
        raise Refused(f"Cannot read {path}: {reason}.") from None
    raise Refused(f"{path} is not an npz, npy, safetensors or IDX file. {_OTHER_DATA}.")


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()  # NumPy has no bfloat16


def _decoded(path: Path, decode: Callable[[cache.Writer], None]) -> Arrays:
    return cache.cached(str(path), None, digest([path]), decode).arrays


def _read_npz(path: Path, writer: cache.Writer) -> None:
    """A piece at a time, where np.load would take each array whole."""
    formats: Any = np.lib.format
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as file:
                is_old = formats.read_magic(file) == (1, 0)
                read_header = formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
                shape, by_columns, dtype = read_header(file)
                row_bytes = dtype.itemsize * math.prod(shape[1:])
                if by_columns or dtype.hasobject or not (shape and shape[0] and row_bytes):
                    file.seek(0)
                    writer.append(name[:-4], np.atleast_1d(formats.read_array(file, allow_pickle=False)))
                while piece := file.read(row_bytes * (1 + 2**24 // max(1, row_bytes))):
                    writer.append(name[:-4], np.frombuffer(piece, dtype).reshape(-1, *shape[1:]))


def _read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES or len(content) < 4 + 4 * content[3]:
        raise ValueError("it does not begin as an IDX file does")
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    array = np.frombuffer(content, _IDX_TYPES[content[2]], math.prod(shape), 4 + 4 * len(shape)).reshape(shape)
    return array[:, None] if array.ndim == 3 else array  # images get the channel that convolutions expect
