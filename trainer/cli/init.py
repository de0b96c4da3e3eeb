"""`trainer init`."""

import re
from pathlib import Path

from trainer import disk
from trainer.cli.arguments import Arguments
from trainer.errors import Refused
from trainer.report.text import command

_STARTER = Path(__file__).parent / "starter"


def run_init(arguments: Arguments) -> int:
    if len(arguments.paths) != 1 or arguments.overrides:
        raise Refused("`trainer init` takes one name, as in `trainer init digits`.")
    name = str(arguments.paths[0]).removesuffix(".yaml")
    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
        raise Refused(f"{name!r} will not do as a name. Use letters, digits, - and _.")
    module = f"{name.replace('-', '_')}_model"
    files = {
        Path("configs", f"{name}.yaml"): (_STARTER / "config.yaml").read_text().format(name=name, module=module),
        Path(f"{module}.py"): (_STARTER / "model.py.txt").read_text(),
    }
    if existing := [str(path) for path in files if path.exists()]:
        raise Refused(f"{' and '.join(existing)} would be overwritten. Choose another name.")
    for path, text in files.items():
        disk.write_text(path, text)
    print(f"Wrote {' and '.join(map(str, files))}. Train with: {command('fit', f'config={name}')}")
    return 0
