"""What `--help` and `--version` print."""

from collections.abc import Sequence

from trainer import __version__
from trainer.cli.verbs import VERBS

_OVERVIEW = """Train a model from a YAML config.

Usage: trainer VERB [PATH ...] [key=value ...]

{verbs}

Examples:
  trainer fit config=mnist
  trainer fit config=table data.path=titanic.csv data.target=Survived run.dir=runs/titanic
  trainer predict runs/titanic new_rows.csv out=predictions.csv

`trainer VERB --help` gives a verb's keys and examples.
Exit status: 0 done or paused, 2 config or data refused, 1 run failed, 128 + N stopped by signal N."""


def help_for(words: Sequence[str]) -> str | None:
    """The text that the command line asks for; None if it asks for work."""
    first, *rest = words or ["--help"]
    if first in ("--version", "-V"):
        return f"trainer {__version__}"
    if first not in ("--help", "-h", "help") and "--help" not in rest and "-h" not in rest:
        return None
    if name := next((word for word in words if word in VERBS), None):
        return _verb_help(name)
    return _OVERVIEW.format(verbs=_two_columns({name: verb.summary for name, verb in VERBS.items()}))


def _verb_help(name: str) -> str:
    verb = VERBS[name]
    parts = [verb.summary, f"Usage: trainer {name} {verb.usage}".rstrip()]
    if verb.keys:
        parts.append(f"Keys:\n{_two_columns(verb.keys)}")
    if verb.examples:
        parts.append("\n".join(["Examples:", *(f"  trainer {name} {example}" for example in verb.examples)]))
    return "\n\n".join(parts)


def _two_columns(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"  {left:{width}}  {right}" for left, right in rows.items())
