"""Folders of images: deep pixels, links, and files that cannot be read."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import read_csv, write_csv, write_images

import trainer
from trainer.data.readers import labelled_files, pictures
from trainer.data.readers.deep_pictures import Pixels, Scale
from trainer.data.readers.pictures import SUFFIXES, Framing
from trainer.errors import Refused


def saved(values, file_format, **options):
    Image.fromarray(values).save(content := io.BytesIO(), file_format, **options)
    return content.getvalue()


def netpbm(values):
    magic = b"P6" if values.ndim == 3 else b"P5"
    return b"%s %d %d 65535\n" % (magic, values.shape[1], values.shape[0]) + values.astype(">u2").tobytes()


def colour_png(values):
    """Pillow cannot write 16 bits for each colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def colour_tiff(values, compress):
    strip = values.astype("<u2").tobytes()
    strip = zlib.compress(strip) if compress else strip
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 2, 273: 122, 277: 3, 278: height}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(strip)}).items())
    return b"II*\0" + struct.pack("<IH", 8, 9) + entries + bytes(4) + strip


def test_every_bit_of_a_deep_image_reaches_the_model_in_any_format():
    colour = np.random.default_rng(0).integers(0, 1000, (6, 8, 3)).astype(np.uint16)
    grey, opaque = colour[..., 0].copy(), np.dstack([colour, np.full((6, 8), 65_535)])
    scale = Scale(0, 1000 / 65_535, white=65_535)
    for content in (colour_png(colour), colour_png(opaque), netpbm(colour), *(colour_tiff(colour, c) for c in (0, 1))):
        np.testing.assert_allclose(pictures.decode(content, "", Framing(3, 6, 8), scale), colour / 1000, atol=1e-6)
    as_other_types = (saved(grey.astype(kind), "TIFF") for kind in (np.uint16, np.int32, np.float32))
    for content in (saved(grey, "PNG"), netpbm(grey), *as_other_types):
        decoded = pictures.decode(content, "", Framing(3, 6, 8), scale)
        np.testing.assert_allclose(decoded, np.dstack([grey] * 3) / 1000, atol=1e-6)


def test_one_picture_at_8_bits_at_16_and_as_floats_is_one_input(tmp_path):
    picture = np.random.default_rng(0).integers(40, 200, (12, 12)).astype(np.uint8)
    versions = {"8.png": picture, "16.png": picture.astype(np.uint16) * 257, "float.tif": np.float32(picture / 255)}
    for name, values in versions.items():
        Image.fromarray(values).save(tmp_path / name)
    paths = [str(tmp_path / name) for name in versions]
    ((images, _),) = pictures.decode_all(paths, Framing(1, 6, 6), 0, pictures.fit_scale(paths, 0))
    np.testing.assert_allclose(images[1:], images[[0, 0]], atol=1e-5)
    assert images.std() > 0.05


@given(st.lists(st.floats(width=32), min_size=2, max_size=50))
def test_the_scale_gives_finite_values_and_keeps_their_order(values):
    pixels = Pixels(np.array(values, np.float32), None)
    scaled, is_finite = Scale.fit([pixels]).apply(pixels), np.isfinite(pixels.values)
    assert np.isfinite(scaled).all()
    assert (np.diff(scaled[is_finite][np.argsort(pixels.values[is_finite])]) >= 0).all()


DEEP = {  # the suffix, the type, and the range of the dim and of the bright images
    "far apart": ("pgm", np.uint16, (80, 120), (20_560, 30_840)),
    "low values": ("png", np.uint16, (10, 50), (85, 125)),
    "signed floats": ("tif", np.float32, (-1000.4, -1000.3), (-1000.2, -1000.1)),
}


@pytest.mark.parametrize(("suffix", "kind", "dim", "bright"), DEEP.values(), ids=DEEP)
def test_deep_images_share_one_scale_from_the_training_split(cli, suffix, kind, dim, bright):
    generator = np.random.default_rng(0)
    for split, count in (("train", 30), ("test", 5)):
        for name, bounds in (("dim", dim), ("bright", bright)):
            Path("photos", split, name).mkdir(parents=True)
            for index in range(count):
                values = generator.uniform(*bounds, (8, 8)).astype(kind)
                if split == "test" and name == "bright":
                    values[0, 0] = bright[1] + (bright[1] - dim[0])  # which a scale that had seen it would hold
                Image.fromarray(values).save(f"photos/{split}/{name}/{index}.{suffix}")
    run = cli.fit("run", "data=images data.path=photos data.batch_size=8 optim.lr=0.01 train.epochs=8")
    assert run.metrics["test/accuracy"] == 1
    scale = json.loads(Path("run/preprocessing.json").read_text())["scale"]
    white = 65_535 if kind is np.uint16 else scale["white"]
    assert [scale["low"] * white, scale["high"] * white] == pytest.approx(
        [dim[0], bright[1]], abs=np.ptp(dim + bright) / 50
    )
    cli(f"predict run photos/test/dim/0.{suffix} photos/test/bright/0.{suffix} out=p.csv")
    assert [row["prediction"] for row in read_csv("p.csv")] == ["dim", "bright"]


