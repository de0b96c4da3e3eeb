"""Small files of each kind, made afresh."""

import csv
import datetime
from pathlib import Path

import numpy as np
from PIL import Image

HEADER = ["id", "joined", "città", "height", "spent", "member", "note", "outcome"]


def people(count=120):
    """Rows with a column of each kind, whose outcome follows from the height."""
    generator, rows = np.random.default_rng(0), []
    for index in range(count):
        height = round(float(generator.normal(1.7, 0.1)), 2)
        rows.append(
            [
                index + 1,
                datetime.date(2020, 1, 1) + datetime.timedelta(int(generator.integers(700))),
                str(generator.choice(["Köln", "Besançon", "None"])),
                height,
                None if index % 9 == 4 else round(float(generator.uniform(500, 5000)), 2),
                bool(index % 3),
                " ".join(generator.choice(["très", "good", "slow", "fast", "maybe,", 'a "b"', "late"], 5)),
                "tall" if height > 1.7 else "short",
            ]
        )
    return rows


def write_csv(path, rows, header=HEADER, spell=lambda value: value, above="", encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        file.write(above)
        csv.writer(file, **dialect).writerows(
            [*[header] * bool(header), *([spell(cell) for cell in row] for row in rows)]
        )


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_images(folder, count=24):
    generator = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green")):
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(0, 120, (12, 12, 3), np.uint8)
            pixels[..., channel] += 120
            Image.fromarray(pixels).save(Path(folder, name, f"{index}.png"))


def write_documents(folder, count=24):
    for name, word in (("glad", "fine"), ("sad", "grim")):
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            Path(folder, name, f"{index}.txt").write_text(f"day {index} was " + f"so {word} " * (1 + index % 4))


def write_series(path, count=300, gaps=False):
    start = datetime.datetime(2021, 3, 1)
    rows = [
        [start + datetime.timedelta(hours=hour), round(100 + 10 * np.sin(hour * np.pi / 6), 4), hour % 5]
        for hour in range(count)
    ]
    for row in rows[3::17] if gaps else ():
        row[1] = "NA"
    write_csv(path, rows, ["when", "load", "shift"])
    return rows
