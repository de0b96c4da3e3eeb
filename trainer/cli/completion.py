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
_OWN_VALUES = {"checkpoint": ("final", "best", "last"), "format": FORMATS}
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
    return sorted({candidate for candidate in found if candidate.startswith(word)})


def _candidates(verb: str, before: list[str], word: str) -> Iterator[str]:
    if verb in _OWN_WORDS:
        yield from _OWN_WORDS[verb]
    elif "=" in word:
        key, _, beginning = word.partition("=")
        yield from (f"{key}={value}" for value in _values(key, beginning, before))
    else:
        yield from _paths_and_keys(verb, before, word)


def _values(key: str, beginning: str, before: list[str]) -> list[str]:
    """What may follow `key=`: the options of a group, the words that a setting takes, and files."""
    group = "" if key == "config" else key.lstrip("+").partition("@")[0]
    options = SearchPath.usual().options(group) if group.replace("/", "").isidentifier() or key == "config" else {}
    words = _OWN_VALUES.get(key) or options or _words(_keys(before, key).get(key))
    if key == "config":
        return [*words, *(name for name in _files(beginning) if name.endswith(("/", ".yaml", ".yml")))]
    return [*words, *(_files(beginning) if overrides.takes_path(key) else [])]


def _paths_and_keys(verb: str, before: list[str], word: str) -> Iterator[str]:
    verb_keys = VERBS[verb].keys.split()
    composes = "config" in verb_keys
    if not composes:
        yield from _files(word)
    if not composes and not before:  # the run comes first
        return
    yield from (f"{key}=" for key in verb_keys)
    keys = list(_keys(before, word)) if verb not in ("runs", "report") else []
    if "checkpoint" in verb_keys:
        keys = [key for key in keys if any(fnmatchcase(key, pattern) for pattern in SETTABLE)]
    elif composes:
        keys += SearchPath.usual().groups()
    for key in keys:
        section, is_nested, _ = key.partition(".")
        # One section at a time, so that the first list fits on the screen.
        yield f"{section}." if is_nested and "." not in word else f"{key}="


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
    node = compose([overrides.parse(word) for word in before if word.startswith(chooses)]).get((slot,))
    node = node if isinstance(node, dict) else {}
    component = Component(str(node.get("_target_")))
    wanted = parameters(locate(component)) if is_stock(component) else {}
    filled_in = ("schema", "params")
    annotations = {name: parameter.annotation for name, parameter in wanted.items() if name not in filled_in}
    return dict.fromkeys(node) | annotations


def _words(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return ["true", "false"] if kind is bool else [word for option in get_args(kind) for word in _words(option)]


def _files(beginning: str) -> list[str]:
    name = os.path.basename(beginning)
    folder = beginning.removesuffix(name)
    with suppress(OSError):
        found = [path for path in Path(os.path.expanduser(folder)).iterdir() if path.name.startswith(name)]
        shown = found if name else [path for path in found if not path.name.startswith(".")]
        return [f"{folder}{path.name}/" if path.is_dir() else folder + path.name for path in shown]
    return []
