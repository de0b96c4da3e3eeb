"""`trainer completion SHELL`. Its script calls `trainer completion` again, with the line so far in COMP_LINE."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer.cli.arguments import Arguments
from trainer.cli.importing import importing
from trainer.cli.saved_run import SETTABLE
from trainer.cli.verbs import VERBS, named_keys
from trainer.config import overrides
from trainer.config.build import parameters
from trainer.config.coerce import literals
from trainer.config.component import Component
from trainer.config.compose import compose
from trainer.config.fields import annotations
from trainer.config.files import SUFFIXES, SearchPath
from trainer.config.imports import is_stock, locate
from trainer.config.settings import DEFAULT_OPTIONS, SECTIONS, Config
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
_WORDS_AFTER = {"cache": ("clear",), "completion": tuple(_SCRIPTS), "init": (), "list": ()}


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
        _, *before, word = shlex.split(line + "\0")  # the mark makes a last word even of nothing
    except ValueError:  # within a quote
        return []
    word = word.removesuffix("\0")
    found = _candidates(before[0], before[1:], word) if before and before[0] in VERBS else VERBS
    return sorted({candidate for candidate in found if candidate.startswith(word)})


def _candidates(verb: str, before: list[str], word: str) -> Iterator[str]:
    if verb in _WORDS_AFTER:
        yield from _WORDS_AFTER[verb]
    elif "=" in word:
        key, _, beginning = word.partition("=")
        yield from (f"{key}={value}" for value in named_keys(verb).get(key) or _values(key, beginning, before))
    else:
        yield from _paths_and_keys(verb, before, word)


def _values(key: str, beginning: str, before: list[str]) -> list[str]:
    """What may follow `key=`: the options of a group, or else the words that a setting takes, and files."""
    search = SearchPath.usual()
    if key == "config":
        return [*search.options(), *(name for name in _files(beginning) if name.endswith(("/", *SUFFIXES)))]
    group = key.lstrip("+").partition("@")[0]
    if group.replace("/", "").isidentifier() and (options := search.options(group)):
        return list(options)
    words = [str(value).lower() for value in literals(_config_keys(before, key).get(key))]
    return [*words, *(_files(beginning) if overrides.takes_path(key) else [])]


def _paths_and_keys(verb: str, before: list[str], word: str) -> Iterator[str]:
    keys = list(named_keys(verb))
    if "config" in keys:
        keys += [*_config_keys(before, word), *SearchPath.usual().groups()]
    else:
        yield from _files(word)
        if not before:  # the run comes first
            return
        patterns = ["*"] if verb == "resume" else SETTABLE if "checkpoint" in keys else []
        keys += [key for key in _config_keys(before, word) if any(fnmatchcase(key, pattern) for pattern in patterns)]
    for key in keys:
        section, is_nested, _ = key.partition(".")
        # One section at a time, so that the first list fits on the screen.
        yield f"{section}." if is_nested and "." not in word else f"{key}="


def _config_keys(before: list[str], word: str) -> dict[str, Any]:
    """Each key with its type. A class's arguments are among them only once the word has named its slot."""
    keys: dict[str, Any] = dict.fromkeys(DEFAULT_OPTIONS)
    keys |= {name: kind for name, kind in annotations(Config).items() if name not in SECTIONS}
    for name, section in SECTIONS.items():
        keys |= {f"{name}.{key}": kind for key, kind in annotations(section).items()}
    slot, is_within, _ = word.partition(".")
    if is_within and slot in DEFAULT_OPTIONS:
        with suppress(TrainerError), importing():
            keys |= {f"{slot}.{name}": kind for name, kind in _arguments(slot, before).items()}
    return keys


def _arguments(slot: str, before: list[str]) -> dict[str, Any]:
    """The arguments of the slot's class, with their types.

    Of the user's own class, only those that the config sets: a press of Tab must run none of their code.
    """
    choosing = ("config=", f"{slot}=", f"{slot}._target_=")
    node = compose([overrides.parse(word) for word in before if word.startswith(choosing)]).get((slot,))
    node = node if isinstance(node, dict) else {}
    component = Component(str(node.get("_target_")))
    wanted = parameters(locate(component)) if is_stock(component) else {}
    filled_in = ("schema", "params")
    types = {name: parameter.annotation for name, parameter in wanted.items() if name not in filled_in}
    return dict.fromkeys(node) | types


def _files(beginning: str) -> list[str]:
    name = os.path.basename(beginning)
    folder = beginning.removesuffix(name)
    with suppress(OSError):
        found = [path for path in Path(os.path.expanduser(folder)).iterdir() if path.name.startswith(name)]
        shown = found if name else [path for path in found if not path.name.startswith(".")]
        return [f"{folder}{path.name}/" if path.is_dir() else folder + path.name for path in shown]
    return []