def found_in(folder, **options):
    notices = []
    found = labelled_files.from_folders([folder], SUFFIXES, notices.append, pictures.looks_like_image, **options)
    return found, " ".join(notices)


def test_linked_folders_are_read_once_and_never_loop(tmp_path):
    write_images(tmp_path / "photos", 2)
    write_images(tmp_path / "elsewhere", 3)
    links = {
        "photos/red/more": "elsewhere/red",
        "photos/red/more_again": "elsewhere/red",
        "photos/red/itself": "photos/red",
        "photos/red/up": "photos",
        "photos/red/other_class": "photos/green",
        "elsewhere/red/back": "photos/red",
        "photos/blue": "elsewhere/green",
        "photos/all": "photos",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    found, said = found_in(tmp_path / "photos")
    assert found.labels.tolist() == ["blue"] * 3 + ["green"] * 2 + ["red"] * 5
    assert len({Path(item).resolve() for item in found.items}) == 10 and "5 in all" in said
    assert found_in(tmp_path / "photos", follow_links=False)[0].labels.tolist().count("red") == 2
    for broken in ("photos/red/unmounted", "photos/unmounted"):
        (tmp_path / broken).symlink_to(tmp_path / "nowhere")
        with pytest.raises(Refused, match=broken):
            found_in(tmp_path / "photos")
        (tmp_path / broken).unlink()


def test_images_that_cannot_be_read_are_named_and_no_class_vanishes(cli):
    write_images("photos", 10)
    Path("photos/red/labels.txt").write_text("clutter")
    assert found_in(Path("photos"))[1] == ""
    for index in range(3):
        Path(f"photos/red/phone{index}.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Path("photos/green/download").write_bytes(Path("photos/green/0.png").read_bytes())
    Path("photos/notes").mkdir()
    cli.fit("run", "data=images data.path=photos train.steps=1")
    said = cli.jobs[-1].out
    assert "3 with .heic" in said and "1 with no ending" in said and "notes" in said and "labels.txt" not in said
    assert "3 with .heic" in cli("predict run photos/red out=p.csv").out
    Path("photos/notes/scan.dcm").write_bytes(b"DICM")
    assert "class notes would vanish" in cli.refused("fit data=images data.path=photos")


@pytest.mark.parametrize(
    ("folders", "splits", "told"),
    [
        ("bus car train", {"train": "."}, ""),
        ("train test1", {"train": "train"}, ""),
        ("train/a train/b val/a val/b extra/a", {"train": "train", "val": "val"}, "extra"),
    ],
)
def test_a_folder_called_train_may_be_a_class(tmp_path, folders, splits, told):
    for folder in folders.split():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "0.png").touch()
    notices = []
    found = labelled_files.with_split_folders({"train": [tmp_path]}, notices.append, SUFFIXES)
    assert found == {split: [tmp_path / folder] for split, folder in splits.items()}
    assert len(notices) == bool(told) and told in "".join(notices)


def test_each_table_of_paths_speaks_of_its_own_folder(cli):
    write_images("photos", 10)
    for name in ("red", "green"):
        write_csv(f"photos/{name}/list.csv", [[f" {index}.png ", name] for index in range(10)], ["file", "colour"])
    options = "data=images data.val_fraction=0 data.test_fraction=0 train.steps=30 optim.lr=0.01"
    cli.fit("run", options, "data.path=photos/*/list.csv data.target=colour")
    assert trainer.load("run").predict("photos") == ["green"] * 10 + ["red"] * 10

    write_csv("new.csv", [["photos/green/0.png", "photos/red/0.png", "red"]], ["mask", "File", "colour"])
    assert trainer.load("run").predict("new.csv") == ["red"]
    cli("eval run new.csv out=scores.json")
    assert json.loads(Path("scores.json").read_text())["test/accuracy"] == 1
    write_csv("commas.csv", [[path, path.parent.name, ""] for path in Path("photos").glob("*/*.png")], ["a", "b", ""])
    assert "2 classes" in cli("check data=images data.path=commas.csv").out
