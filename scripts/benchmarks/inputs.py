"""Made-up inputs of each kind, for paths.py. Each writer takes a `scale`: 1 is large, and 0.1 a tenth of that."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

RANDOM = np.random.default_rng(0)
WORDS = np.array(["".join(RANDOM.choice(list("etaoinshrdlu"), 2 + rank % 7)) for rank in range(20_000)])


def numbers(rows, columns):
    values = RANDOM.normal(size=(columns, rows)).round(4)
    return {f"x{index}": column for index, column in enumerate(values)} | {"y": (values[0] > 0).astype(int)}


def mixed(rows):
    return numbers(rows, 6) | {"city": RANDOM.choice(WORDS[:50], rows)}


def prose(words):
    return " ".join(WORDS[RANDOM.zipf(1.3, words) % len(WORDS)]) + ".\n"


def by_class(folder, count):
    """A path without its ending for each of `count` files."""
    for label in "ab":
        (folder / label).mkdir(parents=True)
    return [folder / "ab"[index % 2] / str(index) for index in range(max(count, 20))]


def wide(path, scale):
    pa.csv.write_csv(pa.table(numbers(5_000, round(3_000 * scale))), path)


def wide_words(path, scale):
    words = {f"word{index}": RANDOM.choice(RANDOM.choice(WORDS, 3), 5_000) for index in range(round(1_000 * scale))}
    pa.csv.write_csv(pa.table(numbers(5_000, 1) | words), path)


def csv(path, scale):
    pa.csv.write_csv(pa.table(mixed(round(3e6 * scale))), path)


def categories(path, scale):
    rows = round(4e6 * scale)
    shops = np.char.add("shop", RANDOM.integers(rows // 4, size=rows).astype(str))
    pa.csv.write_csv(pa.table(numbers(rows, 2) | {"shop": shops}), path)


def parquet(path, scale):
    pa.parquet.write_table(pa.table(mixed(round(3e6 * scale))), path)


def json_lines(path, scale):
    with path.open("w") as file:
        for batch in pa.table(mixed(round(5e5 * scale))).to_batches(100_000):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


def shards(path, scale):
    path.mkdir()
    for index in range(round(2_000 * scale)):
        pa.csv.write_csv(pa.table(mixed(100)), path / f"part-{index}.csv")


def icons(path, scale):
    for stem in by_class(path, round(60_000 * scale)):
        Image.fromarray(RANDOM.integers(256, size=(24, 24, 3), dtype=np.uint8)).save(stem.with_suffix(".png"))


def photos(path, scale):
    photo = Image.fromarray(RANDOM.integers(256, size=(300, 400, 3), dtype=np.uint8)).resize((4_000, 3_000))
    first, *others = (stem.with_suffix(".jpg") for stem in by_class(path, round(200 * scale)))
    photo.save(first)
    for other in others:
        other.write_bytes(first.read_bytes())


def notes(path, scale):
    for stem in by_class(path, round(40_000 * scale)):
        stem.with_suffix(".txt").write_text(prose(40))


def documents(path, scale):
    for stem in by_class(path, round(1_000 * scale)):
        stem.with_suffix(".txt").write_text(prose(40_000))


def book(path, scale):
    path.write_text("".join(prose(1_000) for _ in range(round(10_000 * scale))))


def series(path, scale):
    rows = round(2e6 * scale)
    minutes = (np.datetime64("2020-01-01", "m") + np.arange(rows).astype("timedelta64[m]")).astype("datetime64[s]")
    pa.csv.write_csv(pa.table({"when": minutes} | numbers(rows, 7)), path)


def arrays(path, scale, features=256):
    x = RANDOM.standard_normal((round(5e5 * scale), features), np.float32)
    np.savez(path, x=x, y=(x[:, 0] > 0).astype(int))


def samples(path, scale):
    arrays(path, scale, features=16)


def few_samples(path, scale):
    arrays(path, 0.001, features=16)
