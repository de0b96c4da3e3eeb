"""`trainer init` and `trainer list`."""

import re
from pathlib import Path

from trainer import disk
from trainer.cli.arguments import Arguments
from trainer.config.files import SearchPath, summary
from trainer.errors import Refused
from trainer.report.text import command, console, plain, table


def run_init(arguments: Arguments) -> int:
    if len(arguments.paths) != 1 or arguments.overrides:
        raise Refused("`trainer init` takes one name, as in `trainer init digits`.")
    name = arguments.paths[0].name.removesuffix(".yaml")
    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) or len(arguments.paths[0].parts) > 1:
        raise Refused(f"{str(arguments.paths[0])!r} will not do as a name. Use letters, digits, - and _.")
    module, starter = f"{name.replace('-', '_')}_model", Path(__file__).parent / "starter"
    config = re.sub("NAME|MODULE", lambda m: name if m[0] == "NAME" else module, (starter / "config.yaml").read_text())
    files = {Path("configs", f"{name}.yaml"): config, Path(f"{module}.py"): (starter / "model.py.txt").read_text()}
    if existing := [str(path) for path in files if path.exists()]:
        raise Refused(f"{' and '.join(existing)} would be overwritten. Choose another name.")
    for path, text in files.items():
        disk.write_text(path, text)
    print(f"Wrote {' and '.join(map(str, files))}. Train with: {command('fit', f'config={name}')}")
    return 0


def run_list(arguments: Arguments) -> int:
    arguments.at_most(0)
    search, listing = SearchPath.usual(), table("", "")
    for group in ["", *search.groups()]:
        for option, path in search.options(group).items():
            listing.add_row(plain(f"{group or 'config'}={option}", "bold"), plain(summary(path)))
        listing.add_row()
    console().print(listing)
    return 0
