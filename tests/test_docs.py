"""The docs are followed from top to bottom, in a folder with the kinds of files that they speak of.

A block that begins with a file's name is saved. Other `sh` and `python` blocks are run. `bash` marks what needs the
network or other machines.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import samples
from harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def write_readers_files():
    people = [[row[0], f"Person {row[0]}", row[2], row[3], int(row[3] > 1.7)] for row in samples.people()]
    for name in ("titanic.csv", "other.csv", "new_rows.csv"):
        samples.write_csv(name, people, ["PassengerId", "Name", "Embarked", "Fare", "Survived"])
    samples.write_csv("reviews.csv", [row[-2:] for row in samples.people()], ["review", "stars"])
    samples.write_images("photos")
    samples.write_series("load.csv", 600)
    Path("book.txt").write_text("ROMEO: so fine, and then so grim.\n" * 200)
    for name in ("train.npz", "near.npz", "far.npz"):
        np.savez(name, **np.load("blobs.npz"))


def shortened(words):
    """A few steps show that a command works. One that is meant to pause does so soon enough."""
    if words[0] not in ("fit", "sweep") or any("stop_at=" in word for word in words):
        return words
    return [re.sub(r"^(sweep.trials)=.*", r"\1=2", word) for word in words if "epochs=" not in word] + ["train.steps=3"]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_page_can_be_followed(cli, page):
    write_readers_files()
    for language, code in blocks(page):
        if named := re.match(r"# ([\w/]+\.(yaml|py))\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language == "python":
            subprocess.run([sys.executable, "-c", code], check=True)
        elif language == "sh":
            for program, *words in (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()):
                assert program == "trainer"
                cli(shortened(words))
        else:
            assert language in ("bash", "text"), "a yaml block needs a file's name, and a command that uses it"


def anchors(page):
    """The headings as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in PAGES:
        for file, heading in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not heading or heading in anchors(target), (page, file, heading)
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_reference_is_current():
    made = subprocess.run([sys.executable, ROOT / "scripts/reference.py"], capture_output=True, text=True, check=True)
    assert made.stdout == (ROOT / "docs/reference.md").read_text(), "run scripts/reference.py > docs/reference.md"
    assert "|  |\n" not in made.stdout, "each key needs a comment"
