"""What follows the verb: paths, then `key=value` overrides."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer import urls
from trainer.cli.verbs import named_keys
from trainer.config import overrides as grammar
from trainer.config.coerce import Mismatch, coerce, complaint
from trainer.config.compose import compose
from trainer.config.files import SUFFIXES
from trainer.config.overrides import Override
from trainer.config.project import Project
from trainer.config.settings import Config
from trainer.config.validate import validate
from trainer.errors import Refused


@dataclass
class Arguments:
    verb: str
    paths: list[Path]
    overrides: list[Override]
    words: Sequence[str] = ()  # as they were typed
    outputs: list[Path] = field(default_factory=list)  # what the verb writes, to be uploaded if it is at a URL

    @classmethod
    def parse(cls, verb: str, words: Sequence[str]) -> "Arguments":
        for word in words:
            if word.startswith("-") and not os.path.exists(word):
                raise Refused(f"There is no option {word}. Settings are written key=value, as in config=mnist.")
        overrides = [grammar.parse(word) for word in words if grammar.is_override(word)]
        return cls(verb, [urls.to_path(word) for word in words if not grammar.is_override(word)], overrides, words)

    def at_most(self, paths: int) -> None:
        """Refuse more paths than this."""
        if len(self.paths) > paths:
            extra = self.paths[paths]
            is_data = extra.exists() and extra.suffix not in SUFFIXES
            hint = "" if paths else f" Did you mean {'data.path' if is_data else 'config'}={extra}?"
            raise Refused(f"`trainer {self.verb}` did not expect {str(extra)!r}.{hint}")

    def allow_only(self, patterns: Sequence[str]) -> None:
        """Refuse the overrides that are left, unless they match one of these patterns."""
        for key in (override.key for override in self.overrides):
            if not any(fnmatchcase(key, pattern) for pattern in patterns):
                nearest = get_close_matches(key, [*named_keys(self.verb), *patterns], n=1)
                hint = f"Did you mean {nearest[0]}?" if nearest else f"See `trainer {self.verb} --help`."
                raise Refused(f"`trainer {self.verb}` does not take {key}. {hint}")

    def take(self, key: str, default: Any = None) -> Any:
        """The value of one of the verb's own keys, which is then no longer among the overrides."""
        values = [override.value for override in self.overrides if override.key == key]
        self.overrides = [override for override in self.overrides if override.key != key]
        if values and isinstance(values[-1], grammar.Swept):
            raise Refused(f"{key}={values[-1].expression} gives several values. Write a list as [a,b].")
        return values[-1] if values else default

    def take_checked(self, key: str, annotation: Any, default: Any) -> Any:
        """As `take`, with the value converted to the annotation's type or refused."""
        given = self.take(key, default)
        try:
            return coerce(given, annotation)
        except Mismatch:
            raise Refused(f"{key}: {complaint(given, annotation)}") from None

    def take_path(self, key: str) -> Path | None:
        """As `take`, for a key that says where to write."""
        if (value := self.take(key)) is None:
            return None
        self.outputs.append(urls.to_path(grammar.unescape(str(value))).expanduser())
        return self.outputs[-1]

    def config(self, project: Project | None = None) -> tuple[Config, list[str]]:
        """The config that the overrides compose, and what the user should know about how it came about."""
        self.at_most(0)
        if not self.overrides:
            raise Refused(f"`trainer {self.verb}` needs a config, as in config=mnist. `trainer list` shows the others.")
        draft = compose(self.overrides, project=project)
        return validate(draft.resolved(), draft.origins), draft.notices
