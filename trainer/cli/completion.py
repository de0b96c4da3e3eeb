"""`trainer completion SHELL`. Its script calls `trainer completion` again, with the line so far in COMP_LINE."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from trainer.cli.arguments import Arguments, importing
from trainer.cli.export import FORMATS
from trainer.cli.saved_run import SETTABLE
from trainer.cli.verbs import VERBS
from trainer.config import overrides
from trainer.config.build import parameters
from trainer.config.component import Component
from trainer.config.compose import compose
from trainer.config.fields import setting_names
from trainer.config.files import SearchPath
from trainer.config.imports import is_stock, locate
from trainer.config.settings import DEFAULT_OPTIONS, Config
from trainer.errors import Refused, TrainerError

# bash ends a word at `=`, so there only what follows it is offered. A key or folder gets no space after it.
_SCRIPTS = {
    "bash": """_trainer() {
  local line=${COMP_LINE:0:COMP_POINT}
  mapfile -t COMPREPLY < <(COMP_LINE=$line command trainer completion 2>/dev/null)
  [[ ${line##* } == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
  [[ -n $COMPREPLY ]] && mapfile -t COMPREPLY < <(printf '%q\\n' "${COMPREPLY[@]}")
  [[ $COMPREPLY == *[=./] ]] && compopt -o nospace
}
complete -F _trainer trainer""",
    "zsh": """_trainer() {
  local found=(${(f)"$(COMP_LINE=$LBUFFER command trainer completion 2>/dev/null)"})
  compadd -S '' -- ${(M)found:#*[=./]}
  compadd -- ${found:#*[=./]}
}
compdef _trainer trainer""",
    "fish": "complete -c trainer -f -a '(env COMP_LINE=(commandline -cp) trainer completion 2>/dev/null)'",
}
_OWN_VALUES = {"checkpoint": ("best", "last"), "format": FORMATS}
_OWN_WORDS = {"cache": ("clear",), "completion": tuple(_SCRIPTS), "init": (), "list": ()}


def run_completion(arguments: Arguments) -> int:
    shells = [str(path) for path in arguments.paths]
    if not shells and "COMP_LINE" in os.environ:
        print(*complete(os.environ["COMP_LINE"]), sep="\n", end="")
    elif len(shells) == 1 and shells[0] in _SCRIPTS:
        print(_SCRIPTS[shells[0]])
    else:
        raise Refused(f"`trainer completion` takes one of {', '.join(_SCRIPTS)}.")
    return 0


def complete(line: str) -> list[str]:
    """The words that could stand in place of the line's last."""
    try:
        _, *before, word = shlex.split(line + "\0")
    except ValueError:  # within a quote
        return []
    word = word.removesuffix("\0")
    found = _candidates(before[0], before[1:], word) if before and before[0] in VERBS else VERBS
    return sorted({each for each in found if each.startswith(word)})


def _candidates(verb: str, before: list[str], word: str) -> Iterator[str]:
    if verb in _OWN_WORDS:
        yield from _OWN_WORDS[verb]
        return
    key, is_value, value = word.partition("=")
    own_keys, search = VERBS[verb].keys.split(), SearchPath.usual()
    if is_value:
        options = search.options("" if key == "config" else key) if key.isidentifier() else {}
        words = _OWN_VALUES.get(key) or options or _words(_keys(before, key).get(key))
        files = _files(value) if key == "config" or overrides.takes_path(key) else []
        files = [each for each in files if key != "config" or each.endswith(("/", ".yaml", ".yml"))]
        yield from (f"{key}={each}" for each in (*words, *files))
        return
    if "config" not in own_keys:
        yield from _files(word)
    if "config" in own_keys or before:
        keys = list(_keys(before, word)) if verb not in ("runs", "report") else []
        if "checkpoint" in own_keys:
            keys = [each for each in keys if any(fnmatchcase(each, pattern) for pattern in SETTABLE)]
        # One section at a time, so that the first list fits on the screen.
        yield from (f"{each}=" if "." in word or "." not in each else f"{each.partition('.')[0]}." for each in keys)
        yield from (f"{each}=" for each in own_keys)


def _keys(before: list[str], word: str) -> dict[str, Any]:
    """Each key with its type. A class's arguments are among them only once the word has named its slot."""
    keys: dict[str, Any] = dict.fromkeys(DEFAULT_OPTIONS)
    for name, kind in get_type_hints(Config).items():
        if is_dataclass(kind):
            keys |= {f"{name}.{key}": get_type_hints(kind)[key] for key in setting_names(kind)}
        elif name in setting_names(Config):
            keys[name] = kind
    slot, is_within, _ = word.partition(".")
    if is_within and slot in DEFAULT_OPTIONS:
        with suppress(TrainerError), importing():
            keys |= {f"{slot}.{name}": kind for name, kind in _arguments(slot, before).items()}
    return keys


def _arguments(slot: str, before: list[str]) -> dict[str, Any]:
    """Of the user's own class, only those that the config sets: a press of Tab must run none of their code."""
    chooses = ("config=", f"{slot}=", f"{slot}._target_=")
    node = compose([overrides.parse(each) for each in before if each.startswith(chooses)]).get((slot,))
    node = node if isinstance(node, dict) else {}
    component = Component(str(node.get("_target_")))
    wanted = parameters(locate(component)) if is_stock(component) else {}
    filled_in = ("schema", "params")
    return dict.fromkeys(node) | {name: each.annotation for name, each in wanted.items() if name not in filled_in}


def _words(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return ["true", "false"] if kind is bool else [word for each in get_args(kind) for word in _words(each)]


def _files(beginning: str) -> list[str]:
    name = os.path.basename(beginning)
    folder = beginning.removesuffix(name)
    with suppress(OSError):
        found = [each for each in Path(os.path.expanduser(folder)).iterdir() if each.name.startswith(name)]
        return [folder + each.name + "/" * each.is_dir() for each in found if name or not each.name.startswith(".")]
    return []
